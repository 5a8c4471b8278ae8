"""COCO val2017 and Pascal VOC 2012, with a mask and boxes for each category in a photo."""

import csv
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from xaibook.datasets.annotations import VOID, Annotation, coco_box, coco_mask, read_coco_index, read_xml
from xaibook.datasets.images import Boxes, box_tensor, files_by_stem, image_tensor, mask_tensor, open_image
from xaibook.datasets.sample import Category, Dataset, Sample, shuffled, with_categories
from xaibook.errors import InputError, describe

# In the order of the masks' indices, from 1.
VOC_CATEGORIES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable",
    "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
# By COCO's number. Its other licences forbid commercial use or alteration.
_OPEN_LICENCES = {4: "CC BY 2.0", 5: "CC BY-SA 2.0", 7: "no known restrictions", 8: "US government work"}


@cache
def class_map() -> dict[str, tuple[int, ...]]:
    """Read the ImageNet classes that map to each category of COCO, VOC and the packaged scenes.

    The table is model-labelled. A class maps to a category when it names that thing, a kind of it (a beagle
    is a dog) or its main part (a toilet seat). A category with no such class is absent.
    """
    table = {}
    for row in csv.DictReader(Path(__file__).with_name("class_map.csv").read_text().splitlines()):
        spans = [[int(end) for end in span.split("-")] for span in row["imagenet_classes"].split()]
        for category in row["categories"].split("|"):
            table[category] = tuple(index for span in spans for index in range(span[0], span[-1] + 1))
    return table


def category(
    name: str, mask: np.ndarray | None, boxes: Boxes, drawn_at: tuple[int, int], size: int
) -> Category:
    """Squash one category's annotations to `size`, and look up its ImageNet classes."""
    squashed = None if mask is None else mask_tensor(mask, size)
    classes = class_map().get(name, ())
    return Category(name, classes, squashed, box_tensor(boxes, drawn_at, size) if boxes else None)


def load_coco(root: Path, *, size: int = 224) -> Dataset:
    """Load COCO val2017. A crowd counts as its category."""
    return _coco(root, size, only_open=False)


def load_coco_open(root: Path, *, size: int = 224) -> Dataset:
    """Load the photos of COCO whose licence lets anyone show and alter them. Each has its `credits`.

    They are read from `root`, or else from the folder "coco" beside it.
    """
    return _coco(root if root.is_dir() else root.parent / "coco", size, only_open=True)


def _coco(root: Path, size: int, *, only_open: bool) -> Dataset:
    path = root / "annotations" / "instances_val2017.json"
    if not (path.is_file() and (root / "val2017").is_dir()):
        return Dataset.empty("coco")
    try:
        index = read_coco_index(path)
        names = {entry["id"]: entry["name"] for entry in index["categories"]}
        for instance in index["annotations"]:
            instance["category"] = names[instance["category_id"]]
        entries = {Path(entry["file_name"]).stem: entry for entry in index["images"]}
        if only_open:
            entries = {name: entry for name, entry in entries.items() if entry["license"] in _OPEN_LICENCES}
        credits = {name: _credit(entry) for name, entry in entries.items() if only_open}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = describe(error.__cause__ or error)
        raise InputError(f"{path} is not a COCO instances file ({cause}). Download it again.") from error

    def read(name: str) -> Sample:
        entry = entries[name]
        width, height = (entry[side] for side in ("width", "height"))
        categories = []
        for title in sorted({instance["category"] for instance in entry["objects"]}):
            instances = [instance for instance in entry["objects"] if instance["category"] == title]
            mask = np.any([coco_mask(instance["segmentation"], height, width) for instance in instances], 0)
            categories.append(category(title, mask, list(map(coco_box, instances)), (width, height), size))
        image = image_tensor(open_image(root / "val2017" / entry["file_name"]), size)
        return with_categories(Sample(name, image), categories)

    return Dataset("coco", shuffled(entries), read, credits=credits)


def _credit(entry: Mapping[str, Any]) -> str:
    """Name a photo's licence and its page on Flickr, which names the photographer. COCO's index does not."""
    number = entry["flickr_url"].rpartition("/")[2].partition("_")[0]
    return f"flickr.com/photo.gne?id={number} ({_OPEN_LICENCES[entry['license']]})"


def load_voc(root: Path, *, size: int = 224) -> Dataset:
    """Load every photo of VOC 2012 that has a class mask, boxes or both. "Difficult" objects are kept."""

    def folders(name: str) -> list[str]:
        return [f"VOCdevkit/VOC2012/{name}", f"VOC2012/{name}", name]

    files = files_by_stem(root, folders("JPEGImages"))
    masks = files_by_stem(root, folders("SegmentationClass"), [".png"])
    xml = files_by_stem(root, folders("Annotations"), [".xml"])

    def read(name: str) -> Sample:
        image = open_image(files[name])
        indices = _read_indices(masks[name]) if name in masks else None
        drawn = read_xml(xml[name]) if name in xml else Annotation("")
        categories = []
        for index, title in enumerate(VOC_CATEGORIES, 1):
            boxes = [box for named, box in zip(drawn.names, drawn.boxes, strict=True) if named == title]
            mask = None if indices is None else indices == index
            if boxes or mask is not None:
                categories.append(category(title, mask, boxes, drawn.drawn_at or image.size, size))
        ignore = None if indices is None else mask_tensor(indices == VOID, size)
        return with_categories(Sample(name, image_tensor(image, size), ignore=ignore), categories)

    ids = shuffled(files.keys() & (masks.keys() | xml.keys()))
    # The official archive has boxes for every photo, and masks for one in six. With those first, the
    # first n photos have n of each. In a copy whose masked photos lack boxes, that would cost boxes.
    if masks.keys() & files.keys() <= xml.keys():
        ids.sort(key=lambda name: name not in masks)
    return Dataset("voc", ids, read)


def _read_indices(path: Path) -> np.ndarray:
    mask = open_image(path)
    if mask.mode not in ("P", "L"):
        raise InputError(f"{path.name} holds colours, not class indices. Use VOC's own palette PNG.")
    return np.asarray(mask)
