"""The row cache's Parquet files: how rows are encoded, and how one row is found without decoding the rest."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xaibook.store.table import Row

GROUP_ROWS = 2048  # how many rows are decoded to find one

SCHEMA = pa.schema(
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


def encode(tables: Sequence[pa.Table]) -> bytes:
    """One file of the tables' rows, sorted by key, with each key once."""
    table = pa.concat_tables(tables)
    keys = pc.unique(table["key"]).sort()
    table = table.take(pc.index_in(keys, table["key"]))
    pq.write_table(table, sink := pa.BufferOutputStream(), GROUP_ROWS, compression="zstd")
    return sink.getvalue().to_pybytes()


class RowFile:
    """A file of `encode`, held compressed. A row group is decoded when a key first falls in its range."""

    def __init__(self, content: bytes) -> None:
        self.size = len(content)
        self._file = pq.ParquetFile(pa.BufferReader(content))
        about = self._file.metadata
        self.count: int = about.num_rows
        self._last_keys = [about.row_group(i).column(0).statistics.max for i in range(about.num_row_groups)]
        self._keys: dict[int, np.ndarray] = {}
        self._groups: dict[int, pa.Table] = {}

    def find(self, key: str) -> Row | None:
        group = bisect_left(self._last_keys, key)
        if group == len(self._last_keys):
            return None
        if group not in self._keys:
            keys = self._file.read_row_group(group, ["key"], use_threads=False)["key"]
            self._keys[group] = keys.cast(pa.binary()).to_numpy().astype(bytes)
        place = self._keys[group].searchsorted(wanted := key.encode())
        if self._keys[group][place] != wanted:
            return None
        if group not in self._groups:
            self._groups[group] = self._file.read_row_group(group, SCHEMA.names[1:], use_threads=False)
        return self._groups[group].slice(place, 1).to_pylist()[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.read(["key"], use_threads=False)["key"].to_pylist())

    def table(self) -> pa.Table:
        return self._file.read(use_threads=False)


def read_v1(path: Path) -> pa.Table | None:
    """Read a file of the format rows-v1. Returns None if it is damaged or gone.

    That format has checksums for the pages but not for their headers, which say how to decode them. So the
    decoded values must also give the counts and ranges that the footer has.
    """
    try:
        file = pq.ParquetFile(pa.BufferReader(path.read_bytes()), page_checksum_verification=True)
        table = file.read(use_threads=False)
        if table.schema != SCHEMA:
            return None
        table.validate(full=True)
        pq.write_table(table, sink := pa.BufferOutputStream())
        again = pq.read_metadata(pa.BufferReader(sink.getvalue()))
        return table if table.num_rows and _same_ranges(again, file.metadata) else None
    except (OSError, ValueError, pa.ArrowException):
        return None


def _same_ranges(found: pq.FileMetaData, stored: pq.FileMetaData) -> bool:
    columns = [[each.row_group(0).column(i) for each in (found, stored)] for i in range(found.num_columns)]
    # The types first: Arrow aborts the process if asked for the statistics of a column of the wrong type.
    return all(a.physical_type == b.physical_type and _range(a) == _range(b) for a, b in columns)


def _range(column: pq.ColumnChunkMetaData) -> Any:
    known = column.statistics
    return None if known is None else (known.num_values, known.null_count, known.min, known.max)
