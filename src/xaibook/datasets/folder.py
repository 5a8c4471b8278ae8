"""A user's own images, flat or one folder a class, with any masks, boxes and labels."""

import math
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xaibook.datasets.annotations import Annotation
from xaibook.datasets.images import (
    IMAGE_SUFFIXES,
    box_tensor,
    find_files,
    image_tensor,
    mask_tensor,
    open_image,
)
from xaibook.datasets.matching import ImageNames, class_numbers, find_masks, read_labels, storable
from xaibook.datasets.regions import (
    ANNOTATION_SUFFIXES,
    BoxFormat,
    BoxUnits,
    holds_outlines,
    read_boxes,
    read_outlines,
)
from xaibook.datasets.sample import Dataset, Sample, shuffled
from xaibook.errors import InputError

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
# EXIF's quarter turns: after x and y are swapped, which of them run backwards.
_BACKWARDS = {5: (), 6: ("x",), 7: ("x", "y"), 8: ("y",)}


class BadAnnotation(InputError):
    """An image was read and its mask or box was not. `sample` has the rest."""

    def __init__(self, message: str, sample: Sample) -> None:
        super().__init__(message)
        self.sample = sample


def load(
    root: Path,
    *,
    size: int = 224,
    channels: int = 3,
    masks: str | None = None,
    boxes: str | None = None,
    labels: str | None = None,
    classes: int | None = None,
    box_format: BoxFormat | None = None,
    box_units: BoxUnits | None = None,
) -> Dataset:
    if channels not in (1, 3):
        raise InputError(f"Image files give 1 channel or 3, not {channels}. Pass a list of Sample instead.")
    given = {"masks": masks, "boxes": boxes, "labels": labels}
    sources = {kind: Path(path).expanduser() for kind, path in given.items() if path is not None}
    excluded = {path.resolve() for path in sources.values()} - {root.resolve()}
    outlined = masks is not None and holds_outlines(sources["masks"])
    files = _image_files(root, excluded, None if outlined else sources.get("masks"))
    names = ImageNames(files)
    notes: list[str] = []
    regions = []
    if outlined:
        regions.append(read_outlines(sources["masks"], names, notes, box_units))
    elif masks is not None:
        regions.append(names.match(find_masks(sources["masks"], names), "masks", sources["masks"], notes))
    if boxes is not None:
        regions.append(read_boxes(sources["boxes"], names, notes, box_format, box_units))
    if labels is None:
        class_of = {name: name.partition("/")[0] for name in files if "/" in name}
        class_names = set(class_of.values())
    else:
        listed = read_labels(sources["labels"])
        class_of = names.match(listed, "labels", sources["labels"], notes)
        class_names = set(listed.values())
    numbers = class_numbers(class_names, classes, folders=labels is None)
    if numbers is None:
        problem = (
            f"The {len(class_names)} class names, such as {max(class_names)!r}, cannot be matched to the "
            f"model's {classes} classes. List each image's class number, from 0, in a CSV of labels."
        )
        if labels is not None:
            raise InputError(problem)
        notes.append(problem)
    numbered = {name: numbers[title] for name, title in class_of.items()} if numbers else {}

    def read(name: str) -> Sample:
        image = open_image(files[name], upright=True)
        _warn_if_dark(image)
        sample = Sample(name, image_tensor(image, size, channels), numbered.get(name))
        problems = []
        for readers in regions:
            try:
                sample = _annotated(sample, readers[name](), image) if name in readers else sample
            except InputError as error:
                problems.append(str(error))
        if problems:
            raise BadAnnotation(" ".join(problems), sample)
        return sample

    with_boxes = any(path.resolve() == root.resolve() for path in sources.values())
    skipped = dict(_skipped(root, root, set(files.values()), excluded, with_boxes))
    titles = {number: title for title, number in (numbers or {}).items() if not title.isdigit()}
    dataset = Dataset(storable(root.resolve().name), shuffled(files), read, labels=numbered)
    return replace(dataset, class_titles=titles, skipped=skipped, notes=tuple(notes))


