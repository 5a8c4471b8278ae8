"""Statistics of models that were each trained from several seeds, and all tested on the same images.

Both the seeds and the images are draws, and an interval that leaves either out is too narrow.
"""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import optimize, stats

from xaibook.errors import unknown
from xaibook.report.comparisons import cohens_d, p_text
from xaibook.report.display import Shown
from xaibook.report.statistics import Estimate
from xaibook.report.tables import table

if TYPE_CHECKING:
    from xaibook.experiments.studies import Outcome

POWER = 0.8


def by_seed(runs: Iterable["Outcome"], measure: str, view: str = "plain") -> pd.DataFrame:
    """One measure of concept models' studies, with a row for each image and a column for each seed."""
    columns = {}
    for run in runs:
        rows = run.tables["images"].set_index("sample")
        if view not in (views := rows["view"].unique()):
            raise unknown("view", view, views)
        if measure not in rows:
            raise unknown("measure", measure, rows.columns.drop("view"))
        columns[run.study.seed] = rows.loc[rows["view"] == view, measure]
    return pd.DataFrame(columns)


def seed_estimate(
    values: Any, level: float = 0.95, bounds: tuple[float, float] = (-math.inf, math.inf)
) -> Estimate:
    """The mean of a table of images by seeds, with an interval for new images and a new training.

    The interval is cut at `bounds`. With one seed, it speaks of new images alone.
    """
    mean, error, freedom, count = _moments(values)
    reach = float(stats.t.ppf((1 + level) / 2, freedom)) * error
    low, high = np.clip([mean - reach, mean + reach], *bounds).tolist()
    return Estimate(mean, low, high, count, len(values) - count)


def detectable_gap(gaps: Any) -> float:
    """The true mean of `gaps`, images by seeds, that a two-sided test at 5% would find four times in five."""
    _, error, freedom, _ = _moments(gaps)
    if math.isnan(error):
        return math.nan
    critical = stats.t.ppf(0.975, freedom)
    shift = optimize.brentq(lambda at: stats.nct.sf(critical, freedom, at) - POWER, 0, 2 * critical + 2)
    return float(shift * error)


def seed_table(pairs: Mapping[str, tuple[pd.DataFrame, pd.DataFrame]], caption: str = "") -> Shown:
    """For each pair of tables of images by seeds: the difference, its paired test and its effect size."""
    rows = []
    for name, (first, second) in pairs.items():
        mean, error, freedom, _ = _moments(gaps := first - second)
        p = 2 * stats.t.sf(abs(mean) / error, freedom) if error else math.nan
        effect = cohens_d(first, second.reindex_like(first)).mean
        rows.append([name, seed_estimate(gaps), p_text(p), effect, detectable_gap(gaps)])
    key = (
        "Each t test is paired by image and by seed, and is not corrected for the others. Cohen's d is the "
        "difference over the spread between images. “Detectable” is the smallest true difference that the "
        "test would find four times in five."
    )
    return table(rows, ["Comparison", "Difference", "p", "d", "Detectable"], f"{caption} {key}".strip())


def _moments(values: Any) -> tuple[float, float, float, int]:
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
