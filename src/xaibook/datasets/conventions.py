"""Decide, once for a set of boxes, what their numbers mean and how they lie on the images."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from globox import BoundingBox
from PIL import ExifTags

from xaibook.datasets.drawings import CVAT, LABELME, MAX_SHARE, YOLO, BoxFormat, BoxUnits, Drawing, Source
from xaibook.datasets.images import open_header
from xaibook.errors import InputError

FORMAT_TITLES: dict[BoxFormat, str] = {
    "xyxy": "two corners",
    "yxyx": "two corners with y first",
    "xywh": "top left corner and size",
    "cxcywh": "centre and size",
}
FULL_SIDE = {"shares": 1, "percent": 100}
_OVERHANG = 0.05  # of the image's side: any less says nothing about the format
WidthHeight = tuple[int, int]


class Frame(NamedTuple):
    """An image file's upright (width, height), and its EXIF orientation."""

    size: WidthHeight
    orientation: int

    @property
    def stored(self) -> WidthHeight:
        return self.size[::-1] if self.orientation > 4 else self.size


Drawn = Mapping[str, tuple[Drawing, Frame]]  # by image id


def read_frame(path: Path) -> Frame | None:
    """Read an image's header. A damaged file gives None, and is reported when its pixels are read."""
    try:
        with open_header(path) as image:
            has_exif = image.format != "PNG" or "exif" in image.info  # to search a PNG, Pillow decodes it
            tag = image.getexif().get(ExifTags.Base.Orientation) if has_exif else 1
            orientation = tag if isinstance(tag, int) and 1 <= tag <= 8 else 1
            turned = orientation > 4 and image.format != "TIFF"  # Pillow gives a TIFF's size upright
            return Frame(image.size[::-1] if turned else image.size, orientation)
    except Exception:  # each decoder has its own errors
        return None


def _numbers(drawn: Drawn) -> tuple[list[str], np.ndarray]:
    """List each box's image, and its four numbers as written."""
    boxes = [
        (name, shape.box) for name, (drawing, _) in drawn.items() for shape in drawing.shapes if shape.box
    ]
    return [name for name, _ in boxes], np.array([box for _, box in boxes], float).reshape(-1, 4)


def corners(numbers: np.ndarray, box_format: BoxFormat) -> np.ndarray:
    """Convert (K, 4) numbers to left, top, right, bottom."""
    convert = {"xywh": BoundingBox.ltwh_to_ltrb, "cxcywh": BoundingBox.xywh_to_ltrb}.get(box_format, tuple)
    return np.stack(convert(numbers.T[[1, 0, 3, 2]] if box_format == "yxyx" else numbers.T), 1)


def decide_units(source: Source, drawn: Drawn, file: str) -> BoxUnits:
    if source.kind in (CVAT, LABELME):
        return "pixels"
    names, numbers = _numbers(drawn)
    small = numbers.max(1) <= MAX_SHARE
    fractional = (abs(numbers - numbers.round()) > 1e-9).any(1)
    if small.all() and (fractional.any() or source.kind == YOLO):
        return "shares"
    large_images = all(min(drawing.size or frame.size) > 200 for drawing, frame in drawn.values())
    if (small & fractional).any():
        doubt = (
            f"look like shares of the image for {names[(small & fractional).argmax()]!r}, and like pixels "
            f"for {names[small.argmin()]!r}. Write them all alike, or pass --box-units shares or pixels"
        )
    elif len(names) and small.all():
        doubt = "are all 0 or 1, for all of the image or for one pixel. Pass --box-units shares or pixels"
    elif len(names) >= 10 and numbers.max() < 101 and fractional.any() and large_images:
        doubt = "never pass 100, on images of over 200 pixels. Pass --box-units percent or pixels"
    else:
        return "pixels"
    raise InputError(f"The numbers in {file} {doubt}.")


def _misfits(drawn: Drawn, box_format: BoxFormat, units: BoxUnits, *, stored: bool = False) -> list[str]:
    """List the image of each box that would be inside out, or well past an edge."""
    names, numbers = _numbers(drawn)
    sizes = {
        name: drawing.size or (frame.stored if stored else frame.size)
        for name, (drawing, frame) in drawn.items()
    }
    sides = FULL_SIDE.get(units) or np.array([sizes[name] * 2 for name in names]).reshape(-1, 4)
    shares = corners(numbers, box_format) / sides
    fits = (abs(shares - 0.5) <= 0.5 + _OVERHANG).all(1) & (shares[:, :2] <= shares[:, 2:]).all(1)
    return [name for name, fit in zip(names, fits, strict=True) if not fit]


