"""The metrics by name. No torch here, so that reports and the command line can read it at once."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class MetricEntry:
    function: str
    title: str
    family: str
    better: Literal["higher", "lower"]
    bounds: tuple[float, float]
    is_hit_rate: bool = False  # mostly 0 or 1, so that its mean needs a binomial interval
    version: int = 1  # raise it whenever the value or a default changes: it is part of every stored key


METRICS = {
    "pointing_game": MetricEntry(
        "localisation.pointing_game", "Pointing game", "localisation", "higher", (0, 1), is_hit_rate=True
    ),
    "ebpg": MetricEntry("localisation.ebpg", "EBPG", "localisation", "higher", (0, 1)),
    "sparseness": MetricEntry("complexity.sparseness", "Sparseness", "complexity", "higher", (0, 1)),
}
