"""Each case runs in a process of its own, since the change cannot be undone."""

import os
import platform
import subprocess
import sys

import pytest

from xaibook.models.allocator import keep_freed_memory

on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="another C library")

# Prints whether a freed block of 24 MiB is still the process's, when a second thread has used it.
KEPT = """
import mmap, pathlib, threading
def resident(): return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
before = resident()
thread = threading.Thread(target=lambda: len(b"x" * 24 * 2**20))
thread.start()
thread.join()
print(resident() - before > 20 * 2**20)
"""
CALL = "from xaibook.models.allocator import keep_freed_memory; assert keep_freed_memory()\n"


def python(code):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    return done.stdout.strip()


@on_glibc
def test_freed_blocks_are_kept_only_when_asked():
    assert python("import xaibook, xaibook.models.allocator\n" + KEPT) == "False"
    assert python(CALL + KEPT) == "True"


@on_glibc
def test_child_processes_keep_them_too():
    assert python(f"{CALL}import subprocess, sys; subprocess.run([sys.executable, '-c', {KEPT!r}])") == "True"


def test_another_c_library_is_left_alone(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    before = dict(os.environ)
    assert not keep_freed_memory()
    assert dict(os.environ) == before
