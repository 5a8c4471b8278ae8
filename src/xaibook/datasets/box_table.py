"""Boxes in a CSV, with the formats that its header allows."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from xaibook.datasets import annotations
from xaibook.datasets.drawings import BoxFormat, Drawing, Shape, Source, by_name
from xaibook.datasets.matching import FILE_HEADINGS
from xaibook.errors import InputError


def _headings(*words: str) -> tuple[str, ...]:
    return tuple(prefix + word for prefix in ("bbox", "box", "") for word in words)


_LEFT_TOP = {
    "xmin": _headings("xmin", "x1", "left", "xtl", "minx"),
    "ymin": _headings("ymin", "y1", "top", "ytl", "miny"),
}
_RIGHT_BOTTOM = {
    "xmax": _headings("xmax", "x2", "right", "xbr", "maxx"),
    "ymax": _headings("ymax", "y2", "bottom", "ybr", "maxy"),
}
_SIZE = {"width": _headings("w", "width"), "height": _headings("h", "height")}
_CENTRE = {
    f"{x}_centre": _headings(
        f"c{x}", f"{x}c", f"{x}center", f"{x}centre", f"center{x}", f"centre{x}", f"{x}mid"
    )
    for x in "xy"
}
_LAYOUTS: list[tuple[annotations.Columns, Sequence[BoxFormat]]] = [
    ({"xmin": ("x0",), "ymin": ("y0",), "xmax": ("x1",), "ymax": ("y1",)}, ["xyxy"]),
    (_LEFT_TOP | _RIGHT_BOTTOM, ["xyxy"]),
    (_CENTRE | _SIZE, ["cxcywh"]),
    (_LEFT_TOP | _SIZE, ["xywh"]),
    ({"x": ("x", "boxx"), "y": ("y", "boxy"), "w": ("w", "boxw"), "h": ("h", "boxh")}, ["xywh", "cxcywh"]),
    ({"x": _headings("x"), "y": _headings("y")} | _SIZE, ["xywh", "cxcywh"]),
    ({"bbox": ("bbox", "box")}, ["xywh", "cxcywh", "xyxy", "yxyx"]),
]
_OPTIONAL = {
    **{
        f"image_{side}": [
            prefix + word
            for prefix in ("image", "img", "im", "original", "orig", "")
            for word in (side, side[0])
        ]
        for side in ("width", "height")
    },
    "split": ("folder", "dir", "directory", "split", "subset", "set"),
}
_NO_BOX = re.compile(r"|#?n/?a|nan|null|none|-|(0|-1)([.,]0*)?", re.IGNORECASE)


def read_table(path: Path, box_format: BoxFormat | None) -> Source:
    """Read a table with a row for each box, or ImageNet's with a row for each image."""
    if "predictionstring" in annotations.normalised(annotations.read_text(path)[:2000]):
        listed = annotations.read_solution_csv(path).items()
        drawn = {name: [Shape(box) for box in annotation.boxes] for name, annotation in listed}
        return Source(
            "CSV", {name: partial(Drawing, path.name, None, drawn[name]) for name in drawn}, ["xyxy"]
        )
    layouts = [{"file": FILE_HEADINGS, **columns} for columns, _ in _LAYOUTS]
    rows = list(annotations.read_csv(path, *layouts, optional=_OPTIONAL))
    if not rows:
        return Source("CSV", {}, ["xyxy"])
    order = list(rows[0][1])
    columns, formats = next((list(keys), formats) for keys, formats in _LAYOUTS if keys.keys() <= set(order))
    if box_format == "yxyx" and len(columns) == 4 and order.index(columns[1]) < order.index(columns[0]):
        columns = [columns[at] for at in (1, 0, 3, 2)]  # the option only repeats the header
    dotted = [cells[column] for _, cells in rows for column in columns if "." in cells[column]]
    if dotted and all(re.fullmatch(r"[1-9]\.\d{3}", word) for word in dotted):
        raise InputError(
            f"In {path.name}, the point in {dotted[0]!r} could mark thousands or decimals. "
            "Save the numbers with no mark for thousands."
        )
    as_corners = (box_format or formats[0]) in ("xyxy", "yxyx")

    shapes: dict[tuple[str, str], list[Shape]] = defaultdict(list)
    sizes: dict[tuple[str, str], set[tuple[int, int]]] = defaultdict(set)
    size_is_the_boxes = True  # "width" beside "xmax" may be the box's own
    for line, cells in rows:
        where = f"{path.name}, line {line}"
        image = cells["file"], cells.get("split", "")
        words = [cells[column] for column in columns]
        if columns == ["bbox"]:
            words = re.split(r"[\s,;]+", words[0].strip("[]() "))
        boxes = shapes[image]
        if all(map(_NO_BOX.fullmatch, words)):
            continue
        box = [_number(word, where) for word in words]
        sides = [box[2] - box[0], box[3] - box[1]] if as_corners and len(box) == 4 else box[2:]
        if len(box) != 4 or not all(map(math.isfinite, box)) or min(sides) <= 0:
            raise InputError(
                f"{where}: {' '.join(words)!r} is not a box. Give four numbers, as {', '.join(columns)}, "
                "that enclose some pixels. If the header misnames them, pass --box-format."
            )
        boxes.append(Shape(box))
        width, height = (_number(cells.get(f"image_{side}", ""), where) for side in ("width", "height"))
        if 1 < width < math.inf and 1 < height < math.inf:
            sizes[image].add((round(width), round(height)))
            size_is_the_boxes &= math.dist((width, height), sides) < 1.5
    if size_is_the_boxes:
        sizes.clear()
    if unsure := [name for (name, _), stated in sizes.items() if len(stated) > 1]:
        raise InputError(
            f"{path.name} states two sizes for {unsure[0]!r}. Put each image's folder before its name."
        )
    readers = [
        (*image, partial(Drawing, path.name, min(sizes[image], default=None), shapes[image]))
        for image in shapes
    ]
    return Source("CSV", by_name(readers, path.name), formats, prefers_first=columns[-1] not in ("h", "bbox"))


def _number(word: str, where: str) -> float:
    if re.fullmatch(r"[1-9],\d{3}", word):
        raise InputError(
            f"{where}: the comma in {word!r} could mark thousands or decimals. "
            "Save the numbers with a decimal point, and with no mark for thousands."
        )
    try:
        return float(word.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan
