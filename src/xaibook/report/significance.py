"""Tables of hypothesis tests on paired values, and the effect that such a test can detect."""

import math
from collections.abc import Mapping

import pandas as pd
from numpy.typing import ArrayLike
from scipy import optimize, stats

from xaibook.report.comparisons import cohens_d, estimate
from xaibook.report.outcomes import POWER
from xaibook.report.rows import images_by_seeds
from xaibook.report.statistics import seed_estimate, seed_moments
from xaibook.report.tables import Table, TableCell, table


def p_cell(p: float) -> TableCell:
    return TableCell(float(p), "–" if math.isnan(p) else "<\xa00.001" if p < 0.001 else f"{p:.3f}")


def bonferroni(p_values: Mapping[str, float]) -> dict[str, float]:
    from statsmodels.stats.multitest import multipletests

    corrected = multipletests(list(p_values.values()), method="bonferroni")[1] if p_values else []
    return dict(zip(p_values, corrected, strict=True))


def _t_test(gaps: ArrayLike) -> tuple[float, float]:
    """Return t and its two-sided p, for a value for each image, or for each image and seed."""
    from statsmodels.stats.weightstats import _tstat_generic  # documented, despite its name

    cells = images_by_seeds(gaps)
    mean, error, dof = seed_moments(pd.DataFrame(gaps) if cells is None else cells)
    return _tstat_generic(mean.mean, 0, error or math.nan, dof, "two-sided")


def paired_table(gaps: Mapping[str, ArrayLike], caption: str = "") -> Table:
    """Run two-sided paired t tests, with Bonferroni's correction for their number.

    Args:
        gaps: Each comparison's differences by sample, under its name.
        caption: The start of the caption.

    Returns:
        A table of each mean difference, t and p.
    """
    tests = {name: _t_test(values) for name, values in gaps.items()}
    rows = [
        [name, estimate(gaps[name], level=1 - 0.05 / len(gaps)), tests[name][0], p_cell(p)]
        for name, p in bonferroni({name: p for name, (_, p) in tests.items()}).items()
    ]
    key = f"Paired t tests. The 95% intervals and p are Bonferroni-corrected for {len(gaps)} comparisons."
    return table(rows, ["Comparison", "Difference", "t", "p"], f"{caption} {key}".strip())


def seed_table(pairs: Mapping[str, tuple[pd.DataFrame, pd.DataFrame]], caption: str = "") -> Table:
    """Compare models that were each trained from several seeds, and all tested on the same images.

    Args:
        pairs: Each comparison's two tables of images by seeds, under its name.
        caption: The start of the caption.

    Returns:
        A table of each mean difference, its p, Cohen's d and its `detectable_gap`.
    """
    rows = []
    for name, (first, second) in pairs.items():
        gaps = first - second
        effect = cohens_d(first, second.reindex_like(first)).mean
        rows.append([name, seed_estimate(gaps), p_cell(_t_test(gaps)[1]), effect, detectable_gap(gaps)])
    key = (
        "Each t test is paired by image and by seed, and is not corrected for the others. Cohen's d is the "
        "difference over the spread between images. “Detectable” is the smallest true difference that the "
        "test would find four times in five."
    )
    return table(rows, ["Comparison", "Difference", "p", "d", "Detectable"], f"{caption} {key}".strip())


def detectable_gap(gaps: ArrayLike) -> float:
    """Find the minimum detectable effect of a two-sided t test at the 5% level.

    Args:
        gaps: Differences, with a row for each image and a column for each seed.

    Returns:
        The true mean that the test finds, with the right sign, at 80% power. NaN for fewer than two images.
    """
    from statsmodels.stats.power import TTestPower

    _, error, dof = seed_moments(gaps)
    if not error > 0:
        return error
    # The effect is in standard errors, so n is 1. `solve_power` takes no degrees of freedom.
    shift = optimize.brentq(lambda at: TTestPower().power(at, 1, 0.025, dof, "larger") - POWER, 0, 30)
    return float(shift * error)


def anova_table(
    cells: Mapping[tuple[str, str], pd.Series], factors: tuple[str, str], caption: str = ""
) -> Table:
    """Run a two-way repeated-measures ANOVA.

    Args:
        cells: The values by sample, under each pair of the factors' levels.
        factors: The two factors' names.
        caption: The start of the caption.

    Returns:
        A table of both effects and their interaction. p has the lower-bound correction for sphericity.
    """
    from statsmodels.stats.anova import AnovaRM

    wide = pd.DataFrame(dict(cells)).dropna().reset_index(drop=True)
    long = wide.rename_axis(index="sample", columns=["a", "b"]).unstack().rename("value").reset_index()
    fitted = AnovaRM(long, "value", "sample", ["a", "b"]).fit().anova_table.to_numpy()
    rows = []
    for name, (f, effect, error, _) in zip([*factors, " × ".join(factors)], fitted, strict=True):
        dof = TableCell({"effect": effect, "error": error}, f"{effect:.0f} and {error:.0f}")
        p = p_cell(stats.f.sf(f, 1, len(wide) - 1))
        rows.append([name, TableCell(f, f"{f:.1f}"), dof, p, f * effect / (f * effect + error)])
    key = f"Repeated measures on {len(wide)} samples; p has the lower-bound correction for sphericity."
    return table(rows, ["Effect", "F", "Degrees of freedom", "p", "Partial η²"], f"{caption} {key}".strip())
