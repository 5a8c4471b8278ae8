"""A frozen layer's product and its input gradient through oneDNN, with the weight packed once.

The operators are the private ones that `torch.compile` emits for frozen networks. A build of torch may lack
them, so nothing here runs on a network before `xaibook.models.kernels` has tried it.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# oneDNN chooses a weight's layout for a batch size. The first input is often one image, and the rest are not.
USUAL_BATCH = 4
_NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")


class PackedLayer(ABC):
    """One weight's two products, each by oneDNN and by torch's usual kernel."""

    weight: Tensor

    def __call__(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        """Compute the layer's output. Gradients reach `inputs` only."""
        return _Frozen.apply(inputs, self, bias) if inputs.requires_grad else self.forward(inputs, bias)

    @abstractmethod
    def forward(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def backward(self, gradient: Tensor, input_shape: torch.Size) -> Tensor: ...

    @abstractmethod
    def plain_forward(self, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def plain_backward(self, gradient: Tensor, input_shape: torch.Size) -> Tensor: ...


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


class PackedLinear(PackedLayer):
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


class PackedConvolution(PackedLayer):
    """A square convolution with no groups or dilation, on inputs that are laid out channels last."""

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


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)
