"""Bounding boxes: the two official file formats, and the step between boxes and masks."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from defusedxml import ElementTree
from torch import Tensor

from xaibook.datasets.tables import check_size, plain, read_text
from xaibook.errors import InputError, describe

MOST_XML_MEGABYTES = 10


@dataclass(frozen=True)
class BoxFile:
    """One image's named boxes in pixel edges, and the (width, height) they were drawn at, if stated."""

    names: list[str]
    boxes: list[list[float]]
    size: tuple[int, int] | None = None


def read_xml(path: Path, *, first_pixel: int) -> BoxFile:
    """Read a VOC-style file. Its corners are inclusive, and count from 1 in VOC and from 0 in ImageNet."""
    check_size(path, MOST_XML_MEGABYTES)
    try:
        root = ElementTree.parse(path).getroot()
        # Direct children only: a person's <part> has a name and a box of its own.
        objects = root.findall("object")
        names = [each.findtext("name").strip() for each in objects]
        corners = [
            [
                float(each.findtext(f"bndbox/{side}")) - first_pixel
                for side in ("xmin", "ymin", "xmax", "ymax")
            ]
            for each in objects
        ]
        width, height = (int(float(root.findtext(f"size/{side}") or 0)) for side in ("width", "height"))
    except (
        ElementTree.ParseError,
        ValueError,
        TypeError,
        AttributeError,
        LookupError,
        OverflowError,
    ) as error:
        raise InputError(
            f"Cannot read {path.name} ({describe(error)}). It must be XML in which each <object> has a "
            "<name> and a <bndbox> with xmin, ymin, xmax and ymax."
        ) from error
    return BoxFile(names, [_edges(box) for box in corners], (width, height) if width and height else None)


def read_solution_csv(path: Path) -> dict[str, BoxFile]:
    """Read ImageNet's LOC_val_solution.csv, also as a spreadsheet saves it."""
    lines = read_text(path).splitlines()
    for start, line in enumerate(lines):  # noqa: B007
        if "imageid" in plain(line) and "predictionstring" in plain(line):
            break
    else:
        raise InputError(f"{path} has no header with ImageId and PredictionString. Use the official file.")
    header, *rows = csv.reader(lines[start:], delimiter=max(",;\t|", key=line.count), skipinitialspace=True)
    found: dict[str, BoxFile] = {}
    for number, row in enumerate(rows, start + 2):
        if not "".join(row).strip() or row == header:
            continue
        cells = dict(zip(map(plain, header), row, strict=False))
        try:
            (image,), words = cells["imageid"].split(), cells["predictionstring"].split()
            boxes = [_edges([float(x) for x in words[i + 1 : i + 5]]) for i in range(0, len(words), 5)]
        except (KeyError, ValueError) as error:
            raise InputError(
                f"{path}, line {number}: expected an image id, then 'wnid xmin ymin xmax ymax' for each box."
            ) from error
        entry = found.setdefault(image, BoxFile([], []))
        entry.names.extend(words[::5])
        entry.boxes.extend(boxes)
    return found


def _edges(inclusive: list[float]) -> list[float]:
    left, top, right, bottom = inclusive
    return [left, top, right + 1, bottom + 1]


def scaled(boxes: Sequence[Sequence[float]], drawn_at: tuple[int, int], size: int) -> Tensor:
    """Boxes drawn on an image of (width, height), moved to that image squashed to `size`."""
    width, height = drawn_at
    scale = torch.tensor([size / width, size / height] * 2)
    return (torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4) * scale).clamp(0, size)


def box_mask(boxes: Tensor, height: int, width: int) -> Tensor:
    """The union of `boxes`, rounded to whole pixels. A box thinner than a pixel keeps one."""
    mask = torch.zeros(height, width, dtype=torch.bool)
    for left, top, right, bottom in boxes.reshape(-1, 4).clamp(min=0).tolist():
        if right > left and bottom > top:
            x, y = round(left), round(top)
            mask[y : max(round(bottom), y + 1), x : max(round(right), x + 1)] = True
    return mask


def tight_box(mask: Tensor) -> Tensor:
    """The one box around all of `mask`, as (1, 4); (0, 4) for an empty mask."""
    rows, columns = mask.nonzero(as_tuple=True)
    if not len(rows):
        return torch.zeros(0, 4)
    return torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])[None].float()
