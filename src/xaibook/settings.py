"""Check settings: the keyword-only arguments of a method, metric or loader, and a notebook's parameters."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, NewType, Union, get_args, get_origin

from xaibook.errors import InputError, unknown

Seed = NewType("Seed", int)  # unlike a count, it may be 0
ZeroOrMore = Seed
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def import_function(package: str, path: str) -> Callable[..., Any]:
    """Import "module.function" from one of our packages. Catalogues name code this way to stay torch-free."""
    module, function = path.rsplit(".", 1)
    return getattr(import_module(f"xaibook.{package}.{module}"), function)


def declared(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name: parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def changed(owner: str, function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Check `given`, and keep what differs from the defaults: a new option then leaves stored keys valid."""
    parameters = declared(function)
    settings = {}
    for name, value in given.items():
        if name not in parameters:
            raise unknown(f"{owner} setting", name, parameters)
        value = checked(f"{owner}'s {name}", value, parameters[name].annotation)
        if value != parameters[name].default:
            settings[name] = value
    return settings


def checked(name: str, value: Any, kind: Any) -> Any:
    """Return `value` as a `kind`: one of a Literal's choices, a flag, a count from 1 or an amount from 0."""
    if get_origin(kind) in (Union, UnionType):
        return _checked_as_any(name, value, get_args(kind))
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise InputError(f"{name} must be one of {', '.join(get_args(kind))}, not {value!r}.")
    if kind is bool and not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    if kind in (int, Seed):
        least = int(kind is int)
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        return int(value)
    if kind is float:
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise InputError(f"{name} must be a number of at least 0, not {value!r}.")
        return float(value)
    return value


def parsed(name: str, value: Any, like: Any) -> Any:
    """Convert `value`, which may be text from a command line, to the type of `like`, and check it."""
    if isinstance(like, list):
        items = value if isinstance(value, list | tuple) else str(value).strip("[] ").split(",")
        texts = [str(item).strip("'\" ") for item in items]
        return [parsed(name, text, like[0] if like else "") for text in texts if text]
    kind = type(like)
    with suppress(KeyError, ValueError):  # `checked` refuses what is left unconverted
        value = _FLAGS[str(value).lower()] if kind is bool else kind(str(value))
    return checked(name, value, ZeroOrMore if kind is int else kind)


def _checked_as_any(name: str, value: Any, kinds: tuple[Any, ...]) -> Any:
    if value is None and NoneType in kinds:
        return None
    wanted = []
    for kind in (option for option in kinds if option is not NoneType):
        try:
            return checked(name, value, kind)
        except InputError as error:
            wanted.append(str(error).removeprefix(f"{name} must be ").removesuffix(f", not {value!r}."))
    raise InputError(f"{name} must be {' or '.join(wanted)}, not {value!r}.")
