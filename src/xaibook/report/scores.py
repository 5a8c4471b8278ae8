"""One metric's rows of the long table, ready to be averaged, compared and ranked."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import permutations, product
from typing import Any

import numpy as np
import pandas as pd

from xaibook.errors import InputError
from xaibook.explainers.catalog import CONTROLS, METHODS
from xaibook.metrics.catalog import METRICS, MetricEntry
from xaibook.report.comparisons import estimate, median_interval, rate, rate_gap_interval
from xaibook.report.names import backbone_title, backbone_titles, method_title
from xaibook.report.rows import TRAINING, MethodChoice, at_settings, images_by_seeds, select
from xaibook.report.statistics import UNBOUNDED, Bounds, Estimate, extreme
from xaibook.store.table import decode_settings

BackboneMethod = tuple[str, str]


class Scores:
    """Average, compare and rank one metric's rows. Data sets are pooled.

    Each method of this class takes a `backbone` by its title ("ResNet-50") or as in the table, a `method` by
    its name, and a confidence `level`. Intervals are over samples, and over training seeds too if the table
    comes from `with_seeds`. In a comparison, a degenerate map scores as the random control does.

    Args:
        table: A long table.
        metric: The metric's name.
        **settings: Its settings. They also decide which way is better, which `entry.better` gives.
    """

    def __init__(self, table: pd.DataFrame, metric: str, **settings: Any) -> None:
        entry = METRICS.get(metric) or MetricEntry("", metric, "own", "higher", UNBOUNDED)
        self.metric = metric
        self.entry = entry.at(settings)
        named = table[table["metric"] == metric]
        rows = named[at_settings(named, "metric", settings, entry.defaults)]
        if rows.empty:
            stored = sorted({json.dumps(decode_settings(text, "metric")) for text in set(named["settings"])})
            raise InputError(f"The table has no {metric} at settings {settings}. It has: {stored or 'none'}.")
        self._titles = backbone_titles(rows["model"].unique())
        self.rows = rows.assign(backbone=rows["model"].map(self._titles)).reset_index(drop=True)
        self._index = [column for column in ("dataset", "sample", TRAINING) if column in rows]
        if self.rows.duplicated(["backbone", "method", *self._index]).any():
            raise InputError(
                "A sample has two rows for one backbone and method, and would count twice. "
                "Keep one seed, and one set of each method's settings: see with_seeds and select."
            )
        self._places = self.rows.groupby(["backbone", "method"]).indices
        self.backbones: list[str] = list(self.rows["backbone"].unique())
        present = list(self.rows["method"].unique())
        ordered = [name for name in METHODS if name in present] + [n for n in present if n not in METHODS]
        self.methods: list[str] = sorted(ordered, key=lambda name: name in CONTROLS)

    def cell(self, backbone: str, method: str) -> pd.DataFrame:
        """Return the rows of one backbone and method."""
        title = self._titles.get(backbone) or backbone_title(backbone)
        return self.rows.iloc[self._places.get((title, method), [])]

    def mean(self, backbone: str, method: str, level: float = 0.95) -> Estimate:
        """Average the rows that are `ok`, and count those that are not."""
        return self._estimate(self.cell(backbone, method).set_index(self._index)["value"], level)

    def values(self, backbone: str, method: str) -> pd.Series:
        """Return the values by sample id, as a comparison uses them."""
        return self._ranked_values(backbone, method).droplevel("dataset")

    def curve(self, backbone: str, method: str) -> dict[float, Estimate]:
        """Return the mean probability at each share removed or inserted. The audit needs `curves=True`."""
        if "curve" not in self.rows:
            raise InputError("This table has no curves. Pass curves=True to the audit.")
        rows = self.cell(backbone, method).dropna(subset="curve")
        if rows.empty:
            return {}
        points = pd.DataFrame(list(rows["curve"]), rows.set_index(self._index).index)
        return {at: estimate(points[i]).clipped((0, 1)) for i, at in enumerate(rows["fractions"].iloc[0])}

    def gap(self, first: BackboneMethod, second: BackboneMethod, level: float = 0.95) -> Estimate:
        """Estimate `first` minus `second`, each a pair (backbone, method), paired by sample."""
        one, other = self._ranked_values(*first).align(self._ranked_values(*second), join="inner")
        if self.entry.is_hit_rate:
            return _of_hits(one - other, level, (-1, 1), rate_gap_interval)
        return estimate(one - other, level=level)

    def smallest_gap(self, pairs: Sequence[tuple[BackboneMethod, BackboneMethod]]) -> Estimate:
        """Find the least of the gaps of `pairs`, with a Bonferroni-corrected interval. It needs them all."""
        return extreme([self.gap(*pair, level=1 - 0.05 / len(pairs)) for pair in pairs], np.min)

    def widest_gap(self, at_least: int = 2) -> Estimate:
        """Find the widest gap on one backbone between two methods that each have `at_least` values.

        Controls are left out, and the interval is Bonferroni-corrected.
        """
        pairs = [
            ((backbone, one), (backbone, other))
            for backbone in self.backbones
            for one, other in permutations(self.block(backbone, at_least, controls=False), 2)
        ]
        return extreme([self.gap(*pair, level=1 - 0.1 / len(pairs)) for pair in pairs], np.max)

    def median(self, backbone: str, method: str) -> Estimate:
        """Take the median of the rows that are `ok`, with an interval between two order statistics."""
        return median_interval(self.cell(backbone, method)["value"].to_numpy())

    def highest_mean(self) -> Estimate:
        """Find the highest mean of any method on any backbone, with a Bonferroni-corrected interval."""
        methods = [name for name in self.methods if name not in CONTROLS]
        cells = [cell for cell in product(self.backbones, methods) if self.mean(*cell).n]
        return extreme([self.mean(*cell, level=1 - 0.05 / len(cells)) for cell in cells], np.max)

    def beating(self, backbone: str, control: str) -> list[str]:
        """List the methods whose paired interval lies on the better side of the score of `control`."""
        gaps = {name: self.gap((backbone, name), (backbone, control)) for name in self.methods}
        better = "above" if self.entry.better == "higher" else "below"
        return [name for name, gap in gaps.items() if name not in CONTROLS and gap.side() == better]

    def ranking(self, backbone: str, seed: int = 0) -> dict[str, Estimate]:
        """Return the methods' means on the samples that all of them have, best first. `seed` breaks ties."""
        block = self._complete(backbone, sorted(self.methods))
        means = block.mean().sample(frac=1, random_state=seed)
        order = means.sort_values(ascending=self.entry.better == "lower", kind="stable").index
        return {name: self._estimate(block[name]) for name in order}

    def block(self, backbone: str, at_least: int = 1, *, controls: bool = True) -> pd.DataFrame:
        """Return samples by methods, with no missing value, and signed so that higher is better.

        It leaves out a method with fewer than `at_least` values, then a sample that any other lacks.
        `controls` says whether the controls are among the methods.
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
        if self.entry.is_hit_rate:
            return _of_hits(values, level, self.entry.bounds, rate)
        return estimate(values, level=level).clipped(self.entry.bounds)

    def _ranked_values(self, backbone: str, method: str) -> pd.Series:
        """Return values by sample in which no method gains by failing."""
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


def _of_hits(
    hits: pd.Series, level: float, bounds: Bounds, binomial: Callable[[np.ndarray, float], Estimate]
) -> Estimate:
    if (cells := images_by_seeds(hits)) is None:
        return binomial(hits.to_numpy(), level)
    # Hits that never vary would get no width from their spread alone.
    return estimate(hits, level=level).clipped(bounds).covering(binomial(cells.to_numpy().mean(1), level))


def by_method(
    table: pd.DataFrame, metric: str, methods: Iterable[str] | Mapping[str, MethodChoice], **settings: Any
) -> pd.DataFrame:
    """Return a row for each sample and a column for each method. A degenerate map scores as "random" does.

    Args:
        table: A long table of one backbone, or of its seeds by `with_seeds`.
        metric: The metric's name.
        methods: Their names; or, under a title for each, a name or a pair (name, settings).
        settings: The metric's settings.
    """
    if table["model"].nunique() > 1:
        raise InputError("The table has several models. Keep one, or gather its seeds by with_seeds.")
    control = ["random"] if "random" in set(table["method"]) else []
    columns = {}
    for title, method in methods.items() if isinstance(methods, Mapping) else ((m, m) for m in methods):
        scores = Scores(select(table, [method, *control]), metric, **settings)
        columns[title] = scores.values(scores.backbones[0], method if isinstance(method, str) else method[0])
    return pd.DataFrame(columns)


def leads(
    values: pd.DataFrame | Mapping[str, pd.Series | pd.DataFrame],
    leader: str,
    rivals: Iterable[str],
    where: str = "",
) -> dict[str, Estimate]:
    """Estimate the mean of `leader` minus each rival, paired by sample, as `Chapter.claim` takes them.

    Args:
        values: Each method's or model's scores by sample, as from `by_method`, or its images by seeds, as
            from `by_seed`. Negate scores of which lower is better. For a hit rate, use `Scores.gap`.
        leader, rivals: Keys of `values`.
        where: Words that end each estimate's name, such as "on VOC" in "Over AG-CAM on VOC".
    """
    gaps = {f"Over {method_title(rival)} {where}".strip(): values[leader] - values[rival] for rival in rivals}
    return {name: estimate(gap) for name, gap in gaps.items()}
