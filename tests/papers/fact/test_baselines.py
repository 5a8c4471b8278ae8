"""CRP, CRAFT and the rival rankings, against closed forms and other libraries."""

import numpy as np
import pytest
import timm
import torch
from bcos_helpers import small_fact
from helpers import random_images, small_cnn
from sklearn.decomposition import non_negative_factorization
from torch.nn import functional

import xaibook as xb
from xaibook.papers.fact.baselines import Craft, Crp, crops, saliency, sobol, total_indices


def small_resnet():
    network = timm.create_model(
        "test_resnet", block=timm.models.resnet.BasicBlock, stem_type="", avg_down=False
    )
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.uniform_(0.5, 1.5)
            layer.bias.data.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 1.5)
    return xb.load_model(network.double().eval().requires_grad_(False))


def test_crp_equals_relevance_handed_back_layer_by_layer():
    model, image = small_resnet(), random_images(1, 64)[0].double()
    network, tape = model.network, []

    def through(function, x):
        """The rule that shares the outputs' relevance among x, in proportion to their parts of each."""
        z, pull = torch.func.vjp(function, x)
        return lambda relevance: x * pull((relevance / z).nan_to_num(0, 0, 0))[0]

    def z_plus(conv, norm, x):
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        weight, bias = conv.weight * scale[:, None, None, None], norm.bias - scale * norm.running_mean
        return through(
            lambda x: functional.conv2d(x, weight.relu(), bias.relu(), conv.stride, conv.padding), x
        )

    start = network.bn1(network.conv1(image[None])).relu()
    x = network.maxpool(start)
    for block in (getattr(network, f"layer{i}")[0] for i in range(1, 5)):
        hidden = block.bn1(block.conv1(x)).relu()
        parts = block.bn2(block.conv2(hidden)), block.downsample(x) if block.downsample else x
        tape.append((block, x, hidden, parts))
        x = sum(parts).relu()
    concept = int(x.sum((0, 2, 3)).argmax())
    relevance = x * (torch.arange(x.shape[1]) == concept)[:, None, None]
    for block, before, hidden, parts in reversed(tape):
        main, skip = (relevance * part / sum(parts) for part in parts)
        main = z_plus(block.conv1, block.bn1, before)(z_plus(block.conv2, block.bn2, hidden)(main))
        relevance = main + (z_plus(*block.downsample, before)(skip) if block.downsample else skip)
    relevance = through(network.maxpool, start)(relevance).sum(1, keepdim=True)
    box = torch.ones(1, 1, 7, 7).double()
    flat = through(lambda x: functional.conv2d(x, box, stride=2, padding=3), torch.ones_like(image[None, :1]))

    crp = Crp(model)
    torch.testing.assert_close(crp.activations(image[None]), x.sum((2, 3)))
    torch.testing.assert_close(crp.batch_maps(image[None], [[0, concept]])[0][1], flat(relevance)[0, 0])
    assert flat(relevance).abs().sum() > 0.01


def test_crafts_crops_and_codes():
    image = torch.rand(3, 224, 224)
    assert len(crops(image)) == 16
    enlarged = functional.interpolate(image[None, :, 51:115, 102:166], 224, mode="bilinear")
    torch.testing.assert_close(crops(image)[6], enlarged[0])

    model, images = small_resnet(), random_images(3, 64).double()
    craft = Craft(model, images[:2], 3)
    vectors = model.network.forward_features(images[2:])[0].flatten(1).T.numpy()
    solved = non_negative_factorization(vectors, H=craft.directions, update_H=False, tol=1e-12, max_iter=9999)
    assert np.allclose(craft.codes(images[2:])[0].flatten(1).T, solved[0], atol=1e-5)
    maps = craft.batch_maps(images[2:], [[2]])[0]
    torch.testing.assert_close(maps.mean() * 4, craft.activations(images[2:])[0, 2])


def test_a_deep_stem_keeps_the_norm_that_cannot_be_fused():
    network = timm.create_model("test_resnet").eval()
    network.bn1.bias.data.fill_(1)
    craft = Craft(xb.load_model(network), random_images(1, 32), 1)
    images = random_images(2, 32)
    torch.testing.assert_close(craft.stages(images), network.forward_features(images))


def test_crp_needs_a_resnet():
    with pytest.raises(xb.XaibookError, match="need a ResNet"):
        Crp(xb.load_model(small_cnn()))


def test_total_indices_of_ishigamis_function():
    def ishigami(unit):
        a, b, c = (torch.pi * (2 * unit - 1)).T
        return a.sin() + 7 * b.sin() ** 2 + 0.1 * c**4 * a.sin()

    assert total_indices(ishigami, 3, 8192, 0).tolist() == pytest.approx([0.5576, 0.4424, 0.2437], abs=0.01)


def test_under_a_linear_head_the_rival_rankings_have_closed_forms():
    model = small_fact("late")
    codes = model.codes(random_images(1).double())
    shares = model.contributions(codes, [1])[0]
    assert (shares == 0).any()
    expected = shares.square() / shares.square().sum()
    torch.testing.assert_close(sobol(model, codes[0], 1, 512, 0), expected, atol=0.03, rtol=0)
    slopes = model.dictionary.decoder @ model.back[0][2].weight[1]
    torch.testing.assert_close(saliency(model, codes[0], 1), slopes.abs())
