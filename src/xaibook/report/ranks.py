"""Do the methods' ranks differ, and do two backbones rank them alike?

A block has a row for each sample and a column for each method, with higher values better: see `Scores.block`.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from xaibook.errors import InputError
from xaibook.report.significance import bonferroni, p_cell
from xaibook.report.statistics import Estimate, resample
from xaibook.report.tables import Table, TableCell, table

LEAST_BLOCK = 30  # samples: the tests' distributions are large-sample ones
Pairs = Sequence[tuple[pd.DataFrame, pd.DataFrame]]


def testable(block: pd.DataFrame) -> bool:
    return len(block) >= LEAST_BLOCK and block.shape[1] >= 3


def friedman_table(blocks: Mapping[str, pd.DataFrame], caption: str = "") -> Table:
    """Run Friedman's test on each block of at least 30 samples, with Bonferroni's correction.

    Args:
        blocks: Results of `Scores.block`, by name.
        caption: The start of the caption.

    Returns:
        A table of χ², p and Kendall's W, which is 0 if samples rank the methods at random and 1 if all alike.
    """
    tests = {name: stats.friedmanchisquare(*b.to_numpy().T) for name, b in blocks.items() if testable(b)}
    corrected = bonferroni({name: test.pvalue for name, test in tests.items()})
    rows = []
    for name, block in blocks.items():
        samples, methods = block.shape
        result: list[object] = [None, TableCell(None, "not tested"), None]
        if name in tests:
            chi2 = tests[name].statistic
            result = [TableCell(chi2, f"{chi2:.1f}"), p_cell(corrected[name]), chi2 / samples / (methods - 1)]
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

    Args:
        pairs: Pairs of results of `Scores.block`, whose taus are averaged.
        less: Further pairs, whose average tau is subtracted.

    Returns:
        Tau, with Student's interval from a bootstrap's variance over the samples; fewer than ten get none.
        More than three blocks are each taken for a trained network, and a jackknife adds their variance.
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

    def agreement(weights: np.ndarray, without: int | None = None) -> np.ndarray:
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
