"""What the pages that span the chapters quote: every claim, its verdict, and each chapter's cost."""

from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from docutils.nodes import make_id

from xaibook import paths
from xaibook.errors import InputError
from xaibook.publish.notebooks import find_chapter
from xaibook.report.claims import as_ledger
from xaibook.report.display import render
from xaibook.report.ledger import anchor, badge, chip, complete, ledger_table, tally
from xaibook.report.outcomes import OUTCOMES, VERDICTS
from xaibook.report.published import read_published
from xaibook.store.recording import compute_minutes, paper_of, read_ledger, read_manifest, recorded_chapters


def paper_title(paper: str) -> str:
    """Read a paper's short title from its first chapter."""
    return str(find_chapter(paper).about()["paper"])


def gathered_ledger(results: Path) -> pd.DataFrame:
    """Gather the claims in `results`, in the book's order, each with the address of its `evidence`."""
    rows = [
        row | {"evidence": claims["evidence"].get(row["id"], f"{name}.html")}
        for name, claims in _stated_claims()
        for row in read_ledger(results / name)
    ]
    return as_ledger(rows).assign(evidence=[row["evidence"] for row in rows])


def _stated_claims() -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each chapter's claims by id. `evidence` is the address of a claim's row, or of its `section`."""
    contents = yaml.safe_load((paths.project_dir() / "book" / "_toc.yml").read_bytes())
    for name in (page["file"] for part in contents["parts"] for page in part["chapters"]):
        if not (paths.project_dir() / "data" / "published" / f"{name}_claims.csv").is_file():
            continue
        claims = read_published(f"{name}_claims").set_index("id")
        sections = claims.reindex(columns=["section"])["section"].astype(object).fillna("")
        if absent := set(sections) - {"", *find_chapter(name).headings()}:
            raise InputError(f"{name}_claims.csv names sections that {name}.ipynb lacks: {sorted(absent)}.")
        links = [f"{name}.html#{make_id(section) or anchor(claim)}" for claim, section in sections.items()]
        yield name, claims.assign(evidence=links)


def ledger_html(ledger: pd.DataFrame) -> str:
    """Render a table for each paper, under the filters that `_static/ledger.js` drives."""
    if ledger.empty:
        return ledger_table(ledger)._repr_html_()
    groups = dict(list(ledger.groupby("paper", sort=False)))
    filters = {
        "paper": {paper: paper_title(paper) for paper in groups},
        "source": {"paper": "the paper", "summary": "a summary of it", "ours": "our own test"},
        "outcome": {outcome: outcome for outcome in OUTCOMES},
        "verdict": {verdict: verdict for verdict in VERDICTS},
    }
    papers = [(paper, tally(rows), ledger_table(rows)._repr_html_()) for paper, rows in groups.items()]
    return render("ledger_page.html", filters=filters, papers=papers)


def substitutions(ledger: pd.DataFrame) -> dict[str, Any]:
    """Collect what Markdown pages can quote, as the manual's page on extending lists it."""
    quoted: dict[str, Any] = {"verdict": {}, "measured": {}, "claim": {}, "tally": {}}
    judged = {(row.paper, row.id): row for row in complete(ledger).itertuples()}
    for name, claims in _stated_claims():
        paper = paper_of(name)
        for claim, text, address in claims[["claim", "evidence"]].itertuples():
            row = judged.get((paper, claim))  # the quick profile has none
            mark = str(badge(row, address) if row else chip("no verdict", "not run", address))
            quoted["verdict"].setdefault(paper, {})[claim] = mark
            quoted["measured"].setdefault(paper, {})[claim] = (row and row.reading) or "(not measured)"
            quoted["claim"].setdefault(paper, {})[claim] = f"{mark} {escape(text, quote=False)}."
        rows = ledger[ledger["paper"] == paper]
        counts = tally(rows) if len(rows) else "This run gives no verdicts"
        quoted["tally"][paper] = str(render("tally_link.html", paper=paper, counts=counts))
    manifests = {name: read_manifest(paths.results_dir() / name) for name in recorded_chapters()}
    return quoted | {"minutes": {name: f"{compute_minutes(run):.0f}" for name, run in manifests.items()}}
