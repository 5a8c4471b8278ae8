"""Scoring a reader's images one at a time, so that memory does not grow with their number."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from xaibook.datasets.folder import BadAnnotation, storable
from xaibook.datasets.sample import Dataset, Sample
from xaibook.errors import describe
from xaibook.experiments.collector import Collector, open_cache
from xaibook.experiments.plan import Plan, Recipe
from xaibook.experiments.worker import Worker
from xaibook.explainers.batch import Batch
from xaibook.explainers.catalog import CONTROLS
from xaibook.explainers.method import Method
from xaibook.metrics.metric import Score
from xaibook.models.devices import hardware
from xaibook.models.engine import make_engine
from xaibook.models.model import Model
from xaibook.seeding import fingerprint
from xaibook.store.table import COLUMNS, DTYPES, Row

_LONG_RUN = 1800  # seconds
_KEPT_IMAGES = 25  # in a longer audit, making the examples' maps again is a small share of the time


@dataclass
class Scored:
    columns: dict[str, list[Any]] = field(default_factory=lambda: {name: [] for name in COLUMNS})
    unreadable: dict[str, str] = field(default_factory=dict)  # the reason, by image
    copies: list[str] = field(default_factory=list)  # images whose very pixels an earlier one has
    hits: list[bool] = field(default_factory=list)  # for each labelled image, whether the model is right

    def add(self, row: Row) -> None:
        for name, values in self.columns.items():
            values.append(sys.intern(row[name]) if type(row[name]) is str else row[name])

    def table(self) -> pd.DataFrame:
        # As objects, the rows share their strings.
        table = pd.DataFrame(self.columns, dtype=object)
        return table.astype(DTYPES)


class _KeepingWorker(Worker):
    """Keeps the maps of the first images, by image, class and method, for the report's examples."""

    def __init__(self, recipe: Recipe, model: Model, batch_size: int) -> None:
        super().__init__(recipe, model, batch_size)
        self.kept: dict[tuple[str, int], dict[str, Tensor]] = {}

    def maps(self, method: Method, batch: Batch, *, timed: bool = False) -> Sequence[Tensor | Score]:
        made = super().maps(method, batch, timed=timed)
        for key, found in zip(zip(batch.ids, batch.targets, strict=True), made, strict=True):
            if isinstance(found, Tensor) and (key in self.kept or len(self.kept) < _KEPT_IMAGES):
                self.kept.setdefault(key, {})[method.name] = found
        return made


class Scorer:
    """Follows a plan with one frozen model. Draws are seeded by an image's pixels, not its name."""

    def __init__(self, plan: Plan, model: Model, batch_size: int) -> None:
        self.plan, self.model, (self.subject,) = plan, model, plan.subjects
        self.dataset = plan.load_data()
        self.worker = _KeepingWorker(plan.recipe, model, batch_size)
        self.machine = hardware(model.device)
        self.store = open_cache(model, model.fingerprint(), "by-image") if self.subject.cached else None

    def score_all(self, *, progress: bool) -> Scored:
        found, seen, times, told = Scored(), set[str](), list[float](), not progress
        ids = self.dataset.ids[: self.plan.n]
        with tqdm(ids, "Scoring", unit="image", disable=None if progress else True) as bar:
            for done, name in enumerate(bar, 1):
                started = time.perf_counter()
                if (sample := self._read(name, found)) and self._score(sample, found, seen):
                    times.append(time.perf_counter() - started)
                # The first image also pays for imports and tuning, so the second is the one to go by.
                if not told and (len(times) == 2 or done == len(ids)):
                    left = (len(ids) - done) * (times[-1] if times else 0)
                    bar.write(_expected(sum(times) + left, len(ids)), file=sys.stdout)
                    sys.stdout.flush()
                    told = True
        return found

    def read(self, name: str) -> Sample:
        try:
            return self.dataset.read(name)
        except BadAnnotation as error:
            return error.sample

    def maps(self, sample: Sample, target: int) -> dict[str, Tensor]:
        """The scored maps again, but for the controls and for methods that fail on this image."""
        images, ids = self.model.place(sample.image[None]), [fingerprint(sample.image)]
        self.worker.engine = self.worker.engine or make_engine(self.model, images)
        batch = Batch(self.worker.engine, images, [[target]], ids, self.plan.recipe.seed, self.worker.limit)
        found, kept = {}, self.worker.kept.get((ids[0], target), {})
        for name, method in {cell.method.name: cell.method for cell in self.plan.recipe.cells}.items():
            if name not in CONTROLS:
                with suppress(Exception):  # its rows say why
                    found[name] = kept[name] if name in kept else method(batch)[0]
        return found

    def _read(self, name: str, found: Scored) -> Sample | None:
        try:
            return self.dataset.read(name)
        except Exception as error:
            found.unreadable[name] = reason = storable(describe(error))
            row = self.plan.blank_row(self.subject, self.plan.recipe.cells[0], name)
            row |= {"method": "", "metric": "", "settings": "{}", "target": None, "value": None}
            found.add(row | {"status": "failed", "detail": reason})
            return error.sample if isinstance(error, BadAnnotation) else None

    def _score(self, sample: Sample, found: Scored, seen: set[str]) -> bool:
        """Whether it took any work: the cache may have all of its rows."""
        pixels, worked = fingerprint(sample.image), False
        collector = Collector(self.plan, self.subject, [pixels])
        collector.store = self.store
        alone = Dataset(self.dataset.name, [pixels], lambda _: replace(sample, id=pixels))
        for jobs in collector.batches(alone, 1, f"{self.machine}, batches of {self.worker.limit.size}"):
            collector.take(self.worker.work(jobs))
            worked = True
        for row in collector.rows[pixels]:
            found.add(row | {"sample": str(sample.id)})
        if pixels in seen:
            found.copies.append(str(sample.id))
        elif sample.label is not None and any(row["status"] == "ok" for row in collector.rows[pixels]):
            with torch.no_grad():
                answer = self.model(self.model.place(sample.image[None])).argmax()
            found.hits.append(int(answer) == sample.label)
        seen.add(pixels)
        return worked


def _expected(seconds: float, count: int) -> str:
    unit, length = ("hours", 3600) if seconds > 7200 else ("minutes", 60) if seconds > 120 else ("seconds", 1)
    hint = (
        " For a first look, --images 200 takes a fair sample." if seconds > _LONG_RUN and count > 200 else ""
    )
    return f"Expected time: about {max(2, round(seconds / length))} {unit} for {count:,} images.{hint}"
