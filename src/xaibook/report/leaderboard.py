"""The benchmark's recorded baselines, which the leaderboard shows and `compare` sets a new method beside."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from xaibook.explainers.catalog import CONTROLS
from xaibook.metrics.catalog import METRICS
from xaibook.report.display import render
from xaibook.report.names import checkpoint_title, method_title
from xaibook.report.rows import at_settings
from xaibook.report.scores import Scores
from xaibook.store.recording import Recording
from xaibook.store.table import decode_settings

CHAPTER = "transfer"
DATA = "duts"


class Measure(NamedTuple):
    """A metric at the benchmark's settings."""

    title: str
    metric: str
    settings: Mapping[str, Any]

    @property
    def better(self) -> str:
        return METRICS[self.metric].direction(self.settings)

    def rows(self, table: pd.DataFrame) -> pd.DataFrame:
        named = table[table["metric"] == self.metric]
        return named[at_settings(named, "metric", self.settings, METRICS[self.metric].defaults)]

    def scores(self, table: pd.DataFrame) -> Scores:
        return Scores(table, self.metric, **self.settings)


MEASURES = (
    Measure("EBPG", "ebpg", {"region": "mask", "scale": "minmax"}),
    Measure("Pointing game, box", "pointing_game", {"region": "tight_box"}),
    Measure("Pointing game, mask", "pointing_game", {"region": "mask"}),
    Measure("Sparseness", "sparseness", {}),
    *(
        Measure(f"{metric.title()} AUC, {fill} fill", metric, {"steps": 10, "fill": fill, "transform": "abs"})
        for metric in ("deletion", "insertion")
        for fill in ("mean", "blur")
    ),
)


def baseline_rows(recording: Recording) -> pd.DataFrame:
    """Return the rows on DUTS of each of `MEASURES`, with each method at the settings of the main table."""
    scores = recording.tables["scores"]
    rows = pd.concat(measure.rows(scores[scores["dataset"] == DATA]) for measure in MEASURES)
    variants = [text for text in rows["settings"].unique() if "clamp" in decode_settings(text, "method")]
    return rows[~rows["settings"].isin(variants)]


def leaderboard_html(recording: Recording) -> str:
    """Render a row for each checkpoint and method, under the filters that `_static/leaderboard.js` drives."""
    table = baseline_rows(recording)
    table = table.assign(model=table["model"].map(checkpoint_title))
    columns = [measure.scores(table) for measure in MEASURES]
    rows = [
        (checkpoint, method_title(method), method in CONTROLS, means)
        for checkpoint in columns[0].backbones
        for method in columns[0].methods
        if (means := [scores.mean(checkpoint, method) for scores in columns])[0].n
    ]
    options = {"checkpoints": columns[0].backbones, "complete": columns[-1].backbones[0]}
    return render("leaderboard.html", **options, measures=MEASURES, rows=rows)
