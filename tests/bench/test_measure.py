"""The benchmark on a tiny network. Its times are not asserted, only that both sides do the same work."""

import importlib
import json
import sys

import pytest
import torch
from helpers import ROOT, random_images, small_vit
from torch import nn
from typer.testing import CliRunner

import xaibook as xb
from xaibook.bench import measure, timing
from xaibook.cli import app
from xaibook.report.speed import speed_html, speed_text


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr(measure, "REPEATS", 1)
    monkeypatch.setattr(measure, "BATCH_SIZES", (2,))
    monkeypatch.setattr(timing, "peak_flops", lambda device, precision: 1e9)


@pytest.fixture
def recorded():
    return json.loads((ROOT / "data/results/bench.json").read_bytes())


@pytest.mark.slow
def test_both_sides_compute_the_same(short):
    result = measure.measure("resnet18.a1_in1k", 2, "cpu", size=56)
    assert [work["agree"] for work in result["workloads"]] == [True] * 4, result["workloads"]
    assert result["more_workloads"][-1]["agree"]
    assert [run["images"] for run in result["scaling"]] == [6, 60]
    assert "Grad-CAM and Grad-CAM++" in speed_text(result)


@pytest.mark.slow
def test_a_second_model_may_be_a_vit_and_bf16_is_timed_where_it_is_native(short, monkeypatch):
    monkeypatch.setattr(measure, "load_model", lambda name, device: xb.load_model(small_vit(img_size=28)))
    monkeypatch.setattr(measure, "scaling", lambda *_: [{"images": 1, "seconds": 1, "peak_megabytes": 1}] * 2)
    monkeypatch.setattr(measure, "help_seconds", lambda: 1)
    for module in (measure, timing):
        monkeypatch.setattr(module, "fast_in_bf16", lambda device: True)
    threads = torch.get_num_threads()
    result = measure.measure("first", 1, "cpu", size=28, also="second")
    assert [(work["model"], work["precision"], work["agree"]) for work in result["more_workloads"]] == [
        ("first", "bf16", None),
        ("first", "fp32", True),
        ("second", "fp32", True),
        ("second", "bf16", None),
        ("second", "fp32", True),
    ]
    assert len(result["passes"]) == 2 * len({threads, 1}) * 2 * 2  # models, threads, precisions, passes
    assert torch.get_num_threads() == threads
    assert "in bf16" in speed_html(result)


def test_a_passs_share_of_the_peak_counts_its_products(short, monkeypatch):
    monkeypatch.setattr(timing, "fast_in_bf16", lambda device: False)
    model = xb.load_model(nn.Sequential(nn.Flatten(), nn.Linear(768, 5)))
    with timing.threads(1):
        rows = timing.passes("linear", model, random_images()[0])
    assert [(row["precision"], row["pass"], row["flops"]) for row in rows] == [
        ("fp32", "forward", 2 * 768 * 5),
        ("fp32", "gradient", 4 * 768 * 5),
        ("bf16", "forward", 2 * 768 * 5),
    ]
    assert all(row["share_of_peak"] == pytest.approx(row["flops"] / row["seconds"] / 1e9) for row in rows)


def test_a_result_with_no_passes_still_opens(recorded):
    assert "Share of peak" in speed_html(recorded)
    for key in ("passes", "more_workloads", "native_bf16"):
        del recorded[key]
    for work in recorded["workloads"]:
        del work["model"], work["images"], work["precision"]
    assert speed_text(recorded).count("ResNet-50") == 4


@pytest.mark.parametrize(("agree", "fails"), [(True, False), (None, False), (False, True)])
def test_the_command_fails_on_any_disagreement(recorded, monkeypatch, agree, fails):
    recorded["more_workloads"][0]["agree"] = agree
    monkeypatch.setattr(measure, "measure", lambda *_, **__: recorded)
    done = CliRunner().invoke(app, ["bench", "--json"])
    assert json.loads(done.stdout) == recorded
    assert bool(done.exit_code) == fails


def test_the_bench_imports_without_resource(monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)  # as on Windows
    assert not hasattr(importlib.reload(timing), "resource")


def test_a_disagreement_is_noticed():
    maps = torch.rand(2, 8, 8)
    assert measure._difference(maps, maps) == 0
    assert measure._difference(maps.mT, maps) > measure.TOLERANCE
    assert measure._difference(torch.tensor([torch.nan]), torch.tensor([0.5])) > measure.TOLERANCE
