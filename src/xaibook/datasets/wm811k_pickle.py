"""Kaggle's LSWMD.pkl and MIR Lab's WM811K.pkl, converted once: each is 2 GB, and mostly unlabelled."""

import io
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from xaibook import paths
from xaibook.datasets.frames import read_columns
from xaibook.datasets.wafers import CLASSES
from xaibook.errors import InputError
from xaibook.files import listed, read_checked, write_checked
from xaibook.seeding import fingerprint

FORMAT_VERSION = 1


def converted(pickled: Path) -> Path:
    """The labelled maps as Parquet, in the cache. A changed pickle or a damaged copy is converted anew."""
    about = pickled.stat()
    name = fingerprint(str(pickled.resolve()), about.st_size, about.st_mtime_ns)
    folder = paths.cache_dir() / f"wm811k-v{FORMAT_VERSION}"
    for copy in listed(folder, f"{name}-*.parquet"):
        if read_checked(copy) is not None:
            return copy
    # Version 0.1.0 wrote no checksum in the name, so such a copy has only those of its pages.
    with suppress(OSError, pa.ArrowException), (copy := folder / f"{name}.parquet").open("rb") as file:
        pq.ParquetFile(file, page_checksum_verification=True).scan_contents()
        return copy
    print(f"Converting {pickled.name}, once. The official file needs about 4 GB of memory.", file=sys.stderr)
    pq.write_table(_labelled(pickled), content := io.BytesIO(), compression="zstd", write_page_checksum=True)
    return write_checked(folder / name, ".parquet", content.getvalue())


def _labelled(pickled: Path) -> pa.Table:
    columns = read_columns(pickled)
    wanted = ["waferMap", "failureType", "lotName"]
    if lacking := [name for name in wanted if name not in columns]:
        raise InputError(f"{pickled} has no column {lacking[0]}. Replace it with the official file.")
    rows = []
    for dies, failure, lot in zip(*(columns[name] for name in wanted), strict=True):
        if (label := _text(failure)) in CLASSES:
            if not isinstance(dies, np.ndarray) or dies.ndim != 2:
                raise InputError(f"A waferMap in {pickled} is not a 2-D array. Use the official file.")
            height, width = dies.shape
            content = dies.astype(np.uint8).tobytes()
            rows.append(
                {"label": label, "height": height, "width": width, "map": content, "group": _text(lot)}
            )
    if not rows:
        raise InputError(
            f"No map in {pickled} has one of the labels {', '.join(CLASSES)}. Use the official file."
        )
    return pa.Table.from_pylist(rows)


def _text(value: Any) -> str:
    """A string, bare or in a (1, 1) array. No label is an empty array in one file, [0, 0] in the other."""
    items = np.ravel(value)
    if len(items) != 1:
        return ""
    return items[0].decode("latin1") if isinstance(items[0], bytes) else str(items[0])
