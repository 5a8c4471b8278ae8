"""CUB-200-2011 (Wah et al., 2011): birds with a box, 15 part points and attributes."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from xaibook.datasets.concepts import HELD_OUT, Vocabulary, first_holding, flag, read_fields, unreadable
from xaibook.datasets.images import image_tensor, open_image
from xaibook.datasets.sample import Dataset, Sample, shuffled
from xaibook.datasets.splits import Split
from xaibook.errors import DataMissing, InputError

PARTS, ALL_ATTRIBUTES = 15, 312
PRESENT = 50  # the share of a class, in percent, from which an attribute counts as the class's
# The attributes that ConceptTransformer keeps (Rigotti et al., 2022), by their official ids.
ATTRIBUTES = (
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


def load(
    root: Path,
    *,
    size: int = 224,
    split: Split = "all",
    crop: bool = False,
    classes: Sequence[int] | None = None,
    attributes: Literal["available", "per_image", "per_class"] = "available",
) -> Dataset:
    """Labels count the classes from 0, in the order of their official ids. "val" is from official "train".

    The "available" attributes are the per-image ones if this copy has them, and otherwise the class's.
    """
    if (folder := first_holding(root, (".", "CUB_200_2011"), "images.txt")) is None:
        return Dataset.empty("cub")
    files = dict(read_fields(folder / "images.txt", [str, str]))
    species = _by_image(folder / "image_class_labels.txt", [int], files)
    in_train = _by_image(folder / "train_test_split.txt", [flag], files)
    boxes = _by_image(folder / "bounding_boxes.txt", [float] * 4, files)
    kept = _chosen_classes(classes, {each[0] for each in species.values()})
    titles = dict(read_fields(folder / "classes.txt", [int, str]))
    labels = {name: kept.index(species[name][0]) for name in shuffled(files) if species[name][0] in kept}

    part_of, counts = {}, [0] * len(kept)
    for name, label in labels.items():
        counts[label] += in_train[name][0]
        part_of[name] = "test" if not in_train[name][0] else "train" if counts[label] % HELD_OUT else "val"

    official = folder / "attributes" / "image_attribute_labels.txt"
    if attributes == "per_image" and not official.is_file():
        raise DataMissing(f"This copy of cub lacks {official}. Restore it, or ask for per_class attributes.")
    vocabulary = _vocabulary(folder, per_image=attributes != "per_class" and official.is_file())
    points = cache(lambda: _points(folder / "parts" / "part_locs.txt", files))
    present = cache(
        lambda: _per_image(official, files) if vocabulary.per_image else _per_class(folder, species)
    )

    def read(name: str) -> Sample:
        photo = open_image(folder / "images" / files[name])
        left, top, width, height = boxes[name]
        box = torch.tensor([left, top, left + width, top + height]).clamp(
            torch.zeros(4), torch.tensor(photo.size * 2)
        )
        window = box.round() if crop else torch.tensor([0.0, 0.0, *photo.size])
        if (extent := window[2:] - window[:2]).min() < 1:
            raise unreadable(folder / "bounding_boxes.txt", f"the box of image {name} is empty")
        return Sample(
            name,
            image_tensor(photo.crop(tuple(window.tolist())), size),
            labels[name],
            boxes=((box.view(2, 2) - window[:2]) * size / extent).clamp(0, size).view(1, 4),
            concepts=present()[name],
            parts=(points()[name] - window[:2]) * size / extent,
        )

    ids = [name for name in labels if split in (part_of[name], "all")]
    names = tuple(titles.get(each, str(each)).partition(".")[2].replace("_", " ") for each in kept)
    return Dataset("cub", ids, read, labels=labels, classes=names, vocabulary=vocabulary)


def _by_image(path: Path, kinds: list, files: dict[str, str]) -> dict[str, list]:
    rows = {name: fields for name, *fields in read_fields(path, [str, *kinds])}
    if lacking := sorted(files.keys() - rows.keys()):
        raise unreadable(path, f"it lacks image {lacking[0]}")
    return rows


def _chosen_classes(wanted: Sequence[int] | None, on_hand: set[int]) -> list[int]:
    if wanted is None:
        return sorted(on_hand)
    if (
        not isinstance(wanted, list | tuple)
        or not wanted
        or not all(each in range(1, 201) for each in wanted)
    ):
        raise InputError(f"cub's classes must be a list of official ids, from 1 to 200, not {wanted!r}.")
    if lacking := sorted(set(wanted) - on_hand):
        raise DataMissing(f"This copy of cub lacks class {lacking[0]}. Get the whole data set.")
    return sorted(set(wanted))


def _vocabulary(folder: Path, *, per_image: bool) -> Vocabulary:
    # The archive has this file beside its folder, and its README says that it is within.
    path = (first_holding(folder, (".", "attributes", ".."), "attributes.txt") or folder) / "attributes.txt"
    listed = dict(read_fields(path, [int, str]))
    if not listed.keys() >= set(ATTRIBUTES):
        raise unreadable(path, f"it should list {ALL_ATTRIBUTES} attributes")
    names = tuple(listed[each].removeprefix("has_") for each in ATTRIBUTES)
    words = [name.partition("::")[0].split("_") for name in names]
    parts = tuple(tuple(part - 1 for word in each for part in _SHOWN_AT.get(word, ())) for each in words)
    return Vocabulary(names, parts, per_image)


def _points(path: Path, files: dict[str, str]) -> dict[str, Tensor]:
    points = {name: [[math.nan, math.nan]] * PARTS for name in files}
    rows = read_fields(path, [str, int, float, float, flag])
    if lacking := sorted(files.keys() - {row[0] for row in rows}):
        raise unreadable(path, f"it lacks image {lacking[0]}")
    for name, part, x, y, visible in rows:
        if not 1 <= part <= PARTS:
            raise unreadable(path, f"there is no part {part}")
        if visible and name in points:
            points[name][part - 1] = [x, y]
    return {name: torch.tensor(each) for name, each in points.items()}


def _per_image(path: Path, files: dict[str, str]) -> dict[str, Tensor]:
    # 606 of the official rows have a stray field after these.
    rows = read_fields(path, [int, int, flag], exact=False)
    wanted = set(ATTRIBUTES)
    labels = {(image, attribute): present for image, attribute, present in rows if attribute in wanted}
    try:
        return {name: torch.tensor([labels[int(name), each] for each in ATTRIBUTES]) for name in files}
    except (KeyError, ValueError) as error:
        raise unreadable(path, f"it lacks the image and attribute {error}") from error


def _per_class(folder: Path, species: dict[str, list]) -> dict[str, Tensor]:
    path = folder / "attributes" / "class_attribute_labels_continuous.txt"
    shares = read_fields(path, [float] * ALL_ATTRIBUTES)
    if len(shares) < max(each[0] for each in species.values()):
        raise unreadable(path, "it lacks a class")
    present = torch.tensor(shares)[:, torch.tensor(ATTRIBUTES) - 1] >= PRESENT
    return {name: present[each[0] - 1] for name, each in species.items()}
