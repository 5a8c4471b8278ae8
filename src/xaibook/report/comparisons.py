"""Intervals, effect sizes and tests for values that are paired by sample."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from xaibook.report.display import Shown
from xaibook.report.rows import images_by_seeds
from xaibook.report.statistics import (
    Estimate,
    extreme,
    mean_interval,
    rate_interval,
    seed_interval,
    seed_moments,
    widened,
)
from xaibook.report.tables import table

RESAMPLES = 2000
LEAST_RESAMPLED = 10  # fewer samples get no bootstrap interval


def resamples(count: int) -> np.ndarray:
    """A bootstrap's draws of `count` samples, one in each row. They are the same in every run."""
    return np.random.default_rng(0).integers(count, size=(RESAMPLES, count))


def estimate(values: Any, classes: Any = None, level: float = 0.95) -> Estimate:
    """The mean of `values` with Student's interval. With `classes`, the mean of the classes' means.

    That is balanced accuracy if the values are hits. Its interval has Satterthwaite's degrees of freedom.
    Values from `with_seeds` get an interval that counts the training seeds as well as the images.
    """
    if (cells := images_by_seeds(values)) is not None:
        return _over_images_and_seeds(cells, None if classes is None else images_by_seeds(classes), level)
    values = np.asarray(values, dtype=float)
    plain = mean_interval(values, level)
    if classes is None or not plain.n:
        return plain
    groups = pd.Series(values).groupby(np.asarray(classes)).agg(["mean", "var", "count"]).query("count > 0")
    mean, parts = float(groups["mean"].mean()), groups["var"] / groups["count"] / len(groups) ** 2
    if parts.isna().any() or not parts.sum():  # no spread to go by, as when one class is always predicted
        return Estimate(mean, n=plain.n, not_ok=plain.not_ok)
    freedom = parts.sum() ** 2 / (parts**2 / (groups["count"] - 1)).sum()
    reach = float(stats.t.ppf((1 + level) / 2, freedom) * math.sqrt(parts.sum()))
    return plain._replace(mean=mean, low=mean - reach, high=mean + reach)


def _over_images_and_seeds(cells: pd.DataFrame, classes: Any, level: float) -> Estimate:
    if classes is None:
        return seed_interval(cells, level)
    labels = classes.iloc[:, 0].reindex(cells.index)
    found, means = estimate(cells.mean(axis=1), labels, level), cells.mean(axis=1).groupby(labels)
    # Each image's weighted distance from its class's mean: the classes' sizes are fixed, and no draw.
    weights = len(cells) / means.ngroups / means.transform("size")
    linear = cells.sub(means.transform("mean"), axis=0).mul(weights, axis=0) + found.mean
    return widened(found, seed_interval(linear, level))


def pairwise_estimate(pairs: Mapping[tuple[Any, Any], float]) -> Estimate:
    """Average a measure of agreement between trained models, with an interval in which each counts once.

    Args:
        pairs: The measure for each two models, by their names.

    Returns:
        The mean, with a jackknife's interval over the models. Fewer than three get none.
    """
    models = {name for pair in pairs for name in pair}
    if not pairs:
        return Estimate()
    found = Estimate(float(np.mean(list(pairs.values()))), n=len(models))
    if found.n < 3:
        return found
    without = [np.mean([value for pair, value in pairs.items() if name not in pair]) for name in models]
    return with_variances(found, 0, (found.n - 1) * float(np.var(without)), found.n - 1)


def rate(hits: Any) -> Estimate:
    """The share of true values, with Wilson's interval."""
    return rate_interval(np.asarray(hits, dtype=float))


def bootstrap(values: Any, statistic: Callable[[np.ndarray], Any]) -> Estimate:
    """Any `statistic` along the last axis, with a percentile interval. Fewer than ten values get none."""
    given = np.asarray(values, dtype=float)
    kept = given[~np.isnan(given)]
    found = Estimate(n=len(kept), not_ok=len(given) - len(kept))
    if len(kept) >= LEAST_RESAMPLED:
        low, high = np.quantile(statistic(kept[resamples(len(kept))]), [0.025, 0.975])
        found = found._replace(low=float(low), high=float(high))
    return found._replace(mean=float(statistic(kept))) if len(kept) else found


def least(gaps: Iterable[Any]) -> Estimate:
    """The smallest of several means, with a Bonferroni-corrected interval.

    Each gap is an array of values, or a pair (values, classes) as `estimate` takes them.
    """
    given = [each if isinstance(each, tuple) else (each, None) for each in gaps]
    found = [estimate(values, classes, 1 - 0.05 / len(given)) for values, classes in given]
    return extreme(found, np.min)


