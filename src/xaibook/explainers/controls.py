"""Maps that never see the model. A method that cannot beat them has shown nothing about it."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from xaibook.explainers.method import Batch
from xaibook.seeding import derive_seed


def random(batch: Batch) -> Tensor:
    """Return an independent :math:`U(0, 1)` draw for each pixel."""
    seeds = [derive_seed(batch.seed, sample_id, "random") for sample_id in batch.ids]
    size = batch.images.shape[-2:]
    return torch.stack([torch.rand(size, generator=torch.Generator().manual_seed(seed)) for seed in seeds])


def centre(batch: Batch) -> Tensor:
    r"""Return :math:`\exp(-8 (u^2 + v^2))`, with u and v the offsets from the centre as shares of each side:
    a Gaussian whose sd is a quarter of the side.
    """
    count, _, height, width = batch.images.shape
    v, u = ((torch.arange(side) - (side - 1) / 2) / side for side in (height, width))
    return torch.exp(-8 * (u**2 + v[:, None] ** 2)).repeat(count, 1, 1)


def edges(batch: Batch) -> Tensor:
    r"""Return :math:`\sum_k \|\nabla x_k\|`, by the Sobel filter (as in Adebayo et al., 2018)."""
    across = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    sobel = torch.stack([across, across.T])[:, None].to(batch.images)
    planes = pad(batch.images.flatten(0, 1)[:, None], (1, 1, 1, 1), mode="replicate")
    # Subtract one of its own values, so that a flat image gives exact zeros rather than rounding noise.
    slopes = conv2d(planes - planes[..., :1, :1], sobel)
    return torch.hypot(slopes[:, 0], slopes[:, 1]).reshape(batch.images.shape).sum(1)


def input(batch: Batch, *, pool: int | None = None) -> Tensor:
    r"""Return :math:`\sum_k x_k`: the image itself as a heatmap.

    Args:
        pool: Average the map down to this many cells a side before it is resized.
    """
    return batch.images.sum(1) if pool is None else batch.upsampled(batch.images.sum(1), pool)
