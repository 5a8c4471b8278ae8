"""Select and reshape stored rows. `Scores` wants one for each backbone, method and sample."""

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from xaibook.errors import InputError, unknown
from xaibook.explainers.catalog import METHODS
from xaibook.report.names import without_seed
from xaibook.store.table import CURVE_COLUMNS, KEY, decode_settings

if TYPE_CHECKING:
    from xaibook.experiments.studies import Outcome

TRAINING = "training"  # the column, and the index level, that counts a network's seeds from 0
MethodChoice = str | tuple[str, Mapping[str, Any]]


def at_settings(
    rows: pd.DataFrame, group: str, settings: Mapping[str, Any], defaults: Mapping[str, Any]
) -> pd.Series:
    """Mark the rows whose "method" or "metric" has these settings. A row names only those off the default."""
    texts = rows["settings"].unique()
    wanted = {**defaults, **settings}
    return rows["settings"].isin(
        [text for text in texts if {**defaults, **decode_settings(text, group)} == wanted]
    )


def select(table: pd.DataFrame, methods: Iterable[MethodChoice]) -> pd.DataFrame:
    """Return a long `table`'s rows for `methods`: names, for the defaults, or pairs (name, settings)."""
    chosen = pd.Series(False, table.index)
    for method in methods:
        name, settings = (method, {}) if isinstance(method, str) else method
        defaults = METHODS[name].defaults if name in METHODS else {}
        matches = (table["method"] == name) & at_settings(table, "method", settings, defaults)
        if not matches.any():
            raise InputError(f"The table has no {name} at settings {dict(settings)}.")
        chosen |= matches
    return table[chosen]


def correct(predicted: pd.DataFrame, labelled: pd.DataFrame) -> list[str]:
    """List the ids of the samples that one model classifies correctly, or that have no label, in order.

    Args:
        predicted: An audit of its predictions.
        labelled: Any audit of the same samples with `targets="label"`.
    """
    answers, labels = (rows.groupby("sample", sort=False)["target"].first() for rows in (predicted, labelled))
    if absent := set(answers.index) - set(labels.index):
        raise InputError(f"The audit of the labels lacks sample {min(absent)!r}. Give both the same samples.")
    return [
        name for name, answer in answers.dropna().items() if pd.isna(labels[name]) or labels[name] == answer
    ]


def hits(classifiers: Iterable["Outcome"]) -> pd.DataFrame:
    """Return each test image's `label` and `hit` (1 if it is classified correctly), by sample and training.

    `classifiers` come from `Chapter.train`. `estimate(rows["hit"], rows["label"])` is balanced accuracy.
    """
    rows = pd.concat(x.tables["predictions"].assign(**{TRAINING: i}) for i, x in enumerate(classifiers))
    rows["hit"] = (rows["label"] == rows["predicted"]).astype(float)
    return rows.set_index(["sample", TRAINING]).sort_index()[["hit", "label"]]


def by_seed(
    runs: Iterable["Outcome"], measure: str, view: str = "plain", table: str = "images"
) -> pd.DataFrame:
    """Gather one measure from studies, as a table with a row for each image and a column for each seed.

    Args:
        runs: The studies' results.
        measure: The column to take.
        view: Which rows to take, if the table has a column `view`.
        table: The studies' table that has a column `sample`.
    """
    columns = {}
    for run in runs:
        if table not in run.tables:
            raise unknown("table", table, run.tables)
        rows = run.tables[table].set_index("sample")
        if "view" in rows:
            if view not in (views := rows["view"].unique()):
                raise unknown("view", view, views)
            rows = rows[rows["view"] == view].drop(columns="view")
        if measure not in rows:
            raise unknown("measure", measure, rows.columns)
        columns[run.study.seed] = rows[measure]
    return pd.DataFrame(columns)


def over_seeds(table: pd.DataFrame, degenerate: Literal["random"] | float = "random") -> pd.DataFrame:
    """Average the values and curves of classifiers that differ only in seed, so that a sample counts once.

    `table` and `degenerate` are as in `with_seeds`. A sample that lacks a value in any seed gets none.
    """
    rows = _filled(table, degenerate)
    rows["model"] = rows["model"].map(without_seed)
    groups = sorted(rows.groupby(KEY, sort=False).indices.values(), key=min)
    lacking = (rows["status"] != "ok").to_numpy()
    merged = rows.iloc[[group[lacking[group].argmax()] for group in groups]].reset_index(drop=True)
    values = rows["value"].to_numpy()
    merged["value"] = [values[group].mean() for group in groups]
    if "curve" in rows:
        curves = rows["curve"].to_numpy()
        merged["curve"] = [
            np.mean(seeds, 0).tolist() if all(isinstance(curve, list) for curve in seeds) else None
            for seeds in (list(curves[group]) for group in groups)
        ]
    return merged.drop(columns="target")


def with_seeds(table: pd.DataFrame, degenerate: Literal["random"] | float = "random") -> pd.DataFrame:
    """Gather classifiers that differ only in their seed under one name, numbered in a new column `training`.

    `Scores` then gives values by sample and training. Its intervals, and `estimate`'s, count the seeds too.

    Args:
        table: A long table.
        degenerate: What a degenerate map scores: as the random control on its sample, or this number.
    """
    rows = _filled(table, degenerate)
    names = rows["model"].map(without_seed)
    numbers = rows.groupby(names)["model"].transform(lambda models: pd.factorize(models)[0])
    return rows.assign(model=names, **{TRAINING: numbers.astype(int)})


def images_by_seeds(values: object) -> pd.DataFrame | None:
    """Unstack values that are indexed by sample and training. Return None for any others."""
    if isinstance(values, pd.Series) and TRAINING in values.index.names:
        return values.astype(float).unstack(TRAINING) if len(values) else None
    return None


def _filled(table: pd.DataFrame, degenerate: Literal["random"] | float) -> pd.DataFrame:
    rows = table.reset_index(drop=True)
    empty = rows["status"] == "degenerate"
    if degenerate != "random":
        rows.loc[empty, ["value", "status"]] = float(degenerate), "ok"
    elif empty.any():
        source = np.arange(len(rows))
        source[empty.to_numpy()] = _random_twins(rows, empty)
        for column in rows.columns.intersection(["value", "status", *CURVE_COLUMNS]):
            rows[column] = rows[column].to_numpy()[source]
    return rows


def _random_twins(rows: pd.DataFrame, wanted: pd.Series) -> np.ndarray:
    """Find the random control's row with the same model, sample and metric as each wanted row."""
    apart_from_method = {
        text: str({key: value for key, value in json.loads(text).items() if not key.startswith("method.")})
        for text in rows["settings"].unique()
    }
    keys = rows[KEY].assign(settings=rows["settings"].map(apart_from_method)).drop(columns="method")
    chance = keys[rows["method"] == "random"].drop_duplicates().reset_index()
    twins = keys[wanted].merge(chance, how="left")["index"]
    if twins.isna().any():
        raise InputError('Some maps are degenerate. To average them, add the "random" control to the audit.')
    return twins.to_numpy()
