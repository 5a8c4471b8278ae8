"""Computed rows, kept under XAIBOOK_CACHE so that a run resumes where it stopped.

Each write is one Parquet file that appears whole and never changes, so runs can share the folder.
"""

import uuid
import warnings
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from xaibook import paths
from xaibook.experiments.table import Row
from xaibook.files import replacing

FORMAT_VERSION = 1

_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "target": pa.int64(),
        "value": pa.float64(),
        "status": pa.string(),
        "detail": pa.string(),
        "fractions": pa.list_(pa.float64()),
        "curve": pa.list_(pa.float64()),
        "seconds": pa.float64(),  # the row's share of the time since the write before
    }
)


class RowCache:
    """The rows of one set of weights."""

    def __init__(self, weights: str) -> None:
        self.folder = paths.cache_dir() / f"rows-v{FORMAT_VERSION}" / weights
        self.rows: dict[str, Row] = {}
        for path in sorted(self.folder.glob("*.parquet")):
            try:
                stored = pq.read_table(path, schema=_SCHEMA, page_checksum_verification=True).to_pylist()
            except (OSError, pa.ArrowException):
                continue  # a damaged file's rows are computed again
            self.rows |= {row.pop("key"): row for row in stored}

    def add(self, rows: Sequence[Row]) -> None:
        """Keep rows that have a `key`. A failure is not kept: it may not happen next time."""
        kept = [row for row in rows if row["key"] and row["status"] != "failed"]
        if not kept:
            return
        table = pa.Table.from_pylist(kept, _SCHEMA)
        try:
            with replacing(self.folder / f"{uuid.uuid4().hex}.parquet") as draft, draft.open("wb") as file:
                pq.write_table(table, file, write_page_checksum=True)
        except OSError as error:
            warnings.warn(
                f"Cannot write to the cache in {self.folder} ({error.strerror}), so "
                "these rows would be computed again. Free some space, or point XAIBOOK_CACHE elsewhere.",
                stacklevel=2,
            )
