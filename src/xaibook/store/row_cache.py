"""Computed rows, kept under XAIBOOK_CACHE so that a run resumes where it stopped.

Each write is one file that appears complete, never changes, and has its checksum in its name. Files of like
size are merged. A merge deletes its inputs only once its output is in place, so processes need no lock, and
a kill leaves at worst some rows twice.
"""

import math
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from xaibook import paths
from xaibook.files import discard, listed, read_checked, write_checked
from xaibook.store.row_files import SCHEMA, RowFile, encode, read_v1
from xaibook.store.table import Row

FORMAT_VERSION = 2
MERGED_AT_ONCE = 16
FULL_BYTES = 2**22  # a larger file is not merged again, which bounds a merge's time and memory
_V1_FILES_AT_ONCE = 2048
_ABANDONED_SECONDS = 24 * 3600


class _Rows(Mapping[str, Row]):
    """The rows of several files, by key."""

    def __init__(self) -> None:
        self.files: dict[Path, RowFile] = {}

    def __getitem__(self, key: str) -> Row:
        for file in self.files.values():
            if row := file.find(key):
                return row
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return iter({key: None for file in self.files.values() for key in file})

    def __len__(self) -> int:
        return sum(1 for _ in self)


class RowCache:
    """The rows of one set of weights."""

    def __init__(self, weights: str) -> None:
        self.folder = paths.cache_dir() / f"rows-v{FORMAT_VERSION}" / weights
        self.rows = _Rows()
        self._warned = False
        # In this order, a row that another process is moving is found at one end or the other.
        self._move_v1(paths.cache_dir() / "rows-v1" / weights)
        self._read_new_files()

    def add(self, rows: Sequence[Row]) -> None:
        """Keep rows that have a `key`. A failure is not kept: it may not happen next time."""
        kept = [row for row in rows if row["key"] and row["status"] != "failed"]
        if not kept:
            return
        try:
            self._write(encode([pa.Table.from_pylist(kept, SCHEMA)]))
        except OSError as error:
            if not self._warned:
                warnings.warn(
                    f"Cannot write to the cache in {paths.cache_dir()} ({error.strerror}), so "
                    "these rows would be computed again. Free some space, or point XAIBOOK_CACHE elsewhere.",
                    stacklevel=2,
                )
            self._warned = True
        else:
            with suppress(OSError):  # the rows are safe in the files that could not be merged
                self._compact()

    def _write(self, content: bytes) -> None:
        # A name of its own, so that no merge can delete a file that another has just written again.
        path = write_checked(self.folder / uuid.uuid4().hex[:16], ".parquet", content)
        self.rows.files[path] = RowFile(content)

    def _read_new_files(self) -> None:
        """List until nothing is new, since a merge elsewhere may replace a file before it is read."""
        files, tried = self.rows.files, set(self.rows.files)
        while new := (present := set(listed(self.folder, "*.parquet"))) - tried:
            tried |= new
            for path in sorted(new):
                if (content := read_checked(path)) is not None:  # a damaged file's rows are computed again
                    files[path] = RowFile(content)
        kept = [path for path in files if path in present or path.parent != self.folder]
        self.rows.files = {path: files[path] for path in sorted(kept, key=lambda path: -files[path].count)}

    def _compact(self) -> None:
        if self._mergeable():
            self._read_new_files()  # another process may have merged these already
        while inputs := self._mergeable():
            self._write(encode([self.rows.files[path].table() for path in inputs]))
            discard(*inputs)
            for path in inputs:
                del self.rows.files[path]
            for draft in listed(self.folder, ".*.partial"):  # left by a process that was killed
                if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                    discard(draft)

    def _mergeable(self) -> list[Path]:
        """Enough files of like size, so that a row is rewritten only a few times in its life."""
        tiers: dict[int, list[Path]] = {}
        for path, file in self.rows.files.items():
            if file.size < FULL_BYTES and path.parent == self.folder:
                tiers.setdefault(int(math.log(file.count, MERGED_AT_ONCE)), []).append(path)
        return next((each[:MERGED_AT_ONCE] for each in tiers.values() if len(each) >= MERGED_AT_ONCE), [])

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
                    self.rows.files[part[0]] = RowFile(content)
                else:
                    discard(*tables)
        for emptied in sorted({path.parent for path in files} | {folder}, reverse=True):
            with suppress(OSError):
                emptied.rmdir()
