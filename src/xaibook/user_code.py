"""Building a network from a user's "module:function"."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from torch import nn

from xaibook.errors import InputError, describe

_MAY_IMPORT = ContextVar("may_import", default=True)


def is_function(name: str) -> bool:
    source, _, function = name.rpartition(":")
    return bool(source) and function.isidentifier() and not Path(name).exists()


@contextmanager
def no_imports() -> Iterator[None]:
    """Refuse "module:function" inside, where the names come from a file that anyone may have written."""
    token = _MAY_IMPORT.set(False)
    try:
        yield
    finally:
        _MAY_IMPORT.reset(token)


def build_network(given: str) -> nn.Module:
    """Import a module by its name or its path, as `python` would from here, and call its function."""
    if not _MAY_IMPORT.get():
        raise InputError(f"The recording names the code {given} as a model, and no recording may run code.")
    source, _, function = given.rpartition(":")
    file = Path(source).expanduser()
    name = file.stem if source.endswith(".py") else source
    sys.path.insert(0, folder := str((file.parent if source.endswith(".py") else Path()).resolve()))
    try:
        module = importlib.import_module(name)
        if source.endswith(".py") and Path(module.__file__ or "").resolve() != file.resolve():
            raise ImportError(f"another module is already called {name}, so rename the file")
        builder = getattr(module, function)
        network = builder if isinstance(builder, nn.Module) else builder()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot build the model from {given} ({describe(error)}). Name a module that is "
            "installed or in this folder, or a .py file, and a function in it that takes no arguments."
        ) from error
    finally:
        sys.path.remove(folder)
    if not isinstance(network, nn.Module):
        raise InputError(f"{given} gave a {type(network).__name__}. Make it return an nn.Module.")
    return network
