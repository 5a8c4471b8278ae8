"""Logits from a network that returns something else: probabilities, several values, or one score."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xaibook.errors import InputError
from xaibook.models.model import Model

_SQUASHES = ("softmax", "log_softmax", "sigmoid", "special_expit")


class _LastSquash(TorchFunctionMode):
    """Keeps what went into the last softmax or sigmoid, however it was called, and what came out."""

    name = ""
    before = after = torch.empty(0)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") in _SQUASHES and args:
            self.name, self.before, self.after = function.__name__, args[0], result
        return result


@dataclass(frozen=True)
class OutputReader:
    """How to get (N, classes) logits from a network."""

    key: int | str | None = None  # of the scores, among several outputs
    unsquash: bool = False
    log: bool = False

    def __call__(self, network: nn.Module, inputs: Tensor) -> Tensor:
        if self.unsquash:
            # The logarithm would not do: it is the logits less a term that has a gradient of its own.
            with _LastSquash() as squash:
                network(inputs)
            scores = squash.before
        else:
            scores = network(inputs) if self.key is None else _members(network(inputs))[self.key]
        scores = scores.reshape(len(inputs), -1)
        scores = scores.clamp(min=torch.finfo(scores.dtype).tiny).log() if self.log else scores
        # The softmax of these two is the one score's sigmoid, and each class has a gradient.
        return torch.cat([-scores, scores], 1) / 2 if scores.shape[1] == 1 else scores


def with_logits(model: Model, images: Tensor) -> tuple[Model, list[str]]:
    """`model`, or a view of it that returns logits, and what was done, in words. It needs two images."""
    with _LastSquash() as squash, torch.no_grad():
        output = model.network(model.normalised(images))
    key, notes = None, []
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
    unsquash = squash.after.numel() == scores.numel() and torch.equal(squash.after.view_as(scores), scores)
    adds_up = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-4).all()) and scores.shape[1] > 1
    if unsquash:
        notes.append(f"The model ends in a {squash.name.replace('_', ' ')}. The logits before it are used.")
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
    view.read_logits = OutputReader(key, unsquash, adds_up and not unsquash)
    return view, notes


def _members(output: Any) -> dict[Any, Any]:
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    return dict(output) if isinstance(output, Mapping) else dict(getattr(output, "__dict__", {}))


def _are_scores(value: Any, count: int) -> bool:
    fits = isinstance(value, Tensor) and value.is_floating_point() and value.shape[:1] == (count,)
    return fits and sum(side > 1 for side in value.shape[1:]) <= 1


def _scores_among(members: Mapping[Any, Any], network: nn.Module, count: int) -> int | str:
    widths = {key: each[0].numel() for key, each in members.items() if _are_scores(each, count)}
    if "logits" in widths:
        return "logits"
    if len(set(widths.values())) > 1:  # features are what some layer takes in, and scores are not
        taken = {each.in_features for each in network.modules() if isinstance(each, nn.Linear)}
        widths = {key: width for key, width in widths.items() if width not in taken} or widths
    if len(set(widths.values())) != 1:
        shapes = [
            tuple(each.shape) if isinstance(each, Tensor) else type(each).__name__
            for each in members.values()
        ]
        raise InputError(
            f"The model returns {shapes}, and it is not clear which holds the classes' scores. "
            "Wrap it to return only its logits."
        )
    return next(iter(widths))
