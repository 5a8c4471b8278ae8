"""What annotation tools export (COCO, VOC, YOLO, LabelMe and CVAT), as shapes with their numbers as written.

globox parses each box. Its readers of complete files are not used: they pass over circles, masks and
rotations in silence, keep no outline, and stop at a blank line.
"""

import base64
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from globox import BoundingBox
from PIL import Image

from xaibook.datasets import annotations
from xaibook.datasets.annotations import MALFORMED, Json, read_text, stated_size
from xaibook.datasets.images import check_pixels
from xaibook.errors import InputError, describe

BoxFormat = Literal["xyxy", "yxyx", "xywh", "cxcywh"]  # torchvision's names, and TensorFlow's order
BoxUnits = Literal["pixels", "shares", "percent", "stretched"]
ANNOTATION_SUFFIXES = (".xml", ".json", ".txt")
COCO, CVAT, LABELME, VOC, YOLO = KINDS = "COCO JSON", "CVAT XML", "LabelMe JSON", "VOC XML", "YOLO txt"
MAX_SHARE = 1.5  # a box may hang over the edge
_NO_LABELS = re.compile(r"classes|labels|readme.*|licen[cs]e|train|val|valid|test", re.IGNORECASE)
_YOLO_LINE = re.compile(r"^[ \t]*\S+([ \t,]+[-+.\d][-+.,\deE]*){4,}[ \t]*\r?$", re.MULTILINE)
_CIRCLE = np.exp(2j * np.pi * np.arange(180) / 180)


class Shape(NamedTuple):
    """One object. A point or a line has neither a box nor an outline."""

    box: Sequence[float] | None = None
    outline: list[list[float]] | Json | None = None  # polygons or runs, as in COCO
    patch: Callable[[], np.ndarray] | None = None  # decodes a mask that starts at the corner of the box
    label: str = ""


class Drawing(NamedTuple):
    """What a file says of one image."""

    file: str
    size: tuple[int, int] | None  # (width, height), if the file states it
    shapes: Sequence[Shape]


class Source(NamedTuple):
    """A set of annotations in one file format."""

    kind: str
    entries: dict[str, Callable[[], Drawing]]  # by the name of the image, as the set writes it
    formats: Sequence[BoxFormat]  # what the four numbers of a box may be
    prefers_first: bool = True  # False if only the numbers can choose among the formats


def find_kinds(path: Path) -> dict[str, list[Path]]:
    """Sort a file, or the files under a folder, by their format, which their content shows."""
    files = [path]
    if path.is_dir():
        files = [
            file
            for depth in range(3)  # as deep as train/labels/a.txt
            for file in sorted(path.glob("*/" * depth + "*"))
            if not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(path).parts)
        ]
    kinds: dict[str, list[Path]] = {}
    for suffix in ANNOTATION_SUFFIXES:
        candidates = [file for file in files if file.suffix.lower() == suffix and file.is_file()]
        by_file = {file: _kind(file) for file in candidates}
        # An empty or damaged file is of the same kind as its neighbours.
        usual = next((kind for kind in by_file.values() if kind in (LABELME, YOLO)), None)
        for file, kind in by_file.items():
            if kind := kind or (None if _NO_LABELS.fullmatch(file.stem) else usual):
                kinds.setdefault(kind, []).append(file)
    return {kind: kinds[kind] for kind in KINDS if kind in kinds}


def _kind(file: Path) -> str | None:
    suffix = file.suffix.lower()
    try:
        text = read_text(file, {".xml": "cvat", ".json": "json", ".txt": "xml"}[suffix])
    except InputError:  # it is raised again when the file is read
        text = ""
    if suffix == ".xml":
        return CVAT if re.search(r"<(\w+:)?annotations[\s>]", text[:10_000]) else VOC
    if suffix == ".txt":
        return YOLO if _YOLO_LINE.match(re.sub(r"(?m)^#.*", "", text).lstrip().replace("\r", "\n")) else None
    if '"images"' in text and '"file_name"' in text:
        return COCO
    return LABELME if '"shapes"' in text else None


def has_outlines(kind: str, file: Path) -> bool:
    """Tell whether a file can give masks. Those of boxes alone often lie beside mask images."""
    if kind == YOLO:
        return any(len(line.split()) > 6 for line in read_text(file, "xml").splitlines())
    return '"segmentation"' in read_text(file, "json") if kind == COCO else kind != VOC


