"""What one mask image holds: its values, its border, and whether its edges are hard or smoothed."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

from xaibook.datasets.images import open_image

COLOUR = 2**30  # a value is a grey level or a class id, or this plus a colour's 24 bits
NOISE = 24  # grey levels of 255: what JPEG adds away from an edge
_SIDE = 640  # the shapes in a larger mask are judged on a reduced copy


def colour_value(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOUR + (red << 16 | green << 8 | blue)


VOC_VOID = colour_value(224, 224, 192)


def distance(values: np.ndarray, origin: int) -> np.ndarray:
    """Measure how far each value is from `origin`, in the colour channel that differs most."""
    values = values.astype(np.int32, copy=False)
    if origin < COLOUR and values.max() < COLOUR:
        return np.abs(values - origin)
    furthest = np.zeros_like(values)
    for shift in (16, 8, 0):
        channel = np.where(values >= COLOUR, values >> shift & 255, values)
        furthest = np.maximum(
            furthest, np.abs(channel - (origin >> shift & 255 if origin >= COLOUR else origin))
        )
    return furthest


@dataclass(frozen=True)
class Pixels:
    values: np.ndarray  # for a file with transparent pixels, its alpha
    is_lossy: bool
    is_alpha: bool = False
    last_entry: int | None = None  # the colour of a palette's entry 255, if a pixel has it
    has_two_backgrounds: bool = False  # both transparent and black


def read_pixels(path: Path, background: int | None = None) -> Pixels:
    """Decode a mask. With a `background`, transparent pixels take that value."""
    image = open_image(path, upright=True)
    is_lossy = image.format in ("JPEG", "MPO", "AVIF") or image.info.get("compression") in (
        "jpeg",
        "tiff_jpeg",
    )
    if image.mode in ("F", "I") or image.mode.startswith("I;16"):
        values = np.nan_to_num(np.asarray(image), nan=-1).clip(
            None, COLOUR // 2 if image.mode in "FI" else None
        )
        is_shares = image.mode == "F" and values.max() <= 1 and (values % 1).any()
        return Pixels((values * 255 if is_shares else values).round().astype(np.int32), is_lossy)
    if image.mode in ("1", "L") and not image.has_transparency_data:
        return Pixels(np.asarray(image.convert("L")), is_lossy)
    red, green, blue, alpha = map(np.asarray, image.convert("RGBA").split())
    values = red
    if (is_coloured := (red != green) | (red != blue)).any():
        values = np.where(
            is_coloured, COLOUR + (red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue), red
        )
    if not alpha.all():
        if background is not None:
            return Pixels(np.where(alpha > 0, values.astype(np.int32), background), is_lossy)
        opaque = pd.unique(values[alpha == 255])
        has_black = 1 < len(opaque) < 9 and (values[alpha == 255] == 0).mean() > 0.5
        values = np.where((values == VOC_VOID) & (len(opaque) < 256), values, alpha)
        return Pixels(values, is_lossy, is_alpha=True, has_two_backgrounds=has_black)
    if image.mode != "P":
        return Pixels(values, is_lossy)
    indices = np.asarray(image)
    if len(pd.unique(values.ravel())) == 1 < len(pd.unique(indices.ravel())):  # a blank palette
        return Pixels(indices, is_lossy)
    last = values[indices == 255]
    return Pixels(values, is_lossy, last_entry=int(last[0]) if len(last) else None)


@dataclass(frozen=True)
class MaskSummary:
    values: frozenset[int]  # of a smoothed mask, only the border's, and black if it has any
    border: dict[int, float]  # the share of the border that is black, and that has its commonest value
    is_flat: bool = False
    is_smoothed: bool = False
    is_photo: bool = False
    contrast: float = 0  # between the border and what differs most from it
    plateaus: tuple[float, ...] = ()  # the same, for each flat region


def summarise(pixels: Pixels) -> MaskSummary:
    values = pixels.values
    edge = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    kinds, counts = np.unique(edge, return_counts=True)
    commonest = int(kinds[counts.argmax()])
    distinct = pd.unique(values.ravel())
    contrast = float(distance(distinct, commonest).max())
    border = {value: float((edge == value).mean()) for value in (0, commonest)}
    hard = MaskSummary(frozenset(distinct[: 2**16].tolist()), border, len(distinct) == 1, contrast=contrast)
    if not pixels.is_lossy and len(distinct) < (5 if contrast < NOISE else 3):
        return replace(hard, plateaus=(contrast,))
    unit = max(1, contrast / 255)  # of a 16-bit mask
    marked = ndimage.find_objects((values != commonest).view(np.uint8))
    region = values[tuple(slice(max(0, s.start - 2), s.stop + 2) for s in marked[0])] if marked else values
    step = 1 + max(region.shape) // _SIDE
    region = region[::step, ::step]
    levels = (distance(region, commonest) / unit).round().astype(np.uint8)
    plateaus = _plateaus(levels)
    hard = replace(hard, plateaus=tuple(unit * level for level in plateaus))
    if not (pixels.is_lossy or _is_smoothed(region, levels)):
        return hard
    border = {value: float((distance(edge, value) < NOISE * unit).mean()) for value in border}
    is_photo = not pixels.is_alpha and _is_photo(region, levels, plateaus, border[commonest])
    values_seen = frozenset([commonest, *([0] if distance(distinct, 0).min() < NOISE * unit else [])])
    return MaskSummary(values_seen, border, contrast < NOISE, True, is_photo, contrast, hard.plateaus)


def _is_smoothed(values: np.ndarray, levels: np.ndarray) -> bool:
    """Tell shades from class ids: an id fills regions or draws lines, and a shade lies between two others."""
    codes, kinds = pd.factorize(values.ravel())
    codes = codes.reshape(values.shape)
    corner = codes[1:, 1:]
    in_a_block = corner[(corner == codes[:-1, 1:]) & (corner == codes[1:, :-1]) & (corner == codes[:-1, :-1])]
    counts = np.bincount(codes.ravel())
    is_thin = np.bincount(in_a_block, minlength=len(kinds)) < counts / 5
    between = (ndimage.minimum_filter(levels, 3) < levels) & (levels < ndimage.maximum_filter(levels, 3))
    is_between = np.bincount(codes[between], minlength=len(kinds)) > counts / 2
    steps = np.concatenate([np.abs(np.diff(levels.astype(np.int16), axis=axis)).ravel() for axis in (0, 1)])
    if levels.max() < NOISE:  # a soft mask that marks nothing rises by small steps
        return bool(steps.max() <= levels.max() / 3)
    is_ramp = len(kinds) > 32 and (steps > 4).sum() < (steps > 0).sum() / 10
    is_noisy = is_thin.sum() > max(8, len(kinds) / 2)
    return bool(is_ramp or is_noisy or (is_thin & is_between).sum() >= max(1, (len(kinds) - 2) / 2))


def _plateaus(levels: np.ndarray) -> list[int]:
    """Find the levels of flat regions, as narrow peaks in the histogram of the pixels away from edges."""
    calm = levels[ndimage.morphological_gradient(levels, 3) < NOISE]
    counts = np.bincount(calm, minlength=256)
    near, wide = (np.convolve(counts, np.ones(width), "same") for width in (13, 39))
    is_peak = (near >= 25) & (near > 0.8 * wide) & (counts == ndimage.maximum_filter1d(counts, 13))
    return [level for level in np.flatnonzero(is_peak).tolist() if level >= NOISE]


def _is_photo(values: np.ndarray, levels: np.ndarray, plateaus: list[int], flat_border: float) -> bool:
    """Tell a photo by the inside of what it marks: a mask is flat there, and a soft one is smooth."""
    inside = ndimage.minimum_filter(levels, 5) >= NOISE
    if inside.sum() < 25:
        return flat_border < 0.25 and inside.mean() < 0.1 and not plateaus
    is_flat = np.abs(np.arange(256)[:, None] - [*plateaus, np.median(levels[inside])]).min(1) < NOISE / 2
    if flat_border > 0.25 and is_flat[levels[inside]].mean() > 0.75:
        return False
    roughness = np.abs(levels - ndimage.uniform_filter(levels.astype(np.float32), 3))[inside]
    is_fading = _is_one_hue(values[inside])
    return bool(flat_border < 0.5 or not is_fading or ((roughness > 8).mean() > 0.2 and not plateaus))


def _is_one_hue(values: np.ndarray) -> bool:
    """Tell whether the colours lie on one line, as those of a colour that fades into a background do."""
    if values.max() < COLOUR:
        return True
    channels = [np.where(values >= COLOUR, values >> shift & 255, values) for shift in (16, 8, 0)]
    spreads = np.sqrt(np.linalg.eigvalsh(np.cov(channels)).clip(0))
    return bool(spreads[1] < 2)


def is_copy(mask: Path, photo: Path) -> bool:
    """Tell whether a supposed mask is its image again, perhaps resized or saved in another format."""
    images = [open_image(path, upright=True) for path in (mask, photo)]
    if images[0].has_transparency_data:  # a cut-out keeps the image's colours
        return False
    greys = [image.convert("RGBA") if image.mode == "P" else image for image in images]
    ours, theirs = (np.asarray(grey.convert("F").resize((48, 48), Image.Resampling.BOX)) for grey in greys)
    return bool(np.abs(ours - theirs).mean() < 0.03 * np.abs(theirs - np.median(theirs)).mean())
