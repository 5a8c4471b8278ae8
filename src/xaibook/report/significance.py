"""Hypothesis tests on paired values and on the methods' ranks.

A block has a row for each sample and a column for each method, with higher values better: see `Scores.block`.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy import optimize, stats

from xaibook.errors import InputError
from xaibook.report.comparisons import cohens_d, estimate
from xaibook.report.figures import WIDTH, Panel, Plot, plot
from xaibook.report.names import method_colour, method_title
from xaibook.report.outcomes import POWER
from xaibook.report.rows import images_by_seeds
from xaibook.report.statistics import Estimate, resample, seed_estimate, seed_moments
from xaibook.report.tables import Table, TableCell, table

LEAST_BLOCK = 30  # samples: the tests' distributions are large-sample ones
Pairs = Sequence[tuple[pd.DataFrame, pd.DataFrame]]


def _p_cell(p: float) -> TableCell:
    return TableCell(float(p), "–" if math.isnan(p) else "<\xa00.001" if p < 0.001 else f"{p:.3f}")


def _bonferroni(p_values: Mapping[str, float]) -> dict[str, float]:
    from statsmodels.stats.multitest import multipletests

    corrected = multipletests(list(p_values.values()), method="bonferroni")[1] if p_values else []
    return dict(zip(p_values, corrected, strict=True))


def _t_test(gaps: ArrayLike) -> tuple[float, float]:
    """Return t and its two-sided p, for a value for each image, or for each image and seed."""
    from statsmodels.stats.weightstats import _tstat_generic  # documented, despite its name

    cells = images_by_seeds(gaps)
    mean, error, dof = seed_moments(gaps if cells is None else cells)
    return _tstat_generic(mean.mean, 0, error or math.nan, dof, "two-sided")


def paired_table(gaps: Mapping[str, ArrayLike], caption: str = "") -> Table:
    """Tabulate two-sided paired t tests, with Bonferroni's correction: each mean difference, t and p.

    `gaps` has each comparison's differences by sample, under its name. `caption` starts the caption.
    """
    tests = {name: _t_test(values) for name, values in gaps.items()}
    rows = [
        [name, estimate(gaps[name], level=1 - 0.05 / len(gaps)), tests[name][0], _p_cell(p)]
        for name, p in _bonferroni({name: p for name, (_, p) in tests.items()}).items()
    ]
    key = f"Paired t tests. The 95% intervals and p are Bonferroni-corrected for {len(gaps)} comparisons."
    return table(rows, ["Comparison", "Difference", "t", "p"], f"{caption} {key}".strip())


def seed_table(pairs: Mapping[str, tuple[pd.DataFrame, pd.DataFrame]], caption: str = "") -> Table:
    """Compare models trained from several seeds: each mean difference, p, Cohen's d and `detectable_gap`.

    `pairs` has each comparison's two tables of the same images by seeds. `caption` starts the caption.
    """
    rows = []
    for name, (first, second) in pairs.items():
        gaps = first - second
        effect = cohens_d(first, second.reindex_like(first)).mean
        rows.append([name, seed_estimate(gaps), _p_cell(_t_test(gaps)[1]), effect, detectable_gap(gaps)])
    key = (
        "Each t test is paired by image and by seed, and is not corrected for the others. Cohen's d is the "
        "difference over the spread between images. “Detectable” is the smallest true difference that the "
        "test would find four times in five."
    )
    return table(rows, ["Comparison", "Difference", "p", "d", "Detectable"], f"{caption} {key}".strip())


def detectable_gap(gaps: ArrayLike) -> float:
    """Return the true mean that a two-sided t test at 5% finds, with the right sign, at 80% power.

    `gaps` are differences, with a row for each image and a column for each seed. Under two images give NaN.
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
    """Tabulate a two-way repeated-measures ANOVA. p has the lower-bound correction for sphericity.

    Args:
        cells: The values by sample, under each pair of the factors' levels.
        factors: The two factors' names.
        caption: The start of the caption.
    """
    from statsmodels.stats.anova import AnovaRM

    wide = pd.DataFrame(dict(cells)).dropna().reset_index(drop=True)
    long = wide.rename_axis(index="sample", columns=["a", "b"]).unstack().rename("value").reset_index()
    fitted = AnovaRM(long, "value", "sample", ["a", "b"]).fit().anova_table.to_numpy()
    rows = []
    for name, (f, effect, error, _) in zip([*factors, " × ".join(factors)], fitted, strict=True):
        dof = TableCell({"effect": effect, "error": error}, f"{effect:.0f} and {error:.0f}")
        p = _p_cell(stats.f.sf(f, 1, len(wide) - 1))
        rows.append([name, TableCell(f, f"{f:.1f}"), dof, p, f * effect / (f * effect + error)])
    key = f"Repeated measures on {len(wide)} samples; p has the lower-bound correction for sphericity."
    return table(rows, ["Effect", "F", "Degrees of freedom", "p", "Partial η²"], f"{caption} {key}".strip())


