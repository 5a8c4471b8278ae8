import copy

import pytest
import quantus
import torch
from captum.attr import Saliency
from helpers import linear_model, samples, small_cnn, small_vit

import xaibook as xb
from xaibook.metrics.randomisation import randomised


def scores(model, method, seed=0):
    table = xb.audit(model, method, "randomisation", samples(3), targets="label", seed=seed, progress=False)
    return table["value"].tolist()


@pytest.mark.parametrize("control", ["random", "centre", "edges"])
def test_a_map_that_ignores_the_weights_scores_one(control):
    assert scores(small_cnn(), control) == pytest.approx([1] * 3)


def test_black_pixels_do_not_make_a_product_with_the_image_look_alike():
    wafer = xb.Sample("wafer", (torch.rand(1, 32, 32) < 0.1).float(), 0)
    methods = ["input_x_gradient", "input"]
    table = xb.audit(linear_model(1, 32), methods, "randomisation", [wafer], progress=False)
    assert table["value"].tolist() == [pytest.approx(0, abs=0.3), 1]


def test_it_is_quantus_correlation_between_captums_two_maps():
    model = small_vit()
    twin, expected = randomised(xb.load_model(model), 3), []
    for sample in samples(3):
        image = sample.image[None].requires_grad_()
        maps = [Saliency(each).attribute(image, sample.label).amax(1).flatten() for each in (model, twin)]
        expected.append(quantus.correlation_spearman(*(each.numpy() for each in maps)))

    def captums(model, images, targets):
        return Saliency(model).attribute(images.requires_grad_(), targets).amax(1)

    assert scores(model, captums, seed=3) == pytest.approx(expected, abs=0.005)
    assert max(expected) < 0.5


@pytest.mark.parametrize("network", [small_cnn(), small_vit()], ids=["cnn", "vit"])
def test_nothing_learnt_is_left_in_the_copy_and_the_model_keeps_it_all(network):
    model = xb.load_model(network)
    model.train()(torch.rand(4, 3, 16, 16))  # so that the batch norm has statistics to lose
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight))
    before = copy.deepcopy(network.state_dict())
    after = randomised(model, 0).network.state_dict()
    assert not any(torch.equal(before[name], after[name]) for name in before)
    torch.testing.assert_close(network.state_dict(), before)
    torch.testing.assert_close(randomised(model, 0).network.state_dict(), after)
