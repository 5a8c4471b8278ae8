"""The ledger as a reader sees it: a row for each claim, its badge, and the tallies."""

from html import escape
from typing import Any

import pandas as pd

from xaibook.report.claims import COLUMNS, NUMBERS
from xaibook.report.display import Shown
from xaibook.report.outcomes import NOT_CARRIED, OUTCOMES, in_words
from xaibook.report.statistics import Estimate, as_published

_NONE = "This run gives no verdicts: the quick profile has too few images for any."
_GROUPS = ["Headline claims", "The paper's other claims", "Our own tests, which are in no paper's tally"]
_SOURCES = {"summary": "We know this claim from a second-hand summary.", "ours": "This test is our own."}
_MOST_PARTS = 4  # more are folded


def anchor(claim: str) -> str:
    return f"claim-{claim}"


def complete(ledger: pd.DataFrame) -> pd.DataFrame:
    """With every column that a page reads. A ledger that has only verdicts is shown by those."""
    rows = ledger.reindex(columns=[*COLUMNS, "evidence"]).astype(object)
    rows[NUMBERS] = rows[NUMBERS].astype(float)
    rows["outcome"] = rows["outcome"].where(rows["outcome"].notna(), rows["verdict"])
    rows["headline"] = rows["headline"].eq(True)
    texts = ["source", "fidelity", "baseline", "quantity", "reading", "basis", "evidence"]
    rows[texts] = rows[texts].where(rows[texts].notna(), "")
    rows["parts"] = [each if isinstance(each, list) else [] for each in rows["parts"]]
    rows["reading"] = [
        row.reading or (Estimate(row.measured, row.low, row.high, row.n).brief() if row.n else "")
        for row in rows.itertuples()
    ]
    rows["words"] = [
        in_words(row.outcome, row.source, row.fidelity, row.verdict) if row.source else row.verdict
        for row in rows.itertuples()
    ]
    return rows


def ledger_table(ledger: pd.DataFrame) -> Shown:
    """Show claims, each with the published number, the one that decides it, and its outcome.

    Args:
        ledger: Rows from `Chapter.conclude` or `judge`.

    Returns:
        A table. A row that has no `evidence` address to link to is itself the target of links.
    """
    if ledger.empty:
        return Shown(f"<p>{_NONE}</p>", _NONE)
    rows = complete(ledger)
    groups = [_group(row) for row in rows.itertuples()]
    bodies = []
    for title in (each for each in _GROUPS if each in groups):
        members = [_row(row) for row, own in zip(rows.itertuples(), groups, strict=True) if own == title]
        titled = len(set(groups)) > 1 and all(rows["evidence"])
        heading = f'<tr class="xb-group"><th colspan="4" scope="rowgroup">{escape(title)}</th></tr>' * titled
        bodies.append(f"<tbody>{heading}{''.join(members)}</tbody>")
    head = "".join(f'<th scope="col">{name}</th>' for name in ["Claim", "Published", "Measured", "Outcome"])
    return Shown(
        '<div class="xb-table xb-ledger" style="overflow-x:auto" tabindex="0">'
        f"<table><thead><tr>{head}</tr></thead>{''.join(bodies)}</table></div>",
        "\n".join(f"{row.id} [{row.words}] {row.claim}. {row.reading}" for row in rows.itertuples()),
    )


def verdict_list(ledger: pd.DataFrame) -> Shown:
    """List a chapter's claims, headlines first, each with a badge that links to its row.

    Args:
        ledger: Rows from `Chapter.conclude`.

    Returns:
        The list, with its tally.
    """
    if ledger.empty:
        return Shown(f"<p>{_NONE}</p>", _NONE)
    rows, blocks = complete(ledger), []
    for title in _GROUPS:
        items = "".join(
            f"<li>{badge(row, f'#{anchor(row.id)}')} <b>{escape(row.id)}.</b> {escape(row.claim)}.</li>"
            for row in rows.itertuples()
            if _group(row) == title
        )
        if items:
            folded = title == _GROUPS[1] and rows["headline"].any()
            heading = f"<summary>{escape(title)}</summary>"
            blocks.append(f"<details{' open' * (not folded)}>{heading}<ul>{items}</ul></details>")
    text = f"{tally(rows)}."
    return Shown(f'<div class="xb-verdicts"><p>{escape(text)}</p>{"".join(blocks)}</div>', text)


