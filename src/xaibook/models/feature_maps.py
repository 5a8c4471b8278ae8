"""The feature maps of a network that we know nothing about, found by watching one pass."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xaibook.models.model import Model

_MOST_LISTED = 12


class FeatureMap(NamedTuple):
    name: str
    module: nn.Module
    shape: tuple[int, ...]
    channels_first: bool  # it has the shape of a convolution's output, which is defined to be so
    before_tokens: bool  # a later layer works on a sequence, so positions are still to be mixed


def feature_maps(model: Model, images: Tensor) -> list[FeatureMap]:
    """The modules whose output is a grid that the logits depend on, in the order of their last calls."""
    outputs: dict[nn.Module, tuple[tuple[int, ...], Any]] = {}
    names = {module: name for name, module in model.network.named_modules()}

    def note(module: nn.Module, inputs: Any, output: Any) -> Tensor | None:
        first = output[0] if isinstance(output, tuple) and output else output
        if not isinstance(first, Tensor) or not first.is_floating_point():
            return None
        if first is output and output.grad_fn is None:
            output = first = output.detach().requires_grad_().clone()
        outputs.pop(module, None)
        if first is output or first.ndim == 3:
            outputs[module] = tuple(first.shape[1:]), first.grad_fn
        return output if first is output else None

    with ExitStack() as hooks, torch.enable_grad():
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(module.register_forward_hook(note))
        reached = _graph(model(images[:1].detach()).grad_fn)
    used = [(module, shape) for module, (shape, node) in outputs.items() if node in reached]
    convolved = {shape for module, (shape, _) in outputs.items() if isinstance(module, nn.Conv2d)}
    widths = {shape[0] for shape in convolved}
    tokens = [at for at, (_, shape) in enumerate(used) if len(shape) == 2 and min(shape) > 1]
    return [
        FeatureMap(
            names[module],
            module,
            shape,
            shape in convolved or (shape[0] in widths and shape[2] not in widths),
            at < max(tokens, default=0),
        )
        for at, (module, shape) in enumerate(used)
        if len(shape) == 3 and shape[1] * shape[2] > 1
    ]


def listed(maps: Sequence[FeatureMap]) -> str:
    return ", ".join(f"{each.name} ({' x '.join(map(str, each.shape))})" for each in maps[-_MOST_LISTED:])


def _graph(node: Any) -> set[Any]:
    """Every step of autograd's graph that leads to `node`."""
    found, waiting = set(), [node]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return found
