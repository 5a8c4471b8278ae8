"""Training checkpoints in the cache, from which an interrupted run goes on."""

import hashlib
import io
import warnings
from pathlib import Path
from typing import Any

import torch

from xaibook import paths
from xaibook.files import replacing
from xaibook.seeding import fingerprint

FORMAT_VERSION = 1
KEPT = 2  # so that a damaged newest one costs a step and not the run


class Snapshots:
    """The checkpoints of one training run. `key` is all that changes its result: data, settings and seed."""

    def __init__(self, *key: object) -> None:
        self.folder = paths.cache_dir() / f"training-v{FORMAT_VERSION}" / fingerprint(*key)

    def save(self, step: int, state: dict[str, Any]) -> None:
        """Keep `state`: state dicts, tensors and plain values. A full disk warns, and training goes on."""
        torch.save(state, content := io.BytesIO())
        target = self.folder / f"{step:012}-{_checksum(content.getvalue())}.pt"
        try:
            with replacing(target) as draft:
                draft.write_bytes(content.getvalue())
        except OSError as error:
            warnings.warn(
                f"Cannot save a checkpoint in {self.folder} ({error.strerror}). Free some space, or point "
                "XAIBOOK_CACHE elsewhere.",
                stacklevel=2,
            )
            return
        for path in [each for each in self._newest_first() if each <= target][KEPT:]:
            path.unlink(missing_ok=True)

    def latest(self) -> tuple[int, dict[str, Any]] | None:
        """The last intact step and its state, on the CPU."""
        for path in self._newest_first():
            step, _, checksum = path.stem.partition("-")
            try:
                content = path.read_bytes()
            except OSError:
                continue  # another run has just replaced it
            if _checksum(content) == checksum:
                return int(step), torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        return None

    def clear(self) -> None:
        for path in self._newest_first():
            path.unlink(missing_ok=True)

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.pt"), reverse=True)


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
