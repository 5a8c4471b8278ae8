"""Wafer maps in nine classes: WM-811K's labelled ones (Wu et al., 2015), and simulated ones with masks."""

import hashlib
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from scipy.ndimage import zoom
from sklearn.model_selection import GroupShuffleSplit
from torch import Tensor

from xaibook.datasets.sample import Dataset, Sample, Split
from xaibook.datasets.wm811k_pickle import CLASSES, COLUMNS, converted
from xaibook.errors import InputError, describe
from xaibook.seeding import derive_seed
from xaibook.settings import Seed

NO_DIE, PASSED, FAILED = range(3)
LEAST_IN_TEST = 22  # maps of each class: as many as the wafer audit explains
_MAX_SPLITS_TRIED = 200
_PICKLES = ("LSWMD.pkl", "WM811K.pkl", "Python/WM811K.pkl", "MIR-WM811K/Python/WM811K.pkl")

# binary: 1 on failed dies and 0 elsewhere. three: 0 off the wafer, 0.5 on passed dies, 1 on failed ones.
States = Literal["binary", "three"]


def _resized(dies: np.ndarray, size: int) -> Tensor:
    """Resize by nearest neighbour to a square, with the SciPy call that the wafer audit uses."""
    return torch.from_numpy(zoom(dies, (size / dies.shape[0], size / dies.shape[1]), order=0))


def wafer_image(dies: np.ndarray, size: int, states: States) -> Tensor:
    square = _resized(dies, size)[None]
    return (square == FAILED).float() if states == "binary" else square / FAILED


def load_wm811k(
    root: Path,
    *,
    size: int = 64,
    states: States = "binary",
    split: Split = "all",
    split_seed: Seed | None = None,
) -> Dataset:
    """Load WM-811K. A map's id is a hash of its dies, because that is all that every copy has in common."""
    if (path := _find_table(root)) is None:
        return Dataset.empty("wm811k")
    maps = _read_table(path, path.stat().st_mtime_ns)
    rows = np.arange(len(maps.ids))
    if split != "all":
        splits = maps.default_splits if split_seed is None else split_by_lot(maps.lots, split_seed)
        rows = rows[splits == split]
    labels = dict(sorted((maps.ids[row], int(maps.labels[row])) for row in rows))

    def read(name: str) -> Sample:
        return Sample(name, wafer_image(maps.dies[name], size, states), labels[name])

    return Dataset("wm811k", list(labels), read, labels=labels, ids_are_hashes=True)


def split_by_lot(lots: np.ndarray, seed: int) -> np.ndarray:
    """Assign each map a split, with 65% of the lots in "train", 15% in "val" and 20% in "test"."""
    if len(np.unique(lots)) < 4:
        raise InputError("A split by lot needs at least four lots. Use more of the data set.")
    rest, test = next(GroupShuffleSplit(1, test_size=0.2, random_state=seed).split(lots, None, lots))
    _, val = next(GroupShuffleSplit(1, test_size=0.15 / 0.8, random_state=seed).split(rest, None, lots[rest]))
    splits = np.full(len(lots), "train")
    splits[test] = "test"
    splits[rest[val]] = "val"
    return splits


@dataclass(eq=False)
class _WaferTable:
    dies: dict[str, np.ndarray]
    ids: list[str]
    labels: np.ndarray
    lots: np.ndarray

    @cached_property
    def default_splits(self) -> np.ndarray:
        """The first split by lot with every class in every part, and enough of each in the test part."""
        hashes = np.array([int(name.partition("-")[0], 16) for name in self.ids])
        for seed in range(_MAX_SPLITS_TRIED):
            splits = split_by_lot(self.lots, seed)
            # A copy of a test map, in whatever lot, is left out of the other two parts.
            splits[(splits != "test") & np.isin(hashes, hashes[splits == "test"])] = ""
            train, val, test = (Counter(self.labels[splits == part]) for part in ("train", "val", "test"))
            if all(train[k] and val[k] and test[k] >= LEAST_IN_TEST for k in np.unique(self.labels)):
                return splits
        raise InputError(
            f"No split by lot gives the test part {LEAST_IN_TEST} maps of each class. Use the complete data "
            "set, or pass split_seed to take a split as it falls."
        )


def _find_table(root: Path) -> Path | None:
    """Prefer an official pickle, which is the complete data set, to any Parquet file."""
    for name in _PICKLES:
        if (root / name).is_file():
            return converted(root / name)
    files = sorted(root.glob("[!.]*.parquet"))
    if len(files) > 1:
        raise InputError(
            f"{root} holds both {files[0].name} and {files[1].name}. Keep one Parquet file there."
        )
    return files[0] if files else None


