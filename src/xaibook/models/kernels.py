"""Sending a frozen network's linear layers and convolutions to the fastest kernel on this processor.

oneDNN's operators, which take a weight packed once, are the private ones that `torch.compile` emits. A build
of torch may lack them, so none runs on a network before a trial.
"""

import os
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, has_torch_function
from torch.utils._python_dispatch import _get_current_dispatch_mode

Kind = Literal["linear", "pointwise", "spatial"]  # the last two are 1 x 1 and larger convolutions

# Below these, calling oneDNN costs more than it can save.
MIN_WEIGHTS = 2**12
MIN_MULTIPLICATIONS = 2**23
# The context sees every operation of a pass, and each costs about as long as this many multiplications.
OPERATION_COST = 2**21
# oneDNN chooses a weight's layout for a batch size. The first input is often one image, and the rest are not.
USUAL_BATCH = 4

# For each kind: a typical weight, one thread's input, and the gain that oneDNN must show. Torch multiplies
# matrices with another library, and a near tie with it should not be settled by noise.
_TRIALS: dict[Kind, tuple[tuple[int, ...], tuple[int, ...], float]] = {
    "linear": ((768, 768), (256, 768), 1.1),
    "pointwise": ((1024, 512, 1, 1), (4, 512, 7, 7), 1.0),
    "spatial": ((256, 256, 3, 3), (4, 256, 7, 7), 1.0),
}
_REPEATS = 5
_NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")
_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


def fast_kernels(network: nn.Module) -> AbstractContextManager[Any]:
    """Make a context in which a frozen network's large layers use this processor's fastest kernels.

    The network is not changed or copied. Weights are packed when first used and kept with the context, so
    make the context once and enter it as often as needed. Outputs and input gradients change only by
    rounding. A layer whose weights need a gradient keeps torch's kernel, and so does a convolution whose
    input is not laid out channels last. The transforms of `torch.func` cannot run inside.

    The context does nothing on a GPU, or where torch's kernels are faster for most of the weights.
    `network` is any module: its layers may call `linear` and `conv2d` of `torch.nn.functional` themselves.
    """
    kernels = FastKernels(network)
    weights = [weight.source for weight in kernels.weights.values()]
    gaining = sum(weight.numel() for weight in weights if onednn_wins(_kind(weight), torch.float32))
    return kernels if 2 * gaining > sum(weight.numel() for weight in weights) else nullcontext()


def _kind(weight: Tensor) -> Kind:
    return "linear" if weight.ndim == 2 else "pointwise" if weight.shape[-1] == 1 else "spatial"


