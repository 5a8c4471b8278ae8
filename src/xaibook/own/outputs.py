"""The files that the commands leave in a reader's folder. They replace only what an earlier run wrote."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from xaibook.errors import InputError
from xaibook.files import check_writable, replacing
from xaibook.store.table import COLUMNS

SCORES = "scores.csv"
PAGE = "report.html"
FINDING = "finding.json"
# Where a cell may start: a spreadsheet set to another separator also splits at a semicolon or a tab.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])|^(?=[\t\r])")  # noqa: RUF001


def checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_index(path: Path) -> dict[str, Any] | None:
    """Read a file of `write_index`. Return None if there is none, or if someone else wrote it."""
    try:
        index = json.loads(path.read_bytes())
        return index if index["generator"].startswith("xaibook ") and type(index["files"]) is dict else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def write_index(path: Path, content: Mapping[str, Any], files: Mapping[str, str]) -> None:
    """Write JSON that also lists the checksums of the run's other `files`, by which a rerun knows them."""
    index = {**content, "generator": f"xaibook {version('xaibook')}", "files": files}
    with replacing(path) as draft:
        draft.write_text(json.dumps(index, indent=2, allow_nan=False) + "\n")


def check_replaceable(index: Path, names: Iterable[str]) -> None:
    """Refuse, before the work, to write `index` and the files `names` beside it over anyone else's."""
    written = read_index(index)
    known = written["files"] if written else _first_release_files(index.parent)
    for name in [index.name, *names]:
        check_writable(path := index.parent / name)
        if path.exists() and not (written if path == index else known.get(name) == checksum(path)):
            raise InputError(
                f"{path} was not written by xaibook, or has been edited since, so it is left alone. Move it, "
                "or choose another --out."
            )


def _first_release_files(folder: Path) -> dict[str, str]:
    """Recognise a report of version 0.1.0, which listed no checksums, by its page and its table's header."""
    page = folder / PAGE
    scores = folder / SCORES
    if not page.is_file() or b'<meta name="generator" content="xaibook ' not in page.read_bytes():
        return {}
    header = ",".join(COLUMNS).encode() + b"\r\n"
    is_ours = scores.is_file() and scores.read_bytes().removeprefix(b"\xef\xbb\xbf").startswith(header)
    return {path.name: checksum(path) for path in ([page, scores] if is_ours else [page])}


def write_report(folder: Path, table: pd.DataFrame, page: str, finding: Mapping[str, Any]) -> None:
    check_replaceable(folder / FINDING, [SCORES, PAGE])  # again, since the audit may have taken hours
    # Existing files are overwritten only after all the new ones are written.
    with replacing(folder / SCORES) as scores_draft, replacing(folder / PAGE) as page_draft:
        write_csv(table, scores_draft)
        page_draft.write_text(page, "utf-8", errors="backslashreplace")
        write_index(folder / FINDING, finding, {SCORES: checksum(scores_draft), PAGE: checksum(page_draft)})


def as_literal(cell: str) -> str:
    """Put an apostrophe wherever a spreadsheet would start a formula."""
    return _FORMULA.sub(r"\1'", cell)


def write_csv(table: pd.DataFrame, path: Path) -> None:
    names = table.select_dtypes(exclude="number").columns
    text = {name: table[name].fillna("").astype("category").map(as_literal) for name in names}
    # Excel reads UTF-8 only after a byte-order mark, which trips other programs, so plain ASCII gets none.
    is_ascii = all(cell.isascii() for column in text.values() for cell in column.unique())
    encoding = "utf-8" if is_ascii else "utf-8-sig"
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        table.assign(**text).to_csv(file, index=False, lineterminator="\r\n")
