"""Passes on made-up images, which show whether a method that looks inside a network would see all of it."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from xaibook.errors import NotApplicable
from xaibook.models.model import Engine, Model
from xaibook.seeding import global_seed

T = TypeVar("T")
CallKey = tuple[nn.Module, int]  # a module, and which of its calls, from 1
_STOCK = re.compile(r"timm\.|torch\.nn\.(?!modules\.padding)|xaibook\.(papers|models\.vit_shapley)")
_SPOTS = ((1, 2), (6, 1), (5, 6))  # cells of an 8 x 8 board, which no flip or rotation maps to themselves
_INSTEAD = "Or use occlusion, rise or lime, which need only the model's output."


class Call(NamedTuple):
    output: Tensor
    node: Any  # in autograd's graph
    alone: bool  # the module returned this tensor, and not a tuple that starts with it
    tracked: bool  # the output came with a gradient


def once(engine: Engine, probe: Callable[..., T], model: Model, images: Tensor, *settings: Hashable) -> T:
    """Call `probe(model, images, *settings)` once for an engine and an image size, and repeat its answer."""
    key = probe, model.network, images.shape[1:], settings
    if key not in engine.probed:
        try:
            engine.probed[key] = probe(model, images, *settings)
        except NotApplicable as error:
            engine.probed[key] = NotApplicable(str(error))  # without the traceback, which holds tensors
    if isinstance(engine.probed[key], NotApplicable):
        raise NotApplicable(str(engine.probed[key]))
    return engine.probed[key]


def is_stock(network: nn.Module) -> bool:
    """Tell whether it has only timm's, torch's and the book's layers, which need no probing."""
    return all(
        _STOCK.match(type(module).__module__)
        and not (vars(module).get("forward") or vars(module).get("grad_checkpointing"))
        for module in network.modules()
    )


def watch(
    model: Model, image: Tensor, replacements: Mapping[CallKey, Call] | None = None
) -> tuple[Tensor, dict[CallKey, Call]]:
    """Return one pass's logits and its modules' calls, in order. Some may be given another pass's output."""
    calls: dict[CallKey, Call] = {}
    counts: Counter[nn.Module] = Counter()

    def record(module: nn.Module, inputs: object, output: Any) -> Tensor | None:
        first = output[0] if isinstance(output, tuple) and output else output
        if not isinstance(first, Tensor) or not first.is_floating_point():
            return None
        counts[module] += 1
        key = module, counts[module]
        if first is not output:
            calls[key] = Call(first.detach(), first.grad_fn, False, first.requires_grad)
            return None
        output = replacements[key].output if replacements and key in replacements else output
        # The copy has a node of its own, which outlasts an in-place activation.
        copy = (output if output.requires_grad else output.detach().requires_grad_()).clone()
        calls[key] = Call(output.detach(), copy.grad_fn, True, output.requires_grad)
        return copy

    with ExitStack() as hooks, torch.enable_grad(), global_seed(0):
        for module in model.network.modules():
            # TorchScript refuses hooks, but the outermost scripted module still runs them.
            hooks.enter_context(nn.Module.register_forward_hook(module, record))
        return model(image), calls


def upstream(node: Any) -> set[Any]:
    """Collect every step of autograd's graph that leads to `node`, and the tensors that it starts from."""
    visited = set()
    waiting = [node]
    while waiting:
        if (node := waiting.pop()) is not None and node not in visited:
            visited |= {node, getattr(node, "variable", node)}
            waiting += [earlier for earlier, _ in node.next_functions]
    return visited


