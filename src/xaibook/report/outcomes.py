"""The ledger's rules: from a claim's test and an interval to an outcome, and from that to a verdict."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from scipy import stats

from xaibook.errors import unknown
from xaibook.report.statistics import Estimate

OUTCOMES = ["agrees", "other size", "no effect", "opposite", "underpowered", "not run"]
VERDICTS = ["reproduced", "supported", "contradicted", "inconclusive", "not run"]
SOURCES = ["paper", "summary", "ours"]
NOT_CARRIED = "did not carry over"
TESTS = ["above", "below", "at least", "at most", "equivalent", "value"]
OTHER_SIZE = 2  # an effect is of another size if its whole interval is this factor from the published one
MOST_PLANNED = 100_000


@dataclass(frozen=True)
class Criterion:
    """What a claim asks of one number.

    Attributes:
        test: "above" or "below" a `reference` that means no effect; "at least" or "at most" a bound;
            "equivalent" to the reference, or a published "value", within `margin`.
        published: The paper's own figure, or NaN.
        least: The least effect that would matter, where the paper gives none, or NaN.
    """

    test: str
    reference: float
    margin: float = math.nan
    published: float = math.nan
    least: float = math.nan

    def __post_init__(self) -> None:
        if self.test not in TESTS:
            raise unknown("test", self.test, TESTS)

    @property
    def sign(self) -> int:
        return -1 if self.test in ("below", "at most") else 1

    @property
    def allowed(self) -> tuple[float, float]:
        if self.test in ("equivalent", "value"):
            return self.reference - self.margin, self.reference + self.margin
        return (self.reference, math.inf) if self.sign > 0 else (-math.inf, self.reference)

    @property
    def published_effect(self) -> float:
        """How far the paper's figure lies from no effect. NaN if it has none, or the claim is no effect."""
        effect = self.sign * (self.published - self.reference)
        return effect if self.test in ("above", "below") and effect > 0 else math.nan

    @property
    def effect(self) -> float:
        """The effect that a null result has to exclude."""
        return self.least if math.isnan(self.published_effect) else self.published_effect

    def bounds(self, found: Estimate) -> list[float]:
        """The numbers whose side of this interval decides the outcome."""
        if self.test == "value":
            holds = found.low <= self.reference <= found.high
            return [self.reference] if holds else [self.reference, *self.allowed]
        excluded = [self.reference + self.sign * self.effect] if self.side(found) == 0 else []
        return [each for each in [*self.allowed, *excluded] if math.isfinite(each)]

    def side(self, found: Estimate) -> int:
        """1 if the whole interval is in the allowed range, -1 if none of it is, and otherwise 0."""
        low, high = self.allowed
        if low < found.low and found.high < high:
            return 1
        return -1 if found.high < low or found.low > high else 0

    def outcome(self, found: Estimate) -> str:
        if math.isnan(found.low):
            return "underpowered"
        side = self.side(found)
        if self.test == "value":
            return "agrees" if side > 0 or found.low <= self.reference <= found.high else "other size"
        near, far = sorted(self.sign * (end - self.reference) for end in (found.low, found.high))
        if side > 0:
            effect = self.published_effect
            return "other size" if far < effect / OTHER_SIZE or near > effect * OTHER_SIZE else "agrees"
        if side < 0:
            return "opposite"
        return "no effect" if self.test in ("above", "below") and far < self.effect else "underpowered"

    def weakest(self, parts: Mapping[str, Estimate]) -> str:
        """Of parts that must all hold, the one that decides."""
        low, high = self.allowed

        def room(name: str) -> tuple[int, float]:
            found = parts[name]
            return self.side(found), min(found.mean - low, high - found.mean)

        return min(parts, key=room)

    def planned_effect(self, found: Estimate) -> float:
        """The effect to plan a larger run for: the claim's own, or else the one that was seen."""
        seen = min(abs(found.mean - end) for end in self.allowed)
        return seen if math.isnan(self.effect) else self.effect


def needed(found: Estimate, count: int, effect: float) -> int | None:
    """How many draws give a two-sided t test 80% power at `effect`, if `count` of them gave this interval.

    None if the interval gives no spread to go by, or if it takes more than `MOST_PLANNED`.
    """
    from statsmodels.stats.power import TTestPower  # takes a second to import

    if count < 2 or not found.high > found.low:
        return None
    spread = (found.high - found.low) / 2 / stats.t.ppf(0.975, count - 1) * math.sqrt(count)
    draws = count + 1
    while TTestPower().power(effect / spread, draws, 0.05) < 0.8:
        draws = max(draws + 1, round(draws * 1.05))
        if draws > MOST_PLANNED:
            return None
    return draws


def verdict(outcome: str, source: str, fidelity: str, *, anchored: bool) -> str:
    """`anchored` says that the protocol matched a published baseline, or that the result is exact."""
    if outcome == "not run":
        return outcome
    if outcome == "agrees":
        return "reproduced" if fidelity == "same" else "supported"
    fails = outcome in ("no effect", "opposite")
    fair = source != "ours" and fidelity != "analogue" and anchored
    return "contradicted" if fails and fair else "inconclusive"


def in_words(outcome: str, source: str, fidelity: str, verdict: str) -> str:
    """What a page prints: the outcome together with the fidelity."""
    if verdict in ("not run", "contradicted"):
        return verdict
    if source == "ours":
        return f"our test: {'holds' if outcome == 'agrees' else outcome}"
    if outcome == "agrees":
        return {"same": "reproduced", "smaller": "holds in a smaller run"}.get(fidelity, "carried over")
    if fidelity == "analogue" and outcome in ("no effect", "opposite"):
        return f"{NOT_CARRIED}: {outcome}"
    return outcome + {"smaller": ", in a smaller run", "analogue": ", in an analogue"}.get(fidelity, "")