def _many(misfits: Sequence[str], drawn: Drawn) -> bool:
    """Tell whether more boxes miss their image than the odd slip or cut-off object explains."""
    return len(misfits) >= 3 or len(misfits) > len(_numbers(drawn)[0]) / 5


def decide_format(source: Source, drawn: Drawn, units: BoxUnits, file: str) -> BoxFormat:
    """Choose the format that the headings allow and that keeps the boxes on their images."""
    misfits: dict[BoxFormat, list[str]] = {
        name: min((_misfits(drawn, name, units, stored=stored) for stored in (False, True)), key=len)
        for name in FORMAT_TITLES
    }
    if source.kind == YOLO and units != "shares":  # other tools write such lines, each in its own way
        source = source._replace(formats=["cxcywh", "xyxy", "xywh"], prefers_first=False)
    first = source.formats[0]
    fewest = min(len(misfits[name]) for name in source.formats)
    # A format is ruled out if it puts over four times as many boxes off their images as another does.
    possible = [name for name in source.formats if len(misfits[name]) <= 4 * fewest]
    enough = len(misfits[first]) >= 3 if source.prefers_first else _many(misfits[first], drawn)
    if first not in possible and not enough:
        possible.insert(0, first)
    if len(possible) > 1 and not source.prefers_first:
        raise InputError(f"The boxes in {file} fit their images in several ways. Pass {_options(possible)}.")
    chosen = possible[0]
    better = [name for name in misfits if not misfits[name]]
    if better and _many(misfits[chosen], drawn):
        raise InputError(
            f"Read as {FORMAT_TITLES[chosen]}, {len(misfits[chosen]):,} of the boxes in {file} leave their "
            f"image, such as {misfits[chosen][0]!r}. All fit with {_options(better)}. To cut them at the "
            f"edges, pass --box-format {chosen}."
        )
    return chosen


def _options(formats: Sequence[BoxFormat]) -> str:
    return ", or ".join(f"--box-format {name} for {FORMAT_TITLES[name]}" for name in formats)


def check_overhang(
    drawn: Drawn, box_format: BoxFormat, units: BoxUnits, file: str, *, stored: bool, refuse: bool
) -> list[str]:
    """Return a note on the boxes that leave their image, or refuse a set that was drawn on larger images."""
    if not (misfits := _misfits(drawn, box_format, units, stored=stored)):
        return []
    total = len(_numbers(drawn)[0])
    count = f"{len(misfits):,} of the {total:,} boxes in {file} leave their image, such as {misfits[0]!r}"
    if refuse and len(misfits) >= max(3, total / 5):
        raise InputError(
            f"{count}. If the images were resized since, state the size that the boxes were drawn at (in a "
            "CSV, as the columns image_width and image_height). To cut them at the edges, pass --box-units "
            f"{units}."
        )
    return [f"{count}. They are cut at the edges."]


def same_shape(stated: WidthHeight, size: WidthHeight) -> bool:
    rounding = 0.02 + 1 / min(*stated, *size)
    return math.isclose(stated[0] * size[1], stated[1] * size[0], rel_tol=rounding)


def decide_stored(drawn: Drawn, box_format: BoxFormat, units: BoxUnits) -> dict[str, bool | None]:
    """Tell, for each photo that EXIF turns, if it was annotated on its stored pixels; None if that is open.

    A stated size may show it. The other photos follow those, or else the boxes, and are otherwise upright.
    """
    turned = {name: pair for name, pair in drawn.items() if pair[1].orientation > 1}
    shown = {
        name: same_shape(drawing.size, frame.stored)
        for name, (drawing, frame) in turned.items()
        if drawing.size and same_shape(drawing.size, frame.stored) != same_shape(drawing.size, frame.size)
    }
    verdicts = set(shown.values())
    if not verdicts:
        upright, stored = (_misfits(turned, box_format, units, stored=stored) for stored in (False, True))
        verdicts = {_many(upright, turned) and not stored}
    others = verdicts.pop() if len(verdicts) == 1 else None
    return {name: shown.get(name, others) for name in turned}


def decide_stretched(drawn: Drawn) -> dict[str, bool]:
    """Tell, for each image of another shape than its stated size, if it can only have been stretched."""
    other = {
        name: (drawing.size, frame)
        for name, (drawing, frame) in drawn.items()
        if drawing.size
        and not (same_shape(drawing.size, frame.size) or same_shape(drawing.size, frame.stored))
    }
    squares = {
        name for name, (_, frame) in other.items() if frame.size[0] == frame.size[1] and frame.orientation < 5
    }
    # Squares that all kept one side of their original may as well be cropped or padded.
    if all(other[name][1].size[0] in other[name][0] for name in squares):
        squares = set()
    return {name: name in squares or width == height for name, ((width, height), _) in other.items()}
