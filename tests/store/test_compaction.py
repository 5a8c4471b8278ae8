"""The row cache's files: few, checked, and safe from kills and from each other."""

import os
import signal
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from xaibook import paths
from xaibook.store import row_cache as cache
from xaibook.store.row_cache import MERGED_AT_ONCE, RowCache

# Adds rows one at a time, and says so after each. It kills itself at the given call of a function of os.
WRITER = """
import itertools, os, signal, sys
from xaibook import paths
from xaibook.store.row_cache import RowCache

first, count, fatal, when = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
real, calls = getattr(os, fatal), itertools.count(1)
def dying(*args, **options):
    return os.kill(os.getpid(), signal.SIGKILL) if next(calls) == when else real(*args, **options)
setattr(os, fatal, dying)
store = RowCache(paths.cache_dir(), "w")
for number in range(first, first + count):
    store.add([{"key": f"k{number}", "status": "ok", "value": number}])
    print(number, flush=True)
"""


def writer(first, count, fatal="unlink", when=0):
    command = [sys.executable, "-c", WRITER, str(first), str(count), fatal, str(when)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def rows(numbers):
    return [{"key": f"k{each}", "status": "ok", "value": each, "curve": [each, 0.5]} for each in numbers]


def opened():
    return RowCache(paths.cache_dir(), "w")


def values():
    store = opened()
    keys = {key for file in store.files.values() for key in file.table()["key"].to_pylist()}
    return {key: store.get(key)["value"] for key in keys}


def expected(numbers):
    return {f"k{each}": each for each in numbers}


@pytest.mark.slow
def test_many_writes_end_in_few_files_with_every_row():
    store = opened()
    for start in range(0, 600, 2):
        store.add(rows([start, start + 1]))
    assert len(list(store.folder.iterdir())) < 2 * MERGED_AT_ONCE
    assert values() == expected(range(600))
    assert store.get("k7")["curve"] == [7, 0.5]
    assert not any(map(store.get, ["", "k", "k600", "z"]))


def test_runs_of_one_write_each_are_merged_and_repeats_are_dropped():
    for _ in range(MERGED_AT_ONCE):
        (store := opened()).add(rows([1, 2]))
    (file,) = store.folder.iterdir()
    assert pq.read_metadata(file).num_rows == 2


def test_a_full_file_is_not_merged_again(monkeypatch):
    monkeypatch.setattr(cache, "FULL_BYTES", 1)
    store = opened()
    for number in range(MERGED_AT_ONCE):
        store.add(rows([number]))
    assert len(list(store.folder.iterdir())) == MERGED_AT_ONCE


def test_one_row_is_found_without_decoding_the_rest(monkeypatch):
    opened().add(rows(range(10_000)))
    read, decoded = pq.ParquetFile.read_row_group, set()

    def noted(self, group, *args, **options):
        decoded.add(group)
        return read(self, group, *args, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", noted)
    monkeypatch.delattr(pq.ParquetFile, "read")
    assert opened().get("k5000")["value"] == 5000
    assert len(decoded) == 1


def test_a_flipped_bit_anywhere_serves_no_row():
    (store := opened()).add(rows(range(3)))
    (file,) = store.folder.iterdir()
    intact = file.read_bytes()
    for at in range(0, len(intact), 11):
        file.write_bytes(intact[:at] + bytes([intact[at] ^ 1 << at % 8]) + intact[at + 1 :])
        assert values() == {}


def test_a_reader_follows_files_that_are_merged_under_it(monkeypatch):
    other, read = opened(), cache.read_checked
    for number in range(MERGED_AT_ONCE - 1):
        other.add(rows([number]))

    def merge_first(path):
        monkeypatch.setattr(cache, "read_checked", read)
        other.add(rows([MERGED_AT_ONCE - 1]))
        return read(path)

    monkeypatch.setattr(cache, "read_checked", merge_first)
    assert values() == expected(range(MERGED_AT_ONCE))


def test_only_an_old_draft_is_swept_away():
    (store := opened()).add(rows([0]))
    old, live = store.folder / ".old.partial", store.folder / ".live.partial"
    old.touch(), live.touch(), os.utime(old, (0, 0))
    for number in range(1, MERGED_AT_ONCE):
        store.add(rows([number]))
    assert (old.exists(), live.exists()) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fatal", "when"),
    [("replace", MERGED_AT_ONCE + 1), ("unlink", MERGED_AT_ONCE + 2), ("unlink", MERGED_AT_ONCE + 9)],
    ids=["before the output is in place", "before any input is deleted", "between two deletions"],
)
def test_kill_9_during_a_merge_loses_no_row(fatal, when):
    with writer(0, 100, fatal, when) as process:
        assert len(process.communicate()[0].split()) == MERGED_AT_ONCE - 1
    assert process.returncode == -signal.SIGKILL
    assert values() == expected(range(MERGED_AT_ONCE))
    opened().add(rows([MERGED_AT_ONCE]))
    assert values() == expected(range(MERGED_AT_ONCE + 1))


@pytest.mark.slow
def test_processes_that_write_merge_and_read_at_once_lose_no_row():
    writers, seen = [writer(first, 300) for first in (0, 300, 600)], set()
    while any(each.poll() is None for each in writers):
        before, seen = seen, set(values())
        assert before <= seen
    for each in writers:
        each.communicate()
        assert each.returncode == 0
    assert values() == expected(range(900))
    assert len(list(opened().folder.iterdir())) < 5 * MERGED_AT_ONCE
