"""Tables for readers: rounded, with titles in place of identifiers, as HTML, text, LaTeX or numbers."""

import math
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Real
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
from tabulate import tabulate

from xaibook.explainers.catalog import CONTROLS, METHODS
from xaibook.report.display import Shown, render
from xaibook.report.names import backbone_title, backbone_titles, dataset_title, method_title, without_seed
from xaibook.report.scores import Scores
from xaibook.report.statistics import Estimate, rounded

Published = Mapping[tuple[str, str], float]
_LINE_CHARACTERS = 72  # about as many as fit a line of \small type; a wider table wraps its cells
_TEXT = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "`": "textasciigrave"}
_MATH = {"×": r"\times", "−": "-", "±": r"\pm", "≤": r"\leq", "≥": r"\geq", "≈": r"\approx", "✓": r"\surd"}
_LATEX_ESCAPES = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"\\{name}{{}}" for sign, name in _TEXT.items()},
    **{sign: f"${sign}$" for sign in "<>|"},
    **{sign: f"${command}$" for sign, command in _MATH.items()},
    **{
        letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψω"
    },
    **{letter: f"$\\{unicodedata.name(letter).split()[-1].title()}$" for letter in "ΓΔΘΞΠΣΦΨΩ"},
    "Λ": r"$\Lambda$",
    "∇": r"$\nabla$",
    "∂": r"$\partial$",
    "→": r"$\to$",
    "²": "$^2$",
    '"': r"\texttt{\char34}",
    "\xa0": "~",
}


class TableCell(NamedTuple):
    """A value for `to_frame`, where an estimate or a mapping fills several columns, and how it prints."""

    value: object
    text: str
    aside: str = ""  # these two follow the text, in small print
    number: str = ""
    below: str = ""

    @property
    def is_estimate(self) -> bool:
        return isinstance(self.value, Estimate) and self.value.n > 0


@dataclass(frozen=True, repr=False)
class Table(Shown):
    """A table with its caption. A notebook shows it as HTML, and `print` as aligned text."""

    kind: ClassVar[str] = "Table"
    header: Sequence[str]
    rows: Sequence[Sequence[TableCell]]
    columns: Sequence[str] = ()

    def to_frame(self) -> pd.DataFrame:
        """Return the values, unrounded.

        A column of estimates becomes five, whose names end in `mean`, `low`, `high`, `n` and `not_ok`.
        """
        frames = []
        for index, name in enumerate(self.columns or self.header):
            frame = _expanded([row[index].value for row in self.rows])
            frames.append(frame.set_axis([f"{name} {part}".strip() for part in frame], axis=1))
        return pd.concat(frames, axis=1)

    def to_latex(self, label: str = "") -> str:
        """Return a LaTeX `table` that needs the package booktabs. `label` is its key for references."""
        rows, caption = self._plain()
        return _booktabs(self.header, rows, caption.removeprefix(self.label), label)

    def __repr__(self) -> str:
        rows, caption = self._plain()
        # tabulate's own wrapping parses cells as numbers, and fails on "1,000".
        wrapped = [[textwrap.fill(text, 50) for text in row] for row in rows]
        grid = tabulate(wrapped, self.header, disable_numparse=True) if rows else ""
        return "\n".join(filter(None, [grid, caption]))

    def _plain(self) -> tuple[list[list[str]], str]:
        """Return the cells and the caption as text. An n that all the estimates share goes in the caption."""
        counts = set(_counts(self.rows))
        shared = counts.pop() if len(counts) == 1 else ""

        def text(cell: TableCell) -> str:
            below = f"({cell.below})" if cell.below not in ("", shared) else ""
            return " ".join(filter(None, [cell.text, cell.aside, cell.number, below]))

        caption = f"{self.caption} For every estimate: {shared}.".strip() if shared else self.caption
        return [list(map(text, row)) for row in self.rows], caption


def _counts(rows: Sequence[Sequence[TableCell]]) -> list[str]:
    return [cell.below for row in rows for cell in row if cell.is_estimate or "n = " in cell.below]


