"""Random draws that depend on the run's seed, the sample and the purpose, and on nothing else."""

import hashlib
import json
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from xaibook.hashing import array_parts


def derive_seed(seed: int, sample: str, purpose: str) -> int:
    digest = hashlib.sha256(json.dumps([int(seed), sample, purpose]).encode()).digest()
    return int.from_bytes(digest[:4], "big")


@contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """Seed the global generators, which Captum and users' functions draw from, and put them back after."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with ExitStack() as restore, torch.random.fork_rng(devices=gpus):
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed_all(seed)
        if torch.backends.mps.is_available():
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        yield


def fingerprint(*parts: object) -> str:
    """Hash plain values, and tensors and arrays (shape, type and every byte) at any depth."""
    digest = hashlib.sha256()
    for part in parts:
        if not _is_array(part):
            digest.update(repr(part).encode() + b"\0")
        for array in _arrays_in(part):  # a repr abbreviates and rounds them
            for piece in array_parts(array):
                digest.update(piece)
    return digest.hexdigest()[:16]


def _is_array(part: object) -> bool:
    readable = hasattr(type(part), "__array__") or hasattr(type(part), "__array_interface__")
    return readable and not isinstance(part, np.generic)


def _arrays_in(part: object) -> Iterator[object]:
    if isinstance(part, list | tuple | dict):
        for item in part.values() if isinstance(part, dict) else part:
            if not isinstance(item, str | int | float):
                yield from _arrays_in(item)
    elif _is_array(part):
        yield part