class FastKernels(TorchFunctionMode):
    """The context of `fast_kernels`. Under autocast it also keeps each weight in autocast's precision."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.weights = {
            id(weight): _Weight(weight)
            for weight in network.parameters()
            if weight.is_cpu
            and weight.dtype == torch.float32
            and weight.ndim in (2, 4)
            and weight.numel() >= MIN_WEIGHTS
            and not weight.is_inference()
        }
        self._operations = 0

    @property
    def pays(self) -> bool:
        """Whether passes like those so far, but of a usual batch, save more time than the context costs.

        In a network of many small layers they do not, unless oneDNN is much the faster.
        """
        saved = sum(weight.saved for weight in self.weights.values())
        return USUAL_BATCH * saved / torch.get_num_threads() > OPERATION_COST * self._operations

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._operations += 1
        if function is not functional.linear and function is not functional.conv2d:
            return function(*args, **kwargs or {})
        given = dict(zip(_ARGUMENTS, args, strict=False)) | (kwargs or {})
        inputs = given.pop("input")
        bias = given.pop("bias", None)
        weight = self.weights.get(id(given.pop("weight")))
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else inputs.dtype
        if weight is None or not weight.frozen(bias) or not _may_reroute(inputs, dtype):
            return function(*args, **kwargs or {})
        geometry = () if function is functional.linear else _geometry(inputs, weight.source, **given)
        layer = None if geometry is None else weight.layer(inputs, dtype, geometry)
        if layer is None:
            return function(inputs, weight.cast(dtype), bias, **given)
        inputs = inputs.to(dtype)
        bias = None if bias is None else bias.to(dtype).contiguous()
        return _Frozen.apply(inputs, layer, bias) if inputs.requires_grad else layer.forward(inputs, bias)


class _Weight:
    """A parameter's other forms, which are dropped if it changes."""

    def __init__(self, source: Tensor) -> None:
        self.source = source
        self.casts: dict[torch.dtype, Tensor] = {}
        self.layers: dict[Hashable, PackedLayer] = {}
        self.saved = 0.0  # the time that oneDNN has saved by its trial, in multiplications
        self._stamp: tuple[int, int] | None = None

    def frozen(self, bias: Tensor | None) -> bool:
        learning = self.source.requires_grad or (bias is not None and bias.requires_grad)
        stamp = None
        if self.source.dtype == torch.float32 and not (learning and torch.is_grad_enabled()):
            stamp = self.source._version, self.source.data_ptr()
        if stamp != self._stamp:
            self.casts = {}
            self.layers = {}
            self._stamp = stamp
        return stamp is not None

    def cast(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self.casts:
            with torch.inference_mode(False):  # a later call may want a gradient
                self.casts[dtype] = self.source.detach().to(dtype)
        return self.casts[dtype]

    def layer(self, inputs: Tensor, dtype: torch.dtype, geometry: tuple[int, ...]) -> "PackedLayer | None":
        """Return the packed layer, if oneDNN is the faster for this input."""
        shape = self.source.shape
        stride = geometry[0] if geometry else 1
        if inputs.ndim < 2 or inputs.shape[1 if geometry else -1] != shape[1]:
            return None
        multiplications = inputs.numel() // shape[1] // stride**2 * shape.numel()
        kind = _kind(self.source)
        if multiplications < MIN_MULTIPLICATIONS or not onednn_wins(kind, dtype):
            return None
        self.saved += multiplications * (1 - 1 / _gain(kind, dtype, torch.get_num_threads()))
        if (dtype, geometry) not in self.layers:
            make = PackedConvolution if geometry else PackedLinear
            self.layers[dtype, geometry] = make(self.cast(dtype), inputs.shape, *geometry)
        return self.layers[dtype, geometry]


def is_checkpointing() -> bool:
    """Tell whether this code will run again in the backward pass, outside any of torch's function modes."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def _may_reroute(inputs: Tensor, dtype: torch.dtype) -> bool:
    """Tell whether oneDNN may take the call. Relevance rules and memory counts must see the usual one."""
    watched = has_torch_function((inputs,)) or _get_current_dispatch_mode() is not None or is_checkpointing()
    fits = inputs.dtype == torch.float32 or (inputs.dtype == dtype and torch.is_autocast_enabled("cpu"))
    return not watched and fits and inputs.is_cpu and inputs.layout == torch.strided and not inputs.is_nested


def _geometry(
    inputs: Tensor, weight: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> tuple[int, int] | None:
    """Return the stride and the padding, if `PackedConvolution` can stand in and would keep the layout."""
    stride, padding, dilation = (
        set(value) if isinstance(value, list | tuple) else {value} for value in (stride, padding, dilation)
    )
    square = len(stride) == len(padding) == 1 and weight.shape[-1] == weight.shape[-2]
    if not square or dilation != {1} or groups != 1 or inputs.ndim != 4 or inputs.stride(1) != 1:
        return None
    return None if padding & {"same", "valid"} else (stride.pop(), padding.pop())


def onednn_wins(kind: Kind, dtype: torch.dtype) -> bool:
    """Tell whether oneDNN, with packed weights, beats torch's usual kernel on such layers here.

    A short trial decides, once in a process for each number of threads. It loses if its operators are missing
    or disagree with torch's, or if `XAIBOOK_KERNELS` is "plain".
    """
    if os.environ.get("XAIBOOK_KERNELS") == "plain" or not torch.backends.mkldnn.enabled:
        return False
    return _gain(kind, dtype, torch.get_num_threads()) > _TRIALS[kind][2]


@cache
def _gain(kind: Kind, dtype: torch.dtype, threads: int) -> float:
    """Time torch over oneDNN, for a product and its input gradient. It is 0 if oneDNN is of no use."""
    weight_shape, (batch, *input_shape), _ = _TRIALS[kind]
    draw = partial(torch.rand, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")
    weight = draw(weight_shape) - 0.5
    inputs = draw(batch * min(threads, 8), *input_shape)

    def both(forward: Callable[..., Tensor], backward: Callable[..., Tensor]) -> Tensor:
        return backward(forward(inputs), inputs.shape)

    try:
        if kind == "linear":
            layer: PackedLayer = PackedLinear(weight, inputs.shape)
        else:
            weight, inputs = map(_channels_last, (weight, inputs))
            layer = PackedConvolution(weight, inputs.shape, 1, weight.shape[-1] // 2)
        packed = partial(both, layer.forward, layer.backward)
        plain = partial(both, layer.plain_forward, layer.plain_backward)
        actual = packed().float()
        expected = plain().float()
    except (AttributeError, RuntimeError, TypeError):  # no such operator, or none for this precision
        return 0.0
    if not (actual - expected).norm() <= max(1e-4, 2 * torch.finfo(dtype).eps) * expected.norm():
        return 0.0
    # In turns, so that a slow spell of the machine falls on both.
    times = [(_seconds(plain), _seconds(packed)) for _ in range(_REPEATS)]
    plain_times, packed_times = zip(*times, strict=True)
    return min(plain_times) / min(packed_times)


def _seconds(work: Callable[[], Any]) -> float:
    """Time `work` by this thread's clock, which other programs do not add to, unless it is too coarse."""
    thread_start = time.thread_time()
    wall_start = time.perf_counter()
    work()
    thread = time.thread_time() - thread_start
    wall = time.perf_counter() - wall_start
    return min(thread or wall, wall)


class PackedLinear:
    """A weight's product and its input gradient, each by oneDNN and by torch's plain kernel."""

    def __init__(self, weight: Tensor, input_shape: torch.Size) -> None:
        self.weight = weight
        self._rows = input_shape[:-1].numel() * max(1, USUAL_BATCH // input_shape[0])
        self._packed = self._pack(weight)

    def forward(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), self._packed, bias, *_NO_ACTIVATION)

    def backward(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        gradient = gradient.contiguous()
        return torch.ops.mkldnn._linear_pointwise(gradient, self._transposed, None, *_NO_ACTIVATION)

    def plain_forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight)

    def plain_backward(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        return gradient @ self.weight

    @cached_property
    def _transposed(self) -> Tensor:
        return self._pack(self.weight.T)

    def _pack(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), self._rows)


class PackedConvolution:
    """The same for a square convolution with no groups or dilation, on inputs laid out channels last."""

    def __init__(self, weight: Tensor, input_shape: torch.Size, stride: int = 1, padding: int = 0) -> None:
        self.weight = weight
        self.stride = stride
        self.padding = padding
        shape = [max(input_shape[0], USUAL_BATCH), *input_shape[1:]]
        self._geometry = [padding] * 2, [stride] * 2, [1, 1], 1
        self._packed = torch.ops.mkldnn._reorder_convolution_weight(
            _channels_last(weight), *self._geometry, shape
        )
        self._reverse: PackedConvolution | None = None

    def forward(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise(
            _channels_last(inputs), self._packed, bias, *self._geometry, *_NO_ACTIVATION
        )

    def backward(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        """Compute the input gradient as a convolution by the flipped kernel."""
        side = self.weight.shape[-1]
        if self.stride == 1 and self.padding < side:
            return self._reversed(gradient, side - 1 - self.padding)
        if input_shape[1] > 4:
            return self.plain_backward(gradient, input_shape)
        # A stem's three colours would leave most of a vector register empty. Each offset within a stride
        # becomes a channel of its own, and is shuffled back into place.
        padded = functional.pixel_shuffle(self._reversed(gradient, (side - 1) // self.stride), self.stride)
        bottom, right = (input_shape[axis] + self.padding - padded.shape[axis] for axis in (2, 3))
        return functional.pad(padded, (-self.padding, right, -self.padding, bottom))

    def plain_forward(self, inputs: Tensor) -> Tensor:
        return functional.conv2d(inputs, self.weight, None, self.stride, self.padding)

    def plain_backward(self, gradient: Tensor, input_shape: torch.Size) -> Tensor:
        # Only the shape and the layout of this stand-in are read.
        inputs = torch.empty(input_shape, dtype=gradient.dtype, memory_format=torch.channels_last)
        padding, stride, dilation, groups = self._geometry
        wanted = [True, False, False]
        return torch.ops.aten.convolution_backward(
            gradient, inputs, self.weight, None, stride, padding, dilation, False, [0, 0], groups, wanted
        )[0]

    def _reversed(self, gradient: Tensor, padding: int) -> Tensor:
        if self._reverse is None:
            weight = self.weight
            if self.stride > 1:
                short = -weight.shape[-1] % self.stride
                weight = functional.pixel_unshuffle(functional.pad(weight, (0, short, 0, short)), self.stride)
            self._reverse = PackedConvolution(weight.flip(2, 3).transpose(0, 1), gradient.shape, 1, padding)
            self._reverse.weight = weight[:0]  # only the packed form is needed
        return self._reverse.forward(gradient)


PackedLayer = PackedLinear | PackedConvolution


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: PackedLayer, bias: Tensor | None) -> Tensor:
        context.layer = layer
        context.input_shape = inputs.shape
        # Autograd forbids an in-place activation on a view that was made here.
        return layer.forward(inputs, bias).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # For a second derivative, this product needs a gradient of its own.
        product = context.layer.plain_backward if torch.is_grad_enabled() else context.layer.backward
        return product(gradient, context.input_shape), None, None


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)
