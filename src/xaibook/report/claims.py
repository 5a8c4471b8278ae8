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
_CHOICES = {"source": SOURCES, "form": ["exact", "count", "identity"], "headline": ["yes"]}


class Claim(NamedTuple):
    """A row of data/published/<chapter>_claims.csv. A column with a default may be left out."""

    id: str
    claim: str
    quantity: str
    published: float
    test: str
    reference: float
    margin: float
    least: float = math.nan
    form: str = ""
    counted: str = "samples"
    source: str = "paper"
    headline: str = ""
    touched_by: str = "*"
    note: str = ""


class Baseline(NamedTuple):
    """The `published` figure for the rival or control `name`, and ours, `found`: a match within `margin`."""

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
    """What a chapter measured for one claim: see `Chapter.claim`."""

    measured: Estimate | Mapping[str, Estimate] | str
    beside: Mapping[str, Estimate] = field(default_factory=dict)
    baseline: Baseline | None = None
    seeds: int = 0


def read_claims(chapter: str) -> dict[str, Claim]:
    """Read and check data/published/<chapter>_claims.csv, by id."""
    rows = read_published(f"{chapter}_claims")
    defaults = Claim._field_defaults
    if absent := [column for column in Claim._fields if column not in {*rows, *defaults}]:
        raise InputError(f"{chapter}_claims.csv lacks the columns {', '.join(absent)}.")
    rows = rows.reindex(columns=Claim._fields).astype(object)
    for column, default in defaults.items():
        rows[column] = rows[column].where(rows[column].notna(), default)
    for column, choices in _CHOICES.items():
        if strange := set(map(str, rows[column])) - {defaults[column], *choices}:
            raise unknown(f"{column} in {chapter}_claims.csv", min(strange), choices)
    if len(repeated := rows.loc[rows["id"].duplicated(), "id"]):
        raise InputError(f"{chapter}_claims.csv has claim {repeated.iloc[0]} twice. Give each its own id.")
    return {row.id: Claim(*row) for row in rows.itertuples(index=False)}


