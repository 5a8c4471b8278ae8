"""Imagenette: ten easy ImageNet classes. Labels are ImageNet-1k indices, so that pretrained models fit."""

from pathlib import Path
from typing import Literal

from xaibook.datasets.boxes import BoxFile, read_xml
from xaibook.datasets.imagenet import photo_dataset
from xaibook.datasets.images import files_by_stem
from xaibook.datasets.sample import Dataset

_ARCHIVE_FOLDERS = (".", "imagenette2-320", "imagenette2", "imagenette2-160")


def load(root: Path, *, size: int = 224, split: Literal["val", "train"] = "val") -> Dataset:
    photos = files_by_stem(root, [f"{folder}/{split}" for folder in _ARCHIVE_FOLDERS])
    xml = files_by_stem(root, [f"{split}_boxes"], [".xml"])

    def annotation(name: str) -> BoxFile | None:
        return read_xml(xml[name], first_pixel=0) if name in xml else None

    return photo_dataset("imagenette", photos, annotation, size)
