"""A study's work in independent parts, which the cache keeps as they finish and a cluster can share."""

import io
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn
from tqdm import tqdm

from xaibook.datasets.sample import Dataset
from xaibook.errors import XaibookError
from xaibook.models.devices import BatchLimit, ieee_fp32
from xaibook.seeding import fingerprint
from xaibook.store.snapshots import Snapshots

BATCH = 16  # where no caller has chosen one, and for whatever must not depend on that choice
PHOTOS = 128  # in a part. It is fixed, so that a study resumes under any batch size.
PartResult = dict[str, Any]  # of tables, tensors and plain values
Part = tuple[Any, ...]  # data sets and plain values
Work = Callable[..., PartResult]  # called as work(model, *job, device)


@dataclass(frozen=True)
class Resources:
    """How a study runs. None of it enters a key, or changes a result beyond rounding."""

    batch_size: int = BATCH
    scheduler: str | None = None
    worker_device: str = "auto"


@dataclass
class Progress:
    """The state of the study that is running. With no `folder`, as in a recheck, it keeps nothing."""

    resources: Resources = Resources()
    folder: Path | None = None
    data_fingerprints: dict[str, str] = field(default_factory=dict)
    earlier_seconds: float = 0  # what the parts that it found in the cache took
    hardware: set[str] = field(default_factory=set)  # of a cluster
    spent: list[Snapshots] = field(default_factory=list)  # checkpoints elsewhere, to delete with its own

    def __post_init__(self) -> None:
        self.limit = BatchLimit(self.resources.batch_size)

    def snapshots(self, *key: object) -> Snapshots | None:
        """Return a place for checkpoints, which lasts until the complete study is in the cache."""
        if self.folder is None:
            return None
        snapshots = Snapshots(*key)
        snapshots.folder = self.folder / snapshots.folder.name
        return snapshots

    def discard_later(self, snapshots: Snapshots) -> None:
        if self.folder is None:
            snapshots.clear()
        self.spent.append(snapshots)

    def discard(self) -> None:
        if self.folder is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
        for snapshots in self.spent:
            snapshots.clear()

    def load(self, key: str) -> PartResult | None:
        snapshots = self.snapshots(key)
        if snapshots is None or (latest := snapshots.latest()) is None:
            return None
        state = latest[1]
        self.earlier_seconds += state["seconds"]
        tables = {name: pd.read_parquet(io.BytesIO(content)) for name, content in state["tables"].items()}
        return state["others"] | tables

    def save(self, key: str, result: PartResult, seconds: float) -> None:
        """Keep a part, unless a row of it failed: that may not happen next time."""
        if (snapshots := self.snapshots(key)) and not failed_rows(result):
            tables = {name: x.to_parquet() for name, x in result.items() if isinstance(x, pd.DataFrame)}
            others = {name: value for name, value in result.items() if name not in tables}
            snapshots.save(0, {"tables": tables, "others": others, "seconds": seconds})


_CURRENT = ContextVar[Progress]("progress")


def current() -> Progress:
    return _CURRENT.get(None) or Progress()


def batch_size() -> int:
    return current().limit.size


@contextmanager
def running(progress: Progress) -> Iterator[None]:
    token = _CURRENT.set(progress)
    try:
        with torch.inference_mode(False), ieee_fp32():
            yield
    finally:
        _CURRENT.reset(token)


def failed_rows(tables: Mapping[str, Any]) -> list[str]:
    """List the `detail` of each row whose status is "failed"."""
    scored = [each for each in tables.values() if isinstance(each, pd.DataFrame) and "status" in each]
    return [detail for rows in scored for detail in rows.loc[rows["status"] == "failed", "detail"]]


def timed(compute: Callable[[], PartResult]) -> tuple[PartResult, float]:
    """Call `compute`, again with a smaller `batch_size()` if memory runs out. Also return its seconds."""
    started = time.perf_counter()
    return current().limit.attempt(compute), time.perf_counter() - started


def resumed(key: object, compute: Callable[[], PartResult]) -> PartResult:
    """Compute one part on this machine, unless an interrupted run of the study has."""
    progress, name = current(), fingerprint(key)
    if (result := progress.load(name)) is None:
        result, seconds = timed(compute)
        progress.save(name, result, seconds)
    return result


def in_parts(
    label: str, work: Work, model: nn.Module, jobs: Sequence[Part], device: torch.device
) -> list[PartResult]:
    """Return `work(model, *job, device)` for each job, from the cache, the cluster or this machine.

    Within a study, `label`, the weights and the job must decide the result. So `work` seeds its own draws.
    """
    progress = current()
    weights = fingerprint(*model.state_dict().values()) if progress.folder else ""
    keys = [
        fingerprint(label, weights, [x.ids if isinstance(x, Dataset) else x for x in job]) for job in jobs
    ]
    results = {at: result for at, key in enumerate(keys) if (result := progress.load(key)) is not None}
    missing = {at: job for at, job in enumerate(jobs) if at not in results}
    if missing and progress.resources.scheduler:
        if find_spec("distributed") is None:
            raise XaibookError('A scheduler needs Dask. Run: pip install "dask[distributed]"')
        from xaibook.experiments.cluster_parts import on_cluster

        finished = on_cluster(work, model, missing, progress)
    else:
        model = model.to(device)
        finished = ((at, *timed(partial(work, model, *job, device))) for at, job in missing.items())
    bar = tqdm(desc=label, total=len(jobs), initial=len(results), unit="part", leave=False)
    with closing(finished), bar:
        for at, result, seconds in finished:
            progress.save(keys[at], result, seconds)
            results[at] = result
            bar.update()
    return [results[at] for at in range(len(jobs))]


def split(data: Dataset, size: int | None = None) -> list[Dataset]:
    size = size or PHOTOS
    return [data[start : start + size] for start in range(0, len(data), size)]


def joined(results: Sequence[PartResult], name: str) -> pd.DataFrame:
    return pd.concat([result[name] for result in results], ignore_index=True)
