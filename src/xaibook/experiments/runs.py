"""The two ways to answer a chapter's audits, trainings and studies: compute them, or replay them."""

import time
from functools import cached_property
from typing import Any

import pandas as pd

from xaibook.errors import InputError, XaibookError
from xaibook.experiments.audit import compute
from xaibook.experiments.parts import Resources
from xaibook.experiments.plan import Plan
from xaibook.experiments.studies import Outcome, Study, outcomes_for_recording, recorded_outcomes, run_cached
from xaibook.experiments.training import (
    Trained,
    Training,
    classifiers_for_recording,
    recorded_classifiers,
    train,
)
from xaibook.metrics.catalog import CURVED_METRICS
from xaibook.models.devices import choose_batch_size, choose_device
from xaibook.seeding import fingerprint
from xaibook.store import provenance
from xaibook.store.earlier import Earlier
from xaibook.store.recording import Recording
from xaibook.store.table import COLUMNS, CURVE_COLUMNS, KEY, Row, as_table, curve_points, options_text

Contents = tuple[dict[str, pd.DataFrame], dict[str, bytes]]  # a recording's tables and its other files
STUDY_BATCH = 16  # the least by default: the studies' networks and images are small
_SAMPLE_COLUMNS = ["dataset", "options", "sample", "position", "available", "fingerprint"]


def _rounded(probability: float) -> float:
    return float(f"{probability:.4g}")


class LiveRun:
    """Computes each plan, and keeps all that a recording of them needs."""

    def __init__(
        self,
        device: str,
        batch_size: int | None,
        scheduler: str | None = None,
        earlier: Earlier | None = None,
    ) -> None:
        self.device, self.batch_size, self.scheduler = device, batch_size, scheduler
        self.earlier = earlier
        self.hardware: set[str] = set()
        self.precisions: set[str] = set()
        self.started = time.perf_counter()
        self.commit = provenance.commit()
        self.rows: dict[tuple[Any, ...], Row] = {}
        self.samples: dict[tuple[str, str, str], Row] = {}
        self.weights: dict[str, str] = {}
        self.with_curves: set[tuple[Any, ...]] = set()
        self.classifiers: dict[str, Trained] = {}
        self.outcomes: dict[str, Outcome] = {}
        self.data_fingerprints: dict[str, str] = {}
        self.kept: set[str] = set()

    def study(self, study: Study, keep: bool) -> Outcome:
        if (key := study.key()) not in self.outcomes:
            resources = Resources(
                self.batch_size or max(STUDY_BATCH, choose_batch_size(self.device)),
                self.scheduler,
                self.device,
            )
            self.outcomes[key] = run_cached(
                study, choose_device(self.device), self.data_fingerprints, resources
            )
        self.hardware.update(self.outcomes[key].facts["hardware"].split("; "))
        if keep:
            self.kept.add(key)
        return self.outcomes[key]

    def train(self, training: Training, keep: bool) -> Trained:
        if training.name not in self.classifiers:
            self.classifiers[training.name] = train(training, self.device)
        if self.classifiers[training.name].training != training:
            raise InputError(
                f"Two classifiers are called {training.name}, so their rows would mix. Retitle one."
            )
        if keep:
            self.kept.add(training.name)
        return self.classifiers[training.name]

    def table(self, plan: Plan, curves: bool = False) -> pd.DataFrame:
        earlier = None if curves else self.earlier  # a recording rounds its curves, or lacks them
        result = compute(
            plan, device=self.device, batch_size=self.batch_size, scheduler=self.scheduler, earlier=earlier
        )
        self.hardware |= result.hardware
        self.precisions.add(plan.recipe.precision)
        rows = {tuple(row[column] for column in KEY): row for row in result.rows}
        self.rows |= rows
        if curves:
            self.with_curves.update(rows)
        self.weights |= result.weight_fingerprints
        for name, position in result.positions.items():
            key = (plan.dataset, options_text(plan.options), name)
            known = self.samples.get(key, {}).get("fingerprint", "")
            self.samples[key] = dict(zip(("dataset", "options", "sample"), key, strict=True)) | {
                "position": position,
                "available": result.available,
                "fingerprint": result.sample_fingerprints.get(name, known),
            }
        return as_table(result.rows, COLUMNS + CURVE_COLUMNS * curves)

    def manifest(self) -> dict[str, Any]:
        data: dict[str, list[str]] = {}
        for (dataset, _, _), sample in sorted(self.samples.items()):
            data.setdefault(dataset, []).append(sample["fingerprint"])
        return {
            "commit": self.commit,
            "extends": self.earlier.sources(self.rows.values()) if self.earlier else [],
            "seeds": sorted(
                {row["seed"] for row in self.rows.values()}
                | {each.study.seed for each in self.outcomes.values()}
            ),
            "libraries": provenance.libraries(),
            "hardware": "; ".join(sorted(self.hardware)),
            "precision": ", ".join(sorted(self.precisions)) or "fp32",
            "batch_size": choose_batch_size(self.device, self.batch_size),
            "weights": self.weights,
            "data": {
                name: {"samples": len(each), "fingerprint": fingerprint(*each)} for name, each in data.items()
            }
            | {name: {"fingerprint": each} for name, each in self.data_fingerprints.items()},
            "run_seconds": round(time.perf_counter() - self.started),
            # Unlike run_seconds, this counts the rows that were resumed from the cache.
            "compute_seconds": round(sum(row["seconds"] for row in self.rows.values())),
            "training_seconds": sum(each.facts["seconds"] for each in self.classifiers.values())
            + sum(each.facts["seconds"] for each in self.outcomes.values()),
        }

    def contents(self) -> Contents:
        tables = {
            "scores": as_table(self.rows.values(), [*COLUMNS, "version"]),
            "samples": pd.DataFrame(self.samples.values(), columns=_SAMPLE_COLUMNS),
        }
        # Curves would be most of a recording: it keeps those that were asked for, rounded.
        points = curve_points(row for key, row in self.rows.items() if key in self.with_curves)
        if not points.empty:
            tables["curves"] = points.assign(probability=points["probability"].map(_rounded))
        trainings, files = classifiers_for_recording(self.classifiers.values(), self.kept)
        studies, weights = outcomes_for_recording(self.outcomes, self.kept)
        return tables | trainings | studies, files | weights


