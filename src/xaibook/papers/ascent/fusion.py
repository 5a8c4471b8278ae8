"""What ASCENT-ViT (Sinha et al., 2025) adds to a backbone's tokens: a multi-scale encoder, deformable
attention over its maps, and their fusion, as in its paper, in its code and in our controls.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise, product
from typing import Literal

import torch
from timm.layers import Attention, Mlp
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from xaibook.errors import InputError
from xaibook.models.model import parameter_count

PyramidSource = Literal["learned", "frozen", "noise", "one_scale"]
Form = Literal["none", "paper", "code", "mlp", "self_attention", "scaled"]
SAMPLES = 12  # of each head, over all levels


def level_sides(side: int) -> list[int]:
    """Return the sides of the three maps, for an image of `side` pixels."""
    return [-(-side // stride) for stride in (8, 16, 32)]


class Encoder(nn.Module):
    r"""The multi-scale encoder (MSE): :math:`c_l = \mathrm{ReLU}(W_l f_l + b_l) + e_l` at strides 8, 16, 32.

    It is a small CNN. "frozen" keeps its first, random weights; "one_scale" gives only the middle map.
    """

    def __init__(self, channels: int, side: int, width: int, stem: int, source: PyramidSource) -> None:
        super().__init__()
        self.side = side
        self.first = 1 if source == "one_scale" else 0
        widths = [stem, 2 * stem, 4 * stem, 4 * stem][: 4 - self.first]
        self.sides = level_sides(side)[self.first : len(widths) - 1]
        self.stem = nn.Sequential(
            _unit(channels, stem, 2), _unit(stem, stem, 1), _unit(stem, stem, 1), nn.MaxPool2d(3, 2, 1)
        )
        self.stages = nn.ModuleList(_unit(inputs, outputs, 2) for inputs, outputs in pairwise(widths))
        self.projections = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in widths[1 + self.first :])
        self.levels = nn.Parameter(torch.randn(len(self.sides), width))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        self.requires_grad_(source != "frozen")

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return each map as (B, side, side, D)."""
        if images.shape[-1] != self.side:
            images = interpolate(images, self.side, mode="bilinear", antialias=images.shape[-1] > self.side)
        features = [self.stem(images.contiguous(memory_format=torch.channels_last))]
        for stage in self.stages:
            features.append(stage(features[-1]))
        stages = zip(self.projections, features[1 + self.first :], strict=True)
        maps = [project(stage).relu_().permute(0, 2, 3, 1) for project, stage in stages]
        return [cells + level.to(cells.dtype) for cells, level in zip(maps, self.levels, strict=True)]


class Noise(nn.Module):
    """Maps of the encoder's shapes that never saw the image: drawn anew in training, and fixed in tests.

    A batch's images share one draw, so each map is (1, side, side, D).
    """

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.sides = level_sides(side)
        self.levels = nn.Parameter(torch.randn(len(self.sides), width))

    def forward(self, images: Tensor) -> list[Tensor]:
        generator = None if self.training else torch.Generator().manual_seed(0)
        noise = [torch.randn(side, side, self.levels.shape[1], generator=generator) for side in self.sides]
        return [cells.to(level)[None] + level for cells, level in zip(noise, self.levels, strict=True)]


def _unit(inputs: int, outputs: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(True))


