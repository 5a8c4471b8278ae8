"""ImageNet-1k's classes, and the data sets of its photos: ImageNet, Imagenette, ImageNet-S and DUTS."""

import csv
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
from timm.data import ImageNetInfo

from xaibook.datasets.annotations import Annotation, read_solution_csv, read_xml
from xaibook.datasets.images import (
    box_tensor,
    files_by_stem,
    image_tensor,
    mask_tensor,
    open_image,
    tight_box,
)
from xaibook.datasets.sample import Dataset, Sample, shuffled
from xaibook.errors import DataMissing, InputError

_VAL_FOLDERS = ("ILSVRC/Data/CLS-LOC/val", "val", "ILSVRC2012_img_val", ".")
_IGNORE = 1000  # in ImageNet-S's masks, where 0 is the background
_DUTS_THRESHOLD = 127  # about half of its masks have grey edges
# The ImageNet-1k classes with at least 20 photos in DUTS-TR, but for those whose subject is likely a person.
_DUTS_CLASSES = {
    31, 35, 113, 301, 545, 553, 567, 574, 605, 609, 620, 627, 628, 631, 651, 653, 654, 656, 659, 661, 664,
    673, 709, 711, 725, 742, 748, 751, 760, 761, 767, 773, 779, 804, 805, 809, 814, 817, 827, 831, 848, 852,
    874, 898, 907, 920, 924, 931, 932, 933, 934, 936, 943, 944, 945, 947, 948, 949, 950, 951, 952, 953, 954,
    957, 963, 968,
}  # fmt: skip
_MIXED_COUNTS = {"val": 12, "train": 28}  # the most photos of each class in `load_imagenet75`


@cache
def _wnids() -> dict[str, int]:
    return {wnid: index for index, wnid in enumerate(ImageNetInfo().label_names())}


def class_index(wnid: str) -> int:
    if wnid not in _wnids():
        raise InputError(f"{wnid!r} is not an ImageNet-1k class. Classes are named by id, as in n01440764.")
    return _wnids()[wnid]


@cache
def indices_by_name() -> dict[str, int]:
    """Index the classes by id and by first name, in lower case, unless two classes share that name."""
    info = ImageNetInfo()
    names = [info.index_to_description(index).split(",")[0].casefold() for index in range(1000)]
    counts = Counter(names)
    named = {name: index for index, name in enumerate(names) if counts[name] == 1}
    return _wnids() | named | {name.replace(" ", "_"): index for name, index in named.items()}


def load_imagenet(root: Path, *, size: int = 224, split: Literal["val", "train"] = "val") -> Dataset:
    """Load ImageNet-1k. Validation photos are flat or in class folders, with boxes as XML or in the CSV."""
    if split == "train":
        return _dataset("imagenet", files_by_stem(root, ["ILSVRC/Data/CLS-LOC/train", "train"]), {}, {}, size)
    files = files_by_stem(root, _VAL_FOLDERS)
    xml = files_by_stem(root, ["ILSVRC/Annotations/CLS-LOC/val", "val", "."], [".xml"])
    solution = root / "LOC_val_solution.csv"
    table = read_solution_csv(solution) if solution.is_file() and files.keys() - xml.keys() else {}
    return _dataset("imagenet", files, xml, table, size)


def load_imagenette(root: Path, *, size: int = 224, split: Literal["val", "train"] = "val") -> Dataset:
    """Load ten easy ImageNet classes. Labels are ImageNet-1k indices, so that pretrained models fit."""
    folders = [f"{folder}/{split}" for folder in (".", "imagenette2-320", "imagenette2", "imagenette2-160")]
    xml = files_by_stem(root, [f"{split}_boxes"], [".xml"])
    return _dataset("imagenette", files_by_stem(root, folders), xml, {}, size)


def _dataset(
    title: str, files: Mapping[str, Path], xml: Mapping[str, Path], table: Mapping[str, Annotation], size: int
) -> Dataset:
    def annotation(name: str) -> Annotation:
        return read_xml(xml[name], first_pixel=0) if name in xml else table.get(name, Annotation(""))

    def label(name: str, drawn: Annotation) -> int | None:
        """Take the label from the boxes, or else from the class folder."""
        if drawn.names:
            return class_index(drawn.names[0])
        folder = files[name].parent.name
        return class_index(folder) if folder.startswith("n") and folder[1:].isdigit() else None

    def read(name: str) -> Sample:
        drawn = annotation(name)
        image = open_image(files[name])
        boxes = box_tensor(drawn.boxes, drawn.drawn_at or image.size, size) if drawn.boxes else None
        return Sample(name, image_tensor(image, size), label(name, drawn), boxes=boxes)

    return Dataset(title, shuffled(files), read, read_label=lambda name: label(name, annotation(name)))