def _testable(block: pd.DataFrame) -> bool:
    return len(block) >= LEAST_BLOCK and block.shape[1] >= 3


def friedman_table(blocks: Mapping[str, pd.DataFrame], caption: str = "") -> Table:
    """Tabulate Friedman's test on each of `blocks`, from `Scores.block` by name, with at least 30 samples.

    It gives χ², a Bonferroni-corrected p and Kendall's W, which is 0 if samples rank the methods at random
    and 1 if all alike. `caption` starts the caption.
    """
    tests = {name: stats.friedmanchisquare(*b.to_numpy().T) for name, b in blocks.items() if _testable(b)}
    corrected = _bonferroni({name: test.pvalue for name, test in tests.items()})
    rows = []
    for name, block in blocks.items():
        samples, methods = block.shape
        result: list[object] = [None, TableCell(None, "not tested"), None]
        if name in tests:
            chi2 = tests[name].statistic
            concordance = chi2 / samples / (methods - 1)
            result = [TableCell(chi2, f"{chi2:.1f}"), _p_cell(corrected[name]), concordance]
        rows.append([name, methods, samples, *result])
    key = f"A test needs a block of {LEAST_BLOCK} images; p is Bonferroni-corrected for {len(tests)} tests."
    return table(rows, ["Scores", "Methods", "Images", "χ²", "p", "Kendall's W"], f"{caption} {key}".strip())


def critical_difference(block: pd.DataFrame) -> float:
    r"""Return the gap in mean rank that Nemenyi's test needs for k methods on n samples (Demšar, 2006).

    It is :math:`q_{0.05} \sqrt{k (k + 1) / 12 n}`, where q is the studentised range's quantile.
    """
    samples, methods = block.shape
    quantile = stats.studentized_range.ppf(0.95, methods, math.inf)
    return float(quantile * math.sqrt(methods * (methods + 1) / (12 * samples)))


