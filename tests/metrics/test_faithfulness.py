from unittest import mock

import numpy as np
import pytest
import quantus
import torch
from helpers import linear_model, random_images, recording, small_cnn, small_vit
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import xaibook as xb
from xaibook.explainers.fills import filled
from xaibook.metrics.faithfulness import random_subsets
from xaibook.models.model import Model

FAITHFULNESS = ["deletion", "insertion", "lif_mif", "faithfulness_correlation", "faithfulness_estimate"]


class Additive(nn.Module):
    """The probability of class 0 is a weighted mean of the image."""

    def __init__(self, weights):
        super().__init__()
        self.weights = weights / weights.sum()

    def forward(self, images):
        probability = (images.mean(1) * self.weights).sum((1, 2)).clamp(0, 1)
        return torch.stack([probability, 1 - probability], 1).log()


@pytest.mark.parametrize("unit", ["pixel", 2])
def test_curves_and_areas_in_closed_form(unit):
    side = 1 if unit == "pixel" else unit
    weights = torch.tensor([[1.0, 4], [3, 2]]).repeat_interleave(side, 0).repeat_interleave(side, 1)
    inputs = {"model": Additive(weights), "images": torch.ones(1, 3, 2 * side, 2 * side), "targets": 0}

    def score(metric, **options):
        return xb.score(metric, weights[None], steps=4, unit=unit, **inputs, **options)[0].tolist()

    assert score("deletion", curves=True) == pytest.approx([1, 0.6, 0.3, 0.1, 0], abs=1e-6)
    assert score("deletion", curves=True, order="least_first") == pytest.approx(
        [1, 0.9, 0.7, 0.4, 0], abs=1e-6
    )
    assert score("insertion", curves=True) == pytest.approx([0, 0.4, 0.7, 0.9, 1], abs=1e-6)
    assert [score(each) for each in FAITHFULNESS[:3]] == pytest.approx([0.375, 0.625, 0.25], abs=1e-6)


def test_the_transform_decides_what_goes_first():
    weights = torch.tensor([[1.0, 4], [3, 2]])
    inputs = {"model": Additive(weights), "images": torch.ones(1, 3, 2, 2), "targets": 0, "steps": 4}
    assert xb.score("deletion", -weights[None], **inputs).item() == pytest.approx(0.625)
    assert xb.score("deletion", -weights[None], transform="abs", **inputs).item() == pytest.approx(0.375)


@pytest.mark.parametrize("fill", ["black", "mean", "min", "blur"])
def test_a_curve_runs_from_the_image_to_its_fill(fill):
    model, images = Model(small_vit(), "named", [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]), random_images()
    ends = torch.stack([model(each).softmax(1)[:, 2] for each in (images, filled(model, images, fill))], 1)
    for metric, points in (("deletion", [0, -1]), ("insertion", [-1, 0])):
        curves = xb.score(metric, images[:, 0], model=model, images=images, targets=2, fill=fill, curves=True)
        assert_close(curves[:, points].float(), ends)


@pytest.mark.parametrize("unit", ["pixel", 4, 5])
@pytest.mark.parametrize("metric", FAITHFULNESS[3:])
def test_a_perfect_map_of_a_linear_model_scores_one(metric, unit):
    model, images = linear_model(), random_images()
    exact = (images * model[1].weight[1].view(3, 16, 16)).sum(1)
    values = xb.score(
        metric,
        torch.cat([exact, -exact]),
        model=model,
        images=images.repeat(2, 1, 1, 1),
        targets=1,
        fill="black",
        unit=unit,
    )
    assert values.tolist() == pytest.approx([1] * 3 + [-1] * 3, abs=1e-6)


@pytest.mark.parametrize(("unit", "together"), [("pixel", True), (4, True), ("value", False)])
def test_the_colours_of_a_pixel_go_together(unit, together):
    model, image = linear_model(), random_images(1)
    with recording(model) as seen:
        xb.score("deletion", image[:, 0], model=model, images=image, steps=7, unit=unit, fill="black")
    gone = torch.cat(seen) == 0
    assert torch.equal(gone.all(1), gone.any(1)) == together


def test_ties_are_not_broken_by_position():
    model, image, values = linear_model(), random_images(1), torch.zeros(1, 16, 16)
    values[0, 0, 0] = 1
    with recording(model) as seen:
        for seed in (0, 0, 1):
            xb.score("deletion", values, model=model, images=image, steps=2, seed=seed)
    first, again, other = (each[0] == 0 for each in torch.cat(seen) if (each[0] == 0).sum() == 128)
    assert 48 < first[:8].sum() < 80
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def quantus_scores(metric, model, images, maps):
    """One image at a time, because Quantus scales by the whole batch."""
    return [
        metric(
            model,
            image[None].numpy(),
            np.array([1]),
            each[None, None].numpy(),
            channel_first=True,
            device="cpu",
        )[0]
        for image, each in zip(images, maps, strict=True)
    ]