def lead(pairs: Iterable[tuple[Any, Any]]) -> Estimate:
    """The smallest of several differences between the means of two unpaired samples.

    Its interval is Welch's, with Bonferroni's correction, and its n counts both samples.
    """
    given, found = list(pairs), []
    for pair in given:
        first, second = (pd.Series(each, dtype=float).dropna() for each in pair)
        count = len(first) + len(second)
        gap = Estimate(first.mean() - second.mean(), n=count, not_ok=sum(map(len, pair)) - count)
        if min(len(first), len(second)) > 1 and first.var() + second.var():
            test = stats.ttest_ind(first, second, equal_var=False)
            low, high = test.confidence_interval(1 - 0.05 / len(given))
            gap = gap._replace(low=float(low), high=float(high))
        found.append(gap if len(first) and len(second) else Estimate())
    return extreme(found, np.min)


def cohens_d(first: Any, second: Any, level: float = 0.95) -> Estimate:
    r""":math:`(\bar a - \bar b) / \sqrt{(s_a^2 + s_b^2) / 2}`, with a percentile bootstrap's interval.

    Both have one row for each sample, and may have a column for each seed. Rows are resampled whole, and in
    pairs. Several seeds add the spread of their own d. Fewer than ten rows get no interval.
    """
    pairs = np.stack([np.asarray(each, dtype=float).reshape(len(each), -1) for each in (first, second)])
    whole = ~np.isnan(pairs).any((0, 2))
    pairs, count = pairs[:, whole], int(whole.sum())
    if count < 2:
        return Estimate(not_ok=len(whole))

    def effect(rows: np.ndarray) -> np.ndarray:
        both = pairs[:, rows].reshape(2, len(rows), -1)
        with np.errstate(divide="ignore", invalid="ignore"):
            return (both[0].mean(1) - both[1].mean(1)) / np.sqrt(both.var(2, ddof=1).mean(0))

    found = Estimate(float(effect(np.arange(count)[None])[0]), n=count, not_ok=len(whole) - count)
    if count < LEAST_RESAMPLED:
        return found
    resampled = effect(resamples(count))
    if (seeds := pairs.shape[2]) > 1:
        by_seed = (pairs[0] - pairs[1]).mean(0) / np.sqrt(pairs.var(1, ddof=1).mean(0))
        return with_variances(found, resampled.var(), by_seed.var(ddof=1) / seeds, seeds - 1, level)
    low, high = np.quantile(resampled, [(1 - level) / 2, (1 + level) / 2])
    return found._replace(low=float(low), high=float(high))


def with_variances(
    found: Estimate, of_images: float, of_seeds: float, freedom: int, level: float = 0.95
) -> Estimate:
    """Student's interval from two variances, of which the seeds' has few degrees of `freedom`."""
    total = of_images + of_seeds
    pooled = freedom * (total / of_seeds) ** 2 if of_seeds else math.inf
    reach = float(stats.t.ppf((1 + level) / 2, pooled) * math.sqrt(total))
    return found._replace(low=found.mean - reach, high=found.mean + reach)


def paired_table(gaps: Mapping[str, Any], caption: str = "") -> Shown:
    """A two-sided t test of each set of paired differences, with Bonferroni's correction for their number."""
    rows = []
    for name, values in gaps.items():
        cells = images_by_seeds(values)
        mean, error, freedom, _ = seed_moments(np.asarray(values)[:, None] if cells is None else cells)
        t = mean / error if error else math.nan
        p = float(np.minimum(2 * stats.t.sf(abs(t), freedom) * len(gaps), 1))
        rows.append([name, estimate(values, level=1 - 0.05 / len(gaps)), t, p_text(p)])
    key = f"Paired t tests. The 95% intervals and p are Bonferroni-corrected for {len(gaps)} comparisons."
    return table(rows, ["Comparison", "Difference", "t", "p"], f"{caption} {key}".strip())


def anova_table(
    cells: Mapping[tuple[str, str], pd.Series], factors: tuple[str, str], caption: str = ""
) -> Shown:
    """A two-way analysis of variance with repeated measures, of each pair of levels' values by sample.

    Its p uses the lower-bound correction, which needs no assumption of sphericity.
    """
    from statsmodels.stats.anova import AnovaRM  # takes a second to import

    wide = pd.DataFrame(dict(cells)).dropna().reset_index(drop=True)
    long = wide.rename_axis(index="sample", columns=["a", "b"]).unstack().rename("value").reset_index()
    fitted = AnovaRM(long, "value", "sample", ["a", "b"]).fit().anova_table
    rows = []
    for name, (ratio, above, below, _) in zip(
        [*factors, " × ".join(factors)], fitted.to_numpy(), strict=True
    ):
        share, p = ratio * above / (ratio * above + below), stats.f.sf(ratio, 1, len(wide) - 1)
        rows.append([name, f"{ratio:.1f}", f"{above:.0f} and {below:.0f}", p_text(p), float(share)])
    key = f"Repeated measures on {len(wide)} samples; p has the lower-bound correction for sphericity."
    return table(rows, ["Effect", "F", "Degrees of freedom", "p", "Partial η²"], f"{caption} {key}".strip())


def p_text(value: float) -> str:
    return "–" if math.isnan(value) else "<\xa00.001" if value < 0.001 else f"{value:.3f}"
