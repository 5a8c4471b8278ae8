"""What the data sets with concept labels share: their vocabulary, their text tables, a validation split."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xaibook.errors import InputError, describe

HELD_OUT = 6  # one training image in this many validates


@dataclass(frozen=True)
class Vocabulary:
    """The concepts of `Sample.concepts`, in order.

    Attributes:
        names: Each as "group::value", or as one word.
        parts: For each, the rows of `Sample.parts` at which it shows. A concept with none is global.
        per_image: False if the labels are those of the class.
    """

    names: tuple[str, ...]
    parts: tuple[tuple[int, ...], ...]
    per_image: bool = True

    @classmethod
    def all_global(cls, names: Iterable[str], *, per_image: bool = True) -> "Vocabulary":
        listed = tuple(names)
        return cls(listed, ((),) * len(listed), per_image)

    @property
    def of_image(self) -> list[int]:
        """The indices of the global concepts."""
        return [index for index, parts in enumerate(self.parts) if not parts]

    @property
    def of_patches(self) -> list[int]:
        """The indices of the spatial concepts."""
        return [index for index, parts in enumerate(self.parts) if parts]


def first_holding(root: Path, places: Iterable[str], name: str) -> Path | None:
    """The first of the folders `places` under `root` that holds the file `name`."""
    return next((root / place for place in places if (root / place / name).is_file()), None)


def read_fields(path: Path, kinds: Sequence[Callable[[str], Any]], *, exact: bool = True) -> list[list[Any]]:
    """A table whose fields are parted by any white space. Unless `exact`, further fields are passed over."""
    rows, number = [], 0
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):  # noqa: B007
                if not (fields := line.split()):
                    continue
                if len(fields) < len(kinds) or (exact and len(fields) > len(kinds)):
                    raise ValueError(f"it has {len(fields)} fields, not {len(kinds)}")
                rows.append([kind(field) for kind, field in zip(kinds, fields, strict=False)])
    except (OSError, ValueError) as error:
        raise unreadable(path, f"line {number}: {describe(error)}" if number else describe(error)) from error
    return rows


def unreadable(path: Path, cause: str) -> InputError:
    return InputError(f"Cannot read {path} ({cause}). Restore it from the data set's archive.")


def flag(text: str) -> bool:
    if text not in ("0", "1"):
        raise ValueError(f"{text!r} is neither 0 nor 1")
    return text == "1"