def ledger_text(ledger: pd.DataFrame) -> str:
    lines = []
    for row in complete(ledger).itertuples():
        numbers = [f"published {as_published(row.published)}"] if pd.notna(row.published) else []
        numbers += [f"measured {row.reading} ({row.basis or f'n = {row.n}'})"] * bool(row.n)
        details = [
            f"Outcome: {row.words}" + f". Source: {row.source}" * bool(row.source),
            row.quantity and f"Quantity: {row.quantity}",
            "; ".join(numbers),
            *(f"{part['name']}: {part['reading']}" for part in row.parts),
            row.baseline and f"Matched baseline. {row.baseline}",
            row.reason,
        ]
        lines += [f"{row.paper} {row.id}  [{row.verdict}]  {row.claim}"]
        lines += [f"    {each}" for each in details if each]
    return "\n".join(lines)


def _group(row: Any) -> str:
    return _GROUPS[2 if row.source == "ours" else 0 if row.headline else 1]


def _row(row: Any) -> str:
    marks = {name: getattr(row, name) for name in ("source", "outcome", "verdict")}
    attributes = "".join(f' data-{name}="{escape(value)}"' for name, value in marks.items())
    attributes += "" if row.evidence else f' id="{escape(anchor(row.id))}"'
    listed = "".join(
        f"<li>{'' if part['decides'] else 'Beside it: '}{escape(part['name'])}: "
        f'<span class="xb-number">{escape(part["reading"])}</span></li>'
        for part in row.parts
    )
    parts = f"<ul>{listed}</ul>" if listed else ""
    many = len(row.parts) > _MOST_PARTS
    why = [row.reason, row.baseline and f"Matched baseline. {row.baseline}.", _SOURCES.get(row.source, "")]
    quantity = f"Measured: {escape(row.quantity)}." if row.quantity else ""
    mean, _, interval = row.reading.partition(" [")
    measured = f"<b>{escape(mean)}</b>" + (f" [{escape(interval)}" if interval else "")
    cells = [
        f"<b>{escape(row.id)}.</b> {escape(row.claim)}."
        f'<div class="xb-detail">{quantity}{parts * (not many)}'
        f"<details{' open' * (not row.n and not row.evidence)}>"
        f"<summary>{'Why, and every part' if many else 'Why'}</summary>"
        f"{parts * many}{'<br>'.join(map(escape, filter(None, why)))}</details></div>",
        "–" if pd.isna(row.published) else as_published(row.published),
        f'<span class="xb-number xb-deciding">{measured}</span><br>'
        f"<small>{escape(row.basis or f'n = {row.n}')}</small>"
        if row.n
        else "–",
        badge(row, row.evidence),
    ]
    labels = ["", ' data-label="Published"', ' data-label="Measured"', ""]
    body = "".join(f"<td{label}>{cell}</td>" for label, cell in zip(labels, cells, strict=True))
    return f"<tr{attributes}>{body}</tr>"


def badge(row: Any, address: str = "") -> str:
    """HTML for the outcome of a `complete` row, which links to its evidence if it has an `address`."""
    kind = "contradicted" if row.verdict == "contradicted" else row.outcome
    return chip(row.words, kind, address)


def chip(words: str, kind: str, address: str) -> str:
    text = f'<span class="xb-verdict xb-{escape(kind.replace(" ", "-"))}">{escape(words)}</span>'
    return (
        f'<a class="xb-evidence" href="{escape(address)}" title="The evidence">{text}</a>'
        if address
        else text
    )


def outcome_counts(ledger: pd.DataFrame) -> dict[str, int]:
    """The papers' own claims by outcome. A failure on an analogue is counted as no more than that."""
    rows = complete(ledger).query("source != 'ours'")
    kinds = rows["outcome"].mask(rows["verdict"] == "contradicted", "contradicted")
    kinds = kinds.mask(rows["words"].str.startswith(NOT_CARRIED), NOT_CARRIED)
    counts = kinds.value_counts()
    order = dict.fromkeys([*OUTCOMES[:2], NOT_CARRIED, "contradicted", *OUTCOMES, *counts.index])
    return {name: int(counts[name]) for name in order if name in counts}


def tally(ledger: pd.DataFrame) -> str:
    counts = outcome_counts(ledger)
    total = sum(counts.values())
    words = {"agrees": "in agreement", "other size": "of another size", "no effect": "with no effect"}
    listed = ", ".join(f"{count} {words.get(name, name)}" for name, count in counts.items())
    theirs = [f"{total} claim{'s' * (total > 1)} of the paper: {listed}"] * bool(total)
    own = len(ledger) - total
    return "; and ".join(theirs + [f"{own} test{'s' * (own > 1)} of our own"] * bool(own))
