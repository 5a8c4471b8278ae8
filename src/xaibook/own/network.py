"""A reader's model, made ready: loaded, fed what it takes, and read as logits."""

import importlib
import os
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from xaibook.errors import InputError, describe
from xaibook.models import checkpoints
from xaibook.models.devices import choose_device
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import Model, frozen_eval
from xaibook.own.outputs import with_logits

USUAL_SIDE = 224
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
            checkpoints.apply_weights(inner, checkpoints.read_weights(path), path)
        model = load_model(network.to(choose_device(device)))
    else:
        model = load_model(given, weights=weights, device=device)
    if mean is None and std is None:
        return model
    if mean is None or std is None or len(mean) != len(std) or min(std) <= 0:
        raise InputError("Give the mean and the std together, with as many values each, and the std above 0.")
    return Model(model.network, model.name, list(map(float, mean)), list(map(float, std)))


def _built(source: str, function: str) -> nn.Module:
    """Import a module by its name or its path, as `python` would from here, and call its function."""
    file = Path(source).expanduser()
    folder, name = (file.parent, file.stem) if source.endswith(".py") else (Path(), source)
    sys.path.insert(0, place := str(folder.resolve()))
    try:
        module = importlib.import_module(name)
        if source.endswith(".py") and Path(module.__file__ or "").resolve() != file.resolve():
            raise ImportError(f"another module is already called {name}, so rename the file")
        found = getattr(module, function)
        network = found if isinstance(found, nn.Module) else found()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot build the model from {source}:{function} ({describe(error)}). Name a module that is "
            "installed or in this folder, or a .py file, and a function in it that takes no arguments."
        ) from error
    finally:
        sys.path.remove(place)
    if not isinstance(network, nn.Module):
        raise InputError(f"{source}:{function} gave a {type(network).__name__}. Make it return an nn.Module.")
    return network


def likely_shapes(model: Model, size: int | None, stored_side: int | None) -> list[Shape]:
    """What to try feeding it, in order. `stored_side` is that of most of the images, if they are square."""
    first = next((each.in_channels for each in model.modules() if isinstance(each, nn.Conv2d)), 3)
    config: Any = getattr(model.network, "pretrained_cfg", {})
    usual = config.get("input_size", [USUAL_SIDE])[-1]
    # A module says nothing of its size, but small square images were probably prepared for it.
    prepared = stored_side if model.name is None and stored_side and stored_side <= 512 else None
    sides = [size] if size else dict.fromkeys(filter(None, [prepared, usual]))
    return [(channels, side, side) for side, channels in product(sides, dict.fromkeys([first, 3, 1]))]


def ready(model: Model, shapes: Sequence[Shape]) -> Ready:
    """Find the first of `shapes` that the model takes, and how to read what it returns."""
    errors = []
    with frozen_eval(model), torch.no_grad():
        for shape in (each for each in shapes if len(model.mean) in (1, each[0])):
            probe = model.place(torch.rand(2, *shape, generator=torch.Generator().manual_seed(0)))
            try:
                view, notes = with_logits(model, probe)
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
