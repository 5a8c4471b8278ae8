"""Check a recording: its checksums, and a random sample of its rows computed afresh."""

import json
import random
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from xaibook.datasets.catalog import load_dataset
from xaibook.datasets.sample import Dataset
from xaibook.errors import DataMissing, InputError, WeightsUnavailable
from xaibook.experiments.audit import compute
from xaibook.experiments.checks import TOLERANCE, Checks, compare, suspect_cells
from xaibook.experiments.context import Recheck
from xaibook.experiments.plan import sparse_plan
from xaibook.experiments.studies import STUDIES, Outcome, recorded_outcomes
from xaibook.experiments.training import Trained
from xaibook.explainers.catalog import CONTROLS, METHODS, MethodEntry
from xaibook.metrics.catalog import MACHINE_METRICS, METRICS, MetricEntry
from xaibook.models.devices import choose_device
from xaibook.store.recording import Recording, paper_recordings
from xaibook.store.studies import from_recording, kind_of
from xaibook.store.table import COLUMNS, KEY, as_table, decode_settings, options_text
from xaibook.user_code import no_imports

CELL = ["dataset", "model", "method", "metric", "settings", "seed"]
COSTLY_SHARE = 5  # methods of many passes get one image in this many
OTHER_COPY_FACTOR = 4  # a comparison of means needs more images than one of rows
# For a metric that notices pixels that swap ranks. A control's ranks do not move, and its rows still hold
# such a metric to the usual tolerance.
UNSTEADY_TOLERANCE = 0.15


@no_imports()
def verify(recording: Recording, *, photos: int = 5, seed: int = 0, device: str = "auto") -> Checks:
    """Recompute every row of `photos` random images for each model and data set, bypassing the cache."""
    checks = Checks(sizes=recording.tables["scores"].groupby(CELL).size().to_dict())
    for name in recording.altered():
        checks.problems.append(f"{name} fails its checksum: it was altered after the run.")
    outcomes = _with_shared_weights(recording)
    context = Recheck(choose_device(device), recorded=outcomes, count=photos, draws=random.Random(seed))
    _recheck_audits(recording, context, checks)
    _recheck_studies(recording, context, checks)
    if not checks.rows and not checks.problems:
        raise DataMissing(" ".join(["Nothing could be recomputed.", *checks.notes]))
    return checks


def _recheck_audits(recording: Recording, context: Recheck, checks: Checks) -> None:
    draws = context.draws
    classifiers = {
        trained.name: trained for trained in context.recorded.values() if isinstance(trained, Trained)
    }
    unkept = {name for name, trained in classifiers.items() if not trained.has_weights}
    if unkept:
        checks.notes.append(
            f"Not checked: {len(unkept)} of the {len(classifiers)} trained models (weights not kept)."
        )
    for dataset, rows, fingerprints in _datasets_on_hand(recording, checks):
        probe = draws.sample(sorted(fingerprints), min(context.count, len(fingerprints)))
        same_copy = all(dataset.read(name).fingerprint() == fingerprints[name] for name in probe)
        if not same_copy:
            checks.notes.append(f"{dataset.name}: this copy has another fingerprint, so means are compared.")
        count = context.count if same_copy else context.count * OTHER_COPY_FACTOR
        for model, group, ids in _draw(rows[~rows["model"].isin(unkept)], count, draws):
            label = f"{dataset.name}, {model}"
            source = classifiers.get(model, model)
            recompute = partial(_recompute, source, dataset, str(context.device), recording, checks)
            try:
                pairs = _audit_pairs(recompute(group[group["sample"].isin(ids)]), fingerprints)
            except WeightsUnavailable as error:
                checks.notes.append(f"{label}: not checked. {error}")
                continue
            if not same_copy:
                methods = pairs.loc[pairs["cell"].isin(suspect_cells(pairs)), "method"]
                suspects = group[group["method"].isin(methods)]
                rest = sorted(set(suspects.loc[suspects["status"] == "ok", "sample"]) - set(ids))
                if more := draws.sample(rest, min(count, len(rest))):
                    further = _audit_pairs(recompute(suspects[suspects["sample"].isin(more)]), fingerprints)
                    pairs = pd.concat([pairs, further], ignore_index=True)
            compare(label, pairs, checks)


