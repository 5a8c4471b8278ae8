"""The metrics that explain again, and Quantus's as plug-ins."""

from unittest import mock

import numpy as np
import pytest
import quantus
import torch
from helpers import corner_mask, linear_model, random_images, recording, samples, small_cnn, small_vit

import xaibook as xb
from xaibook.models.model import Model

IMAGES = random_images()


def score(metric, method, model=None, images=IMAGES, **settings):
    return xb.score(
        metric, images[:, 0], model=model or small_vit(), images=images, method=method, **settings
    )


def test_a_map_that_ignores_the_image_is_perfectly_robust():
    for method in ("centre", "saliency"):
        assert score("max_sensitivity", method, linear_model()).tolist() == [0] * 3
        assert score("stability", method, linear_model()).tolist() == pytest.approx([1] * 3)


def test_the_inputs_own_sensitivity_is_the_size_of_the_noise():
    # Each pixel's sum moves by three U(-r, r) draws, whose sd is r; r is 0.2 times the model's sd.
    model, grey = Model(linear_model(side=128), "named", [0.0], [0.5]), torch.full((1, 3, 128, 128), 0.5)
    grey[0, 0, 0, 0] = 0.6
    assert score("max_sensitivity", "input", model, grey).item() == pytest.approx(0.1 / 1.5, rel=0.02)


def test_a_random_map_draws_anew_for_each_copy():
    model, image = linear_model(side=128), random_images(1, 128)
    assert score("stability", "random", model, image).item() == pytest.approx(3 / 4, abs=0.01)
    assert score("max_sensitivity", "random", model, image).item() == pytest.approx(0.5**0.5, abs=0.02)


def test_stability_shifts_by_whole_pixels_and_can_skip_the_background():
    model, image = linear_model(), torch.zeros(1, 3, 16, 16)
    image[..., 4:12, 4:12] = 1
    still = {"rotation": 0, "noise": 0, "samples": 8}
    with recording(model) as seen:
        found = score("stability", lambda m, x, t: m(x).sum() * 0 + x, model, image, **still).item()
    copies = [each for each in torch.cat(seen) if not torch.equal(each, image[0])]
    assert all(each.sum() == 3 * 64 for each in copies)
    overlaps = [(each * image[0]).sum().item() / 192 for each in copies] + [1] * (8 - len(copies))
    assert 25 / 64 <= found == pytest.approx(np.mean(overlaps))
    inside = score("stability", "input", model, image, pixels="nonzero", **still).item()
    assert inside == pytest.approx(np.sqrt(overlaps).mean())


def test_max_sensitivity_equals_quantus_on_the_same_noise():
    model, image = small_vit(), random_images(1)
    with recording(model) as seen:
        found = score("max_sensitivity", "saliency", model, image, targets=1).item()
    noise = [(each - image[0]).reshape(1, -1).detach().numpy() for each in seen[-1]]
    assert 0.19 < np.abs(noise).max() <= 0.2001

    def explain(model, inputs, targets, **_):
        return xb.explain(model, torch.tensor(inputs).float(), "saliency", targets)[:, None].numpy()

    with mock.patch("numpy.random.uniform", side_effect=noise):
        theirs = quantus.MaxSensitivity(nr_samples=3, disable_warnings=True)
        (expected,) = theirs(
            model, image.numpy(), np.array([1]), None, channel_first=True, explain_func=explain
        )
    assert found == pytest.approx(expected, rel=1e-4)


def test_a_rescaled_map_cannot_distort_the_sensitivity():
    options = {"model": small_vit(), "images": IMAGES, "method": ("smoothgrad", {"samples": 2})}
    assert torch.equal(
        *(xb.score("max_sensitivity", IMAGES[:, 0] * factor, **options) for factor in (1, 100))
    )


def test_methods_share_the_copies_and_their_passes():
    model = small_vit()
    with recording(model) as seen:
        xb.audit(
            model,
            ["saliency", "input_x_gradient"],
            ["max_sensitivity", "stability"],
            samples(1),
            progress=False,
        )
    assert len(torch.cat(seen)) == 1 + 3 + 5


def test_seconds_times_one_map_with_no_shared_pass(monkeypatch):
    model = small_vit()
    with recording(model) as seen:
        monkeypatch.setattr("xaibook.metrics.cost.time", mock.Mock(perf_counter=lambda: len(torch.cat(seen))))
        methods = ["saliency", "input_x_gradient", "smoothgrad", "vargrad", "centre"]
        table = xb.audit(model, methods, "seconds", samples(2), progress=False)
    assert table["value"].tolist() == [1, 1, 20, 20, 0] * 2  # on a clock that counts the model's inputs
    assert len(torch.cat(seen)) == 2 * (1 + 2 + 40)  # a map of many passes is made once, for its time too
    assert all("batches of 4" in detail for detail in table["detail"])


def test_quantus_metrics_plug_in_one_image_at_a_time():
    maps = torch.rand(3, 16, 16) * torch.tensor([1, 1e-6, 0]).view(3, 1, 1)
    masks = [corner_mask()] * 3
    for theirs, ours in ((quantus.Sparseness, "sparseness"), (quantus.AttributionLocalisation(), "ebpg")):
        expected = xb.score(ours, maps, masks=masks).tolist()
        assert xb.score(theirs, maps, masks=masks).tolist() == pytest.approx(expected, abs=1e-5, nan_ok=True)
    with pytest.raises(xb.XaibookError, match="one number for each map"):
        xb.score(quantus.PixelFlipping, maps, model=small_cnn(), images=IMAGES, features_in_step=128)


def test_quantus_metrics_that_explain_again_in_an_audit():
    randomisation = quantus.MPRT(return_average_correlation=True, disable_warnings=True)
    metrics = [(quantus.AvgSensitivity, {"nr_samples": 2}), ("MPRT", randomisation)]
    model = small_vit()
    tables = [
        xb.audit(model, ["saliency", "centre"], metrics, data, progress=False)
        for data in (samples(2), samples(2)[1:])
    ]
    assert set(tables[0]["status"]) == {"ok"}, tables[0]["detail"].tolist()
    sensitive, changed, still, same = tables[1]["value"]
    assert (sensitive > 0, changed < 0.99, still, same) == (True, True, 0, pytest.approx(1))
    assert tables[0]["value"][4:].tolist() == pytest.approx(tables[1]["value"].tolist(), abs=1e-4)
    assert torch.equal(model(IMAGES), small_vit()(IMAGES))
