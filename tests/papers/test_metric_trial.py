"""ROAD, and the model and maps with which the metrics are tried."""

import random

import pytest
import torch
from captum.attr import InputXGradient
from pytorch_grad_cam.metrics.road import ROADMostRelevantFirstAverage
from pytorch_grad_cam.utils.model_targets import ClassifierOutputSoftmaxTarget
from torch import nn
from torchvision.transforms.functional import gaussian_blur

import xaibook as xb
from xaibook import report
from xaibook.experiments.studies import make_study, run_cached
from xaibook.papers.metric_trial.ground_truth import damaged, fit_templates, linear_reader

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def templates():
    return fit_templates(xb.load_dataset("planted", split="train", copies=1)[:400])


@pytest.fixture(scope="module")
def digits():
    return list(xb.load_dataset("planted", split="test")[:40])


def test_road_equals_grad_cams():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 20 * 20, 3)).eval()
    images, maps = torch.rand(1, 3, 20, 20), torch.rand(1, 20, 20)
    peer = ROADMostRelevantFirstAverage([80, 60, 40, 20])
    change = peer(images, maps.numpy(), [ClassifierOutputSoftmaxTarget(1)], model)[0]
    ours = xb.score("road", maps, model=model, images=images, targets=[1])[0]
    assert abs(change) > 0.02
    assert ours.item() == pytest.approx(model(images).softmax(1)[0, 1].item() + change, abs=0.004)


def test_road_cannot_remove_anything_from_a_flat_image():
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), torch.full((1, 3, 8, 8), 0.7)
    found = xb.score("road", torch.rand(1, 8, 8), model=model, images=images, noise=0.0)
    assert found.item() == pytest.approx(model(images).softmax(1).max().item(), abs=1e-5)


def test_the_reader_reads_digits_and_its_map_is_exact(templates, digits):
    right = [int(linear_reader(templates, each)(each.image[None]).argmax()) == each.label for each in digits]
    assert sum(right) / len(right) > 0.6
    reader, image = linear_reader(templates, digits[0]), digits[0].image[None]
    exact, gone = xb.explain(reader, image, "input_x_gradient", [3]), torch.rand(64, 64) < 0.3
    fall = reader(image)[0, 3] - reader(image * ~gone)[0, 3]
    assert exact[0][gone].sum().item() == pytest.approx(fall.item(), abs=1e-4)


def test_each_damage_does_what_it_says(templates, digits):
    reader, image = linear_reader(templates, digits[0]), digits[0].image[None]
    best, second = reader(image)[0].topk(2).indices.tolist()
    true, other = (
        InputXGradient(reader).attribute(image.clone().requires_grad_(), each).sum(1).detach()
        for each in (best, second)
    )

    def spoilt(kind, amount):
        return damaged(reader, image.clone(), torch.tensor([best]), kind=kind, amount=amount)

    assert (spoilt("noise", 2) - true).std() / true.std() == pytest.approx(2, rel=0.05)
    torch.testing.assert_close(spoilt("shift", 3)[:, 3:, 3:], true[:, :-3, :-3])
    torch.testing.assert_close(spoilt("class", 0.25), 0.75 * true + 0.25 * other)
    inner = slice(None), slice(8, -8), slice(8, -8)
    torch.testing.assert_close(spoilt("blur", 2)[inner], gaussian_blur(true, 17, 2.0)[inner])


def test_the_trial_gives_the_known_scores_and_can_be_rechecked():
    maps = [["input_x_gradient", {}], ["noise", {"amount": 4}], ["mask", {}], ["random", {}]]
    metrics = [["ebpg", {}], ["faithfulness_correlation", {"fill": "black"}], ["mprt", {}]]
    study = make_study("metric_trial", {"maps": maps, "metrics": metrics, "n": 3, "n_train": 200})
    outcome = run_cached(study, CPU)
    rows = outcome.tables["scores"].set_index(["metric", "method", "sample"])["value"].sort_index()
    assert list(rows["ebpg", "mask"]) == pytest.approx([1] * 3)
    assert list(rows["faithfulness_correlation", "input_x_gradient"]) == pytest.approx([1] * 3, abs=1e-4)
    assert rows["faithfulness_correlation", "noise 4"].mean() < 0.7
    assert list(rows["mprt", "mask"]) == pytest.approx([1] * 3)
    fresh = study.recheck(lambda _: outcome, 1, random.Random(0), CPU)["scores"]
    fresh = fresh.set_index(["metric", "method", "sample"])["value"]
    assert list(fresh) == pytest.approx(list(rows[fresh.index]), abs=1e-6)


def test_the_draggable_figure_keeps_names_as_text_and_refuses_too_many_steps():
    name, image = '<img src=x onerror="1">', torch.zeros(3, 4, 4)

    def drawn(points):
        curves = {(name, name): torch.ones(points)}
        return report.deletion_explorer(image, {name: image[0]}, {name: image}, curves, name)

    assert "<img" not in drawn(5).html
    with pytest.raises(xb.XaibookError, match="from 1 to 255 steps"):
        drawn(257)
