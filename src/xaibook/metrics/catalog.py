"""The metrics by name. No torch here, so that reports and the command line can read it at once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from xaibook.explainers.catalog import read_defaults

Direction = Literal["higher", "lower"]

# Each of these settings asks the opposite question, so two of them cancel: a good map's negative part lies
# off the object, and on the other objects.
_REVERSING = {"order": "least_first", "part": "negative", "region": "others"}


@dataclass(frozen=True)
class MetricEntry:
    function: str  # "module.name" in this folder; empty for a caller's own metric
    title: str
    family: str
    better: Direction  # at the default settings, or at those given to `at`
    bounds: tuple[float, float]
    is_hit_rate: bool = False  # mostly 0 or 1, so that its mean needs a binomial interval
    version: int = 1  # raise it whenever the value or a default changes: it is part of every stored key
    unsteady: bool = False  # rounding in a map moves its value, so `verify` allows it a wider tolerance
    is_reversed: bool = False  # set by `at`, when `better` is the opposite of the default settings' direction

    @property
    def defaults(self) -> Mapping[str, Any]:
        return read_defaults("metrics", self.function) if self.function else {}

    def direction(self, settings: Mapping[str, Any]) -> Direction:
        """Return which way is better at these settings. Those left out take their defaults."""
        reversals = sum(
            name in self.defaults and settings.get(name) == value for name, value in _REVERSING.items()
        )
        if reversals % 2 == self.is_reversed:
            return self.better
        return "lower" if self.better == "higher" else "higher"

    def at(self, settings: Mapping[str, Any]) -> "MetricEntry":
        """Return a copy whose `better` holds at these settings. Its `direction` still answers for any."""
        better = self.direction(settings)
        return replace(self, better=better, is_reversed=self.is_reversed ^ (better != self.better))


_ENTRIES = (
    MetricEntry(
        "localisation.pointing_game", "Pointing game", "localisation", "higher", (0, 1), is_hit_rate=True
    ),
    MetricEntry("localisation.ebpg", "EBPG", "localisation", "higher", (0, 1)),
    MetricEntry("localisation.mask_iou", "IoU", "localisation", "higher", (0, 1)),
    MetricEntry("boxes.box_iou", "Box IoU", "localisation", "higher", (0, 1)),
    MetricEntry("boxes.box_f1", "Box F1", "localisation", "higher", (0, 1)),
    MetricEntry("boxes.box_precision", "Box precision", "localisation", "higher", (0, 1)),
    MetricEntry("boxes.box_recall", "Box recall", "localisation", "higher", (0, 1)),
    MetricEntry("boxes.box_accuracy", "Box accuracy", "localisation", "higher", (0, 1)),
    MetricEntry("localisation.pixel_auroc", "Pixel AUROC", "localisation", "higher", (0, 1)),
    MetricEntry("agreement.alignment", "Alignment", "agreement", "higher", (-1, 1)),
    MetricEntry("faithfulness.deletion", "Deletion AUC", "faithfulness", "lower", (0, 1)),
    MetricEntry("faithfulness.insertion", "Insertion AUC", "faithfulness", "higher", (0, 1)),
    MetricEntry("faithfulness.lif_mif", "LIF − MIF", "faithfulness", "higher", (-1, 1)),
    MetricEntry("road.road", "ROAD", "faithfulness", "lower", (0, 1)),
    MetricEntry("faithfulness.confidence_drop", "Confidence drop", "faithfulness", "higher", (-1, 1)),
    MetricEntry("faithfulness.logit_drop", "Logit drop", "faithfulness", "higher", (-math.inf, math.inf)),
    MetricEntry(
        "faithfulness.faithfulness_correlation", "Faithfulness Correlation", "faithfulness", "higher", (-1, 1)
    ),
    # Rounding moves pixels between its groups.
    MetricEntry(
        "faithfulness.faithfulness_estimate",
        "Faithfulness Estimate",
        "faithfulness",
        "higher",
        (-1, 1),
        unsteady=True,
    ),
    MetricEntry("agreement.shapley_agreement", "Shapley agreement", "faithfulness", "higher", (-1, 1)),
    MetricEntry("robustness.max_sensitivity", "Max-Sensitivity", "robustness", "lower", (0, math.inf)),
    MetricEntry("robustness.stability", "Stability", "robustness", "higher", (-1, 1)),
    MetricEntry("randomisation.randomisation", "Likeness at random weights", "sanity", "lower", (-1, 1)),
    MetricEntry("attacks.under_attack", "Under attack", "robustness", "lower", (0, math.inf)),
    MetricEntry("cost.seconds", "Seconds for one map", "cost", "lower", (0, math.inf)),
    MetricEntry("cost.megabytes", "Megabytes for one map", "cost", "lower", (0, math.inf)),
    MetricEntry("complexity.sparseness", "Sparseness", "complexity", "higher", (0, 1)),
    # Neither way is a better explanation. The paper reads a rise as a sign of an attack.
    MetricEntry("balance.pnr", "Positive-to-negative ratio", "balance", "lower", (0, math.inf)),
)
METRICS = {entry.function.partition(".")[2]: entry for entry in _ENTRIES}
MACHINE_METRICS = ("seconds", "megabytes")  # another machine gives another value
TIMED_METRICS = ("seconds",)  # these time a map, so a costly one is timed as it is first made
CURVED_METRICS = ("deletion", "insertion")
