"""The two ways to answer a chapter's audits and studies: compute them, or replay them."""

import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd

from xaibook import paths
from xaibook.errors import InputError, XaibookError
from xaibook.experiments.audit import compute
from xaibook.experiments.context import BATCH, Context
from xaibook.experiments.plan import Plan
from xaibook.experiments.studies import Outcome, Study, Tables, recorded_outcomes
from xaibook.metrics.catalog import CURVED_METRICS
from xaibook.models.devices import choose_batch_size, choose_device
from xaibook.seeding import fingerprint
from xaibook.store.index import RowIndex
from xaibook.store.recording import Recording, commit, libraries
from xaibook.store.studies import StoredStudy, from_recording, kind_of, to_recording
from xaibook.store.table import COLUMNS, CURVE_COLUMNS, Row, as_table, curve_points, options_text, row_key

Contents = tuple[Tables, dict[str, bytes]]  # a recording's tables and its other files
_SAMPLE_COLUMNS = ["dataset", "options", "sample", "position", "available", "fingerprint"]


class LiveRun:
    """Computes each plan and study, and keeps all that a recording of them needs."""

    def __init__(
        self,
        device: str,
        batch_size: int | None,
        scheduler: str | None = None,
        earlier: Mapping[str, Recording] | None = None,
    ) -> None:
        self.device = device
        self.batch_size = batch_size
        self.scheduler = scheduler
        self.earlier = [RowIndex(recording, name) for name, recording in (earlier or {}).items()]
        self.cache = paths.cache_dir()
        self.started = time.perf_counter()
        self.commit = commit()
        self.rows: dict[tuple[Any, ...], Row] = {}
        self.samples: dict[tuple[str, str, str], tuple[int, int, str]] = {}
        self.with_curves: set[tuple[Any, ...]] = set()
        self.precisions: set[str] = set()
        self.outcomes: dict[str, Outcome] = {}
        self.kept: set[str] = set()

    @cached_property
    def context(self) -> Context:
        """Made on first use: an audit on a cluster may name a device that this machine lacks."""
        # The studies' networks and images are small, so by default their batches are larger than an audit's.
        max_batch = self.batch_size or max(BATCH, choose_batch_size(self.device))
        earlier = {key: outcome for key, (_, outcome) in self._recorded.items()}
        device = choose_device(self.device)
        return Context(device, max_batch, self.scheduler, self.device, self.cache, earlier=earlier)

    @cached_property
    def _recorded(self) -> dict[str, tuple[str, Outcome]]:
        """The earlier recordings' studies by key, each with its chapter. One with weights comes first."""
        studies: dict[str, tuple[str, Outcome]] = {}
        for index in self.earlier:
            for key, outcome in recorded_outcomes(index.recording).items():
                if outcome.weights is not None or key not in studies or studies[key][1].weights is None:
                    studies[key] = index.name, outcome
        return studies

    def study(self, study: Study, keep: bool) -> Outcome:
        key = study.key()
        label = study.label()
        if any(known.study.label() == label for other, known in self.outcomes.items() if other != key):
            raise InputError(f"Two classifiers are called {label}, so their rows would mix. Retitle one.")
        name = self.context.cache_name(study) or object()  # it changes if a notebook's code is edited
        self.outcomes[key] = self.context.remember(key, name, lambda: self.context.outcome(study))
        if keep:
            self.kept.add(key)
        return self.outcomes[key]

    def table(self, plan: Plan, curves: bool = False) -> pd.DataFrame:
        dataset = plan.load_data()
        earlier = [] if curves else self.earlier  # a recording rounds its curves, or lacks them
        plan = replace(plan, data=dataset)
        rows = compute(plan, self.device, self.batch_size, self.scheduler, cache=self.cache, earlier=earlier)
        self.rows |= {row_key(row): row for row in rows}
        self.with_curves.update(map(row_key, rows) if curves else [])
        self.precisions.add(plan.precision)
        positions = {sample: position for position, sample in enumerate(dataset.ids)}
        options = options_text(plan.options)
        for sample, content in {row["sample"]: row["content"] for row in rows}.items():
            key = plan.dataset, options, sample
            position, _, known = self.samples.get(key, (positions[sample], 0, ""))
            # Two parts of one data set may place a sample differently, which leaves it no position.
            self.samples[key] = (
                position if position == positions[sample] else -1,
                len(dataset),
                content or known,
            )
        return as_table(rows, curves=curves)

    def manifest(self) -> dict[str, Any]:
        rows = self.rows.values()
        facts = [outcome.facts for outcome in self.outcomes.values()]
        studies = [outcome.study for key, outcome in self.outcomes.items() if kind_of(key) != "training"]
        seeds = {row["seed"] for row in rows} | {study.seed for study in studies}  # a training names its own
        machines = {machine for run in (*rows, *facts) for machine in run["hardware"].split("; ") if machine}
        carried = Counter(row["source"] for row in rows)
        taken = Counter(name for key, (name, x) in self._recorded.items() if self.outcomes.get(key) is x)
        sources = [index for index in self.earlier if carried[index.name] or taken[index.name]]
        contents: dict[str, list[str]] = {}
        for (dataset, _, _), (_, _, content) in sorted(self.samples.items()):
            contents.setdefault(dataset, []).append(content)
        data = {name: {"samples": len(x), "fingerprint": fingerprint(*x)} for name, x in contents.items()}
        data |= {name: {"fingerprint": x} for run in facts for name, x in run.get("data", {}).items()}
        return {
            "commit": self.commit,
            "extends": [index.origin(carried[index.name], taken[index.name]) for index in sources],
            "seeds": sorted(seeds),
            "libraries": libraries(),
            "hardware": "; ".join(sorted(machines)),
            "precision": ", ".join(sorted(self.precisions)) or "fp32",
            "batch_size": choose_batch_size(self.device, self.batch_size),
            "weights": {row["model"]: row["weights"] for row in rows if row["hardware"]},
            "data": data,
            "run_seconds": round(time.perf_counter() - self.started),
            # Unlike run_seconds, these count what was resumed from the cache.
            "compute_seconds": round(sum(row["seconds"] for row in rows)),
            "training_seconds": sum(run["seconds"] for run in facts),
        }

    def contents(self) -> Contents:
        samples = [key + facts for key, facts in self.samples.items()]
        tables = {
            "scores": as_table(self.rows.values(), [*COLUMNS, "version"]),
            "samples": pd.DataFrame(samples, columns=_SAMPLE_COLUMNS),
        }
        # Curves would be most of a recording: it keeps those that were asked for, rounded.
        points = curve_points(row for key, row in self.rows.items() if key in self.with_curves)
        if not points.empty:
            tables["curves"] = points.assign(probability=[float(f"{p:.4g}") for p in points["probability"]])
        studies = {
            key: StoredStudy(outcome.tables, outcome.facts, outcome.weights if key in self.kept else None)
            for key, outcome in self.outcomes.items()
        }
        study_tables, files = to_recording(studies)
        return tables | study_tables, files


