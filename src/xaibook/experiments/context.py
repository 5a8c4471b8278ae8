"""What a study runs with: the device, the cache, the run's data and outcomes, and work in resumable parts."""

import json
import random
import time
import warnings
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import torch
from torch import nn
from tqdm import tqdm

from xaibook import paths
from xaibook.datasets.catalog import DATASETS, load_dataset
from xaibook.datasets.sample import Dataset
from xaibook.errors import DataMissing, WeightsUnavailable
from xaibook.experiments.studies import Outcome, Study, Tables, as_study
from xaibook.hashing import source_version
from xaibook.models.devices import BatchLimit, hardware, ieee_fp32
from xaibook.seeding import fingerprint
from xaibook.store import studies as store
from xaibook.store.recording import failed_rows
from xaibook.store.snapshots import PartCache, PartResult, Snapshots
from xaibook.store.table import options_text

BATCH = 16  # where no caller has chosen one, and for whatever must not depend on that choice
T = TypeVar("T")
PART_SIZE = 128  # images. It is fixed, so that a study resumes under any batch size.
PartArgs = tuple[Any, ...]  # data sets and plain values
Work = Callable[..., PartResult]  # called as work(model, *part, context)


@dataclass
class Context:
    """What a study runs with. None of it enters a key, or changes a result beyond rounding.

    Attributes:
        device: Where to compute.
    """

    device: torch.device
    max_batch: int = BATCH
    scheduler: str | None = None
    worker_device: str = "auto"
    cache: Path = field(default_factory=paths.cache_dir)
    progress: bool = True
    earlier: Mapping[str, Outcome] = field(default_factory=dict, repr=False)  # recorded, by key
    memory: dict[Hashable, tuple[object, Any]] = field(default_factory=dict, repr=False)  # the whole run's
    parts: PartCache = field(default_factory=PartCache, repr=False)  # each study's own

    def __post_init__(self) -> None:
        self.limit = BatchLimit(self.max_batch)
        self.cluster_hardware: set[str] = set()

    @property
    def batch_size(self) -> int:
        """The most images to pass through a model at once."""
        return self.limit.size

    def dataset(self, name: str, **options: Any) -> Dataset:
        """Load a data set, and list its files only once in a run.

        Args:
            name: As `load_dataset` takes it.
            options: Likewise.

        Returns:
            The data set.
        """
        load = partial(load_dataset, name, **options)
        return self.remember((name, options_text(options)), DATASETS.get(name), load)

    def remember(self, name: Hashable, key: object, compute: Callable[[], T]) -> T:
        """Return `compute()`, and hold it in memory under `name` until another `key` is asked for."""
        if name not in self.memory or self.memory[name][0] != key:
            self.memory[name] = key, compute()
        return self.memory[name][1]

    def snapshots(self, *key: object) -> Snapshots:
        """Return the checkpoints of the training that `key` names."""
        return Snapshots(*key, cache=self.cache)

    def fingerprints(self, study: Study) -> dict[str, str]:
        """Return a fingerprint of each data set that `study` reads, by its name and options."""
        fingerprints: dict[str, str] = {}
        for data in study.datasets(self):
            name = f"{data.name} {options_text(data.options)} ({len(data)})"
            value = self.remember(name, (data.read, data.ids), data.fingerprint)
            # Two of a reader's data sets may share a name and a length.
            fingerprints[name if fingerprints.get(name, value) == value else f"{name} {value}"] = value
        return fingerprints

    def has_data_of(self, outcome: Outcome) -> bool:
        """Say whether this machine has the very data that `outcome` was computed on."""
        if "data" not in outcome.facts:  # the first release's trainings kept only their test images' ids
            return outcome.study.to_retrain(outcome, self) is not None
        here = self.fingerprints(outcome.study.pinned(outcome.facts))
        return list(here.values()) == list(outcome.facts["data"].values())

    def cache_name(self, study: Study) -> str | None:
        """Hash all that decides a study's results. Return None if a reader's code cannot be hashed."""
        further = [self.cache_name(source) for source in study.inputs()]
        if study.has_readers_code():
            further.append(source_version(study.code()))
        if None in further:
            return None
        return fingerprint(study.cache_key(), sorted(self.fingerprints(study).items()), *further)

    def carried(self, study: Study) -> Outcome | None:
        """Return a study's recorded outcome, if it is complete and its code, data and inputs are the same."""
        recorded = self.earlier.get(study.key())
        if recorded is None or study.has_readers_code() or failed_rows(recorded.tables):
            return None
        complete = recorded.weights is not None or not study.trains_a_model()
        if complete and self.has_data_of(recorded) and all(map(self.carried, study.passed_studies())):
            return recorded
        return None

    def outcome(self, study: Study | Mapping[str, Any]) -> Outcome:
        """Run a study, or the rest of an interrupted one, unless the cache has it for the very same data.

        Args:
            study: A study, or the setting that stands for a classifier or an outcome passed to this one.

        Returns:
            Its outcome.
        """
        study = as_study(study)
        if recorded := self.carried(study):
            return recorded
        name = self.cache_name(study)
        if name and (stored := store.read_cached(self.cache / store.FOLDER / name)):
            return study.outcome_class(*stored, study)
        context = replace(self, parts=PartCache(self.cache, name))
        stored = context._compute(study)
        if failed := failed_rows(stored.tables):
            warnings.warn(
                f"{len(failed)} rows of the {study.kind} study failed, and the next run tries them again. "
                f"The first says: {failed[0]}",
                stacklevel=2,
            )
        elif not name or store.write_cached(self.cache / store.FOLDER / name, study.key(), stored):
            context.parts.clear()
        return study.outcome_class(*stored, study)

    def timed(self, compute: Callable[[], PartResult]) -> tuple[PartResult, float]:
        """Call `compute`, again with a smaller batch size if memory runs out. Also return its seconds."""
        started = time.perf_counter()
        return self.limit.attempt(compute), time.perf_counter() - started

    def _compute(self, study: Study) -> store.StoredStudy:
        started = time.perf_counter()
        with torch.inference_mode(False), nullcontext() if study.allows_tf32 else ieee_fp32():
            outcome = study.run(self)
        facts = {
            "seconds": round(time.perf_counter() - started + self.parts.earlier_seconds),
            "hardware": "; ".join([hardware(self.device), *sorted(self.cluster_hardware)]),
        }
        facts |= json.loads(json.dumps(outcome.facts))  # as they will be read back
        return store.StoredStudy(outcome.tables, facts | {"data": self.fingerprints(study)}, outcome.weights)


