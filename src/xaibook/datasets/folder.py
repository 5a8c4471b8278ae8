"""A user's own images, flat or one folder a class, with any masks, boxes and labels."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from xaibook.datasets import depth
from xaibook.datasets.annotations import Annotation
from xaibook.datasets.images import (
    IMAGE_SUFFIXES,
    Size,
    box_tensor,
    find_files,
    mask_tensor,
    mask_with_details,
)
from xaibook.datasets.labels import find_labels, model_classes
from xaibook.datasets.masks import find_masks
from xaibook.datasets.matching import ImageNames, storable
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
from xaibook.settings import checked

MAX_SIDE = 8192  # of a model's input: one such image takes 800 MB
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
_HIDDEN = "It is hidden, or belongs to the operating system."
_OTHER_KIND = f"Its name does not end in one of {', '.join(IMAGE_SUFFIXES)}."
_NESTED = "It is a folder inside a class folder, and only one level is read."
_FORBIDDEN = "There is no permission to read it."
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
    white: float | None = None,
    mask_background: int | str | None = None,
    mask_void: int | str | None = None,
    box_format: BoxFormat | None = None,
    box_units: BoxUnits | None = None,
) -> Dataset:
    size = _checked_size(size)
    if channels not in (1, 3, 4):
        raise InputError(f"Image files give 1, 3 or 4 channels, not {channels}. Pass a list of Sample.")
    if white == 0:
        raise InputError("--white must be above 0: it is the stored value that the model sees as 1.")
    known = model_classes(class_names, classes)
    given = {"masks": masks, "boxes": boxes, "labels": labels}
    sources = {kind: Path(path).expanduser() for kind, path in given.items() if path is not None}
    excluded = {path.resolve() for path in sources.values()} - {root.resolve()}
    outlined = masks is not None and holds_outlines(sources["masks"])
    mask_folder = None if outlined else sources.get("masks")
    if not mask_folder and (mask_background, mask_void) != (None, None):
        raise InputError(
            "--mask-background and --mask-void are for a folder of mask images, given by --masks."
        )
    files = _image_files(root, excluded, mask_folder)
    names = ImageNames(files)
    with_boxes = any(path.resolve() == root.resolve() for path in sources.values())
    if isinstance(class_names, str):
        excluded.add(Path(class_names).expanduser().resolve())
    skipped = dict(_skipped(root, root, set(files.values()), excluded, with_boxes))
    levels = depth.survey(list(files.values()), channels, white)
    notes = [*_remarks(root, files, skipped), *levels.notes]
    regions = []
    if outlined:
        regions.append(read_outlines(sources["masks"], names, notes, box_units))
    elif mask_folder:
        regions.append(find_masks(mask_folder, names, notes, mask_background, mask_void))
    if boxes is not None:
        regions.append(read_boxes(sources["boxes"], names, notes, box_format, box_units))
    numbered, titles = find_labels(sources.get("labels"), names, notes, classes, known)

    def read(name: str) -> Sample:
        pixels, image = levels.read(files[name], size, channels)
        sample = Sample(name, pixels, numbered.get(name))
        problems = []
        for readers in regions:
            try:
                sample = _annotated(sample, readers[name](), image) if name in readers else sample
            except InputError as error:
                problems.append(str(error))
        if problems:
            raise BadAnnotation(" ".join(problems), sample)
        return sample

    dataset = Dataset(storable(root.resolve().name), shuffled(files), read, labels=numbered)
    return replace(dataset, class_titles=titles, skipped=skipped, notes=tuple(map(storable, notes)))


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


def _image_files(root: Path, excluded: Collection[Path], masks: Path | None) -> dict[str, Path]:
    if masks and masks.resolve() == root.resolve():
        raise InputError("Masks among the images would count as images. Give them their own folder.")
    files = [path for path in find_files(root) if path.parent.resolve() not in excluded]
    if not files:
        others = _remarks(root, {}, dict(_skipped(root, root, (), excluded, with_boxes=False)))
        expected = f"Expected files that end in {', '.join(IMAGE_SUFFIXES)}."
        raise InputError(
            " ".join([f"No images in {root} or in the folders directly under it.", expected, *others])
        )
    return {storable(path.relative_to(root).as_posix()): path for path in files}


def _skipped(
    root: Path, folder: Path, used: Collection[Path], excluded: Collection[Path], with_boxes: bool
) -> Iterator[tuple[str, str]]:
    try:
        paths = sorted(folder.iterdir())
    except PermissionError:
        paths = []
        yield f"{storable(folder.relative_to(root).as_posix())}/", _FORBIDDEN
    for path in paths:
        name = storable(path.relative_to(root).as_posix())
        is_annotation = with_boxes and path.suffix.lower() in ANNOTATION_SUFFIXES
        if path in used or is_annotation or path.resolve() in excluded:
            continue
        if path.name.startswith(".") or path.name.lower() in _CLUTTER:
            yield name, _HIDDEN
        elif not path.is_dir():
            yield name, _OTHER_KIND
        elif folder != root:
            yield f"{name}/", _NESTED
        else:
            yield from _skipped(root, path, used, excluded, with_boxes)


def _remarks(root: Path, files: Collection[str], skipped: Mapping[str, str]) -> Iterator[str]:
    """Count what is skipped by its cause, and the images that may be another's copy or mask."""
    kinds = Counter(
        Path(name).suffix.lower() or "no extension" for name, why in skipped.items() if why == _OTHER_KIND
    )
    nested = [root / name for name, why in skipped.items() if why == _NESTED]
    inside = sum(path.suffix.lower() in IMAGE_SUFFIXES for folder in nested for path in folder.rglob("*"))
    commonest = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(5))
    causes = {
        _OTHER_KIND: f"files of a kind that is not read ({commonest})",
        _NESTED: f"folders inside a class folder (images in them: {inside:,})",
        _HIDDEN: "hidden or system files",
        _FORBIDDEN: "folders with no permission to read them",
    }
    for reason, cause in causes.items():
        if names := [name for name, why in skipped.items() if why == reason]:
            yield f"Skipped {cause}: {len(names):,}, such as {names[0]!r}."
    stems = Counter(name.rpartition(".")[0].removesuffix("_mask") for name in files)
    if twins := [name for name in files if stems[name.rpartition(".")[0].removesuffix("_mask")] > 1]:
        yield (
            f"{len(twins):,} of the images share a name but for its ending, such as {twins[0]!r} and "
            f"{twins[1]!r}. Each is read as an image: move any copies or masks out of the folder."
        )


def _annotated(sample: Sample, region: Annotation, image: Image.Image) -> Sample:
    size = (sample.image.shape[1], sample.image.shape[2])
    drawn_at = region.drawn_at or image.size
    backwards = _rotation(region.file, drawn_at, image)

    def upright(mask: np.ndarray) -> np.ndarray:
        return mask if backwards is None else np.flip(mask.T, ["yx".index(axis) for axis in backwards])

    if region.mask is not None:
        mask = mask_with_details(upright(region.mask), size)
        ignore = None if region.ignore is None else mask_tensor(upright(region.ignore), size) & ~mask
        sample = replace(sample, mask=mask, ignore=ignore)
    if not region.boxes:
        return sample
    return replace(sample, boxes=box_tensor(region.boxes, drawn_at, size))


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
