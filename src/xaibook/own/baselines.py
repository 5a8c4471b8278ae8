"""The benchmark's protocol for one checkpoint, and its baselines: carried from the recording, or computed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pandas as pd

from xaibook import paths
from xaibook.datasets.catalog import load_dataset
from xaibook.datasets.sample import Dataset
from xaibook.errors import DataMissing
from xaibook.experiments.plan import Plan, Targets, sparse_plan
from xaibook.models.model import Model
from xaibook.report.leaderboard import CHAPTER, DATA, MEASURES, Measure, baseline_rows
from xaibook.store.index import RowIndex
from xaibook.store.recording import read_intact

PACKAGED_BASELINES = ("grad_cam", "random", "centre")  # two photos rank nothing, so these are enough


class Photos(NamedTuple):
    dataset: Dataset  # in the recorded order
    targets: Targets

    @property
    def are_packaged(self) -> bool:
        return self.dataset.name != DATA


@dataclass(frozen=True)
class Baselines:
    """The recording of the benchmark, which defines the protocol."""

    index: RowIndex
    rows: pd.DataFrame

    @classmethod
    def recorded(cls) -> "Baselines":
        recording = read_intact(paths.results_dir() / CHAPTER)
        rows = baseline_rows(recording)
        tables = recording.tables | {"scores": rows}
        return cls(RowIndex(replace(recording, tables=tables), CHAPTER), rows)

    @property
    def parameters(self) -> dict[str, Any]:
        return self.index.recording.manifest["parameters"]

    def recorded_name(self, name: str, model: Model) -> str:
        """Return the name under which a checkpoint's weights were recorded, or else `name`."""
        weights = self.index.recording.manifest["weights"]
        if name in weights:
            return name
        return {value: known for known, value in weights.items()}.get(model.fingerprint(), name)

    def photos(self, n: int | None) -> Photos:
        """Return the first `n` of the recorded photos, or the packaged ones if DUTS is not on hand."""
        try:
            dataset = load_dataset(DATA)
        except DataMissing:
            return Photos(load_dataset("scenes")[:n], "present")
        samples = self.index.recording.tables["samples"].query("dataset == @DATA").sort_values("position")
        ids = samples.loc[samples["sample"].isin(dataset.ids), "sample"]
        return Photos(dataset.only(list(ids))[: n or self.parameters["n_removal"]], "label")

    def protocol(self, model: str, photos: Photos) -> pd.DataFrame:
        """Return a row for each baseline and measure, with `n`, the number of the first photos that it has.

        A checkpoint that was never recorded follows the first that has every measure.
        """
        known = model in set(self.rows["model"]) and not photos.are_packaged
        rows = self.rows[self.rows["model"] == (model if known else self.parameters["removal_backbones"][0])]
        if photos.are_packaged:
            rows = rows[rows["method"].isin(PACKAGED_BASELINES)]
        counts = rows.groupby(["method", "metric", "settings"], sort=False).size()
        return counts.clip(upper=len(photos.dataset)).rename("n").reset_index()

    def plans(self, name: str, model: Model, photos: Photos) -> Iterator[Plan]:
        """Yield the audits that give a checkpoint's baselines, one for each number of photos."""
        for n, cells in self.protocol(name, photos).groupby("n"):
            wanted = cells[["method", "metric", "settings"]].to_numpy()
            yield sparse_plan((name, model), wanted, photos.dataset, n, targets=photos.targets)

    def measures(self, model: str, photos: Photos) -> dict[int, list[Measure]]:
        """Group the measures that a checkpoint's baselines have by their number of photos."""
        cells = self.protocol(model, photos)
        groups: dict[int, list[Measure]] = {}
        for measure in MEASURES:
            if len(counts := measure.rows(cells)["n"]):
                groups.setdefault(int(counts.max()), []).append(measure)
        return groups

    def why_computed(self, name: str, model: Model, photos: Photos) -> str:
        """Say why some of a checkpoint's baselines cannot be carried, or return "" if all can."""
        recording = self.index.recording
        if photos.are_packaged:
            return "the packaged photos have no recorded rows"
        if name not in set(self.rows["model"]):
            return f"it was not recorded, unlike {', '.join(self.rows['model'].unique())}"
        if model.fingerprint() != recording.manifest["weights"][name]:
            return "its weights or layers differ from the recorded ones"
        samples = recording.tables["samples"].query("dataset == @DATA")
        recorded = dict(zip(samples["sample"], samples["fingerprint"], strict=True))
        if other := [photo.id for photo in photos.dataset if photo.fingerprint() != recorded[photo.id]]:
            return f"{len(other):,} of the photos differ from the recorded copies, such as {other[0]}"
        blanks = (plan.blank_rows(name, photos.dataset.ids[0]) for plan in self.plans(name, model, photos))
        if not all(self.index.get(row) for rows in blanks for row in rows):
            return "a method or a metric has changed since they were recorded"
        return ""
