"""A classifier as the rest of the package sees it: images in [0, 1] in, logits out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from xaibook.errors import InputError
from xaibook.seeding import fingerprint


class Model(nn.Module):
    """A network behind its own normalisation. A bare module has no `name`, and no normalisation."""

    mean: Tensor
    std: Tensor
    kernels: AbstractContextManager[Any] | None = None  # set only on the engine's copies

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
        # Set only on the engine's copies.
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
        """Hash the structure, the weights and the normalisation."""
        # A function's repr holds its address, which differs between runs.
        structure = [line.split(" at 0x")[0] for line in repr(self.network).splitlines()]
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
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    precision = convolutions.fp32_precision
    try:
        convolutions.fp32_precision = "ieee"  # by default a GPU convolves in TF32, which has 10 bits
        model.eval()
        for weight, _, _ in weights:
            weight.requires_grad_(False)
            weight.grad = None
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        convolutions.fp32_precision = precision
        for module, training in modes:
            module.training = training
        for weight, requires_grad, grad in weights:
            weight.requires_grad_(requires_grad)
            weight.grad = grad
