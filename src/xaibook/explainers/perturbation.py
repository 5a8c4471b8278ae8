"""Methods that hide parts of the image and watch the output. They need no gradient."""

import math
from typing import Literal

import torch
from captum.attr import Lime, Occlusion
from torch import Tensor
from torch.nn.functional import interpolate

from xaibook.errors import InputError
from xaibook.explainers.fills import Fill, filled
from xaibook.explainers.method import Batch


def occlusion(batch: Batch, *, window: int = 15, stride: int = 8, fill: Fill = "mean") -> Tensor:
    r"""Return the mean of :math:`f(x) - f(x \setminus W)` over the windows W that cover a pixel
    (Zeiler and Fergus, 2014). Captum credits a window's drop to each colour, and the map is their sum.

    Args:
        window: The side of W, in pixels. It hides all colours.
        stride: The step between windows, at most `window`.
        fill: What replaces the hidden pixels.
    """
    if stride > window:
        raise InputError(f"A stride of {stride} skips pixels between windows of {window}. Widen the window.")
    channels, height, width = batch.images.shape[1:]
    shape = (channels, min(window, height), min(window, width))

    def attribute(image: Tensor, target: int) -> Tensor:
        return Occlusion(batch.engine.precise).attribute(
            image,
            sliding_window_shapes=shape,
            strides=(channels, stride, stride),
            baselines=filled(batch.model, image, fill),
            target=target,
            perturbations_per_eval=batch.batch_size,
        )

    return batch.per_image("occlusion", attribute).sum(1)


def rise(
    batch: Batch,
    *,
    masks: int = 500,
    grid: int = 8,
    keep: float = 0.5,
    fill: Fill = "mean",
    shift: bool = True,
    divisor: Literal["expected", "coverage"] = "expected",
) -> Tensor:
    r"""Return :math:`\frac{1}{N p} \sum_n P(\mathrm{target} \mid x \odot M_n)\, M_n` (Petsiuk et al., 2018).

    Args:
        masks: N, the number of random masks M.
        grid: The cells a side of a mask, before it is upsampled smoothly.
        keep: p, the probability that a cell is kept.
        fill: What replaces the hidden pixels.
        shift: Move each mask by a random part of a cell.
        divisor: "coverage" puts each pixel's own :math:`\sum_n M_n` in place of N p, which removes the noise
            of how often it happened to be shown.
    """
    if not 0 < keep <= 1:
        raise InputError(f"rise's keep is a probability above 0, not {keep}.")
    height, width = batch.images.shape[-2:]
    cell_height, cell_width = (math.ceil(side / grid) for side in (height, width))

    def shifted(cells: Tensor, offsets: Tensor) -> Tensor:
        large = interpolate(cells, ((grid + 1) * cell_height, (grid + 1) * cell_width), mode="bilinear")
        return torch.stack(
            [large[i, :, y : y + height, x : x + width] for i, (y, x) in enumerate(offsets.tolist())]
        )

    @torch.no_grad()
    def attribute(image: Tensor, target: int) -> Tensor:
        cells = (torch.rand(masks, 1, grid, grid) < keep).to(image)
        shifts = (torch.rand(masks, 2) * torch.tensor([cell_height, cell_width])).long()
        background = filled(batch.model, image, fill)
        total = torch.zeros_like(image[:, 0])
        coverage = torch.zeros_like(total)
        for part, offsets in zip(cells.split(batch.batch_size), shifts.split(batch.batch_size), strict=True):
            shown = shifted(part, offsets) if shift else interpolate(part, (height, width), mode="bilinear")
            probability = batch.model.probabilities(batch.model(torch.lerp(background, image, shown)))[
                :, target
            ]
            total += (probability[:, None, None] * shown[:, 0]).sum(0)
            coverage += shown[:, 0].sum(0)
        return total / (masks * keep if divisor == "expected" else coverage.clamp(min=1e-12))

    return batch.per_image("rise", attribute)


def lime(batch: Batch, *, samples: int = 100, cell: int = 16, fill: Fill = "mean") -> Tensor:
    r"""Return the weights :math:`\arg\min_w \sum_z \pi_z (f(x_z) - w_0 - w^\top z)^2 + \lambda \|w\|_1`,
    where z says which cells are shown (Ribeiro et al., 2016).

    The kernel and the penalty are Captum's defaults. As in occlusion, each colour gets its cell's weight.

    Args:
        samples: How many z are drawn.
        cell: The side of a cell, in pixels.
        fill: What replaces the hidden cells.
    """
    height, width = batch.images.shape[-2:]
    rows, columns = (torch.arange(side) // cell for side in (height, width))
    cells = (rows[:, None] * math.ceil(width / cell) + columns)[None, None].to(batch.images.device)

    def attribute(image: Tensor, target: int) -> Tensor:
        return Lime(batch.engine.precise).attribute(
            image,
            baselines=filled(batch.model, image, fill),
            target=target,
            feature_mask=cells,
            n_samples=samples,
            perturbations_per_eval=batch.batch_size,
        )

    return batch.per_image("lime", attribute).sum(1)
