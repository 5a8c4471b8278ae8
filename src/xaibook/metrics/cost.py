"""What does a map cost?"""

import time

from xaibook.metrics.case import Case
from xaibook.models.devices import synchronise


def seconds(case: Case) -> float:
    r"""The wall-clock time of one map, computed again on its own: with no batch mate and no shared pass."""
    assert case.method is not None
    alone = case.sample.copies(case.sample.images, case.sample.ids)
    synchronise(alone.images.device)
    started = time.perf_counter()
    case.method(alone)  # ends by copying the map to the CPU, which waits for the device
    return time.perf_counter() - started
