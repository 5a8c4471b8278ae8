"""A linear classifier of planted digits, whose true attribution is known, and known damage to that map.

The classifier is told where the digit is. It averages the square around the digit down to a small grid, and
matches that with one template for each class.
"""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from xaibook.datasets.sample import Sample

GRID = 12
Damage = Literal["noise", "blur", "shift", "class"]


def fit_templates(samples: Iterable[Sample]) -> Tensor:
    """Fit the templates, as (classes, GRID, GRID), by logistic regression with no bias."""
    cells = []
    labels = []
    for sample in samples:
        rows, columns = _pooling(sample)
        cells.append((rows @ sample.image.mean(0) @ columns.T).flatten().numpy())
        labels.append(sample.label)
    fitted = LogisticRegression(fit_intercept=False, max_iter=1000).fit(np.array(cells, float), labels)
    return torch.tensor(fitted.coef_, dtype=torch.float32).reshape(-1, GRID, GRID).contiguous()


def linear_reader(templates: Tensor, sample: Sample) -> nn.Module:
    r"""Build :math:`f_c(x) = \sum_i w_{ci} x_i`, whose weights are the templates laid over this digit."""
    rows, columns = _pooling(sample)
    channels = len(sample.image)
    weights = (rows.T @ templates @ columns)[:, None].expand(-1, channels, -1, -1) / channels
    layer = nn.utils.skip_init(nn.Linear, sample.image.numel(), len(templates), bias=False)
    layer.load_state_dict({"weight": weights.flatten(1)})
    return nn.Sequential(nn.Flatten(), layer)


def _pooling(sample: Sample) -> list[Tensor]:
    """Return each pixel's share of each cell, as (GRID, pixels), for the rows and then the columns."""
    assert sample.mask is not None
    inked = sample.mask.nonzero()
    first, last = inked.aminmax(dim=0)
    side = (last + 1 - first).max()
    shares = []
    for middle, length in zip((first + last + 1) / 2, sample.mask.shape, strict=True):
        edges = middle + side * torch.linspace(-0.5, 0.5, GRID + 1)[:, None]
        pixels = torch.arange(length)
        overlap = torch.minimum(edges[1:], pixels + 1) - torch.maximum(edges[:-1], pixels)
        shares.append(overlap.clamp(min=0) * GRID / side)
    return shares


def damaged(model: nn.Module, images: Tensor, targets: Tensor, *, kind: Damage, amount: float) -> Tensor:
    r"""Compute :math:`m = x \odot \partial f / \partial x`, which is exact if f is linear, and damage it.

    - noise: plus Gaussian noise, of `amount` times the map's own sd
    - blur: a Gaussian blur with an sd of `amount` pixels
    - shift: moved down and right by `amount` pixels, coming back in at the other side
    - class: with the share `amount` of it replaced by the map of the strongest other class
    """
    logits = model(images.requires_grad_())

    def exact(classes: Tensor) -> Tensor:
        (grads,) = torch.autograd.grad(logits.gather(1, classes[:, None]).sum(), images, retain_graph=True)
        return (grads * images).sum(1).detach().cpu()

    maps = exact(targets)
    if kind == "noise":
        return maps + amount * maps.std((1, 2), keepdim=True) * torch.randn_like(maps)
    if kind == "blur":
        return torch.from_numpy(gaussian_filter(maps.numpy(), (0, amount, amount)))
    if kind == "shift":
        return maps.roll((round(amount), round(amount)), (1, 2))
    return maps.lerp(exact(logits.scatter(1, targets[:, None], -torch.inf).argmax(1)), amount)
