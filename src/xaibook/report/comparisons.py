"""Estimate means, rates, differences, effect sizes and a detector's accuracy from values by sample."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from xaibook.errors import InputError, unknown
from xaibook.report.rows import images_by_seeds
from xaibook.report.statistics import Estimate, extreme, resample, satterthwaite, seed_estimate, t_interval
from xaibook.store.table import decode_settings

DetectionMeasure = Literal["auroc", "aupr"]


def estimate(values: ArrayLike, classes: ArrayLike | None = None, level: float = 0.95) -> Estimate:
    """Return the mean of some values, with Student's confidence interval. NaNs count as `not_ok`.

    Args:
        values: One for each sample. From `with_seeds` or `by_seed`, they get an interval that counts seeds.
        classes: Each sample's class, to average the classes' means. For hits, that is balanced accuracy.
        level: The confidence level.
    """
    if (cells := images_by_seeds(values)) is not None:
        labels = images_by_seeds(classes)
        return seed_estimate(cells, level) if labels is None else _balanced_over_seeds(cells, labels, level)
    plain = seed_estimate(values, level)
    if classes is None or not plain.n:
        return plain
    by_class = pd.Series(np.asarray(values, dtype=float)).groupby(np.asarray(classes))
    groups = by_class.agg(["mean", "var", "count"]).query("count > 0")
    balanced = Estimate(float(groups["mean"].mean()), n=plain.n, not_ok=plain.not_ok)
    variances = groups["var"] / groups["count"] / len(groups) ** 2
    if variances.isna().any() or not variances.sum():  # no spread, as when one class is always predicted
        return balanced
    dof = satterthwaite(variances, groups["count"] - 1)
    return t_interval(balanced, math.sqrt(variances.sum()), dof, level)


def _balanced_over_seeds(cells: pd.DataFrame, classes: pd.DataFrame, level: float) -> Estimate:
    labels = classes.iloc[:, 0].reindex(cells.index)
    balanced = estimate(cells.mean(axis=1), labels, level)
    by_class = cells.mean(axis=1).groupby(labels)
    # Each image's weighted distance from its class's mean: the classes' sizes are fixed, and no draw.
    weights = len(cells) / by_class.ngroups / by_class.transform("size")
    linear = cells.sub(by_class.transform("mean"), axis=0).mul(weights, axis=0) + balanced.mean
    return balanced.covering(seed_estimate(linear, level))


def pairwise_estimate(pairs: Mapping[tuple[Hashable, Hashable], float]) -> Estimate:
    """Average a measure of agreement between trained models, which `pairs` gives for each two by name.

    The interval is a jackknife's over the models, so that each counts once. Fewer than three get none.
    """
    models = {name for pair in pairs for name in pair}
    mean = Estimate(float(np.mean(list(pairs.values()))), n=len(models)) if pairs else Estimate()
    if mean.n < 3:
        return mean
    without = [np.mean([value for pair, value in pairs.items() if name not in pair]) for name in models]
    return t_interval(mean, math.sqrt((mean.n - 1) * np.var(without)), mean.n - 1)


def rate(hits: ArrayLike, level: float = 0.95) -> Estimate:
    """Estimate the share of hits, with Wilson's interval, which keeps its width when every sample is a hit.

    Args:
        hits: True or false for each sample. A fraction is a shared hit, and makes the interval cautious.
        level: The confidence level.
    """
    from statsmodels.stats.proportion import proportion_confint

    plain = seed_estimate(hits)
    if not plain.n:
        return plain
    low, high = proportion_confint(plain.mean * plain.n, plain.n, 1 - level, "wilson")
    return plain._replace(low=low, high=high).clipped((0, 1)).covering(Estimate.exact(plain.mean))


def rate_gap_interval(gaps: np.ndarray, level: float = 0.95) -> Estimate:
    """Average paired differences of hits, with Bonett and Price's (2012) interval.

    It adds one win and one loss, or two methods that agree on a few images would get an interval of no width.
    """
    plain = seed_estimate(gaps)
    if not plain.n:
        return plain
    padded = np.append(gaps[~np.isnan(gaps)], [1, -1])
    centred = t_interval(plain._replace(mean=padded.mean()), stats.sem(padded, ddof=0), math.inf, level)
    return centred._replace(mean=plain.mean).clipped((-1, 1))


def median_interval(values: np.ndarray) -> Estimate:
    """Take the median, with the sign test's 95% interval. Fewer than six values get none."""
    kept = values[~np.isnan(values)]
    if not len(kept):
        return Estimate(not_ok=len(values))
    low, high = stats.quantile_test(kept).confidence_interval()
    return Estimate(float(np.median(kept)), float(low), float(high), len(kept), len(values) - len(kept))


def bootstrap(values: ArrayLike, statistic: Callable[[np.ndarray], ArrayLike]) -> Estimate:
    """Compute any `statistic` of `values`, one for each sample, with a percentile bootstrap's 95% interval.

    The statistic must reduce the last axis of an array. Fewer than ten values get no interval.
    """
    given = np.asarray(values, dtype=float)
    complete = ~np.isnan(given)
    return resample(lambda draws: statistic(given[complete][draws]), complete)[0]