def _recheck_studies(recording: Recording, context: Recheck, checks: Checks) -> None:
    unchecked = Counter[str]()
    # A training has no rows to recompute: its audits check its weights.
    studies = {key: study for key, study in from_recording(recording).items() if kind_of(key) != "training"}
    for key, stored in studies.items():
        checks.sizes |= {(key, title): len(table) for title, table in stored.tables.items()}
        if kind_of(key) not in STUDIES:
            unchecked[f"No module of xaibook/papers defines the kind {kind_of(key)}."] += 1
            continue
        outcome = context.recorded[key]
        label = outcome.study.label()
        if key != outcome.study.key():
            checks.problems.append(f"{label} was recorded by another version of its code.")
            continue
        try:
            fresh = context.fresh_rows(outcome.study)
            same_copy = context.has_data_of(outcome)
        except (DataMissing, WeightsUnavailable) as error:
            unchecked[str(error)] += 1
            continue
        if not same_copy:
            checks.notes.append(f"{label}: this copy has another fingerprint, so means are compared.")
        for title, rows in fresh.items():
            pairs = _study_pairs((key, title), outcome.tables[title], rows, same_copy)
            if pairs.empty:
                checks.undecided.add((key, title))
            else:
                compare(f"{label}, {title}", pairs, checks)
    for reason, count in unchecked.items():
        checks.notes.append(f"Not checked: {count} of the {len(studies)} studies. {reason}")


def _audit_pairs(rows: pd.DataFrame, fingerprints: Mapping[str, str]) -> pd.DataFrame:
    """Turn an audit's recorded and fresh rows into the pairs that `compare` takes."""
    same_data = rows["fingerprint"] == rows["sample"].map(fingerprints)
    mismatch = pd.Series("", rows.index)
    for column in ("version", "target", "status"):
        then, now = (rows[name].map(str) for name in (column, f"{column}_now"))
        differs = (then != now) & (same_data | (column == "status"))
        mismatch = mismatch.mask(differs, f"{column} recorded " + then + ", now " + now)
    failed = rows["status_now"] == "failed"
    regrouped = rows["metric"].isin(_unsteady(METRICS)) & ~rows["method"].isin(CONTROLS)
    tolerance = pd.Series(np.where(regrouped, UNSTEADY_TOLERANCE, TOLERANCE), rows.index)
    measure = rows["method"] + ", " + rows["metric"] + " " + rows["settings"]
    return rows[["method"]].assign(
        cell=list(rows[CELL].itertuples(index=False, name=None)),
        measure=measure,
        row=measure + ", sample " + rows["sample"],
        recorded=rows["value"],
        fresh=rows["value_now"],
        tolerance=tolerance.mask(rows["method"].isin(_unsteady(METHODS))),
        mismatch=mismatch.mask(failed, rows["detail_now"]),
        same_data=same_data | failed,  # an error is one on any copy
    )


def _unsteady(catalogue: Mapping[str, MethodEntry | MetricEntry]) -> list[str]:
    return [name for name, entry in catalogue.items() if entry.unsteady]


def _study_pairs(
    cell: Hashable, recorded: pd.DataFrame, fresh: pd.DataFrame, same_data: bool
) -> pd.DataFrame:
    """Match a study's rows by every column that holds no floats, and pair each of their floats."""
    measures = list(fresh.select_dtypes("floating"))
    names = [column for column in fresh if column not in measures]
    rows = fresh.merge(recorded, how="left", on=names, suffixes=("_now", ""), indicator=True)
    if not same_data:
        rows = rows[rows["_merge"] == "both"]
    pairs = [
        {
            "cell": cell,
            "measure": measure,
            "row": str({name: row[name] for name in names}),
            "recorded": row.get(measure, np.nan),
            "fresh": row.get(f"{measure}_now", np.nan),
            "mismatch": "" if row["_merge"] == "both" else "no such row was recorded",
        }
        for row in rows.to_dict("records")
        for measure in measures or [""]
    ]
    return pd.DataFrame(pairs).assign(tolerance=TOLERANCE, same_data=same_data)


