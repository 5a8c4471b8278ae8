"""Other views of an image, through which its part points move with it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from xaibook.datasets.sample import Sample


@dataclass(frozen=True)
class View:
    """Flip left to right, turn anticlockwise, zoom about the middle, and shift by shares of the side.

    A crop is a zoom above 1 with a shift. What comes into view from outside is black.
    """

    flip: bool = False
    degrees: float = 0.0
    zoom: float = 1.0
    shift: tuple[float, float] = (0.0, 0.0)

    @torch.autocast("cpu", enabled=False)  # a grid in bf16 would miss its pixels
    def of(self, sample: Sample) -> Sample:
        """Transform a square image, keeping its label and concepts. A part that leaves it is hidden."""
        # One matrix, on coordinates from -1 to 1, moves both the pixels and the points.
        cos = self.zoom * math.cos(math.radians(self.degrees))
        sin = self.zoom * math.sin(math.radians(self.degrees))
        mirror = -1 if self.flip else 1
        right, down = self.shift
        matrix = torch.tensor([[mirror * cos, sin, 2 * right], [-mirror * sin, cos, 2 * down], [0, 0, 1]])
        image = sample.image
        side = image.shape[-1]
        if self == View(self.flip):
            image = image.flip(-1) if self.flip else image  # exact, and far quicker
        else:
            grid = affine_grid(matrix.inverse()[None, :2], [1, *image.shape], align_corners=False)
            image = grid_sample(image[None], grid, align_corners=False)[0]
        if (parts := sample.parts) is not None:
            moved = (2 * parts.double() / side - 1) @ matrix[:2, :2].T.double() + matrix[:2, 2]
            parts = ((moved + 1) * side / 2).float()
            parts = parts.where(((parts >= 0) & (parts < side)).all(1, keepdim=True), math.nan)
        return Sample(sample.id, image, sample.label, concepts=sample.concepts, parts=parts)


def patches_of(parts: Tensor, side: int, grid: int) -> Tensor:
    """Return the row-major index of the patch that holds each point, or -1 for one hidden or outside."""
    inside = ((parts >= 0) & (parts < side)).all(-1)
    column, row = (parts.nan_to_num() * grid / side).long().clamp(max=grid - 1).unbind(-1)
    return torch.where(inside, row * grid + column, -1)