def least(gaps: Iterable[ArrayLike | tuple[ArrayLike, ArrayLike]]) -> Estimate:
    """Return the smallest of the means of several `gaps`, with a Bonferroni-corrected interval.

    Each is an array, such as of paired differences, or a pair (values, classes) as `estimate` takes them.
    """
    pairs = [gap if isinstance(gap, tuple) else (gap, None) for gap in gaps]
    return extreme([estimate(values, classes, 1 - 0.05 / len(pairs)) for values, classes in pairs], np.min)


def lead(pairs: Iterable[tuple[ArrayLike, ArrayLike]]) -> Estimate:
    """Return the smallest difference in means, first minus second, among `pairs` of unpaired samples.

    The interval is Welch's, with Bonferroni's correction. Its n counts both samples.
    """
    from statsmodels.stats.weightstats import CompareMeans

    given = [[pd.Series(values, dtype=float) for values in pair] for pair in pairs]
    gaps = []
    for pair in given:
        first, second = (values.dropna() for values in pair)
        count = len(first) + len(second)
        gap = Estimate(first.mean() - second.mean(), n=count, not_ok=sum(map(len, pair)) - count)
        if min(len(first), len(second)) > 1 and first.var() + second.var():
            means = CompareMeans.from_data(first, second)
            low, high = means.tconfint_diff(0.05 / len(given), usevar="unequal")
            gap = gap._replace(low=float(low), high=float(high))
        gaps.append(gap if len(first) and len(second) else Estimate())
    return extreme(gaps, np.min)


def cohens_d(first: ArrayLike, second: ArrayLike, level: float = 0.95) -> Estimate:
    r"""Compute Cohen's d, :math:`(\bar a - \bar b) / \sqrt{(s_a^2 + s_b^2) / 2}`, with a paired bootstrap.

    Args:
        first, second: The values a and b, with a row for each sample. Fewer than ten rows get no interval.
            Each may have a column for each seed, and the interval then adds the spread of the seeds' own d.
        level: The confidence level.
    """
    pairs = np.stack([pd.DataFrame(np.asarray(values, dtype=float)) for values in (first, second)])
    complete = ~np.isnan(pairs).any((0, 2))
    if complete.sum() < 2:
        return Estimate(not_ok=len(complete))
    pairs = pairs[:, complete]
    seeds = pairs.shape[2]

    def effect(both: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return (both[0].mean(-1) - both[1].mean(-1)) / np.sqrt(both.var(-1, ddof=1).mean(0))

    def pooled(draws: np.ndarray) -> np.ndarray:
        return effect(pairs[:, draws].reshape(2, *draws.shape[:-1], -1))

    between = (effect(pairs.swapaxes(1, 2)).var(ddof=1) / seeds, seeds - 1) if seeds > 1 else None
    return resample(pooled, complete, level, between=between)[0]


def attack_readings(table: pd.DataFrame) -> pd.DataFrame:
    """Arrange by sample the values of `under_attack` in a long `table` of one model and one method.

    The result's columns have three levels: what was read, "attack" or its scrambled "noise", and the attack.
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
    """Measure how well a higher score marks an image as attacked, on average over the attacks.

    A percentile bootstrap draws each image with its attacked twins. Fewer than ten images get no interval.

    Args:
        clean: A score for each image.
        attacked: The same images' scores under attack, optionally with a column for each attack.
        measure: "auroc" for the area under the ROC curve, or "aupr" for average precision.
    """
    area = _auroc if _is_roc(measure) else _average_precision
    return _over_images(lambda pairs: np.mean([area(*pair) for pair in pairs]), clean, attacked)[0]


def detection_gap(first: tuple[ArrayLike, ArrayLike], second: tuple[ArrayLike, ArrayLike]) -> Estimate:
    """Return the AUROC of the `first` score minus that of the `second`, on the same images.

    Each is a pair (clean, attacked), as `detection` takes them. It is read in its better direction for each
    attack, so that no sign is guessed.
    """

    def gap(groups: np.ndarray) -> np.floating:
        return np.mean([abs(_auroc(a, b) - 0.5) - abs(_auroc(c, d) - 0.5) for a, b, c, d in groups])

    return _over_images(gap, *first, *second)[0]


def detection_curve(
    clean: ArrayLike, attacked: ArrayLike, measure: DetectionMeasure = "auroc"
) -> dict[float, Estimate]:
    """Trace one attack's curve at 41 points, from `clean` and `attacked` as `detection` takes them.

    Return the best recall by false positive rate or, if `measure` is "aupr", the best precision by recall.
    """
    grid = np.linspace(0, 1, 41)
    is_roc = _is_roc(measure)

    def curve(pairs: np.ndarray) -> np.ndarray:
        ((negatives, positives),) = pairs
        false = _at_least(negatives, positives)
        true = _at_least(positives, positives)
        recall = true / len(positives)
        if is_roc:
            return np.where(false / len(negatives) <= grid[:, None] + 1e-9, recall, 0).max(1)
        return np.where(recall >= grid[:, None] - 1e-9, true / (true + false), 0).max(1)

    return dict(zip(grid.tolist(), _over_images(curve, clean, attacked), strict=False))


def _is_roc(measure: DetectionMeasure) -> bool:
    if measure not in ("auroc", "aupr"):
        raise unknown("measure", measure, ["auroc", "aupr"])
    return measure == "auroc"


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
