"""One metric's scores under each fill, and each method's lead over the controls."""

import json
import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from xaibook.explainers.catalog import CONTROLS
from xaibook.report.comparisons import estimate, rate, rate_gap_interval
from xaibook.report.names import method_title
from xaibook.report.scores import Scores
from xaibook.report.significance import rank_agreement
from xaibook.report.statistics import Estimate, extreme
from xaibook.store.table import decode_settings

MIN_IMAGES = 10
MIN_CLASS_IMAGES = 5  # a class with fewer gets no interval
MIN_AGREEMENT = 0.5  # Kendall's tau: three pairs of maps in four keep their order
_MAX_RESAMPLED = 500  # images: the bootstrap's memory grows with them


def position(value: Estimate, line: float = 0) -> int:
    """Return 1 if the interval lies above `line`, -1 if below, and 0 if across it or from too few images."""
    return int(value.low > line) - int(value.high < line) if value.n >= MIN_IMAGES else 0


@dataclass(eq=False)
class MetricScores:
    """One metric at one set of settings, under each fill. One that removes nothing has the fill ""."""

    model: str
    title: str
    settings: dict[str, object]
    by_fill: dict[str, Scores]

    def __post_init__(self) -> None:
        self._gaps: dict[str, pd.DataFrame] = {}
        missing = []
        for rows in (scores.rows for scores in self.by_fill.values()):
            is_ok = rows["status"] == "ok"
            has_noise = rows["sample"].isin(rows.loc[is_ok & (rows["method"] == "random"), "sample"])
            missing.append(rows[has_noise & ~is_ok])
            # A degenerate map takes the random control's score. So does a failure, or a method could gain by
            # failing on hard images.
            works = rows["method"].isin(rows.loc[is_ok, "method"])
            rows.loc[~has_noise & (rows["status"] == "degenerate"), "status"] = "not_applicable"
            rows.loc[has_noise & ~is_ok & works, "status"] = "degenerate"
        self.unscored = pd.concat(missing)  # the rows without a value for which the image is not at fault

    @property
    def scores(self) -> Scores:
        """The scores under the first fill."""
        return next(iter(self.by_fill.values()))

    @property
    def is_faithfulness(self) -> bool:
        return self.scores.entry.family == "faithfulness"

    def gaps(self, method: str) -> pd.DataFrame:
        """Return how much better than a control `method` is, as images by (fill, control)."""
        if method not in self._gaps:
            sign = 1 if self.scores.entry.better == "higher" else -1
            columns = {
                (fill, name): sign * (scores.values(self.model, method) - control)
                for fill, scores in self.by_fill.items()
                for name in scores.methods
                if name in CONTROLS
                if (control := scores.values(self.model, name)).notna().any() or name == "random"
            }
            self._gaps[method] = pd.DataFrame(columns, dtype=float)
        return self._gaps[method]

    def lead(self, method: str, level: float, fill: str | None = None) -> Estimate:
        """Estimate a method's lead over the control that comes closest, under its worst fill or under `fill`.

        Beating them all needs no correction for their number.
        """
        gaps = self.gaps(method)
        return self._least(gaps if fill is None else gaps[fill], level)

    def lead_on(self, method: str, images: pd.Index, level: float = 0.95) -> Estimate:
        """Estimate that lead on some of the images."""
        return _if_enough(self._least(self.gaps(method).reindex(images), level))

    def mean_on(self, method: str, images: pd.Index) -> Estimate:
        """Average a method's scores on some of the images, under the first fill."""
        values = self.scores.cell(self.model, method).set_index("sample")["value"].reindex(images)
        entry = self.scores.entry
        return _if_enough(rate(values) if entry.is_hit_rate else estimate(values).clipped(entry.bounds))

    def fill_check(self) -> str:
        """Say whether the ranking of all the maps survives the second fill."""
        (_, first), (fill, second), *_ = self.by_fill.items()
        blocks = [scores.block(self.model).iloc[:_MAX_RESAMPLED] for scores in (first, second)]
        tau = rank_agreement([(blocks[0], blocks[1])])
        subject = f"{self.title}: "
        if tau.n < MIN_IMAGES:
            return f"{subject}there are too few images to tell whether the ranking survives a change of fill."
        figure = f"Kendall's τ is {tau.brief()}"
        for pair in combinations([name for name in blocks[0] if name in blocks[1]], 2):
            before, after = (estimate(block[pair[0]] - block[pair[1]]) for block in blocks)
            if position(before) * position(after) < 0:
                ahead, behind = map(method_title, pair if before.low > 0 else pair[::-1])
                return (
                    f"{subject}the ranking does not survive a change of fill. {ahead} clearly beats "
                    f"{behind}, and with {fill} it is the other way round ({figure})."
                )
        if tau.high < MIN_AGREEMENT:
            return f"{subject}the ranking does not survive a change of fill to {fill} ({figure})."
        if tau.low >= MIN_AGREEMENT:
            return f"{subject}the ranking survives a change of fill to {fill} ({figure})."
        return f"{subject}these images cannot tell whether the ranking survives a change of fill ({figure})."

    def _least(self, gaps: pd.DataFrame, level: float) -> Estimate:
        interval = rate_gap_interval if self.scores.entry.is_hit_rate else estimate
        return extreme([interval(column, level=level) for column in gaps.to_numpy().T], np.min)


def _if_enough(value: Estimate) -> Estimate:
    return value if value.n >= MIN_CLASS_IMAGES else value._replace(low=math.nan, high=math.nan)


def by_metric(table: pd.DataFrame) -> list[MetricScores]:
    """Split a table of one model, which holds the `random` control, into its metrics."""
    groups: dict[tuple[str, str], dict[str, Scores]] = {}
    variants = table.loc[table["method"] == "random", ["metric", "settings"]].drop_duplicates()
    for name, text in variants.to_numpy():
        settings = decode_settings(text, "metric")
        scores = Scores(table, name, **settings)
        fill = settings.pop("fill", scores.entry.defaults.get("fill", ""))
        groups.setdefault((name, json.dumps(settings)), {})[str(fill)] = scores
    names = [name for name, _ in groups]
    metrics = []
    for (name, text), by_fill in groups.items():
        title = next(iter(by_fill.values())).entry.title
        title = f"{title} {text}" if names.count(name) > 1 else title
        metrics.append(MetricScores(table["model"].iloc[0], title, json.loads(text), by_fill))
    return metrics
