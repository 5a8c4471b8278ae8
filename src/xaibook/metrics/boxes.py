"""Boxes drawn around a map's bright regions, scored against the object pixel by pixel."""

import numpy as np
from scipy import ndimage

from xaibook.errors import InputError
from xaibook.metrics.localisation import Part, part_of
from xaibook.metrics.metric import Case, RegionName, Unscored


def box_iou(
    case: Case, *, threshold: float = 0.5, part: Part = "signed", region: RegionName = "auto"
) -> float:
    r"""Return :math:`|B \cap R| / |B \cup R|`, with B the union of the map's boxes (Leem and Seo, 2024).

    Args:
        threshold: Each 8-connected group of pixels above this gets a box.
        part: Which part of the map is thresholded, after it is scaled to run from 0 to 1.
        region: Which annotation is R.
    """
    boxed, inside = _boxed_and_inside(case, threshold, part, region)
    return float((boxed & inside).sum() / (boxed | inside).sum())


def box_f1(
    case: Case, *, threshold: float = 0.5, part: Part = "signed", region: RegionName = "auto"
) -> float:
    r"""Return :math:`2\, |B \cap R| / (|B| + |R|)`, with B and the settings as in `box_iou`."""
    boxed, inside = _boxed_and_inside(case, threshold, part, region)
    return float(2 * (boxed & inside).sum() / (boxed.sum() + inside.sum()))


def box_precision(
    case: Case, *, threshold: float = 0.5, part: Part = "signed", region: RegionName = "auto"
) -> float:
    r"""Return :math:`|B \cap R| / |B|`, with B and the settings as in `box_iou`."""
    boxed, inside = _boxed_and_inside(case, threshold, part, region)
    return float(inside[boxed].mean())


def box_recall(
    case: Case, *, threshold: float = 0.5, part: Part = "signed", region: RegionName = "auto"
) -> float:
    r"""Return :math:`|B \cap R| / |R|`, with B and the settings as in `box_iou`."""
    boxed, inside = _boxed_and_inside(case, threshold, part, region)
    return float(boxed[inside].mean())


def box_accuracy(
    case: Case, *, threshold: float = 0.5, part: Part = "signed", region: RegionName = "auto"
) -> float:
    r"""Return :math:`1 - |B \triangle R| / n`: the share of the n pixels that are in both or in neither, with
    B and the settings as in `box_iou`.
    """
    boxed, inside = _boxed_and_inside(case, threshold, part, region)
    return float((boxed == inside).mean())


def _boxed_and_inside(case: Case, threshold: float, part: Part, region: RegionName) -> tuple[np.ndarray, ...]:
    """Return B and R, as flags over the pixels that are not ignored."""
    if threshold >= 1:
        raise InputError(f"No pixel is above a threshold of {threshold}. Choose one from 0 to below 1.")
    inside = case.region_mask(region).numpy()
    values = part_of(case, part).numpy()
    counted = np.ones_like(inside) if case.ignore is None else ~case.ignore.numpy()
    span = np.ptp(values[counted])
    if not span:
        raise Unscored("degenerate", f"the map's {part} part is constant")
    scaled = (values - values[counted].min()) / span
    groups, _ = ndimage.label(counted & (scaled > threshold), np.ones((3, 3)))
    boxed = np.zeros_like(inside)
    for box in ndimage.find_objects(groups):
        boxed[box] = True
    return boxed[counted], inside[counted]