class Replay:
    """Looks each plan's rows up. It loads no model and no data set, and never invents or skips a row."""

    def __init__(self, recording: Recording, command: str) -> None:
        self.recording, self.command = recording, command
        rows = recording.tables["scores"].to_dict("records")
        self.rows = {self._key(row): row for row in rows}
        self.classifiers = recorded_classifiers(recording)
        self.outcomes = recorded_outcomes(recording)
        # A study that names its labels is also answered by one that left them open and read those.
        current = [each for key, each in self.outcomes.items() if key == each.study.key()]
        self.outcomes = {each.repeatable().key(): each for each in current} | self.outcomes

    def study(self, study: Study, keep: bool) -> Outcome:
        if study.key() not in self.outcomes:
            raise self._lacks(f"the study {study.key()}")
        return self.outcomes[study.key()]

    def train(self, training: Training, keep: bool) -> Trained:
        found = self.classifiers.get(training.name)
        if found is None or found.training.as_json() != training.as_json():
            raise self._lacks(f"the classifier {training.name}, trained as {training.as_json()}")
        return found

    def table(self, plan: Plan, curves: bool = False) -> pd.DataFrame:
        rows, ids = [], self._ids(plan)
        for subject in plan.subjects:
            # A module could hold any weights, whatever it is called.
            known = isinstance(subject.source, str) or subject.source is self.classifiers.get(subject.name)
            for name in ids:
                for cell in plan.recipe.cells:
                    key = self._key(plan.blank_row(subject, cell, name))
                    if key not in self.rows or not known:
                        raise self._lacks(
                            f"{cell.metric.name} of {cell.method.name} for {subject.name} on sample {name} "
                            f"of {plan.dataset} (seed {plan.recipe.seed}, settings {cell.settings}, "
                            f"version {cell.version})"
                        )
                    rows.append(self.rows[key])
        return as_table(self._with_curves(rows) if curves else rows, COLUMNS + CURVE_COLUMNS * curves)

    def manifest(self) -> dict[str, Any]:
        return self.recording.manifest

    def contents(self) -> Contents:
        return self.recording.tables, self.recording.files

    @cached_property
    def _curves(self) -> dict[Any, Row]:
        stored = self.recording.tables.get("curves", curve_points([]))
        x, y = stored["fraction"].to_numpy(), stored["probability"].to_numpy()
        return {
            key: {"fractions": x[points].tolist(), "curve": y[points].tolist()}
            for key, points in stored.groupby(KEY).indices.items()
        }

    def _with_curves(self, rows: list[Row]) -> list[Row]:
        curved = []
        for row in rows:
            points = self._curves.get(tuple(row[each] for each in KEY))
            if points is None and row["status"] == "ok" and row["metric"] in CURVED_METRICS:
                raise self._lacks(f"the {row['metric']} curves of {row['method']} for {row['model']}")
            curved.append(row | (points or dict.fromkeys(CURVE_COLUMNS)))
        return curved

    def _ids(self, plan: Plan) -> list[str]:
        if plan.ids is not None:
            return plan.ids
        samples = self.recording.tables["samples"]
        samples = samples[
            (samples["dataset"] == plan.dataset) & (samples["options"] == options_text(plan.options))
        ]
        if samples.empty:
            raise self._lacks(f"the data set {plan.dataset} with options {options_text(plan.options)}")
        available = int(samples["available"].iloc[0])
        wanted = min(plan.n or available, available)
        first = samples[samples["position"] < wanted].sort_values("position")
        if len(first) < wanted:
            raise self._lacks(f"{wanted - len(first)} of the first {wanted} samples of {plan.dataset}")
        return list(first["sample"])

    def _lacks(self, what: str) -> XaibookError:
        return XaibookError(f"The recorded results lack {what}. To compute it, run `{self.command}`.")

    @staticmethod
    def _key(row: Row) -> tuple[Any, ...]:
        return tuple(row[column] for column in [*KEY, "version"])
