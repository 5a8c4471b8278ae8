"""Estimate means, rates, differences and effect sizes from values by sample."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from xaibook.report.rows import images_by_seeds
from xaibook.report.statistics import (
    Estimate,
    extreme,
    mean_interval,
    resample,
    satterthwaite,
    seed_estimate,
    t_interval,
)


def estimate(values: ArrayLike, classes: ArrayLike | None = None, level: float = 0.95) -> Estimate:
    """Average values, with Student's confidence interval.

    Args:
        values: One for each sample. Those from `with_seeds` get an interval that counts the training seeds.
        classes: Each sample's class, to average the classes' means. For hits, that is balanced accuracy.
        level: The confidence level.

    Returns:
        The mean. NaNs count as `not_ok`.
    """
    if (cells := images_by_seeds(values)) is not None:
        labels = images_by_seeds(classes)
        return seed_estimate(cells, level) if labels is None else _balanced_over_seeds(cells, labels, level)
    values = np.asarray(values, dtype=float)
    plain = mean_interval(values, level)
    if classes is None or not plain.n:
        return plain
    groups = pd.Series(values).groupby(np.asarray(classes)).agg(["mean", "var", "count"]).query("count > 0")
    balanced = Estimate(float(groups["mean"].mean()), n=plain.n, not_ok=plain.not_ok)
    variances = groups["var"] / groups["count"] / len(groups) ** 2
    if variances.isna().any() or not variances.sum():  # no spread, as when one class is always predicted
        return balanced
    return t_interval(
        balanced, math.sqrt(variances.sum()), satterthwaite(variances, groups["count"] - 1), level
    )


def _balanced_over_seeds(cells: pd.DataFrame, classes: pd.DataFrame, level: float) -> Estimate:
    labels = classes.iloc[:, 0].reindex(cells.index)
    balanced = estimate(cells.mean(axis=1), labels, level)
    by_class = cells.mean(axis=1).groupby(labels)
    # Each image's weighted distance from its class's mean: the classes' sizes are fixed, and no draw.
    weights = len(cells) / by_class.ngroups / by_class.transform("size")
    linear = cells.sub(by_class.transform("mean"), axis=0).mul(weights, axis=0) + balanced.mean
    return balanced.covering(seed_estimate(linear, level))


def pairwise_estimate(pairs: Mapping[tuple[Hashable, Hashable], float]) -> Estimate:
    """Average a measure of agreement between trained models, with an interval in which each counts once.

    Args:
        pairs: The measure for each two models, by their names.

    Returns:
        The mean, with a jackknife's interval over the models. Fewer than three get none.
    """
    models = {name for pair in pairs for name in pair}
    mean = Estimate(float(np.mean(list(pairs.values()))), n=len(models)) if pairs else Estimate()
    if mean.n < 3:
        return mean
    without = [np.mean([value for pair, value in pairs.items() if name not in pair]) for name in models]
    return t_interval(mean, math.sqrt((mean.n - 1) * np.var(without)), mean.n - 1)


def rate(hits: ArrayLike, level: float = 0.95) -> Estimate:
    """Estimate a proportion, with Wilson's interval, which keeps its width when every sample is a hit.

    Args:
        hits: True or false for each sample. A fraction is a shared hit, and makes the interval cautious.
        level: The confidence level.

    Returns:
        The share of hits.
    """
    from statsmodels.stats.proportion import proportion_confint

    plain = mean_interval(np.asarray(hits, dtype=float))
    if not plain.n:
        return plain
    low, high = proportion_confint(plain.mean * plain.n, plain.n, 1 - level, "wilson")
    return plain._replace(low=low, high=high).clipped((0, 1)).covering(Estimate.exact(plain.mean))


def rate_gap_interval(gaps: np.ndarray, level: float = 0.95) -> Estimate:
    """Average paired differences of hits, with Bonett and Price's (2012) interval.

    It adds one win and one loss, or two methods that agree on a few images would get an interval of no width.
    """
    plain = mean_interval(gaps)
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
    """Compute any statistic, with a percentile bootstrap's 95% confidence interval.

    Args:
        values: One for each sample.
        statistic: Reduces the last axis of an array of values.

    Returns:
        The statistic. Fewer than ten values get no interval.
    """
    given = np.asarray(values, dtype=float)
    complete = ~np.isnan(given)
    return resample(lambda draws: statistic(given[complete][draws]), complete)[0]


def least(gaps: Iterable[ArrayLike | tuple[ArrayLike, ArrayLike]]) -> Estimate:
    """Find the smallest of several means, such as those of paired differences.

    Args:
        gaps: Arrays of values, or pairs (values, classes) as `estimate` takes them.

    Returns:
        The smallest mean, with a Bonferroni-corrected interval.
    """
    pairs = [gap if isinstance(gap, tuple) else (gap, None) for gap in gaps]
    return extreme([estimate(values, classes, 1 - 0.05 / len(pairs)) for values, classes in pairs], np.min)


def lead(pairs: Iterable[tuple[ArrayLike, ArrayLike]]) -> Estimate:
    """Find the smallest of several differences between the means of two unpaired samples.

    Args:
        pairs: Two arrays of values each. The difference is the first minus the second.

    Returns:
        The smallest difference, with Welch's interval and Bonferroni's correction. Its n counts both samples.
    """
    from statsmodels.stats.weightstats import CompareMeans

    given = [[pd.Series(values, dtype=float) for values in pair] for pair in pairs]
    gaps = []
    for pair in given:
        first, second = (values.dropna() for values in pair)
        count = len(first) + len(second)
        gap = Estimate(first.mean() - second.mean(), n=count, not_ok=sum(map(len, pair)) - count)
        if min(len(first), len(second)) > 1 and first.var() + second.var():
            low, high = CompareMeans.from_data(first, second).tconfint_diff(
                0.05 / len(given), usevar="unequal"
            )
            gap = gap._replace(low=float(low), high=float(high))
        gaps.append(gap if len(first) and len(second) else Estimate())
    return extreme(gaps, np.min)


def cohens_d(first: ArrayLike, second: ArrayLike, level: float = 0.95) -> Estimate:
    r"""Compute Cohen's d, :math:`(\bar a - \bar b) / \sqrt{(s_a^2 + s_b^2) / 2}`.

    Args:
        first: The values a, with a row for each sample and, optionally, a column for each seed.
        second: The values b, for the same samples.
        level: The confidence level.

    Returns:
        d, with an interval from a bootstrap of paired rows. Several seeds add the spread of their own d.
        Fewer than ten rows get no interval.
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
