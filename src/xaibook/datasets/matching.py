"""Find a user's masks, boxes and labels, and match them to images and to a model's classes."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from xaibook.datasets import annotations
from xaibook.datasets.annotations import Annotation, Json
from xaibook.datasets.imagenet import indices_by_name
from xaibook.datasets.images import IMAGE_SUFFIXES, check_pixels, find_files
from xaibook.errors import InputError, describe

_FILE_HEADINGS = (
    *("filename", "filepath", "imagepath", "imagename", "imagefile", "imgpath", "imgname", "fname"),
    *("file", "path", "image", "img", "photo", "imageid", "sample", "name", "id"),
)
_LABEL_HEADINGS = (
    *("labelid", "classid", "classindex", "label", "class", "target"),
    *("labels", "labelname", "classname", "category", "y"),
)
_CORNERS = {
    "file": _FILE_HEADINGS,
    "xmin": ("xmin", "x1", "left"),
    "ymin": ("ymin", "y1", "top"),
    "xmax": ("xmax", "x2", "right"),
    "ymax": ("ymax", "y2", "bottom"),
}
_SIDES = {
    "file": _FILE_HEADINGS,
    "x": ("x", "bboxx", "xmin", "left"),
    "y": ("y", "bboxy", "ymin", "top"),
    "width": ("w", "bboxwidth", "width"),
    "height": ("h", "bboxheight", "height"),
}

# By the name of the image, as the annotations write it. Each is read only when its image is.
Readers = dict[str, Callable[[], Annotation]]


def _path_parts(name: str) -> tuple[str, ...]:
    # macOS stores an accent apart from its letter, and Windows ignores case and has its own slash.
    plain = unicodedata.normalize("NFC", name).casefold().replace("\N{NO-BREAK SPACE}", " ")
    return PurePosixPath(plain.replace("\\", "/")).parts


def _stem(file: str) -> str:
    return file.rpartition(".")[0] if file.endswith(IMAGE_SUFFIXES) else file


class ImageNames:
    """Images by the ways that people refer to them: with or without folders and extension, in any case."""

    def __init__(self, ids: Iterable[str]) -> None:
        self.ids = set(ids)
        self._folders = {_path_parts(name)[:-1] for name in self.ids}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self.ids):
            self._by_stem[_stem(_path_parts(name)[-1])].append(name)

    def find(self, written: str, file: str) -> list[str]:
        """List the images that `written` names: none, one, or several that differ only in their extension."""
        if written in self.ids:
            return [written]
        if not (parts := _path_parts(written)):
            return []
        matches = self._by_stem.get(_stem(parts[-1]), [])
        if (folder := parts[-2:-1]) and folder in self._folders:
            matches = [name for name in matches if _path_parts(name)[:-1] == folder]
        matches = [name for name in matches if _path_parts(name)[-1] == parts[-1]] or matches
        if len({_path_parts(name)[:-1] for name in matches}) > 1:
            raise InputError(
                f"In {file}, {written!r} could be {matches[0]!r} or {matches[-1]!r}. "
                "Put its class folder before its name."
            )
        return matches


def find_masks(path: Path, names: ImageNames) -> Readers:
    if path.suffix.lower() == ".json" or path.is_file():
        return _coco_file(path, names, with_masks=True)
    readers = _one_file_each(path, IMAGE_SUFFIXES, annotations.read_mask).items()
    # MVTec AD and many others add "_mask" to the stem.
    return {
        name if names.find(name, path.name) else name.removesuffix("_mask"): read for name, read in readers
    }


def find_boxes(path: Path, names: ImageNames) -> Readers:
    if path.is_dir():
        return _one_file_each(path, [".xml"], annotations.read_xml)
    if path.suffix.lower() == ".xml" and path.is_file():
        return {path.stem: partial(annotations.read_xml, path)}
    if path.suffix.lower() == ".json":
        return _coco_file(path, names, with_masks=False)
    if "predictionstring" in annotations.normalised(annotations.read_text(path)[:2000]):
        listed = annotations.read_solution_csv(path).items()
        return {name: partial(Annotation, *annotation) for name, annotation in listed}
    return _box_table(path)


def _one_file_each(folder: Path, suffixes: Sequence[str], read: Callable[[Path], Annotation]) -> Readers:
    if not folder.is_dir():
        raise InputError(f"There is no folder at {folder}. Check the path.")
    # Where a stem has a PNG and a photo, the PNG is the mask.
    files = sorted(find_files(folder, suffixes), key=lambda path: path.suffix.lower() == ".png")
    return {path.relative_to(folder).with_suffix("").as_posix(): partial(read, path) for path in files}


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


def read_labels(path: Path) -> dict[str, str]:
    """Read each label by the name of its image, both as the file writes them."""
    labels: dict[str, str] = {}
    for line, cells in annotations.read_csv(path, {"file": _FILE_HEADINGS, "label": _LABEL_HEADINGS}):
        name = cells["file"]
        label = re.sub(r"^(\d+)[.,]0+$", r"\1", cells["label"])  # pandas saves integers with a gap as floats
        if name and label and labels.setdefault(name, label) != label:
            raise InputError(
                f"{path.name}, line {line}: {name!r} is labelled {label!r} here and {labels[name]!r} above. "
                "Keep one label for each image."
            )
    return labels


def class_numbers(names: Collection[str], classes: int | None, *, folders: bool) -> dict[str, int] | None:
    """Number each name among a model's `classes`, or return None if that cannot be known.

    A full set of folders is numbered alphabetically, as torchvision's ImageFolder does for training.
    """
    alphabetical = {name: index for index, name in enumerate(sorted(names))}
    if folders and classes in (None, len(names)):
        return alphabetical
    if all(re.fullmatch("[0-9]{1,9}", name) for name in names):
        fits = classes is None or all(int(name) < classes for name in names)
        return {name: int(name) for name in names} if fits else None
    if classes == 1000 and all(name.casefold() in indices_by_name() for name in names):
        return {name: indices_by_name()[name.casefold()] for name in names}
    return alphabetical if classes in (None, len(names)) else None
