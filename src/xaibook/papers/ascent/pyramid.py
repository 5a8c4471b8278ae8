"""ASCENT-ViT's multi-scale encoder, and the pyramids that its controls put in its place."""

from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

PyramidSource = Literal["learned", "frozen", "noise", "one_scale"]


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
    """Maps of the encoder's shapes that never saw the image: drawn anew in training, and fixed in tests."""

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.sides = level_sides(side)
        self.levels = nn.Parameter(torch.randn(len(self.sides), width))

    def forward(self, images: Tensor) -> list[Tensor]:
        generator = None if self.training else torch.Generator().manual_seed(0)
        noise = [torch.randn(side, side, self.levels.shape[1], generator=generator) for side in self.sides]
        maps = [cells.to(level) + level for cells, level in zip(noise, self.levels, strict=True)]
        return [cells.expand(len(images), -1, -1, -1) for cells in maps]


def _unit(inputs: int, outputs: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(True))
