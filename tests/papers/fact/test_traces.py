"""The identities I1 to I4, each with a control that must break it."""

import bcos
import pytest
import torch
from bcos_helpers import small_bcos, small_fact
from helpers import random_images
from torch import nn

import xaibook as xb
from xaibook.papers.fact import bcos_zoo
from xaibook.papers.fact.autoencoder import Dictionary
from xaibook.papers.fact.bcos import explanation_mode, six_channels
from xaibook.papers.fact.pictures import DIMMED, spotlight
from xaibook.papers.fact.traces import colour_picture

TARGET = 2


class Shift(nn.Module):
    def forward(self, x):
        return x + 0.1


def errors(model, image, concepts=None):
    """The relative error of each identity."""
    codes = model.codes(image[None])
    logit, strengths = model.logits(codes)[0, TARGET], codes.sum((0, 2, 3))
    shares = model.contributions(codes, [TARGET])[0]
    concepts = strengths.topk(concepts or len(strengths)).indices.tolist()
    with explanation_mode(model):
        pixels = six_channels(image[None]).requires_grad_()
        features = model.front(pixels)
        whole = model.logits(features if model.dictionary is None else model.dictionary.encode(features))
        logit_map = (torch.autograd.grad(whole[0, TARGET], pixels)[0] * pixels).sum((0, 1))
    share_maps = model.maps(image, concepts, TARGET)
    pairs = {
        "I1": (shares.sum(), logit),
        "I2": (model.maps(image, concepts).sum((1, 2)), strengths[concepts]),
        "I3": (logit_map.sum(), logit),
        "I4": (share_maps.sum((1, 2)), shares[concepts]),
        "I4, maps": (share_maps.sum(0), logit_map),
    }
    return {name: ((found - true).norm() / true.norm()).item() for name, (found, true) in pairs.items()}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float, 1e-4), (torch.double, 1e-10)])
@pytest.mark.parametrize("layer", ["early", "late"])
@pytest.mark.parametrize("channels", [False, True])
def test_the_contributions_are_complete(layer, channels, dtype, tolerance):
    model = xb.Fact(small_bcos(), layer).to(dtype) if channels else small_fact(layer, dtype)
    found = errors(model, random_images(1)[0].to(dtype))
    assert all(error < tolerance for error in found.values()), found


@pytest.mark.parametrize(("part", "broken"), [("front", {"I2", "I3", "I4"}), ("back", {"I1", "I3"})])
def test_a_bias_breaks_the_sums_that_pass_through_it(part, broken):
    model = small_fact()
    setattr(model, part, nn.Sequential(Shift(), getattr(model, part)))
    found = errors(model, random_images(1)[0].double())
    assert {name for name, error in found.items() if error > 1e-3} == broken


def test_the_maps_are_not_the_ordinary_gradients():
    model, image = small_fact(), random_images(1)[0].double()
    pixels = six_channels(image[None]).requires_grad_()
    strengths = model.dictionary.encode(model.front(pixels)).sum((0, 2, 3))
    ordinary = (torch.autograd.grad(strengths.max(), pixels)[0] * pixels).sum(1)
    assert ordinary.sum().item() == pytest.approx(strengths.max().item(), rel=1e-4)
    assert (model.maps(image, [int(strengths.argmax())]) - ordinary).norm() > 0.3 * ordinary.norm()


def test_a_vits_pixels_add_up_to_a_concept_only_without_its_position_code():
    network = bcos_zoo.load_bcos("bcos_vitc_s", pretrained=False).double()
    dictionary, image = Dictionary(384, 32, 4).double(), random_images(1, 32)[0].double()
    found = errors(xb.Fact(network, "encoder_4", dictionary), image, 1)
    assert found["I1"] < 1e-10
    assert found["I2"] > 0.1
    network.stages.positions = nn.Identity()
    found = errors(xb.Fact(network, "encoder_4", dictionary), image, 1)
    assert max(found[name] for name in ("I1", "I2", "I3", "I4")) < 1e-10


@pytest.mark.parametrize("layer", ["early", "late"])
def test_an_edit_keeps_i1_and_is_linear_only_at_the_last_layer(layer):
    model, images = small_fact(layer), random_images(1).double()
    codes, factors = model.codes(images), torch.ones(24).double()
    assert torch.equal(model(images, factors), model(images))
    shares = model.contributions(codes, [TARGET])[0]
    factors[concept := shares.abs().argmax()] = 3
    edited = model(images, factors)[0, TARGET]
    torch.testing.assert_close(model.contributions(codes * factors[:, None, None], [TARGET]).sum(), edited)
    surprise = (edited - model(images)[0, TARGET]) / (2 * shares[concept]) - 1
    assert (surprise.abs() < 1e-10) == (layer == "late")


def test_the_colour_picture_is_the_bcos_packages_on_white():
    image, weights = random_images(1)[0], torch.randn(6, 16, 16)
    theirs = torch.from_numpy(bcos.gradient_to_image(six_channels(image[None])[0], weights, smooth=3))
    expected = theirs[..., :3] * theirs[..., 3:] + 1 - theirs[..., 3:]
    torch.testing.assert_close(colour_picture(image, weights), expected.permute(2, 0, 1))
    assert (colour_picture(image, 0 * weights) == 1).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, images: xb.Fact(small_bcos(), "erly"), "Did you mean 'early'"),
        (lambda model, images: xb.Fact(small_bcos(), "head"), "Choose from: early, late"),
        (lambda model, images: xb.Fact(small_bcos(), "late", model.dictionary)(images.float()), "8 channels"),
        (lambda model, images: xb.Fact(nn.Flatten(), "late"), "needs a B-cos network"),
        (lambda model, images: model(images[:, :1]), "colour images"),
        (lambda model, images: model(images, -torch.ones(24)), "0 or more"),
        (lambda model, images: model(images, torch.ones(3)), "each of the 24"),
        (lambda model, images: model.maps(images[0], [24]), "from 0 to 23"),
        (lambda model, images: model.maps(images[0], [0], 5), "from 0 to 4"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(xb.XaibookError, match=message):
        call(small_fact(), random_images(1).double())


def test_earlier_concepts_add_up_to_a_later_ones_activation():
    network, images = small_bcos(), random_images(2).double()
    early = xb.Fact(network, "early", Dictionary(8, 24, 3)).double().requires_grad_(False)
    late = xb.Fact(network, "late", Dictionary(12, 30, 3)).double().requires_grad_(False)
    codes = early.codes(images)
    activations = late.dictionary.encode(network.stages.late(early.dictionary.decode(codes))).sum((2, 3))
    strongest, concepts = activations.max(1)
    torch.testing.assert_close(early.towards(late).contributions(codes, concepts).sum(1), strongest)
    assert early(images).shape == (2, 5)  # it is still a classifier
    with pytest.raises(xb.XaibookError, match="at a later layer"):
        late.towards(early)


def test_a_spotlight_keeps_the_image_where_the_map_is_high(monkeypatch):
    heatmap = torch.zeros(1, 40, 40)
    heatmap[:, :, :20] = 3
    monkeypatch.setattr(xb.Fact, "maps", lambda *_: heatmap)
    lit = spotlight(small_fact(), torch.ones(3, 40, 40), 0)
    assert (lit[0, 20, 5], lit[0, 20, 35]) == pytest.approx((1, DIMMED))