def _with_shared_weights(recording: Recording) -> dict[str, Outcome]:
    """Return its studies. A paper's two chapters share some, and only one of them keeps the weights."""
    outcomes = recorded_outcomes(recording)
    chapter = recording.manifest.get("chapter", "")
    for other in paper_recordings(chapter, apart_from=chapter).values() if outcomes else ():
        for key, twin in from_recording(other).items():
            # Equal facts hold the same time and history, and so mean the very same run.
            if key in outcomes and outcomes[key].weights is None and outcomes[key].facts == twin.facts:
                outcomes[key] = replace(outcomes[key], weights=twin.weights)
    return outcomes


def _datasets_on_hand(
    recording: Recording, checks: Checks
) -> Iterator[tuple[Dataset, pd.DataFrame, dict[str, str]]]:
    if (scores := recording.tables["scores"]).empty:
        return
    # A cost belongs to its machine, and these statuses say nothing of the code.
    scores = scores[
        ~scores["status"].isin(["unavailable", "failed"]) & ~scores["metric"].isin(MACHINE_METRICS)
    ]
    if (attacked := scores["metric"] == "under_attack").any():
        checks.notes.append(f"Not checked: {attacked.sum():,} rows of attacks, which amplify rounding.")
        scores = scores[~attacked]
    options = scores["settings"].map(lambda text: options_text(decode_settings(text, "data")))
    for (name, text), samples in recording.tables["samples"].groupby(["dataset", "options"]):
        try:
            dataset = load_dataset(name, **json.loads(text))
        except (DataMissing, InputError) as error:
            checks.notes.append(f"{name}: not checked. {error}")
            continue
        on_hand = samples[samples["sample"].isin(dataset.ids)]
        if absent := len(samples) - len(on_hand):
            checks.notes.append(
                f"{name}: {absent} of the {len(samples)} recorded images are not in this copy."
            )
        rows = scores[
            (scores["dataset"] == name) & (options == text) & scores["sample"].isin(on_hand["sample"])
        ]
        yield dataset, rows, dict(zip(on_hand["sample"], on_hand["fingerprint"], strict=True))


def _draw(
    rows: pd.DataFrame, count: int, draws: random.Random
) -> Iterator[tuple[str, pd.DataFrame, list[str]]]:
    """Yield each model's rows that can be computed together, and a sample of their images."""
    costly = rows["method"].map(lambda name: name in METHODS and METHODS[name].costly)
    rule = rows["settings"].map(lambda text: json.loads(text).get("targets", "predicted"))
    for (model, _, _, is_costly), group in rows.assign(rule=rule).groupby(["model", "seed", "rule", costly]):
        scored = sorted(group.loc[group["status"] == "ok", "sample"].unique())
        chosen = draws.sample(scored, min(max(1, count // COSTLY_SHARE) if is_costly else count, len(scored)))
        if chosen:
            yield model, group, chosen


def _recompute(
    source: str | Trained,
    dataset: Dataset,
    device: str,
    recording: Recording,
    checks: Checks,
    rows: pd.DataFrame,
) -> pd.DataFrame:
    """Return the recorded rows, with the fresh columns beside them as `value_now` and so on."""
    model, seed, rule = rows[["model", "seed", "rule"]].iloc[0]
    ids = list(rows["sample"].unique())
    # Only the pairs that were recorded: a costly metric may have been run on some methods alone.
    recorded = rows[["method", "metric", "settings"]].drop_duplicates().to_numpy()
    computed = compute(sparse_plan(source, recorded, dataset, ids=ids, targets=rule, seed=seed), device)
    if (first := computed[0])["status"] == "unavailable":
        raise WeightsUnavailable(first["detail"])
    if first["weights"] != recording.manifest["weights"].get(model):
        checks.notes.append(
            f"{model}: its fingerprint (weights and structure) differs from the recorded one."
        )
    fresh = as_table(computed, [*COLUMNS, "version"])
    pairs = rows.merge(fresh, how="left", on=KEY, suffixes=("", "_now"))
    return pairs.assign(
        fingerprint=pairs["sample"].map({row["sample"]: row["content"] or None for row in computed})
    )
