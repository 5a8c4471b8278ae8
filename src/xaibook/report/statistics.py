"""Means with their intervals."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats


class Estimate(NamedTuple):
    """A mean of `n` values with its interval, and how many rows had no value. It prints as all of that."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan
    n: int = 0
    not_ok: int = 0

    @classmethod
    def exact(cls, value: float, n: int = 1) -> "Estimate":
        """Make an estimate with no sampling error: `value`, such as a count, found from `n` samples."""
        return cls(float(value), float(value), float(value), n)

    def __str__(self) -> str:
        return f"{self.brief()} ({self.counts()})" if self.n else "not measured"

    def counts(self) -> str:
        return f"n = {self.n}, {self.not_ok} not scored" if self.not_ok else f"n = {self.n}"

    def __neg__(self) -> "Estimate":
        return self._replace(mean=-self.mean, low=-self.high, high=-self.low)

    def brief(self, decimals: int = 2) -> str:
        mean, low, high = (rounded(each, decimals) for each in self[:3])
        return mean if math.isnan(self.low) else f"{mean} [{low}, {high}]"

    def side(self) -> str:
        """Words for a difference that stay true: which side of 0 the whole interval is on."""
        return "above" if self.low > 0 else "below" if self.high < 0 else "not distinguishable from"


def extreme(estimates: Sequence[Estimate], pick: Any) -> Estimate:
    """The least or the greatest of several estimates, with the same pick of their intervals' ends.

    It is not measured unless all of them are.
    """
    if not estimates or not all(each.n for each in estimates):
        return Estimate()
    means, lows, highs, _, _ = zip(*estimates, strict=True)
    return estimates[means.index(pick(means))]._replace(low=float(pick(lows)), high=float(pick(highs)))


def rounded(value: float, decimals: int = 2) -> str:
    # The nudge rounds a published 0.495 up, as people do, although the nearest float is just below it.
    return f"{round(value * (1 + 1e-12), decimals) + 0.0:.{decimals}f}".replace("-", "−")


def as_published(value: float) -> str:
    """With the digits that it was given with."""
    return f"{round(value, 6) + 0.0:g}".replace("-", "−")


def decimals_for(found: Estimate, bounds: Sequence[float]) -> int:
    """The fewest decimals, from two, that keep an interval's ends apart and on their side of each bound."""
    ends = np.array([each for each in found[1:3] if not math.isnan(each)])
    sides = np.sign(np.subtract.outer(ends, bounds).round(9))
    for decimals in range(2, 6):
        shown = ends.round(decimals)
        apart = len(set(shown)) == len(set(ends.round(9)))
        if apart and (np.sign(np.subtract.outer(shown, bounds).round(9)) == sides).all():
            return decimals
    return 6


def mean_interval(
    values: np.ndarray, level: float = 0.95, bounds: tuple[float, float] = (-math.inf, math.inf)
) -> Estimate:
    """Student's t interval, cut at `bounds`. NaNs are counted, and left out."""
    kept = values[~np.isnan(values)]
    count, missing = len(kept), len(values) - len(kept)
    if count < 2:
        return Estimate(float(kept[0]) if count else math.nan, n=count, not_ok=missing)
    mean = float(kept.mean())
    reach = float(stats.t.ppf((1 + level) / 2, count - 1) * kept.std(ddof=1) / math.sqrt(count))
    return Estimate(mean, max(mean - reach, bounds[0]), min(mean + reach, bounds[1]), count, missing)


def median_interval(values: np.ndarray) -> Estimate:
    """The sign test's 95% interval, which assumes no distribution. Fewer than six values get none."""
    plain = mean_interval(values)
    if not plain.n:
        return plain
    kept = values[~np.isnan(values)]
    low, high = stats.quantile_test(kept).confidence_interval()
    return plain._replace(mean=float(np.median(kept)), low=float(low), high=float(high))


def rate_interval(hits: np.ndarray, level: float = 0.95) -> Estimate:
    """Wilson's interval, which keeps its width when every sample is a hit. Shared hits make it cautious."""
    plain = mean_interval(hits)
    if not plain.n:
        return plain
    weight = float(stats.norm.ppf((1 + level) / 2)) ** 2 / plain.n
    centre = (plain.mean + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * plain.mean * (1 - plain.mean) + weight**2 / 4) / (1 + weight)
    return plain._replace(
        low=min(max(centre - reach, 0), plain.mean), high=max(min(centre + reach, 1), plain.mean)
    )


def rate_gap_interval(gaps: np.ndarray, level: float = 0.95) -> Estimate:
    """For paired differences of hits: Bonett and Price's (2012) interval, which adds one win and one loss.

    Without them, two methods that agree on a handful of photos would get an interval of no width.
    """
    plain = mean_interval(gaps)
    if not plain.n:
        return plain
    padded = np.append(gaps[~np.isnan(gaps)], [1, -1])
    centre = float(padded.mean())
    reach = float(stats.norm.ppf((1 + level) / 2) * padded.std() / math.sqrt(len(padded)))
    return plain._replace(low=max(centre - reach, -1), high=min(centre + reach, 1))


def seed_interval(
    values: Any, level: float = 0.95, bounds: tuple[float, float] = (-math.inf, math.inf)
) -> Estimate:
    """For a table of images by seeds: Student's interval for new images and a new training."""
    mean, error, freedom, count = seed_moments(values)
    reach = float(stats.t.ppf((1 + level) / 2, freedom)) * error
    low, high = np.clip([mean - reach, mean + reach], *bounds).tolist()
    return Estimate(mean, low, high, count, len(values) - count)


def widened(found: Estimate, other: Estimate) -> Estimate:
    """`found`, with an interval that also covers `other`'s."""
    return found._replace(
        low=float(np.fmin(found.low, other.low)), high=float(np.fmax(found.high, other.high))
    )


def seed_moments(values: Any) -> tuple[float, float, float, int]:
    r"""The mean, its standard error, that error's degrees of freedom, and the number of whole rows.

    In a two-way model with random effects, the variance of the mean of N by S values is
    :math:`(MS_\mathrm{seed} + \max(MS_\mathrm{image} - MS_\mathrm{residual}, 0)) / NS`. The degrees of
    freedom are Satterthwaite's.
    """
    cells = np.asarray(values, dtype=float)
    cells = cells[~np.isnan(cells).any(1)]
    count, seeds = cells.shape
    if count < 2:
        return float(cells.mean()) if count else math.nan, math.nan, math.nan, count
    of_images, of_seeds, spare = seeds * cells.mean(1).var(ddof=1), 0.0, max(seeds - 1, 1)
    if seeds > 1:
        residuals = cells - cells.mean(0) - cells.mean(1, keepdims=True) + cells.mean()
        of_images = max(of_images - (residuals**2).sum() / (count - 1) / spare, 0)
        of_seeds = count * cells.mean(0).var(ddof=1)
    total, spread = of_images + of_seeds, of_images**2 / (count - 1) + of_seeds**2 / spare
    return float(cells.mean()), math.sqrt(total / cells.size), total**2 / spread if spread else spare, count
