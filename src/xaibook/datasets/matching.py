"""Which of a folder's images an annotation is about."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from xaibook.datasets.images import IMAGE_SUFFIXES
from xaibook.errors import InputError


def _parts(name: str) -> tuple[str, ...]:
    # macOS stores an accent apart from its letter, and Windows ignores case and has its own slash.
    plain = unicodedata.normalize("NFC", name).casefold().replace("\N{NO-BREAK SPACE}", " ")
    return PurePosixPath(plain.replace("\\", "/")).parts


def _bare(parts: tuple[str, ...]) -> tuple[str, ...]:
    if parts and parts[-1].endswith(IMAGE_SUFFIXES):
        return (*parts[:-1], parts[-1].rpartition(".")[0])
    return parts


class Names:
    """Images by the ways that people refer to them: with or without folders and extension, in any case."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._ids = set(ids)
        self._folders = {_parts(name)[:-1] for name in self._ids}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for name in sorted(self._ids):
            self._by_stem[_bare(_parts(name))[-1]].append(name)

    def find(self, written: str, source: str) -> list[str]:
        """The images that `written` names: none, one, or several that differ only in their extension."""
        if written in self._ids:
            return [written]
        if not (parts := _parts(written)):
            return []
        found = self._by_stem.get(_bare(parts)[-1], [])
        if (folder := parts[-2:-1]) and folder in self._folders:
            found = [name for name in found if _parts(name)[:-1] == folder]
        found = [name for name in found if _parts(name)[-1] == parts[-1]] or found
        if len({_parts(name)[:-1] for name in found}) > 1:
            raise InputError(
                f"In {source}, {written!r} could be {found[0]!r} or {found[-1]!r}. "
                "Put its class folder before its name."
            )
        return found
