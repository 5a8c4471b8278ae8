"""Importing a user's "module:function": a network's builder, or a method."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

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


@contextmanager
def imported(given: str, failure: str, wanted: str) -> Iterator[Any]:
    """Import a module by its name or its path, as `python` would from here, and yield its function.

    Any error until the block ends becomes one that starts with `failure`, and asks for `wanted`.
    """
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
        yield getattr(module, function)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{failure} from {given} ({describe(error)}). Name a module that is installed or in this "
            f"folder, or a .py file, and {wanted}."
        ) from error
    finally:
        sys.path.remove(folder)


def build_network(given: str) -> nn.Module:
    with imported(given, "Cannot build the model", "a function in it that takes no arguments") as builder:
        network = builder if isinstance(builder, nn.Module) else builder()
    if not isinstance(network, nn.Module):
        raise InputError(f"{given} gave a {type(network).__name__}. Make it return an nn.Module.")
    return network


def import_method(given: str) -> Any:
    with imported(
        given, "Cannot import the method", "a function of (model, images, targets) in it"
    ) as method:
        return method
