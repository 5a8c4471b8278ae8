"""The ledger as a reader sees it: a row for each claim, its badge, and the tallies."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from xaibook.report.claims import COLUMNS, NUMBERS
from xaibook.report.display import TEMPLATES
from xaibook.report.outcomes import NOT_CARRIED, OUTCOMES, in_words
from xaibook.report.statistics import Estimate, as_published
from xaibook.report.tables import Table, TableCell, table

_NONE = "This run gives no verdicts: the quick profile has too few images for any."
_GROUPS = ["Headline claims", "The paper's other claims", "Our own tests, which are in no paper's tally"]
LedgerRow = Any  # a named tuple from `complete(ledger).itertuples()`, for which pandas has no type
_MACROS: Any = TEMPLATES.get_template("ledger.html").module
chip = _MACROS.chip  # (words, kind, address) as HTML


@dataclass(frozen=True, repr=False)
class _Claims(Table):
    @property
    def html(self) -> str:
        # A page sets the tally in its own text, so only a numbered table shows it as a caption.
        return super().html if self.label else self.body


def anchor(claim: str) -> str:
    return f"claim-{claim}"


def complete(ledger: pd.DataFrame) -> pd.DataFrame:
    """Add every column that a page reads. A ledger that has only verdicts is shown by those."""
    rows = ledger.reindex(columns=[*COLUMNS, "evidence"]).astype(object)
    rows[NUMBERS] = rows[NUMBERS].astype(float)
    rows["outcome"] = rows["outcome"].where(rows["outcome"].notna(), rows["verdict"])
    rows["headline"] = rows["headline"].eq(True)
    texts = ["source", "fidelity", "baseline", "quantity", "reading", "basis", "evidence"]
    rows[texts] = rows[texts].where(rows[texts].notna(), "")
    listed = list(rows.itertuples())
    return rows.assign(
        parts=[row.parts if isinstance(row.parts, list) else [] for row in listed],
        reading=[row.reading or (_measured(row).brief() if row.n else "") for row in listed],
        basis=[row.basis or (f"n = {row.n}" if row.n else "") for row in listed],
        published_text=["–" if pd.isna(row.published) else as_published(row.published) for row in listed],
        words=[in_words(row.outcome, row.source, row.fidelity, row.verdict) for row in listed],
        kind=rows["outcome"].mask(rows["verdict"] == "contradicted", "contradicted"),
        anchor=rows["id"].map(anchor),
    )


def _measured(row: LedgerRow) -> Estimate:
    return Estimate(row.measured, row.low, row.high, row.n)


def ledger_table(ledger: pd.DataFrame) -> Table:
    """Tabulate a `ledger` from `Chapter.conclude` or `judge`: published and measured numbers, and outcomes.

    A row that has no `evidence` address to link to is itself the target of links.
    """
    groups = _grouped(ledger)
    titled = len(groups) > 1 and all(row.evidence for rows in groups.values() for row in rows)
    return _as_table(_MACROS.table(groups, titled), groups, f"{tally(ledger)}.")


def verdict_list(ledger: pd.DataFrame) -> Table:
    """List the claims of a chapter's `ledger`, headlines first, with its tally and a badge for each row.

    A badge links to its row in the `ledger_table`, which this list becomes as numbers, text or LaTeX.
    """
    groups = _grouped(ledger)
    caption = f"{tally(ledger)}."
    folded = _GROUPS[1] if _GROUPS[0] in groups else None
    return _as_table(_MACROS.verdicts(groups, caption, folded), groups, caption)


def _grouped(ledger: pd.DataFrame) -> dict[str, list[LedgerRow]]:
    groups: dict[str, list[LedgerRow]] = {title: [] for title in _GROUPS}
    for row in complete(ledger).itertuples():
        groups[_GROUPS[2 if row.source == "ours" else 0 if row.headline else 1]].append(row)
    return {title: rows for title, rows in groups.items() if rows}


def _as_table(body: str, groups: dict[str, list[LedgerRow]], caption: str) -> Table:
    header = ["Id", "Claim", "Published", "Measured", "Outcome"]
    cells = [
        [
            TableCell(row.id, row.id),
            TableCell(row.claim, f"{row.claim}."),
            TableCell(row.published, row.published_text),
            TableCell(_measured(row), row.reading or "–", below=row.basis if row.n else ""),
            TableCell(row.words, row.words),
        ]
        for rows in groups.values()
        for row in rows
    ]
    return _Claims(body, caption, header, cells) if cells else _Claims(f"<p>{_NONE}</p>", _NONE, header, [])


def beside_recorded(ledger: pd.DataFrame, recorded: pd.DataFrame) -> Table:
    """Tabulate each claim's number and outcome in a reader's run beside the recorded ones."""
    if ledger.empty:
        return ledger_table(ledger)
    runs = [{row.id: row for row in complete(rows).itertuples()} for rows in (ledger, recorded)]

    def cell(row: LedgerRow) -> TableCell | None:
        return row and TableCell(_measured(row), row.reading, below=row.words)

    rows = [
        [name, row.claim, row.published_text, *(cell(run.get(name)) for run in runs)]
        for name, row in (runs[1] | runs[0]).items()
    ]
    shared = [name for name in runs[0] if name in runs[1]]
    other = [name for name in shared if runs[0][name].outcome != runs[1][name].outcome]
    caption = f"The outcome is the recorded one for {len(shared) - len(other)} of {len(shared)} claims."
    caption += f" It differs for {', '.join(other)}." if other else ""
    return table(rows, ["Id", "Claim", "Published", "This run", "Recorded"], caption)


def ledger_text(ledger: pd.DataFrame) -> str:
    """Write out every claim with its reasons, for a terminal."""
    lines = []
    for row in complete(ledger).itertuples():
        published = f"published {row.published_text}" if pd.notna(row.published) else ""
        measured = f"measured {row.reading} ({row.basis})" if row.n else ""
        details = [
            f"Outcome: {row.words}" + (f". Source: {row.source}" if row.source else ""),
            row.quantity and f"Quantity: {row.quantity}",
            "; ".join(filter(None, [published, measured])),
            *(f"{part['name']}: {part['reading']}" for part in row.parts),
            row.baseline and f"Matched baseline. {row.baseline}",
            row.reason,
        ]
        lines.append(f"{row.paper} {row.id}  [{row.verdict}]  {row.claim}")
        lines += [f"    {detail}" for detail in details if detail]
    return "\n".join(lines)


def badge(row: LedgerRow, address: str = "") -> str:
    """Return HTML for a row's outcome, which links to its evidence if there is an `address`."""
    return chip(row.words, row.kind, address)


def outcome_counts(ledger: pd.DataFrame) -> dict[str, int]:
    """Count the papers' own claims by outcome. A failure on an analogue is counted as no more than that."""
    rows = [row for row in complete(ledger).itertuples() if row.source != "ours"]
    kinds = [NOT_CARRIED if row.words.startswith(NOT_CARRIED) else row.kind for row in rows]
    order = [*OUTCOMES[:2], NOT_CARRIED, "contradicted", *OUTCOMES, *kinds]
    return {kind: kinds.count(kind) for kind in order if kind in kinds}


def tally(ledger: pd.DataFrame) -> str:
    counts = outcome_counts(ledger)
    total = sum(counts.values())
    own = len(ledger) - total
    words = {"agrees": "in agreement", "other size": "of another size", "no effect": "with no effect"}
    listed = ", ".join(f"{count} {words.get(name, name)}" for name, count in counts.items())
    theirs = f"{total} claim{'s' if total > 1 else ''} of the paper: {listed}" if total else ""
    ours = f"{own} test{'s' if own > 1 else ''} of our own" if own else ""
    return "; and ".join(filter(None, [theirs, ours]))
