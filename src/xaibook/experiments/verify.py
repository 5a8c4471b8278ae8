"""Check a recording: its checksums, and a random sample of its rows computed afresh."""

import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from xaibook.datasets.catalog import load_dataset
from xaibook.datasets.sample import Dataset
from xaibook.errors import DataMissing, InputError, WeightsUnavailable, XaibookError
from xaibook.experiments.grid import compute
from xaibook.experiments.plan import make_plan
from xaibook.experiments.recording import Recording, paper_recordings
from xaibook.experiments.studies import Outcome, recorded_outcomes, short_id
from xaibook.experiments.table import COLUMNS, KEY, as_table, decode_settings, options_text
from xaibook.experiments.training import Trained, recorded_classifiers
from xaibook.explainers.catalog import CONTROLS, METHODS
from xaibook.metrics.catalog import MACHINE_METRICS
from xaibook.models.devices import choose_device

# On one score, or as a share of one above 1. Rounding can flip a ReLU that sits at zero, which moves a
# gradient map far more than itself.
TOLERANCE = 5e-3
# Faithfulness Estimate removes each group of ranks alone, so pixels that swap ranks change its inputs.
# A control's ranks do not move, and its rows still hold the metric to the usual tolerance.
ESTIMATE_TOLERANCE = 0.15
# Its rules divide by sums near zero, which amplifies rounding. So its values are compared as means.
UNSTEADY = ["chefer_lrp"]
MEAN_MARGIN = 0.05  # on a mean, for those and for another copy of the photos
COSTLY_SHARE = 5  # methods of many passes get one photo in this many
OTHER_COPY_FACTOR = 4  # a comparison of means needs more photos than one of rows


@dataclass
class Checks:
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    rows: int = 0


def verify(recording: Recording, *, photos: int = 5, seed: int = 0, device: str = "auto") -> Checks:
    """Recompute every row of `photos` random photos for each model and data set, bypassing the cache."""
    checks = Checks()
    for name in recording.altered():
        checks.problems.append(f"{name} fails its checksum: it was altered after the run.")
    draws, classifiers = random.Random(seed), recorded_classifiers(recording)
    unkept = {name for name, each in classifiers.items() if not each.has_weights}
    if unkept:
        checks.notes.append(
            f"Not checked: {len(unkept)} of the {len(classifiers)} trained models (weights not kept)."
        )
    for dataset, rows, prints in _datasets_on_hand(recording, checks):
        probe = draws.sample(sorted(prints), min(photos, len(prints)))
        same_copy = all(dataset.read(name).fingerprint() == prints[name] for name in probe)
        if not same_copy:
            checks.notes.append(f"{dataset.name}: this copy has another fingerprint, so means are compared.")
        count = photos if same_copy else photos * OTHER_COPY_FACTOR
        for model, group in _draw(rows[~rows["model"].isin(unkept)], count, draws):
            try:
                pairs = _recompute(classifiers.get(model, model), dataset, group, device, recording, checks)
            except WeightsUnavailable as error:
                checks.notes.append(f"{dataset.name}, {model}: not checked. {error}")
                continue
            exact = pairs["fingerprint"] == pairs["sample"].map(prints)
            label = f"{dataset.name}, {model}"
            _compare_rows(label, pairs[exact], checks)
            _compare_means(label, pairs[~exact | pairs["method"].isin(UNSTEADY)], checks)
            checks.rows += len(pairs)
    _recheck_studies(recording, photos, draws, device, checks)
    if not checks.rows and not checks.problems:
        raise DataMissing(" ".join(["Nothing could be recomputed.", *checks.notes]))
    return checks


