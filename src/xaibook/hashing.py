"""Hashes of what a user's code will do, so that an edit to it never brings back its former rows.

They are taken from the objects in memory, since a source file may have changed after its import. The user's
code is followed through all that it names. An installed library counts by its version and its file.
"""

import copyreg
import dis
import hashlib
import importlib.util
import io
import re
import sys
import sysconfig
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, NoneType
from typing import TYPE_CHECKING, Any

from xaibook.errors import describe

if TYPE_CHECKING:
    from torch import nn

_PLAIN = (NoneType, bool, int, float, complex, str, bytes)
_INERT = (type(threading.Lock()), type(threading.RLock()), io.TextIOBase)  # they cannot change a result
_LEFT_BY_QUANTUS = re.compile("evaluation_scores|^explain_func|^a_axes$")
_ALWAYS_LIBRARIES = {"xaibook", "torch", "torchvision", "timm", "numpy"}  # even when installed as editable


def array_parts(array: Any) -> tuple[bytes, Any]:
    """Return the shape and type of a tensor or of anything that NumPy reads, and a buffer of its contents."""
    if isinstance(array, _loaded("torch", "Tensor")):
        flat = array.detach().cpu().resolve_conj().contiguous().reshape(-1).view(sys.modules["torch"].uint8)
        return f"{tuple(array.shape)}{array.dtype}".encode(), flat.numpy().data
    import numpy as np  # here, so that the command line starts without it

    values = np.ascontiguousarray(array).reshape(-1)
    header = f"{np.shape(array)}{values.dtype!r}".encode()
    return header, _Hasher().digest(values.tolist()) if values.dtype.hasobject else values.view(np.uint8).data


def source_version(function: object) -> str | None:
    """Hash a plug-in with its helpers, closures, defaults, globals and attributes.

    Returns None, with a warning, if it holds something that cannot be read. Its rows are then not cached.
    """
    return _version(function, getattr(function, "__name__", type(function).__name__))


def network_version(network: "nn.Module") -> str | None:
    """Hash the user's own modules in a network, without their weights. It is "" if there are none."""
    common = vars(sys.modules["torch"].nn.Module())  # what every module has: weights, hooks and mode
    modules = [module for module in network.modules() if not _is_library(type(module).__module__)]
    code = [(type(module), {k: v for k, v in vars(module).items() if k not in common}) for module in modules]
    return _version(code, type(network).__name__) if code else ""


def _version(code: object, name: str) -> str | None:
    try:
        return _Hasher().digest(code).hex()[:16]
    except Exception as error:  # each object refuses in its own way
        warnings.warn(
            f"The rows of {name} are not cached, because it uses an object that cannot be hashed "
            f"({describe(error)}). Create that object inside the function to have them cached.",
            stacklevel=3,
        )
        return None


class _Hasher:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, bytes]] = {}  # holds each object, so that its id is not used again
        self._depth = 0

    def digest(self, item: Any) -> bytes:
        if type(item) in _PLAIN:
            content = item if type(item) is bytes else repr(item).encode()
            return hashlib.sha256(type(item).__name__.encode() + content).digest()
        if id(item) not in self._seen:
            self._seen[id(item)] = item, self.digest(f"a cycle to depth {self._depth}")
            self._depth += 1
            digest = hashlib.sha256(type(item).__name__.encode())
            if type(item) is _loaded("numpy", "ndarray") or isinstance(item, _loaded("torch", "Tensor")):
                for piece in array_parts(item.to_dense() if getattr(item, "is_sparse", False) else item):
                    digest.update(piece)
            elif type(item) in (set, frozenset):
                digest.update(b"".join(sorted(map(self.digest, item))))
            else:
                for part in _parts(item):
                    digest.update(self.digest(part))
            self._depth -= 1
            self._seen[id(item)] = item, digest.digest()
        return self._seen[id(item)][1]


