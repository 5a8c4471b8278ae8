"""A reader's masks and boxes: found for each image, and read only when that image is."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from xaibook.datasets import tables
from xaibook.datasets.boxes import read_solution_csv, read_xml
from xaibook.datasets.coco import MOST_MEGABYTES, decode
from xaibook.datasets.images import IMAGE_SUFFIXES, check_pixels, find_files
from xaibook.datasets.masks import read_mask
from xaibook.datasets.matching import Names
from xaibook.errors import InputError, describe

FILE_HEADINGS = (
    *("filename", "filepath", "imagepath", "imagename", "imagefile", "imgpath", "imgname", "fname"),
    *("file", "path", "image", "img", "photo", "imageid", "sample", "name", "id"),
)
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


class Annotation(NamedTuple):
    """What one file says of one image. Boxes are in pixel edges."""

    source: str
    drawn_at: tuple[int, int] | None  # (width, height), if the file states it
    mask: np.ndarray | None = None
    ignore: np.ndarray | None = None
    boxes: Sequence[Sequence[float]] = ()


Readers = dict[str, Callable[[], Annotation]]  # by the name of the image, as the annotations write it


def find_masks(path: Path, names: Names) -> Readers:
    if path.suffix.lower() == ".json" or path.is_file():
        return _coco(path, names, with_masks=True)
    found = _files(path, IMAGE_SUFFIXES, _mask_file)
    # MVTec AD and many others add "_mask" to the stem.
    return {
        name if names.find(name, path.name) else name.removesuffix("_mask"): read
        for name, read in found.items()
    }


def find_boxes(path: Path, names: Names) -> Readers:
    if path.is_dir():
        return _files(path, [".xml"], _xml_file)
    if path.suffix.lower() == ".xml" and path.is_file():
        return {path.stem: partial(_xml_file, path)}
    if path.suffix.lower() == ".json":
        return _coco(path, names, with_masks=False)
    if "predictionstring" in tables.plain(tables.read_text(path)[:2000]):
        listed = read_solution_csv(path).items()
        return {name: partial(Annotation, path.name, None, boxes=each.boxes) for name, each in listed}
    return _box_table(path)


def _files(folder: Path, suffixes: Sequence[str], read: Callable[[Path], Annotation]) -> Readers:
    if not folder.is_dir():
        raise InputError(f"There is no folder at {folder}. Check the path.")
    # Where a stem has a PNG and a photo, the PNG is the mask.
    files = sorted(find_files(folder, suffixes), key=lambda path: path.suffix.lower() == ".png")
    return {path.relative_to(folder).with_suffix("").as_posix(): partial(read, path) for path in files}


def _mask_file(path: Path) -> Annotation:
    mask, ignore, drawn_at = read_mask(path)
    return Annotation(path.name, drawn_at, mask, ignore if ignore.any() else None)


def _xml_file(path: Path) -> Annotation:
    found = read_xml(path, first_pixel=1)
    return Annotation(path.name, found.size, boxes=found.boxes)


def _box_table(path: Path) -> Readers:
    boxes: dict[str, list[list[float]]] = defaultdict(list)
    for line, cells in tables.read_rows(path, _CORNERS, _SIDES):
        name, *numbers = cells.values()
        if not any(numbers):
            continue
        if unclear := [each for each in numbers if re.fullmatch(r"[1-9],\d{3}", each)]:
            raise InputError(
                f"{path.name}, line {line}: the comma in {unclear[0]!r} could mark thousands or decimals. "
                "Save the numbers with a decimal point, and with no mark for thousands."
            )
        try:
            left, top, right, bottom = (float(each.replace(",", ".")) for each in numbers)
        except ValueError:
            left = top = right = bottom = math.nan
        if "width" in cells:
            right, bottom = left + right, top + bottom
        if not (-math.inf < left < right < math.inf and -math.inf < top < bottom < math.inf):
            raise InputError(
                f"{path.name}, line {line}: {' '.join(numbers)!r} is not a box. Give four numbers, as "
                f"{', '.join(list(cells)[1:])}, that enclose some pixels."
            )
        boxes[name].append([left, top, right, bottom])
    in_shares = all(max(box) <= 1.01 for own in boxes.values() for box in own)
    return {
        name: partial(Annotation, path.name, (1, 1) if in_shares else None, boxes=own)
        for name, own in boxes.items()
    }


def _coco(path: Path, names: Names, *, with_masks: bool) -> Readers:
    tables.check_size(path, MOST_MEGABYTES)
    try:
        index, objects = json.loads(path.read_bytes()), defaultdict(list)
        # Others' outlines are let go, so that a large index does not stay in memory.
        ours = {each["id"] for each in index["images"] if names.find(each["file_name"], path.name)}
        for each in index["annotations"]:
            if each["image_id"] in ours:
                objects[each["image_id"]].append(each)
        return {
            each["file_name"]: partial(_coco_objects, path.name, each, objects[each["id"]], with_masks)
            for each in index["images"]
        }
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(
            f"{path.name} cannot be read as COCO JSON ({describe(error)}). It needs “images”, each with an "
            "id and a file_name, and “annotations”. For masks in PNG files, name their folder."
        ) from error


def _coco_objects(source: str, photo: Any, objects: list[Any], with_masks: bool) -> Annotation:
    try:
        width, height = int(photo["width"]), int(photo["height"])
        check_pixels(f"The image in {source}", width, height)
        boxes = [
            [x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in objects if each.get("bbox"))
        ]
        mask = None
        for outline in filter(None, (each.get("segmentation") for each in objects if with_masks)):
            mask = decode(outline, height, width) | (0 if mask is None else mask)
        return Annotation(source, (width, height), mask, boxes=boxes)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise InputError(
            f"Its entry in {source} is malformed ({describe(error)}). Export it again."
        ) from error
