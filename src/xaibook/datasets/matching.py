"""Match the entries of a user's masks, boxes and labels to images."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Literal, TypeVar

from xaibook.datasets.annotations import Annotation
from xaibook.datasets.images import IMAGE_SUFFIXES
from xaibook.errors import InputError

FILE_HEADINGS = (
    *("filename", "filepath", "imagepath", "imagename", "imagefile", "imgpath", "imgname", "fname"),
    *("file", "path", "image", "img", "photo", "imageid", "sample", "name", "id"),
)
# Folders that say what kind of file they hold, and not which images.
_CONTAINER = re.compile(
    r"/|\.\.|[a-z]:|(jpeg|png)?(image|img|photo|picture|label|mask|annotation)s?|data(set)?|obj(_train_data)?"
)
_SPLIT = re.compile(r"(?<![a-z])(train(ing|val)?|val(id|idation)?|test(ing)?|holdout)(?![a-z])\d*")

T = TypeVar("T")
Placement = Literal["here", "moved", "elsewhere"]
# By the name of the image, as the annotations write it. Each is read only when its image is.
Readers = dict[str, Callable[[], Annotation]]


def storable(name: str) -> str:
    """Escape the bytes of a file's name that are no text, which nothing could store or print."""
    with suppress(UnicodeError):  # under an ASCII locale, Python leaves every accent as bytes
        return name.encode(errors="surrogateescape").decode()
    return name.encode(errors="backslashreplace").decode()


def _path_parts(name: str) -> tuple[str, ...]:
    # macOS stores an accent apart from its letter, and Windows ignores case and has its own slash.
    plain = unicodedata.normalize("NFC", name).casefold().replace("\N{NO-BREAK SPACE}", " ").strip()
    return PurePosixPath(plain.replace("\\", "/")).parts


def _stem(file: str) -> str:
    return file.rpartition(".")[0] if file.endswith(IMAGE_SUFFIXES) else file


def _specific(folders: Sequence[str]) -> list[str]:
    return [folder for folder in folders if not _CONTAINER.fullmatch(folder)]


def _placement(written: tuple[str, ...], folder: Path, in_class_folder: bool) -> Placement:
    """Tell whether the folders that an entry writes are `folder`, a copy of it from elsewhere, or another."""
    named = _specific(written)
    # An entry may leave out the class folder, and may have been written with links resolved or not.
    paths = [folder, folder.resolve(), *([folder.parent] if in_class_folder else [])]
    if not named or any(_specific(_path_parts(str(path)))[-len(named) :] == named for path in paths):
        return "here"
    actual = _path_parts(str(folder))
    if written[-1] != actual[-1] and [named[-1]] != _specific(actual)[-1:]:
        return "elsewhere"
    # The paths end alike, and part further up: at a split, at a neighbour on this disk, or at an old home.
    for name, own in zip(reversed(written), [folder, *folder.parents], strict=False):
        if (name,) != _path_parts(own.name) and name in named:
            neighbours = [_path_parts(path.name) for path in own.parent.glob("*")]
            is_split = _SPLIT.search(name) and name not in actual
            return "elsewhere" if is_split or (name,) in neighbours else "moved"
    return "moved"


class ImageNames:
    """Images by the ways that people refer to them: with or without folders and extension, in any case."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self.files = files
        self.ids = set(files)
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self.ids):
            self._by_stem[_stem(_path_parts(name)[-1])].append(name)
        self._class_folders = {_path_parts(name)[:-1] for name in self.ids}
        self._placement = cache(_placement)

    def find(
        self, written: str, file: str, placements: Collection[Placement] = ("here", "moved")
    ) -> list[str]:
        """List the images that `written` names: none, one, or several that differ only in their extension."""
        if written in self.ids:
            return [written]
        if not (parts := _path_parts(written)):
            return []
        matches = [
            name
            for name in self._by_stem.get(_stem(parts[-1]), [])
            if self._placement(parts[:-1], self._folder(name), "/" in name) in placements
        ]
        # A class folder may have a name that is otherwise passed over, such as "photos".
        if (folder := parts[-2:-1]) and folder in self._class_folders and "elsewhere" not in placements:
            matches = [name for name in matches if _path_parts(name)[:-1] == folder]
        matches = [name for name in matches if _path_parts(name)[-1] == parts[-1]] or matches
        if len({_path_parts(name)[:-1] for name in matches}) > 1 and "elsewhere" not in placements:
            raise InputError(
                f"In {file}, {written!r} could be {matches[0]!r} or {matches[-1]!r}. "
                "Put its class folder before its name."
            )
        return matches

    def _folder(self, name: str) -> Path:
        return Path(os.path.normpath(self.files[name].absolute().parent))

    def match(self, entries: Mapping[str, T], kind: str, path: Path, notes: list[str]) -> dict[str, T]:
        """Key `entries` by image id, and add to `notes` what is left over on either side."""
        entries = {storable(written): entry for written, entry in entries.items()}
        images = {written: self.find(written, path.name, ["here"]) for written in entries}
        # If the entries name this folder by its own path, any other path is another folder.
        if not any(matches and _specific(_path_parts(written)[:-2]) for written, matches in images.items()):
            for written in [written for written, matches in images.items() if not matches]:
                images[written] = self.find(written, path.name, ["moved"])
        by_id: dict[str, T] = {}
        spellings: dict[str, str] = {}
        for written, matches in images.items():
            for name in matches:
                if by_id.setdefault(name, entries[written]) != entries[written]:
                    raise InputError(
                        f"In {path.name}, both {spellings[name]!r} and {written!r} stand for {name!r}. "
                        "Keep one."
                    )
                spellings[name] = written
        strays = [written for written, matches in images.items() if not matches]
        if not by_id:
            raise InputError(f"None of the {kind} in {path} belongs to an image. {self._advice(strays)}")
        if moved := [
            name for name, written in spellings.items() if not self.find(written, path.name, ["here"])
        ]:
            notes.append(
                f"The {kind} name another path: {spellings[moved[0]]!r} is taken to be {moved[0]!r}."
            )
        if strays:
            notes.append(f"{len(strays):,} of the {kind} name no image in the folder, such as {strays[0]!r}.")
        if missing := self.ids - by_id.keys():
            notes.append(f"The {kind} leave out {len(missing):,} of the images, such as {min(missing)!r}.")
        return by_id

    def _advice(self, strays: Sequence[str]) -> str:
        for written in strays:
            if namesakes := self.find(written, "", ["elsewhere"]):
                return (
                    f"{written!r} is for another folder than {self._folder(namesakes[0])}. If they are the "
                    "same images, rename that folder to agree, or take the folders out of the entries."
                )
        first = f"The first is for {strays[0]!r}" if strays else "It lists none"
        return f"{first}, and the first image is {min(self.ids)!r}. Give each the name of its image."
