"""Kaggle's LSWMD.pkl and MIR Lab's WM811K.pkl, converted once: each is 2 GB, and mostly unlabelled.

They are pickled pandas DataFrames, and are read without running any code that they name. NumPy's arrays are
rebuilt. pandas' classes become inert stubs, so that no old pandas is needed.
"""

import io
import pickle
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy._core import multiarray, numeric

from xaibook import paths
from xaibook.errors import InputError, describe
from xaibook.files import listed, read_checked, write_checked
from xaibook.seeding import fingerprint

FORMAT_VERSION = 1
CLASSES = ("none", "Edge-Loc", "Edge-Ring", "Loc", "Center", "Scratch", "Random", "Donut", "Near-full")
COLUMNS = ["label", "height", "width", "map", "group"]


def converted(pickled: Path) -> Path:
    """Return the labelled maps as Parquet, in the cache. A changed pickle or a damaged copy converts anew."""
    stat = pickled.stat()
    name = fingerprint(str(pickled.resolve()), stat.st_size, stat.st_mtime_ns)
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
    if missing := [name for name in wanted if name not in columns]:
        raise InputError(f"{pickled} has no column {missing[0]}. Replace it with the official file.")
    rows = []
    for dies, failure, lot in zip(*(columns[name] for name in wanted), strict=True):
        if (label := _text(failure)) in CLASSES:
            if not isinstance(dies, np.ndarray) or dies.ndim != 2:
                raise InputError(f"A waferMap in {pickled} is not a 2-D array. Use the official file.")
            row = [label, *dies.shape, dies.astype(np.uint8).tobytes(), _text(lot)]
            rows.append(dict(zip(COLUMNS, row, strict=True)))
    if not rows:
        raise InputError(
            f"No map in {pickled} has a label among {', '.join(CLASSES)}. Use the official file."
        )
    return pa.Table.from_pylist(rows)


def _text(value: Any) -> str:
    """Unwrap a string from a (1, 1) array. No label is an empty array in one file, [0, 0] in the other."""
    items = np.ravel(value)
    if len(items) != 1:
        return ""
    return items[0].decode("latin1") if isinstance(items[0], bytes) else str(items[0])


class _Stub:
    """Keeps what a pandas object would have been made from."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "_Stub":
        return _Stub(*arguments)  # pandas 1.3 makes its blocks through a partial


_PANDAS = "DataFrame BlockManager _unpickle_block new_block _new_Index Index RangeIndex Int64Index"
_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): None,  # withheld: it can read any address
    ("numpy", "dtype"): np.dtype,
    ("numpy", "_reconstruct"): lambda kind, shape, code: np.empty(0),
    ("numpy", "scalar"): multiarray.scalar,
    ("numpy", "_frombuffer"): numeric._frombuffer,  # type: ignore[attr-defined]
    ("builtins", "slice"): slice,
    ("builtins", "bytes"): lambda: b"",
    ("builtins", "object"): None,
    ("copyreg", "_reconstructor"): _Stub,
    ("functools", "partial"): _Stub,
    ("_codecs", "encode"): lambda text, encoding: text.encode("latin1"),
    **{("pandas", name): _Stub for name in _PANDAS.split()},
}
_PYTHON_2 = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]  # both libraries have moved these between their modules
        key = _PYTHON_2.get(package, package), name
        if key not in _ALLOWED:
            raise pickle.UnpicklingError(
                f"it asks for {module}.{name}, which is no part of a plain table and could run code"
            )
        allowed = _ALLOWED[key]
        # A fresh stand-in, so that the file cannot set attributes on anything shared.
        return type("Stub", (_Stub,), {}) if allowed is _Stub else allowed and (lambda *args: allowed(*args))


def read_columns(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            frame = _Unpickler(file, encoding="latin1").load()  # latin1 keeps Python 2's bytes as they are
        return _columns(frame)
    except Exception as error:  # a damaged pickle can raise almost anything
        raise InputError(
            f"Cannot read {path} as a pickled table ({describe(error)}). Replace it with the official file."
        ) from error


def _columns(frame: _Stub) -> dict[str, np.ndarray]:
    state = frame.state
    manager: Any = state.get("_mgr", state.get("_data")) if isinstance(state, dict) else state
    if manager.state is not None:  # up to pandas 1.2
        layout = manager.state[3]["0.14.1"]
        axes = layout["axes"]
        blocks = [(block["values"], block["mgr_locs"]) for block in layout["blocks"]]
    else:
        axes = manager.arguments[1]
        blocks = [block.arguments[:2] for block in manager.arguments[0]]
    names = axes[0].arguments[1]["data"]
    return {
        str(name): column for values, at in blocks for name, column in zip(names[at], values, strict=True)
    }
