"""Reading several samples at once, on as many threads as torch may use."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

import torch

from xaibook.datasets.images import no_pillow_limit

T = TypeVar("T")
MOST_THREADS = 8
WORTH_A_THREAD = 0.001  # seconds: a quicker read is mostly Python, which threads only slow down


def read_many(read: Callable[[str], T], ids: Sequence[str]) -> list[T]:
    """Call `read` on each id, and return the results in order. It must draw no global random number."""
    started = time.perf_counter()
    first = [read(name) for name in ids[:1]]  # alone, so that a loader parses its tables only once
    threads = min(torch.get_num_threads(), MOST_THREADS)
    if threads == 1 or time.perf_counter() - started < WORTH_A_THREAD:
        return first + [read(name) for name in ids[1:]]
    with no_pillow_limit():  # the limit is global, so the threads would restore each other's value
        wait(futures := [_pool(threads).submit(read, name) for name in ids[1:]])
    return first + [future.result() for future in futures]


@cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "xaibook-read")
