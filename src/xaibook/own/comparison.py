"""The result of `compare`, as tables and figures, and as the files of an evaluation section."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from xaibook.files import replacing
from xaibook.own.findings import MAX_SIMILARITY
from xaibook.own.outputs import SCORES, check_replaceable, checksum, write_csv, write_index
from xaibook.own.standing import Rival, Standing
from xaibook.report.charts import interval_plot
from xaibook.report.display import render
from xaibook.report.figures import Plot, write_figure
from xaibook.report.names import marked_title, method_title
from xaibook.report.statistics import Estimate
from xaibook.report.tables import Table, TableCell, escape_latex, table

INDEX, PAGE, LATEX, RANKING = "comparison.json", "comparison.html", "comparison.tex", "ranking.csv"
FORMAT_VERSION = 1
_COLUMNS = 4  # measures in one table of means, so that it fits a page


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. A notebook shows it as its ranking.

    Attributes:
        method: The new method's name.
        table: The long table of the new method, the baselines and the controls.
        ranking: The new method's rank and leads on each checkpoint and metric.
        sanity: Its map's similarity to the map at random weights.
        means: Tables of every method's means, two for a checkpoint that has every metric.
        figures: The same means as a figure for each checkpoint, by its title.
        protocol: A paragraph that states the protocol.
        notes: Which rows were carried, which were computed and why, and what was left out.
    """

    method: str
    table: pd.DataFrame = field(repr=False)
    ranking: Table
    sanity: Table = field(repr=False)
    means: list[Table] = field(repr=False)
    figures: dict[str, Plot] = field(repr=False)
    protocol: str = field(repr=False)
    notes: list[str] = field(repr=False)

    def _repr_html_(self) -> str:
        return self.ranking._repr_html_()

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write the page, the CSV files, the LaTeX and the PDF figures into the folder `out`."""
        folder = Path(out).expanduser()
        names = file_names(list(self.figures))
        check_replaceable(folder / INDEX, names)
        with ExitStack() as files:  # no file is replaced until all are written
            drafts = {name: files.enter_context(replacing(folder / name)) for name in names}
            write_csv(self.table, drafts[SCORES])
            write_csv(self.ranking.to_frame(), drafts[RANKING])
            page = render("comparison.html", result=self, version=version("xaibook"))
            drafts[PAGE].write_text(page, "utf-8", errors="backslashreplace")
            drafts[LATEX].write_text(self._latex(), "utf-8", errors="backslashreplace")
            for checkpoint, figure in self.figures.items():
                write_figure(figure.figure, drafts[figure_name(checkpoint)], "pdf")
            about = {"format_version": FORMAT_VERSION, "method": self.method, "notes": self.notes}
            checksums = {name: checksum(draft) for name, draft in drafts.items()}
            write_index(folder / INDEX, about | {"protocol": self.protocol}, checksums)

    def _latex(self) -> str:
        lines = [
            r"\documentclass{article}",
            r"\usepackage[margin=2cm]{geometry}",
            r"\usepackage{booktabs,graphicx}",
            r"\begin{document}",
            r"\suppressfloats[t]",
            r"\section*{Evaluation}",
            escape_latex(self.protocol) + "\n",
            *(part.to_latex() for part in [*self._rankings(), self.sanity, *self.means]),
        ]
        for checkpoint, figure in self.figures.items():
            size = r"width=\linewidth,height=0.85\textheight,keepaspectratio"
            lines += [
                rf"\begin{{figure}}[p]\centering\includegraphics[{size}]{{{figure_name(checkpoint)}}}",
                rf"\caption{{{escape_latex(figure.caption)}}}\end{{figure}}",
            ]
        return "\n".join([*lines, r"\end{document}", ""])

    def _rankings(self) -> Iterator[Table]:
        """Split the ranking by checkpoint, since a LaTeX table does not break across pages."""
        for checkpoint in self.figures:
            rows = [row[1:] for row in self.ranking.rows if row[0].text == checkpoint]
            yield table(rows, self.ranking.header[1:], f"On {checkpoint}. {self.ranking.caption}")


def figure_name(checkpoint: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", checkpoint.lower()).strip("-") + ".pdf"


def file_names(checkpoints: Sequence[str]) -> list[str]:
    return [PAGE, LATEX, SCORES, RANKING, *map(figure_name, checkpoints)]


def ranking_table(standings: Sequence[Standing], method: str, level: float, source: str) -> Table:
    def against(rival: Rival | None, scored: int) -> TableCell | None:
        if rival is None:
            return None
        value = {"method": method_title(rival.method), "verdict": rival.verdict, **rival.lead._asdict()}
        count = f", n = {rival.lead.n}" if rival.lead.n != scored else ""
        below = f"{method_title(rival.method)}{count}: {rival.verdict}"
        return TableCell(value, rival.lead.brief(), below=below)

    rows = [
        [
            cell.checkpoint,
            cell.measure.title,
            cell.mean,
            TableCell({"": cell.rank, "of": cell.ranked}, f"{cell.rank}\xa0of\xa0{cell.ranked}"),
            against(cell.baseline, cell.mean.n),
            against(cell.control, cell.mean.n),
        ]
        for cell in standings
    ]
    header = ["Checkpoint", "Metric", "Score", "Rank", "Lead over the best baseline", "Over the best control"]
    caption = (
        f"{method} beside the baselines. {source} A lead above 0 is better, whichever way the metric runs. "
        f"Leads are paired by photo, and their intervals are at {level:.2%}, so that all hold at 95%."
    )
    return table(rows, header, caption)


def sanity_table(checks: Sequence[tuple[str, Estimate, str]], method: str) -> Table:
    caption = (
        f"The randomisation check: {method}'s map against its map on a copy of the network with random "
        f"weights. A map stays alike, and fails, if the correlation is clearly above {MAX_SIMILARITY}."
    )
    return table(checks, ["Checkpoint", "Rank correlation", "The map"], caption)


def mean_tables(standings: Sequence[Standing], source: str) -> Iterator[Table]:
    """Tabulate every method's means on one checkpoint."""
    for start in range(0, len(standings), _COLUMNS):
        cells = standings[start : start + _COLUMNS]
        checkpoint = cells[0].checkpoint
        means = {
            name: [cell.scores.mean(checkpoint, name) for cell in cells] for name in cells[0].scores.methods
        }
        usual = Estimate(n=max(mean.n for row in means.values() for mean in row)).counts()
        rows = [
            [marked_title(name), *(_unless_usual(mean, usual) for mean in row)]
            for name, row in means.items()
            if any(mean.n for mean in row)
        ]
        header = [f"{cell.measure.title} ({cell.measure.better} is better)" for cell in cells]
        caption = f"{checkpoint}: means with 95% confidence intervals; {usual} unless stated. {source}"
        yield table(rows, ["Method", *header], caption)


def _unless_usual(mean: Estimate, usual: str) -> Estimate | TableCell:
    return TableCell(mean, mean.brief()) if mean.counts() == usual else mean


def mean_figure(standings: Sequence[Standing], source: str) -> Plot:
    """Draw every method's means on one checkpoint, in a panel for each measure."""
    marks = [
        (cell.measure.title, method_title(name), name, mean, None)
        for cell in standings
        for name in cell.scores.methods
        if (mean := cell.scores.mean(cell.checkpoint, name)).n
    ]
    axes = {cell.measure.title: f"Mean ({cell.measure.better} is better)" for cell in standings}
    caption = f"{standings[0].checkpoint}: means with 95% confidence intervals. Controls are grey. {source}"
    return interval_plot(marks, axes, caption)
