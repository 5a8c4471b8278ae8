"""ImageNet-1k's classes, and which of them map to a category of COCO, VOC or the packaged scenes.

The table in class_map.csv is model-labelled. A class maps to a category when it names that thing, a kind of
it (a beagle is a dog) or its main part (a toilet seat). A category with no such class is absent.
"""

import csv
from collections import Counter
from functools import cache
from pathlib import Path

from timm.data import ImageNetInfo

from xaibook.errors import InputError


@cache
def _indices() -> dict[str, int]:
    return {wnid: index for index, wnid in enumerate(ImageNetInfo().label_names())}


@cache
def imagenet_numbers() -> dict[str, int]:
    """Each class by its id and by its first name, in lower case, unless two classes share that name."""
    info = ImageNetInfo()
    names = [info.index_to_description(index).split(",")[0].casefold() for index in range(1000)]
    counts = Counter(names)
    named = {name: index for index, name in enumerate(names) if counts[name] == 1}
    return _indices() | named | {name.replace(" ", "_"): index for name, index in named.items()}


def class_index(wnid: str) -> int:
    if wnid not in _indices():
        raise InputError(f"{wnid!r} is not an ImageNet-1k class. Classes are named by id, as in n01440764.")
    return _indices()[wnid]


@cache
def class_map() -> dict[str, tuple[int, ...]]:
    table = {}
    for row in csv.DictReader(Path(__file__).with_name("class_map.csv").read_text().splitlines()):
        spans = [[int(end) for end in span.split("-")] for span in row["imagenet_classes"].split()]
        for category in row["categories"].split("|"):
            table[category] = tuple(index for span in spans for index in range(span[0], span[-1] + 1))
    return table


def classes_of(category: str) -> tuple[int, ...]:
    return class_map().get(category, ())
