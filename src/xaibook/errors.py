"""Errors whose message names the cause and the fix. The command line prints them with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class XaibookError(Exception):
    """The base of every error that the package raises on purpose."""


class InputError(XaibookError, ValueError):
    """An argument or a file cannot be used as given."""


class DataMissing(XaibookError, FileNotFoundError):
    """A data set is not on this machine."""


class WeightsUnavailable(XaibookError, OSError):
    """Pretrained weights cannot be downloaded."""


class NotApplicable(XaibookError, ValueError):
    """A method is not defined for this kind of network."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Make the error for a name that is not among `known`, with the nearest one that is."""
    choices = list(known)
    message = f"Unknown {kind} {name!r}."
    if nearest := get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5):
        message += f" Did you mean {nearest[0]!r}?"
    if len(choices) <= 30:
        message += f" Choose from: {', '.join(choices)}." if choices else " There are none."
    return InputError(message)


def describe(error: BaseException) -> str:
    """Format an error as one line, for a row's `detail` or for a message that wraps it."""
    text = " ".join(str(error).split())
    return text if isinstance(error, XaibookError) else f"{type(error).__name__}: {text[:400]}"
