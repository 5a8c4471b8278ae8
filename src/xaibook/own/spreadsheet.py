"""A table as a CSV in which a spreadsheet finds no formula."""

import re
from pathlib import Path

import pandas as pd

# Where a cell may start: a spreadsheet set to another separator also splits at a semicolon or a tab.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])|^(?=[\t\r])")  # noqa: RUF001
_ROWS_AT_ONCE = 5000


def as_literal(cell: str) -> str:
    return _FORMULA.sub(r"\1'", cell)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Excel reads UTF-8 only after a byte-order mark, which trips other readers, so plain ASCII gets none."""
    words = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    safe = {name: {cell: as_literal(cell) for cell in table[name].unique()} for name in words}
    plain = all(cell.isascii() for cells in safe.values() for cell in cells)
    with path.open(
        "w", encoding="utf-8" if plain else "utf-8-sig", errors="backslashreplace", newline=""
    ) as file:
        for start in range(0, len(table), _ROWS_AT_ONCE):
            part = table.iloc[start : start + _ROWS_AT_ONCE]
            part = part.assign(**{name: [safe[name][cell] for cell in part[name]] for name in words})
            part.to_csv(file, index=False, header=not start, lineterminator="\r\n")
