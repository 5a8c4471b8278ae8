"""What does a map cost?"""

import time
import weakref
from typing import Any

from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from xaibook.explainers.method import Batch, Method
from xaibook.metrics.metric import Case
from xaibook.models.devices import synchronise


def seconds(case: Case) -> float:
    """Return the wall-clock time of one map, computed on its own: with no batch mate and no shared pass."""
    assert case.method is not None
    return timed_map(case.method, case.sample)[1]


def timed_map(method: Method, sample: Batch) -> tuple[Tensor, float]:
    """Compute a sample's map and its time. Both are cached, so that a costly map is not made twice."""

    def measure() -> tuple[Tensor, float]:
        alone = _alone(sample)
        synchronise(alone.images.device)
        started = time.perf_counter()
        maps = method(alone)  # ends by copying the map to the CPU, which waits for the device
        return maps, time.perf_counter() - started

    return sample.shared(("timed", id(method)), measure)


def megabytes(case: Case) -> float:
    """Return the peak memory of the tensors made for one map, in millions of bytes, on any device.

    The weights, the image and a kernel's own scratch space are not counted.
    """
    assert case.method is not None
    alone = _alone(case.sample)
    with _MemoryCounter() as memory:
        case.method(alone)
    return memory.peak / 1e6


class _MemoryCounter(TorchDispatchMode):
    """Counts each new storage from the operation that makes it until it is freed."""

    live = peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        given = _storages([args, kwargs])  # a view or an in-place result takes no more room
        for address, storage in _storages(result).items():
            if address not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(values: object) -> dict[int, UntypedStorage]:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    return {storage.data_ptr(): storage for storage in storages}


def _alone(sample: Batch) -> Batch:
    """Make a batch that shares no pass, on torch's usual kernels: some methods cannot use the fast ones."""
    return sample.copies(sample.images, sample.ids, sample.engine.plain())