def read_source(path: Path, kind: str, files: Sequence[Path]) -> Source:
    if kind in (COCO, CVAT):
        if len(files) > 1:
            listed = " and ".join(str(file.relative_to(path)) for file in files[:2])
            raise InputError(f"{path} holds several files of {kind}, such as {listed}. Name one of them.")
        return _coco_file(files[0]) if kind == COCO else _cvat_file(files[0])
    folder = path if path.is_dir() else path.parent
    if kind == YOLO:
        _refuse_keypoints(folder)
    read = {LABELME: _labelme, VOC: _voc, YOLO: _yolo}[kind]
    entries = {file.relative_to(folder).with_suffix("").as_posix(): partial(read, file) for file in files}
    return Source(kind, dict(entries), ["cxcywh" if kind == YOLO else "xyxy"])


def _voc(path: Path) -> Drawing:
    size, boxes = annotations.voc_objects(path)
    return Drawing(path.name, size, [Shape(box.ltrb) for box in boxes])


def _polygon(points: np.ndarray, label: str) -> Shape:
    """Make a shape of points that are given as x + iy."""
    corners = np.stack([points.real, points.imag], 1)
    box = BoundingBox.from_labelme({"label": label, "points": corners.tolist()})
    return Shape(box.ltrb, [corners.ravel().tolist()], label=label) if len(points) > 2 else Shape()


def _points(numbers: object) -> np.ndarray:
    return np.asarray_chkfinite(numbers, float).reshape(-1, 2) @ np.array([1, 1j])


def _corners(box: BoundingBox) -> np.ndarray:
    return _points([box.xmin, box.ymin, box.xmax, box.ymin, box.xmax, box.ymax, box.xmin, box.ymax])


def _refuse_keypoints(folder: Path) -> None:
    """Refuse a pose data set, whose lines cannot be told from polygons."""
    for parent in [folder, *folder.absolute().parents[:2]]:
        for settings in parent.glob("*.yaml"):
            if re.search(r"^kpt_shape", read_text(settings), re.MULTILINE):
                raise InputError(
                    f"{settings} says that the YOLO txt files hold keypoints, which would be read as "
                    "polygons. Copy the first five numbers of each line to another folder."
                )


def _yolo(path: Path) -> Drawing:
    shapes = []
    for number, line in enumerate(read_text(path, "xml").splitlines(), 1):
        words = line.partition("#")[0].replace(",", ".").split()  # some tools write decimal commas
        try:
            if len(words) > 6:
                shapes.append(_yolo_polygon([float(word) for word in words[1:]]))
            elif words:
                shapes.append(Shape(BoundingBox.from_yolo_v5(" ".join(words), image_size=(1, 1)).xywh))
        except MALFORMED as error:
            raise InputError(
                f"{path.name}, line {number}: {line[:60]!r} is not YOLO txt. Write a class and then x "
                "centre, y centre, width and height, or x and y of each corner, as shares of the image and "
                "with spaces between."
            ) from error
    return Drawing(path.name, None, shapes)


def _yolo_polygon(numbers: list[float]) -> Shape:
    visible = set(numbers[6::3])
    if len(numbers) % 3 == 1 and 2 in visible and visible <= {0, 1, 2}:  # a box, and then keypoints
        return Shape(numbers[:4])
    if max(numbers) > MAX_SHARE:
        raise ValueError("a line of another format, such as KITTI's")
    shape = _polygon(_points(numbers), "")
    left, top, right, bottom = shape.box or ()
    return shape._replace(box=((left + right) / 2, (top + bottom) / 2, right - left, bottom - top))


def _labelme(path: Path) -> Drawing:
    content = json.loads(read_text(path, "json"))
    size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
    return Drawing(path.name, size, [_labelme_shape(shape) for shape in content["shapes"]])


def _labelme_shape(shape: Json) -> Shape:
    kind = shape.get("shape_type") or "polygon"  # the first versions had no other
    label = str(shape.get("label"))
    points = _points(shape["points"])
    if kind in ("rectangle", "mask"):
        box = BoundingBox.from_labelme({"label": label, "points": np.array(shape["points"], float).tolist()})
        if kind == "mask":  # its second point is its last pixel
            edges = box.xmin, box.ymin, box.xmax + 1, box.ymax + 1
            return Shape(edges, patch=partial(_labelme_patch, shape["mask"]), label=label)
        return _polygon(_corners(box), label)
    if kind == "circle":
        centre, rim = points
        return _polygon(centre + abs(rim - centre) * _CIRCLE, label)
    if kind in ("polygon", "rotation", "oriented_rectangle"):
        return _polygon(points, label)
    if kind not in ("point", "points", "line", "linestrip"):
        raise ValueError(f"a shape_type is {kind!r}, which LabelMe does not write")
    return Shape()


