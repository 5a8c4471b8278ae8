"""Long tables made ready for `Scores`, which wants one row for each backbone, method and sample."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from xaibook.errors import InputError
from xaibook.report.names import without_seed
from xaibook.store.table import CURVE_COLUMNS, KEY, decode_settings

TRAINING = "training"  # the column, and the index level, that counts a network's seeds from 0


def select(table: pd.DataFrame, methods: Iterable[str | tuple[str, Mapping[str, Any]]]) -> pd.DataFrame:
    """The rows of some methods, each a name or a pair (name, the settings that differ from its defaults)."""
    settings = {text: decode_settings(text, "method") for text in table["settings"].unique()}
    chosen = pd.Series(False, table.index)
    for method in methods:
        name, wanted = (method, {}) if isinstance(method, str) else method
        found = (table["method"] == name) & table["settings"].isin(
            [k for k, v in settings.items() if v == wanted]
        )
        if not found.any():
            raise InputError(f"The table has no {name} at settings {dict(wanted)}. Leave out any defaults.")
        chosen |= found
    return table[chosen]


def correct(predicted: pd.DataFrame, labelled: pd.DataFrame) -> list[str]:
    """The samples that one model classifies correctly, in the data set's order.

    `predicted` is an audit of its predictions, and `labelled` any audit of the same samples with
    `targets="label"`. A sample that has no label is kept.
    """
    answers, labels = (each.groupby("sample", sort=False)["target"].first() for each in (predicted, labelled))
    if absent := set(answers.index) - set(labels.index):
        raise InputError(f"The audit of the labels lacks sample {min(absent)!r}. Give both the same samples.")
    return [
        name for name, answer in answers.dropna().items() if pd.isna(labels[name]) or labels[name] == answer
    ]


def over_seeds(table: pd.DataFrame, degenerate: Literal["random"] | float = "random") -> pd.DataFrame:
    """Average the rows of classifiers that differ only in their seed, so that each sample counts once.

    A degenerate map first takes the random control's value and curve on its sample, or the number given.
    A sample that still lacks a value in any seed has none in the result.
    """
    rows = _filled(table, degenerate)
    rows["model"] = rows["model"].map(without_seed)
    groups = rows.groupby(KEY, sort=False).indices
    members, lacking = sorted(groups.values(), key=min), (rows["status"] != "ok").to_numpy()
    merged = rows.iloc[[each[lacking[each].argmax()] for each in members]].reset_index(drop=True)
    values = rows["value"].to_numpy()
    merged["value"] = [values[each].mean() for each in members]
    if "curve" in rows:
        curves = rows["curve"].to_numpy()
        merged["curve"] = [
            np.mean(list(curves[each]), 0).tolist()
            if all(isinstance(c, list) for c in curves[each])
            else None
            for each in members
        ]
    return merged.drop(columns="target")


def with_seeds(table: pd.DataFrame, degenerate: Literal["random"] | float = "random") -> pd.DataFrame:
    """Gather classifiers that differ only in their seed under one name, and keep a row for each seed.

    Args:
        table: A long table.
        degenerate: What a degenerate map scores: as the random control on its sample, or this number.

    Returns:
        The table with a column `training`. `Scores` then gives values by sample and training, and its
        intervals, like those of `estimate`, count the seeds as well as the images.
    """
    rows = _filled(table, degenerate)
    names = rows["model"].map(without_seed)
    numbers = rows.groupby(names)["model"].transform(lambda models: pd.factorize(models)[0])
    return rows.assign(model=names, **{TRAINING: numbers.astype(int)})


def images_by_seeds(values: Any) -> pd.DataFrame | None:
    """Values that are indexed by sample and training, as a table. None for any others."""
    if isinstance(values, pd.Series) and TRAINING in values.index.names:
        return values.astype(float).unstack(TRAINING) if len(values) else None
    return None


def _filled(table: pd.DataFrame, degenerate: Literal["random"] | float) -> pd.DataFrame:
    rows = table.reset_index(drop=True)
    curved = [column for column in CURVE_COLUMNS if column in rows]
    empty = rows["status"] == "degenerate"
    if degenerate != "random":
        rows.loc[empty, ["value", "status"]] = float(degenerate), "ok"
    elif empty.any():
        source = np.arange(len(rows))
        source[empty.to_numpy()] = _random_twins(rows, empty)
        for column in ["value", "status", *curved]:
            rows[column] = rows[column].to_numpy()[source]
    return rows


def _random_twins(rows: pd.DataFrame, wanted: pd.Series) -> np.ndarray:
    """Where the random control's row is, for the same model, sample and metric as each wanted row."""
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