def _image_files(root: Path, excluded: Collection[Path], masks: Path | None) -> dict[str, Path]:
    if masks and masks.resolve() == root.resolve():
        raise InputError("Masks among the images would count as images. Give them their own folder.")
    files = [path for path in find_files(root) if path.parent.resolve() not in excluded]
    if not files:
        raise InputError(
            f"No images in {root} or in the folders directly under it. "
            f"Expected files that end in {', '.join(IMAGE_SUFFIXES)}."
        )
    return {storable(path.relative_to(root).as_posix()): path for path in files}


def _skipped(
    root: Path, folder: Path, used: Collection[Path], excluded: Collection[Path], with_boxes: bool
) -> Iterator[tuple[str, str]]:
    for path in sorted(folder.iterdir()):
        name = storable(path.relative_to(root).as_posix())
        if (
            path in used
            or path.resolve() in excluded
            or (with_boxes and path.suffix.lower() in ANNOTATION_SUFFIXES)
        ):
            continue
        if path.name.startswith(".") or path.name.lower() in _CLUTTER:
            yield name, "It is hidden, or belongs to the operating system."
        elif not path.is_dir():
            yield name, f"Its name does not end in one of {', '.join(IMAGE_SUFFIXES)}."
        elif folder != root:
            yield f"{name}/", "It is a folder inside a class folder, and only one level is read."
        else:
            try:
                yield from _skipped(root, path, used, excluded, with_boxes)
            except PermissionError:
                yield f"{name}/", "There is no permission to read it."


def _warn_if_dark(image: Image.Image) -> None:
    if image.mode.startswith("I;16") and 0 < np.asarray(image).max() < 4096:
        warnings.warn(
            "Some 16-bit images have no value above 4095, and are read as nearly black. If they hold "
            "fewer bits, scale them so that white is 65535.",
            stacklevel=2,
        )


def _annotated(sample: Sample, region: Annotation, image: Image.Image) -> Sample:
    size = sample.image.shape[-1]
    drawn_at = region.drawn_at or image.size
    backwards = _rotation(region.file, drawn_at, image)

    def upright(mask: np.ndarray | None) -> Tensor | None:
        if mask is not None and backwards is not None:
            mask = np.flip(mask.T, ["yx".index(axis) for axis in backwards])
        return None if mask is None else mask_tensor(mask, size)

    if region.mask is not None:
        sample = replace(sample, mask=upright(region.mask), ignore=upright(region.ignore))
    if not region.boxes:
        return sample
    boxes = box_tensor(region.boxes, drawn_at, size)
    if not (boxes[:, 2:] > boxes[:, :2]).all(1).any():
        raise InputError(
            f"No box in {region.file} lies on this image of {drawn_at[0]} x {drawn_at[1]} pixels. "
            "Give boxes in the image's own pixels."
        )
    if backwards is not None:
        corners = boxes.view(-1, 2, 2).flip(2)
        mirrored = torch.tensor([axis in backwards for axis in "xy"])
        boxes = torch.where(mirrored, size - corners.flip(1), corners).flatten(1)
    return replace(sample, boxes=boxes)


def _rotation(file: str, drawn_at: tuple[int, int], image: Image.Image) -> tuple[str, ...] | None:
    """Find how to rotate an annotation drawn on a photo's stored pixels, or None if it is upright."""

    def fits(width: int, height: int) -> bool:
        rounding = 0.02 + 1 / max(1, min(drawn_at))
        return math.isclose(width * image.height, height * image.width, rel_tol=rounding)

    # A square one was squashed, as the image is about to be.
    if drawn_at[0] == drawn_at[1] or fits(*drawn_at):
        return None
    if image.info["orientation"] in _BACKWARDS and fits(*drawn_at[::-1]):
        return _BACKWARDS[image.info["orientation"]]
    raise InputError(
        f"{file} is drawn at {drawn_at[0]} x {drawn_at[1]} pixels, which is not the shape of its image, "
        f"{image.width} x {image.height}. It may be cropped or turned: save it at the image's shape."
    )
