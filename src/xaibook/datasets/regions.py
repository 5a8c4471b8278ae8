"""A user's boxes and outlines, matched to the images and laid on them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from xaibook.datasets import conventions, drawings
from xaibook.datasets.annotations import MALFORMED, Annotation, coco_mask
from xaibook.datasets.box_table import read_table
from xaibook.datasets.conventions import FORMAT_TITLES, FULL_SIDE, Drawn, Frame, WidthHeight
from xaibook.datasets.drawings import ANNOTATION_SUFFIXES, BoxFormat, BoxUnits, Drawing, Shape, Source
from xaibook.datasets.images import check_pixels
from xaibook.datasets.matching import ImageNames, Readers
from xaibook.errors import InputError, describe

__all__ = ["ANNOTATION_SUFFIXES", "BoxFormat", "BoxUnits", "holds_outlines", "read_boxes", "read_outlines"]

# Labels that LabelMe and CVAT reserve: the first cut a hole in what lies below them.
_BACKGROUND = ("_background_", "background")
_IGNORE = "__ignore__"
# By EXIF orientation, the axes that run backwards. From 5 on, x and y are swapped first.
_BACKWARDS = {1: "", 2: "x", 3: "xy", 4: "y", 5: "", 6: "x", 7: "xy", 8: "y"}


class _Reading(NamedTuple):
    """What was decided for the set."""

    kind: str
    box_format: BoxFormat
    units: BoxUnits
    stored: dict[str, bool | None]
    stretched: dict[str, bool]
    with_masks: bool


def holds_outlines(path: Path) -> bool:
    """Tell whether a path given for masks is for `read_outlines`, and is not a folder of mask images."""
    if not path.is_dir():
        return path.suffix.lower() in ANNOTATION_SUFFIXES or path.is_file()
    kinds = drawings.find_kinds(path)
    return any(drawings.has_outlines(kind, file) for kind, files in kinds.items() for file in files)


def read_outlines(
    path: Path, names: ImageNames, notes: list[str], box_units: BoxUnits | None = None
) -> Readers:
    """Read masks from polygons and other shapes, by image id, and add what was decided to `notes`."""
    source = _source(path, "masks", None, notes)
    drawn, problems = _drawn(source, path, names, "masks", notes)
    try:
        units = conventions.decide_units(source, drawn, path.name)
    except InputError:  # otherwise the option may be meant for the boxes, in another file
        if box_units is None:
            raise
        units = box_units
    reading = _reading(source, drawn, source.formats[0], units, box_units == "stretched", with_masks=True)
    notes.append(f"The masks are read from {source.kind}, in {units}.")
    return _readers(reading, drawn, problems, notes)


def read_boxes(
    path: Path,
    names: ImageNames,
    notes: list[str],
    box_format: BoxFormat | None = None,
    box_units: BoxUnits | None = None,
) -> Readers:
    """Read boxes, by image id, and add what was decided to `notes`."""
    source = _source(path, "boxes", box_format, notes)
    drawn, problems = _drawn(source, path, names, "boxes", notes)
    stretch = box_units == "stretched"
    units = box_units if box_units and not stretch else conventions.decide_units(source, drawn, path.name)
    is_open = not box_format and source.prefers_first and len(source.formats) > 1
    box_format = box_format or conventions.decide_format(source, drawn, units, path.name)
    reading = _reading(source, drawn, box_format, units, stretch, with_masks=False)
    notes.append(f"The boxes are read from {source.kind} as {FORMAT_TITLES[box_format]}, in {units}.")
    if is_open and box_format == "xywh":
        notes[-1] += " If x and y are the centre, pass --box-format cxcywh."
    stored = any(reading.stored.values())
    notes += conventions.check_overhang(
        drawn, box_format, units, path.name, stored=stored, refuse=not box_units
    )
    return _readers(reading, drawn, problems, notes)


def _source(path: Path, what: str, box_format: BoxFormat | None, notes: list[str]) -> Source:
    if not path.exists():
        raise InputError(f"There is no file or folder at {path}. Check the path.")
    kinds = drawings.find_kinds(path)
    if what == "masks" and path.is_dir():
        kinds = {
            kind: files
            for kind, files in kinds.items()
            if any(drawings.has_outlines(kind, file) for file in files)
        }
    if not kinds and path.is_file():
        if path.suffix.lower() == ".json":  # its reader says what it lacks
            kinds = {drawings.COCO: [path]}
        elif what == "boxes":
            return read_table(path, box_format)
    if not kinds:
        others = "VOC XML or a CSV" if what == "boxes" else "a folder of mask images"
        raise InputError(
            f"{path} holds no {what}. Name COCO JSON, CVAT XML, LabelMe JSON, YOLO txt, {others}."
        )
    kind, *unread = kinds
    if unread:
        notes.append(f"Beside {kind}, {path.name} holds {' and '.join(unread)}, which is not read.")
    return drawings.read_source(path, kind, kinds[kind])


@contextmanager
def _malformed(where: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except MALFORMED as error:
        raise InputError(f"{where} is malformed ({describe(error)}). Export it again.") from error


def _drawn(
    source: Source, path: Path, names: ImageNames, what: str, notes: list[str]
) -> tuple[Drawn, dict[str, str]]:
    """Read each image's shapes and header, or else why its shapes cannot be read."""
    drawn = {}
    problems = {}
    for name, read in names.match(source.entries, what, path, notes).items():
        try:
            with _malformed(f"The {source.kind} for {name} in {path.name}"):
                drawing = read()
                check_pixels(f"The image in {drawing.file}", *(drawing.size or (0, 0)))
                if not all(np.isfinite(shape.box).all() for shape in drawing.shapes if shape.box):
                    raise ValueError("a number is not finite")
        except InputError as error:
            problems[name] = str(error)
            continue
        if frame := conventions.read_frame(names.files[name]):
            drawn[name] = drawing, frame
    if problems and not drawn:
        raise InputError(next(iter(problems.values())))
    return drawn, problems


