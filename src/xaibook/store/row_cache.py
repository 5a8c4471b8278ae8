"""Computed rows, kept on disk so that a run resumes where it stopped.

Each write is one file that appears complete, never changes, and has its checksum in its name. Files of like
size are merged. A merge deletes its inputs only once its output is in place, so processes need no lock, and
a kill leaves at worst some rows twice.
"""

import math
import time
import uuid
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xaibook.files import discard, listed, read_checked, warn_unwritable, write_checked
from xaibook.store.table import Row

FORMAT_VERSION = 2
MERGED_AT_ONCE = 16
FULL_BYTES = 2**22  # a larger file is not merged again, which bounds a merge's time and memory
GROUP_ROWS = 2048  # how many rows are decoded to find one
_V1_FILES_AT_ONCE = 2048
_ABANDONED_SECONDS = 24 * 3600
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


class RowCache:
    """The rows of one set of weights, in the cache at `root`."""

    def __init__(self, root: Path, weights: str) -> None:
        self.root = root
        self.folder = root / f"rows-v{FORMAT_VERSION}" / weights
        self.files: dict[Path, RowFile] = {}
        self._warned = False
        # In this order, a row that another process is moving is found at one end or the other.
        self._move_v1(root / "rows-v1" / weights)
        self._read_new_files()

    def get(self, key: str) -> Row | None:
        return next(filter(None, (file.find(key) for file in self.files.values())), None)

    def add(self, rows: Sequence[Row]) -> None:
        """Keep rows that have a `key`. A failure is not kept: it may not happen next time."""
        kept = [row for row in rows if row["key"] and row["status"] != "failed"]
        if not kept:
            return
        try:
            self._write(encode([pa.Table.from_pylist(kept, SCHEMA)]))
        except OSError as error:
            if not self._warned:
                warn_unwritable(self.root, error)
            self._warned = True
        else:
            with suppress(OSError):  # the rows are safe in the files that could not be merged
                self._compact()

    def _write(self, content: bytes) -> None:
        # A name of its own, so that no merge can delete a file that another has just written again.
        path = write_checked(self.folder / uuid.uuid4().hex[:16], ".parquet", content)
        self.files[path] = RowFile(content)

    def _read_new_files(self) -> None:
        """List until nothing is new, since a merge elsewhere may replace a file before it is read."""
        tried = set(self.files)
        while new := (present := set(listed(self.folder, "*.parquet"))) - tried:
            tried |= new
            for path in sorted(new):
                if (content := read_checked(path)) is not None:  # a damaged file's rows are computed again
                    self.files[path] = RowFile(content)
        kept = [path for path in self.files if path in present or path.parent != self.folder]
        self.files = {path: self.files[path] for path in sorted(kept, key=lambda p: -self.files[p].count)}

    def _compact(self) -> None:
        if self._mergeable():
            self._read_new_files()  # another process may have merged these already
        while inputs := self._mergeable():
            self._write(encode([self.files[path].table() for path in inputs]))
            discard(*inputs)
            for path in inputs:
                del self.files[path]
            for draft in listed(self.folder, ".*.partial"):  # left by a process that was killed
                if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                    discard(draft)

    def _mergeable(self) -> list[Path]:
        """Find enough files of like size, so that a row is rewritten only a few times in its life."""
        tiers: dict[int, list[Path]] = {}
        for path, file in self.files.items():
            if file.size < FULL_BYTES and path.parent == self.folder:
                tiers.setdefault(int(math.log(file.count, MERGED_AT_ONCE)), []).append(path)
        return next((tier[:MERGED_AT_ONCE] for tier in tiers.values() if len(tier) >= MERGED_AT_ONCE), [])

    def _move_v1(self, folder: Path) -> None:
        """Move the rows of the format rows-v1 here. In a read-only cache they are served from memory."""
        # That format also had a folder for each image of a report.
        files = listed(folder, "*.parquet") + listed(folder, "*/*.parquet")
        for start in range(0, len(files), _V1_FILES_AT_ONCE):
            part = files[start : start + _V1_FILES_AT_ONCE]
            if tables := {path: table for path in part if (table := read_v1(path)) is not None}:
                content = encode(list(tables.values()))
                try:
                    self._write(content)
                except OSError:
                    self.files[part[0]] = RowFile(content)
                else:
                    discard(*tables)
        for emptied in sorted({path.parent for path in files} | {folder}, reverse=True):
            with suppress(OSError):
                emptied.rmdir()


def encode(tables: Sequence[pa.Table]) -> bytes:
    """Make one file of the tables' rows, sorted by key, with each key once."""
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
        self.count: int = self._file.metadata.num_rows
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self._last_keys = [group.column(0).statistics.max for group in groups]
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


def _same_ranges(decoded: pq.FileMetaData, stored: pq.FileMetaData) -> bool:
    columns = [[file.row_group(0).column(i) for file in (decoded, stored)] for i in range(stored.num_columns)]
    # The types first: Arrow aborts the process if asked for the statistics of a column of the wrong type.
    return all(a.physical_type == b.physical_type and _range(a) == _range(b) for a, b in columns)


def _range(column: pq.ColumnChunkMetaData) -> Any:
    statistics = column.statistics
    return statistics and (statistics.num_values, statistics.null_count, statistics.min, statistics.max)
