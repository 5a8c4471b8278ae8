"""The long table: one row for each sample, method and metric."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from xaibook.errors import InputError

# What identifies a row. Stored rows also have `version`: their method's and their metric's.
KEY = ["dataset", "model", "seed", "method", "metric", "settings", "sample"]
COLUMNS = [*KEY, "target", "value", "status", "detail"]
DTYPES = {"seed": "int64", "target": "Int64", "value": "float64"}
CURVE_COLUMNS = ["fractions", "curve"]
# What an audit's rows say of their making, where it is known: the fingerprints of the model and the sample,
# the machine, a share of the time, and whether they came from the "worker", the "cache" or a named recording.
PROVENANCE = {"weights": "", "content": "", "hardware": "", "seconds": 0.0, "source": ""}

Row = dict[str, Any]


def row_key(row: Row) -> tuple[Any, ...]:
    return tuple(row[column] for column in KEY)


def as_table(rows: Iterable[Row], columns: Iterable[str] = COLUMNS, *, curves: bool = False) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=[*columns, *(CURVE_COLUMNS if curves else [])]).astype(DTYPES)


def curve_points(rows: Iterable[Row]) -> pd.DataFrame:
    """Return the rows' curves as they are stored: one row for each point."""
    points = [
        [*row_key(row), fraction, value]
        for row in rows
        for fraction, value in zip(row["fractions"] or [], row["curve"] or [], strict=True)
    ]
    return pd.DataFrame(points, columns=[*KEY, "fraction", "probability"])


def encode_settings(targets: str, precision: str, **groups: Mapping[str, Any]) -> str:
    """Make the `settings` column: JSON of what differs from the defaults, as {"metric.region": "boxes"}."""
    flat = {f"{group}.{name}": value for group, values in groups.items() for name, value in values.items()}
    if targets != "predicted":
        flat["targets"] = targets
    if precision != "fp32":
        flat["precision"] = precision
    try:
        return json.dumps(flat, sort_keys=True)
    except TypeError as error:
        raise InputError(
            f"Settings in a table must be numbers, text or lists of them ({error}). Give a layer by its name."
        ) from error


def options_text(options: Mapping[str, Any]) -> str:
    """Write a data set's options as the text that joins a recording's scores to its samples."""
    return json.dumps(dict(options), sort_keys=True)


def decode_settings(text: str, group: str) -> dict[str, Any]:
    prefix = f"{group}."
    return {
        key.removeprefix(prefix): value for key, value in json.loads(text).items() if key.startswith(prefix)
    }