def _reading(
    source: Source, drawn: Drawn, box_format: BoxFormat, units: BoxUnits, stretch: bool, *, with_masks: bool
) -> _Reading:
    stretched = {name: certain or stretch for name, certain in conventions.decide_stretched(drawn).items()}
    stored = conventions.decide_stored(drawn, box_format, units)
    return _Reading(source.kind, box_format, units, stored, stretched, with_masks)


def _readers(reading: _Reading, drawn: Drawn, problems: dict[str, str], notes: list[str]) -> Readers:
    for name, (drawing, frame) in drawn.items():
        if not reading.stretched.get(name, True) and drawing.size:
            problems[name] = (
                f"{drawing.file} is drawn at {drawing.size[0]} x {drawing.size[1]} pixels, which is not the "
                f"shape of its image, {frame.size[0]} x {frame.size[1]}. It may be cropped, padded or "
                "turned. If it was only stretched, pass --box-units stretched."
            )
        elif reading.stored.get(name, False) is None:
            problems[name] = (
                f"EXIF turns {name}, and the other photos were annotated some before and some after turning. "
                "Save it upright, and check its annotation."
            )
    usable = {name: pair for name, pair in drawn.items() if name not in problems}
    if problems and not usable:
        raise InputError(next(iter(problems.values())))
    notes += _remarks(reading, usable, problems)
    readers: Readers = {name: partial(_annotation, reading, name, *pair) for name, pair in usable.items()}
    return readers | {name: partial(_refuse, problem) for name, problem in problems.items()}


def _refuse(problem: str) -> Annotation:
    raise InputError(problem)


