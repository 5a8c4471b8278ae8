"""Imagenette: ten easy ImageNet classes. Labels are ImageNet-1k indices, so that pretrained models fit."""

from pathlib import Path
from typing import Literal

from xaibook.datasets.boxes import read_xml
from xaibook.datasets.imagenet import read_photo
from xaibook.datasets.images import files_by_stem
from xaibook.datasets.sample import Dataset, Sample, shuffled

_ARCHIVE_FOLDERS = (".", "imagenette2-320", "imagenette2", "imagenette2-160")


def load(root: Path, *, size: int = 224, split: Literal["val", "train"] = "val") -> Dataset:
    photos = files_by_stem(root, [f"{folder}/{split}" for folder in _ARCHIVE_FOLDERS])
    xml = files_by_stem(root, [f"{split}_boxes"], [".xml"])

    def read(name: str) -> Sample:
        return read_photo(photos[name], read_xml(xml[name], first_pixel=0) if name in xml else None, size)

    return Dataset("imagenette", shuffled(photos), read)
