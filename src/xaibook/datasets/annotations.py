"""The file formats of annotations: CSV as spreadsheets save it, VOC's XML and COCO's JSON."""

import csv
import io
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import ElementTree
from globox import BoundingBox, ParsingError
from pycocotools import mask as rle

from xaibook.datasets.images import Boxes
from xaibook.errors import InputError, describe

MAX_MEGABYTES = {
    "csv": 200,
    "xml": 10,
    "cvat": 200,
    "json": 1000,
}  # the last is twice COCO's own largest index
# What a parser raises for a file of another structure. globox checks the order of corners with assert.
MALFORMED = (
    *(SyntaxError, ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError),
    *(ParsingError, AssertionError),
)
_MAX_TITLE_LINES = 50
_MAX_OUTLINE = 10_000_000  # pixels: pycocotools keeps five points for each
VOID = 255  # VOC's border, which is neither object nor background

Columns = Mapping[str, Sequence[str]]  # the headings that each column may have, the most specific first
Json = dict[str, Any]


class Annotation(NamedTuple):
    """What one file says of one image."""

    file: str
    drawn_at: tuple[int, int] | None = None  # (width, height), if the file states it
    mask: np.ndarray | None = None
    ignore: np.ndarray | None = None
    boxes: Boxes = ()
    names: Sequence[str] = ()  # of the boxes


def check_size(path: Path, kind: str) -> None:
    """Refuse a file that is missing or too large, before reading any of it."""
    if not path.is_file():
        raise InputError(f"There is no file at {path}. Check the path.")
    if (size := path.stat().st_size / 1e6) > MAX_MEGABYTES[kind]:
        raise InputError(
            f"{path.name} has {size:,.0f} MB, and the limit for such a file is {MAX_MEGABYTES[kind]:,} MB. "
            "Keep only the annotations of the images that you audit."
        )


def read_text(path: Path, kind: str = "csv") -> str:
    check_size(path, kind)
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path} ({describe(error)}). Check its permissions.") from error
    try:
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")  # what Excel's plain "CSV" is in western Europe


def normalised(heading: str) -> str:
    return re.sub("[^a-z0-9]", "", heading.lower())


