"""Keeping freed memory in the process, where glibc would hand it back and fault it in again on every pass."""

import ctypes
import os
import platform

# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_KEPT_BYTES = 2**30
# Larger blocks still go back at once. An older glibc refuses a threshold above 32 MiB.
_BLOCK_BYTES = (2**28, 2**25)


def keep_freed_memory() -> bool:
    """Make glibc reuse large blocks, in this process and in those that it starts later.

    This cannot be undone, so call it only in a process that the package owns, and before any thread starts.
    With another C library it changes nothing, and returns False.
    """
    if platform.system() != "Linux" or platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    block = next((size for size in _BLOCK_BYTES if mallopt(_M_MMAP_THRESHOLD, size)), None)
    if block is None:
        return False
    mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
    mallopt(_M_ARENA_MAX, 1)  # another thread's arena is unmapped in pieces, whatever the thresholds
    settings = {"MALLOC_MMAP_THRESHOLD_": block, "MALLOC_TRIM_THRESHOLD_": _KEPT_BYTES, "MALLOC_ARENA_MAX": 1}
    for name, value in settings.items():
        os.environ.setdefault(name, str(value))
    return True
