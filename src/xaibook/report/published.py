"""The papers' own numbers, from data/published."""

from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from xaibook import paths
from xaibook.errors import InputError, unknown
from xaibook.report.names import backbone_title
from xaibook.report.statistics import Estimate
from xaibook.report.tables import Table, TableCell, published_value, table


def read_published(name: str) -> pd.DataFrame:
    folder = paths.project_dir() / "data" / "published"
    if not (folder / f"{name}.csv").is_file():
        raise unknown("published table", name, sorted(path.stem for path in folder.glob("*.csv")))
    return pd.read_csv(folder / f"{name}.csv", dtype={"id": str}).fillna({"method": ""})


def published(paper: str, metric: str) -> dict[tuple[str, str], float]:
    """Read the means of one `metric` from the `paper`'s file in data/published, by (backbone title, method).

    The backbone "all" holds what applies to every one, and the method "" what belongs to the model alone.
    Where the authors' records and a summary differ, the records count.
    """
    rows = published_cells(paper, metric).sort_values("source", key=lambda source: source == "records")
    return {(backbone_title(row.model), row.method): row.mean for row in rows.itertuples()}


def published_cells(paper: str, metric: str) -> pd.DataFrame:
    """Return the rows of `published(paper, metric)`: `model`, `method`, `mean`, `source`, `sd` and `n`."""
    rows = read_published(paper)
    return rows[rows["metric"] == metric]


def beside_published(
    rows: Iterable[Sequence[object]],
    header: Sequence[str],
    caption: str,
    *,
    paper: str,
    metrics: Mapping[str, str],
    methods: Mapping[str, tuple[str, str]],
) -> Table:
    """Make a `table` in which a column "Paper" follows each column that has published values.

    A value that the paper's file lacks shows as a dash, and a column's shared n in its heading.

    Args:
        rows: Each row's name, and then its values.
        header: The columns' names, which must all differ.
        caption: The table's caption.
        paper: The name of a file in data/published.
        metrics: The published metric of each row that has one, by name; or of each such column.
        methods: The published (backbone, method) of each column that has one; or of each such row.
    """
    if len(set(header)) < len(header):
        raise InputError(f"Give each column its own name, unlike in {list(header)}.")
    rows = list(rows)
    row_names = [str(row[0]) for row in rows]
    if absent := {*metrics, *methods} - {*row_names, *header}:
        raise unknown("row or column", min(absent), [*row_names, *header])

    def lookup(row: str, column: str) -> float | None:
        metric_name, method_name = (column, row) if column in metrics else (row, column)
        if metric_name not in metrics or method_name not in methods:
            return None
        backbone, method = methods[method_name]
        return published_value(published(paper, metrics[metric_name]), backbone_title(backbone), method)

    columns = {}
    for column, *values in zip(header, *rows, strict=True):
        columns[column] = _with_shared_n(column, values)
        if column in metrics or column in methods:
            columns[f"{column} paper"] = ["Paper", *(lookup(row, column) for row in row_names)]
    titles, *cells = zip(*columns.values(), strict=True)
    return table(cells, titles, caption, columns=list(columns))


def _with_shared_n(title: str, values: Sequence[object]) -> list[object]:
    estimates = [value for value in values if isinstance(value, Estimate) and value.n]
    if len(estimates) < len(values) or len(counts := {value.counts() for value in estimates}) != 1:
        return [title, *values]
    heading = f"{title}, {counts.pop()}".replace(" = ", "\xa0=\xa0")
    return [heading, *(TableCell(value, value.brief()) for value in estimates)]
