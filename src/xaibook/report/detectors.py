"""How well a score separates attacked images from clean ones. The bootstrap draws each with its twins."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from xaibook.errors import InputError
from xaibook.report.statistics import Estimate, resample
from xaibook.store.table import decode_settings

DetectionMeasure = Literal["auroc", "aupr"]


def attack_readings(table: pd.DataFrame) -> pd.DataFrame:
    """Arrange the values of `under_attack` by sample.

    Args:
        table: A long table of one model and one method.

    Returns:
        Columns with three levels: what was read, "attack" or its scrambled "noise", and the attack.
    """
    rows = table[table["metric"] == "under_attack"]
    variants = [decode_settings(text, "metric") for text in rows["settings"]]
    rows = rows.assign(
        read=[settings.get("read", "pnr") for settings in variants],
        kind=["noise" if settings.get("scrambled") else "attack" for settings in variants],
        attack=[settings.get("attack", "pgd") for settings in variants],
    )
    if rows.empty or rows.duplicated(["sample", "read", "kind", "attack"]).any():
        raise InputError("Give the rows of under_attack for one model, one method and one count of steps.")
    return rows.pivot(index="sample", columns=["read", "kind", "attack"], values="value").sort_index(axis=1)


def detection(clean: ArrayLike, attacked: ArrayLike, measure: DetectionMeasure = "auroc") -> Estimate:
    """Measure how well a higher score marks an image as attacked.

    Args:
        clean: A score for each image.
        attacked: The same images' scores under attack, optionally with a column for each attack.
        measure: "auroc" for the area under the ROC curve, or "aupr" for average precision.

    Returns:
        The mean over the attacks, with a percentile bootstrap's interval. Fewer than ten images get none.
    """
    area = {"auroc": _auroc, "aupr": _average_precision}[measure]
    return _over_images(lambda pairs: np.mean([area(*pair) for pair in pairs]), clean, attacked)[0]


def detection_gap(first: tuple[ArrayLike, ArrayLike], second: tuple[ArrayLike, ArrayLike]) -> Estimate:
    """Compare two scores, each read in its better direction for each attack, so that no sign is guessed.

    Args:
        first: One score's pair (clean, attacked), as `detection` takes them.
        second: The other's, on the same images.

    Returns:
        The first AUROC minus the second.
    """

    def gap(groups: np.ndarray) -> np.floating:
        return np.mean([abs(_auroc(a, b) - 0.5) - abs(_auroc(c, d) - 0.5) for a, b, c, d in groups])

    return _over_images(gap, *first, *second)[0]


def detection_curve(
    clean: ArrayLike, attacked: ArrayLike, measure: DetectionMeasure = "auroc"
) -> dict[float, Estimate]:
    """Trace the ROC or the precision-recall curve of one attack, at 41 points.

    Args:
        clean: A score for each image.
        attacked: The same images' scores under attack.
        measure: "auroc" or "aupr".

    Returns:
        The best recall at each false positive rate, or for "aupr" the best precision at each recall.
    """
    grid = np.linspace(0, 1, 41)

    def curve(pairs: np.ndarray) -> np.ndarray:
        ((negatives, positives),) = pairs
        false = _at_least(negatives, positives)
        true = _at_least(positives, positives)
        recall = true / len(positives)
        if measure == "auroc":
            return np.where(false / len(negatives) <= grid[:, None] + 1e-9, recall, 0).max(1)
        return np.where(recall >= grid[:, None] - 1e-9, true / (true + false), 0).max(1)

    return dict(zip(grid.tolist(), _over_images(curve, clean, attacked), strict=False))


def _at_least(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(values) - np.searchsorted(np.sort(values), thresholds)


def _auroc(negatives: np.ndarray, positives: np.ndarray) -> float:
    ordered = np.sort(negatives)
    below = np.searchsorted(ordered, positives, "left") + np.searchsorted(ordered, positives, "right")
    return float(below.mean() / 2 / len(negatives))


def _average_precision(negatives: np.ndarray, positives: np.ndarray) -> float:
    true = _at_least(positives, positives)
    return float((true / (true + _at_least(negatives, positives))).mean())


def _over_images(statistic: Callable[[np.ndarray], ArrayLike], *groups: ArrayLike) -> list[Estimate]:
    """Bootstrap a `statistic` of an array (attacks, groups, images)."""
    arrays = [np.atleast_2d(np.asarray(scores, dtype=float).T) for scores in groups]
    if len({array.shape[1] for array in arrays}) > 1:
        raise InputError("Each image needs a clean and an attacked score. Give as many rows of each.")
    scores = np.stack(np.broadcast_arrays(*arrays), 1)
    complete = ~np.isnan(scores).any((0, 1))
    kept = scores[..., complete]
    return resample(lambda draws: np.apply_along_axis(lambda i: statistic(kept[..., i]), -1, draws), complete)
