"""Writes that either happen completely or not at all, and files that carry their checksum in their name."""

import hashlib
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from xaibook.errors import InputError


def check_writable(file: Path) -> None:
    """Refuse a place that cannot take `file`, before the long work that makes it."""
    if file.is_dir():
        raise InputError(
            f"{file} is a folder, so it cannot be written. Choose another place for the results."
        )
    folder = next(parent for parent in file.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"{folder} is not a folder that you can write to. Choose another for the results.")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a hidden path beside `target`; the file or folder made there becomes `target` on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield draft
        for path in list(draft.iterdir()) if draft.is_dir() else [draft]:
            with path.open("r+b") as file:
                os.fsync(file.fileno())  # or a power cut could leave the new name with no content
        if draft.is_dir() and target.is_dir():
            # A rename cannot replace a folder that holds files.
            former = target.rename(draft.with_suffix(".former"))
            try:
                draft.rename(target)
            except BaseException:
                former.rename(target)
                raise
            shutil.rmtree(former)
        else:
            draft.replace(target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


def write_checked(stem: Path, suffix: str, content: bytes) -> Path:
    """Write `content` to `<stem>-<checksum><suffix>`. Unlike Parquet's own, it covers every byte."""
    target = stem.with_name(f"{stem.name}-{_checksum(content)}{suffix}")
    with replacing(target) as draft:
        draft.write_bytes(content)
    return target


def read_checked(path: Path) -> bytes | None:
    """Read a file of `write_checked`. Returns None if it is damaged, unreadable or gone."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    return content if _checksum(content) == path.stem.rpartition("-")[2] else None


def warn_unwritable(folder: Path, error: OSError) -> None:
    """Warn that the cache in `folder` took no write. Python shows one text from one line only once."""
    warnings.warn(
        f"Cannot write to the cache in {folder} ({error.strerror}), so this work would be done again. "
        "Free some space, or point XAIBOOK_CACHE elsewhere.",
        stacklevel=1,
    )


def listed(folder: Path, pattern: str) -> list[Path]:
    """List the sorted matches of `pattern` in a cache's folder, or none if the folder cannot be read."""
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


def discard(*files: Path) -> None:
    """Delete files from a cache, which may be read-only or have lost them to another process."""
    for path in files:
        with suppress(OSError):
            path.unlink()


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
