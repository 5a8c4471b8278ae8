"""A user's model, made ready: loaded, fed what it takes, and read as logits whatever it returns."""

import copy
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xaibook.errors import InputError, describe
from xaibook.models.devices import choose_device
from xaibook.models.hub import GOOGLE_VIT
from xaibook.models.loading import ModelLike, apply_weights, load_model, read_weights
from xaibook.models.model import Model, frozen_eval

USUAL_SIDE = 224
_ACTIVATIONS = ("softmax", "log_softmax", "sigmoid", "special_expit")
Shape = tuple[int, ...]


class Ready(NamedTuple):
    model: Model
    shape: Shape  # of one image
    classes: int
    notes: list[str]


def load(
    given: ModelLike,
    weights: str | os.PathLike[str] | None,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    device: str,
) -> Model:
    source, _, function = given.rpartition(":") if isinstance(given, str) else ("", "", "")
    if source and function.isidentifier():
        network = _built(source, function)
        if weights is not None:
            path = Path(weights).expanduser()
            inner = network.network if isinstance(network, Model) else network
            apply_weights(inner, read_weights(path), path)
        model = load_model(network.to(choose_device(device)))
    else:
        model = load_model(given, weights=weights, device=device)
    if mean is None and std is None:
        return model
    if mean is None or std is None or len(mean) != len(std) or min(std) <= 0:
        raise InputError("Give the mean and the std together, with as many values each, and the std above 0.")
    return Model(model.network, model.name, list(map(float, mean)), list(map(float, std)))


def is_published(model: Model) -> bool:
    """Tell whether the model's name is that of pretrained weights which `load_model` downloads."""
    return model.name == GOOGLE_VIT or timm.is_model_pretrained(str(model.name).removeprefix("timm/"))


def _built(source: str, function: str) -> nn.Module:
    """Import a module by its name or its path, as `python` would from here, and call its function."""
    file = Path(source).expanduser()
    name = file.stem if source.endswith(".py") else source
    sys.path.insert(0, folder := str((file.parent if source.endswith(".py") else Path()).resolve()))
    try:
        module = importlib.import_module(name)
        if source.endswith(".py") and Path(module.__file__ or "").resolve() != file.resolve():
            raise ImportError(f"another module is already called {name}, so rename the file")
        builder = getattr(module, function)
        network = builder if isinstance(builder, nn.Module) else builder()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot build the model from {source}:{function} ({describe(error)}). Name a module that is "
            "installed or in this folder, or a .py file, and a function in it that takes no arguments."
        ) from error
    finally:
        sys.path.remove(folder)
    if not isinstance(network, nn.Module):
        raise InputError(f"{source}:{function} gave a {type(network).__name__}. Make it return an nn.Module.")
    return network


def likely_shapes(model: Model, size: int | None, stored_side: int | None) -> list[Shape]:
    """List the inputs to try, in order. `stored_side` is that of most of the images, if they are square."""
    first = next((layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d)), 3)
    usual = getattr(model.network, "pretrained_cfg", {}).get("input_size", [USUAL_SIDE])[-1]
    # A module says nothing of its size, but small square images were probably prepared for it.
    prepared = stored_side if model.name is None and stored_side and stored_side <= 512 else None
    sides = [size] if size else dict.fromkeys(filter(None, [prepared, usual]))
    return [(channels, side, side) for side, channels in product(sides, dict.fromkeys([first, 3, 1]))]


def ready(model: Model, shapes: Sequence[Shape]) -> Ready:
    """Find the first of `shapes` that the model takes, and how to read what it returns."""
    errors = []
    with frozen_eval(model), torch.no_grad():
        for shape in (shape for shape in shapes if len(model.mean) in (1, shape[0])):
            probe = model.place(torch.rand(2, *shape, generator=torch.Generator().manual_seed(0)))
            try:
                view, notes = _with_logits(model, probe)
                logits = view(probe)
            except InputError:
                raise
            except Exception as error:
                errors.append(f"{' x '.join(map(str, shape))} ({describe(error)})")
                continue
            if not logits.isfinite().all():
                raise InputError("The model's output is not finite. Check its weights for NaN.")
            return Ready(view, shape, logits.shape[1], notes)
    if not errors:
        raise InputError(f"The mean has {len(model.mean)} values. Give one, or one for each channel.")
    raise InputError(
        f"The model fails on images of {errors[0]}. If it takes another size, give it as --size."
    )


