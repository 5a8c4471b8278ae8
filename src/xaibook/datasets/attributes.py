"""Photos with attributes as their concepts: CUB-200-2011, Animals with Attributes 2 and Pascal aPY."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from xaibook.datasets.images import files_by_stem, folder_with, image_tensor, open_image, unreadable
from xaibook.datasets.sample import Dataset, Sample, Split, Vocabulary, shuffled, stratified_split
from xaibook.errors import DataMissing, InputError, describe

VAL_EVERY = 6  # one official training image in this many validates
APY_ATTRIBUTES = 64
CUB_PARTS = 15
CUB_ALL_ATTRIBUTES = 312
CUB_PRESENT = 50  # the share of a class, in percent, from which an attribute counts as the class's
# The attributes that ConceptTransformer keeps (Rigotti et al., 2022), by their official ids.
CUB_ATTRIBUTES = (
    2, 5, 7, 8, 11, 15, 16, 21, 22, 24, 25, 26, 30, 31, 36, 37, 39, 41, 45, 46, 51, 52, 54, 55, 57, 58, 60,
    64, 70, 71, 73, 76, 81, 91, 92, 102, 105, 107, 111, 112, 117, 118, 120, 126, 127, 132, 133, 135, 146, 150,
    152, 153, 154, 158, 159, 164, 165, 166, 169, 173, 179, 180, 183, 184, 188, 189, 194, 195, 197, 203, 204,
    209, 210, 212, 219, 221, 222, 226, 228, 236, 237, 239, 241, 244, 245, 249, 250, 254, 255, 260, 261, 263,
    269, 275, 278, 284, 290, 293, 294, 295, 299, 300, 305, 306, 307, 309, 311, 312,
)  # fmt: skip
# A word of an attribute's group, and the official ids of the parts where that work places it.
_SHOWN_AT = {
    "bill": (2,), "wing": (9, 13), "upperparts": (1, 10), "underparts": (3, 4, 15), "breast": (4,),
    "back": (1,), "tail": (14,), "head": (5,), "crown": (5,), "forehead": (5, 6), "throat": (15,),
    "eye": (7, 11), "nape": (10,), "belly": (3,), "leg": (8, 12),
}  # fmt: skip

Parsers = Sequence[Callable[[str], Any]]  # one for each field of a row


def _read_fields(path: Path, parsers: Parsers, *, exact: bool = True) -> list[list[Any]]:
    """Read a table whose fields are separated by white space. Unless `exact`, further fields are skipped."""
    rows = []
    number = 0
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):  # noqa: B007
                if not (fields := line.split()):
                    continue
                if len(fields) < len(parsers) or (exact and len(fields) > len(parsers)):
                    raise ValueError(f"it has {len(fields)} fields, not {len(parsers)}")
                rows.append([parse(field) for parse, field in zip(parsers, fields, strict=False)])
    except (OSError, ValueError) as error:
        raise unreadable(path, f"line {number}: {describe(error)}" if number else describe(error)) from error
    return rows


def _flag(text: str) -> bool:
    if text not in ("0", "1"):
        raise ValueError(f"{text!r} is neither 0 nor 1")
    return text == "1"


def load_cub(
    root: Path,
    *,
    size: int = 224,
    split: Split = "all",
    crop: bool = False,
    classes: Sequence[int] | None = None,
    attributes: Literal["available", "per_image", "per_class"] = "available",
) -> Dataset:
    """Load CUB-200-2011 (Wah et al., 2011). Labels count the classes from 0, in their official order.

    The "available" attributes are the per-image ones if this copy has them, and otherwise the class's.
    """
    if (folder := folder_with(root, (".", "CUB_200_2011"), "images.txt")) is None:
        return Dataset.empty("cub")
    files = dict(_read_fields(folder / "images.txt", [str, str]))
    rows = _by_image(folder / "image_class_labels.txt", [int], files)
    species = {name: number for name, (number,) in rows.items()}
    in_train = _by_image(folder / "train_test_split.txt", [_flag], files)
    boxes = _by_image(folder / "bounding_boxes.txt", [float] * 4, files)
    kept = _chosen_classes(classes, set(species.values()))
    titles = dict(_read_fields(folder / "classes.txt", [int, str]))
    labels = {name: kept.index(species[name]) for name in shuffled(files) if species[name] in kept}

    splits = {}
    counts = [0] * len(kept)
    for name, label in labels.items():
        counts[label] += in_train[name][0]
        splits[name] = "test" if not in_train[name][0] else "train" if counts[label] % VAL_EVERY else "val"

    official = folder / "attributes" / "image_attribute_labels.txt"
    if attributes == "per_image" and not official.is_file():
        raise DataMissing(f"This copy of cub lacks {official}. Restore it, or ask for per_class attributes.")
    per_image = attributes != "per_class" and official.is_file()
    vocabulary = _cub_vocabulary(folder, per_image)
    points = cache(lambda: _part_points(folder / "parts" / "part_locs.txt", files))
    concepts = cache(lambda: _per_image(official, files) if per_image else _per_class(folder, species))

    def read(name: str) -> Sample:
        photo = open_image(folder / "images" / files[name])
        left, top, width, height = boxes[name]
        box = torch.tensor([left, top, left + width, top + height])
        box = box.clamp(torch.zeros(4), torch.tensor(photo.size * 2))
        window = box.round() if crop else torch.tensor([0.0, 0.0, *photo.size])
        if (extent := window[2:] - window[:2]).min() < 1:
            raise unreadable(folder / "bounding_boxes.txt", f"the box of image {name} is empty")
        image = image_tensor(photo.crop(tuple(window.tolist())), size)
        box = ((box.view(2, 2) - window[:2]) * size / extent).clamp(0, size).view(1, 4)
        parts = (points()[name] - window[:2]) * size / extent
        return Sample(name, image, labels[name], boxes=box, concepts=concepts()[name], parts=parts)

    ids = [name for name in labels if split in (splits[name], "all")]
    names = tuple(titles.get(number, str(number)).partition(".")[2].replace("_", " ") for number in kept)
    return Dataset("cub", ids, read, labels=labels, classes=names, vocabulary=vocabulary)


def _by_image(path: Path, parsers: Parsers, files: Mapping[str, str]) -> dict[str, list[Any]]:
    rows = {name: fields for name, *fields in _read_fields(path, [str, *parsers])}
    if missing := files.keys() - rows.keys():
        raise unreadable(path, f"it lacks image {min(missing)}")
    return rows


def _chosen_classes(wanted: Sequence[int] | None, on_hand: set[int]) -> list[int]:
    if wanted is None:
        return sorted(on_hand)
    if not (isinstance(wanted, list | tuple) and wanted and all(k in range(1, 201) for k in wanted)):
        raise InputError(f"cub's classes must be a list of official ids, from 1 to 200, not {wanted!r}.")
    if missing := set(wanted) - on_hand:
        raise DataMissing(f"This copy of cub lacks class {min(missing)}. Get the complete data set.")
    return sorted(set(wanted))


def _cub_vocabulary(folder: Path, per_image: bool) -> Vocabulary:
    # The archive has this file beside its folder, and its README says that it is within.
    path = (folder_with(folder, (".", "attributes", ".."), "attributes.txt") or folder) / "attributes.txt"
    listed = dict(_read_fields(path, [int, str]))
    if not listed.keys() >= set(CUB_ATTRIBUTES):
        raise unreadable(path, f"it should list {CUB_ALL_ATTRIBUTES} attributes")
    names = tuple(listed[number].removeprefix("has_") for number in CUB_ATTRIBUTES)
    groups = [name.partition("::")[0].split("_") for name in names]
    parts = tuple(tuple(part - 1 for word in group for part in _SHOWN_AT.get(word, ())) for group in groups)
    return Vocabulary(names, parts, per_image)


def _part_points(path: Path, files: Mapping[str, str]) -> dict[str, Tensor]:
    points = {name: [[math.nan, math.nan]] * CUB_PARTS for name in files}
    rows = _read_fields(path, [str, int, float, float, _flag])
    if missing := files.keys() - {row[0] for row in rows}:
        raise unreadable(path, f"it lacks image {min(missing)}")
    for name, part, x, y, visible in rows:
        if not 1 <= part <= CUB_PARTS:
            raise unreadable(path, f"there is no part {part}")
        if visible and name in points:
            points[name][part - 1] = [x, y]
    return {name: torch.tensor(xy) for name, xy in points.items()}


def _per_image(path: Path, files: Mapping[str, str]) -> dict[str, Tensor]:
    rows = _read_fields(path, [int, int, _flag], exact=False)  # 606 official rows have a stray field
    wanted = set(CUB_ATTRIBUTES)
    labels = {(image, attribute): present for image, attribute, present in rows if attribute in wanted}
    try:
        return {name: torch.tensor([labels[int(name), k] for k in CUB_ATTRIBUTES]) for name in files}
    except (KeyError, ValueError) as error:
        raise unreadable(path, f"it lacks the image and attribute {error}") from error


def _per_class(folder: Path, species: Mapping[str, int]) -> dict[str, Tensor]:
    path = folder / "attributes" / "class_attribute_labels_continuous.txt"
    shares = _read_fields(path, [float] * CUB_ALL_ATTRIBUTES)
    if len(shares) < max(species.values()):
        raise unreadable(path, "it lacks a class")
    present = torch.tensor(shares)[:, torch.tensor(CUB_ATTRIBUTES) - 1] >= CUB_PRESENT
    return {name: present[number - 1] for name, number in species.items()}


def load_awa2(root: Path, *, size: int = 224, split: Split = "all") -> Dataset:
    """Load AwA2 (Xian et al., 2018). Its own split holds classes out, so each class is split 70/15/15."""
    folder = folder_with(root, (".", "Animals_with_Attributes2"), "classes.txt") or root
    if not (files := files_by_stem(folder, ["JPEGImages"])):
        return Dataset.empty("awa2")
    classes = [name for _, name in _read_fields(folder / "classes.txt", [int, str])]
    predicates = [name for _, name in _read_fields(folder / "predicates.txt", [int, str])]
    matrix = folder / "predicate-matrix-binary.txt"
    present = torch.tensor(_read_fields(matrix, [_flag] * len(predicates)))
    if len(present) != len(classes):
        raise unreadable(matrix, f"it has {len(present)} rows for {len(classes)} classes")
    if unlisted := {path.parent.name for path in files.values()} - set(classes):
        raise unreadable(folder / "classes.txt", f"it lacks the class of the folder {min(unlisted)}")
    labels = {name: classes.index(files[name].parent.name) for name in shuffled(files)}

    def read(name: str) -> Sample:
        image = image_tensor(open_image(files[name]), size)
        return Sample(name, image, labels[name], concepts=present[labels[name]])

    splits = {} if split == "all" else stratified_split(labels, 0)
    ids = [name for name in labels if splits.get(name, "all") == split]
    titles = tuple(name.replace("+", " ") for name in classes)
    vocabulary = Vocabulary.all_global(predicates, per_image=False)
    return Dataset("awa2", ids, read, labels=labels, classes=titles, vocabulary=vocabulary)


def load_apy(root: Path, *, size: int = 224, split: Split = "all") -> Dataset:
    """Load aPY's Pascal part (Farhadi et al., 2009): each object that has an attribute, cut to its box."""
    folder = folder_with(root, (".", "attribute_data"), "apascal_train.txt")
    files = files_by_stem(root, ["VOCdevkit/VOC2008/JPEGImages", "VOC2008/JPEGImages", "JPEGImages"])
    if folder is None or not files:
        return Dataset.empty("apy")
    objects = {}
    splits = {}
    for part in ("train", "test"):
        rows = _read_fields(folder / f"apascal_{part}.txt", [str, str, *[int] * 4, *[_flag] * APY_ATTRIBUTES])
        # By photo, so that no photo has objects on both sides.
        val_files = set(shuffled({row[0] for row in rows})[::VAL_EVERY]) if part == "train" else set()
        for line, (file, title, left, top, right, bottom, *present) in enumerate(rows, 1):
            if any(present) and right > left and bottom > top:
                objects[f"{part}-{line}"] = Path(file).stem, title, (left, top, right, bottom), present
                splits[f"{part}-{line}"] = "val" if file in val_files else part
    classes = tuple(sorted({title for _, title, _, _ in objects.values()}))
    labels = {name: classes.index(objects[name][1]) for name in shuffled(objects)}

    def read(name: str) -> Sample:
        stem, _, (left, top, right, bottom), present = objects[name]
        if stem not in files:
            raise DataMissing(f"The photo {stem} is not in {root}. Unpack VOC 2008's trainval archive there.")
        photo = open_image(files[stem])
        box = max(left - 1, 0), max(top - 1, 0), min(right, photo.width), min(bottom, photo.height)
        if box[0] >= box[2] or box[1] >= box[3]:
            raise unreadable(files[stem], f"the box of object {name} lies outside it")
        return Sample(name, image_tensor(photo.crop(box), size), labels[name], concepts=torch.tensor(present))

    ids = [name for name in labels if split in (splits[name], "all")]
    return Dataset("apy", ids, read, labels=labels, classes=classes, vocabulary=_apy_vocabulary(folder))


def _apy_vocabulary(folder: Path) -> Vocabulary:
    path = folder / "attribute_names.txt"
    if not path.is_file():
        return Vocabulary.all_global(f"attribute {number}" for number in range(1, APY_ATTRIBUTES + 1))
    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    if len(names := [line.strip() for line in lines if line.strip()]) != APY_ATTRIBUTES:
        raise unreadable(path, f"it has {len(names)} names, not {APY_ATTRIBUTES}")
    return Vocabulary.all_global(names)
