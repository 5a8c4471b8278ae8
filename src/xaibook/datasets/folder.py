"""A user's own images, flat or one folder a class, with any masks, boxes and labels."""

import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xaibook.datasets.annotations import Annotation
from xaibook.datasets.images import (
    IMAGE_SUFFIXES,
    Size,
    box_tensor,
    find_files,
    image_tensor,
    mask_tensor,
    open_image,
    width_height,
)
from xaibook.datasets.labels import model_classes, number_labels, titles
from xaibook.datasets.matching import ImageNames, find_boxes, find_masks, read_labels
from xaibook.datasets.sample import Dataset, Sample, shuffled
from xaibook.errors import InputError
from xaibook.settings import checked

T = TypeVar("T")
MAX_SIDE = 8192  # of a model's input: one such image takes 800 MB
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
    size: Size = 224,
    channels: int = 3,
    masks: str | None = None,
    boxes: str | None = None,
    labels: str | None = None,
    classes: int | None = None,
    class_names: Sequence[str] | str | None = None,
) -> Dataset:
    size = _checked_size(size)
    if channels not in (1, 3, 4):
        raise InputError(f"Image files give 1, 3 or 4 channels, not {channels}. Pass a list of Sample.")
    known = model_classes(class_names, classes)
    given = {"masks": masks, "boxes": boxes, "labels": labels}
    sources = {kind: Path(path).expanduser() for kind, path in given.items() if path is not None}
    excluded = {path.resolve() for path in sources.values()} - {root.resolve()}
    files = _image_files(root, excluded, sources.get("masks"))
    names = ImageNames(files)
    notes: list[str] = []
    regions = [
        _matched(find(sources[kind], names), names, kind, sources[kind], notes)
        for kind, find in {"masks": find_masks, "boxes": find_boxes}.items()
        if kind in sources
    ]
    if labels is None:
        class_of = {name: name.partition("/")[0] for name in files if "/" in name}
        written = set(class_of.values())
    else:
        listed = read_labels(sources["labels"])
        class_of = _matched(listed, names, "labels", sources["labels"], notes)
        written = set(listed.values())
    try:
        numbers, note = number_labels(written, classes, known, folders=labels is None)
    except InputError as error:
        if labels is not None:
            raise
        numbers = {}  # an audit of the predicted classes needs no label
        note = f"{error} Until then, no image has a label."
    numbered = {name: numbers[label] for name, label in class_of.items() if label in numbers}
    if labels is not None and (blank := class_of.keys() - numbered.keys()):
        example = f"{min(blank)!r}, marked {class_of[min(blank)]!r}"
        notes.append(f"The labels give no class to {len(blank):,} of the images, such as {example}.")
    notes += filter(None, [note])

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

    with_boxes = sources.get("boxes", root.parent).resolve() == root.resolve()
    skipped = dict(_skipped(root, root, set(files.values()), excluded, with_boxes))
    dataset = Dataset(storable(root.resolve().name), shuffled(files), read, labels=numbered)
    return replace(dataset, class_titles=titles(numbers, known), skipped=skipped, notes=tuple(notes))


def _checked_size(size: object) -> tuple[int, int]:
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise InputError(f"size must be a side, or a height and a width, not {size!r}.")
    height, width = (checked("size", side, int) for side in sides)
    if height * width > MAX_SIDE**2:
        raise InputError(
            f"A size of {width:,} x {height:,} pixels is past the limit of {MAX_SIDE:,} x {MAX_SIDE:,}. "
            "Give --size the side of the model's input."
        )
    return height, width


def storable(name: str) -> str:
    """Escape the bytes of a file's name that are no text, which nothing could store or print."""
    return name.encode(errors="backslashreplace").decode()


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
        if path in used or path.resolve() in excluded or (with_boxes and path.suffix.lower() == ".xml"):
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


def _matched(
    entries: Mapping[str, T], names: ImageNames, kind: str, path: Path, notes: list[str]
) -> dict[str, T]:
    """Key `entries` by image id, and add to `notes` what is left over on either side."""
    by_id: dict[str, T] = {}
    spellings: dict[str, str] = {}
    strays = []
    for written, entry in entries.items():
        if not (images := names.find(storable(written), path.name)):
            strays.append(storable(written))
        for name in images:
            if by_id.setdefault(name, entry) != entry:
                raise InputError(
                    f"In {path.name}, both {spellings[name]!r} and {written!r} stand for {name!r}. Keep one."
                )
            spellings[name] = written
    if not by_id:
        first = f"The first is for {strays[0]!r}" if strays else "It lists none"
        raise InputError(
            f"None of the {kind} in {path} belongs to an image. {first}, and the first image is "
            f"{min(names.ids)!r}. Give each the name of its image."
        )
    if strays:
        notes.append(f"{len(strays):,} of the {kind} name no image in the folder, such as {strays[0]!r}.")
    if missing := names.ids - by_id.keys():
        notes.append(f"The {kind} leave out {len(missing):,} of the images, such as {min(missing)!r}.")
    return by_id


def _warn_if_dark(image: Image.Image) -> None:
    if image.mode.startswith("I;16") and 0 < np.asarray(image).max() < 4096:
        warnings.warn(
            "Some 16-bit images have no value above 4095, and are read as nearly black. If they hold "
            "fewer bits, scale them so that white is 65535.",
            stacklevel=2,
        )


def _annotated(sample: Sample, region: Annotation, image: Image.Image) -> Sample:
    size = (sample.image.shape[1], sample.image.shape[2])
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
    boxes = box_tensor(region.boxes, drawn_at, size if backwards is None else size[::-1])
    if not (boxes[:, 2:] > boxes[:, :2]).all(1).any():
        raise InputError(
            f"No box in {region.file} lies on this image of {drawn_at[0]} x {drawn_at[1]} pixels. "
            "Give boxes in the image's own pixels."
        )
    if backwards is not None:
        corners = boxes.view(-1, 2, 2).flip(2)
        mirrored = torch.tensor([axis in backwards for axis in "xy"])
        boxes = torch.where(mirrored, torch.tensor(width_height(size)) - corners.flip(1), corners).flatten(1)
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
