"""Checkpoints in the cache, from which an interrupted training or study resumes."""

import io
import pickle
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from xaibook import paths
from xaibook.files import discard, listed, read_checked, warn_unwritable, write_checked
from xaibook.seeding import fingerprint
from xaibook.store.recording import failed_rows

FOLDER = "training-v1"
PARTS_FOLDER = "parts-v1"
KEPT = 2  # so that a damaged newest one costs a step and not the run
PartResult = dict[str, Any]  # of tables, tensors and plain values


class Snapshots:
    """The checkpoints of one training run. `key` is all that changes its result: data, settings and seed."""

    def __init__(self, *key: object, cache: Path | None = None, within: str = FOLDER) -> None:
        self.cache = cache or paths.cache_dir()
        self.folder = self.cache / within / fingerprint(*key)

    def save(self, step: int, state: dict[str, Any]) -> None:
        """Keep `state`: state dicts, tensors and plain values. A full disk warns, and training goes on."""
        content = io.BytesIO()
        torch.save(state, content)
        try:
            target = write_checked(self.folder / f"{step:012}", ".pt", content.getvalue())
        except OSError as error:
            warn_unwritable(self.cache, error)
            return
        discard(*[path for path in self._newest_first() if path <= target][KEPT:])

    def latest(self) -> tuple[int, dict[str, Any]] | None:
        """Return the last intact step and its state, on the CPU."""
        for path in self._newest_first():
            if (content := read_checked(path)) is not None:
                # Another version of torch may have saved what this one cannot load.
                with suppress(pickle.UnpicklingError, RuntimeError, ValueError):
                    step = int(path.stem.partition("-")[0])
                    return step, torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        return None

    def clear(self) -> None:
        discard(*self._newest_first())

    def _newest_first(self) -> list[Path]:
        return listed(self.folder, "[0-9]*.pt")[::-1]


@dataclass
class PartCache:
    """The finished parts of one study, kept until all of it is in the cache. With no `study`, none are."""

    cache: Path | None = None
    study: str | None = None
    earlier_seconds: float = 0  # what the parts that were loaded had taken
    spent: list[Snapshots] = field(default_factory=list)  # checkpoints elsewhere, to delete with the parts

    def snapshots(self, *key: object) -> Snapshots | None:
        if self.study is None:
            return None
        return Snapshots(*key, cache=self.cache, within=f"{PARTS_FOLDER}/{self.study}")

    def load(self, key: str) -> PartResult | None:
        snapshots = self.snapshots(key)
        if snapshots is None or (latest := snapshots.latest()) is None:
            return None
        _, state = latest
        self.earlier_seconds += state["seconds"]
        tables = {name: pd.read_parquet(io.BytesIO(content)) for name, content in state["tables"].items()}
        return state["others"] | tables

    def save(self, key: str, result: Mapping[str, Any], seconds: float) -> None:
        """Keep a part, unless a row of it failed: that may not happen next time."""
        if (snapshots := self.snapshots(key)) and not failed_rows(result):
            tables = {name: x.to_parquet() for name, x in result.items() if isinstance(x, pd.DataFrame)}
            others = {name: value for name, value in result.items() if name not in tables}
            snapshots.save(0, {"tables": tables, "others": others, "seconds": seconds})

    def clear(self) -> None:
        if snapshots := self.snapshots():
            shutil.rmtree(snapshots.folder.parent, ignore_errors=True)
        for snapshots in self.spent:
            snapshots.clear()
