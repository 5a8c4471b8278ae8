"""The benchmark on a tiny network. Its times are not asserted, only that both sides do the same work."""

import pytest
import torch

from xaibook.bench import measure
from xaibook.report.speed import speed_text

pytestmark = pytest.mark.slow


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr(measure, "REPEATS", 1)
    monkeypatch.setattr(measure, "BATCH_SIZES", (2,))


def test_both_sides_compute_the_same(short):
    found = measure.measure("resnet18.a1_in1k", 2, "cpu", size=56)
    assert [work["agree"] for work in found["workloads"]] == [True] * 4, found["workloads"]
    assert [run["images"] for run in found["scaling"]] == [6, 60]
    assert "Grad-CAM and Grad-CAM++" in speed_text(found)


def test_a_disagreement_is_noticed():
    maps = torch.rand(2, 8, 8)
    assert measure._difference(maps, maps) == 0
    assert measure._difference(maps.mT, maps) > measure.TOLERANCE
    assert measure._difference(torch.tensor([torch.nan]), torch.tensor([0.5])) > measure.TOLERANCE
