"""One metric's rows of the long table, ready to be averaged, compared and ranked."""

import json
import math
from collections.abc import Callable, Sequence
from itertools import permutations
from typing import Any

import numpy as np
import pandas as pd

from xaibook.errors import InputError
from xaibook.explainers.catalog import CONTROLS, METHODS
from xaibook.metrics.catalog import METRICS, MetricEntry
from xaibook.report.names import backbone_title
from xaibook.report.rows import TRAINING, images_by_seeds
from xaibook.report.statistics import (
    Estimate,
    extreme,
    mean_interval,
    median_interval,
    rate_gap_interval,
    rate_interval,
    seed_interval,
    widened,
)
from xaibook.store.table import decode_settings

BackboneMethod = tuple[str, str]  # a backbone and a method


class Scores:
    """The rows of `table` for one metric at the given settings. Data sets are pooled.

    A backbone is named by its title ("ResNet-50") or as in the table. Intervals are 95%, over samples,
    and over training seeds too if the table comes from `with_seeds`.
    """

    def __init__(self, table: pd.DataFrame, metric: str, **settings: Any) -> None:
        rows = table[table["metric"] == metric]
        variants = {text: decode_settings(text, "metric") for text in rows["settings"].unique()}
        rows = rows[rows["settings"].isin([text for text, each in variants.items() if each == settings])]
        if rows.empty:
            found = sorted({json.dumps(each) for each in variants.values()})
            raise InputError(f"The table has no {metric} at settings {settings}. It has: {found or 'none'}.")
        self.rows = rows.assign(backbone=rows["model"].map(backbone_title)).reset_index(drop=True)
        self._index = ["dataset", "sample", *[TRAINING] * (TRAINING in rows)]
        if self.rows.duplicated(["backbone", "method", *self._index]).any():
            raise InputError(
                "A sample has two rows for one backbone and method, and would count twice. "
                "Keep one seed, and one set of each method's settings: see with_seeds and select."
            )
        self._places = self.rows.groupby(["backbone", "method"]).indices
        self.metric = metric
        self.entry = METRICS.get(metric) or MetricEntry("", metric, "own", "higher", (-math.inf, math.inf))
        self.backbones: list[str] = list(self.rows["backbone"].unique())
        present = list(self.rows["method"].unique())
        ordered = [name for name in METHODS if name in present] + [n for n in present if n not in METHODS]
        self.methods: list[str] = sorted(ordered, key=lambda name: name in CONTROLS)

    def cell(self, backbone: str, method: str) -> pd.DataFrame:
        """The rows of one backbone and method."""
        return self.rows.iloc[self._places.get((backbone_title(backbone), method), [])]

    def mean(self, backbone: str, method: str, level: float = 0.95) -> Estimate:
        """The mean of the rows that are `ok`, with how many were not."""
        return self._estimate(self.cell(backbone, method).set_index(self._index)["value"], level)

    def values(self, backbone: str, method: str) -> pd.Series:
        """The values by sample id. A degenerate map scores as the random control does."""
        return self._ranked_values(backbone, method).droplevel("dataset")

    def curve(self, backbone: str, method: str) -> dict[float, Estimate]:
        """The mean probability at each share removed or inserted. The audit needs `curves=True`."""
        if "curve" not in self.rows:
            raise InputError("This table has no curves. Pass curves=True to the audit.")
        rows = self.cell(backbone, method).dropna(subset="curve")
        if rows.empty:
            return {}
        points = pd.DataFrame(list(rows["curve"]), rows.set_index(self._index).index)
        return {
            at: _interval(points[step], 0.95, (0, 1)) for step, at in enumerate(rows["fractions"].iloc[0])
        }

    def gap(self, first: BackboneMethod, second: BackboneMethod, level: float = 0.95) -> Estimate:
        """`first` less `second`, paired by sample. A degenerate map scores as the random control does."""
        one, other = self._ranked_values(*first).align(self._ranked_values(*second), join="inner")
        if self.entry.is_hit_rate:
            return _interval(one - other, level, (-1, 1), rate_gap_interval)
        return _interval(one - other, level, (-math.inf, math.inf))

    def smallest_gap(self, pairs: Sequence[tuple[BackboneMethod, BackboneMethod]]) -> Estimate:
        """The least of several gaps, with a Bonferroni-corrected interval. It needs all of them."""
        gaps = [self.gap(*pair, level=1 - 0.05 / len(pairs)) for pair in pairs]
        return extreme(gaps, np.min)

    def widest_gap(self, at_least: int = 2) -> Estimate:
        """The widest gap on one backbone between two methods that each have `at_least` values, controls
        aside, with a Bonferroni-corrected interval.
        """
        pairs = [
            ((each, one), (each, other))
            for each in self.backbones
            for one, other in permutations(self.block(each, at_least, controls=False), 2)
        ]
        return extreme([self.gap(*pair, level=1 - 0.1 / len(pairs)) for pair in pairs], np.max)

    def median(self, backbone: str, method: str) -> Estimate:
        """The median of the rows that are `ok`, with an interval between two order statistics."""
        return median_interval(self.cell(backbone, method)["value"].to_numpy())

    def highest_mean(self) -> Estimate:
        """The highest mean of any method on any backbone, with a Bonferroni-corrected interval."""
        methods = [name for name in self.methods if name not in CONTROLS]
        cells = [(each, name) for each in self.backbones for name in methods if self.mean(each, name).n]
        means = [self.mean(*cell, level=1 - 0.05 / len(cells)) for cell in cells]
        return extreme(means, np.max)

    def beating(self, backbone: str, control: str) -> list[str]:
        """The methods whose paired interval lies wholly on the better side of a control's score."""
        gaps = {name: self.gap((backbone, name), (backbone, control)) for name in self.methods}
        higher = self.entry.better == "higher"
        return [
            name
            for name, gap in gaps.items()
            if name not in CONTROLS and (gap.low > 0 if higher else gap.high < 0)
        ]

    def ranking(self, backbone: str, seed: int = 0) -> dict[str, Estimate]:
        """The methods' means on the samples that all of them have, best first.

        A degenerate map scores as the random control does, and ties fall in a seeded random order.
        """
        block = self._complete(backbone, sorted(self.methods))
        means = block.mean().sample(frac=1, random_state=seed)
        order = means.sort_values(ascending=self.entry.better == "lower", kind="stable").index
        return {name: self._estimate(block[name]) for name in order}

    def block(self, backbone: str, at_least: int = 1, *, controls: bool = True) -> pd.DataFrame:
        """Samples by methods, with no gaps, and signed so that higher is better.

        It leaves out a method with fewer than `at_least` values, then a sample that any other lacks. A
        degenerate map scores as the random control does.
        """
        methods = [name for name in self.methods if controls or name not in CONTROLS]
        block = self._complete(backbone, methods, at_least)
        if TRAINING in self._index:
            block = block.groupby(level=["dataset", "sample"], sort=False).mean()
        return block if self.entry.better == "higher" else -block

    def _complete(self, backbone: str, methods: Sequence[str], at_least: int = 1) -> pd.DataFrame:
        block = pd.DataFrame({name: self._ranked_values(backbone, name) for name in methods})
        return block.dropna(axis=1, thresh=at_least).dropna()

    def _estimate(self, values: pd.Series, level: float = 0.95) -> Estimate:
        return _interval(values, level, self.entry.bounds, rate_interval if self.entry.is_hit_rate else None)

    def _ranked_values(self, backbone: str, method: str) -> pd.Series:
        """Values by sample in which no method gains by failing."""
        rows = self.cell(backbone, method).set_index(self._index)
        degenerate = rows["status"] == "degenerate"
        if not degenerate.any():
            return rows["value"]
        chance = self.cell(backbone, "random").set_index(self._index)["value"].reindex(rows.index)
        if chance[degenerate].isna().any():
            raise InputError(
                f'{method} has degenerate maps. To rank it, add the "random" control to the audit.'
            )
        return rows["value"].mask(degenerate, chance)


def _interval(
    values: pd.Series,
    level: float,
    bounds: tuple[float, float],
    of_hits: Callable[[np.ndarray, float], Estimate] | None = None,
) -> Estimate:
    if (cells := images_by_seeds(values)) is None:
        return (
            of_hits(values.to_numpy(), level) if of_hits else mean_interval(values.to_numpy(), level, bounds)
        )
    found = seed_interval(cells, level, bounds)
    # Hits that never vary would get no width from their spread alone.
    return widened(found, of_hits(cells.to_numpy().mean(1), level)) if of_hits else found