def _remarks(reading: _Reading, drawn: Drawn, problems: dict[str, str]) -> Iterator[str]:
    def images(applies: Callable[[str, Drawing, Frame], object]) -> list[str]:
        return [name for name, pair in drawn.items() if applies(name, *pair)]

    def is_usable(shape: Shape) -> bool:
        return bool(shape.outline or shape.patch if reading.with_masks else shape.box)

    what, part = ("masks", "outline") if reading.with_masks else ("boxes", "box")
    remarks = {
        f"have {what} that cannot be used": list(problems),
        f"are listed with no {part}": images(lambda _, drawing, __: not any(map(is_usable, drawing.shapes))),
        f"have points, lines or other objects with no {part}, which are left out": images(
            lambda _, drawing, __: not all(map(is_usable, drawing.shapes))
        ),
        f"have another size than the {what} state, which are scaled to fit": images(
            lambda name, drawing, frame: (
                name not in reading.stretched and drawing.size not in (None, frame.size, frame.stored)
            )
        ),
        f"have another shape than the {what} state, and are taken to be stretched, not cropped": images(
            lambda name, *_: name in reading.stretched
        ),
        f"are turned by EXIF, and their {what} with them": images(lambda name, *_: reading.stored.get(name)),
        f"are turned by EXIF, and their {what} are taken as drawn upright": images(
            lambda name, *_: reading.stored.get(name) is False
        ),
    }
    for remark, names in remarks.items():
        if names:
            yield f"{len(names):,} of the images, such as {min(names)!r}, {remark}."


def _annotation(reading: _Reading, name: str, drawing: Drawing, frame: Frame) -> Annotation:
    """Lay one image's shapes on the upright image."""
    orientation = frame.orientation if reading.stored.get(name) else 1
    size = drawing.size or (frame.stored if orientation > 1 else frame.size)
    full = FULL_SIDE.get(reading.units)
    scale = np.array(size) / full if full else np.ones(2)
    objects = [shape for shape in drawing.shapes if shape.label.lower() not in (*_BACKGROUND, _IGNORE)]
    numbers = np.array([shape.box for shape in objects if shape.box], float).reshape(-1, 4)
    boxes = conventions.corners(numbers, reading.box_format).reshape(-1, 2, 2) * scale
    if (boxes[:, 0] > boxes[:, 1]).any():
        raise InputError(f"A box in {drawing.file} ends before it starts. Correct it, or pass --box-format.")
    if reading.kind == drawings.VOC and not full:
        boxes[:, 0] -= 1  # its corners are inclusive, and count from 1
    if len(boxes) and not (np.diff(boxes.clip(0, size), axis=1) > 0).all((1, 2)).any():
        raise InputError(
            f"No box in {drawing.file} lies on this image of {size[0]} x {size[1]} pixels. "
            "Give boxes in the image's own pixels."
        )
    levels = _painted(drawing, size, scale) if reading.with_masks else None

    if orientation > 4:
        size = size[::-1]
        boxes = boxes[..., ::-1]
        levels = None if levels is None else levels.T
    for axis in map("xy".index, _BACKWARDS[orientation]):
        boxes[..., axis] = size[axis] - boxes[:, ::-1, axis]
        levels = None if levels is None else np.flip(levels, 1 - axis)
    if name in reading.stretched:
        boxes /= size
        size = 1, 1
    annotation = Annotation(drawing.file, size, boxes=boxes.reshape(-1, 4).tolist())
    if levels is None:
        return annotation
    return annotation._replace(mask=levels == 1, ignore=levels == 2 if (levels == 2).any() else None)


def _painted(drawing: Drawing, size: WidthHeight, scale: np.ndarray) -> np.ndarray | None:
    """Paint the shapes in order: 1 for an object, 0 for background and 2 for what to ignore."""
    if not (shapes := [shape for shape in drawing.shapes if shape.outline or shape.patch]):
        return None
    width, height = size
    levels = np.zeros((height, width), np.uint8)
    for shape in shapes:
        label = shape.label.lower()
        with _malformed(f"Its entry in {drawing.file}"):
            outline = shape.outline
            if isinstance(outline, list):
                outline = [
                    (np.array(points, float).reshape(-1, 2) * scale).ravel().tolist() for points in outline
                ]
            inside = _pasted(shape, size) if outline is None else coco_mask(outline, height, width) > 0
        levels[inside] = 0 if label in _BACKGROUND else 2 if label == _IGNORE else 1
    return levels


def _pasted(shape: Shape, size: WidthHeight) -> np.ndarray:
    assert shape.patch and shape.box
    canvas = Image.new("1", size)
    canvas.paste(Image.fromarray(shape.patch()), (int(shape.box[0]), int(shape.box[1])))
    return np.asarray(canvas)
