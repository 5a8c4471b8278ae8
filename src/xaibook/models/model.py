"""A classifier as the package runs it: images in [0, 1] in, logits out, and faster copies once frozen."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Literal, get_args

import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from xaibook.errors import InputError
from xaibook.models.devices import ieee_fp32
from xaibook.models.kernels import FastKernels, Kind, onednn_wins
from xaibook.seeding import fingerprint

Precision = Literal["fp32", "bf16"]
OutputKind = Literal["logits", "multilabel", "probabilities"]

# How far a fused copy's logits may be from the original's, as a share of the largest.
AGREEMENT = 1e-4
BF16_AGREEMENT = 0.05


class Model(nn.Module):
    """A network behind its own normalisation. A bare module has no `name`, and no normalisation."""

    mean: Tensor
    std: Tensor
    size: tuple[int, int] | None = None  # the height and width that it was trained at, if they were stated
    outputs: OutputKind | None = None  # if that was stated
    class_names: tuple[str, ...] | Literal["imagenet"] | None = None
    notes: tuple[str, ...] = ()  # what was assumed in loading it

    def __init__(
        self,
        network: nn.Module,
        name: str | None = None,
        mean: Sequence[float] = (0.0,),
        std: Sequence[float] = (1.0,),
    ) -> None:
        super().__init__()
        self.network = network
        self.name = name
        self.training = network.training
        self.read_logits: Callable[[nn.Module, Tensor], Tensor] | None = None  # if it returns something else
        self.is_read = name is not None  # whether it is known what the network returns
        # Set only on the engine's copies.
        self.kernels: FastKernels | None = None
        self.channels_last = False
        self.autocast: torch.dtype | None = None
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.normalised(images)
        if self.channels_last:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        precision = torch.autocast(images.device.type, self.autocast) if self.autocast else nullcontext()
        with precision, self.kernels or nullcontext():
            output = self.read_logits(self.network, inputs) if self.read_logits else self.network(inputs)
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.ndim != 2:
            got = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
            raise InputError(f"The model must return logits as (N, classes), not {got}. Wrap it to do so.")
        return logits.float() if self.autocast else logits

    @property
    def multilabel(self) -> bool:
        return self.outputs == "multilabel" or getattr(self.read_logits, "multilabel", False)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Turn the model's logits into its own probabilities: sigmoids if its labels are independent."""
        return logits.sigmoid() if self.multilabel else logits.softmax(-1)

    def normalised(self, images: Tensor) -> Tensor:
        """Normalise into a new tensor, so that a network working in place cannot alter the images."""
        return (images - self.mean.to(images)) / self.std.to(images)

    def place(self, images: Tensor) -> Tensor:
        """Copy `images` to the network's device and precision."""
        tensors = chain(self.network.parameters(), self.network.buffers())
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), images)
        with torch.inference_mode(False):
            return images.detach().to(like, copy=True)

    @property
    def device(self) -> torch.device:
        return self.place(torch.zeros(1)).device

    def fingerprint(self) -> str:
        """Hash the structure, the weights, the normalisation and how its outputs are read."""
        # A function's repr holds its address, which differs between runs.
        structure = [line.split(" at 0x")[0] for line in repr(self.network).splitlines()]
        if self.read_logits or self.outputs not in (None, "logits"):
            structure.append(repr(self.read_logits or self.outputs))
        return fingerprint(structure, self.mean, self.std, *chain(*self.network.state_dict().items()))


def parameter_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


@torch.no_grad()
def in_batches(function: Callable[[Tensor], Tensor], inputs: Tensor, size: int = 16) -> Tensor:
    return torch.cat([function(batch) for batch in inputs.split(size)])


@contextmanager
def frozen_eval(model: nn.Module) -> Iterator[None]:
    """Use `model` frozen and in evaluation mode, with autograd on, then give it back as it was."""
    modes = [(module, module.training) for module in model.modules()]
    weights = [(weight, weight.requires_grad, weight.grad) for weight in model.parameters()]
    try:
        for module, _ in modes:
            module.training = False
        with suppress(NotImplementedError):  # torch.export fixes the mode, and refuses to change it
            model.eval()
        for weight, _, _ in weights:
            weight.requires_grad_(False)
            weight.grad = None
        eager = torch.compiler.set_stance("force_eager")  # compiled code ignores hooks that are added later
        with eager, torch.inference_mode(False), torch.enable_grad(), ieee_fp32(matmul=False):
            yield
    finally:
        for module, training in modes:
            module.training = training
        for weight, requires_grad, grad in weights:
            weight.requires_grad_(requires_grad)
            weight.grad = grad


@dataclass
class Engine:
    """One model in three forms, any of which may be the same object."""

    original: Model  # for code that looks inside it, such as a plug-in or a CAM at a layer of the caller's
    precise: Model  # fused, for what measures small changes of a logit
    fast: Model  # fused, in the precision that the caller chose
    classes: int = 0  # until a pass has shown how many there are
    randomised: dict[int, "Engine"] = field(default_factory=dict)  # by seed, made when first asked for
    probed: dict[Any, Any] = field(default_factory=dict)  # what `probes.once` has learnt of the model

    def plain(self) -> "Engine":
        """Return this engine on torch's usual kernels, which every method can use, for comparing costs."""
        return replace(self, precise=_view(self.precise, None), fast=_view(self.fast, None))


