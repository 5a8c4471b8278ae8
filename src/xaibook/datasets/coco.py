"""COCO val2017, with a mask and boxes for each category in a photo. A crowd counts as its category."""

import json
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from xaibook.datasets.boxes import scaled
from xaibook.datasets.classes import classes_of
from xaibook.datasets.images import image_tensor, mask_tensor, open_image
from xaibook.datasets.sample import Category, Dataset, Sample, shuffled, with_categories
from xaibook.errors import InputError, describe

MOST_MEGABYTES = 1000  # twice COCO's own largest index
_LONGEST_OUTLINE = 10_000_000  # pixels: pycocotools keeps five points for each


def load(root: Path, *, size: int = 224) -> Dataset:
    index = root / "annotations" / "instances_val2017.json"
    if not (index.is_file() and (root / "val2017").is_dir()):
        return Dataset.empty("coco")
    photos, objects, credits = _read_index(index)

    def read(name: str) -> Sample:
        photo = photos[name]
        width, height = photo["width"], photo["height"]
        categories = []
        for category, instances in sorted(objects.get(photo["id"], {}).items()):
            mask = np.any([decode(each["segmentation"], height, width) for each in instances], axis=0)
            boxes = [[x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in instances)]
            categories.append(
                Category(
                    category,
                    classes_of(category),
                    mask_tensor(mask, size),
                    scaled(boxes, (width, height), size),
                )
            )
        image = image_tensor(open_image(root / "val2017" / photo["file_name"]), size)
        return with_categories(Sample(name, image), categories)

    return Dataset("coco", shuffled(photos), read, credits=credits)


def _credit(photo: dict[str, Any], licences: dict[Any, str]) -> str | None:
    """A CC BY or BY-SA photo's source and licence. COCO names no author, but Flickr's page does."""
    licence = re.search(
        r"creativecommons\.org/licenses/(by|by-sa)/(\d\.\d)/?$", licences.get(photo.get("license"), "")
    )
    flickr = re.search(r"flickr\.com/(?:\d+/)?(\d+)_", str(photo.get("flickr_url")))
    if not (licence and flickr):
        return None
    kind, version = licence.groups()
    return (
        f"[Flickr photo {flickr[1]}](https://www.flickr.com/photo.gne?id={flickr[1]}) "
        f"([CC {kind.upper()} {version}](https://creativecommons.org/licenses/{kind}/{version}/))"
    )


def _read_index(path: Path) -> tuple[dict[str, Any], dict[int, dict[str, list[Any]]], dict[str, str]]:
    try:
        index = json.loads(path.read_bytes())
        names = {category["id"]: category["name"] for category in index["categories"]}
        objects: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for each in index["annotations"]:
            objects[each["image_id"]][names[each["category_id"]]].append(each)
        photos = {Path(photo["file_name"]).stem: photo for photo in index["images"]}
        licences = {each.get("id"): str(each.get("url")) for each in index.get("licenses") or ()}
        credits = {name: found for name, photo in photos.items() if (found := _credit(photo, licences))}
        return photos, objects, credits
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not a COCO instances file ({describe(error)}). Download it again."
        ) from error


def decode(segmentation: Any, height: int, width: int) -> np.ndarray:
    """Polygons or run lengths as a mask. They are checked first, because pycocotools trusts them."""
    if isinstance(segmentation, list):
        # Fewer than three points enclose nothing, and pycocotools would read two points as a box.
        polygons = [points for points in segmentation if len(points) >= 6]
        if not polygons:
            return np.zeros((height, width), np.uint8)
        for points in polygons:
            corners = np.array(points, float).reshape(-1, 2)
            if not np.abs(np.diff(corners, axis=0, prepend=0, append=0)).sum() <= _LONGEST_OUTLINE:
                raise ValueError(f"an outline is longer than the limit of {_LONGEST_OUTLINE:,} pixels")
        segmentation = rle.merge(rle.frPyObjects(polygons, height, width))
    elif list(segmentation["size"]) != [height, width]:
        raise ValueError(f"a mask's size is {segmentation['size']}, and its image's is {[height, width]}")
    elif isinstance(segmentation["counts"], list):
        if sum(segmentation["counts"]) != height * width:
            raise ValueError("a mask's runs do not add up to its pixels")
        segmentation = rle.frPyObjects(segmentation, height, width)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # its use of NumPy 1's API
        return rle.decode(segmentation)