def read_csv(
    path: Path, *layouts: Columns, optional: Columns | None = None
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line number and cells, under the first of `layouts` that a header has all columns of.

    The cells come in the file's order, with those of `optional` that it has. Lines above the header, empty
    rows, repeats of the header and other columns are skipped.
    """
    text = io.StringIO(read_text(path), newline=None)
    try:
        start, separator, header, columns = _find_header(text, layouts, path)
        unused = [None if at in columns.values() else heading for at, heading in enumerate(header)]
        columns = dict(
            sorted((columns | _positions(unused, optional or {})).items(), key=lambda item: item[1])
        )
        rows = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=False)
        for row in rows:
            if "".join(row).strip() and list(map(normalised, row)) != header:
                cells = {name: row[at].strip() if at < len(row) else "" for name, at in columns.items()}
                yield start + rows.line_num, cells
    except csv.Error as error:
        raise InputError(f"Cannot read {path.name} ({error}). Save it again as CSV.") from error


def _positions(header: Sequence[str | None], layout: Columns) -> dict[str, int]:
    present = {name: [header.index(h) for h in layout[name] if h in header] for name in layout}
    return {name: at[0] for name, at in present.items() if at}


def _find_header(
    text: io.StringIO, layouts: Sequence[Columns], path: Path
) -> tuple[int, str, list[str], dict[str, int]]:
    for number in range(1, _MAX_TITLE_LINES + 1):
        line = text.readline()
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            header = list(map(normalised, cells))
            for layout in layouts:
                if len(columns := _positions(header, layout)) == len(layout):
                    return number, separator, header, columns
    wanted = " or ".join(dict.fromkeys(f"“{','.join(layout)}”" for layout in layouts[:4]))
    raise InputError(f"{path.name} has no header that names its columns. Save it as CSV, headed {wanted}.")


def read_solution_csv(path: Path) -> dict[str, Annotation]:
    """Read ImageNet's LOC_val_solution.csv, by image id."""
    annotations: dict[str, Annotation] = {}
    for line, cells in read_csv(path, {"ImageId": ["imageid"], "PredictionString": ["predictionstring"]}):
        words = cells["PredictionString"].split()
        try:
            (image,) = cells["ImageId"].split()
            boxes = [_edges([float(x) for x in words[at + 1 : at + 5]]) for at in range(0, len(words), 5)]
        except ValueError as error:
            raise InputError(
                f"{path}, line {line}: expected an image id, then 'wnid xmin ymin xmax ymax' for each box."
            ) from error
        above = annotations.get(image, Annotation(path.name))
        annotations[image] = above._replace(boxes=[*above.boxes, *boxes], names=[*above.names, *words[::5]])
    return annotations


def parse_xml(path: Path, kind: str = "xml") -> Element:
    """Parse a file for globox, whose own readers have no limit on size and expand entities."""
    root: Element = ElementTree.fromstring(read_text(path, kind).lstrip())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # a namespace would hide every object
    return root


def voc_objects(path: Path) -> tuple[tuple[int, int] | None, list[BoundingBox]]:
    """Read the image size that a VOC-style file states, if any, and its boxes as they are written."""
    try:
        root = parse_xml(path)
        boxes = [BoundingBox.from_xml(element) for element in root.iter("object")]
        return stated_size(root.findtext("size/width"), root.findtext("size/height")), boxes
    except InputError:
        raise
    except MALFORMED as error:
        raise InputError(
            f"Cannot read {path.name} ({describe(error)}). It must be XML in which each <object> has a "
            "<name> and a <bndbox> with xmin, ymin, xmax and ymax."
        ) from error


def stated_size(width: str | float | None, height: str | float | None) -> tuple[int, int] | None:
    """Read an image's size. Tools that do not know it write nothing, 0 or -1."""
    size = int(float(width or 0)), int(float(height or 0))
    return size if min(size) > 0 else None


def read_xml(path: Path, *, first_pixel: int = 1) -> Annotation:
    """Read a VOC-style file. Its corners are inclusive, and count from 1 in VOC and from 0 in ImageNet."""
    size, objects = voc_objects(path)
    boxes = [_edges([corner - first_pixel for corner in box.ltrb]) for box in objects]
    return Annotation(path.name, size, boxes=boxes, names=[box.label.strip() for box in objects])


def _edges(inclusive: list[float]) -> list[float]:
    left, top, right, bottom = inclusive
    return [left, top, right + 1, bottom + 1]


def read_coco_index(path: Path) -> Json:
    """Read a COCO file, and put each of its "annotations" among the "objects" of its entry in "images"."""
    # globox's reader drops the outlines and the crowds' runs.
    text = read_text(path, "json")
    try:
        index = json.loads(text)
        objects: dict[str, list[Json]] = {}
        for image in index["images"]:
            if str(image["id"]) in objects:
                raise ValueError(f"two images have the id {image['id']!r}")
            image["objects"] = objects[str(image["id"])] = []
            if not isinstance(image["file_name"], str):
                raise TypeError("a file_name is not text")
        for instance in index["annotations"]:
            objects.get(str(instance["image_id"]), []).append(instance)
    except (ValueError, LookupError, TypeError, RecursionError, MemoryError) as error:
        raise InputError(
            f"{path.name} cannot be read as COCO JSON ({describe(error)}). It needs “images”, each with an "
            "id and a file_name, and “annotations”. For masks in PNG files, name their folder."
        ) from error
    return index


def coco_box(instance: Json) -> Sequence[float]:
    return BoundingBox.ltwh_to_ltrb(instance["bbox"])


def coco_mask(segmentation: Any, height: int, width: int) -> np.ndarray:
    """Decode polygons or run lengths. They are checked first, because pycocotools trusts them."""
    if isinstance(segmentation, list):
        # Fewer than three points enclose nothing, and pycocotools would read two points as a box.
        polygons = [points for points in segmentation if len(points) >= 6]
        if not polygons:
            return np.zeros((height, width), np.uint8)
        for points in polygons:
            corners = np.array(points, float).reshape(-1, 2)
            if not np.abs(np.diff(corners, axis=0, prepend=0, append=0)).sum() <= _MAX_OUTLINE:
                raise ValueError(f"an outline is longer than the limit of {_MAX_OUTLINE:,} pixels")
        segmentation = rle.merge(rle.frPyObjects(polygons, height, width))
    elif list(segmentation["size"]) != [height, width]:
        raise ValueError(f"a mask's size is {segmentation['size']}, and its image's is {[height, width]}")
    elif isinstance(segmentation["counts"], list):
        if sum(segmentation["counts"]) != height * width:
            raise ValueError("a mask's runs do not add up to its pixels")
        segmentation = rle.frPyObjects(segmentation, height, width)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # its use of NumPy 1's API
        return rle.decode(segmentation)
