"""WM-811K's labelled wafer maps (Wu et al., 2015), from a Parquet file or from either official pickle.

A map's id is a hash of its dies, because that is all that every copy of the data set has in common.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from xaibook.datasets import splits
from xaibook.datasets.sample import Dataset, Sample
from xaibook.datasets.wafers import CLASSES, FAILED, States, wafer_image
from xaibook.datasets.wm811k_pickle import converted
from xaibook.errors import InputError, describe
from xaibook.settings import Seed

_COLUMNS = ["label", "height", "width", "map", "group"]
_PICKLES = ("LSWMD.pkl", "WM811K.pkl", "Python/WM811K.pkl", "MIR-WM811K/Python/WM811K.pkl")


def load(
    root: Path,
    *,
    size: int = 64,
    states: States = "binary",
    split: splits.Split = "all",
    split_seed: Seed | None = None,
) -> Dataset:
    path = _find(root)
    if path is None:
        return Dataset.empty("wm811k")
    maps = _read(path, path.stat().st_mtime_ns)
    rows = np.arange(len(maps.ids))
    if split != "all":
        parts = maps.fixed_parts if split_seed is None else splits.by_lot(maps.lots, split_seed)
        rows = rows[parts == split]
    labels = dict(sorted((maps.ids[row], int(maps.labels[row])) for row in rows))

    def read(name: str) -> Sample:
        return Sample(name, wafer_image(maps.dies[name], size, states), labels[name])

    return Dataset("wm811k", list(labels), read, labels=labels, ids_are_hashes=True)


@dataclass(eq=False)
class _Maps:
    dies: dict[str, np.ndarray]
    ids: list[str]
    labels: np.ndarray
    lots: np.ndarray

    @cached_property
    def fixed_parts(self) -> np.ndarray:
        contents = np.array([int(name.partition("-")[0], 16) for name in self.ids])
        return splits.fixed_by_lot(self.lots, self.labels, contents)


def _find(root: Path) -> Path | None:
    """An official pickle, which is the whole data set, before any Parquet file."""
    for name in _PICKLES:
        if (root / name).is_file():
            return converted(root / name)
    tables = sorted(root.glob("[!.]*.parquet"))
    if len(tables) > 1:
        raise InputError(
            f"{root} holds both {tables[0].name} and {tables[1].name}. Keep one Parquet file there."
        )
    return tables[0] if tables else None


@lru_cache(maxsize=1)
def _read(path: Path, changed_at: int) -> _Maps:
    try:
        with path.open("rb") as file:  # given a path, Arrow needs UTF-8 and may read key=value as a column
            table = pq.read_table(file, columns=_COLUMNS, page_checksum_verification=True).to_pydict()
        dies: dict[str, np.ndarray] = {}
        twins: dict[str, int] = {}
        for height, width, content in zip(table["height"], table["width"], table["map"], strict=True):
            name = hashlib.sha256(f"{height}x{width}".encode() + content).hexdigest()[:12]
            twins[name] = twins.get(name, 0) + 1
            values = np.frombuffer(content, np.uint8).reshape(height, width)
            if values.max() > FAILED:
                raise ValueError(f"a map holds {values.max()}, and only 0, 1 and 2 have a meaning")
            dies[name if twins[name] == 1 else f"{name}-{twins[name]}"] = values
        if strangers := set(table["label"]) - set(CLASSES):
            raise ValueError(f"the label {strangers.pop()!r} is none of {', '.join(CLASSES)}")
        if None in table["group"]:
            raise ValueError("a map has no group")
    except (OSError, ValueError, TypeError, pa.ArrowException) as error:
        raise InputError(
            f"Cannot read the wafer maps in {path} ({describe(error)}). It needs the columns "
            f"{', '.join(_COLUMNS)}. Replace it, or remove it and run `xaibook data get wm811k`."
        ) from error
    labels = np.array([CLASSES.index(label) for label in table["label"]])
    return _Maps(dies, list(dies), labels, np.array(table["group"]))
