"""Turn the names of class folders, or the labels of a table, into a model's class numbers."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from xaibook.datasets.annotations import read_csv, read_text
from xaibook.datasets.imagenet import indices_by_name
from xaibook.datasets.matching import FILE_HEADINGS, ImageNames
from xaibook.errors import InputError, describe

IMAGENET = "imagenet"
_LABEL_HEADINGS = (
    *("labelid", "classid", "classindex", "label", "class", "target"),
    *("labels", "labelname", "classname", "category", "y"),
)
_FIX = "Give the model's classes in order with --class-names."
# What pandas, R, SQL and spreadsheets write in an empty cell.
_MISSING = re.compile(r"|#?n/?a|<na>|-?nan|null|\\n|#[a-z/0]+[!?]|[-\u2013\u2014?.]+", re.IGNORECASE)
# Among names, each of these may be a class: most wafers are "none".
_MISSING_AMONG_NUMBERS = ("none", "unknown", "unlabelled", "unlabeled", "missing")


class Numbering(NamedTuple):
    numbers: dict[str, int]  # by the label as it is written; one that is left out means "no label"
    note: str = ""


def model_classes(given: object, classes: int | None) -> Sequence[str] | None:
    """Check `class_names`, and return IMAGENET, None, or the names, from their file if they have one."""
    if given is None:
        return None
    if isinstance(given, str):
        names = IMAGENET if given == IMAGENET else _read_names(Path(given).expanduser())
    elif isinstance(given, Sequence) and all(isinstance(name, str | int) for name in given):
        names = [str(name) for name in given]
    else:
        raise InputError(f"class_names must be a list of names, a file of them or 'imagenet', not {given!r}.")
    count = 1000 if names == IMAGENET else len(names)
    if not count or classes not in (None, count):
        listed = f", from {names[0]!r} to {names[-1]!r}" if isinstance(names, list) and names else ""
        wanted = f", and the model has {classes:,}" if classes else ""
        raise InputError(
            f"--class-names gives {count:,} classes{listed}{wanted}. List one name a line, in the order of "
            "the model's outputs, with no heading."
        )
    # transformers makes these up for a model that was saved without names.
    return None if list(names) == [f"LABEL_{index}" for index in range(count)] else names


def _read_names(path: Path) -> list[str]:
    text = read_text(path)
    if path.suffix.lower() != ".json":
        lines = (line.strip().rstrip(",;").strip().strip('"').strip() for line in text.splitlines())
        return [line for line in lines if line]
    try:
        names = json.loads(text)
        if isinstance(names, dict):  # torchvision's class_to_idx, or transformers' id2label
            is_by_name = all(isinstance(value, int) for value in names.values())
            by_index = {int(b if is_by_name else a): a if is_by_name else b for a, b in names.items()}
            names = [by_index[index] for index in range(len(names))]
        if not (isinstance(names, list) and all(isinstance(name, str | int) for name in names)):
            raise TypeError("it holds more than names")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(
            f"Cannot read the class names in {path.name} ({describe(error)}). It must hold a list of names, "
            "or pair each name with its number, from 0."
        ) from error
    return [str(name) for name in names]


def find_labels(
    table: Path | None, images: ImageNames, notes: list[str], classes: int | None, names: Sequence[str] | None
) -> tuple[dict[str, int], dict[int, str]]:
    """Return each image's class, from `table` or else from its folder, and the classes' titles.

    Folders that cannot be numbered give no labels, since an audit of predictions needs none. The last of
    `notes` then says why.
    """
    if table:
        listed = _read_table(table)
        written = images.match(listed, "labels", table, notes)
    else:
        listed = written = {image: image.partition("/")[0] for image in images.files if "/" in image}
    try:
        numbers, note = _number_labels(set(listed.values()), classes, names, folders=not table)
    except InputError as error:
        if table:
            raise
        notes.append(f"{error} Until then, no image has a label.")
        return {}, {}
    labels = {image: numbers[label] for image, label in written.items() if label in numbers}
    if table and (blank := written.keys() - labels.keys()):
        example = f"{min(blank)!r}, marked {written[min(blank)]!r}"
        notes.append(f"The labels give no class to {len(blank):,} of the images, such as {example}.")
    if not table and written and (loose := images.ids - written.keys()):
        notes.append(
            f"{len(loose):,} of the images are in no class folder and have no label, such as {min(loose)!r}."
        )
    notes += filter(None, [note])
    if names is not None and names != IMAGENET:
        return labels, dict(enumerate(names))
    return labels, {number: label for label, number in sorted(numbers.items()) if _number(label) != number}


def _read_table(path: Path) -> dict[str, str]:
    """Read each label by the name of its image, both as the file writes them."""
    labels: dict[str, str] = {}
    for line, cells in read_csv(path, {"file": FILE_HEADINGS, "label": _LABEL_HEADINGS}):
        name = cells["file"]
        label = " ".join(unicodedata.normalize("NFC", cells["label"]).split())
        label = re.sub(r"^(-?\d+)[.,]0+$", r"\1", label)  # so that a row which is repeated as 1.0 agrees
        if name and label and labels.setdefault(name, label) != label:
            raise InputError(
                f"{path.name}, line {line}: {name!r} is labelled {label!r} here and {labels[name]!r} above. "
                "Keep one label for each image."
            )
    return labels


def _number_labels(
    written: Collection[str], classes: int | None, names: Sequence[str] | None, *, folders: bool
) -> Numbering:
    """Decide the class of each label in a set, or raise an InputError if there are two readings or none."""
    kind = "class folders" if folders else "labels"
    by_name = {} if names is None else _by_name(written, names)
    if names is not None:
        classes = 1000 if names == IMAGENET else len(names)
    labels = sorted(written if folders else _without_missing(set(written), by_name, classes))
    if not labels:
        return Numbering({})
    numbers = {label: number for label in labels if (number := _number(label)) is not None and number >= 0}
    if len(by_name) == len(labels):
        return Numbering(by_name, f"The {kind} are matched to the model's classes by name{_such_as(by_name)}")
    if len(numbers) == len(labels):
        return _numbered(numbers, classes, kind, may_be_sorted=folders and names is None)
    if names is not None:
        unmatched = [label for label in labels if label not in by_name]
        example = next(label for label in unmatched if label not in numbers or by_name)
        problem = f"{len(unmatched):,} of the {kind} name no one class of the model, such as {example!r}."
        if not (folders and by_name):
            raise InputError(f"{problem} Rename them, or give the model's classes with --class-names.")
        return Numbering(by_name, f"{problem} Their images have no label.")
    if numbers and not folders:
        word = next(label for label in labels if label not in numbers)
        raise InputError(
            f"The labels mix class numbers with {word!r}. Leave the cell empty for an image with no label, "
            "or if all of them are names, give the model's classes in order with --class-names."
        )
    return _named(labels, classes, kind)


def _number(label: str) -> int | None:
    # pandas saves integers with a gap as floats, and NumPy saves them with an exponent.
    text = label.removeprefix("'").replace(",", ".").replace("\N{MINUS SIGN}", "-")
    is_number = re.fullmatch(r"[-+]?[0-9]{1,9}(\.[0-9]*(e\+0[0-9])?)?", text, re.IGNORECASE)
    return int(float(text)) if is_number and float(text).is_integer() else None


def _without_missing(labels: set[str], by_name: Collection[str], classes: int | None) -> set[str]:
    kept = {label for label in labels if label in by_name or not _MISSING.fullmatch(label)}
    unnamed = kept.difference(by_name)
    if set(map(_number, unnamed)) == {-1, 1} and classes in (None, 2):
        raise InputError(
            "The labels are -1 and 1, so -1 may be a class or may mean no label. If it is a class, give "
            "both in order with --class-names. If not, leave those cells empty."
        )
    kept -= {label for label in unnamed if (_number(label) or 0) < 0}
    words = {label for label in unnamed if label.casefold() in _MISSING_AMONG_NUMBERS}
    others = kept - words
    return others if others and all(_number(label) is not None for label in others) else kept


def _plain(name: str) -> str:
    if (number := _number(name)) is not None:
        return str(number)
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def _by_name(labels: Collection[str], names: Sequence[str]) -> dict[str, int]:
    """Match labels to the names that only one class has: exactly, or else whatever their case."""
    imagenet = {_plain(name): index for name, index in indices_by_name().items()}
    if names == IMAGENET:
        return {label: imagenet[_plain(label)] for label in labels if _plain(label) in imagenet}
    first_names = [_plain(name.split(",")[0]) for name in names]  # as in "tench, Tinca tinca"
    agreeing = sum(imagenet.get(name) == index for index, name in enumerate(first_names))
    loose = (imagenet if len(names) == 1000 and agreeing > 900 else {}) | _unique(first_names)
    loose |= _unique([_plain(name) for name in names])
    exact = _unique(names)
    matches = {label: exact.get(label, loose.get(_plain(label))) for label in labels}
    return {label: index for label, index in matches.items() if index is not None}


def _unique(names: Sequence[str]) -> dict[str, int]:
    counts = Counter(names)
    return {name: index for index, name in enumerate(names) if counts[name] == 1}


def _such_as(numbers: Mapping[str, int]) -> str:
    return f": {max(numbers)!r} is class {numbers[max(numbers)]}."


def _alphabetical(labels: Collection[str], kind: str) -> Numbering:
    numbers = _unique(sorted(labels))
    return Numbering(
        numbers,
        f"The {kind} are numbered alphabetically, as torchvision's ImageFolder does{_such_as(numbers)}",
    )


def _numbered(numbers: dict[str, int], classes: int | None, kind: str, *, may_be_sorted: bool) -> Numbering:
    alphabetical = _alphabetical(numbers, kind)
    if may_be_sorted and classes in (None, len(numbers)) and alphabetical.numbers != numbers:
        in_order = sorted(numbers, key=numbers.__getitem__)
        moved = [label for index, label in enumerate(in_order) if alphabetical.numbers[label] != index]
        if classes and moved:
            raise InputError(
                f"The class folder {moved[0]!r} is class {in_order.index(moved[0])} in numeric order, and "
                f"class {alphabetical.numbers[moved[0]]} in the alphabetical order of torchvision's "
                f"ImageFolder. {_FIX}"
            )
        return alphabetical
    largest = max(numbers, key=numbers.__getitem__)
    if classes is not None and numbers[largest] >= classes:
        raise InputError(
            f"The {kind} cannot be matched to the model's {classes:,} classes: these count from 0 to "
            f"{classes - 1}, and one is {largest!r}. Count from 0, or list the {kind} in the order of the "
            "model's classes with --class-names."
        )
    is_plain = kind == "labels" or alphabetical.numbers == numbers
    return Numbering(numbers, "" if is_plain else f"The {kind} are taken as class numbers{_such_as(numbers)}")


def _named(labels: Sequence[str], classes: int | None, kind: str) -> Numbering:
    """Number names for a model whose own are not known."""
    alphabetical = _alphabetical(labels, kind)
    imagenet = _by_name(labels, IMAGENET) if classes == 1000 else {}
    if len(imagenet) == len(labels):
        if len(labels) == classes and imagenet != alphabetical.numbers:
            raise InputError(
                f"The {kind} could be in ImageNet's order or in alphabetical order. {_FIX} For ImageNet's, "
                "give --class-names imagenet."
            )
        return Numbering(imagenet, f"The {kind} are taken as ImageNet's classes{_such_as(imagenet)}")
    spellings = {_plain(label): label for label in labels}
    if twin := next((label for label in labels if spellings[_plain(label)] != label), None):
        other = spellings[_plain(twin)]
        raise InputError(f"The {kind} {twin!r} and {other!r} may be one class or two. {_FIX}")
    if classes not in (None, len(labels)):
        example = next(label for label in reversed(labels) if label not in imagenet)
        raise InputError(
            f"The {len(labels):,} class names, such as {example!r}, cannot be matched to the model's "
            f"{classes:,} classes. {_FIX}"
        )
    return alphabetical
