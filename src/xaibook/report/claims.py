"""The ledger: each claim's test was committed before the run, and its verdict follows from the interval."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import pandas as pd

from xaibook.errors import InputError
from xaibook.experiments.recording import paper_of
from xaibook.report.published import read_published
from xaibook.report.statistics import Estimate, rounded

COLUMNS = ["paper", "id", "claim", "published", "measured", "low", "high", "n", "verdict", "reason"]
NUMBERS = ["published", "measured", "low", "high"]
VERDICTS = ["reproduced", "supported", "contradicted", "inconclusive", "not run"]
Test = Literal["above", "below", "equivalent", "value"]


def judge(
    paper: str,
    evidence: Mapping[str, Estimate | str],
    departures: Sequence[str],
    unaltered: Collection[str] = (),
) -> pd.DataFrame:
    """The ledger of the claims in data/published/<paper>_claims.csv.

    Args:
        paper: The paper's name. With "_controls" after it, the claims that its second chapter tests.
        evidence: For each claim's id, its estimate, or a sentence that says why it was not run.
        departures: Each way in which the run differs from the paper's protocol.
        unaltered: The claims that no departure touches, such as a count of parameters.
    """
    claims = read_published(f"{paper}_claims")
    if mismatch := set(claims["id"]) ^ set(evidence):
        raise InputError(f"Give evidence for each claim of {paper} and no other: see {sorted(mismatch)}.")
    rows = []
    for claim in claims.itertuples():
        found = evidence[claim.id]
        row = {
            "paper": paper_of(paper),
            "id": claim.id,
            "claim": claim.claim,
            "published": claim.published,
            "n": 0,
        }
        if isinstance(found, str):
            rows.append(row | {"verdict": "not run", "reason": found})
            continue
        allowed = allowed_range(claim.test, claim.reference, claim.margin)
        touching = [] if claim.id in unaltered else departures
        result = verdict(claim.test, allowed, found, altered=bool(touching))
        row |= {"measured": found.mean, "low": found.low, "high": found.high, "n": found.n, "verdict": result}
        rows.append(row | {"reason": _reason(claim.quantity, allowed, found, result, touching)})
    return pd.DataFrame(rows, columns=COLUMNS)


def allowed_range(test: Test, reference: float, margin: float) -> tuple[float, float]:
    if test == "above":
        return reference, math.inf
    if test == "below":
        return -math.inf, reference
    return reference - margin, reference + margin


def verdict(test: Test, allowed: tuple[float, float], found: Estimate, *, altered: bool) -> str:
    """A claim holds if its whole interval is in the allowed range, and fails if none of it is."""
    if allowed[0] < found.low and found.high < allowed[1]:
        return "supported" if altered else "reproduced"
    # Other photos or weights can move a value without making the paper wrong.
    if _excludes(allowed, found) and not (test == "value" and altered):
        return "contradicted"
    return "inconclusive"


def _excludes(allowed: tuple[float, float], found: Estimate) -> bool:
    return found.high < allowed[0] or found.low > allowed[1]


def _reason(
    quantity: str, allowed: tuple[float, float], found: Estimate, result: str, departures: Sequence[str]
) -> str:
    low, high = allowed
    if math.isinf(low) or math.isinf(high):
        wanted = f"above {rounded(low)}" if math.isinf(high) else f"below {rounded(high)}"
    else:
        wanted = f"between {rounded(low)} and {rounded(high)}"
    text = f"Measured: {quantity}. It holds if the interval is {wanted}"
    if result in ("reproduced", "supported"):
        return f"{text}, and it is."
    if not _excludes(allowed, found):
        return f"{text}; only part of it is." if found.n > 1 else f"{text}; there are too few samples."
    if result == "inconclusive":
        return f"{text}; none of it is, but under an altered protocol that does not contradict a value."
    return f"{text}; none of it is." + (f" Departures: {'; '.join(departures)}." if departures else "")


def as_records(ledger: pd.DataFrame) -> list[dict[str, Any]]:
    """The ledger as JSON holds it: null for a missing number."""
    return ledger.round(6).astype(object).where(ledger.notna(), None).to_dict("records")
