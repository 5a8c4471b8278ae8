"""The two ways to answer a chapter's audits and studies: compute them, or replay them."""

import time
from functools import cached_property
from typing import Any

import pandas as pd

from xaibook.errors import InputError, XaibookError
from xaibook.experiments.audit import compute
from xaibook.experiments.context import BATCH, Context
from xaibook.experiments.plan import Plan
from xaibook.experiments.studies import Outcome, Study
from xaibook.metrics.catalog import CURVED_METRICS
from xaibook.models.devices import choose_batch_size, choose_device
from xaibook.seeding import fingerprint
from xaibook.store import provenance
from xaibook.store.earlier import Earlier
from xaibook.store.recording import Recording
from xaibook.store.studies import StoredStudy, from_recording, kind_of, to_recording
from xaibook.store.table import COLUMNS, CURVE_COLUMNS, KEY, Row, as_table, curve_points, options_text

Contents = tuple[dict[str, pd.DataFrame], dict[str, bytes]]  # a recording's tables and its other files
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
        self.outcomes: dict[str, Outcome] = {}
        self.kept: set[str] = set()
        # The studies' networks and images are small, so by default their batches are larger than an audit's.
        max_batch = batch_size or max(BATCH, choose_batch_size(device))
        self.context = Context(choose_device(device), max_batch, scheduler, device)

    def study(self, study: Study, keep: bool) -> Outcome:
        key = study.key()
        if any(
            known.study.label() == study.label() for other, known in self.outcomes.items() if other != key
        ):
            raise InputError(
                f"Two classifiers are called {study.label()}, so their rows would mix. Retitle one."
            )
        self.outcomes[key] = self.context.remember(
            key, self.context.cache_name(study) or object(), lambda: self.context.outcome(study)
        )
        self.hardware.update(self.outcomes[key].facts["hardware"].split("; "))
        if keep:
            self.kept.add(key)
        return self.outcomes[key]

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
                | {outcome.study.seed for outcome in self.outcomes.values()}
            ),
            "libraries": provenance.libraries(),
            "hardware": "; ".join(sorted(self.hardware)),
            "precision": ", ".join(sorted(self.precisions)) or "fp32",
            "batch_size": choose_batch_size(self.device, self.batch_size),
            "weights": self.weights,
            "data": {
                name: {"samples": len(each), "fingerprint": fingerprint(*each)} for name, each in data.items()
            }
            | {
                name: {"fingerprint": value}
                for outcome in self.outcomes.values()
                for name, value in outcome.facts["data"].items()
            },
            "run_seconds": round(time.perf_counter() - self.started),
            # Unlike run_seconds, this counts the rows that were resumed from the cache.
            "compute_seconds": round(sum(row["seconds"] for row in self.rows.values())),
            "training_seconds": sum(outcome.facts["seconds"] for outcome in self.outcomes.values()),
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
        study_tables, files = to_recording(
            {
                key: StoredStudy(outcome.tables, outcome.facts, outcome.weights if key in self.kept else None)
                for key, outcome in self.outcomes.items()
            }
        )
        return tables | study_tables, files


class Replay:
    """Looks each plan's rows up. It loads no model and no data set, and never invents or skips a row."""

    def __init__(self, recording: Recording, command: str) -> None:
        self.recording, self.command = recording, command
        rows = recording.tables["scores"].to_dict("records")
        self.rows = {self._key(row): row for row in rows}
        self.studies = from_recording(recording)
        self.outcomes: dict[str, Outcome] = {}

    def study(self, study: Study, keep: bool) -> Outcome:
        key = study.key() if study.key() in self.studies else self._left_open(study)
        if key not in self.outcomes:
            self.outcomes[key] = study.outcome_class(*self.studies[key], study.from_key(key))
        return self.outcomes[key]

    def _left_open(self, study: Study) -> str:
        """Find a recorded study that left a choice to its data set, and got what `study` asks for."""
        for key, stored in self.studies.items():
            if kind_of(key) == study.kind:
                recorded = study.from_key(key)
                if recorded.key() == key and recorded.pinned(stored.facts).key() == study.key():
                    return key
        raise self._lacks(f"the {study.kind} study {study.key()}")

    def table(self, plan: Plan, curves: bool = False) -> pd.DataFrame:
        rows, ids = [], self._ids(plan)
        for subject in plan.subjects:
            # A module could hold any weights, whatever it is called.
            known = isinstance(subject.source, str) or any(
                subject.source is outcome for outcome in self.outcomes.values()
            )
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
