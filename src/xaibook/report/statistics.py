"""An estimate with its confidence interval: how one is computed, and how it prints.

statsmodels is imported where it is used, to keep `import xaibook.report` quick.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 2000
LEAST_RESAMPLED = 10  # fewer samples get no bootstrap interval
Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)


class Estimate(NamedTuple):
    """A `mean` of `n` samples with its confidence interval, `low` to `high`. `not_ok` more had no value."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan
    n: int = 0
    not_ok: int = 0

    @classmethod
    def exact(cls, value: float, n: int = 1) -> "Estimate":
        """Make an estimate with no sampling error: `value`, such as a count, from `n` samples."""
        return cls(float(value), float(value), float(value), n)

    def __str__(self) -> str:
        return f"{self.brief()} ({self.counts()})" if self.n else "not measured"

    def __neg__(self) -> "Estimate":
        return self._replace(mean=-self.mean, low=-self.high, high=-self.low)

    def brief(self, decimals: int = 2) -> str:
        """Format the mean and its interval, with `decimals` places."""
        mean, low, high = (rounded(number, decimals) for number in self[:3])
        return mean if math.isnan(self.low) else f"{mean} [{low}, {high}]"

    def counts(self) -> str:
        return f"n = {self.n}, {self.not_ok} not scored" if self.not_ok else f"n = {self.n}"

    def side(self) -> str:
        """Return "above", "below" or "not distinguishable from", by where the interval lies relative to 0."""
        return "above" if self.low > 0 else "below" if self.high < 0 else "not distinguishable from"

    def clipped(self, bounds: Bounds) -> "Estimate":
        return self._replace(low=max(self.low, bounds[0]), high=min(self.high, bounds[1]))

    def covering(self, other: "Estimate") -> "Estimate":
        low = np.fmin(self.low, other.low)
        return self._replace(low=float(low), high=float(np.fmax(self.high, other.high)))


def extreme(estimates: Sequence[Estimate], pick: Callable[[Sequence[float]], float]) -> Estimate:
    """Pick the least or the greatest mean, and likewise each end. All the estimates must be measured."""
    if not estimates or not all(estimate.n for estimate in estimates):
        return Estimate()
    means, lows, highs, _, _ = zip(*estimates, strict=True)
    return estimates[means.index(pick(means))]._replace(low=float(pick(lows)), high=float(pick(highs)))


def rounded(value: float, decimals: int = 2) -> str:
    # The nudge rounds a published 0.495 up, as people do, although the nearest float is just below it.
    return f"{round(value * (1 + 1e-12), decimals) + 0.0:.{decimals}f}".replace("-", "−")


def as_published(value: float) -> str:
    """Format a number with the digits that it was given with."""
    return f"{round(value, 6) + 0.0:g}".replace("-", "−")


def decimals_for(estimate: Estimate, bounds: Sequence[float]) -> int:
    """Count the decimals, from two, that keep an interval's ends apart and on their side of each bound."""
    ends = np.array([end for end in (estimate.low, estimate.high) if not math.isnan(end)])
    sides = np.sign(np.subtract.outer(ends, bounds).round(9))
    for decimals in range(2, 6):
        shown = ends.round(decimals)
        apart = len(set(shown)) == len(set(ends.round(9)))
        if apart and (np.sign(np.subtract.outer(shown, bounds).round(9)) == sides).all():
            return decimals
    return 6


def t_interval(estimate: Estimate, error: float, dof: float, level: float = 0.95) -> Estimate:
    """Give `estimate` Student's interval, from a standard error and its degrees of freedom."""
    from statsmodels.stats.weightstats import _tconfint_generic  # documented, despite its name

    low, high = _tconfint_generic(estimate.mean, error, dof, 1 - level, "two-sided")
    return estimate._replace(low=float(low), high=float(high))


def seed_estimate(values: ArrayLike, level: float = 0.95, bounds: Bounds = UNBOUNDED) -> Estimate:
    """Average over images and training seeds, with Student's interval for new images and a new training.

    Args:
        values: A row for each image and a column for each seed. With one seed, only the images are random.
            An image that lacks a value counts as `not_ok`.
        level: The confidence level.
        bounds: Where the interval is cut.
    """
    mean, error, dof = seed_moments(values)
    return t_interval(mean, error, dof, level).clipped(bounds)


def seed_moments(values: ArrayLike) -> tuple[Estimate, float, float]:
    r"""Return the mean of the complete rows, its standard error and Satterthwaite's degrees of freedom.

    In a two-way model with random effects, the variance of the mean of N by S values is
    :math:`(MS_\mathrm{seed} + \max(MS_\mathrm{image} - MS_\mathrm{residual}, 0)) / NS`.
    """
    given = np.column_stack([np.asarray(values, dtype=float)])  # a flat array is one seed
    cells = given[~np.isnan(given).any(1)]
    images, seeds = cells.shape
    mean = Estimate(float(cells.mean()) if images else math.nan, n=images, not_ok=len(given) - images)
    if images < 2:
        return mean, math.nan, math.nan
    of_images = seeds * cells.mean(1).var(ddof=1)
    if seeds == 1:
        return mean, math.sqrt(of_images / images), images - 1
    residuals = cells - cells.mean(0) - cells.mean(1, keepdims=True) + cells.mean()
    of_images = max(of_images - (residuals**2).sum() / (images - 1) / (seeds - 1), 0)
    of_seeds = images * cells.mean(0).var(ddof=1)
    dof = satterthwaite([of_images, of_seeds], [images - 1, seeds - 1])
    return mean, math.sqrt((of_images + of_seeds) / cells.size), dof


def satterthwaite(variances: ArrayLike, dofs: ArrayLike) -> float:
    """Return the degrees of freedom of a sum of variances."""
    spread = np.sum(np.square(variances) / dofs)
    return float(np.sum(variances) ** 2 / spread) if spread else math.inf


def resample(
    statistic: Callable[[np.ndarray], ArrayLike],
    complete: np.ndarray,
    level: float = 0.95,
    *,
    weighted: bool = False,
    between: tuple[float, int] | None = None,
) -> list[Estimate]:
    """Bootstrap each of a statistic's outputs over the `complete` samples. Every run makes the same draws.

    Along its last axis, `statistic` gets the indices drawn or, if `weighted`, how often each was drawn.
    `between` is a variance between trained models and its degrees of freedom, to add to the bootstrap's.
    The interval is then Student's, and otherwise a percentile interval.
    """
    count = int(complete.sum())
    means = np.atleast_1d(statistic(np.ones(count) if weighted else np.arange(count))) if count else [np.nan]
    estimates = [Estimate(float(mean), n=count, not_ok=len(complete) - count) for mean in means]
    if count < LEAST_RESAMPLED:
        return estimates
    generator = np.random.default_rng(0)
    if weighted:
        draws = generator.multinomial(count, np.full(count, 1 / count), RESAMPLES)
    else:
        draws = generator.integers(count, size=(RESAMPLES, count))

    def interval(estimate: Estimate, replicates: np.ndarray) -> Estimate:
        if between is None:
            low, high = np.quantile(replicates, [(1 - level) / 2, (1 + level) / 2])
            return estimate._replace(low=float(low), high=float(high))
        variances = [replicates.var(), between[0]]
        dof = satterthwaite(variances, [math.inf, between[1]])
        return t_interval(estimate, math.sqrt(sum(variances)), dof, level)

    return list(map(interval, estimates, np.reshape(statistic(draws), (RESAMPLES, -1)).T))