def _recheck_studies(
    recording: Recording, photos: int, draws: random.Random, device: str, checks: Checks
) -> None:
    outcomes, known, unchecked = _with_shared_weights(recording), dict[str, str](), Counter[str]()
    for key, outcome in outcomes.items():
        study = outcome.study
        label = f"{study.kind} {short_id(key)}"
        if key != study.key():
            checks.problems.append(f"{label} was recorded by another version of its code.")
            continue
        try:
            fresh = study.recheck(lambda each: outcomes[each.key()], photos, draws, choose_device(device))
            same_copy = outcome.read_the_same(known)
        except (DataMissing, WeightsUnavailable) as error:
            unchecked[str(error)] += 1
            continue
        if not same_copy:
            checks.notes.append(f"{label}: this copy has another fingerprint, so means are compared.")
        for title, rows in fresh.items():
            _compare_table(f"{label}, {title}", outcome.tables[title], rows, same_copy, checks)
    for reason, count in unchecked.items():
        checks.notes.append(f"Not checked: {count} of the {len(outcomes)} studies. {reason}")


def _with_shared_weights(recording: Recording) -> dict[str, Outcome]:
    """Its studies. A paper's two chapters share some, and only one of them keeps the weights."""
    outcomes = recorded_outcomes(recording)
    for other in paper_recordings(recording.manifest.get("chapter", "")).values() if outcomes else ():
        for key, twin in recorded_outcomes(other).items():
            # Equal facts hold the same time and history, and so mean the very same run.
            if key in outcomes and outcomes[key].weights is None and outcomes[key].facts == twin.facts:
                outcomes[key] = replace(outcomes[key], weights=twin.weights)
    return outcomes


def _compare_table(
    label: str, recorded: pd.DataFrame, fresh: pd.DataFrame, same_copy: bool, checks: Checks
) -> None:
    """Rows are matched by every column that holds no floats."""
    measures = list(fresh.select_dtypes("floating"))
    names = [column for column in fresh if column not in measures]
    pairs = fresh.merge(recorded, how="left", on=names, suffixes=("_now", ""), indicator=True)
    checks.rows += len(pairs)
    known = pairs["_merge"] == "both"
    then, now = pairs[measures], pairs[[f"{each}_now" for each in measures]].set_axis(measures, axis=1)
    gaps = (now - then) / then.abs().clip(lower=1)
    if not same_copy:
        for measure, each in gaps[known].items():
            if (reach := _reach(each.dropna(), len(measures))) is not None:
                text = f"{label}, {measure}: the mean differs by {each.mean():.3f}, n = {each.count()}."
                (checks.problems if abs(each.mean()) - reach > MEAN_MARGIN else checks.notes).append(text)
            elif each.count():
                checks.notes.append(f"{label}, {measure}: n = {each.count()}. Too few to test.")
        return
    differs = (gaps.abs() > TOLERANCE) | (then.isna() != now.isna())
    wrong = ~known | differs.any(axis=1)
    checks.notes.append(
        f"{label}: {(~wrong).sum()} of {len(pairs)} rows agree; "
        f"the largest difference is {gaps.abs().max(axis=None):.1e}."
    )
    for at in pairs.index[wrong]:
        changes = [
            f"{each} recorded {then.at[at, each]:.4f}, now {now.at[at, each]:.4f}"
            for each in measures
            if differs.at[at, each]
        ]
        what = "; ".join(changes) if known[at] else "no such row was recorded"
        checks.problems.append(f"{label}, {pairs.loc[at, names].to_dict()}: {what}.")


def _reach(gaps: pd.Series, means: int) -> float | None:
    """Half of a paired interval, corrected for the number of `means`."""
    # With three photos or fewer, equal gaps by chance would give an interval of no width.
    return stats.t.ppf(1 - 0.025 / means, len(gaps) - 1) * gaps.sem() if len(gaps) > 3 else None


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