def judge(
    paper: str,
    evidence: Mapping[str, Estimate | str],
    departures: Sequence[str],
    unaltered: Collection[str] = (),
) -> pd.DataFrame:
    """Return the ledger of all the claims in data/published/<paper>_claims.csv. See also `Chapter.claim`.

    Args:
        paper: The paper's name. With "_controls" after it, the claims that its second chapter tests.
        evidence: For each claim's id, its estimate, or a sentence that says why it was not run.
        departures: Each way in which the run is smaller than the paper's.
        unaltered: The claims that no departure touches, such as a count of parameters.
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


def touching(claim: Claim, departures: Mapping[str, Departure]) -> list[Departure]:
    """List those of a run's departures that a claim's `touched_by` names."""
    names = list(departures) if claim.touched_by == "*" else claim.touched_by.split()
    if undeclared := set(names) - {*departures, "none"}:
        raise unknown(f"departure of claim {claim.id}", min(undeclared), departures)
    return [departures[name] for name in names if name != "none" and departures[name].text]


def ledger_row(
    chapter: str, claim: Claim, evidence: Evidence, departures: Sequence[Departure]
) -> dict[str, Any]:
    criterion = Criterion(claim.test, claim.reference, claim.margin, claim.published, claim.least)
    analogue = any(departure.analogue for departure in departures)
    fidelity = "analogue" if analogue else "smaller" if departures else "same"
    matched = evidence.baseline is not None and evidence.baseline.matches()
    parts = dict(evidence.measured) if isinstance(evidence.measured, Mapping) else {}
    row: dict[str, Any] = {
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
        "parts": [_part(name, part, claim.form, criterion, True) for name, part in parts.items() if part.n]
        + [_part(name, part, "", criterion, False) for name, part in evidence.beside.items() if part.n],
    }
    if isinstance(evidence.measured, str):
        reason = f"{claim.note} {evidence.measured}".strip()  # a command comes last
        return row | {"baseline": "", "outcome": "not run", "verdict": "not run", "reason": reason}
    weakest = criterion.weakest(parts) if parts and all(part.n for part in parts.values()) else None
    measured = evidence.measured if isinstance(evidence.measured, Estimate) else Estimate()
    if weakest is not None:
        measured = parts[weakest]
    outcome = criterion.outcome(measured)
    sentences = [
        _why(criterion, measured, outcome),
        _shortfall(criterion, measured, evidence.seeds, claim.counted) if outcome == "underpowered" else "",
        "" if matched or evidence.baseline is None else f"A baseline is missed. {evidence.baseline}.",
        claim.note,
        f"Departures: {'; '.join(text for text, _ in departures)}." if departures else "",
    ]
    basis = "exact" if claim.form in ("exact", "count") else f"{measured.n:,} {claim.counted}"
    basis += f", {evidence.seeds} seeds" if evidence.seeds > 1 else ""
    return row | {
        "measured": measured.mean,
        "low": measured.low,
        "high": measured.high,
        "n": measured.n,
        "reading": _reading(measured, claim.form, criterion.bounds(measured)),
        "basis": f"{weakest}; {basis}" if weakest and len(row["parts"]) > 1 else basis,
        "outcome": outcome,
        "verdict": verdict(outcome, claim.source, fidelity, anchored=matched or claim.form != ""),
        "reason": " ".join(filter(None, sentences)),
    }


def _part(name: str, measured: Estimate, form: str, criterion: Criterion, decides: bool) -> dict[str, Any]:
    numbers = dict(zip(NUMBERS[1:], measured, strict=False))
    return {
        "name": name,
        **{key: None if math.isnan(value) else round(float(value), 6) for key, value in numbers.items()},
        "n": int(measured.n),
        "reading": _reading(measured, form, criterion.bounds(measured) if decides else [0]),
        "decides": decides,
    }


def _reading(measured: Estimate, form: str, bounds: Sequence[float]) -> str:
    """Format a count as a count, and any other number with enough digits to show its side of `bounds`."""
    if not measured.n:
        return ""
    if form == "count":
        return f"{round(measured.mean):,} of {measured.n:,}"
    mean, space, interval = measured.brief(decimals_for(measured, bounds)).partition(" ")
    if form == "identity":
        mean = f"{round(measured.mean * measured.n):,} of {measured.n:,}"
    return mean if math.isclose(measured.low, measured.high) else mean + space + interval


def _why(criterion: Criterion, measured: Estimate, outcome: str) -> str:
    low, high = map(as_published, criterion.allowed)
    reference = as_published(criterion.reference)
    subject = "The value" if measured.low == measured.high else "The interval"
    if math.isnan(measured.low):
        return "There are too few samples for an interval."
    if criterion.test == "value":
        if measured.low <= criterion.reference <= measured.high:
            return f"{subject} holds the published {reference}."
        within = "but lies" if outcome == "agrees" else "and is not wholly"
        return f"{subject} misses the published {reference}, {within} within the margin, {low} to {high}."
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
    return f"{subject} must lie {wanted}, {ending[outcome]}."


def _shortfall(criterion: Criterion, measured: Estimate, seeds: int, counted: str) -> str:
    count = seeds if seeds > 1 else measured.n
    noun = "seeds" if seeds > 1 else counted
    if count < 2 or math.isnan(measured.low):
        return f"Rerun with at least ten {noun}, to estimate how many would decide it."
    seen = min(abs(measured.mean - end) for end in criterion.allowed)
    effect = seen if math.isnan(criterion.effect) else criterion.effect
    draws = needed(measured, count, effect)
    # More seeds leave the images' share of the variance as it is.
    about = "At least" if seeds > 1 else "About"
    amount = f"{about} {float(f'{draws:.2g}'):,.0f}" if draws else f"More than {MOST_PLANNED:,}"
    return f"{amount} {noun}, in place of {count:,}, would give 80% power for an effect of {effect:.2g}."


def as_ledger(rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    """Make a ledger of rows. Those recorded without the later columns have nulls there."""
    return pd.DataFrame(list(rows), columns=COLUMNS).astype(dict.fromkeys(NUMBERS, float))


def as_records(ledger: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows as JSON holds them: null for a missing number."""
    ledger = ledger[COLUMNS]
    return ledger.round(6).astype(object).where(ledger.notna(), None).to_dict("records")
