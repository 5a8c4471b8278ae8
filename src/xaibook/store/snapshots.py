"""Training checkpoints in the cache, from which an interrupted run goes on."""

import io
import pickle
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from xaibook import paths
from xaibook.files import discard, listed, read_checked, write_checked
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
        try:
            target = write_checked(self.folder / f"{step:012}", ".pt", content.getvalue())
        except OSError as error:
            # One text for every run and step, so that Python shows it once.
            warnings.warn(
                f"Cannot save a checkpoint in {paths.cache_dir()} ({error.strerror}). Free some space, or "
                "point XAIBOOK_CACHE elsewhere.",
                stacklevel=1,
            )
            return
        discard(*[each for each in self._newest_first() if each <= target][KEPT:])

    def latest(self) -> tuple[int, dict[str, Any]] | None:
        """The last intact step and its state, on the CPU."""
        for path in self._newest_first():
            if (content := read_checked(path)) is not None:
                # Another version of torch may have saved what this one cannot load.
                with suppress(pickle.UnpicklingError, RuntimeError, ValueError):
                    step = int(path.stem.partition("-")[0])
                    return step, torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        return None

    def clear(self) -> None:
        discard(*self._newest_first())

    def _newest_first(self) -> list[Path]:
        return listed(self.folder, "[0-9]*.pt")[::-1]
