"""Choosing a device, and going on when its memory runs out."""

import platform
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from xaibook.errors import InputError

T = TypeVar("T")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"This machine has no device {name!r}. Use auto or cpu.") from error


def hardware(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    threads = torch.get_num_threads()
    return f"{named[1] if named else platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"


def fast_in_bf16(device: torch.device) -> bool:
    """A processor that only emulates it is several times slower than in fp32."""
    if device.type == "cpu":
        return bool(torch.cpu._is_avx512_bf16_supported())
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def synchronise(device: torch.device) -> None:
    """Wait for queued work, which a clock would otherwise miss."""
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)


@dataclass
class BatchLimit:
    """The most inputs that go through a model at once. It halves, for good, whenever memory runs out."""

    size: int

    def lowered_by(self, error: Exception) -> bool:
        """Whether `error` is a lack of memory that a smaller batch might mend."""
        # The allocators of the CPU and of MPS raise a plain RuntimeError.
        said = isinstance(error, RuntimeError) and re.search(
            "out of memory|can't allocate memory", str(error)
        )
        if self.size == 1 or not (said or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            return False
        self.size //= 2
        warnings.warn(f"Out of memory: going on with batch_size={self.size}.", stacklevel=2)
        return True

    def attempt(self, compute: Callable[[], T]) -> T:
        """`compute()`, which reads `size`, tried again until it fits."""
        while True:
            try:
                return compute()
            except Exception as error:
                if not self.lowered_by(error):
                    raise
