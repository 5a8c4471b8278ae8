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

    def __str__(self) -> str:
        if not self.n:
            return "not measured"
        return f"{self.brief()} (n = {self.n}{f', {self.not_ok} not scored' if self.not_ok else ''})"

    def __neg__(self) -> "Estimate":
        return self._replace(mean=-self.mean, low=-self.high, high=-self.low)

    def brief(self) -> str:
        interval = "" if math.isnan(self.low) else f" [{rounded(self.low)}, {rounded(self.high)}]"
        return rounded(self.mean) + interval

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


def rounded(value: float) -> str:
    # The nudge rounds a published 0.495 up, as people do, although the nearest float is just below it.
    return f"{round(value * (1 + 1e-12), 2) + 0.0:.2f}".replace("-", "−")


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
