"""DUTS: ImageNet photos with pixel masks of their salient object (Wang et al., CVPR 2017).

DUTS has no labels. duts_labels.csv restates ImageNet's, from the ILSVRC2012 validation boxes, for 252 of its
264 validation photos: those with at least 90% of the mask inside the boxes of the labelled class.
"""

import csv
from pathlib import Path
from typing import Literal

import numpy as np
from timm.data import ImageNetInfo

from xaibook.datasets.imagenet import class_index
from xaibook.datasets.images import files_by_stem, image_tensor, mask_tensor, open_image, tight_box
from xaibook.datasets.sample import Dataset, Sample, shuffled

MASK_THRESHOLD = 127  # about half of the masks have grey edges


def load(root: Path, *, size: int = 224, split: Literal["val", "test", "train"] = "val") -> Dataset:
    """Load the photos that come from one split of ImageNet. The one box is the tight box around the mask."""
    folder = "DUTS-TE" if split == "test" else "DUTS-TR"
    photos = files_by_stem(root, [f"{folder}/{folder}-Image"])
    masks = files_by_stem(root, [f"{folder}/{folder}-Mask"], [".png"])
    names = photos.keys() & masks.keys()
    if split == "test":
        labels = {}
        names = {name for name in names if name.startswith("ILSVRC2012_test_")}
    else:
        labels = _validation_labels(names) if split == "val" else _training_labels(names)
        names = set(labels)

    def read(name: str) -> Sample:
        image = image_tensor(open_image(photos[name]), size)
        levels = np.asarray(open_image(masks[name]).convert("L"))
        mask = mask_tensor(levels > MASK_THRESHOLD, size)
        return Sample(name, image, labels.get(name), mask=mask, boxes=tight_box(mask))

    return Dataset("duts", shuffled(names), read, read_label=labels.get)


def _validation_labels(names: set[str]) -> dict[str, int]:
    rows = csv.DictReader(Path(__file__).with_name("duts_labels.csv").read_text().splitlines())
    return {row["id"]: class_index(row["wnid"]) for row in rows if row["id"] in names}


def _training_labels(names: set[str]) -> dict[str, int]:
    """Read each class from a name such as n01443537_42, and leave out those that ImageNet-1k lacks."""
    known = set(ImageNetInfo().label_names())
    wnids = {name: name.partition("_")[0] for name in names}
    return {name: class_index(wnid) for name, wnid in wnids.items() if wnid in known}
