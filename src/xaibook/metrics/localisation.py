"""Does the map lie on the object? These metrics use its magnitude, and leave ignored pixels out."""

from typing import Literal

import torch
from torch import Tensor

from xaibook.datasets.boxes import box_mask, tight_box
from xaibook.errors import InputError
from xaibook.metrics.case import Case, Unscored

# auto: the mask where there is one, else the boxes. tight_box: the one box around the mask.
Region = Literal["auto", "mask", "boxes", "tight_box"]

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


def region_of(case: Case, region: Region = "auto") -> Tensor:
    """The pixels that count as the object."""
    counted = torch.ones_like(case.map, dtype=torch.bool) if case.ignore is None else ~case.ignore
    if region == "boxes" or (region == "auto" and case.mask is None):
        inside = None if case.boxes is None else box_mask(case.boxes, *case.map.shape)
    elif region == "tight_box" and case.mask is not None:
        inside = box_mask(tight_box(case.mask & counted), *case.map.shape)
    else:
        inside = case.mask
    if inside is None or not (inside & counted).any():
        wanted = {"auto": "mask or box", "boxes": "box"}.get(region, "mask")
        raise Unscored("no_annotation", f"no {wanted} marks an object")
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
