"""What does a map cost?"""

import time

from torch import Tensor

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
        alone = sample.copies(sample.images, sample.ids)
        synchronise(alone.images.device)
        started = time.perf_counter()
        maps = method(alone)  # ends by copying the map to the CPU, which waits for the device
        return maps, time.perf_counter() - started

    return sample.shared(("timed", id(method)), measure)
