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
from xaibook.experiments.recording import (
    compute_minutes,
    paper_of,
    read_manifest,
    read_recording,
    recorded_chapters,
)
from xaibook.publish.notebooks import chapters
from xaibook.report.claims import COLUMNS, NUMBERS, VERDICTS
from xaibook.report.published import read_published
from xaibook.report.statistics import Estimate
from xaibook.report.tables import ledger_table, tally, verdict_chip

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
        for row in read_recording(results / name).claims
    ]
    return pd.DataFrame(rows, columns=[*COLUMNS, "evidence"]).astype(dict.fromkeys(NUMBERS, float))


def _evidence() -> dict[str, dict[str, str]]:
    """By chapter and claim, the address of the `section` that the chapter's file of claims names."""
    contents = yaml.safe_load((paths.project_dir() / "book" / "_toc.yml").read_bytes())
    found = {}
    for name in (each["file"] for part in contents["parts"] for each in part["chapters"]):
        if not (paths.project_dir() / "data" / "published" / f"{name}_claims.csv").is_file():
            continue
        claims = read_published(f"{name}_claims").set_index("id")
        sections = claims.reindex(columns=["section"])["section"].fillna("")
        if absent := set(sections) - {"", *chapters()[name].headings()}:
            raise InputError(f"{name}_claims.csv names sections that {name}.ipynb lacks: {sorted(absent)}.")
        found[name] = {claim: f"{name}.html#{make_id(section)}" for claim, section in sections.items()}
    return found


def ledger_html(ledger: pd.DataFrame) -> str:
    """A table for each paper, under the controls that `_static/ledger.js` brings to life."""
    if ledger.empty:
        return ledger_table(ledger)._repr_html_()
    titles = {paper: PAPER_TITLES.get(paper, paper) for paper in ledger["paper"]}
    controls = _choice("paper", titles) + _choice("verdict", {each: each for each in VERDICTS})
    parts = [f'<form class="xb-filter" hidden>{controls}<output aria-live="polite"></output></form>']
    for paper, rows in ledger.groupby("paper", sort=False):
        table = ledger_table(rows)._repr_html_()
        parts.append(f'<div data-paper="{escape(paper)}"><h3>{escape(titles[paper])}</h3>{table}</div>')
    return "".join(parts)


def _choice(name: str, options: dict[str, str]) -> str:
    titled = ({"": "All"} | options).items()
    listed = "".join(f'<option value="{escape(key)}">{escape(text)}</option>' for key, text in titled)
    return f'<label>{name.title()} <select name="{name}">{listed}</select></label>'


def substitutions(ledger: pd.DataFrame) -> dict[str, Any]:
    """For Markdown pages: `verdict.PAPER["ID"]`, `measured.PAPER["ID"]`, `tally.PAPER`, `minutes.CHAPTER`."""
    found: dict[str, Any] = {"verdict": {}, "measured": {}, "tally": {}}
    judged = {(row.paper, row.id): row for row in ledger.itertuples()}
    for name, links in _evidence().items():
        paper = paper_of(name)
        for claim, address in links.items():
            row = judged.get((paper, claim))  # the quick profile has none
            chip = verdict_chip(row.verdict if row else _NO_VERDICT, address)
            found["verdict"].setdefault(paper, {})[claim] = chip
            found["measured"].setdefault(paper, {})[claim] = _measured(row)
        rows = ledger[ledger["paper"] == paper]
        counts = escape(tally(rows)) if len(rows) else "This run gives no verdicts"
        found["tally"][paper] = f'<a href="ledger.html?paper={quote(paper)}">{counts}</a>'
    manifests = {name: read_manifest(paths.results_dir() / name) for name in recorded_chapters()}
    return found | {"minutes": {name: f"{compute_minutes(each):.0f}" for name, each in manifests.items()}}


def _measured(row: Any) -> str:
    if row is None or not row.n:
        return "(not measured)"
    return Estimate(row.measured, row.low, row.high, row.n).brief()