def make_engine(model: Model, image: Tensor, precision: Precision = "fp32", *, fuse: bool = True) -> Engine:
    """Prepare a model for many passes, inside `frozen_eval`.

    Only the shape of `image` counts, so no sample decides for another. `fuse=False` spares the time to make a
    fused copy, which a few passes would not repay.
    """
    precise = fast = fused(model, image) if fuse else model
    if precision == "bf16":
        fast = _view(precise, None)
        fast.autocast = torch.bfloat16
        if fuse and (kernels := FastKernels(fast)).weights:
            # Even where oneDNN does not win, these hold the weights in bf16, and spare each pass the cast.
            wins = any(onednn_wins(kind, torch.bfloat16) for kind in get_args(Kind))
            fast = _on_fast_kernels(fast, _probe(fast, image)) if wins else _view(fast, kernels)
    return Engine(model, precise, fast)


def fused(model: Model, image: Tensor) -> Model:
    """Make a faster copy of a frozen model, for images shaped like `image`.

    It returns `model` itself, which is never changed, if there is nothing to gain or its logits would move.
    """
    if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        folded = _folded(model, _probe(model, image))
        if folded is not None:
            return folded
    linear = any(weight.source.ndim == 2 for weight in FastKernels(model).weights.values())
    if linear and onednn_wins("linear", torch.float32):
        return _on_fast_kernels(model, _probe(model, image))
    return model


def _probe(model: Model, image: Tensor) -> Tensor:
    return model.place(torch.rand(1, *image.shape[-3:], generator=torch.Generator().manual_seed(0)))


def _view(model: Model, kernels: FastKernels | None) -> Model:
    """Return the same network and weights, on other kernels."""
    view = copy.copy(model)
    view.kernels = kernels
    return view


@torch.no_grad()
def _folded(model: Model, probe: Tensor) -> Model | None:
    """Copy `model` with its batch norms folded into their convolutions. None if that changes its logits."""
    try:
        folded = copy.deepcopy(model)
        expected, pairs = _trace(folded, probe)
        for convolution, name in pairs:
            _fuse_conv_bn(folded, convolution, name)
        folded.to(memory_format=torch.channels_last).eval()
        folded.channels_last = True
        faster = _on_fast_kernels(folded, probe, expected)
        return faster if faster is not folded or _agree(folded(probe), expected, AGREEMENT) else None
    except Exception:  # any network may object to being copied or to the layout; it then runs as it is
        return None


@torch.no_grad()
def _on_fast_kernels(model: Model, probe: Tensor, expected: Tensor | None = None) -> Model:
    """Put `model` on the fastest kernels, if that saves time and gives the `expected` logits."""
    kernels = FastKernels(model)
    if not kernels.weights:
        return model
    view = _view(model, kernels)
    try:
        logits = view(probe)
        if not kernels.pays and not model.autocast:
            return model
        expected = model(probe) if expected is None else expected
    except Exception:  # the operators are private, and may refuse a shape
        return model
    return view if _agree(logits, expected, BF16_AGREEMENT if model.autocast else AGREEMENT) else model


def _agree(logits: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((logits - expected).abs().max() <= tolerance * expected.abs().max())


def _trace(model: Model, probe: Tensor) -> tuple[Tensor, list[tuple[Any, str]]]:
    """Return the logits, and each convolution with the batch norm that takes its output untouched."""
    calls: Counter[nn.Module] = Counter()
    last: list[Any] = [None, None, None]  # the latest convolution, its output, and that tensor's version
    pairs = []
    names = {module: name for name, module in model.named_modules()}

    def after_convolution(module: nn.Module, inputs: object, output: Tensor) -> None:
        calls[module] += 1
        last[:] = module, output, output._version

    def before_norm(module: nn.Module, inputs: tuple[Tensor]) -> None:
        calls[module] += 1
        if inputs[0] is last[1] and inputs[0]._version == last[2]:
            pairs.append((last[0], module))

    with ExitStack() as hooks:
        for module in names:
            if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
                continue  # the caller's hook must see what it always saw
            if type(module) in (nn.Conv2d, Conv2dSame):
                hooks.enter_context(module.register_forward_hook(after_convolution))
            elif type(module) in (nn.BatchNorm2d, BatchNormAct2d) and module.track_running_stats:
                hooks.enter_context(module.register_forward_pre_hook(before_norm))
        logits = model(probe)
    return logits, [(first, names[norm]) for first, norm in pairs if calls[first] == calls[norm] == 1]


def _fuse_conv_bn(model: Model, convolution: Any, name: str) -> None:
    norm: Any = model.get_submodule(name)
    statistics = norm.running_mean, norm.running_var, norm.eps
    convolution.weight, convolution.bias = fuse_conv_bn_weights(
        convolution.weight, convolution.bias, *statistics, norm.weight, norm.bias
    )
    convolution.requires_grad_(False)
    model.set_submodule(name, nn.Sequential(norm.act) if isinstance(norm, BatchNormAct2d) else nn.Identity())
