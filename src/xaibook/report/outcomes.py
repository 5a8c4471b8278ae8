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
OTHER_SIZE = 2  # an effect is of another size if all of its interval is this factor from the published one
MOST_PLANNED = 100_000
POWER = 0.8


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

    def bounds(self, measured: Estimate) -> list[float]:
        """List the numbers whose side of this interval decides the outcome."""
        if self.test == "value":
            holds = measured.low <= self.reference <= measured.high
            return [self.reference] if holds else [self.reference, *self.allowed]
        excluded = [self.reference + self.sign * self.effect] if self.side(measured) == 0 else []
        return [bound for bound in [*self.allowed, *excluded] if math.isfinite(bound)]

    def side(self, measured: Estimate) -> int:
        """Return 1 if all of the interval is in the allowed range, -1 if none of it is, and otherwise 0."""
        low, high = self.allowed
        if low < measured.low and measured.high < high:
            return 1
        return -1 if measured.high < low or measured.low > high else 0

    def outcome(self, measured: Estimate) -> str:
        if math.isnan(measured.low):
            return "underpowered"
        side = self.side(measured)
        if self.test == "value":
            return "agrees" if side > 0 or measured.low <= self.reference <= measured.high else "other size"
        near, far = sorted(self.sign * (end - self.reference) for end in (measured.low, measured.high))
        if side > 0:
            effect = self.published_effect
            return "other size" if far < effect / OTHER_SIZE or near > effect * OTHER_SIZE else "agrees"
        if side < 0:
            return "opposite"
        return "no effect" if self.test in ("above", "below") and far < self.effect else "underpowered"

    def weakest(self, parts: Mapping[str, Estimate]) -> str:
        """Name the part that decides, of several that must all hold."""
        low, high = self.allowed

        def room(name: str) -> tuple[int, float]:
            measured = parts[name]
            return self.side(measured), min(measured.mean - low, high - measured.mean)

        return min(parts, key=room)


def needed(measured: Estimate, count: int, effect: float) -> int | None:
    """Plan the sample size for 80% power of a two-sided t test at `effect`, from a pilot of `count`.

    Sizes are tried in steps of 5%. Return None if the pilot has no spread, or `MOST_PLANNED` are too few.
    """
    from statsmodels.stats.power import TTestPower

    if count < 2 or not measured.high > measured.low:
        return None
    spread = (measured.high - measured.low) / 2 / stats.t.ppf(0.975, count - 1) * math.sqrt(count)
    draws = count + 1
    while TTestPower().power(effect / spread, draws, 0.05) < POWER:
        draws = max(draws + 1, round(draws * 1.05))
        if draws > MOST_PLANNED:
            return None
    return draws


def verdict(outcome: str, source: str, fidelity: str, *, anchored: bool) -> str:
    """Derive the verdict. `anchored` says that a published baseline was matched, or the result is exact."""
    if outcome == "not run":
        return outcome
    if outcome == "agrees":
        return "reproduced" if fidelity == "same" else "supported"
    fails = outcome in ("no effect", "opposite")
    fair = source != "ours" and fidelity != "analogue" and anchored
    return "contradicted" if fails and fair else "inconclusive"


def in_words(outcome: str, source: str, fidelity: str, verdict: str) -> str:
    """Word the outcome together with the fidelity, as a page prints them. With no source, use the verdict."""
    if not source or verdict in ("not run", "contradicted"):
        return verdict
    if source == "ours":
        return f"our test: {'holds' if outcome == 'agrees' else outcome}"
    if outcome == "agrees":
        return {"same": "reproduced", "smaller": "holds in a smaller run"}.get(fidelity, "carried over")
    if fidelity == "analogue" and outcome in ("no effect", "opposite"):
        return f"{NOT_CARRIED}: {outcome}"
    return outcome + {"smaller": ", in a smaller run", "analogue": ", in an analogue"}.get(fidelity, "")
