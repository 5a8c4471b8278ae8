"""What does a map cost?"""

import time
import weakref
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from xaibook.explainers.batch import Batch
from xaibook.explainers.method import Method
from xaibook.metrics.case import Case
from xaibook.models.devices import synchronise


def seconds(case: Case) -> float:
    r"""The wall-clock time of one map, computed on its own: with no batch mate and no shared pass."""
    assert case.method is not None
    return timed_map(case.method, case.sample)[1]


def timed_map(method: Method, sample: Batch) -> tuple[Tensor, float]:
    """A sample's map and its time. They are kept, so that a map of many passes is not made twice."""

    def measure() -> tuple[Tensor, float]:
        alone = _alone(sample)
        synchronise(alone.images.device)
        started = time.perf_counter()
        maps = method(alone)  # ends by copying the map to the CPU, which waits for the device
        return maps, time.perf_counter() - started

    return sample.shared(("timed", id(method)), measure)


def megabytes(case: Case) -> float:
    r"""The most that the tensors made for one map take up at once, in millions of bytes, on any device.

    The weights, the image and a kernel's own scratch space are not counted.
    """
    assert case.method is not None
    alone = _alone(case.sample)
    with _Tally() as tally:
        case.method(alone)
    return tally.peak / 1e6


class _Tally(TorchDispatchMode):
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


def _storages(values: Any) -> dict[int, Any]:
    found = [each.untyped_storage() for each in tree_leaves(values) if isinstance(each, Tensor)]
    return {each.data_ptr(): each for each in found}


def _alone(sample: Batch) -> Batch:
    """A batch that shares no pass. Some methods cannot use the fast kernels, so none is measured on them."""
    return replace(sample.copies(sample.images, sample.ids), engine=sample.engine.plain())
