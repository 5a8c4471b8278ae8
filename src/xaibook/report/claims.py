"""The ledger: a chapter's claims, the evidence for each, and the row that follows from the two."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from xaibook.errors import InputError, unknown
from xaibook.report.outcomes import MOST_PLANNED, SOURCES, Criterion, needed, verdict
from xaibook.report.published import read_published
from xaibook.report.statistics import Estimate, as_published, decimals_for
from xaibook.store.recording import paper_of

COLUMNS = [
    *["paper", "id", "claim", "published", "measured", "low", "high", "n", "verdict", "reason"],
    *["source", "fidelity", "baseline", "outcome", "headline", "quantity", "reading", "basis", "parts"],
]
NUMBERS = ["published", "measured", "low", "high"]
_OPTIONAL = {
    "least": math.nan,
    "form": "",
    "counted": "samples",
    "source": "paper",
    "headline": "",
    "touched_by": "*",
    "note": "",
}
_CHOICES = {"source": SOURCES, "form": ["exact", "count", "identity"], "headline": ["yes"]}


class Baseline(NamedTuple):
    """A published figure for a rival or a control, and ours. They match within `margin`."""

    name: str
    published: float
    found: Estimate
    margin: float = 0.05

    def matches(self) -> bool:
        agrees = Criterion("value", self.published, self.margin).outcome(self.found) == "agrees"
        # A wide interval holds any figure, and would vouch for any protocol.
        return agrees and abs(self.found.mean - self.published) <= self.margin

    def __str__(self) -> str:
        ours = _reading(self.found, "", [self.published])
        return f"{self.name}: published {as_published(self.published)}, ours {ours}"


class Departure(NamedTuple):
    text: str  # empty if this run does not depart in that way
    analogue: bool = False


@dataclass(frozen=True)
class Evidence:
    """See `Chapter.claim`."""

    found: Estimate | Mapping[str, Estimate] | str
    beside: Mapping[str, Estimate] = field(default_factory=dict)
    baseline: Baseline | None = None
    seeds: int = 0


def read_claims(chapter: str) -> dict[str, Any]:
    """By id, the rows of data/published/<chapter>_claims.csv."""
    claims = read_published(f"{chapter}_claims")
    claims = claims.reindex(columns=list(dict.fromkeys([*claims, *_OPTIONAL])))
    claims = claims.astype(dict.fromkeys(_OPTIONAL, object))
    for column, default in _OPTIONAL.items():
        claims[column] = claims[column].where(claims[column].notna(), default)
    for column, choices in _CHOICES.items():
        if strange := set(map(str, claims[column])) - {_OPTIONAL[column], *choices}:
            raise unknown(f"{column} in {chapter}_claims.csv", min(strange), choices)
    if len(repeated := claims.loc[claims["id"].duplicated(), "id"]):
        raise InputError(f"{chapter}_claims.csv has claim {repeated.iloc[0]} twice. Give each its own id.")
    return {claim.id: claim for claim in claims.itertuples()}


def judge(
    paper: str,
    evidence: Mapping[str, Estimate | str],
    departures: Sequence[str],
    unaltered: Collection[str] = (),
) -> pd.DataFrame:
    """Judge all the claims in data/published/<paper>_claims.csv at once. `Chapter.claim` says more of each.

    Args:
        paper: The paper's name. With "_controls" after it, the claims that its second chapter tests.
        evidence: For each claim's id, its estimate, or a sentence that says why it was not run.
        departures: Each way in which the run is smaller than the paper's.
        unaltered: The claims that no departure touches, such as a count of parameters.

    Returns:
        The ledger, with a row for each claim.
    """
    claims = read_claims(paper)
    require_all(paper, claims, evidence)
    listed = list(map(Departure, departures))
    return as_ledger(
        ledger_row(
            paper, claim._replace(note=""), Evidence(evidence[name]), [] if name in unaltered else listed
        )
        for name, claim in claims.items()
    )


def require_all(chapter: str, claims: Iterable[str], judged: Iterable[str]) -> None:
    if mismatch := set(claims) ^ set(judged):
        raise InputError(f"Give evidence for each claim of {chapter} and no other: see {sorted(mismatch)}.")


def touching(claim: Any, departures: Mapping[str, Departure]) -> list[Departure]:
    """Those of a run's departures that a claim's `touched_by` names."""
    names = list(departures) if claim.touched_by == "*" else claim.touched_by.split()
    if undeclared := set(names) - {*departures, "none"}:
        raise unknown(f"departure of claim {claim.id}", min(undeclared), departures)
    return [departures[name] for name in names if name != "none" and departures[name].text]


def ledger_row(
    chapter: str, claim: Any, evidence: Evidence, departures: Sequence[Departure]
) -> dict[str, Any]:
    criterion = Criterion(claim.test, claim.reference, claim.margin, claim.published, claim.least)
    fidelity = (
        "analogue" if any(each.analogue for each in departures) else "smaller" if departures else "same"
    )
    matched = evidence.baseline is not None and evidence.baseline.matches()
    parts = dict(evidence.found) if isinstance(evidence.found, Mapping) else {}
    row = {
        "paper": paper_of(chapter),
        "id": claim.id,
        "claim": claim.claim,
        "published": claim.published,
        "n": 0,
        "source": claim.source,
        "fidelity": fidelity,
        "baseline": str(evidence.baseline) if matched else "",
        "headline": claim.headline == "yes",
        "quantity": claim.quantity,
        "reading": "",
        "basis": "",
        "parts": [_part(name, each, claim.form, criterion, True) for name, each in parts.items() if each.n]
        + [_part(name, each, "", criterion, False) for name, each in evidence.beside.items() if each.n],
    }
    if isinstance(evidence.found, str):
        reason = f"{claim.note} {evidence.found}".strip()  # a command comes last
        return row | {"baseline": "", "outcome": "not run", "verdict": "not run", "reason": reason}
    if isinstance(evidence.found, Estimate):
        name, found = "", evidence.found
    elif parts and all(each.n for each in parts.values()):
        found = parts[name := criterion.weakest(parts)]
    else:
        name, found = "", Estimate()
    outcome = criterion.outcome(found)
    sentences = [
        _why(criterion, found, outcome),
        _shortfall(criterion, found, evidence.seeds, claim.counted) if outcome == "underpowered" else "",
        "" if matched or evidence.baseline is None else f"A baseline is missed. {evidence.baseline}.",
        claim.note,
        f"Departures: {'; '.join(each.text for each in departures)}." if departures else "",
    ]
    basis = "exact" if claim.form in ("exact", "count") else f"{found.n:,} {claim.counted}"
    basis += f", {evidence.seeds} seeds" * (evidence.seeds > 1)
    return row | {
        "measured": found.mean,
        "low": found.low,
        "high": found.high,
        "n": found.n,
        "reading": _reading(found, claim.form, criterion.bounds(found)),
        "basis": f"{name}; {basis}" if name and len(row["parts"]) > 1 else basis,
        "outcome": outcome,
        "verdict": verdict(outcome, claim.source, fidelity, anchored=matched or claim.form != ""),
        "reason": " ".join(filter(None, sentences)),
    }


def _part(name: str, found: Estimate, form: str, criterion: Criterion, decides: bool) -> dict[str, Any]:
    numbers = dict(zip(NUMBERS[1:], found, strict=False))
    return {
        "name": name,
        **{key: None if math.isnan(value) else round(float(value), 6) for key, value in numbers.items()},
        "n": int(found.n),
        "reading": _reading(found, form, criterion.bounds(found) if decides else [0]),
        "decides": decides,
    }


def _reading(found: Estimate, form: str, bounds: Sequence[float]) -> str:
    """The number as a reader sees it: a count as a count, and otherwise enough digits to show its side."""
    if not found.n:
        return ""
    if form == "count":
        return f"{round(found.mean):,} of {found.n:,}"
    mean, space, interval = found.brief(decimals_for(found, bounds)).partition(" ")
    if form == "identity":
        mean = f"{round(found.mean * found.n):,} of {found.n:,}"
    return mean if math.isclose(found.low, found.high) else mean + space + interval


def _why(criterion: Criterion, found: Estimate, outcome: str) -> str:
    low, high = map(as_published, criterion.allowed)
    reference = as_published(criterion.reference)
    it = "The value" if found.low == found.high else "The interval"
    if math.isnan(found.low):
        return "There are too few samples for an interval."
    if criterion.test == "value":
        if found.low <= criterion.reference <= found.high:
            return f"{it} holds the published {reference}."
        within = "but lies" if outcome == "agrees" else "and is not wholly"
        return f"{it} misses the published {reference}, {within} within the margin, {low} to {high}."
    side = "above" if criterion.sign > 0 else "below"
    wanted = f"between {low} and {high}" if criterion.test == "equivalent" else f"{side} {reference}"
    effect = as_published(criterion.reference + criterion.sign * criterion.effect)
    named = (
        "the least effect that would matter," if math.isnan(criterion.published_effect) else "the published"
    )
    ending = {
        "agrees": "and it does",
        "other size": "and it does, but at under half or over twice the published effect",
        "no effect": f"but it holds {reference} and excludes {named} {effect}",
        "opposite": "and none of it does",
        "underpowered": "and only part of it does",
    }
    return f"{it} must lie {wanted}, {ending[outcome]}."


def _shortfall(criterion: Criterion, found: Estimate, seeds: int, counted: str) -> str:
    count, noun = (seeds, "seeds") if seeds > 1 else (found.n, counted)
    if count < 2 or math.isnan(found.low):
        return f"Rerun with at least ten {noun}, to estimate how many would decide it."
    effect = criterion.planned_effect(found)
    draws = needed(found, count, effect)
    # More seeds leave the images' share of the variance as it is.
    amount = (
        f"{'At least' if seeds > 1 else 'About'} {float(f'{draws:.2g}'):,.0f}"
        if draws
        else f"More than {MOST_PLANNED:,}"
    )
    return f"{amount} {noun}, in place of {count:,}, would give 80% power for an effect of {effect:.2g}."


def as_ledger(rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """Rows as a table. Those recorded without the later columns have nulls there."""
    return pd.DataFrame(list(rows), columns=COLUMNS).astype(dict.fromkeys(NUMBERS, float))


def as_records(ledger: pd.DataFrame) -> list[dict[str, Any]]:
    """The ledger as JSON holds it: null for a missing number."""
    ledger = ledger[COLUMNS]
    return ledger.round(6).astype(object).where(ledger.notna(), None).to_dict("records")
