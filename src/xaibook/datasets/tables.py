"""CSV files as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from xaibook.errors import InputError

MOST_MEGABYTES = 200
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50

Columns = Mapping[str, Sequence[str]]  # the headings that each column may have, the most specific first


def check_size(path: Path, megabytes: int) -> None:
    """Refuse what is missing or too large before reading any of it."""
    if not path.is_file():
        raise InputError(f"There is no file at {path}. Check the path.")
    if (size := path.stat().st_size / 1e6) > megabytes:
        raise InputError(
            f"{path.name} has {size:,.0f} MB, and the limit for such a file is {megabytes:,} MB. "
            "Keep only the annotations of the images that you audit."
        )


def read_text(path: Path) -> str:
    check_size(path, MOST_MEGABYTES)
    raw = path.read_bytes()
    try:
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", errors="replace")  # what Excel's plain "CSV" is in western Europe


def plain(heading: str) -> str:
    return re.sub("[^a-z0-9]", "", heading.lower())


def read_rows(path: Path, *layouts: Columns) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and cells, under the first of `layouts` that a header has all the columns of.

    Lines above the header, empty rows, repeats of the header and other columns are passed over.
    """
    text = io.StringIO(read_text(path), newline=None)
    try:
        start, separator, header, places = _find_header(text, layouts, path)
        rows = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=False)
        for row in rows:
            if "".join(row).strip() and list(map(plain, row)) != header:
                cells = {name: row[at].strip() if at < len(row) else "" for name, at in places.items()}
                yield start + rows.line_num, cells
    except csv.Error as error:
        raise InputError(f"Cannot read {path.name} ({error}). Save it again as CSV.") from error


def _find_header(
    text: io.StringIO, layouts: Sequence[Columns], path: Path
) -> tuple[int, str, list[str], dict[str, int]]:
    for number in range(1, _MOST_TITLE_LINES + 1):
        line = text.readline()
        for separator in _SEPARATORS:
            header = list(
                map(plain, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
            )
            for layout in layouts:
                found = {name: [each for each in names if each in header] for name, names in layout.items()}
                if all(found.values()):
                    return number, separator, header, {name: header.index(f[0]) for name, f in found.items()}
    wanted = " or ".join(f"“{','.join(layout)}”" for layout in layouts)
    raise InputError(f"{path.name} has no header that names its columns. Save it as CSV, headed {wanted}.")
