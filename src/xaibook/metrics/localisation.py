"""Does the map lie on the object? These metrics leave ignored pixels out."""

from typing import Literal

import torch
from scipy.stats import rankdata
from torch import Tensor

from xaibook.errors import InputError
from xaibook.metrics.metric import Case, RegionName, Unscored

# The map as it is, or only what speaks for the class, or only what speaks against it.
Part = Literal["signed", "positive", "negative"]

# A caller's upsampling in single precision can split an exact tie by a few units in the last place.
TIE_TOLERANCE = 4 * torch.finfo(torch.float32).eps


def pointing_game(case: Case, *, region: RegionName = "auto") -> float:
    r"""Return :math:`|T \cap R| / |T|`, with T the pixels where :math:`|m|` is greatest (Zhang et al., 2018).
    With one maximum that is a hit or a miss; tied maxima share the point. R is the annotation in `region`.
    """
    magnitude, inside = _counted_pixels(case, region)
    return inside[magnitude >= magnitude.max() * (1 - TIE_TOLERANCE)].double().mean().item()


def ebpg(case: Case, *, region: RegionName = "auto", scale: Literal["none", "minmax"] = "none") -> float:
    r"""Return :math:`\sum_{i \in R} |m_i| \,/\, \sum_i |m_i|`: the energy-based pointing game
    (Wang et al., 2020).

    Args:
        region: Which annotation is R.
        scale: "minmax" first subtracts the least magnitude, as the benchmark paper does.
    """
    magnitude, inside = _counted_pixels(case, region)
    if scale == "minmax":
        magnitude = _minus_least(magnitude)
    return (magnitude[inside].sum() / magnitude.sum()).item()


def mask_iou(case: Case, *, threshold: float = 0.5, region: RegionName = "auto") -> float:
    r"""Return :math:`|S \cap R| / |S \cup R|`, with S the salient pixels.

    Args:
        threshold: A pixel is salient if :math:`|m|`, scaled to run from 0 to 1, is at least this.
        region: Which annotation is R.
    """
    if threshold > 1:
        raise InputError(f"mask_iou's threshold must be between 0 and 1, not {threshold}.")
    magnitude, inside = _counted_pixels(case, region)
    magnitude = _minus_least(magnitude)
    salient = magnitude >= threshold * magnitude.max()
    return ((salient & inside).sum() / (salient | inside).sum()).item()


def pixel_auroc(
    case: Case,
    *,
    part: Part = "signed",
    region: RegionName = "auto",
    against: Literal["rest", "background"] = "rest",
) -> float:
    r"""Return :math:`\Pr(m_i > m_j)` for a pixel i in R and a pixel j outside it, with ties as half: the area
    under the ROC curve (Hanley and McNeil, 1982). It needs no threshold, and chance is 0.5 whatever R's size.

    Args:
        part: Which part of the map is m.
        region: Which annotation is R.
        against: With "background", j lies on no object's mask.
    """
    inside = case.region_mask(region)
    values = part_of(case, part)
    outside = ~inside
    for mask in [case.ignore, *((case.mask, case.others) if against == "background" else ())]:
        outside = outside if mask is None else outside & ~mask
    if not outside.any():
        raise Unscored("no_annotation", "no pixel lies outside the objects")
    count = int(inside.sum())
    ranks = rankdata(torch.cat([values[inside], values[outside]]).numpy())
    return float((ranks[:count].mean() - (count + 1) / 2) / int(outside.sum()))


def part_of(case: Case, part: Part) -> Tensor:
    if part == "signed":
        return case.map
    values = (case.map if part == "positive" else -case.map).clamp(min=0)
    if not values.any():
        raise Unscored("degenerate", f"the map has no {part} value")
    return values


def _minus_least(magnitude: Tensor) -> Tensor:
    magnitude = magnitude - magnitude.min()
    if not magnitude.any():
        raise Unscored("degenerate", "the map's magnitude is constant")
    return magnitude


def _counted_pixels(case: Case, region: RegionName) -> tuple[Tensor, Tensor]:
    inside = case.region_mask(region)
    if case.ignore is None:
        return case.map.abs().flatten(), inside.flatten()
    values = case.map[~case.ignore]
    if values.min() == values.max():
        raise Unscored("degenerate", "the map is constant outside the ignored pixels")
    return values.abs(), inside[~case.ignore]
