"""Training, validation and test parts."""

from typing import Literal

import numpy as np
from sklearn.model_selection import GroupShuffleSplit, train_test_split

from xaibook.errors import InputError

Split = Literal["all", "train", "val", "test"]
LEAST_IN_TEST = 22  # maps of each class: as many as the wafer audit explains
_TRIES = 200


def by_lot(lots: np.ndarray, seed: int) -> np.ndarray:
    """Each map's part, with 65% of the lots in "train", 15% in "val" and 20% in "test"."""
    if len(np.unique(lots)) < 4:
        raise InputError("A split by lot needs at least four lots. Use more of the data set.")
    parts = np.full(len(lots), "train")
    rest, test = next(GroupShuffleSplit(1, test_size=0.2, random_state=seed).split(lots, groups=lots))
    _, val = next(
        GroupShuffleSplit(1, test_size=0.15 / 0.8, random_state=seed).split(rest, groups=lots[rest])
    )
    parts[test], parts[rest[val]] = "test", "val"
    return parts


def fixed_by_lot(lots: np.ndarray, labels: np.ndarray, contents: np.ndarray) -> np.ndarray:
    """The first split by lot with every class in every part, and enough of each in the test part.

    A map whose content also occurs in the test part, in whatever lot, is left out of the other two.
    """
    classes = len(np.unique(labels))
    for seed in range(_TRIES):
        parts = by_lot(lots, seed)
        parts[(parts != "test") & np.isin(contents, contents[parts == "test"])] = ""
        counts = [
            np.unique(labels[parts == part], return_counts=True)[1] for part in ("train", "val", "test")
        ]
        if all(len(each) == classes for each in counts) and counts[-1].min() >= LEAST_IN_TEST:
            return parts
    raise InputError(
        f"No split by lot gives the test part {LEAST_IN_TEST} maps of each class. Use the whole data set, "
        "or pass split_seed to take a split as it falls."
    )


def stratified(labels: np.ndarray, seed: int) -> np.ndarray:
    """Each image's part, with 70% of each class in "train", and 15% each in "val" and "test"."""
    parts = np.full(len(labels), "train")
    try:
        _, rest = train_test_split(np.arange(len(labels)), test_size=0.3, stratify=labels, random_state=seed)
        val, test = train_test_split(rest, test_size=0.5, stratify=labels[rest], random_state=seed)
    except ValueError as error:
        raise InputError(f"{len(labels)} images are too few to split. Get the whole data set.") from error
    parts[val], parts[test] = "val", "test"
    return parts
