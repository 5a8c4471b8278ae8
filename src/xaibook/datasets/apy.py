"""The Pascal part of aPY (Farhadi et al., 2009): VOC 2008's objects, each with 64 attributes."""

from pathlib import Path

import torch

from xaibook.datasets.concepts import HELD_OUT, Vocabulary, first_holding, flag, read_fields, unreadable
from xaibook.datasets.images import files_by_stem, image_tensor, open_image
from xaibook.datasets.sample import Dataset, Sample, shuffled
from xaibook.datasets.splits import Split
from xaibook.errors import DataMissing

ATTRIBUTES = 64


def load(root: Path, *, size: int = 224, split: Split = "all") -> Dataset:
    """A sample is one object, cropped to its box. One with no attribute or an empty box is left out."""
    folder = first_holding(root, (".", "attribute_data"), "apascal_train.txt")
    photos = files_by_stem(root, ["VOCdevkit/VOC2008/JPEGImages", "VOC2008/JPEGImages", "JPEGImages"])
    if folder is None or not photos:
        return Dataset.empty("apy")
    objects, part_of = {}, {}
    for part in ("train", "test"):
        rows = read_fields(folder / f"apascal_{part}.txt", [str, str, *[int] * 4, *[flag] * ATTRIBUTES])
        # By photo, so that no photo has objects on both sides.
        held = set(shuffled({row[0] for row in rows})[::HELD_OUT]) if part == "train" else set()
        for line, (file, title, left, top, right, bottom, *present) in enumerate(rows, 1):
            if any(present) and right > left and bottom > top:
                objects[f"{part}-{line}"] = Path(file).stem, title, (left, top, right, bottom), present
                part_of[f"{part}-{line}"] = "val" if file in held else part
    classes = tuple(sorted({title for _, title, _, _ in objects.values()}))
    labels = {name: classes.index(objects[name][1]) for name in shuffled(objects)}

    def read(name: str) -> Sample:
        stem, _, (left, top, right, bottom), present = objects[name]
        if stem not in photos:
            raise DataMissing(f"The photo {stem} is not in {root}. Unpack VOC 2008's trainval archive there.")
        photo = open_image(photos[stem])
        box = max(left - 1, 0), max(top - 1, 0), min(right, photo.width), min(bottom, photo.height)
        if box[0] >= box[2] or box[1] >= box[3]:
            raise unreadable(photos[stem], f"the box of object {name} lies outside it")
        return Sample(name, image_tensor(photo.crop(box), size), labels[name], concepts=torch.tensor(present))

    ids = [name for name in labels if split in (part_of[name], "all")]
    return Dataset("apy", ids, read, labels=labels, classes=classes, vocabulary=_vocabulary(folder))


def _vocabulary(folder: Path) -> Vocabulary:
    path = folder / "attribute_names.txt"
    if not path.is_file():
        return Vocabulary.all_global(f"attribute {number}" for number in range(1, ATTRIBUTES + 1))
    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    if len(names := [line.strip() for line in lines if line.strip()]) != ATTRIBUTES:
        raise unreadable(path, f"it has {len(names)} names, not {ATTRIBUTES}")
    return Vocabulary.all_global(names)
