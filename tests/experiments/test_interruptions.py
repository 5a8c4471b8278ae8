"""Real processes, really killed: whatever happens, the next run does what is missing and ends the same."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow


@dataclass
class Result:
    text: list[str]
    numbers: list[float]

    def __eq__(self, other):
        return self.text == other.text and self.numbers == pytest.approx(other.numbers, abs=1e-5)


class Program:
    def __init__(self, task, folder, name="run", before=(), **environment):
        self.log, self.output = folder / f"{name}.log", folder / f"{name}.out"
        environment |= {"XAIBOOK_CACHE": folder / "cache", "PYTHONPATH": f"{ROOT / 'src'}:{ROOT / 'tests'}"}
        self.process = subprocess.Popen(
            [
                *before,
                sys.executable,
                Path(__file__).with_name("interruptible.py"),
                task,
                self.log,
                self.output,
            ],
            env=os.environ | {key: str(value) for key, value in environment.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self):
        """The result, and how many pieces of work it took."""
        self.errors = self.process.communicate(timeout=200)[1]
        assert self.process.returncode == 0, self.errors
        # A resumed run batches its samples differently, which moves the last digits.
        words = re.split(r"(-?\d+\.\d+(?:e-\d+)?)", self.output.read_text())
        return Result(words[::2], [float(each) for each in words[1::2]]), len(self.log.read_text())


@pytest.fixture(scope="module", params=["audit", "train"])
def undisturbed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    result, work = Program(request.param, folder).finish()
    assert work == 10
    return request.param, result, folder / "cache"


def test_kill_9(undisturbed, tmp_path):
    task, expected, _ = undisturbed
    with Program(task, tmp_path, STALL=6).process as process:  # in the middle of an audit's second batch
        assert process.stdout.readline() == "stalled\n"
        process.kill()
    assert Program(task, tmp_path).finish() == (expected, 4)


def test_a_truncated_file(undisturbed, tmp_path):
    task, expected, cache = undisturbed
    shutil.copytree(cache, tmp_path / "cache")
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    # The newest checkpoint, or a file of rows that has not been merged with others.
    last = max(files) if task == "train" else min(files, key=lambda path: path.stat().st_size)
    last.write_bytes(last.read_bytes()[:-100])
    assert Program(task, tmp_path).finish() == (expected, 1)


def test_writes_that_fail_halfway(undisturbed, tmp_path):
    task, expected, _ = undisturbed
    starved = Program(task, tmp_path, LARGEST_FILE=500)
    assert starved.finish() == (expected, 10)
    assert "Free some space" in starved.errors
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_a_full_disk(undisturbed, tmp_path):
    task, expected, _ = undisturbed
    cache, kept = tmp_path / "cache", tmp_path / "kept"
    cache.mkdir()
    # A tiny disk, mounted where only this process sees it. What fitted is copied out before it goes.
    size = {"audit": "32k", "train": "128k"}[task]
    script = f'mount -t tmpfs -o size={size} tmpfs "{cache}" && "$@" && cp -r "{cache}" "{kept}"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], check=False).returncode:
        pytest.skip("this system does not let a process mount a private tmpfs")
    kept.rmdir()
    starved = Program(task, tmp_path, before=private)
    assert starved.finish() == (expected, 10)
    assert "No space left" in starved.errors
    shutil.copytree(kept, cache, dirs_exist_ok=True)
    result, work = Program(task, tmp_path).finish()
    assert result == expected
    assert 0 < work < 10


def test_two_runs_share_a_cache(undisturbed, tmp_path):
    task, expected, _ = undisturbed
    both = [Program(task, tmp_path, name) for name in ("one", "other")]
    assert [each.finish()[0] for each in both] == [expected] * 2
    assert Program(task, tmp_path).finish() == (expected, 0)
