"""Reading what a classifier returns as logits: probabilities, one logit, or one of several values."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from xaibook.errors import InputError
from xaibook.models.model import Model, frozen_eval

_ACTIVATIONS = {"softmax": "softmax", "log_softmax": "log softmax", "sigmoid": "sigmoid", "expit": "sigmoid"}


@contextmanager
def _activations(network: nn.Module, numel: int | None = None) -> Iterator[list[tuple[str, Tensor, Tensor]]]:
    """Collect the name, input and output of each softmax or sigmoid, of `numel` values if that is given."""
    seen = []

    def record(_: object, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "").partition(".")[0].removeprefix("special").lstrip("_")
        if name in _ACTIVATIONS and numel in (None, result.numel()):
            seen.append((_ACTIVATIONS[name], args[0] if args else kwargs["input"], result))
        return result

    # TorchScript shows its calls only to the dispatcher, which is slower, and only while it is not optimised.
    scripted = any(isinstance(module, torch.jit.ScriptModule) for module in network.modules())
    base = TorchDispatchMode if scripted else TorchFunctionMode
    mode = type("Recorder", (base,), {"__torch_dispatch__" if scripted else "__torch_function__": record})
    with mode(), torch.jit.optimized_execution(False):
        yield seen


@dataclass(frozen=True)
class OutputReader:
    """How to get (N, classes) logits from a network."""

    width: int  # how many scores it gives for an image
    key: int | str | None = None  # of the scores, among several outputs
    activation: int | None = None  # the softmax or sigmoid to undo, counted from the last
    probabilities: bool = False  # from an activation that cannot be seen
    multilabel: bool = False

    def __call__(self, network: nn.Module, inputs: Tensor) -> Tensor:
        if self.activation is not None:
            # The logarithm would not do: it is the logits less a term that has a gradient of its own.
            with _activations(network, len(inputs) * self.width) as seen:
                network(inputs)
            scores = seen[self.activation][1]
        else:
            scores = network(inputs) if self.key is None else _members(network(inputs))[self.key]
        scores = scores.reshape(len(inputs), self.width)
        if self.probabilities:
            limits = torch.finfo(scores.dtype)
            independent = self.multilabel or self.width == 1
            scores = scores.clamp(min=limits.tiny)
            scores = scores.clamp(max=1 - limits.eps).logit() if independent else scores.log()
        # The softmax of these two is the one score's sigmoid, and each class has a gradient.
        return torch.cat([-scores, scores], 1) / 2 if self.width == 1 and not self.multilabel else scores


def ends_in_logits(network: Any) -> bool:
    """Tell, without a pass, that a network's last step is a linear layer of several classes."""
    while type(network) is nn.Sequential and len(network):
        network = network[-1]
    if type(network).__module__.startswith("timm.") and hasattr(network, "get_classifier"):
        network = network.get_classifier()
    return type(network) is nn.Linear and network.out_features > 1


def for_images(model: Model, images: Tensor) -> Model:
    """Return `model` with its outputs read, and warn of what was assumed about it."""
    normalised = bool(images.min() < 0)  # by the caller, who then knows what the network takes
    model, notes = (model, []) if model.is_read else read_outputs(model, images.shape[1:])
    for note in [*([] if normalised else model.notes), *notes]:
        warnings.warn(note, stacklevel=3)
    return model


def read_outputs(model: Model, shape: Sequence[int]) -> tuple[Model, list[str]]:
    """Run the network on noise of one image's `shape`. Return a view that gives logits, and notes on it."""
    images = model.place(torch.rand(2, *shape, generator=torch.Generator().manual_seed(0)))
    with frozen_eval(model), torch.no_grad(), _activations(model.network) as seen:
        try:
            output = model.network(model.normalised(images))
        except Exception:  # it may take only one image at a time
            images = images[:1]
            output = model.network(model.normalised(images))
    count = len(images)
    is_plain = isinstance(output, Tensor) or isinstance(getattr(output, "logits", None), Tensor)
    key = None if isinstance(output, Tensor) else _scores_among(_members(output), model.network, count)
    output = output if key is None else _members(output)[key]
    if not _are_scores(output, count):
        raise InputError(
            f"For {count} images the model returns {output.dtype} of shape {tuple(output.shape)}, not logits "
            "as (N, classes) or probabilities. Wrap it to return its logits."
        )
    stated = model.outputs or ("logits" if ends_in_logits(model.network) else None)
    reader, notes = _reader(output.reshape(count, -1), key, seen, stated)
    if not is_plain:
        notes.insert(0, f"The model returns several values. The one at [{key!r}] is taken as its scores.")
    view = copy.copy(model)
    view.is_read = True
    as_it_is = (
        is_plain and output.ndim == 2 and reader.width > 1 and reader == OutputReader(reader.width, key)
    )
    view.read_logits = None if as_it_is else reader
    return view, notes


def _reader(
    scores: Tensor, key: int | str | None, seen: list[tuple[str, Tensor, Tensor]], stated: str | None
) -> tuple[OutputReader, list[str]]:
    width = scores.shape[1]
    seen = [call for call in seen if call[2].numel() == scores.numel() and stated != "logits"]
    name = ""
    index = None
    for place, (kind, before, after) in enumerate(seen, -len(seen)):
        forms = [after, after.log()] if key is None else [after, before]  # logits may come beside their own
        if any(torch.equal(form.reshape_as(scores).to(scores), scores) for form in forms):
            name = kind
            index = place
    in_range = bool(((scores >= 0) & (scores <= 1)).all())
    rounding = max(1e-4, 2 * torch.finfo(scores.dtype).eps)
    adds_up = in_range and width > 1 and bool(((scores.sum(1) - 1).abs() < rounding).all())
    if stated == "probabilities" and not name and not in_range:
        raise InputError("The model returns values outside 0 to 1, so --outputs cannot be probabilities.")
    if stated == "multilabel" and "softmax" in name:
        raise InputError("The model ends in a softmax, so --outputs cannot be multilabel. Leave it out.")
    if seen and in_range and not (name or adds_up or stated):
        raise InputError(
            f"The model's outputs lie between 0 and 1, and are not those of its last {seen[-1][0]}. Say what "
            "they are: --outputs probabilities, logits or multilabel."
        )
    unseen = not name and (stated == "probabilities" or (adds_up and stated is None))
    independent = name == "sigmoid" or (unseen and not adds_up)
    multilabel = stated == "multilabel" or (independent and width > 1)
    notes = [f"The model ends in a {name}. The logits before it are used."] if name else []
    if unseen and adds_up:
        notes.append(
            "The model returns probabilities, and no softmax was seen. Their logarithms stand in for its "
            "logits, which changes the maps. Return the logits to avoid that."
        )
    elif in_range and not name and not unseen and stated != "logits":
        notes.append(
            "On noise, the model's outputs all lie between 0 and 1. They are taken as logits: if they are "
            "not, pass --outputs probabilities."
        )
    if multilabel and stated != "multilabel":
        notes.append("Its labels are independent: the probability of each is its own sigmoid.")
    elif width == 1 and not multilabel:
        notes.append("The model has one output. Class 1 is where its logit is above 0, and class 0 the rest.")
    return OutputReader(width, key, index, unseen, multilabel), notes


def _members(output: Any) -> dict[Any, Any]:
    if isinstance(output, tuple | list):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    members = dict(output) if isinstance(output, Mapping) else dict(getattr(output, "__dict__", {}))
    return members | {"logits": output.logits} if hasattr(output, "logits") else members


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
