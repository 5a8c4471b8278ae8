"""Where a new method stands among the baselines: its rank, and its lead over the best of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from xaibook.explainers.catalog import CONTROLS
from xaibook.own.findings import sanity_verdict
from xaibook.own.leads import MIN_IMAGES, MetricScores, position
from xaibook.report.leaderboard import MEASURES, Measure
from xaibook.report.scores import Scores
from xaibook.report.statistics import Estimate, extreme

_VERDICTS = {1: "ahead", -1: "behind", 0: "cannot tell"}


class Rival(NamedTuple):
    method: str
    lead: Estimate  # of the new method, paired by photo; above 0 is better

    @property
    def verdict(self) -> str:
        return _VERDICTS[position(self.lead)] if self.lead.n >= MIN_IMAGES else "too few photos"


@dataclass(frozen=True)
class Standing:
    """The new method on one checkpoint and measure."""

    checkpoint: str
    measure: Measure
    scores: Scores
    mean: Estimate
    rank: int  # among the methods, controls aside
    ranked: int
    baseline: Rival | None
    control: Rival | None


def standings(table: pd.DataFrame, method: str) -> tuple[list[Standing], float]:
    """Rank `method` in a long table whose models are titles. Also return the level of each lead's interval.

    The data choose the best rival, so Bonferroni's correction counts every rival on every measure.
    """
    cells = list(_cells(table, method))
    comparisons = sum(len(rivals) for *_, rivals in cells)
    level = 1 - 0.05 / max(1, comparisons)
    result = []
    for checkpoint, measure, scores, rivals in cells:
        gaps = {name: scores.gap((checkpoint, method), (checkpoint, name), level) for name in rivals}
        leads = [Rival(name, gap if measure.better == "higher" else -gap) for name, gap in gaps.items()]
        baselines = [rival for rival in leads if rival.method not in CONTROLS]
        controls = [rival for rival in leads if rival.method in CONTROLS]
        rank = 1 + sum(rival.lead.mean < -1e-12 for rival in baselines)
        place = scores.mean(checkpoint, method), rank, len(baselines) + 1
        result.append(Standing(checkpoint, measure, scores, *place, _best(baselines), _best(controls)))
    return result, level


def _best(rivals: list[Rival]) -> Rival | None:
    """Name the closest rival. The interval is that of the least lead, so it is above 0 only if all are."""
    if not (rivals := [rival for rival in rivals if rival.lead.n]):
        return None
    closest = min(rivals, key=lambda rival: rival.lead.mean)
    lead = extreme([rival.lead for rival in rivals], np.min)
    deciding = [rival.lead.n for rival in rivals if rival.lead.low == lead.low]
    lead = lead._replace(n=min([lead.n, *deciding]))  # another rival, on fewer photos, may set its lower end
    return closest._replace(lead=lead if lead.n >= MIN_IMAGES else lead._replace(low=np.nan, high=np.nan))


def _cells(table: pd.DataFrame, method: str) -> Iterator[tuple[str, Measure, Scores, list[str]]]:
    for checkpoint, rows in table.groupby("model", sort=False):
        for measure in MEASURES:
            if "ok" in set(measure.rows(rows[rows["method"] == method])["status"]):
                # As in an audit, a failed map scores as noise does.
                scores = MetricScores(checkpoint, measure.title, {}, {"": measure.scores(rows)}).scores
                scored = [name for name in scores.methods if scores.mean(checkpoint, name).n]
                yield checkpoint, measure, scores, [name for name in scored if name != method]


def at_random_weights(table: pd.DataFrame, method: str) -> Iterator[tuple[str, Estimate, str]]:
    """Yield each checkpoint, the map's rank correlation with the map at random weights, and its verdict."""
    scores = Scores(table, "randomisation")
    for checkpoint in scores.backbones:
        similarity = scores.mean(checkpoint, method)
        yield checkpoint, similarity, sanity_verdict(similarity)