def _expanded(values: Sequence[object]) -> pd.DataFrame:
    """Spread a column's values over the parts that they have. A number among estimates is a mean."""
    parts = [value._asdict() if isinstance(value, Estimate) else value for value in values]
    has_means = any(isinstance(part, Mapping) and "mean" in part for part in parts)
    records = [
        part if isinstance(part, Mapping) else {"mean" if has_means and isinstance(part, Real) else "": part}
        for part in (math.nan if part is None else part for part in parts)
    ]
    return pd.DataFrame(records or {"": []})


def table(
    rows: Iterable[Iterable[object]], header: Sequence[str], caption: str, *, columns: Sequence[str] = ()
) -> Table:
    """Make a `Table` of any text, numbers and estimates.

    Args:
        rows: The cells. Floats show with two decimals, and None or NaN as a dash.
        header: The columns' titles.
        caption: What the table shows.
        columns: The columns' names in `to_frame`, if they differ from the header.
    """
    cells = [list(map(_as_cell, row)) for row in rows]
    titles = list(map(str, header))
    titles += [""] * (max(map(len, cells), default=0) - len(titles))
    cells = [row + [TableCell(None, "")] * (len(titles) - len(row)) for row in cells]
    counts = _counts(cells)
    usual = next((n for n in counts if n.startswith("n = ") and counts.count(n) > len(counts) / 2), "")
    usual = usual if all(counts) else ""  # the footnote would speak for estimates that give no n
    body = render("table.html", header=titles, rows=cells, usual=usual, is_shared=len(set(counts)) == 1)
    return Table(str(body), caption, titles, cells, columns)


def _as_cell(value: object) -> TableCell:
    if isinstance(value, TableCell):
        return value
    if isinstance(value, Estimate):
        return TableCell(value, value.brief(), below=value.counts()) if value.n else TableCell(value, "–")
    if value is None or (isinstance(value, float | np.floating) and math.isnan(value)):
        return TableCell(None, "–")
    return TableCell(value, rounded(float(value)) if isinstance(value, float | np.floating) else str(value))


def _method_cell(name: str) -> TableCell:
    return TableCell(method_title(name), method_title(name), "(control)" if name in CONTROLS else "")


def published_value(published: Published, backbone: str, method: str) -> float | None:
    return published.get((backbone, method), published.get(("all", method)))


def why_empty(scores: Scores, backbone: str, method: str) -> str:
    statuses = scores.cell(backbone, method)["status"]
    reasons = statuses[statuses != "no_annotation"] if (statuses != "no_annotation").any() else statuses
    return "not run" if reasons.empty else str(reasons.mode().iloc[0]).replace("_", " ")


def score_table(scores: Scores, published: Published | None = None, caption: str = "") -> Table:
    """Tabulate each method's mean in `scores` on each backbone, with its 95% confidence interval and counts.

    A paper's values, from `published`, go beside ours. `caption` starts the caption.
    """
    header = ["Method"]
    columns = ["Method"]
    rows: list[list[object]] = [[_method_cell(method)] for method in scores.methods]
    for backbone in scores.backbones:
        header += [backbone, "Paper"] if published else [backbone]
        columns += [backbone, f"{backbone} paper"] if published else [backbone]
        for method, row in zip(scores.methods, rows, strict=True):
            mean = scores.mean(backbone, method)
            row.append(mean if mean.n else TableCell(mean, "", why_empty(scores, backbone, method)))
            if published:
                value = published_value(published, backbone, method)
                row.append(None if value is None else float(value))
    key = f"Means with 95% intervals; {scores.entry.better} is better."
    return table(rows, header, f"{caption} {key}".strip(), columns=columns)


def published_table(published: Published, backbones: Sequence[str], caption: str = "") -> Table:
    """Tabulate a paper's values, from `published`, for `backbones` that this run has not scored.

    Backbones go by name or title, and each value is marked as not run. `caption` starts the caption.
    """
    titles = list(map(backbone_title, backbones))
    cells = {key: TableCell(value, rounded(value), below="not\xa0run") for key, value in published.items()}
    rows = [
        [_method_cell(method), *(cells.get((title, method)) for title in titles)]
        for method in METHODS
        if any((title, method) in cells for title in titles)
    ]
    key = "These are the paper's values, not ours. A dash has none that we know of."
    return table(rows, ["Method", *titles], f"{caption} {key}".strip())


