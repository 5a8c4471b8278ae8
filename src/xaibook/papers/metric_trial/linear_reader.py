"""A classifier of planted digits that is linear in the pixels, so that its true attribution is known.

It is told where the digit is. It averages the square around it down to a small grid, and matches that with
one template for each class.
"""

from collections.abc import Iterable

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from xaibook.datasets.sample import Sample

GRID = 12


def fit_templates(samples: Iterable[Sample]) -> Tensor:
    """(classes, GRID, GRID), by logistic regression with no bias."""
    cells, labels = [], []
    for sample in samples:
        rows, columns = _pooling(sample)
        cells.append((rows @ sample.image.mean(0) @ columns.T).flatten().numpy())
        labels.append(sample.label)
    fitted = LogisticRegression(fit_intercept=False, max_iter=1000).fit(np.array(cells, float), labels)
    return torch.tensor(fitted.coef_, dtype=torch.float32).reshape(-1, GRID, GRID).contiguous()


def linear_reader(templates: Tensor, sample: Sample) -> nn.Module:
    r""":math:`f_c(x) = \sum_i w_{ci} x_i`, whose weights are the templates laid over this digit."""
    (rows, columns), channels = _pooling(sample), len(sample.image)
    weights = (rows.T @ templates @ columns)[:, None].expand(-1, channels, -1, -1) / channels
    layer = nn.utils.skip_init(nn.Linear, sample.image.numel(), len(templates), bias=False)
    layer.load_state_dict({"weight": weights.flatten(1)})
    return nn.Sequential(nn.Flatten(), layer)


def _pooling(sample: Sample) -> list[Tensor]:
    """For the rows and then the columns, each pixel's share of each cell, as (GRID, pixels)."""
    assert sample.mask is not None
    inked = sample.mask.nonzero()
    first, last = inked.amin(0), inked.amax(0) + 1
    side, found = (last - first).max(), []
    for middle, length in zip((first + last) / 2, sample.mask.shape, strict=True):
        edges, pixels = middle + side * torch.linspace(-0.5, 0.5, GRID + 1)[:, None], torch.arange(length)
        overlap = torch.minimum(edges[1:], pixels + 1) - torch.maximum(edges[:-1], pixels)
        found.append(overlap.clamp(min=0) * GRID / side)
    return found