def output_of(model: Model, image: Tensor, module: nn.Module, *, before: bool = False) -> Tensor:
    """Run the model only as far as `module`, and return its output, or with `before` its input."""
    seen: list[Tensor] = []

    def stop(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        seen.append(inputs[0] if before else output)
        raise _Reached

    with module.register_forward_hook(stop), suppress(_Reached), torch.no_grad(), global_seed(0):
        model(image)
    return seen[0]


class _Reached(Exception):
    """Ends a pass early."""


def check_eager(network: nn.Module) -> None:
    if any(
        isinstance(part, ScriptModule) or hasattr(part, "range_constraints") for part in network.modules()
    ):
        raise NotApplicable("TorchScript or torch.export hides this model's layers. Pass the plain module.")


def check_gradient(model: Model, images: Tensor, layer: nn.Module | None = None) -> None:
    """Refuse a model in which autograd cannot follow every path from the image, or from `layer`."""
    if is_stock(model.network):
        return
    image, other = _noise(images)
    logits, calls = watch(model, image.requires_grad_())
    reached = upstream(logits.grad_fn)
    if any(type(node).__name__ == "CheckpointFunctionBackward" for node in reached):
        raise NotApplicable(
            f"Reentrant checkpointing hides the gradient. Set use_reentrant=False. {_INSTEAD}"
        )
    # Layers off the graph do no harm if they are unused, or if they are the same for every image.
    lost: set[CallKey] = set()
    for key, call in calls.items():
        if key[0] is layer:
            lost.clear()  # what comes before it does not matter
        if call.node not in reached or not (call.tracked or key[0] is layer):
            lost.add(key)
    swapped = {key: call for key, call in watch(model, other)[1].items() if key in lost} if lost else {}
    if (layer is None and image not in reached) or (
        swapped and not _same(watch(model, image, swapped)[0], logits)
    ):
        raise NotApplicable(
            "The gradient does not pass through all of this model: a part of it runs under "
            f"torch.no_grad(), is detached, or leaves torch. Remove that from its forward. {_INSTEAD}"
        )


def check_grid(
    model: Model, images: Tensor, layer: nn.Module, backbone: nn.Module | None, sole: bool
) -> None:
    """Refuse a layer whose grid would not lie on the image.

    With `sole`, all that the logits know of the image must also come through `backbone`, or else the layer.
    """
    if is_stock(model.network):
        return
    image, other = _noise(images)
    logits, calls = watch(model, image.requires_grad_())
    last = next((key for key in reversed(calls) if key[0] is layer), None)
    if last is None:
        raise NotApplicable("This model's forward never gets a tensor from the layer to be read.")
    feeding = upstream(calls[last].node)
    members = set((backbone or model.network).modules())
    convolutions = [
        key[0]
        for key in list(calls)[: list(calls).index(last) + 1]
        if isinstance(key[0], nn.Conv2d) and key[0] in members
        if calls[key].node in feeding or image not in feeding
    ]
    # A 1 x 1 convolution may only adapt the colours, ahead of a crop.
    stem = next((conv for conv in convolutions if conv.kernel_size != (1, 1)), None)
    stem = stem or next(reversed(convolutions), None)
    if stem and ((stem, 2) in calls or len(calls[stem, 1].output) != 1):
        raise NotApplicable(
            "This model runs its network on several views of an image, such as flips or tiles, so it has no "
            f"one grid. Pass the network itself. {_INSTEAD}"
        )
    gate = (stem, 1) if backbone and stem else last
    if sole and not _same(watch(model, other, {gate: calls[gate]})[0], logits):
        raise NotApplicable(
            "The logits also depend on another branch, as in an ensemble, which this map would leave out. "
            f"Explain one member, or name a CAM's layer with layer=, or --layer. {_INSTEAD}"
        )
    if stem and not all(_stays_in_place(model, image.detach(), stem, cell) for cell in _SPOTS):
        raise NotApplicable(
            "This model crops, pads, flips or rotates the image inside its forward, so its grid does not lie "
            f"on the image. Do that to the images beforehand. {_INSTEAD}"
        )


def _stays_in_place(model: Model, image: Tensor, stem: nn.Conv2d, cell: tuple[int, int]) -> bool:
    """Tell whether a spot reaches the first convolution at the same shares of the height and the width."""
    size = torch.tensor(image.shape[-2:])
    start = torch.tensor(cell) * size // 8
    end = start + (size // 8).clamp(min=1)
    colour = torch.linspace(1, 0.6, image.shape[1])[:, None, None]
    views = []
    for paint in (colour, 1 - colour):
        image[0, :, start[0] : end[0], start[1] : end[1]] = paint.to(image)
        views.append(output_of(model, image, stem, before=True).float().cpu())
    change = (views[0] - views[1]).abs().sum((0, 1))
    seen_size = torch.tensor(change.shape)
    centre = ((change > change.max() / 2).nonzero() + 0.5).mean(0) / seen_size
    # A pixel is lost to rounding, and a convolution's own padding may be written as a layer before it.
    padding = (torch.tensor(stem.kernel_size) - torch.tensor(stem.stride)) / 2
    tolerance = (padding / seen_size).maximum(1 / size.minimum(seen_size)).clamp(min=0.01)
    return bool(((centre - (start + end) / 2 / size).abs() <= tolerance).all())


def _noise(images: Tensor) -> tuple[Tensor, Tensor]:
    """Make a bright and a dark image of the same size as `images`, so that no sample decides for another."""
    noise = torch.rand(2, 1, *images.shape[1:], generator=torch.Generator().manual_seed(0))
    return noise[0].to(images, copy=True), (noise[1] ** 4).to(images)


def _same(logits: Tensor, expected: Tensor) -> bool:
    return not (logits - expected).abs().max() > 1e-5 * expected.abs().max()
