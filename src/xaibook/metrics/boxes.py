"""Boxes drawn around a map's bright regions, scored against the object pixel by pixel."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from xaibook.errors import InputError
from xaibook.metrics.case import Case, Unscored
from xaibook.metrics.localisation import Part, Region, part_of, region_of


class _Pixels(NamedTuple):
    boxed: np.ndarray
    inside: np.ndarray

    @property
    def both(self) -> int:
        return int((self.boxed & self.inside).sum())


def box_iou(case: Case, *, threshold: float = 0.5, part: Part = "signed", region: Region = "auto") -> float:
    r""":math:`|B \cap R| / |B \cup R|` (Leem and Seo, 2024).

    The map's `part` is scaled to run from 0 to 1. Each 8-connected group of pixels above `threshold` gets a
    box, and B is the union of those boxes.
    """
    pixels = _pixels(case, threshold, part, region)
    return pixels.both / int((pixels.boxed | pixels.inside).sum())


def box_f1(case: Case, *, threshold: float = 0.5, part: Part = "signed", region: Region = "auto") -> float:
    r""":math:`2\, |B \cap R| / (|B| + |R|)`, with B as in `box_iou`."""
    pixels = _pixels(case, threshold, part, region)
    return 2 * pixels.both / int(pixels.boxed.sum() + pixels.inside.sum())


def box_precision(
    case: Case, *, threshold: float = 0.5, part: Part = "signed", region: Region = "auto"
) -> float:
    r""":math:`|B \cap R| / |B|`, with B as in `box_iou`."""
    pixels = _pixels(case, threshold, part, region)
    return pixels.both / int(pixels.boxed.sum())


def box_recall(
    case: Case, *, threshold: float = 0.5, part: Part = "signed", region: Region = "auto"
) -> float:
    r""":math:`|B \cap R| / |R|`, with B as in `box_iou`."""
    pixels = _pixels(case, threshold, part, region)
    return pixels.both / int(pixels.inside.sum())


def box_accuracy(
    case: Case, *, threshold: float = 0.5, part: Part = "signed", region: Region = "auto"
) -> float:
    r""":math:`1 - |B \triangle R| / n`: the share of the n pixels that are in both or in neither, with B as
    in `box_iou`.
    """
    pixels = _pixels(case, threshold, part, region)
    return float((pixels.boxed == pixels.inside).mean())


def _pixels(case: Case, threshold: float, part: Part, region: Region) -> _Pixels:
    if threshold >= 1:
        raise InputError(f"No pixel is above a threshold of {threshold}. Choose one from 0 to below 1.")
    inside, values = region_of(case, region).numpy(), part_of(case, part).numpy()
    counted = np.ones_like(inside) if case.ignore is None else ~case.ignore.numpy()
    least, span = values[counted].min(), np.ptp(values[counted])
    if not span:
        raise Unscored("degenerate", f"the map's {part} part is constant")
    groups, _ = ndimage.label(counted & ((values - least) / span > threshold), np.ones((3, 3)))
    boxed = np.zeros_like(inside)
    for box in ndimage.find_objects(groups):
        boxed[box] = True
    return _Pixels(boxed[counted], inside[counted])