def _parts(item: Any) -> Any:
    """List all that decides how an object behaves."""
    if type(item) in (list, tuple):
        return item
    if type(item) in (dict, MappingProxyType):
        return list(item.items())
    if isinstance(item, CodeType):
        # No file name or line number: moving a function or adding a comment changes nothing.
        signature = item.co_argcount, item.co_kwonlyargcount, item.co_flags, item.co_varnames
        return item.co_code, item.co_consts, item.co_names, item.co_exceptiontable, signature
    if isinstance(item, FunctionType):
        return _function_parts(item)
    if isinstance(item, ModuleType):
        return _library(item.__name__) if _is_library(item.__name__) else [_attributes(item)]
    if isinstance(item, type):
        if _is_library(item.__module__) and "<locals>" not in item.__qualname__:
            return item.__qualname__, _library(item.__module__)
        return item.__name__, item.__bases__, _attributes(item)
    if isinstance(item, MethodType):
        return item.__func__, item.__self__
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    if isinstance(item, property):
        return [item.fget, item.fset]
    if isinstance(item, cached_property):
        return [item.func]
    if isinstance(item, weakref.ref):
        return [item()]
    return [] if isinstance(item, _INERT) else _object_parts(item)


def _object_parts(item: Any) -> Any:
    """List what pickling would save of an object. Nothing is ever unpickled."""
    if hasattr(type(item), "evaluate_batch"):
        # A Quantus metric's settings are its attributes, beside what each call leaves there.
        return type(item), {k: v for k, v in vars(item).items() if not _LEFT_BY_QUANTUS.search(k)}
    reduce = copyreg.dispatch_table.get(type(item))
    reduced = reduce(item) if reduce else item.__reduce_ex__(4)
    if isinstance(reduced, str):  # saved by its name, as is a built-in or a function under lru_cache
        return reduced, getattr(item, "__module__", None), getattr(item, "__wrapped__", None)
    return [type(item), *(list(part) if isinstance(part, Iterator) else part for part in reduced)]


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    home = function.__globals__.get("__name__", "")  # a decorator's wrapper copies its __module__
    if _is_library(home):
        yield _library(home)
        if getattr(sys.modules.get(home), function.__name__, None) is function:
            return
    else:
        yield vars(function)
        yield from _named_by(function.__code__, function.__globals__)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _named_by(code: CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """Yield the globals that `code` reads and the modules that it imports."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in namespace:
            yield step.argval, namespace[step.argval]
        elif step.opname == "IMPORT_NAME":
            level, names = (before.argval for before in steps[at - 2 : at])
            yield _imported("." * level + step.argval, names, namespace)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named_by(constant, namespace)


def _imported(name: str, names: tuple[str, ...] | None, namespace: dict[str, Any]) -> Any:
    try:
        name = importlib.util.resolve_name(name, namespace.get("__package__"))
        # The function would import it anyway, and the hash must not depend on whether it has run.
        return importlib.__import__(name, fromlist=names or ())
    except ImportError:
        return None


def _attributes(owner: type | ModuleType) -> dict[str, Any]:
    """Return a class's or a module's names, except those that Python keeps for itself."""
    return {k: v for k, v in vars(owner).items() if callable(v) or not re.fullmatch("__.*__|_abc_impl", k)}


def _is_library(module: str | None) -> bool:
    top = (module or "__main__").partition(".")[0]
    if top in _ALWAYS_LIBRARIES or top == "__main__":
        return top != "__main__"
    package = sys.modules.get(top)
    file = getattr(package, "__file__", None) or next(iter(getattr(package, "__path__", [])), None)
    return _is_installed(file) if file else top in sys.stdlib_module_names


@cache
def _is_installed(file: str) -> bool:
    path = Path(file).resolve()
    standard = path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return standard or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


@cache
def _library(module: str) -> tuple[str, ...]:
    """Identify a library by version and file: a user's own package may be reinstalled under one version."""
    version = getattr(sys.modules.get(module.partition(".")[0]), "__version__", "")
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    source = file.read_bytes() if file.suffix == ".py" and file.is_file() else b""
    return module, str(version), hashlib.sha256(source).hexdigest()


def _loaded(module: str, name: str) -> Any:
    """Look up a library's class. If the library is not imported yet, nothing is an instance of the result."""
    return getattr(sys.modules.get(module), name, ())
