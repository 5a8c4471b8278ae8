"""Measures of concepts: FaCT's C²-score (Parchami-Araghi et al., 2025), then their spatial extent, label
entropy, stability and deletion curves, and their names by CLIP-Dissect (Oikarinen and Weng, 2023).
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from xaibook.errors import InputError, WeightsUnavailable, XaibookError, describe
from xaibook.models.model import in_batches
from xaibook.papers.fact.traces import Fact

LEAST_IMAGES = 5  # a concept with fewer is left out of the score


def concept_consistency(
    features: ArrayLike, maps: ArrayLike, activations: ArrayLike, centre: ArrayLike | None = None
) -> float:
    r"""Measure how alike one concept's regions are across images.

    .. math:: \frac{\sum_{I \ne J} S_I S_J \cos(e_I, e_J)}{\sum_{I \ne J} S_I S_J}

    where, with :math:`a = \max(A, 0)`,

    .. math:: e_I = \frac{\sum_p a_{Ip} H_{Ip}}{\sum_p a_{Ip}} - m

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


def mean_cosines(embeddings: Tensor, activations: Tensor) -> Tensor:
    """Do as `mean_cosine` for each row of (V, N) activations at once."""
    usable = ~embeddings.isnan().any(1)
    unit = functional.normalize(embeddings[usable])
    strengths = activations[:, usable].double().clamp_min(0)
    pairs = torch.ones(len(unit), len(unit), dtype=torch.double).tril(-1)
    return ((strengths @ (pairs * (unit @ unit.T))) * strengths).sum(1) / (
        (strengths @ pairs) * strengths
    ).sum(1)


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


def count_for_share(values: Tensor) -> Tensor:
    """Count, for each row, the fewest entries that hold 80% of its positive sum, or give NaN if that is 0.

    Of a map, this is its *spatial extent* in pixels.
    """
    positive = values.detach().flatten(1).cpu().double().clamp_min(0).numpy()
    running = torch.from_numpy(np.sort(positive)).flip(1).cumsum(1)  # torch sorts ten times slower
    counts = (running < 0.8 * running[:, -1:] * (1 - 1e-12)).sum(1) + 1
    return torch.where(running[:, -1] > 0, counts.double(), torch.nan)


def label_entropy(activations: Tensor, labels: ArrayLike) -> Tensor:
    r"""Return :math:`-\sum_c p_c \ln p_c` for each concept of (N, K), where :math:`p_c` is class c's share of
    its activation. It is 0 for a concept of one class, and NaN for one that is never active.
    """
    classes = torch.as_tensor(labels).unique(return_inverse=True)[1]
    totals = functional.one_hot(classes).T.to(activations) @ activations.clamp_min(0)
    return torch.special.entr(totals / totals.sum(0)).sum(0)


def matched_cosines(first: Tensor, second: Tensor) -> Tensor:
    """Return each row's cosine with its partner in `second`, under the best one-to-one matching.

    Their mean is the two SAEs' *stability* (Fel et al., 2025).
    """
    cosines = (functional.normalize(first) @ functional.normalize(second).T).cpu()
    return cosines[linear_sum_assignment(cosines.numpy(), maximize=True)]


def deletion_logits(
    model: Fact, codes: Tensor, importance: Tensor, removable: Tensor, steps: int, batch_size: int = 16
) -> Tensor:
    """Return one image's (steps + 1, classes) logits as its `removable` concepts go, most important first.

    Ties are broken by the global generator.
    """
    candidates = removable.nonzero()[:, 0]
    candidates = candidates[torch.randperm(len(candidates))]
    order = candidates[importance[candidates].argsort(descending=True, stable=True)]
    factors = codes.new_ones(steps + 1, len(codes))
    for step, row in enumerate(factors):
        row[order[: round(step * len(order) / steps)]] = 0
    return in_batches(lambda batch: model.logits(codes[None], batch), factors, batch_size)


def word_scores(activations: Tensor, words_given_image: Tensor, top: int = 100) -> Tensor:
    r"""Score T words for K concepts by soft weighted pointwise mutual information, from (N, K) and (N, T).

    :math:`\ell_j(t) = \sum_i \log(1 + \rho_i (q(t \mid I_i) - 1))` over concept j's `top` images, with
    :math:`\rho` falling from 0.998 to 0.97. The score is :math:`\ell_j(t) - \log \operatorname{mean}_j
    e^{\ell_j(t)}`, which discounts words that fit every concept.
    """
    top = min(top, len(activations))
    rho = torch.linspace(0.998, 0.97, top).to(words_given_image)[:, None]
    top_rows = activations.topk(top, 0).indices.T
    fits = torch.stack([(1 + rho * (words_given_image[rows] - 1) + 1e-7).log().sum(0) for rows in top_rows])
    return fits - fits.logsumexp(0) + math.log(len(fits))


def is_clip(name: str) -> bool:
    return "clip" in name.lower()


def clip_describer(name: str, words: Sequence[str], device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function from images in [0, 1] to q(word | image), the softmax of 10 times CLIP's cosines."""
    try:
        from transformers import AutoTokenizer, CLIPModel
        from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
    except ImportError as error:
        raise XaibookError('Naming by CLIP needs transformers: pip install "xaibook[clip]".') from error
    try:
        clip = CLIPModel.from_pretrained(name)
        tokeniser = AutoTokenizer.from_pretrained(name)
    except OSError as error:
        raise WeightsUnavailable(
            f"Cannot load {name} ({describe(error)}) Check the connection to huggingface.co, or name an "
            "ImageNet classifier as a stand-in."
        ) from error
    clip = clip.eval().requires_grad_(False).to(device)
    mean, std = torch.tensor([OPENAI_CLIP_MEAN, OPENAI_CLIP_STD], device=device)[..., None, None]
    parts = []
    for start in range(0, len(words), 256):
        tokens = tokeniser(list(words[start : start + 256]), padding=True, return_tensors="pt").to(device)
        parts.append(clip.text_projection(clip.text_model(**tokens).pooler_output))
    texts = functional.normalize(torch.cat(parts))

    def describe_images(images: Tensor) -> Tensor:
        side = clip.vision_model.config.image_size
        pixels = (functional.interpolate(images, side, mode="bicubic", antialias=True) - mean) / std
        embeddings = clip.visual_projection(clip.vision_model(pixels).pooler_output)
        return (10 * functional.normalize(embeddings) @ texts.T).softmax(1)

    return describe_images
