"""A reader's labels, and how their names become a model's class numbers."""

import re
from collections.abc import Collection
from pathlib import Path

from xaibook.datasets import tables
from xaibook.datasets.classes import imagenet_numbers
from xaibook.datasets.regions import FILE_HEADINGS
from xaibook.errors import InputError

_LABEL_HEADINGS = (
    *("labelid", "classid", "classindex", "label", "class", "target"),
    *("labels", "labelname", "classname", "category", "y"),
)


def read_labels(path: Path) -> dict[str, str]:
    """Each label by the name of its image, both as the file writes them."""
    found: dict[str, str] = {}
    for line, cells in tables.read_rows(path, {"file": FILE_HEADINGS, "label": _LABEL_HEADINGS}):
        # A column of whole numbers with one gap is saved by pandas as 1.0, 2.0 and so on.
        name, label = cells["file"], re.sub(r"^(\d+)[.,]0+$", r"\1", cells["label"])
        if name and label and found.setdefault(name, label) != label:
            raise InputError(
                f"{path.name}, line {line}: {name!r} is labelled {label!r} here and {found[name]!r} above. "
                "Keep one label for each image."
            )
    return found


def class_numbers(names: Collection[str], classes: int | None, *, folders: bool) -> dict[str, int] | None:
    """The number of each name among a model's `classes`, or None if that cannot be known.

    A full set of folders is numbered alphabetically, as torchvision's ImageFolder does for training.
    """
    alphabetical = {name: index for index, name in enumerate(sorted(names))}
    if folders and classes in (None, len(names)):
        return alphabetical
    if all(re.fullmatch("[0-9]{1,9}", name) for name in names):
        fits = classes is None or all(int(name) < classes for name in names)
        return {name: int(name) for name in names} if fits else None
    if classes == 1000 and all(name.casefold() in imagenet_numbers() for name in names):
        return {name: imagenet_numbers()[name.casefold()] for name in names}
    return alphabetical if classes in (None, len(names)) else None