def ranking_table(scores: Scores, caption: str = "") -> Table:
    """Rank each backbone's methods in `scores`, best first, on shared samples, under `caption`."""

    def ranked(method: str, mean: Estimate) -> TableCell:
        value = {"method": method_title(method), **mean._asdict()}
        return _method_cell(method)._replace(value=value, number=mean.brief())

    header = ["Rank"]
    cells = []
    for backbone in scores.backbones:
        ranking = scores.ranking(backbone)
        header.append(f"{backbone} (n = {max((mean.n for mean in ranking.values()), default=0)})")
        cells.append([ranked(method, mean) for method, mean in ranking.items()])
    rows = [[rank, *row] for rank, row in enumerate(zip_longest(*cells, fillvalue=TableCell(None, "")), 1)]
    key = "Means with 95% intervals, on the samples that all of a backbone's methods share."
    return table(rows, header, f"{caption} {key}".strip(), columns=["Rank", *scores.backbones])


def status_table(rows: pd.DataFrame) -> Table:
    """Tabulate why some `rows` of a long table have no value: a count of images by reason and data set."""
    models = rows["model"].map(without_seed)
    unscored = rows.assign(backbone=models.map(backbone_titles(models.unique()))).query("status != 'ok'")
    listed = []
    for (status, detail, dataset), group in unscored.groupby(["status", "detail", "dataset"]):
        parts = []
        for column, title in (("method", method_title), ("backbone", str)):
            names = list(group[column].unique())
            parts.append(f"{len(names)} {column}s" if len(names) > 2 else " and ".join(map(title, names)))
        reason = f"{status.replace('_', ' ').capitalize()}: {detail}"
        listed.append([reason, dataset_title(dataset), " on ".join(parts), group["sample"].nunique()])
    caption = f"{len(unscored):,} of the {len(rows):,} rows have no value."
    return table(listed, ["Reason", "Data", "Affects", "Images"], caption)


def escape_latex(text: str) -> str:
    escaped = re.sub(r"\s+", " ", text.translate(str.maketrans(_LATEX_ESCAPES))).strip()
    # Two hyphens would join into a dash, and the line above would take a leading [ or * as its option.
    return re.sub(r"^(?=[\[*])|(?<=-)(?=-)", "{}", escaped)


def _booktabs(header: Sequence[str], rows: Sequence[Sequence[str]], caption: str, label: str) -> str:
    """Lay out cells of plain text as a floating table that pdflatex compiles with booktabs alone."""
    columns = list(zip(header, *rows, strict=True))
    widths = [max(map(len, column)) + 2 for column in columns]
    layout = "l" * len(header)
    start, end = "", r" \\"
    if sum(widths) > _LINE_CHARACTERS:
        # A column gets room for its longest word, and a share of the rest by its longest cell.
        words = [max(map(len, " ".join(column).split(" "))) + 3 for column in columns]
        spare = max(_LINE_CHARACTERS - sum(words), 0) / sum(min(width, 60) for width in widths)
        widths = [word + round(spare * min(width, 60)) for word, width in zip(words, widths, strict=True)]
        layout = "".join(rf"p{{\dimexpr {w / sum(widths):.3f}\linewidth - 2\tabcolsep}}" for w in widths)
        start, end = r"\raggedright ", r" \tabularnewline"
    head, *body = (" & ".join(start + escape_latex(cell) for cell in row) + end for row in [header, *rows])
    lines = [
        r"\begin{table}\centering\small",
        rf"\caption{{{escape_latex(caption)}}}" + (rf"\label{{{label}}}" if label else ""),
        rf"\begin{{tabular}}{{{layout}}}",
        *[r"\toprule", head, r"\midrule", *body, r"\bottomrule"],
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
