"""FaCT's C²-score (Parchami-Araghi et al., 2025): do a concept's regions look alike to another network?"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xaibook.errors import InputError

LEAST_IMAGES = 5  # a concept with fewer is left out of the score


def concept_consistency(features: Any, maps: Any, activations: Any, centre: Any = None) -> float:
    r"""How alike one concept's regions are across images, from -1 to 1.

    .. math:: \frac{\sum_{I \ne J} S_I S_J \cos(e_I, e_J)}{\sum_{I \ne J} S_I S_J},
        \qquad e_I = \frac{\sum_p a_{Ip} H_{Ip}}{\sum_p a_{Ip}} - m, \qquad a = \max(A, 0)

    An image with no positive pixel or no positive activation is skipped, and fewer than two images give NaN.

    Args:
        features: H, as (N, C, H, W), from an encoder such as DINOv2. If they are coarser than the maps,
            they count as enlarged bilinearly.
        maps: A, the concept's map in each image, as (N, H, W).
        activations: S, the concept's strength in each image, as (N,).
        centre: m, the mean feature of the whole data set, as (C,). Without it, this is the *raw
            consistency*, which is high for any concept because all features share a direction.
    """
    features = features.detach() if isinstance(features, Tensor) else _numbers(features)
    maps, activations = _numbers(maps), _numbers(activations)
    if (features.ndim, maps.ndim, activations.ndim) != (4, 3, 1) or not (
        len(features) == len(maps) == len(activations)
    ):
        shapes = ", ".join(str(tuple(each.shape)) for each in (features, maps, activations))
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
    sums = torch.cat([each @ some.cpu().double().flatten(2).mT for some, each in batches])
    return _numbers(sums) / weights.sum(2, keepdim=True)


def mean_cosine(embeddings: Tensor, activations: Tensor) -> float:
    """Average the cosines of all pairs of (N, C) rows, weighted by their activations, and skip NaN rows."""
    kept = ~embeddings.isnan().any(1) & (activations > 0)
    if kept.sum() < 2:
        return math.nan
    embeddings, activations = embeddings[kept], activations.double()
    strengths = activations[kept] / activations[kept].max()
    weighted = functional.normalize(embeddings) * strengths[:, None]
    # Each image is paired with all those before it, which needs no table of N by N.
    pairs = (weighted[1:] * weighted.cumsum(0)[:-1]).sum()
    return float(pairs / (strengths[1:] * strengths.cumsum(0)[:-1]).sum())


def _numbers(values: Any) -> Tensor:
    found = torch.as_tensor(
        values.detach().cpu() if isinstance(values, Tensor) else values, dtype=torch.double
    )
    if not found.isfinite().all():
        raise InputError("Consistency needs finite numbers. Leave out the images that have others.")
    return found


def on_grid(maps: Tensor, grid: tuple[int, ...]) -> Tensor:
    """The weight that the positive part of (N, H, W) maps puts on each cell of bilinearly enlarged features.

    Pulling the maps down by the transposed interpolation is equal to enlarging the features, and far cheaper.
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
    """Where a concept is scored, strongest first: the top 5% of its active images, or the top ten."""
    ordered, places = activations.sort(descending=True, stable=True)
    positive = ordered[ordered > 0]
    threshold = min(positive.quantile(0.95), positive[10]) if len(positive) > 10 else 0
    return places[ordered > threshold]


def random_map(side: int, generator: torch.Generator) -> Tensor:
    """The random concept in one image: uniform noise above a uniform floor. Its sum is the activation."""
    return torch.rand(side, side, generator=generator).maximum(torch.rand((), generator=generator))


def c2_score(consistencies: Any, baseline: Any) -> Any:
    """Each concept's consistency less the random concept's mean. The C²-score is their unweighted mean."""
    return consistencies - baseline.mean()