@dataclass(kw_only=True)
class Recheck(Context):
    """The context of `Study.recheck`, in which `outcome` answers from the recording and nothing is cached."""

    recorded: Mapping[str, Outcome]
    count: int
    draws: random.Random

    def outcome(self, study: Study | Mapping[str, Any]) -> Outcome:
        if (key := as_study(study).key()) not in self.recorded:
            raise WeightsUnavailable("A study that they build on was not recorded.")
        return self.recorded[key]

    def sample(self, data: Dataset, recorded_ids: Iterable[str]) -> Dataset:
        """Draw as many images as `verify --photos` asks for.

        Args:
            data: The images on this machine.
            recorded_ids: The ids of those that have recorded rows.

        Returns:
            A random few of those that are in both.
        """
        shared = sorted(set(data.ids) & set(recorded_ids))
        if not shared:
            raise DataMissing(f"This copy of {data.name} has none of the recorded images.")
        return data.only(self.draws.sample(shared, min(self.count, len(shared))))

    def fresh_rows(self, study: Study) -> Tables:
        with torch.inference_mode(False), ieee_fp32():
            return study.recheck(self)


def resumed(key: object, compute: Callable[[], PartResult], context: Context) -> PartResult:
    """Compute one part on this machine, unless an interrupted run of the study has."""
    name = fingerprint(key)
    if (result := context.parts.load(name)) is None:
        result, seconds = context.timed(compute)
        context.parts.save(name, result, seconds)
    return result


def in_parts(
    label: str, work: Work, model: nn.Module, parts: Sequence[PartArgs], context: Context
) -> list[PartResult]:
    """Return `work(model, *part, context)` for each part, from the cache, the cluster or this machine.

    Within a study, `label`, the weights and the part must decide the result. So `work` seeds its own draws.
    """
    weights = fingerprint(*model.state_dict().values()) if context.parts.study else ""
    keys = [
        fingerprint(label, weights, [x.ids if isinstance(x, Dataset) else x for x in part]) for part in parts
    ]
    results = {i: result for i, key in enumerate(keys) if (result := context.parts.load(key)) is not None}
    missing = {i: part for i, part in enumerate(parts) if i not in results}
    finished = _compute_parts(work, model, missing, context)
    bar = tqdm(desc=label, total=len(parts), initial=len(results), unit="part", leave=False)
    with closing(finished), bar:
        for i, result, seconds in finished:
            context.parts.save(keys[i], result, seconds)
            results[i] = result
            bar.update()
    return [results[i] for i in range(len(parts))]


def _compute_parts(
    work: Work, model: nn.Module, parts: Mapping[int, PartArgs], context: Context
) -> Generator[tuple[int, PartResult, float], None, None]:
    if parts and context.scheduler:
        from xaibook.experiments.cluster import connect  # it needs the extra `cluster`

        with connect(context.scheduler, context.worker_device, context.batch_size) as cluster:
            context.cluster_hardware.add(cluster.hardware)
            yield from cluster.run_parts(work, model, parts)
        return
    for number, part in parts.items():
        yield number, *context.timed(partial(work, model.to(context.device), *part, context))


def split(data: Dataset, size: int | None = None) -> list[Dataset]:
    size = size or PART_SIZE
    return [data[start : start + size] for start in range(0, len(data), size)]


def joined(results: Sequence[PartResult], name: str) -> pd.DataFrame:
    return pd.concat([result[name] for result in results], ignore_index=True)