@pytest.mark.parametrize("transform", ["signed", "abs"])
def test_equal_to_quantus(transform):
    model, images, maps = small_vit(img_size=24), random_images(side=24), torch.randn(3, 24, 24)
    ours = {
        "model": model,
        "images": images,
        "targets": 1,
        "fill": "min",
        "transform": transform,
        "ids": list("abc"),
    }
    theirs = {"abs": transform == "abs", "disable_warnings": True}

    flipping = quantus.PixelFlipping(features_in_step=72, **theirs)
    curves = xb.score("deletion", maps, steps=24, curves=True, **ours)
    assert_close(
        curves[:, 1:], torch.tensor(quantus_scores(flipping, model, images, maps)).double(), atol=1e-5, rtol=0
    )

    estimate = quantus.FaithfulnessEstimate(features_in_step=72, **theirs)
    found = xb.score("faithfulness_estimate", maps, steps=24, unit="value", **ours)
    assert found.tolist() == pytest.approx(quantus_scores(estimate, model, images, maps), abs=1e-4)

    correlation = quantus.FaithfulnessCorrelation(
        nr_runs=20, subset_size=50, return_aggregate=False, **theirs
    )
    draws = [subset for name in "abc" for subset in random_subsets(0, name, 1728, 20, 50)]
    with mock.patch("numpy.random.choice", side_effect=draws):
        expected = quantus_scores(correlation, model, images, maps)
    found = xb.score("faithfulness_correlation", maps, subset=50, unit="value", **ours)
    assert found.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("metric", FAITHFULNESS)
def test_a_score_depends_on_its_sample_alone(metric):
    model, images, maps = small_vit().train(), random_images(5), torch.randn(5, 16, 16)
    maps[1, 0, 0] = torch.nan
    expected = xb.score(metric, maps, model=model, images=images, batch_size=5)
    assert expected.isnan().tolist() == [False, True, False, False, False]
    for batch_size in (1, 2):
        found = xb.score(metric, maps.flip(0), model=model, images=images.flip(0), batch_size=batch_size)
        assert_close(found.flip(0), expected, atol=1e-4, rtol=0, equal_nan=True)
    assert model.training


@given(
    st.integers(0, 99),
    st.sampled_from(["pixel", "value", 3, 8]),
    st.integers(1, 9),
    st.sampled_from([1e-9, 7.0]),
)
def test_curves_see_only_the_ranking(seed, unit, steps, factor):
    image = random_images(1, seed=seed)
    inputs = {"model": small_vit(), "images": image, "unit": unit, "steps": steps}
    values = image[:, 0].double()
    area = xb.score("deletion", values, **inputs).item()
    assert 0 <= area <= 1
    assert xb.score("deletion", values * factor, **inputs).item() == pytest.approx(area)
    if unit != "value":  # whose colours tie, and keep their order when the sign flips
        assert xb.score("lif_mif", -values, **inputs).item() == pytest.approx(
            -xb.score("lif_mif", values, **inputs).item(), abs=1e-6
        )


def passes(metrics, methods, image):
    model = linear_model()
    with recording(model) as seen:
        xb.audit(model, methods, metrics, [xb.Sample("a", image)], progress=False)
    return len(torch.cat(seen))


def test_no_input_goes_through_the_model_twice():
    image, maps = random_images(1)[0], ["random", "edges", "input"]
    assert passes("faithfulness_correlation", maps, image) == 1 + 20
    assert passes("deletion", maps, image) == 2 + 3 * 19  # the ends are common to all
    sixteen = [(name, {"steps": 16}) for name in ("deletion", "insertion", "lif_mif")]
    assert passes(sixteen, "random", image) == 2 + 2 * 15  # insertion visits least-first deletion's inputs
    image[:, 4:] = 0
    assert passes(sixteen[0], "input", image) == 1 + 4  # the other twelve steps fill black with black


def test_a_model_that_does_not_react_gives_no_correlation():
    model = linear_model()
    model[1].weight.data.zero_()
    table = xb.audit(model, "random", FAITHFULNESS[3:], [xb.Sample("a", random_images(1)[0])], progress=False)
    assert table["status"].tolist() == ["not_applicable"] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": None}, "Pass model="),
        ({"images": None}, "Pass images="),
        ({"metric": "stability"}, "Pass method="),
        ({"targets": [5000] * 3}, "Target 5000"),
        ({"unit": "patch"}, "one of pixel, value or a whole number"),
        ({"fill": "zero"}, "one of black"),
        ({"metric": "faithfulness_correlation", "subset": 256}, "leaves none"),
        ({"metric": "lif_mif", "curves": True}, "Only deletion and insertion"),
        ({"precision": "fp8"}, "one of fp32, bf16"),
    ],
)
def test_bad_input_is_named(arguments, message):
    defaults = {
        "metric": "deletion",
        "maps": torch.rand(3, 16, 16),
        "model": small_cnn(),
        "images": random_images(),
    }
    with pytest.raises(xb.XaibookError, match=message):
        xb.score(**defaults | arguments)
