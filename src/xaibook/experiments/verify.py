"""Check a recording: its checksums, and a random sample of its rows computed afresh."""

import json
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from xaibook.datasets.catalog import load_dataset
from xaibook.datasets.sample import Dataset
from xaibook.errors import DataMissing, InputError, WeightsUnavailable
from xaibook.experiments import checks as comparing
from xaibook.experiments.audit import compute
from xaibook.experiments.checks import CELL, Checks
from xaibook.experiments.plan import make_plan
from xaibook.experiments.studies import Outcome, recorded_outcomes, short_id
from xaibook.experiments.training import Trained, recorded_classifiers
from xaibook.explainers.catalog import METHODS
from xaibook.metrics.catalog import MACHINE_METRICS
from xaibook.models.devices import choose_device
from xaibook.store.recording import Recording, paper_recordings
from xaibook.store.table import COLUMNS, KEY, as_table, decode_settings, options_text

COSTLY_SHARE = 5  # methods of many passes get one photo in this many
OTHER_COPY_FACTOR = 4  # a comparison of means needs more photos than one of rows


def verify(recording: Recording, *, photos: int = 5, seed: int = 0, device: str = "auto") -> Checks:
    """Recompute every row of `photos` random photos for each model and data set, bypassing the cache."""
    scores = recording.tables["scores"]
    checks = Checks(sizes=scores.groupby(CELL).size().to_dict())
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
        for model, group, drawn in _draw(rows[~rows["model"].isin(unkept)], count, draws):
            label = f"{dataset.name}, {model}"
            again = partial(_recompute, classifiers.get(model, model), dataset, device, recording, checks)
            try:
                pairs = again(group[group["sample"].isin(drawn)])
            except WeightsUnavailable as error:
                checks.notes.append(f"{label}: not checked. {error}")
                continue
            if not same_copy:
                suspects = group[group["method"].isin(comparing.suspect_methods(pairs))]
                rest = sorted(set(suspects.loc[suspects["status"] == "ok", "sample"]) - set(drawn))
                if more := draws.sample(rest, min(count, len(rest))):
                    pairs = pd.concat(
                        [pairs, again(suspects[suspects["sample"].isin(more)])], ignore_index=True
                    )
            exact = pairs["fingerprint"] == pairs["sample"].map(prints)
            comparing.compare_rows(label, pairs[exact], checks)
            comparing.compare_means(label, pairs[~exact | pairs["method"].isin(comparing.UNSTEADY)], checks)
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
        checks.sizes |= {(key, title): len(table) for title, table in outcome.tables.items()}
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
            comparing.compare_table(
                f"{label}, {title}", (key, title), outcome.tables[title], rows, same_copy, checks
            )
    for reason, count in unchecked.items():
        checks.notes.append(f"Not checked: {count} of the {len(outcomes)} studies. {reason}")


def _with_shared_weights(recording: Recording) -> dict[str, Outcome]:
    """Its studies. A paper's two chapters share some, and only one of them keeps the weights."""
    outcomes = recorded_outcomes(recording)
    chapter = recording.manifest.get("chapter", "")
    for other in paper_recordings(chapter, apart_from=chapter).values() if outcomes else ():
        for key, twin in recorded_outcomes(other).items():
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
    """Each model's rows that can be computed together, and a sample of their photos."""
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
    """The recorded rows, with the fresh columns beside them as `value_now` and so on."""

    def named(column: str) -> list[tuple[str, dict[str, Any]]]:
        distinct = rows[[column, "settings"]].drop_duplicates().itertuples(index=False)
        return [(name, decode_settings(text, column)) for name, text in distinct]

    model, seed, rule = rows[["model", "seed", "rule"]].iloc[0]
    ids = list(rows["sample"].unique())
    plan = make_plan(source, named("method"), named("metric"), dataset, ids=ids, targets=rule, seed=seed)
    # Only the pairs that were recorded: a costly metric may have been run on some methods alone.
    recorded = set(rows[["method", "metric", "settings"]].itertuples(index=False, name=None))
    cells = [cell for cell in plan.cells if (cell["method"], cell["metric"], cell["settings"]) in recorded]
    computed = compute(replace(plan, cells=cells), device)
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
