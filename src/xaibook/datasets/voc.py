"""Pascal VOC 2012: every photo that has a class mask, boxes or both. "Difficult" objects are kept."""

from pathlib import Path

import numpy as np

from xaibook.datasets.boxes import BoxFile, read_xml, scaled
from xaibook.datasets.classes import classes_of
from xaibook.datasets.images import files_by_stem, image_tensor, mask_tensor, open_image
from xaibook.datasets.sample import Category, Dataset, Sample, shuffled, with_categories
from xaibook.errors import InputError

# In the order of the masks' indices, from 1.
CATEGORIES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable",
    "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
VOID = 255


def load(root: Path, *, size: int = 224) -> Dataset:
    def places(folder: str) -> list[str]:
        return [f"VOCdevkit/VOC2012/{folder}", f"VOC2012/{folder}", folder]

    photos = files_by_stem(root, places("JPEGImages"))
    masks = files_by_stem(root, places("SegmentationClass"), [".png"])
    xml = files_by_stem(root, places("Annotations"), [".xml"])

    def read(name: str) -> Sample:
        image = open_image(photos[name])
        indices = _read_indices(masks[name]) if name in masks else None
        drawn = read_xml(xml[name], first_pixel=1) if name in xml else BoxFile([], [])
        categories = []
        for index, category in enumerate(CATEGORIES, 1):
            boxes = [box for each, box in zip(drawn.names, drawn.boxes, strict=True) if each == category]
            if boxes or indices is not None:
                categories.append(
                    Category(
                        category,
                        classes_of(category),
                        None if indices is None else mask_tensor(indices == index, size),
                        scaled(boxes, drawn.size or image.size, size) if boxes else None,
                    )
                )
        ignore = None if indices is None else mask_tensor(indices == VOID, size)
        return with_categories(Sample(name, image_tensor(image, size), ignore=ignore), categories)

    ids = shuffled(photos.keys() & (masks.keys() | xml.keys()))
    # The official archive has boxes for every photo, and masks for one in six. With those first, the
    # first n photos have n of each. In a copy whose masked photos lack boxes, that would cost boxes.
    if masks.keys() & photos.keys() <= xml.keys():
        ids.sort(key=lambda name: name not in masks)
    return Dataset("voc", ids, read)


def _read_indices(path: Path) -> np.ndarray:
    mask = open_image(path)
    if mask.mode not in ("P", "L"):
        raise InputError(f"{path.name} holds colours, not class indices. Use VOC's own palette PNG.")
    return np.asarray(mask)
