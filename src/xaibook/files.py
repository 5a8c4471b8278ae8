"""Writes that either happen whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xaibook.errors import InputError


def check_writable(file: Path) -> None:
    """Refuse a place that cannot take `file`, before the long work that makes it."""
    if file.is_dir():
        raise InputError(
            f"{file} is a folder, so it cannot be written. Choose another place for the results."
        )
    folder = next(each for each in file.absolute().parents if each.exists())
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
            draft.rename(target)
            shutil.rmtree(former)
        else:
            draft.replace(target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)
