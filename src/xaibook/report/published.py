"""The papers' own numbers."""

import pandas as pd

from xaibook import paths
from xaibook.errors import unknown
from xaibook.report.names import backbone_title


def read_published(name: str) -> pd.DataFrame:
    folder = paths.project_dir() / "data" / "published"
    if not (folder / f"{name}.csv").is_file():
        raise unknown("published table", name, sorted(path.stem for path in folder.glob("*.csv")))
    return pd.read_csv(folder / f"{name}.csv", dtype={"id": str}).fillna({"method": ""})


def published(paper: str, metric: str) -> dict[tuple[str, str], float]:
    """A paper's means by (backbone title, method). The backbone "all" holds what applies to every one,
    and the method "" what belongs to the model alone.

    Where the authors' records and a summary of the paper differ, the records count.
    """
    rows = published_cells(paper, metric).sort_values("source", key=lambda source: source == "records")
    return {(backbone_title(row.model), row.method): row.mean for row in rows.itertuples()}


def published_cells(paper: str, metric: str) -> pd.DataFrame:
    """The same as rows, each with its `model`, `method`, `mean`, `source` and, where known, `sd` and `n`."""
    rows = read_published(paper)
    return rows[rows["metric"] == metric]
