from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest
import torch
from captum.attr import LRP
from captum.attr._utils.lrp_rules import GammaRule
from helpers import random_images, small_vit
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import xaibook as xb
from xaibook.explainers.relevance import RelevanceRules
from xaibook.papers.transfer.families import FamilyName, small

IMAGES = random_images(2, 64).double()
every_family = pytest.mark.parametrize("family", get_args(FamilyName))
both_variants = pytest.mark.parametrize("variant", ["attn", "cp"])


def network_of(family, biased=True):
    """With every weight moved off its first value, at which many are 0 or 1."""
    network = small(3, 10, 64, family=family).double().eval().requires_grad_(False)
    for name, weight in network.named_parameters():
        weight.add_(0.1 * torch.randn_like(weight))
        if not biased and name.endswith(("bias", "pos_embed", "cls_token")):
            weight.zero_()
    return network


def gradient(network):
    images = IMAGES.clone().requires_grad_()
    return torch.autograd.grad(network(images)[:, 0].sum(), images)[0]


def relevance(function, *inputs, weights=1, **options):
    """The output, and each input's relevance when the output's is its value times `weights`."""
    inputs = [each.clone().requires_grad_() for each in inputs]
    with RelevanceRules(**options):
        output = function(*inputs)
    slopes = torch.autograd.grad((output * weights).sum(), inputs, materialize_grads=True)
    return output.detach(), *(each.detach() * slope for each, slope in zip(inputs, slopes, strict=True))


@every_family
@both_variants
def test_logits_are_unchanged_and_ordinary_gradients_are_intact_afterwards(family, variant):
    network = network_of(family)
    before, logits = gradient(network), network(IMAGES.clone().requires_grad_())
    with RelevanceRules(variant=variant):
        assert torch.equal(network(IMAGES.clone().requires_grad_()), logits)
        assert not torch.allclose(gradient(network), before)
    assert torch.equal(gradient(network), before)


def test_an_error_and_another_thread_leave_gradients_ordinary():
    network = network_of("vit")
    before = gradient(network)
    with pytest.raises(ZeroDivisionError), RelevanceRules(), ThreadPoolExecutor(1) as other:
        elsewhere = other.submit(gradient, network).result()
        _ = 1 / 0
    assert_close(elsewhere, before)
    assert torch.equal(gradient(network), before)


@every_family
@pytest.mark.parametrize("gamma", [0, 0.25])
def test_cp_lrp_conserves_the_logit_of_a_network_without_biases(family, gamma):
    network = network_of(family, biased=False)
    maps = xb.explain(network, IMAGES, "attn_lrp", [3, 7], variant="cp", gamma=gamma)
    assert_close(maps.sum((1, 2)), network(IMAGES)[[0, 1], [3, 7]], rtol=1e-6, atol=0)


@pytest.mark.parametrize(("family", "conserves"), [("efficientvit", True), ("resnet", True), ("vit", False)])
def test_attn_lrp_conserves_it_unless_there_is_a_softmax(family, conserves):
    network = network_of(family, biased=False)
    maps = xb.explain(network, IMAGES, "attn_lrp")
    assert torch.allclose(maps.sum((1, 2)), network(IMAGES).amax(1), rtol=1e-6, atol=0) == conserves


@pytest.mark.parametrize("family", ["vit", "swin", "pvt", "maxvit"])
@both_variants
def test_fused_attention_follows_the_rules_of_its_parts(family, variant):
    network, maps = network_of(family), []
    for fused in (True, False):
        attentions = [each for each in network.modules() if hasattr(each, "fused_attn")]
        for each in attentions:
            each.fused_attn = fused
        maps.append(xb.explain(network, IMAGES, "attn_lrp", variant=variant))
    assert attentions
    assert_close(*maps)


def test_attention_follows_the_papers_equations():
    """Achtibat et al.'s equations 13, for softmax, and 15, for a matrix product."""
    q, k, v, weights = torch.randn(4, 5, 3, dtype=torch.float64)
    output, *found = relevance(F.scaled_dot_product_attention, q, k, v, weights=weights)

    def product(left, right, above):
        shares = left[:, :, None] * right * (above / (2 * left @ right))[:, None]
        return shares.sum(2), shares.sum(0)

    scores = q @ k.T / 3**0.5
    attention = scores.softmax(1)
    of_attention, of_v = product(attention, v, output * weights)
    of_q, of_k = product(q, k.T, scores * (of_attention - attention * of_attention.sum(1, keepdim=True)))
    assert_close(found, [of_q, of_k.T, of_v])


@given(st.integers(0, 999), st.floats(0.01, 4))
def test_the_gamma_rule_favours_contributions_with_the_outputs_sign(seed, gamma):
    draws = torch.Generator().manual_seed(seed)
    x, weight, bias = (torch.randn(*shape, generator=draws).double() for shape in ([6], [4, 6], [4]))
    output, found = relevance(lambda x: F.linear(x, weight, bias=bias), x, gamma=gamma)
    parts = torch.cat([weight * x, bias[:, None]], 1)
    parts = parts * (1 + gamma * (parts * output[:, None] > 0).double())
    assert_close(found, (output / parts.sum(1)) @ parts[:, :-1])


def test_on_a_relu_network_it_is_captums_lrp():
    layers = nn.Conv2d(3, 6, 3, 2, bias=False), nn.ReLU(), nn.Conv2d(6, 5, 31, bias=False)

    class Network(nn.Sequential):
        def forward(self, images):
            return super().forward(images).flatten(1)

    network = Network(*layers).double()
    targets = network(IMAGES).argmax(1)
    assert (network(IMAGES).amax(1) > 0).all()  # Captum's rule is the one for positive outputs
    ours = xb.explain(network, IMAGES, "attn_lrp")
    for layer in layers[::2]:
        layer.rule = GammaRule(0.25)
    assert_close(ours, LRP(network).attribute(IMAGES.clone().requires_grad_(), targets).sum(1).detach())


@pytest.mark.parametrize("activation", [F.gelu, F.silu, F.hardswish, torch.tanh, nn.SiLU(inplace=True)])
def test_an_activation_hands_its_relevance_on_whole(activation):
    output, found = relevance(lambda x: activation(x.clone()), torch.linspace(-4, 4, 9))
    assert_close(found, output)


def test_a_change_in_place_follows_the_same_rule():
    def in_place(x, y):
        result = x.clone()
        result.mul_(y)
        return result

    inputs = torch.randn(2, 5)
    assert_close(relevance(in_place, *inputs), (inputs.prod(0), *[inputs.prod(0) / 2] * 2))


def test_the_normalisation_is_part_of_the_input():
    model = xb.load_model("test_vit", pretrained=False)
    images = random_images(1, 160)
    bare = xb.explain(model.network, (images - model.mean) / model.std, "attn_lrp")
    assert_close(xb.explain(model, images, "attn_lrp"), bare)


def test_an_operation_without_a_rule_is_named():
    network = small_vit()
    network.blocks[0] = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    sample = xb.Sample("a", random_images(1)[0])
    (row,) = xb.audit(network, "attn_lrp", "sparseness", [sample], progress=False).itertuples()
    assert row.status == "not_applicable"
    assert "multi_head_attention_forward" in row.detail
