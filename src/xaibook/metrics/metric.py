"""A metric with its settings, and the checks that give each sample its status."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from xaibook import settings
from xaibook.errors import InputError, unknown
from xaibook.metrics.case import Case, Score, Unscored
from xaibook.metrics.catalog import METRICS
from xaibook.metrics.localisation import region_of
from xaibook.metrics.plugins import call_plugin, is_quantus, needs_of

_NEEDS = {
    "localisation": {"masks"},
    "agreement": {"images"},
    "complexity": set(),
    "balance": set(),
    "faithfulness": {"model", "images"},
    "robustness": {"model", "images", "method"},
    "sanity": {"model", "images", "method"},
    "cost": {"model", "images", "method"},
}


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[..., float | Score]
    settings: Mapping[str, Any]
    version: str | None  # None for a function with no given name, which is never cached
    needs: frozenset[str]  # what it takes besides the map

    def unannotated(self, case: Case) -> Score | None:
        """The outcome, if the sample lacks what this metric needs whatever its map is."""
        try:
            if "masks" in self.needs:
                region_of(case, self.settings.get("region", "auto"))
        except Unscored as reason:
            return Score(status=reason.status, detail=str(reason))
        return None

    def __call__(self, case: Case) -> Score:
        if outcome := self.unannotated(case):
            return outcome
        least, most = case.map.min().item(), case.map.max().item()  # both are NaN if any value is
        if not (math.isfinite(least) and math.isfinite(most)):
            return Score(status="degenerate", detail="the map has a value that is not finite")
        if least == most:
            return Score(status="degenerate", detail="the map is constant")
        try:
            found = self.function(case, **self.settings)
        except Unscored as reason:
            return Score(status=reason.status, detail=str(reason))
        outcome = found if isinstance(found, Score) else Score(found)
        return (
            outcome
            if math.isfinite(outcome.value)
            else Score(status="failed", detail=f"it gave {outcome.value}")
        )


def as_metric(metric: str | Callable[..., Any], given: Mapping[str, Any], name: str | None = None) -> Metric:
    if isinstance(metric, str):
        if metric not in METRICS:
            raise unknown("metric", metric, METRICS)
        entry = METRICS[metric]
        function = settings.import_function("metrics", entry.function)
        changed = settings.changed(metric, function, given)
        return Metric(metric, function, changed, str(entry.version), frozenset(_NEEDS[entry.family]))
    if not callable(metric):
        raise InputError(f"A metric is a name, a function or one of Quantus's, not {metric!r}.")
    if given and is_quantus(metric) and not isinstance(metric, type):
        raise InputError("This Quantus metric already has its settings. To give others, pass its class.")
    return Metric(
        name or getattr(metric, "__name__", type(metric).__name__),
        partial(call_plugin, metric),
        dict(given),
        settings.source_version(metric) if name else None,
        needs_of(metric),
    )
