"""A chapter's audits: computed and kept for a recording, or replayed from one."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from xaibook.experiments.audit import compute
from xaibook.experiments.plan import Plan
from xaibook.metrics.catalog import CURVED_METRICS
from xaibook.seeding import fingerprint
from xaibook.store.index import RowIndex
from xaibook.store.table import COLUMNS, CURVE_COLUMNS, Row, as_table, curve_points, options_text, row_key

_SAMPLE_COLUMNS = ["dataset", "options", "sample", "position", "available", "fingerprint"]


@dataclass
class LiveAudits:
    """Computes each plan, and keeps all that a recording of them needs."""

    device: str
    batch_size: int | None
    scheduler: str | None
    cache: Path | None
    earlier: list[RowIndex]
    rows: dict[tuple[Any, ...], Row] = field(default_factory=dict)
    samples: dict[tuple[str, str, str], tuple[int, int, str]] = field(default_factory=dict)
    with_curves: set[tuple[Any, ...]] = field(default_factory=set)
    precisions: set[str] = field(default_factory=set)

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
        """Return the audits' part of a manifest. Its `seeds` and `hardware` are sets, for studies to join."""
        rows = self.rows.values()
        contents: dict[str, list[str]] = {}
        for (dataset, _, _), (_, _, content) in sorted(self.samples.items()):
            contents.setdefault(dataset, []).append(content)
        carried = Counter(row["source"] for row in rows)
        return {
            "extends": [index.origin(carried[index.name]) for index in self.earlier if carried[index.name]],
            "seeds": {row["seed"] for row in rows},
            "hardware": {row["hardware"] for row in rows if row["hardware"]},
            "precision": ", ".join(sorted(self.precisions)) or "fp32",
            "weights": {row["model"]: row["weights"] for row in rows if row["hardware"]},
            "data": {
                dataset: {"samples": len(hashes), "fingerprint": fingerprint(*hashes)}
                for dataset, hashes in contents.items()
            },
            # Unlike run_seconds, this counts the rows that were resumed from the cache.
            "compute_seconds": round(sum(row["seconds"] for row in rows)),
        }

    def tables(self) -> dict[str, pd.DataFrame]:
        samples = [key + facts for key, facts in self.samples.items()]
        tables = {
            "scores": as_table(self.rows.values(), [*COLUMNS, "version"]),
            "samples": pd.DataFrame(samples, columns=_SAMPLE_COLUMNS),
        }
        # Curves would be most of a recording: it keeps those that were asked for, rounded.
        points = curve_points(row for key, row in self.rows.items() if key in self.with_curves)
        if not points.empty:
            tables["curves"] = points.assign(probability=[float(f"{p:.4g}") for p in points["probability"]])
        return tables


def replay_table(
    plan: Plan,
    curves: bool,
    index: RowIndex,
    trained: Mapping[str, object],
    lacks: Callable[[str], Exception],
) -> pd.DataFrame:
    """Look a plan's rows up, reading no model and no image. Raise `lacks(what)` rather than skip a row."""
    rows = []
    ids = _recorded_ids(plan, index.recording.tables["samples"], lacks)
    for model, source in plan.models.items():
        # A module could hold any weights, whatever it is called.
        known = isinstance(source, str) or source is trained.get(model)
        for blank in (row for sample in ids for row in plan.blank_rows(model, sample)):
            if not known or (row := index.get(blank)) is None:
                raise lacks(
                    "{metric} of {method} for {model} on sample {sample} of {dataset} (seed {seed}, "
                    "settings {settings}, version {version})".format_map(blank)
                )
            points = index.curves.get(row_key(row)) if curves else None
            if curves and not points and row["status"] == "ok" and row["metric"] in CURVED_METRICS:
                raise lacks(f"the {row['metric']} curves of {row['method']} for {model}")
            rows.append(row | (points or dict.fromkeys(CURVE_COLUMNS)))
    return as_table(rows, curves=curves)


def _recorded_ids(plan: Plan, samples: pd.DataFrame, lacks: Callable[[str], Exception]) -> list[str]:
    if plan.ids is not None:
        return plan.ids
    if plan.data:  # two parts of one data set have one name, so only their ids tell them apart
        return plan.data.ids[: plan.n]
    options = options_text(plan.options)
    samples = samples[(samples["dataset"] == plan.dataset) & (samples["options"] == options)]
    if samples.empty:
        raise lacks(f"the data set {plan.dataset} with options {options}")
    if samples["position"].min() < 0 or not samples["position"].is_unique:
        raise lacks(f"one order of {plan.dataset}, whose parts were audited under one name. Give `ids`")
    available = int(samples["available"].iloc[0])
    wanted = min(plan.n or available, available)
    first = samples[samples["position"] < wanted].sort_values("position")
    if len(first) < wanted:
        raise lacks(f"{wanted - len(first)} of the first {wanted} samples of {plan.dataset}")
    return list(first["sample"])
