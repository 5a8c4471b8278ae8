"""Intervals, effect sizes and tests for values that are paired by sample."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from xaibook.report.display import Shown
from xaibook.report.statistics import Estimate, extreme, mean_interval, rate_interval
from xaibook.report.tables import table

RESAMPLES = 2000
LEAST_RESAMPLED = 10  # fewer samples get no bootstrap interval


def resamples(count: int) -> np.ndarray:
    """A bootstrap's draws of `count` samples, one in each row. They are the same in every run."""
    return np.random.default_rng(0).integers(count, size=(RESAMPLES, count))


def estimate(values: Any, classes: Any = None, level: float = 0.95) -> Estimate:
    """The mean of `values` with Student's interval. With `classes`, the mean of the classes' means.

    That is balanced accuracy if the values are hits. Its interval has Satterthwaite's degrees of freedom.
    """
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
    pairs. Fewer than ten rows get no interval.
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
    low, high = np.quantile(resampled, [(1 - level) / 2, (1 + level) / 2])
    return found._replace(low=float(low), high=float(high))


def paired_table(gaps: Mapping[str, Any], caption: str = "") -> Shown:
    """A two-sided t test of each set of paired differences, with Bonferroni's correction for their number."""
    rows = []
    for name, values in gaps.items():
        values = np.asarray(values, dtype=float)
        test = stats.ttest_1samp(values, 0, nan_policy="omit")
        found = estimate(values, level=1 - 0.05 / len(gaps))
        rows.append([name, found, float(test.statistic), p_text(min(test.pvalue * len(gaps), 1))])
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
