"""Statistics of models that were each trained from several seeds, and all tested on the same images.

Both the seeds and the images are draws, and an interval that leaves either out is too narrow.
"""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd
from scipy import optimize, stats

from xaibook.errors import unknown
from xaibook.report.comparisons import cohens_d, p_text
from xaibook.report.display import Shown
from xaibook.report.statistics import Estimate, seed_interval, seed_moments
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
    return seed_interval(values, level, bounds)


def detectable_gap(gaps: Any) -> float:
    """The true mean of `gaps`, images by seeds, that a two-sided test at 5% would find four times in five."""
    _, error, freedom, _ = seed_moments(gaps)
    if math.isnan(error):
        return math.nan
    critical = stats.t.ppf(0.975, freedom)
    shift = optimize.brentq(lambda at: stats.nct.sf(critical, freedom, at) - POWER, 0, 2 * critical + 2)
    return float(shift * error)


def seed_table(pairs: Mapping[str, tuple[pd.DataFrame, pd.DataFrame]], caption: str = "") -> Shown:
    """For each pair of tables of images by seeds: the difference, its paired test and its effect size."""
    rows = []
    for name, (first, second) in pairs.items():
        mean, error, freedom, _ = seed_moments(gaps := first - second)
        p = 2 * stats.t.sf(abs(mean) / error, freedom) if error else math.nan
        effect = cohens_d(first, second.reindex_like(first)).mean
        rows.append([name, seed_estimate(gaps), p_text(p), effect, detectable_gap(gaps)])
    key = (
        "Each t test is paired by image and by seed, and is not corrected for the others. Cohen's d is the "
        "difference over the spread between images. “Detectable” is the smallest true difference that the "
        "test would find four times in five."
    )
    return table(rows, ["Comparison", "Difference", "p", "d", "Detectable"], f"{caption} {key}".strip())
