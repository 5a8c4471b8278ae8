"""How well a score tells attacked images from others. Intervals resample the photos, each with its twins."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pandas as pd

from xaibook.errors import InputError
from xaibook.report.comparisons import LEAST_RESAMPLED, resamples
from xaibook.report.statistics import Estimate
from xaibook.store.table import decode_settings

DetectionMeasure = Literal["auroc", "aupr"]


def attack_readings(table: pd.DataFrame) -> pd.DataFrame:
    """One model's and method's rows of `under_attack`, by sample.

    The columns have three levels: what was read, "attack" or its scrambled "noise", and the attack.
    """
    rows = table[table["metric"] == "under_attack"]
    settings = [decode_settings(text, "metric") for text in rows["settings"]]
    rows = rows.assign(
        read=[each.get("read", "pnr") for each in settings],
        kind=["noise" if each.get("scrambled") else "attack" for each in settings],
        attack=[each.get("attack", "pgd") for each in settings],
    )
    if rows.empty or rows.duplicated(["sample", "read", "kind", "attack"]).any():
        raise InputError("Give the rows of under_attack for one model, one method and one count of steps.")
    return rows.pivot(index="sample", columns=["read", "kind", "attack"], values="value").sort_index(axis=1)


def detection(clean: Any, attacked: Any, measure: DetectionMeasure = "auroc") -> Estimate:
    """The area under the ROC curve, or the average precision, with a higher score read as attacked.

    Both have a row for each photo. If there is a column for each attack, the result is their mean.
    """
    area = {"auroc": _auroc, "aupr": _average_precision}[measure]
    return _bootstrap(lambda pairs: np.mean([area(*pair) for pair in pairs]), clean, attacked)[0]


def detection_gap(first: tuple[Any, Any], second: tuple[Any, Any]) -> Estimate:
    """One score's AUROC less another's, for two pairs (clean, attacked) as `detection` takes them.

    Each is read in its better direction for each attack, so neither loses by a wrong guess of sign.
    """

    def gap(groups: np.ndarray) -> Any:
        return np.mean([abs(_auroc(a, b) - 0.5) - abs(_auroc(c, d) - 0.5) for a, b, c, d in groups])

    return _bootstrap(gap, *first, *second)[0]


def detection_curve(clean: Any, attacked: Any, measure: DetectionMeasure = "auroc") -> dict[float, Estimate]:
    """For one attack, the best recall at each rate of false alarms, or for "aupr" the best precision at
    each recall.
    """
    grid = np.linspace(0, 1, 41)

    def curve(pairs: np.ndarray) -> Any:
        ((negatives, positives),) = pairs
        false, true = _at_least(negatives, positives), _at_least(positives, positives)
        recall, limits = true / len(positives), grid[:, None]
        if measure == "auroc":
            return np.where(false / len(negatives) <= limits + 1e-9, recall, 0).max(1)
        return np.where(recall >= limits - 1e-9, true / (true + false), 0).max(1)

    found = _bootstrap(curve, clean, attacked)
    return dict(zip(grid.tolist(), found, strict=False))


def _at_least(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(values) - np.searchsorted(np.sort(values), thresholds)


def _auroc(negatives: np.ndarray, positives: np.ndarray) -> float:
    ordered = np.sort(negatives)
    below = np.searchsorted(ordered, positives, "left") + np.searchsorted(ordered, positives, "right")
    return float(below.mean() / 2 / len(negatives))


def _average_precision(negatives: np.ndarray, positives: np.ndarray) -> float:
    true = _at_least(positives, positives)
    return float((true / (true + _at_least(negatives, positives))).mean())


def _bootstrap(statistic: Callable[[np.ndarray], Any], *given: Any) -> list[Estimate]:
    """`statistic` takes (attacks, groups, photos). Fewer than ten photos get no interval."""
    if len({len(each) for each in given}) > 1:
        raise InputError("Each photo needs a clean and an attacked score. Give as many rows of each.")
    arrays = np.broadcast_arrays(*(np.atleast_2d(np.asarray(each, dtype=float).T) for each in given))
    values = np.stack(arrays, 1)
    whole = ~np.isnan(values).any((0, 1))
    values, count = values[..., whole], int(whole.sum())
    if not count:
        return [Estimate(not_ok=len(whole))]
    found = np.atleast_1d(statistic(values))
    ends = np.full((2, len(found)), np.nan)
    if count >= LEAST_RESAMPLED:
        resampled = [np.atleast_1d(statistic(values[..., rows])) for rows in resamples(count)]
        ends = np.quantile(resampled, [0.025, 0.975], 0)
    rows = np.vstack([found, ends]).T.tolist()
    return [Estimate(mean, low, high, count, len(whole) - count) for mean, low, high in rows]