def _labelme_patch(encoded: str) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]) as image:
            return np.asarray(image.convert("L")) > 0
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError("a mask is no PNG, or too large") from error


def by_name(
    listed: Sequence[tuple[str, str, Callable[[], Drawing]]], file: str
) -> dict[str, Callable[[], Drawing]]:
    """Key (name, split, reader) by name. A name that several splits have gets its split as its folder."""
    counts = Counter(name for name, _, _ in listed)
    entries: dict[str, Callable[[], Drawing]] = {}
    for name, split, read in listed:
        key = f"{split}/{name}" if split and counts[name] > 1 else name
        entries[key] = partial(_listed_twice, name, file) if key in entries else read
    return entries


def _listed_twice(name: str, file: str) -> Drawing:
    raise InputError(f"{file} lists {name!r} twice. Put each image's folder before its name, or keep one.")


def _cvat_file(path: Path) -> Source:
    try:
        root = annotations.parse_xml(path, "cvat")
        listed = [
            (image.attrib["name"], image.get("subset", ""), partial(_cvat_image, path.name, image))
            for image in root.findall("image")
        ]
    except InputError:
        raise
    except MALFORMED as error:
        raise InputError(
            f"Cannot read {path.name} as CVAT XML ({describe(error)}). Export it again."
        ) from error
    if root.find("track") is not None:
        raise InputError(f"{path.name} holds CVAT's tracks of a video. Export it as “CVAT for images”.")
    return Source(CVAT, by_name(listed, path.name), ["xyxy"])


def _cvat_image(file: str, image: Element) -> Drawing:
    elements = sorted(image, key=lambda element: int(element.get("z_order", 0)))
    shapes = [_cvat_shape(element) for element in elements if element.tag != "tag"]
    return Drawing(file, stated_size(image.get("width"), image.get("height")), shapes)


def _cvat_shape(element: Element) -> Shape:
    def numbers(*names: str) -> Iterator[float]:
        return (float(element.attrib[name]) for name in names)

    label = element.get("label", "")
    if element.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        patch = partial(_cvat_patch, element.attrib["rle"], int(width), int(height))
        return Shape((left, top, left + width, top + height), patch=patch, label=label)
    if element.tag == "polygon":
        return _polygon(_points(re.split("[,;]", element.attrib["points"])), label)
    if element.tag == "box":
        points = _corners(BoundingBox.from_cvat(element))
    elif element.tag == "ellipse":
        x, y, across, down = numbers("cx", "cy", "rx", "ry")
        points = x + across * _CIRCLE.real + 1j * (y + down * _CIRCLE.imag)
    else:
        return Shape()
    if degrees := float(element.get("rotation", 0)):  # clockwise, about the centre
        points = points.mean() + (points - points.mean()) * np.exp(1j * np.radians(degrees))
    return _polygon(points, label)


def _cvat_patch(text: str, width: int, height: int) -> np.ndarray:
    check_pixels("A mask", width, height)
    runs = [int(run) for run in text.split(",")]
    if sum(runs) != width * height:
        raise ValueError("a mask's runs do not add up to its pixels")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)


def _coco_file(path: Path) -> Source:
    images = annotations.read_coco_index(path)["images"]
    listed = [(entry["file_name"], "", partial(_coco_entry, path.name, entry)) for entry in images]
    return Source(COCO, by_name(listed, path.name), ["xywh"])


def _coco_entry(file: str, entry: Json) -> Drawing:
    shapes = []
    for instance in entry["objects"]:
        outline = instance.get("segmentation") or None
        box = [float(number) for number in instance.get("bbox") or ()]
        if isinstance(outline, list) and not any(box):
            corners = np.concatenate([np.array(points, float) for points in outline]).reshape(-1, 2)
            box = [*corners.min(0), *np.ptp(corners, axis=0)] if len(corners) else []
        if len(box) not in (0, 4):
            raise ValueError(f"a bbox has {len(box)} numbers, not 4")
        shapes.append(Shape(box or None, outline))
    return Drawing(file, stated_size(entry.get("width"), entry.get("height")), shapes)
