"""A metric with its settings, and the checks that give each sample its status."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from xaibook import settings
from xaibook.errors import InputError, unknown
from xaibook.metrics.case import Case, Unscored
from xaibook.metrics.catalog import METRICS
from xaibook.metrics.localisation import region_of
from xaibook.seeding import derive_seed, global_seed


class Outcome(NamedTuple):
    value: float
    status: str
    detail: str = ""


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[..., float]
    settings: Mapping[str, Any]
    version: str | None  # None for a function with no given name, which is never cached
    needs_region: bool = False

    def unannotated(self, case: Case) -> Outcome | None:
        """The outcome, if the sample lacks what this metric needs whatever its map is."""
        try:
            if self.needs_region:
                region_of(case, self.settings.get("region", "auto"))
        except Unscored as reason:
            return Outcome(math.nan, reason.status, str(reason))
        return None

    def __call__(self, case: Case) -> Outcome:
        if outcome := self.unannotated(case):
            return outcome
        if not case.map.isfinite().all():
            return Outcome(math.nan, "degenerate", "the map has a value that is not finite")
        if case.map.min() == case.map.max():
            return Outcome(math.nan, "degenerate", "the map is constant")
        try:
            value = self.function(case, **self.settings)
        except Unscored as reason:
            return Outcome(math.nan, reason.status, str(reason))
        return (
            Outcome(value, "ok") if math.isfinite(value) else Outcome(math.nan, "failed", f"it gave {value}")
        )


def as_metric(metric: str | Callable[..., Any], given: Mapping[str, Any], name: str | None = None) -> Metric:
    if isinstance(metric, str):
        if metric not in METRICS:
            raise unknown("metric", metric, METRICS)
        entry = METRICS[metric]
        function = settings.resolve("metrics", entry.function)
        changed = settings.changed(metric, function, given)
        return Metric(metric, function, changed, str(entry.version), entry.family == "localisation")
    if not callable(metric):
        raise InputError(f"A metric is a name or a function, not {metric!r}.")
    return Metric(
        name or getattr(metric, "__name__", type(metric).__name__),
        partial(_call_function, metric),
        dict(given),
        settings.source_version(metric) if name else None,
        needs_region="masks" in inspect.signature(metric).parameters,
    )


def _call_function(function: Callable[..., Any], case: Case, /, **options: Any) -> float:
    """Call a reader's metric on a batch of one, with the inputs that its signature names."""
    offers: dict[str, Callable[[], Any]] = {
        "masks": lambda: region_of(case)[None],
        "model": lambda: case.model,
        "images": lambda: None if case.image is None else case.image[None].clone(),
        "targets": lambda: None if case.target is None else torch.tensor([case.target]),
    }
    inputs = {name: offers[name]() for name in inspect.signature(function).parameters if name in offers}
    with global_seed(derive_seed(case.seed, case.id, "plug-in metric")):
        value = torch.as_tensor(function(case.map[None].clone(), **inputs, **options), dtype=torch.float64)
    if value.numel() != 1:
        raise InputError(f"A metric must return one number for each map, not shape {tuple(value.shape)}.")
    return value.item()
