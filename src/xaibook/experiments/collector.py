"""One model's rows as they come in: from the cache where it has them, and into it where it has not."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from xaibook.datasets.sample import Dataset
from xaibook.experiments.plan import Plan, Subject
from xaibook.experiments.worker import Job, Result, outcome_of
from xaibook.hashing import network_version
from xaibook.metrics.catalog import MACHINE_METRICS
from xaibook.metrics.metric import Score
from xaibook.models.model import Model
from xaibook.seeding import fingerprint
from xaibook.store.earlier import Earlier
from xaibook.store.row_cache import RowCache
from xaibook.store.table import KEY, Row

# Rows are written once they hold this much work, since each write waits for the disk.
FLUSH_SECONDS = 1.0


def open_cache(model: Model, weights: str, suffix: str = "") -> RowCache | None:
    """The cached rows of a model's weights and of its user's code. None if that code cannot be hashed."""
    code = network_version(model.network)
    return None if code is None else RowCache("-".join(filter(None, [weights, code, suffix])))


class Collector:
    def __init__(self, plan: Plan, subject: Subject, ids: Sequence[str]) -> None:
        self.plan = plan
        self.rows = {
            name: [plan.blank_row(subject, cell, name) for cell in plan.recipe.cells] for name in ids
        }
        self.fingerprints: dict[str, str] = {}
        self.store: RowCache | None = None
        self.weights = ""
        self.earlier: Earlier | None = None
        self.on_sample_done: Callable[[], object] = lambda: None
        self._lacking: dict[str, int] = {}
        self._machine = ""
        self._fresh: list[Row] = []
        self._flushed_at = time.perf_counter()

    def give_up(self, name: str, outcome: Score) -> None:
        for row in self.rows[name]:
            row.update(outcome._asdict(), target=None, seconds=0.0)
        self.on_sample_done()

    def batches(self, dataset: Dataset, size: int, machine: str) -> Iterator[list[Job]]:
        """Read the samples as they are needed, and yield those that lack a row, `size` at a time."""
        jobs, self._machine = [], machine
        for name in self.rows:
            if job := self._job(dataset, name):
                jobs.append(job)
            if len(jobs) == size:
                yield jobs
                jobs = []
        if jobs:
            yield jobs

    def take(self, results: Iterable[Result]) -> None:
        """Keep a batch's results. What was finished reaches the cache even if the rest is interrupted."""
        half_written = False
        try:
            for result in results:
                row = self.rows[result.sample][result.cell]
                row.update(result.outcome._asdict(), target=result.target)
                self._name_machine(row)
                self._fresh.append(row)
                self._lacking[result.sample] -= 1
                if not self._lacking[result.sample]:
                    self.on_sample_done()
                # A map's quick scores follow its first at once, and must not wait for the next slow map.
                map_done = all(
                    "status" in each for each in self.rows[result.sample] if each["method"] == row["method"]
                )
                if time.perf_counter() - self._flushed_at > FLUSH_SECONDS or (half_written and map_done):
                    self._flush()
                    half_written = not map_done
        finally:
            self._flush()

    def _job(self, dataset: Dataset, name: str) -> Job | None:
        try:
            sample = dataset.read(name)
            content = self.fingerprints[name] = sample.fingerprint()
        except Exception as error:
            self.give_up(name, outcome_of(error))
            return None
        for row in self.rows[name] if self.store else []:
            timed_on = [self._machine] if row["metric"] in MACHINE_METRICS else []
            key = fingerprint(content, row["version"], *(row[each] for each in KEY), *timed_on)
            row.update(self.store.rows.get(key, {}) if self.store else {}, key=row["version"] and key)
            self._name_machine(row)
            if self.earlier and "status" not in row:
                row.update(self.earlier.row(self.weights, content, row))
        lacking = [index for index, row in enumerate(self.rows[name]) if "status" not in row]
        self._lacking[name] = len(lacking)
        if not lacking:
            self.on_sample_done()
        return Job(sample, lacking) if lacking else None

    def _name_machine(self, row: Row) -> None:
        if row["metric"] in MACHINE_METRICS and row.get("status") == "ok":
            row["detail"] = self._machine

    def _flush(self) -> None:
        fresh, self._fresh, now = self._fresh, [], time.perf_counter()
        if fresh:
            for row in fresh:
                row["seconds"] = (now - self._flushed_at) / len(fresh)
            self._flushed_at = now
            if self.store:
                self.store.add(fresh)
