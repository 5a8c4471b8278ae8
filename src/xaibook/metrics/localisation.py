"""Does the map lie on the object? These metrics leave ignored pixels out."""

from typing import Literal

import torch
from scipy.stats import rankdata
from torch import Tensor

from xaibook.datasets.images import box_mask, tight_box
from xaibook.errors import InputError
from xaibook.metrics.case import Case, Unscored

# auto: the mask where there is one, else the boxes. tight_box: the one box around the mask.
# others: in an audit with targets="present", the masks of the other categories.
Region = Literal["auto", "mask", "boxes", "tight_box", "others"]
# The map as it is, or only what speaks for the class, or only what speaks against it.
Part = Literal["signed", "positive", "negative"]

# A caller's upsampling in single precision can split an exact tie by a few units in the last place.
TIE_TOLERANCE = 4 * torch.finfo(torch.float32).eps


def pointing_game(case: Case, *, region: Region = "auto") -> float:
    r""":math:`|T \cap R| / |T|`, with T the pixels where :math:`|m|` is greatest and R the region
    (Zhang et al., 2018).

    With one maximum that is a hit or a miss; tied maxima share the point.
    """
    magnitude, inside = _counted_pixels(case, region)
    return inside[magnitude >= magnitude.max() * (1 - TIE_TOLERANCE)].double().mean().item()


def ebpg(case: Case, *, region: Region = "auto", scale: Literal["none", "minmax"] = "none") -> float:
    r""":math:`\sum_{i \in R} |m_i| \,/\, \sum_i |m_i|`: the energy-based pointing game (Wang et al., 2020).

    `scale="minmax"` first subtracts the least magnitude, as the benchmark paper does.
    """
    magnitude, inside = _counted_pixels(case, region)
    if scale == "minmax":
        magnitude = _above_least(magnitude)
    return (magnitude[inside].sum() / magnitude.sum()).item()


def mask_iou(case: Case, *, threshold: float = 0.5, region: Region = "auto") -> float:
    r""":math:`|S \cap R| / |S \cup R|`, with S the pixels where :math:`|m|`, scaled to run from 0 to 1, is at
    least `threshold`.
    """
    if threshold > 1:
        raise InputError(f"mask_iou's threshold must be between 0 and 1, not {threshold}.")
    magnitude, inside = _counted_pixels(case, region)
    magnitude = _above_least(magnitude)
    chosen = magnitude >= threshold * magnitude.max()
    return ((chosen & inside).sum() / (chosen | inside).sum()).item()


def pixel_auroc(
    case: Case,
    *,
    part: Part = "signed",
    region: Region = "auto",
    against: Literal["rest", "background"] = "rest",
) -> float:
    r""":math:`\Pr(m_i > m_j)` for a pixel i in the region and a pixel j outside it, with ties as half:
    the area under the ROC curve (Hanley and McNeil, 1982).

    It needs no threshold, and chance is 0.5 whatever the region's size. With `against="background"`, j
    lies on no object's mask.
    """
    inside, values = region_of(case, region), part_of(case, part)
    outside = ~inside
    for mask in [case.ignore, *((case.mask, case.others) if against == "background" else ())]:
        outside = outside if mask is None else outside & ~mask
    count, rivals = int(inside.sum()), int(outside.sum())
    if not rivals:
        raise Unscored("no_annotation", "no pixel lies outside the objects")
    ranks = rankdata(torch.cat([values[inside], values[outside]]).numpy())
    return float((ranks[:count].mean() - (count + 1) / 2) / rivals)


def part_of(case: Case, part: Part) -> Tensor:
    if part == "signed":
        return case.map
    values = (case.map if part == "positive" else -case.map).clamp(min=0)
    if not values.any():
        raise Unscored("degenerate", f"the map has no {part} value")
    return values


def region_of(case: Case, region: Region = "auto") -> Tensor:
    """The pixels that count as the object."""
    counted = torch.ones_like(case.map, dtype=torch.bool) if case.ignore is None else ~case.ignore
    if region == "boxes" or (region == "auto" and case.mask is None):
        inside = None if case.boxes is None else box_mask(case.boxes, *case.map.shape)
    elif region == "tight_box" and case.mask is not None:
        inside = box_mask(tight_box(case.mask & counted), *case.map.shape)
    else:
        inside = case.others if region == "others" else case.mask
    if inside is None or not (inside & counted).any():
        wanted = {"auto": "mask or box", "boxes": "box"}.get(region, "mask")
        marked = "another category" if region == "others" else "an object"
        raise Unscored("no_annotation", f"no {wanted} marks {marked}")
    return inside & counted


def _above_least(magnitude: Tensor) -> Tensor:
    magnitude = magnitude - magnitude.min()
    if not magnitude.any():
        raise Unscored("degenerate", "the map's magnitude is constant")
    return magnitude


def _counted_pixels(case: Case, region: Region) -> tuple[Tensor, Tensor]:
    inside = region_of(case, region)
    if case.ignore is None:
        return case.map.abs().flatten(), inside.flatten()
    values = case.map[~case.ignore]
    if values.min() == values.max():
        raise Unscored("degenerate", "the map is constant outside the ignored pixels")
    return values.abs(), inside[~case.ignore]
