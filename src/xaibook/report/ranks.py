"""Do the methods' ranks differ, and do two backbones rank them alike?

A block has a row for each sample and a column for each method, with higher values better: see `Scores.block`.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from xaibook.errors import InputError
from xaibook.report.comparisons import LEAST_RESAMPLED, RESAMPLES, p_text, with_variances
from xaibook.report.display import Shown
from xaibook.report.statistics import Estimate
from xaibook.report.tables import table

LEAST_BLOCK = 30  # samples: the tests' distributions are large-sample ones
Pairs = Sequence[tuple[pd.DataFrame, pd.DataFrame]]


def friedman_table(blocks: Mapping[str, pd.DataFrame], caption: str = "") -> Shown:
    """Friedman's test of each block of at least 30 samples, with Bonferroni's correction for their number.

    Kendall's W runs from 0, where the samples rank the methods at random, to 1, where all rank them alike.
    """
    tested, rows = sum(map(testable, blocks.values())), []
    for name, block in blocks.items():
        count, methods = block.shape
        result: list[object] = [None, "not tested", None]
        if testable(block):
            statistic, p = stats.friedmanchisquare(*block.to_numpy().T)
            result = [f"{statistic:.1f}", p_text(min(p * tested, 1)), statistic / count / (methods - 1)]
        rows.append([name, methods, count, *result])
    key = f"A test needs a block of {LEAST_BLOCK} images; p is Bonferroni-corrected for {tested} tests."
    return table(rows, ["Scores", "Methods", "Images", "χ²", "p", "Kendall's W"], f"{caption} {key}".strip())


def critical_difference(block: pd.DataFrame) -> float:
    r""":math:`q_{0.05} \sqrt{k (k + 1) / 12 n}`: the gap in mean rank that Nemenyi's test needs, for k
    methods on n samples (Demšar, 2006). q is the studentised range's quantile.
    """
    count, methods = block.shape
    quantile = stats.studentized_range.ppf(0.95, methods, math.inf)
    return float(quantile * math.sqrt(methods * (methods + 1) / (12 * count)))


def rank_agreement(pairs: Pairs, less: Pairs = ()) -> Estimate:
    """Kendall's tau-b between the methods' means in two blocks, averaged over `pairs`, less that over `less`.

    It uses the methods and the samples that all the blocks share. The interval is Student's, from a
    bootstrap's variance over those samples; fewer than ten get none. With more than three blocks, each is
    taken for one trained network, and a jackknife adds the variance over those.
    """
    if not pairs:
        raise InputError("A rank agreement needs at least one pair of blocks.")
    blocks = {id(block): block for pair in [*pairs, *less] for block in pair}
    methods = sorted(set.intersection(*(set(block.columns) for block in blocks.values())))
    samples = sorted(set.intersection(*(set(block.index) for block in blocks.values())))
    count = len(samples)
    if len(methods) < 2 or not count:
        return Estimate()
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    weights, (one, other) = np.vstack([np.ones(count), draws]), np.triu_indices(len(methods), 1)

    def orders(block: pd.DataFrame) -> np.ndarray:
        """Which of each two methods leads, in each resample, as a unit vector."""
        values = block.loc[samples, methods].to_numpy()
        signs = np.sign((weights @ (values[:, one] - values[:, other])).round(12))
        return signs / np.maximum(np.linalg.norm(signs, axis=1, keepdims=True), 1)

    found = {key: orders(block) for key, block in blocks.items()}

    def tau(chosen: Pairs) -> np.ndarray:
        return np.mean([(found[id(first)] * found[id(second)]).sum(1) for first, second in chosen], 0)

    taus = tau(pairs) - (tau(less) if less else 0)
    result = Estimate(float(taus[0]), n=count)
    if count < LEAST_RESAMPLED:
        return result

    def without(key: int) -> float:
        kept, others = ([pair for pair in each if key not in map(id, pair)] for each in (pairs, less))
        return tau(kept or pairs)[0] - (tau(others or less)[0] if less else 0)

    networks = len(blocks)
    of_networks = (networks - 1) * float(np.var([without(key) for key in blocks])) if networks > 3 else 0
    result = with_variances(result, float(taus[1:].var()), of_networks, networks - 1)
    bound = 2 if less else 1
    return result._replace(low=max(result.low, -bound), high=min(result.high, bound))


def testable(block: pd.DataFrame) -> bool:
    return len(block) >= LEAST_BLOCK and block.shape[1] >= 3
