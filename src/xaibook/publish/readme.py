"""The README's findings, written from the ledger by `python -m xaibook.publish.readme`."""

import re

import pandas as pd
from matplotlib.figure import Figure

from xaibook import paths
from xaibook.publish.digest import gathered_ledger, paper_title
from xaibook.publish.notebooks import find_chapter
from xaibook.report.ledger import LedgerRow, complete, outcome_counts
from xaibook.report.statistics import as_published

FIGURE = ".github/outcomes.png"
_SECTION = re.compile(r"(?<=<!-- findings -->\n).*(?=<!-- end of findings -->)", re.DOTALL)
_COLOURS = {
    "agrees": "#77AADD",
    "other size": "#BBCC33",
    "did not carry over": "#EEDD88",
    "contradicted": "#EE8866",
    "no effect": "#99DDFF",
    "opposite": "#44BB99",
    "underpowered": "#FFAABB",
    "not run": "#DDDDDD",
}


def with_findings(readme: str, ledger: pd.DataFrame) -> str:
    rows = {(row.paper, row.id): row for row in complete(ledger).itertuples()}
    lines = [
        f"- **{paper_title(paper)}.** " + " ".join(_sentence(rows[paper, claim]) for claim in claims)
        for paper in ledger["paper"].unique()
        if (claims := find_chapter(paper).about()["readme"])
    ]
    picture = f'<img src="{FIGURE}" width="560" alt="{description(ledger)}">'
    return _SECTION.sub(lambda _: "\n".join([*lines, "", picture, ""]), readme)


def _sentence(row: LedgerRow) -> str:
    numbers = [row.reading] if row.n else []
    if row.n and pd.notna(row.published) and " of " not in row.reading:
        numbers.append(f"published {as_published(row.published)}")
    numbers += [
        f"{part['name']} {part['reading'].partition(' ')[0]}"
        for part in row.parts
        if part["name"].startswith("τ")
    ]
    return f"“{row.claim}”: *{row.words}*" + (f" ({'; '.join(numbers)})." if numbers else ".")


def _counts(ledger: pd.DataFrame) -> dict[str, dict[str, int]]:
    return {paper_title(paper): outcome_counts(rows) for paper, rows in ledger.groupby("paper", sort=False)}


def description(ledger: pd.DataFrame) -> str:
    listed = (
        f"{title}: " + ", ".join(f"{name} {count}" for name, count in counts.items())
        for title, counts in _counts(ledger).items()
    )
    return f"Bar chart of each paper's claims by outcome. {'. '.join(listed)}."


def outcome_figure(ledger: pd.DataFrame) -> Figure:
    counts = pd.DataFrame(_counts(ledger), index=list(_COLOURS)).dropna(how="all").fillna(0).T
    figure = Figure((7, 2.7), layout="constrained")
    axes = figure.subplots()
    starts = counts.cumsum(axis=1) - counts
    for outcome in counts:
        colour = _COLOURS[outcome]
        bars = axes.barh(counts.index, counts[outcome], left=starts[outcome], color=colour, label=outcome)
        axes.bar_label(bars, [f"{n:.0f}" if n else "" for n in counts[outcome]], label_type="center")
    axes.invert_yaxis()
    axes.set_xlabel("The paper's own claims")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right", ncols=2, fontsize=9)
    return figure


def main() -> None:
    ledger = gathered_ledger(paths.results_dir())
    readme = paths.project_dir() / "README.md"
    readme.write_text(with_findings(readme.read_text("utf-8"), ledger), "utf-8")
    metadata = {"Description": description(ledger)}
    outcome_figure(ledger).savefig(readme.parent / FIGURE, dpi=160, metadata=metadata)


if __name__ == "__main__":
    main()