class DeformableAttention(nn.Module):
    r"""Multi-scale deformable attention (MSDA): a query chooses a few points of each map, and their weights.

    :math:`W_o \big[\sum_{l,k} a_{mlk}(q)\, (W_v c_l)_m (p + o_{mlk}(q))\big]_m` for heads m, levels l and
    points k (Zhu et al., 2021). The reference p is the middle of the query's own cell.
    """

    def __init__(self, width: int, heads: int, levels: int, points: int) -> None:
        super().__init__()
        if width % heads:
            raise InputError(f"{heads} heads do not divide tokens of width {width}. Choose a divisor.")
        self.shape = heads, levels, points
        self.offsets = nn.Linear(width, heads * levels * points * 2)
        self.weights = nn.Linear(width, heads * levels * points)
        self.values = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        for layer in (self.offsets, self.weights, self.values, self.output):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)
        for layer in (self.values, self.output):
            nn.init.xavier_uniform_(layer.weight)
        # Each head starts on a ray of its own, with its points one cell apart.
        angles = torch.arange(heads) * 2 * math.pi / heads
        rays = torch.stack([angles.cos(), angles.sin()], 1)
        rays = rays / rays.abs().amax(1, keepdim=True)
        steps = torch.arange(1, points + 1).expand(levels, points)
        self.offsets.bias.data = (rays[:, None, None] * steps[..., None]).flatten()

    def sampling(self, queries: Tensor, sides: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return, for a square grid of queries, (B, N, heads, levels, points, 2) places as x, y in shares of
        the image's side, and their weights, which sum to 1 for each head."""
        grid = math.isqrt(queries.shape[1])
        middles = (torch.arange(grid, device=queries.device) + 0.5) / grid
        references = torch.cartesian_prod(middles, middles).flip(1)[:, None, None, None]
        cells = torch.tensor(sides, device=queries.device)[:, None, None]
        places = references + self.offsets(queries).unflatten(2, (*self.shape, 2)) / cells
        weights = self.weights(queries).unflatten(2, (self.shape[0], -1)).softmax(-1, dtype=places.dtype)
        return places, weights.unflatten(3, self.shape[1:])

    def forward(self, queries: Tensor, maps: Sequence[Tensor]) -> Tensor:
        """Attend from (B, N, D) queries to a (B or 1, side, side, D) map for each level."""
        sides = [cells.shape[1] for cells in maps]
        places, weights = (part.transpose(1, 2) for part in self.sampling(queries, sides))
        values = self.values(torch.cat([cells.flatten(1, 2) for cells in maps], 1))
        values = values.unflatten(2, (self.shape[0], -1)).transpose(1, 2)
        cells, shares = bilinear_cells(places, sides)
        shares = (shares * weights[:, :, :, None]).to(values.dtype)
        # A CPU applies a matrix from queries to cells several times faster than it runs `grid_sample`,
        # provided that the matrix is one image's, and so stays in its cache.
        images = zip(
            cells.flatten(3), shares.flatten(3), values.expand(len(queries), -1, -1, -1), strict=True
        )
        shape = *places.shape[1:3], values.shape[2]
        read = [own.new_zeros(shape).scatter_add_(2, index, share) @ own for index, share, own in images]
        return self.output(torch.stack(read).transpose(1, 2).flatten(2))


def bilinear_cells(places: Tensor, sides: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Find the four cells around each of (..., levels, points, 2) `places`, and their bilinear shares.

    Both are (..., 4, levels, points). Cells are numbered through all the maps. One outside has no share.
    """
    side = places.new_tensor(sides)[:, None].expand(places.shape[-3:-1]).flatten()
    first = places.new_tensor([0, *accumulate(n**2 for n in sides[:-1])]).repeat_interleave(places.shape[-2])

    def neighbours(axis: int) -> list[tuple[Tensor, Tensor]]:
        position = places[..., axis].flatten(-2) * side - 0.5
        below = position.detach().nan_to_num().floor()  # a run that diverges must not index out of bounds
        pairs = (below, 1 + below - position), (below + 1, position - below)
        return [(inside := at.clamp(min=0).minimum(side - 1), share * (inside == at)) for at, share in pairs]

    corners = list(product(neighbours(1), neighbours(0)))
    cells = torch.stack([first + row * side + column for (row, _), (column, _) in corners], -2).long()
    shares = torch.stack([down * across for (_, down), (_, across) in corners], -2)
    return cells.unflatten(-1, places.shape[-3:-1]), shares.unflatten(-1, places.shape[-3:-1])


class Fusion(nn.Module):
    """Leaves the tokens as they are. Every fusion takes (B, prefix + N, D), with any class token first."""

    def __init__(self, psi: float = 0.0) -> None:
        super().__init__()
        self.psi = psi

    def added(self, tokens: Tensor, images: Tensor) -> Tensor:
        """Return the learned term, which is the only way in for the image."""
        return torch.zeros_like(tokens)

    def joined(self, tokens: Tensor, added: Tensor) -> Tensor:
        return tokens + added


class Scaled(Fusion):
    r""":math:`(1 + \psi)\, x`: what the released code does before it has learned anything."""

    def joined(self, tokens: Tensor, added: Tensor) -> Tensor:
        return (1 + self.psi) * tokens + added


class Normed(Fusion):
    r""":math:`\mathrm{LN}(z + \psi\, I \odot t)` on the patches, for some term t. The class token passes."""

    def __init__(self, width: int, prefix: int, psi: float) -> None:
        super().__init__(psi)
        self.prefix = prefix
        self.norm = nn.LayerNorm(width, 1e-6)
        self.gate = nn.Parameter(torch.full((width,), 0.01))

    def added(self, tokens: Tensor, images: Tensor) -> Tensor:
        if not self.psi:
            return torch.zeros_like(tokens)
        return pad(self.psi * self.gate * self.term(tokens[:, self.prefix :], images), (0, 0, self.prefix, 0))

    def term(self, patches: Tensor, images: Tensor) -> Tensor:
        raise NotImplementedError

    def joined(self, tokens: Tensor, added: Tensor) -> Tensor:
        return torch.cat([tokens[:, : self.prefix], self.norm((tokens + added)[:, self.prefix :])], 1)


class PyramidReader(nn.Module):
    r""":math:`\mathrm{MSDA}(\mathrm{LN}(z), \mathrm{LN}(c))`, where c is the image's pyramid."""

    def __init__(self, pyramid: Encoder | Noise, width: int, heads: int) -> None:
        super().__init__()
        levels = len(pyramid.sides)
        self.pyramid = pyramid
        self.query_norm = nn.LayerNorm(width, 1e-6)
        self.map_norm = nn.LayerNorm(width, 1e-6)
        self.attention = DeformableAttention(width, heads, levels, SAMPLES // levels)

    def forward(self, queries: Tensor, images: Tensor) -> Tensor:
        return self.attention(self.query_norm(queries), list(map(self.map_norm, self.pyramid(images))))

    def sampling(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        return self.attention.sampling(self.query_norm(queries), self.pyramid.sides)


class PaperFusion(Normed):
    r"""The paper's DMSF: :math:`\mathrm{LN}(z + \psi\, I \odot \mathrm{MSDA})`, with I from 0.01."""

    def __init__(self, reader: PyramidReader, width: int, prefix: int, psi: float) -> None:
        super().__init__(width, prefix, psi)
        self.reader = reader

    def term(self, patches: Tensor, images: Tensor) -> Tensor:
        return self.reader(patches, images)

    def sampling(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return self.reader.sampling(tokens[:, self.prefix :])


class CodeFusion(Scaled):
    r""":math:`(1 + \psi)\, x + \psi\, I \odot \mathrm{MSDA}` on all tokens, with I from 0.

    As in the authors' code, the queries are the first N tokens, the class token among them. So each patch
    reads around its successor, and the last reads nothing.
    """

    def __init__(self, reader: PyramidReader, width: int, prefix: int, psi: float) -> None:
        super().__init__(psi)
        self.reader = reader
        self.prefix = prefix
        self.gate = nn.Parameter(torch.zeros(width))

    def added(self, tokens: Tensor, images: Tensor) -> Tensor:
        attended = self.reader(tokens[:, : tokens.shape[1] - self.prefix], images)
        return pad(self.psi * self.gate * attended, (0, 0, 0, self.prefix))

    def sampling(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        places, weights = self.reader.sampling(tokens[:, : tokens.shape[1] - self.prefix])
        return places.roll(-self.prefix, 1), pad(weights[:, self.prefix :], (0, 0) * 3 + (0, self.prefix))


class MlpFusion(Fusion):
    r""":math:`x + \psi\, g(c)`, where g is an MLP from the pyramid's cells to the tokens.

    It is our guess at the ablation with the encoder alone, after a disabled variant in the authors' code.
    """

    def __init__(self, pyramid: Encoder | Noise, tokens: int, psi: float) -> None:
        super().__init__(psi)
        self.pyramid = pyramid
        self.mix = Mlp(sum(side**2 for side in pyramid.sides), 512, tokens, nn.ReLU)

    def added(self, tokens: Tensor, images: Tensor) -> Tensor:
        cells = torch.cat([level.flatten(1, 2) for level in self.pyramid(images)], 1)
        return self.psi * self.mix(cells.transpose(1, 2)).transpose(1, 2).expand_as(tokens)


class SelfAttentionFusion(Normed):
    """The paper's form around a transformer block on the patches, of about `size` parameters in all."""

    def __init__(self, size: int, width: int, heads: int, prefix: int, psi: float) -> None:
        super().__init__(width, prefix, psi)
        self.attend = nn.Sequential(nn.LayerNorm(width, 1e-6), Attention(width, heads, qkv_bias=True))
        hidden = max(1, round((size - parameter_count(self) - 3 * width) / (2 * width + 1)))
        self.mix = nn.Sequential(nn.LayerNorm(width, 1e-6), Mlp(width, hidden))

    def term(self, patches: Tensor, images: Tensor) -> Tensor:
        attended = self.attend(patches)
        return attended + self.mix(patches + attended)


def make_fusion(
    form: Form, pyramid: Encoder | Noise, width: int, prefix: int, patches: int, heads: int | None, psi: float
) -> Fusion:
    if form in ("none", "scaled"):
        return Fusion() if form == "none" else Scaled(psi)
    if form == "mlp":
        return MlpFusion(pyramid, prefix + patches, psi)
    heads = heads or (8 if form == "code" else 16)
    reader = PyramidReader(pyramid, width, heads)
    fusion = (CodeFusion if form == "code" else PaperFusion)(reader, width, prefix, psi)
    if form == "self_attention":
        return SelfAttentionFusion(parameter_count(fusion), width, heads, prefix, psi)
    return fusion
