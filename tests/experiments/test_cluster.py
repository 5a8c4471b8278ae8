"""A real `dask scheduler` and two `dask worker` processes, all on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import dask
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from helpers import run, samples, small_vit

import xaibook as xb
from xaibook import paths
from xaibook.store.recording import read_recording
from xaibook.store.row_cache import RowCache

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dask")
    local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    local += ["--scheduler-file", folder / "scheduler.json"]
    with ExitStack() as stack:

        def start(*words):
            environment = os.environ | {"OMP_NUM_THREADS": "1", "DASK_TEMPORARY_DIRECTORY": str(folder)}
            command = [sys.executable, "-m", "dask", *words, *local]
            process = stack.enter_context(
                subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)

        start("scheduler", "--port", "0")
        for _ in range(2):
            start("worker", "--nthreads", "2", "--no-nanny", "--memory-limit", "0")
        with Client(scheduler_file=folder / "scheduler.json", timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield json.loads((folder / "scheduler.json").read_text())["address"]


def test_a_chapter_runs_on_the_cluster(address, tmp_path):
    words = ["run", "transfer", "--profile", "quick", "-p", "backbones", "resnet18.a1_in1k"]
    done = run(*words, "--scheduler", address, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    recording = read_recording(tmp_path / "runs/transfer-quick")
    assert recording.manifest["hardware"].startswith("Dask on")
    found = recording.tables["scores"].query("method == 'grad_cam' and metric == 'sparseness'")
    found = found[found["settings"] == "{}"]  # the other rows explain another class
    expected = xb.audit("resnet18.a1_in1k", "grad_cam", "sparseness", "scenes", cache=False, progress=False)
    assert found["value"].tolist() == pytest.approx(expected["value"].tolist(), abs=1e-3)


def test_a_worker_killed_midway_changes_nothing(address, tmp_path):
    log, killed, caller = tmp_path / "log", tmp_path / "killed", os.getpid()

    def fatal(model, images, targets):
        """Notes which process and which copy of the model it ran in. A worker dies once both have worked."""
        if os.getpid() != caller:
            model.mark = getattr(model, "mark", time.time_ns())
            with log.open("a") as file:
                file.write(f"{os.getpid()}:{model.mark}\n")
            lines = log.read_text().split()
            if len(lines) > 6 and len(set(lines)) == 2 and not killed.exists():
                killed.open("x").close()
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.1)
        return images

    def audit(**options):
        methods = ["saliency", "rollout", ("smoothgrad", {"samples": 3}), ("fatal", fatal)]
        metrics = ["ebpg", "deletion", "max_sensitivity"]
        return xb.audit(
            {"net": small_vit()}, methods, metrics, samples(24), batch_size=2, progress=False, **options
        )

    table = audit(scheduler=address)
    assert killed.exists()
    assert set(table["status"]) == {"ok"}
    pd.testing.assert_frame_equal(table, audit(cache=False), atol=1e-4)
    lines = log.read_text().split()
    assert len(set(lines)) == 2  # each worker loaded the model once
    pd.testing.assert_frame_equal(audit(scheduler=address), table)
    assert log.read_text().split() == lines  # the caller's cache had every row


def test_a_scheduler_that_does_not_answer():
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(xb.XaibookError, match="No Dask scheduler answers"):
            xb.audit(
                small_vit(),
                "centre",
                "ebpg",
                samples(1),
                scheduler=f"tcp://127.0.0.1:{unused.getsockname()[1]}",
            )


@pytest.fixture
def local(monkeypatch):
    monkeypatch.setattr("xaibook.experiments.cluster.POLL_SECONDS", 0.1)
    monkeypatch.setattr("xaibook.experiments.cluster.PATIENCE", "1s")
    loopback = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **loopback) as cluster:
        yield cluster


def audit_on(cluster, monkeypatch, event):
    """An audit in which `event` happens once the first rows are in."""
    add, events = RowCache.add, [event]

    def add_then_disturb(self, rows):
        add(self, rows)
        while events:
            events.pop()()

    monkeypatch.setattr(RowCache, "add", add_then_disturb)
    options = {"scheduler": cluster.scheduler_address, "batch_size": 1, "progress": False}
    return xb.audit({"net": small_vit()}, "saliency", "ebpg", samples(12), **options)


def no_workers(cluster):
    cluster.scale(0)
    cluster.sync(cluster._correct_state)


def paused_worker(cluster):
    (worker,) = cluster.workers.values()
    worker.memory_manager.memory_pause_fraction = 1e-9


@pytest.mark.parametrize("event", [no_workers, paused_worker])
def test_an_audit_with_no_running_worker_warns_then_stops(local, monkeypatch, event):
    with (
        pytest.warns(UserWarning, match="Waiting for a worker"),
        pytest.raises(xb.XaibookError, match="no running worker"),
    ):
        audit_on(local, monkeypatch, lambda: (event(local), time.sleep(0.5)))
    assert RowCache(paths.cache_dir(), xb.load_model(small_vit()).fingerprint()).files


def test_an_audit_goes_on_when_a_worker_joins_in_time(local, monkeypatch):
    def replace_the_worker():
        no_workers(local)
        threading.Timer(2, local.scale, [1]).start()

    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "2 minutes"}),
        pytest.warns(UserWarning, match="Waiting for a worker"),
    ):
        assert audit_on(local, monkeypatch, replace_the_worker)["status"].tolist() == ["ok"] * 12


def test_a_scheduler_that_stops_ends_the_audit(local, monkeypatch):
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "1s"}),
        pytest.raises(xb.XaibookError, match="finished work is in the cache"),
    ):
        audit_on(local, monkeypatch, local.close)
