"""What the pages that span the chapters quote: every claim, its verdict, and each chapter's cost."""

from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
import yaml
from docutils.nodes import make_id

from xaibook import paths
from xaibook.errors import InputError
from xaibook.publish.notebooks import chapters
from xaibook.report.claims import as_ledger
from xaibook.report.ledger import anchor, badge, chip, complete, ledger_table, tally
from xaibook.report.outcomes import OUTCOMES, VERDICTS
from xaibook.report.published import read_published
from xaibook.store.recording import (
    compute_minutes,
    paper_of,
    read_ledger,
    read_manifest,
    recorded_chapters,
)

PAPER_TITLES = {
    "transfer": "CNN or transformer",
    "wafer": "Wafer audit",
    "bicam": "BiCAM",
    "ascent": "ASCENT-ViT",
    "fact": "FaCT",
}
_NO_VERDICT = "no verdict"


def gathered_ledger(results: Path) -> pd.DataFrame:
    """The claims of the runs in `results`, in the book's order, each with the address of its `evidence`."""
    rows = [
        row | {"evidence": links[row["id"]]}
        for name, links in _evidence().items()
        for row in read_ledger(results / name)
    ]
    return as_ledger(rows).assign(evidence=[row["evidence"] for row in rows])


def _evidence() -> dict[str, dict[str, str]]:
    """By chapter and claim, the address of its row, or of the `section` that its file of claims names."""
    contents = yaml.safe_load((paths.project_dir() / "book" / "_toc.yml").read_bytes())
    found = {}
    for name in (each["file"] for part in contents["parts"] for each in part["chapters"]):
        if not (paths.project_dir() / "data" / "published" / f"{name}_claims.csv").is_file():
            continue
        claims = read_published(f"{name}_claims").set_index("id")
        sections = claims.reindex(columns=["section"])["section"].astype(object).fillna("")
        if absent := set(sections) - {"", *chapters()[name].headings()}:
            raise InputError(f"{name}_claims.csv names sections that {name}.ipynb lacks: {sorted(absent)}.")
        found[name] = {
            claim: f"{name}.html#{make_id(section) or anchor(claim)}" for claim, section in sections.items()
        }
    return found


def ledger_html(ledger: pd.DataFrame) -> str:
    """A table for each paper, under the controls that `_static/ledger.js` brings to life."""
    if ledger.empty:
        return ledger_table(ledger)._repr_html_()
    titles = {paper: PAPER_TITLES.get(paper, paper) for paper in ledger["paper"]}
    sources = {"paper": "the paper", "summary": "a summary of it", "ours": "our own test"}
    controls = _choice("paper", titles) + _choice("source", sources)
    controls += _choice("outcome", {each: each for each in OUTCOMES})
    controls += _choice("verdict", {each: each for each in VERDICTS})
    parts = [f'<form class="xb-filter" hidden>{controls}<output aria-live="polite"></output></form>']
    for paper, rows in ledger.groupby("paper", sort=False):
        table = ledger_table(rows)._repr_html_()
        heading = f"<h3>{escape(titles[paper])}</h3><p>{escape(tally(rows))}.</p>"
        parts.append(f'<div data-paper="{escape(paper)}">{heading}{table}</div>')
    return "".join(parts)


def _choice(name: str, options: dict[str, str]) -> str:
    titled = ({"": "All"} | options).items()
    listed = "".join(f'<option value="{escape(key)}">{escape(text)}</option>' for key, text in titled)
    return f'<label>{name.title()} <select name="{name}">{listed}</select></label>'


def substitutions(ledger: pd.DataFrame) -> dict[str, Any]:
    """For Markdown pages: `verdict`, `measured` and `claim` by paper and id, `tally` and `minutes`."""
    found: dict[str, Any] = {"verdict": {}, "measured": {}, "claim": {}, "tally": {}}
    judged = {(row.paper, row.id): row for row in complete(ledger).itertuples()}
    for name, links in _evidence().items():
        paper, texts = paper_of(name), read_published(f"{name}_claims").set_index("id")["claim"]
        for claim, address in links.items():
            row = judged.get((paper, claim))  # the quick profile has none
            mark = badge(row, address) if row else chip(_NO_VERDICT, "not run", address)
            reading = row.reading if row else ""
            found["verdict"].setdefault(paper, {})[claim] = mark
            found["measured"].setdefault(paper, {})[claim] = reading or "(not measured)"
            found["claim"].setdefault(paper, {})[claim] = f"{mark} {escape(texts[claim], quote=False)}."
        rows = ledger[ledger["paper"] == paper]
        counts = escape(tally(rows)) if len(rows) else "This run gives no verdicts"
        found["tally"][paper] = f'<a href="ledger.html?paper={quote(paper)}#the-claims">{counts}</a>'
    manifests = {name: read_manifest(paths.results_dir() / name) for name in recorded_chapters()}
    return found | {"minutes": {name: f"{compute_minutes(each):.0f}" for name, each in manifests.items()}}