class Replay:
    """Looks each plan and study up. It loads no model and no data set, and never invents or skips a row."""

    def __init__(self, recording: Recording, command: str) -> None:
        self.recording = recording
        self.command = command
        self.index = RowIndex(recording)
        self.studies = from_recording(recording)
        self.outcomes: dict[str, Outcome] = {}

    def study(self, study: Study, keep: bool) -> Outcome:
        key = study.key() if study.key() in self.studies else self._left_open(study)
        if key not in self.outcomes:
            self.outcomes[key] = study.outcome_class(*self.studies[key], study.from_key(key))
        return self.outcomes[key]

    def table(self, plan: Plan, curves: bool = False) -> pd.DataFrame:
        rows = []
        ids = self._ids(plan)
        trained = {outcome.study.label(): outcome for outcome in self.outcomes.values()}
        for model, source in plan.models.items():
            # A module could hold any weights, whatever it is called.
            known = isinstance(source, str) or source is trained.get(model)
            for blank in (row for sample in ids for row in plan.blank_rows(model, sample)):
                if not known or (row := self.index.get(blank)) is None:
                    raise self._lacks(
                        "{metric} of {method} for {model} on sample {sample} of {dataset} (seed {seed}, "
                        "settings {settings}, version {version})".format_map(blank)
                    )
                points = self.index.curves.get(row_key(row)) if curves else None
                if curves and not points and row["status"] == "ok" and row["metric"] in CURVED_METRICS:
                    raise self._lacks(f"the {row['metric']} curves of {row['method']} for {model}")
                rows.append(row | (points or dict.fromkeys(CURVE_COLUMNS)))
        return as_table(rows, curves=curves)

    def manifest(self) -> dict[str, Any]:
        return self.recording.manifest

    def contents(self) -> Contents:
        return self.recording.tables, self.recording.files

    def _ids(self, plan: Plan) -> list[str]:
        if plan.ids is not None:
            return plan.ids
        if plan.data:  # two parts of one data set have one name, so only their ids tell them apart
            return plan.data.ids[: plan.n]
        options = options_text(plan.options)
        samples = self.recording.tables["samples"]
        samples = samples[(samples["dataset"] == plan.dataset) & (samples["options"] == options)]
        if samples.empty:
            raise self._lacks(f"the data set {plan.dataset} with options {options}")
        if samples["position"].min() < 0 or not samples["position"].is_unique:
            raise self._lacks(
                f"one order of {plan.dataset}, whose parts were audited under one name. Give `ids`"
            )
        available = int(samples["available"].iloc[0])
        wanted = min(plan.n or available, available)
        first = samples[samples["position"] < wanted].sort_values("position")
        if len(first) < wanted:
            raise self._lacks(f"{wanted - len(first)} of the first {wanted} samples of {plan.dataset}")
        return list(first["sample"])

    def _left_open(self, study: Study) -> str:
        """Find a recorded study that left a choice to its data set, and got what `study` asks for."""
        for key, stored in self.studies.items():
            if kind_of(key) == study.kind:
                recorded = study.from_key(key)
                if recorded.key() == key and recorded.pinned(stored.facts).key() == study.key():
                    return key
        raise self._lacks(f"the {study.kind} study {study.key()}")

    def _lacks(self, what: str) -> XaibookError:
        return XaibookError(f"The recorded results lack {what}. To compute it, run `{self.command}`.")
