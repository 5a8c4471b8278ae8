"""Choosing a device, and going on when its memory runs out."""

import platform
import re
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from xaibook.errors import InputError, describe
from xaibook.settings import checked

T = TypeVar("T")
BATCH_SIZES = {"cpu": 4, "mps": 16, "cuda": 64}
_OUT_OF_MEMORY = "out of memory|can't allocate memory"
_CUDA_ADVICE = (
    "If it has an NVIDIA GPU, install a build of torch for its driver from "
    "https://pytorch.org/get-started/locally/. Otherwise use auto or cpu."
)


def choose_device(name: str) -> torch.device:
    name = _best_device() if name == "auto" else name
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        advice = _CUDA_ADVICE if str(name).startswith("cuda") else "Use auto or cpu."
        raise InputError(
            f"This machine has no device {name!r} (torch {torch.__version__}: {describe(error)}). {advice}"
        ) from error


def choose_batch_size(device: str | torch.device, batch_size: int | None = None) -> int:
    """Return `batch_size` if it is given, and otherwise the size that suits this kind of device.

    The device need not be on this machine: it may be that of a cluster's workers.
    """
    if batch_size is not None:
        return checked("batch_size", batch_size, int)
    kind = _best_device() if device == "auto" else str(device).partition(":")[0]
    return BATCH_SIZES.get(kind, BATCH_SIZES["cpu"])


def _best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


@contextmanager
def ieee_fp32(*, matmul: bool = True) -> Iterator[None]:
    """Switch off TF32, which has 10 bits, and in which a recent GPU convolves by default."""
    backends: Any = torch.backends
    switches = [backends.cudnn.conv, backends.cuda.matmul] if matmul else [backends.cudnn.conv]
    former = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, precision in zip(switches, former, strict=True):
            switch.fp32_precision = precision


def hardware(device: torch.device) -> str:
    """Name the processor, for a record of where a result was computed."""
    if device.type != "cpu":
        return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    threads = torch.get_num_threads()
    return f"{named[1] if named else platform.machine()} CPU, {threads} thread{'s' if threads > 1 else ''}"


def fast_in_bf16(device: torch.device) -> bool:
    """Tell whether bf16 is native. A processor that only emulates it is several times slower."""
    if device.type == "cpu":
        return bool(torch.cpu._is_avx512_bf16_supported())
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def synchronise(device: torch.device) -> None:
    """Wait for queued work, which a clock would otherwise miss."""
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)


def least_seconds(works: Sequence[Callable[[], object]], device: torch.device, repeats: int) -> list[float]:
    """Return each work's least time. They take turns, so that a slow spell of the machine falls on all."""
    times: list[list[float]] = [[] for _ in works]
    for index, work in repeats * list(enumerate(works)):
        synchronise(device)
        started = time.perf_counter()
        work()
        synchronise(device)
        times[index].append(time.perf_counter() - started)
    return list(map(min, times))


@dataclass
class BatchLimit:
    """The most inputs that go through a model at once. It halves, for good, whenever memory runs out."""

    size: int

    def lowered_by(self, error: Exception) -> bool:
        """Halve the limit if `error` is a lack of memory, and tell whether it was halved."""
        # The allocators of the CPU and of MPS raise a plain RuntimeError.
        reported = isinstance(error, RuntimeError) and re.search(_OUT_OF_MEMORY, str(error))
        if self.size == 1 or not (reported or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            return False
        self.size //= 2
        warnings.warn(f"Out of memory: going on with batch_size={self.size}.", stacklevel=2)
        return True

    def attempt(self, compute: Callable[[], T]) -> T:
        """Call `compute`, which reads `size`, again and again until it fits in memory."""
        while True:
            try:
                return compute()
            except Exception as error:
                if not self.lowered_by(error):
                    raise
