"""Caches and results of earlier releases keep opening."""

import shutil
from unittest.mock import Mock

import pandas as pd
import pytest
import released_formats as released
import torch

from xaibook.datasets import wm811k_pickle
from xaibook.experiments.studies import run_cached
from xaibook.experiments.worker import Worker
from xaibook.seeding import fingerprint
from xaibook.store.recording import read_recording
from xaibook.store.row_cache import read_v1
from xaibook.store.snapshots import Snapshots


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(Worker, "work", Mock(side_effect=AssertionError("a row was computed again")))
    return shutil.copytree(released.FOLDER, tmp_path / "cache")


def assert_as_released(table):
    expected = pd.read_json(released.FOLDER / "audit.json", precise_float=True)
    for column in ("sample", "method", "metric", "target", "status", "detail"):
        assert table[column].tolist() == expected[column].tolist()
    assert table["value"].tolist() == pytest.approx(expected["value"].tolist(), abs=1e-12, nan_ok=True)
    for found, curve in zip(table["curve"], expected["curve"], strict=True):
        assert (found or []) == pytest.approx(curve or [], abs=1e-12)


def test_rows_v1_are_all_served_before_and_after_they_are_moved(cache):
    for _ in range(2):
        assert_as_released(released.audit(released.model()))
        assert set(released.audit_report(released.model()).table["status"]) == {"ok"}
        assert not list((cache / "rows-v1").iterdir())


def test_rows_v1_are_served_and_stay_if_they_cannot_be_moved(cache):
    (cache / "rows-v2").touch()
    for _ in range(2):
        assert_as_released(released.audit(released.model()))


@pytest.mark.slow
def test_no_flipped_bit_in_rows_v1_serves_another_value(cache):
    (file,) = cache.glob("rows-v1/*/*.parquet")
    intact, rows = file.read_bytes(), repr(read_v1(file).to_pylist())
    for at in range(len(intact)):
        file.write_bytes(intact[:at] + bytes([intact[at] ^ 16]) + intact[at + 1 :])
        found = read_v1(file)
        assert found is None or repr(found.to_pylist()) == rows


def test_training_v1():
    step, state = Snapshots("released", 0).latest()
    assert step == 7
    torch.testing.assert_close(state, released.STATE)


def test_studies_v1(monkeypatch):
    monkeypatch.setattr(released.Constant, "run", Mock(side_effect=AssertionError("the study ran again")))
    found = run_cached(released.Constant(), torch.device("cpu"))
    pd.testing.assert_frame_equal(found.tables["rows"], released.TABLE)
    assert (found.facts["answer"], found.weights) == (42, b"weights")


def test_wm811k_v1(cache):
    # Its name holds the pickle's place and time, which differ in every checkout.
    about, (file,) = released.PICKLE.stat(), cache.glob("wm811k-v1/*")
    name = fingerprint(str(released.PICKLE.resolve()), about.st_size, about.st_mtime_ns)
    file = file.rename(file.with_stem(name))
    assert wm811k_pickle.converted(released.PICKLE) == file
    stored = pd.read_parquet(file)
    file.write_bytes(file.read_bytes()[:100])
    pd.testing.assert_frame_equal(pd.read_parquet(wm811k_pickle.converted(released.PICKLE)), stored)


def test_a_recording_of_format_1(cache):
    found = read_recording(cache / "recording-v1")
    assert (found.manifest["format_version"], found.altered()) == (1, [])
    pd.testing.assert_frame_equal(found.tables["rows"], released.TABLE)
    assert (found.claims, found.files) == ([{"id": "1a"}], {"a.bin": b"\0"})
