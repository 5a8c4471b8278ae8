"""The columns of a pickled pandas DataFrame, read without running any code that the file names.

NumPy's arrays are rebuilt. pandas' classes become inert holders, so that no old pandas is needed.
"""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
from numpy._core import multiarray, numeric

from xaibook.errors import InputError, describe


class _Held:
    """Keeps what a pandas object would have been made from."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "_Held":
        return _Held(*arguments)  # pandas 1.3 makes its blocks through a partial


def _empty_array(kind: object, shape: object, code: object) -> np.ndarray:
    """NumPy's first step in unpickling. The real `ndarray` is withheld: it can read any address."""
    return np.empty(0)


def _latin1(text: str, encoding: str) -> bytes:
    return text.encode("latin1")


_PANDAS = "DataFrame BlockManager _unpickle_block new_block _new_Index Index RangeIndex Int64Index"
_ADMITTED: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): None,
    ("numpy", "dtype"): np.dtype,
    ("numpy", "_reconstruct"): _empty_array,
    ("numpy", "scalar"): multiarray.scalar,
    ("numpy", "_frombuffer"): numeric._frombuffer,  # type: ignore[attr-defined]
    ("builtins", "slice"): slice,
    ("builtins", "bytes"): lambda: b"",
    ("builtins", "object"): None,
    ("copyreg", "_reconstructor"): _Held,
    ("functools", "partial"): _Held,
    ("_codecs", "encode"): _latin1,
    **{("pandas", name): _Held for name in _PANDAS.split()},
}
_PYTHON_2 = {"__builtin__": "builtins", "copy_reg": "copyreg"}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]  # both libraries have moved these between their modules
        key = _PYTHON_2.get(package, package), name
        if key not in _ADMITTED:
            raise pickle.UnpicklingError(
                f"it asks for {module}.{name}, which is no part of a plain table and could run code"
            )
        found = _ADMITTED[key]
        # A fresh stand-in, so that the file cannot set attributes on anything shared.
        return type("Held", (_Held,), {}) if found is _Held else found and (lambda *given: found(*given))


def read_columns(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            frame = _Unpickler(file, encoding="latin1").load()  # latin1 keeps Python 2's bytes as they are
        return _columns(frame)
    except Exception as error:  # a damaged pickle can raise almost anything
        raise InputError(
            f"Cannot read {path} as a pickled table ({describe(error)}). Replace it with the official file."
        ) from error


def _columns(frame: _Held) -> dict[str, np.ndarray]:
    state = frame.state
    manager: Any = state.get("_mgr", state.get("_data")) if isinstance(state, dict) else state
    if manager.state is not None:  # up to pandas 1.2
        layout = manager.state[3]["0.14.1"]
        axes, blocks = layout["axes"], [(each["values"], each["mgr_locs"]) for each in layout["blocks"]]
    else:
        axes, blocks = manager.arguments[1], [each.arguments[:2] for each in manager.arguments[0]]
    names = axes[0].arguments[1]["data"]
    return {
        str(name): column
        for values, places in blocks
        for name, column in zip(names[places], values, strict=True)
    }
