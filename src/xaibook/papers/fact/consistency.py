"""FaCT's C²-score (Parchami-Araghi et al., 2025): do a concept's regions look alike to another network?"""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from xaibook.errors import InputError

LEAST_IMAGES = 5  # a concept with fewer is left out of the score


def concept_consistency(
    features: ArrayLike, maps: ArrayLike, activations: ArrayLike, centre: ArrayLike | None = None
) -> float:
    r"""Measure how alike one concept's regions are across images.

    .. math:: \frac{\sum_{I \ne J} S_I S_J \cos(e_I, e_J)}{\sum_{I \ne J} S_I S_J},
        \qquad e_I = \frac{\sum_p a_{Ip} H_{Ip}}{\sum_p a_{Ip}} - m, \qquad a = \max(A, 0)

    Args:
        features: H, as (N, C, H, W), from an encoder such as DINOv2. If they are coarser than the maps,
            they count as enlarged bilinearly.
        maps: A, the concept's map in each image, as (N, H, W).
        activations: S, the concept's strength in each image, as (N,).
        centre: m, the mean feature of the whole data set, as (C,). Without it, this is the *raw
            consistency*, which is high for any concept because all features share a direction.

    Returns:
        A value from -1 to 1. Images with no positive pixel or activation are skipped; under two give NaN.
    """
    features = features.detach() if isinstance(features, Tensor) else _numbers(features)
    maps = _numbers(maps)
    activations = _numbers(activations)
    if (features.ndim, maps.ndim) != (4, 3) or not features.shape[:1] == maps.shape[:1] == activations.shape:
        shapes = ", ".join(str(tuple(array.shape)) for array in (features, maps, activations))
        raise InputError(f"Give features (N, C, H, W), maps (N, H, W) and activations (N,), not {shapes}.")
    centre = maps.new_zeros(features.shape[1]) if centre is None else _numbers(centre)
    if centre.shape != features.shape[1:2]:
        raise InputError(f"The centre must have the shape ({features.shape[1]},), not {tuple(centre.shape)}.")
    means = region_means(features, on_grid(maps, features.shape[2:])[:, None])
    return mean_cosine(means[:, 0] - centre, activations)


def region_means(features: Tensor, weights: Tensor) -> Tensor:
    """Average (N, C, H, W) features under each of (N, V, H, W) weights, as (N, V, C) doubles.

    A region with no weight gives NaN.
    """
    weights = _numbers(weights).flatten(2)
    batches = zip(features.split(8), weights.split(8), strict=True)  # whose doubles fit the processor's cache
    sums = torch.cat([weight @ batch.cpu().double().flatten(2).mT for batch, weight in batches])
    return _numbers(sums) / weights.sum(2, keepdim=True)


def mean_cosine(embeddings: Tensor, activations: Tensor) -> float:
    """Average the cosines of all pairs of (N, C) rows, weighted by their activations, and skip NaN rows."""
    kept = ~embeddings.isnan().any(1) & (activations > 0)
    if kept.sum() < 2:
        return math.nan
    strengths = activations[kept].double() / activations[kept].max().double()
    weighted = functional.normalize(embeddings[kept]) * strengths[:, None]
    # Each image is paired with all those before it, which needs no table of N by N.
    pairs = (weighted[1:] * weighted.cumsum(0)[:-1]).sum()
    return float(pairs / (strengths[1:] * strengths.cumsum(0)[:-1]).sum())


def _numbers(values: ArrayLike) -> Tensor:
    on_cpu = values.detach().cpu() if isinstance(values, Tensor) else values
    doubles = torch.as_tensor(on_cpu, dtype=torch.double)
    if not doubles.isfinite().all():
        raise InputError("Consistency needs finite numbers. Leave out the images that have others.")
    return doubles


def on_grid(maps: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Return the weight that the positive part of (N, H, W) maps puts on each cell of enlarged features.

    Shrinking the maps by the transposed bilinear interpolation equals enlarging the features, and is cheaper.
    """
    sides = list(zip(grid, maps.shape[1:], strict=True))
    if any(coarse > fine for coarse, fine in sides):
        return functional.interpolate(maps.clamp_min(0)[:, None], tuple(grid), mode="bilinear")[:, 0]
    rows, columns = (
        functional.interpolate(torch.eye(coarse).to(maps)[None], fine, mode="linear")[0]
        for coarse, fine in sides
    )
    return rows @ maps.clamp_min(0) @ columns.T


def top_images(activations: Tensor) -> Tensor:
    """Return the images that score a concept, strongest first: the top 5% of its active ones, or ten."""
    ordered, places = activations.sort(descending=True, stable=True)
    positive = ordered[ordered > 0]
    threshold = min(positive.quantile(0.95), positive[10]) if len(positive) > 10 else 0
    return places[ordered > threshold]


def random_map(side: int, generator: torch.Generator) -> Tensor:
    """Draw the random concept's map: uniform noise above a uniform floor. Its sum is the activation."""
    return torch.rand(side, side, generator=generator).maximum(torch.rand((), generator=generator))


def c2_score(consistency: float, baseline: np.ndarray) -> float:
    """Subtract the random concept's mean from a concept's consistency. The C²-score averages these."""
    return consistency - baseline.mean()
