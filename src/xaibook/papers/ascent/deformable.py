"""Multi-scale deformable attention, in plain PyTorch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample

from xaibook.errors import InputError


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
        """Attend from (B, N, D) queries to a (B, side, side, D) map for each level."""
        places, weights = self.sampling(queries, [cells.shape[1] for cells in maps])
        # From here on, each head is one entry of the batch.
        grids = (2 * places - 1).transpose(1, 2).flatten(0, 1)
        weights = weights.transpose(1, 2).flatten(0, 1)
        sums = []
        for level, cells in enumerate(maps):
            values = self.values(cells).permute(0, 3, 1, 2).unflatten(1, (self.shape[0], -1)).flatten(0, 1)
            # With the queries innermost, the sum over points adds whole rows.
            grid = grids[:, :, level].transpose(1, 2).contiguous()
            sampled = grid_sample(values.to(grid.dtype), grid, align_corners=False)
            sums.append((sampled * weights[:, None, :, level].transpose(2, 3).contiguous()).sum(2))
        return self.output(torch.stack(sums).sum(0).view(len(queries), -1, queries.shape[1]).transpose(1, 2))