@lru_cache(maxsize=1)
def _read_table(path: Path, modified: int) -> _WaferTable:
    dies: dict[str, np.ndarray] = {}
    copies = Counter[str]()
    try:
        with path.open("rb") as file:  # given a path, Arrow needs UTF-8 and may read key=value as a column
            table = pq.read_table(file, columns=COLUMNS, page_checksum_verification=True).to_pydict()
        for height, width, content in zip(table["height"], table["width"], table["map"], strict=True):
            name = hashlib.sha256(f"{height}x{width}".encode() + content).hexdigest()[:12]
            copies[name] += 1
            values = np.frombuffer(content, np.uint8).reshape(height, width)
            if values.max() > FAILED:
                raise ValueError(f"a map holds {values.max()}, and only 0, 1 and 2 have a meaning")
            dies[name if copies[name] == 1 else f"{name}-{copies[name]}"] = values
        if unknown := set(table["label"]) - set(CLASSES):
            raise ValueError(f"the label {unknown.pop()!r} is none of {', '.join(CLASSES)}")
        if None in table["group"]:
            raise ValueError("a map has no group")
    except (OSError, ValueError, TypeError, pa.ArrowException) as error:
        raise InputError(
            f"Cannot read the wafer maps in {path} ({describe(error)}). It needs the columns "
            f"{', '.join(COLUMNS)}. Replace it, or remove it and run `xaibook data get wm811k`."
        ) from error
    labels = np.array([CLASSES.index(label) for label in table["label"]])
    return _WaferTable(dies, list(dies), labels, np.array(table["group"]))


def load_simulated(
    root: Path,
    *,
    size: int = 64,
    states: States = "binary",
    split: Split = "all",
    split_seed: Seed | None = None,
    per_class: int = 500,
) -> Dataset:
    """Simulate maps whose dies fail at a low rate everywhere, and at a high rate inside a shape: the mask."""
    # Every wafer is drawn on its own, so there are no lots to keep together.
    numbers = np.random.default_rng(split_seed or 0).permutation(per_class)
    train, val, test = np.split(numbers, np.array([65, 80]) * per_class // 100)
    chosen = {"train": train, "val": val, "test": test, "all": numbers}[split]
    labels = {f"{name}-{number}": label for number in chosen for label, name in enumerate(CLASSES)}

    def read(name: str) -> Sample:
        dies, defect = simulate(CLASSES[labels[name]], np.random.default_rng(derive_seed(0, name, "wafer")))
        mask = _resized(defect.astype(np.uint8), size).bool() if defect.any() else None
        return Sample(name, wafer_image(dies, size, states), labels[name], mask)

    return Dataset("simulated_wafers", list(labels), read, labels=labels)


def simulate(kind: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw a map of 26 to 52 dies a side, and its defect's mask."""
    side = int(rng.integers(26, 53))
    axis = (np.arange(side) + 0.5) / side * 2 - 1
    places = axis + 1j * axis[:, None]  # the wafer is the unit disc
    on_wafer = abs(places) <= 1
    defect = _defect_shape(kind, places, 2 / side, rng) & on_wafer
    inside = rng.uniform(*{"Random": (0.35, 0.55), "Near-full": (0.85, 1.0)}.get(kind, (0.75, 0.95)))
    failed = rng.random(places.shape) < np.where(defect, inside, rng.uniform(0.02, 0.12))
    return np.where(on_wafer, np.where(failed, FAILED, PASSED), NO_DIE).astype(np.uint8), defect


def _defect_shape(kind: str, places: np.ndarray, die: float, rng: np.random.Generator) -> np.ndarray:
    rotated = places * np.exp(1j * rng.uniform(0, 2 * math.pi))
    if kind == "Edge-Loc":
        return abs(rotated - 1) < rng.uniform(0.3, 0.5)
    if kind == "Edge-Ring":
        return abs(places) > rng.uniform(0.82, 0.92)
    if kind == "Loc":
        return abs(rotated - rng.uniform(0.4, 0.55)) < rng.uniform(0.15, 0.28)
    if kind == "Center":
        return abs(places) < rng.uniform(0.18, 0.35)
    if kind == "Scratch":
        off_line = rotated.imag - rng.uniform(0, 0.5) - rng.uniform(-0.4, 0.4) * rotated.real**2
        return (abs(off_line) < 0.7 * die) & (abs(rotated.real) < rng.uniform(0.45, 0.8))
    if kind == "Donut":
        return abs(abs(places) - rng.uniform(0.4, 0.55)) < rng.uniform(0.1, 0.16)
    return np.full(places.shape, kind != "none")  # Random and Near-full cover the wafer