def load_imagenet_s(root: Path, *, size: int = 224, variant: Literal["919", "300", "50"] = "919") -> Dataset:
    """Load ImageNet-S (Gao et al., 2022): a mask of every labelled object, and the tight box around it."""
    folder = root / f"ImageNetS{variant}"
    masks = files_by_stem(folder, ["validation-segmentation"], [".png"])
    # The official archives hold masks alone.
    files = files_by_stem(folder, ["validation"]) or files_by_stem(root.parent / "imagenet", _VAL_FOLDERS)

    def read(name: str) -> Sample:
        if name not in files:
            raise DataMissing(f"No photo for the mask {name}. Put it under {folder / 'validation'}.")
        colours = np.asarray(open_image(masks[name]).convert("RGB")).astype(np.int32)  # uint8 would overflow
        ids = colours[..., 0] + 256 * colours[..., 1]
        mask = mask_tensor((ids != 0) & (ids != _IGNORE), size)
        image = image_tensor(open_image(files[name]), size)
        label = class_index(masks[name].parent.name)  # some photos are relabelled, so go by the mask's folder
        return Sample(name, image, label, mask, mask_tensor(ids == _IGNORE, size), tight_box(mask))

    return Dataset("imagenet_s", shuffled(masks) if files else [], read)


def load_duts(root: Path, *, size: int = 224, split: Literal["val", "test", "train"] = "val") -> Dataset:
    """Load DUTS's photos from one split of ImageNet, with masks of their salient object (Wang et al., 2017).

    DUTS has no labels. duts_labels.csv restates ImageNet's, from the ILSVRC2012 validation boxes, for 252 of
    its 264 validation photos: those with at least 90% of the mask inside the boxes of the labelled class.
    """
    folder = "DUTS-TE" if split == "test" else "DUTS-TR"
    photos = files_by_stem(root, [f"{folder}/{folder}-Image"])
    masks = files_by_stem(root, [f"{folder}/{folder}-Mask"], [".png"])
    names = photos.keys() & masks.keys()
    if split == "val":
        rows = csv.DictReader(Path(__file__).with_name("duts_labels.csv").read_text().splitlines())
        labels = {row["id"]: class_index(row["wnid"]) for row in rows if row["id"] in names}
    else:  # a training photo has a name such as n01443537_42, whose class ImageNet-1k may lack
        labels = {name: class_index(wnid) for name in names if (wnid := name.partition("_")[0]) in _wnids()}
    ids = [name for name in names if name.startswith("ILSVRC2012_test_")] if split == "test" else labels

    def read(name: str) -> Sample:
        image = image_tensor(open_image(photos[name]), size)
        levels = np.asarray(open_image(masks[name]).convert("L"))
        mask = mask_tensor(levels > _DUTS_THRESHOLD, size)
        return Sample(name, image, labels.get(name), mask=mask, boxes=tight_box(mask))

    return Dataset("duts", shuffled(ids), read, read_label=labels.get)


def load_imagenet75(root: Path, *, size: int = 224, split: Literal["val", "train"] = "val") -> Dataset:
    """Load 75 ImageNet classes, from the folders of DUTS and Imagenette beside `root`.

    Each class has 12 validation photos, and up to 28 to train on. Those of DUTS are all training images of
    ImageNet, so a pretrained network has probably seen even the ones that validate here.
    """
    duts = load_duts(root.parent / "duts", size=size, split="train")
    imagenette = load_imagenette(root.parent / "imagenette", size=size, split=split)
    if not (duts.ids and imagenette.ids):
        return Dataset.empty("imagenet75")
    sources: dict[str, Dataset] = {}
    labels: dict[str, int] = {}
    for data, first in [(duts, _MIXED_COUNTS["val"] * (split == "train")), (imagenette, 0)]:
        members = defaultdict(list)
        for name, label in zip(data.ids, data.all_labels(), strict=True):
            if (label in _DUTS_CLASSES) == (data is duts):  # both have golf balls
                members[label].append(name)
                labels[name] = label
        sources |= {name: data for ids in members.values() for name in ids[first:][: _MIXED_COUNTS[split]]}

    def read(name: str) -> Sample:
        sample = sources[name].read(name)
        return Sample(name, sample.image, sample.label)

    # In the order that chose them, a class's last photos would come last, and only large classes have those.
    ids = [name.removeprefix("mixed ") for name in shuffled(f"mixed {name}" for name in sources)]
    return Dataset("imagenet75", ids, read, read_label=labels.get)
