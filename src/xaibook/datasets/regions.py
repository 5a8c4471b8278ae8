"""A user's boxes and outlines, matched to the images."""

import math
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Literal

from xaibook.datasets import annotations
from xaibook.datasets.annotations import Annotation, Json
from xaibook.datasets.images import check_pixels, find_files
from xaibook.datasets.matching import FILE_HEADINGS, ImageNames, Readers
from xaibook.errors import InputError, describe

ANNOTATION_SUFFIXES = (".xml", ".json", ".txt")
BoxFormat = Literal["xyxy", "yxyx", "xywh", "cxcywh"]
BoxUnits = Literal["pixels", "shares", "percent", "stretched"]
_CORNERS = {
    "file": FILE_HEADINGS,
    "xmin": ("xmin", "x1", "left"),
    "ymin": ("ymin", "y1", "top"),
    "xmax": ("xmax", "x2", "right"),
    "ymax": ("ymax", "y2", "bottom"),
}
_SIDES = {
    "file": FILE_HEADINGS,
    "x": ("x", "bboxx", "xmin", "left"),
    "y": ("y", "bboxy", "ymin", "top"),
    "width": ("w", "bboxwidth", "width"),
    "height": ("h", "bboxheight", "height"),
}


def holds_outlines(path: Path) -> bool:
    """Tell whether a path given for masks is for `read_outlines`, and is not a folder of mask images."""
    return path.suffix.lower() == ".json" or path.is_file()


def read_outlines(
    path: Path, names: ImageNames, notes: list[str], box_units: BoxUnits | None = None
) -> Readers:
    """Read masks from polygons and other shapes, by image id."""
    return names.match(_coco_file(path, names, with_masks=True), "masks", path, notes)


def read_boxes(
    path: Path,
    names: ImageNames,
    notes: list[str],
    box_format: BoxFormat | None = None,
    box_units: BoxUnits | None = None,
) -> Readers:
    """Read boxes, by image id."""
    return names.match(find_boxes(path, names), "boxes", path, notes)


def find_boxes(path: Path, names: ImageNames) -> Readers:
    if path.is_dir():
        return {
            file.relative_to(path).with_suffix("").as_posix(): partial(annotations.read_xml, file)
            for file in find_files(path, [".xml"])
        }
    if path.suffix.lower() == ".xml" and path.is_file():
        return {path.stem: partial(annotations.read_xml, path)}
    if path.suffix.lower() == ".json":
        return _coco_file(path, names, with_masks=False)
    if "predictionstring" in annotations.normalised(annotations.read_text(path)[:2000]):
        listed = annotations.read_solution_csv(path).items()
        return {name: partial(Annotation, *annotation) for name, annotation in listed}
    return _box_table(path)


def _box_table(path: Path) -> Readers:
    by_image: dict[str, list[list[float]]] = defaultdict(list)
    for line, cells in annotations.read_csv(path, _CORNERS, _SIDES):
        name, *numbers = cells.values()
        if not any(numbers):
            continue
        if unclear := [number for number in numbers if re.fullmatch(r"[1-9],\d{3}", number)]:
            raise InputError(
                f"{path.name}, line {line}: the comma in {unclear[0]!r} could mark thousands or decimals. "
                "Save the numbers with a decimal point, and with no mark for thousands."
            )
        try:
            left, top, right, bottom = (float(number.replace(",", ".")) for number in numbers)
        except ValueError:
            left = top = right = bottom = math.nan
        if "width" in cells:
            right += left
            bottom += top
        if not (-math.inf < left < right < math.inf and -math.inf < top < bottom < math.inf):
            raise InputError(
                f"{path.name}, line {line}: {' '.join(numbers)!r} is not a box. Give four numbers, as "
                f"{', '.join(list(cells)[1:])}, that enclose some pixels."
            )
        by_image[name].append([left, top, right, bottom])
    relative = all(max(box) <= 1.01 for boxes in by_image.values() for box in boxes)
    drawn_at = (1, 1) if relative else None
    return {name: partial(Annotation, path.name, drawn_at, boxes=boxes) for name, boxes in by_image.items()}


def _coco_file(path: Path, names: ImageNames, *, with_masks: bool) -> Readers:
    entries = {entry["file_name"]: entry for entry in annotations.read_coco_index(path)["images"]}
    # Other images' outlines are dropped, so that a large index does not stay in memory.
    return {
        name: partial(_coco_entry, path.name, entry if names.find(name, path.name) else {}, with_masks)
        for name, entry in entries.items()
    }


def _coco_entry(file: str, entry: Json, with_masks: bool) -> Annotation:
    try:
        width, height = (int(entry[side]) for side in ("width", "height"))
        check_pixels(f"The image in {file}", width, height)
        boxes = [annotations.coco_box(instance) for instance in entry["objects"] if instance.get("bbox")]
        mask = None
        for instance in entry["objects"]:
            if with_masks and (outline := instance.get("segmentation")):
                mask = annotations.coco_mask(outline, height, width) | (0 if mask is None else mask)
        return Annotation(file, (width, height), mask, boxes=boxes)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise InputError(f"Its entry in {file} is malformed ({describe(error)}). Export it again.") from error
