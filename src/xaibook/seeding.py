"""Random draws that depend on the run's seed, the sample and the purpose, and on nothing else."""

import hashlib
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, sample: str, purpose: str) -> int:
    digest = hashlib.sha256(json.dumps([int(seed), sample, purpose]).encode()).digest()
    return int.from_bytes(digest[:4], "big")


@contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """Seed the global generators, which Captum and readers' functions draw from, and put them back after."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    mps_state = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
    try:
        with torch.random.fork_rng(devices=gpus):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if gpus:
                torch.cuda.manual_seed_all(seed)
            if mps_state is not None:
                torch.mps.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if mps_state is not None:
            torch.mps.set_rng_state(mps_state)


def fingerprint(*parts: object) -> str:
    """A short hash of tensors (shape, type and every byte) and of plain values."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, torch.Tensor):
            digest.update(f"{tuple(part.shape)}{part.dtype}".encode())
            digest.update(part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(repr(part).encode() + b"\0")
    return digest.hexdigest()[:16]
