"""B-cos layers (Böhle et al., 2022). They have no bias, so a network of them computes f(x) = W(x) x."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from xaibook.errors import InputError, unknown
from xaibook.models.model import frozen_eval


class Dynamic(nn.Module):
    """A layer that is linear once some factors of its input are held constant."""

    explaining = False

    def constant(self, factor: Tensor) -> Tensor:
        return factor.detach() if self.explaining else factor


@contextmanager
def explanation_mode(network: nn.Module) -> Iterator[None]:
    """Make the gradient the dynamic linear weight W(x). The outputs stay the same."""
    layers = [(layer, layer.explaining) for layer in network.modules() if isinstance(layer, Dynamic)]
    try:
        for layer, _ in layers:
            layer.explaining = True
        with frozen_eval(network):
            yield
    finally:
        for layer, explaining in layers:
            layer.explaining = explaining


def unit_rows(weight: Tensor) -> Tensor:
    return functional.normalize(weight.flatten(1)).view_as(weight)


class BcosConv(Dynamic):
    r""":math:`z\,|z| / \|p\|` with :math:`z = \hat w \cdot p` on each patch p: a B-cos unit with B = 2.

    The kernel is stored at unit length, so whatever loads or trains it must keep it so.
    """

    def __init__(self, inputs: int, outputs: int, side: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.side = side
        self.stride = stride
        self.weight = nn.Parameter(unit_rows(torch.randn(outputs, inputs, side, side)))

    def linear(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, self.weight, stride=self.stride, padding=self.side // 2)

    def forward(self, x: Tensor) -> Tensor:
        z = self.linear(x)
        squares = self.constant(x).square().sum(1, keepdim=True)
        patches = functional.avg_pool2d(squares, self.side, self.stride, self.side // 2, divisor_override=1)
        return z * (self.constant(z).abs() * (patches + 1e-6).rsqrt())


class BcosLinear(Dynamic):
    """The same unit on the last axis."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(unit_rows(torch.randn(outputs, inputs)))

    def forward(self, x: Tensor) -> Tensor:
        z = functional.linear(x, self.weight)
        return z * self.constant(z.abs() / (x.norm(dim=-1, keepdim=True) + 1e-12))


class Gain(nn.Module):
    """One factor a channel: what an uncentred batch norm with no shift is at test time."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight.to(x.dtype)[:, None, None]  # under autocast, the features stay in bf16


class Norm(Dynamic):
    """A layer norm with no shift: of each token, or with `whole` of an image's entire (C, H, W) map."""

    def __init__(self, channels: int, *, whole: bool = False) -> None:
        super().__init__()
        self.whole = whole
        self.weight = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        variance, mean = torch.var_mean(x, (1, 2, 3) if self.whole else -1, correction=0, keepdim=True)
        weight = self.weight[:, None, None] if self.whole else self.weight
        return weight * (x - mean) * (self.constant(variance) + 1e-5).rsqrt()


class Attention(Dynamic):
    """Self-attention, which is linear in its values once its queries and keys are held constant."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = Norm(width)
        self.to_qkv = nn.Linear(width, 3 * width, bias=False)
        self.to_out = BcosLinear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        parts = self.to_qkv(self.norm(tokens)).unflatten(-1, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(self.constant(query), self.constant(key), value)
        return self.to_out(mixed.transpose(1, 2).flatten(2))


def six_channels(images: Tensor) -> Tensor:
    """Return (r, g, b, 1 - r, 1 - g, 1 - b), so that a dark pixel can contribute as much as a bright one."""
    if images.ndim != 4 or images.shape[1] != 3:
        raise InputError(f"A B-cos network takes colour images as (N, 3, H, W), not {tuple(images.shape)}.")
    return torch.cat([images, 1 - images], 1)


class BcosNetwork(nn.Module):
    """Named stages from six channels to logits. Between any two of them the features are (N, C, H, W)."""

    def __init__(self, stages: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.stages = nn.Sequential(OrderedDict(stages))

    def forward(self, images: Tensor) -> Tensor:
        return self.stages(six_channels(images))

    def split(self, layer: str) -> tuple[nn.Sequential, nn.Sequential]:
        """Return the stages up to and including `layer`, and those after it."""
        names = [name for name, _ in self.stages.named_children()][:-1]
        if layer not in names:
            raise unknown("layer", layer, names)
        cut = names.index(layer) + 1
        return self.stages[:cut], self.stages[cut:]