def rank_agreement(pairs: Pairs, less: Pairs = ()) -> Estimate:
    """Compute Kendall's tau-b between the methods' means in two blocks, on what all the blocks share.

    Student's interval comes from a bootstrap's variance over the samples; fewer than ten get none.
    More than three blocks are each taken for a trained network, and a jackknife adds their variance.

    Args:
        pairs: Pairs of results of `Scores.block`, whose taus are averaged.
        less: Further pairs, whose average tau is subtracted.
    """
    if not pairs:
        raise InputError("A rank agreement needs at least one pair of blocks.")
    blocks = {id(block): block for pair in [*pairs, *less] for block in pair}
    methods = sorted(set.intersection(*(set(block.columns) for block in blocks.values())))
    samples = sorted(set.intersection(*(set(block.index) for block in blocks.values())))
    if len(methods) < 2 or not samples:
        return Estimate()
    one, other = np.triu_indices(len(methods), 1)
    values = {key: block.loc[samples, methods].to_numpy() for key, block in blocks.items()}

    def agreement(weights: np.ndarray, without: int = 0) -> np.ndarray:
        orders = {}  # which of each two methods leads, as a unit vector: tau-b is a cosine between two
        for key, block in values.items():
            signs = np.sign((weights @ (block[:, one] - block[:, other])).round(12))
            orders[key] = signs / np.maximum(np.linalg.norm(signs, axis=-1, keepdims=True), 1)

        def tau(chosen: Pairs) -> np.ndarray:
            kept = [pair for pair in chosen if without not in map(id, pair)] or chosen
            return np.mean([(orders[id(first)] * orders[id(second)]).sum(-1) for first, second in kept], 0)

        return tau(pairs) - (tau(less) if less else 0)

    dof = max(len(blocks) - 1, 1)
    jackknife = dof * np.var([agreement(np.ones(len(samples)), key) for key in blocks]) if dof > 2 else 0
    (result,) = resample(agreement, np.full(len(samples), True), weighted=True, between=(jackknife, dof))
    return result.clipped((-2, 2) if less else (-1, 1))


def rank_plot(blocks: Mapping[str, pd.DataFrame], caption: str = "") -> Plot:
    """Draw a critical-difference diagram, which joins the methods that Nemenyi's test cannot tell apart.

    Each of `blocks`, from `Scores.block` by title, gets a panel if it has 30 samples. It is upright, unlike
    Demšar's, so that many names fit a narrow page. `caption` starts the caption.
    """
    panels = []
    for title, block in blocks.items():
        if _testable(block):
            ranks = block.rank(axis=1, ascending=False).mean().sort_values(kind="stable")
            listed = ", ".join(f"{method_title(name)} {rank:.1f}" for name, rank in ranks.items())
            alt = f"Critical-difference diagram of {title}. Mean ranks: {listed}."
            settings = {"title": f"{title} (n = {len(block)})", "xlabel": "Mean rank (1 is best)"}
            draw = partial(_draw_ranks, ranks, critical_difference(block))
            panels.append(Panel(draw, (WIDTH, 1.2 + 0.22 * len(ranks)), alt, settings))
    key = "A black bar joins methods that Nemenyi's test cannot tell apart at the 5% level."
    if not panels:
        key = f"No diagram is drawn: it needs {LEAST_BLOCK} images that every method has."
    return plot(panels, f"{caption} {key}", 340)


def _groups(ranks: np.ndarray, difference: float) -> list[tuple[int, int]]:
    """Find the first and last place of each longest run of sorted ranks that lie within `difference`."""
    ends = np.searchsorted(ranks, ranks + difference, "right") - 1
    return [(i, int(end)) for i, end in enumerate(ends) if end > i and (i == 0 or end > ends[i - 1])]


def _draw_ranks(ranks: pd.Series, difference: float, axes: Axes) -> None:
    import seaborn as sns

    count = len(ranks)
    colours = list(map(method_colour, ranks.index))
    sns.scatterplot(x=ranks.to_numpy(), y=range(count), color=colours, s=42, linewidth=0, zorder=3, ax=axes)
    axes.plot([1, 1 + difference], [-1, -1], "k|-", linewidth=1)
    for column, ends in enumerate(_groups(ranks.to_numpy(), difference)):
        axes.plot([0.5 + count * (1.05 + 0.04 * column)] * 2, ends, color="black", linewidth=2.5)
    labels = [f"Critical difference, {difference:.1f}", *map(method_title, ranks.index)]
    axes.set_yticks(range(-1, count), labels)[0].label1.set_fontstyle("italic")
    axes.set(xlim=(0.5, None), ylim=(count - 0.5, -1.6), xticks=range(1, count + 1, 2))
    axes.tick_params(left=False)
    axes.grid(axis="y", color="#EEEEEE")
    axes.spines["left"].set_visible(False)
    axes.spines["bottom"].set_bounds(0.5, count + 0.5)