class _LastActivation(TorchFunctionMode):
    """Keeps what went into the last softmax or sigmoid, however it was called, and what came out."""

    name = ""
    before = after = torch.empty(0)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") in _ACTIVATIONS and args:
            self.name = function.__name__
            self.before = args[0]
            self.after = result
        return result


@dataclass(frozen=True)
class OutputReader:
    """How to get (N, classes) logits from a network."""

    key: int | str | None = None  # of the scores, among several outputs
    undo_activation: bool = False
    log: bool = False

    def __call__(self, network: nn.Module, inputs: Tensor) -> Tensor:
        if self.undo_activation:
            # The logarithm would not do: it is the logits less a term that has a gradient of its own.
            with _LastActivation() as last:
                network(inputs)
            scores = last.before
        else:
            scores = network(inputs) if self.key is None else _members(network(inputs))[self.key]
        scores = scores.reshape(len(inputs), -1)
        scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log() if self.log else scores
        # The softmax of these two is the one score's sigmoid, and each class has a gradient.
        return torch.cat([-scores, scores], 1) / 2 if scores.shape[1] == 1 else scores


def _with_logits(model: Model, images: Tensor) -> tuple[Model, list[str]]:
    """Return `model`, or a view of it that gives logits, and notes on what was done. It needs two images."""
    with _LastActivation() as last, torch.no_grad():
        output = model.network(model.normalised(images))
    key = None
    notes = []
    if not isinstance(output, Tensor):
        key = _scores_among(_members(output), model.network, len(images))
        output = _members(output)[key]
        notes.append(f"The model returns several values. The one at [{key!r}] is taken as its scores.")
    if not _are_scores(output, len(images)):
        raise InputError(
            f"For {len(images)} images the model returns {output.dtype} of shape {tuple(output.shape)}. A "
            "classifier gives floats, one for each image and class. Wrap it to return its logits."
        )
    scores = output.reshape(len(images), -1)
    activated = last.after.numel() == scores.numel() and torch.equal(last.after.view_as(scores), scores)
    adds_up = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-4).all()) and scores.shape[1] > 1
    if activated:
        notes.append(f"The model ends in a {last.name.replace('_', ' ')}. The logits before it are used.")
    elif adds_up:
        notes.append(
            "The model returns probabilities, and no softmax was seen. Their logarithms stand in for its "
            "logits, which changes the maps. Return the logits to avoid that."
        )
    if scores.shape[1] == 1:
        notes.append("The model has one output. Class 1 is where its logit is above 0, and class 0 the rest.")
    if not notes and output.ndim == 2:
        return model, []
    view = copy.copy(model)
    view.read_logits = OutputReader(key, activated, adds_up and not activated)
    return view, notes


def _members(output: object) -> dict[Any, Any]:
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    return dict(output) if isinstance(output, Mapping) else dict(getattr(output, "__dict__", {}))


def _are_scores(value: Any, count: int) -> bool:
    fits = isinstance(value, Tensor) and value.is_floating_point() and value.shape[:1] == (count,)
    return fits and sum(side > 1 for side in value.shape[1:]) <= 1


def _scores_among(members: Mapping[Any, Any], network: nn.Module, count: int) -> int | str:
    widths = {key: value[0].numel() for key, value in members.items() if _are_scores(value, count)}
    if "logits" in widths:
        return "logits"
    if len(set(widths.values())) > 1:  # features are what some layer takes in, and scores are not
        taken = {layer.in_features for layer in network.modules() if isinstance(layer, nn.Linear)}
        widths = {key: width for key, width in widths.items() if width not in taken} or widths
    if len(set(widths.values())) != 1:
        shapes = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in members.values()]
        raise InputError(
            f"The model returns {shapes}, and it is not clear which holds the classes' scores. "
            "Wrap it to return only its logits."
        )
    return next(iter(widths))
