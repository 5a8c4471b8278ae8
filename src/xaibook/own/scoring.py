"""Score a reader's images one at a time, so that memory does not grow with their number."""

import sys
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from xaibook import paths
from xaibook.datasets.folder import BadAnnotation, storable
from xaibook.datasets.sample import Dataset, Sample
from xaibook.errors import describe
from xaibook.experiments.audit import audit_samples, open_cache
from xaibook.experiments.plan import Plan
from xaibook.experiments.worker import Worker
from xaibook.explainers.catalog import CONTROLS
from xaibook.explainers.fills import Fill, filled
from xaibook.explainers.method import Batch, Method, checked_images
from xaibook.models.model import Model
from xaibook.own.model_checks import MAX_WATCHED, ModelChecks
from xaibook.report.display import duration
from xaibook.seeding import fingerprint
from xaibook.store.table import COLUMNS, DTYPES, Row

_LONG_RUN = 1800  # seconds
_KEPT_IMAGES = 25  # in a longer audit, making the examples' maps again is a small share of the time


def read_sample(dataset: Dataset, name: str) -> Sample:
    """Read an image, without its mask or boxes if those cannot be read."""
    try:
        return dataset.read(name)
    except BadAnnotation as error:
        return error.sample


class Scorer:
    """Follows a plan with one frozen model. Draws and cached rows go by an image's pixels, not its name."""

    def __init__(self, plan: Plan, model: Model, batch_size: int) -> None:
        (self.name,) = plan.models
        self.model = model
        self.dataset = plan.load_data()
        self.worker = Worker(plan, model, batch_size, on_map=self._keep_map)
        folder = paths.cache_dir()
        self.cache = open_cache(folder, model, model.fingerprint(), "by-image") if plan.named else None
        self.unreadable: dict[str, str] = {}  # the reason, by image
        self.copies: list[str] = []  # images whose very pixels an earlier one has
        self.checks = ModelChecks(model.multilabel)
        self._columns: dict[str, list[Any]] = {name: [] for name in COLUMNS}
        self._seen: set[str] = set()
        self._maps: dict[tuple[str, int], dict[str, Tensor]] = {}  # by pixels, target and method

    def score_all(self, *, progress: bool) -> pd.DataFrame:
        images = replace(self.dataset[: self.worker.plan.n], read=self._read_to_score)
        stream = audit_samples(self.worker, self.name, images, cache=self.cache)
        times = []
        estimated = not progress
        started = time.perf_counter()
        with tqdm(stream, "Scoring", len(images), unit="image", disable=None if progress else True) as bar:
            for done, (name, rows) in enumerate(bar, 1):
                if rows[0]["content"] or name not in self.unreadable:  # or it has its one row
                    self._add(rows)
                if any(row["source"] == "worker" for row in rows):
                    times.append(time.perf_counter() - started)
                started = time.perf_counter()
                # The first image also pays for imports and tuning, so the second is the one to go by.
                if not estimated and (len(times) == 2 or done == len(images)):
                    left = (len(images) - done) * (times[-1] if times else 0)
                    bar.write(_expected(sum(times) + left, len(images)), file=sys.stdout)
                    sys.stdout.flush()
                    estimated = True
        return pd.DataFrame(self._columns, dtype=object).astype(DTYPES)  # as objects, rows share strings

    def maps(self, sample: Sample, target: int) -> dict[str, Tensor]:
        """Return the scored maps again, but for the controls and for methods that fail on this image."""
        pixels = fingerprint(sample.image)
        batch = self.worker.batch([replace(sample, id=pixels)], [[target]])
        kept = self._maps.get((pixels, target), {})
        maps = {
            method.name: kept[method.name] if method.name in kept else self.worker.maps(method, batch)[0]
            for method in self.worker.plan.methods
            if method.name not in CONTROLS
        }
        return {name: heatmap for name, heatmap in maps.items() if isinstance(heatmap, Tensor)}

    def _add(self, rows: list[Row]) -> None:
        for name, values in self._columns.items():
            values += [sys.intern(row[name]) if type(row[name]) is str else row[name] for row in rows]

    def _keep_map(self, method: Method, batch: Batch, maps: Tensor) -> None:
        key = batch.ids[0], batch.targets[0]
        if key in self._maps or len(self._maps) < _KEPT_IMAGES:
            self._maps.setdefault(key, {})[method.name] = maps[0]

    def _read_to_score(self, name: str) -> Sample:
        """Read an image under the hash of its pixels. An unreadable file gets a single row."""
        try:
            sample = self.dataset.read(name)
        except Exception as error:
            self.unreadable[name] = reason = storable(describe(error))
            row = self.worker.plan.blank_rows(self.name, name, method="", metric="", settings="{}")[0]
            self._add([row | {"target": None, "value": None, "status": "failed", "detail": reason}])
            if not isinstance(error, BadAnnotation):
                raise
            sample = error.sample
        pixels = fingerprint(sample.image)
        if pixels in self._seen:
            self.copies.append(name)
        else:
            with suppress(Exception):  # its rows say why the model refuses it
                self._watch(sample)
        self._seen.add(pixels)
        return replace(sample, id=pixels)

    @torch.no_grad()
    def _watch(self, sample: Sample) -> None:
        """Record the model's answer and, for the first images, its answers once all pixels are removed."""
        fills: list[Fill] = ["mean", "blur"] if len(self._seen) < MAX_WATCHED else []
        if fills or sample.label is not None:
            image = self.model.place(checked_images(sample.image[None], self.model))
            inputs = [image, *(filled(self.model, image, fill) for fill in fills)]
            logits = torch.cat([self.model(batch) for batch in inputs]).cpu().double()
            self.checks.add(self.model.probabilities(logits).numpy(), sample.label)


def _expected(seconds: float, count: int) -> str:
    text = f"Expected time: about {duration(seconds)} for {count:,} images."
    if seconds > _LONG_RUN and count > 200:
        return f"{text} For a first look, --images 200 takes a fair sample."
    return text