def _draw(rows: pd.DataFrame, count: int, draws: random.Random) -> Iterator[tuple[str, pd.DataFrame]]:
    costly = rows["method"].map(lambda name: name in METHODS and METHODS[name].costly)
    rule = rows["settings"].map(lambda text: json.loads(text).get("targets", "predicted"))
    for (model, _, _, is_costly), group in rows.assign(rule=rule).groupby(["model", "seed", "rule", costly]):
        scored = sorted(group.loc[group["status"] == "ok", "sample"].unique())
        chosen = draws.sample(scored, min(max(1, count // COSTLY_SHARE) if is_costly else count, len(scored)))
        if chosen:
            yield model, group[group["sample"].isin(chosen)]


def _recompute(
    source: str | Trained,
    dataset: Dataset,
    rows: pd.DataFrame,
    device: str,
    recording: Recording,
    checks: Checks,
) -> pd.DataFrame:
    """The recorded rows, with the fresh columns beside them as `value_now` and so on."""

    def named(column: str) -> list[tuple[str, dict[str, Any]]]:
        distinct = rows[[column, "settings"]].drop_duplicates().itertuples(index=False)
        return [(name, decode_settings(text, column)) for name, text in distinct]

    model, seed, rule = rows[["model", "seed", "rule"]].iloc[0]
    ids = list(rows["sample"].unique())
    plan = make_plan(source, named("method"), named("metric"), dataset, ids=ids, targets=rule, seed=seed)
    # Only the pairs that were recorded: a costly metric may have been run on some methods alone.
    recorded = set(rows[["method", "metric", "settings"]].itertuples(index=False, name=None))
    cells = [
        each for each in plan.recipe.cells if (each.method.name, each.metric.name, each.settings) in recorded
    ]
    result = compute(replace(plan, recipe=replace(plan.recipe, cells=cells)), device=device, cache=False)
    if model not in result.weight_fingerprints:
        first = result.rows[0]
        raise (WeightsUnavailable if first["status"] == "unavailable" else XaibookError)(first["detail"])
    if result.weight_fingerprints[model] != recording.manifest["weights"].get(model):
        checks.notes.append(
            f"{model}: its fingerprint (weights and structure) differs from the recorded one."
        )
    fresh = as_table(result.rows, [*COLUMNS, "version"])
    pairs = rows.merge(fresh, how="left", on=KEY, suffixes=("", "_now"))
    return pairs.assign(fingerprint=pairs["sample"].map(result.sample_fingerprints))


def _compare_rows(label: str, pairs: pd.DataFrame, checks: Checks) -> None:
    if pairs.empty:
        return
    gap = (pairs["value"] - pairs["value_now"]).abs() / pairs["value"].abs().clip(lower=1)
    gap = gap.mask(pairs["method"].isin(UNSTEADY), 0)
    regrouped = (pairs["metric"] == "faithfulness_estimate") & ~pairs["method"].isin(CONTROLS)
    wrong = gap > np.where(regrouped, ESTIMATE_TOLERANCE, TOLERANCE)
    wrong |= pairs["value"].isna() != pairs["value_now"].isna()
    for column in ("status", "target", "version"):
        wrong |= pairs[column].astype(str).fillna("") != pairs[f"{column}_now"].astype(str).fillna("")
    checks.notes.append(
        f"{label}: {(~wrong).sum()} of {len(pairs)} rows agree; the largest difference is {gap.max():.1e}."
    )
    for row in pairs[wrong].itertuples():
        checks.problems.append(
            f"{label}, {row.method}, {row.metric} {row.settings}, sample {row.sample}: "
            f"recorded {row.value:.4f} ({row.status}, class {row.target}, version {row.version}), "
            f"now {row.value_now:.4f} ({row.status_now}, class {row.target_now}, version {row.version_now})."
        )


def _compare_means(label: str, pairs: pd.DataFrame, checks: Checks) -> None:
    """A mean differs if its paired interval, corrected for the number of means, lies beyond the margin."""
    if (pairs["status_now"] == "failed").any():
        checks.problems.append(f"{label}: {pairs.loc[pairs['status_now'] == 'failed', 'detail_now'].iloc[0]}")
    cells = pairs.dropna(subset=["value", "value_now"]).groupby(["method", "metric", "settings"])
    for (method, metric, settings), cell in cells:
        gaps = cell["value_now"] - cell["value"]
        text = (
            f"{label}, {method}, {metric} {settings}: mean {cell['value'].mean():.3f} recorded, "
            f"{cell['value_now'].mean():.3f} now, n = {len(cell)}."
        )
        reach = _reach(gaps, len(cells))
        if reach is not None and abs(gaps.mean()) - reach > MEAN_MARGIN:
            checks.problems.append(text)
        else:
            checks.notes.append(text if reach is not None else f"{text} Too few to test.")
