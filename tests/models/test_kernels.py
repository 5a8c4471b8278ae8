"""The packed kernels against torch's. The trial is overruled, so that every processor tests the same code."""

import copy

import pytest
import torch
from helpers import random_images, samples, small_cnn, small_vit
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import xaibook as xb
from xaibook.explainers.relevance import RelevanceRules
from xaibook.models import kernels
from xaibook.models.kernels import fast_kernels, onednn_wins
from xaibook.models.model import frozen_eval, make_engine
from xaibook.papers.fact.bcos import BcosConv, BcosLinear

needs_onednn = pytest.mark.skipif(
    not all(kernels._gain(kind, torch.float32, 1) for kind in kernels._TRIALS), reason="no oneDNN operators"
)


@pytest.fixture
def calls(monkeypatch):
    """Sends even tiny layers to oneDNN, and lists the calls that go there."""
    monkeypatch.delenv("XAIBOOK_KERNELS", raising=False)
    monkeypatch.setattr(kernels, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(kernels, "OPERATION_COST", 0)
    monkeypatch.setattr(kernels, "MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(kernels, "_gain", lambda kind, dtype, threads: 2.0 if dtype == torch.float32 else 0.0)
    seen, choose = [], kernels._Weight.layer

    def record(*args):
        if layer := choose(*args):
            seen.append(layer)
        return layer

    monkeypatch.setattr(kernels._Weight, "layer", record)
    return seen


@pytest.fixture
def fresh_trial(monkeypatch):
    monkeypatch.delenv("XAIBOOK_KERNELS", raising=False)
    monkeypatch.setattr(kernels, "_gain", kernels._gain.__wrapped__)


def pixels(channels=8, height=13, width=10):
    return torch.randn(2, channels, height, width).contiguous(memory_format=torch.channels_last)


def output_and_gradient(network, inputs):
    inputs = inputs.clone().requires_grad_()
    output = network(inputs).relu_()
    return output, torch.autograd.grad(output.square().sum(), inputs)[0]


def engine_of(network, precision="fp32"):
    model = xb.load_model(network)
    with frozen_eval(model):
        return make_engine(model, random_images(1), precision)


@needs_onednn
@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize(
    ("side", "stride", "padding"),
    [(1, 1, 0), (3, 1, 1), (3, 1, 0), (2, 1, 3), (1, 2, 0), (3, 2, 1), (7, 2, 3), (4, 4, 0), (2, 3, 1)],
)
def test_a_convolution_and_its_gradient_agree(calls, channels, side, stride, padding):
    layer, inputs = nn.Conv2d(channels, 5, side, stride, padding).requires_grad_(False), pixels(channels)
    with fast_kernels(layer):
        found = output_and_gradient(layer, inputs)
    assert len(calls) == 1
    assert found[0].is_contiguous(memory_format=torch.channels_last)
    assert_close(found, output_and_gradient(layer, inputs))


@needs_onednn
@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: nn.Linear(6, 4), torch.ones(3, 6)),
        (lambda: nn.Linear(6, 4, bias=False), torch.ones(2, 6, 5).mT),
        (lambda: nn.Linear(6, 4), torch.ones(2, 3, 3, 6)),
        (lambda: BcosLinear(6, 4), torch.ones(2, 5, 6)),
        (lambda: BcosConv(8, 4, 3), pixels()),
        (lambda: nn.Conv2d(8, 4, 1), pixels(8, 1, 1)),
    ],
)
def test_other_layers_agree_and_are_packed_once(calls, make, inputs):
    layer, inputs = make().requires_grad_(False), torch.randn_like(inputs)
    context = fast_kernels(layer)
    for batch in (inputs, inputs[:1]):
        with context:
            found = output_and_gradient(layer, batch)
        assert_close(found, output_and_gradient(layer, batch))
    assert calls == [calls[0]] * 2


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"groups": 2}, pixels()),
        ({"dilation": 2}, pixels()),
        ({"padding": "same"}, pixels()),
        ({"stride": (1, 2)}, pixels()),
        ({"kernel_size": (1, 3)}, pixels()),
        ({"dtype": torch.float64}, pixels().double()),
        ({}, pixels().contiguous()),
        ({}, pixels()[0]),
    ],
)
def test_other_convolutions_keep_torchs_kernel(calls, options, inputs):
    layer = nn.Conv2d(8, 4, **{"kernel_size": 3} | options).requires_grad_(False)
    with fast_kernels(layer):
        found = output_and_gradient(layer, inputs)
    assert not calls
    assert_close(found, output_and_gradient(layer, inputs), atol=0, rtol=0)


@needs_onednn
def test_a_head_trains_as_before_and_no_stale_weight_is_used(calls):
    def train(network, context):
        optimiser, inputs = torch.optim.SGD(network[2].parameters(), 0.1), random_images(4, 2).flatten(1)
        with context:
            for _ in range(3):
                optimiser.zero_grad()
                network(inputs).square().mean().backward()
                optimiser.step()
                with torch.no_grad():
                    network(inputs)
                    network[0].weight.mul_(0.5)
                    output = network(inputs)
        return output

    network = nn.Sequential(nn.Linear(12, 8).requires_grad_(False), nn.Tanh(), nn.Linear(8, 2))
    expected = train(copy.deepcopy(network), torch.enable_grad())
    assert_close(train(network, fast_kernels(network)), expected)
    assert calls


@needs_onednn
def test_a_second_derivative_is_right(calls):
    network = nn.Sequential(nn.Conv2d(8, 4, 3), nn.Tanh(), nn.Linear(8, 2), nn.Tanh()).requires_grad_(False)
    inputs = pixels().requires_grad_()

    def curvature():
        (slope,) = torch.autograd.grad(network(inputs).sum(), inputs, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), inputs)

    with fast_kernels(network):
        found = curvature()
    assert len(calls) == 2
    assert_close(found, curvature())


@needs_onednn
@pytest.mark.parametrize("method", ["saliency", "grad_cam", "rollout", "bicam", "ag_cam"])
def test_a_vits_maps_use_the_kernels_and_do_not_change(calls, monkeypatch, method):
    network, images = small_vit(), random_images(16)
    maps = xb.explain(network, images, method)
    assert len(calls) == 13 * (1 + 4)  # its linear layers, for the probe and for four batches
    monkeypatch.setenv("XAIBOOK_KERNELS", "plain")
    assert_close(maps, xb.explain(network, images, method), atol=1e-4 * maps.abs().max(), rtol=0)
    assert len(calls) == 13 * (1 + 4)


@needs_onednn
@pytest.mark.parametrize("method", ["attn_lrp", "chefer_lrp"])
def test_relevance_methods_see_the_usual_operations(calls, method):
    network, images = small_vit(), random_images(16)
    maps = xb.explain(network, images, method)
    assert len(calls) == 13  # the probe alone
    assert_close(maps[:4], xb.explain(network, images[:4], method), atol=0, rtol=0)


def test_rules_around_the_context_still_apply(calls):
    layer, inputs = nn.Linear(6, 4).requires_grad_(False), torch.randn(3, 6, requires_grad=True)
    with RelevanceRules():
        expected = layer(inputs)
        with fast_kernels(layer):
            found = layer(inputs)
    assert_close(*(torch.autograd.grad(output.sum(), inputs) for output in (found, expected)))


@needs_onednn
def test_a_maps_memory_does_not_depend_on_the_kernels(calls, monkeypatch):
    def megabytes():
        return xb.audit(small_cnn(), "saliency", "megabytes", samples(1), progress=False)["value"].item()

    found = megabytes()
    assert calls
    monkeypatch.setenv("XAIBOOK_KERNELS", "plain")
    assert found == megabytes() > 0


@needs_onednn
def test_a_plain_engine_keeps_the_folds_and_the_precision(calls):
    plain = engine_of(small_cnn(), "bf16").plain()
    calls.clear()
    plain.precise(random_images())
    assert not calls
    assert plain.precise.channels_last
    assert plain.fast.autocast == torch.bfloat16


@needs_onednn
@pytest.mark.parametrize("fault", [lambda *_: 1 / 0, lambda self, x, bias=None: self.plain_forward(x)])
@pytest.mark.parametrize("make", [small_vit, small_cnn])
def test_a_kernel_that_fails_or_moves_the_logits_is_not_used(calls, monkeypatch, fault, make):
    assert engine_of(make()).fast.kernels is not None
    monkeypatch.setattr(kernels.PackedLinear, "forward", fault)
    found = engine_of(make()).fast
    assert found.kernels is None
    assert found.channels_last == (make is small_cnn)


@needs_onednn
@pytest.mark.parametrize(("packed_seconds", "wins"), [(0.5, True), (0.95, False), (2, False)])
def test_the_trial_takes_onednn_only_for_a_clear_gain(fresh_trial, monkeypatch, packed_seconds, wins):
    monkeypatch.setattr(
        kernels, "_seconds", lambda work: 1 if "plain" in work.args[0].__name__ else packed_seconds
    )
    assert onednn_wins("linear", torch.float32) == wins


def test_the_context_is_empty_where_most_weights_would_not_gain(calls, monkeypatch):
    monkeypatch.setattr(kernels, "_gain", lambda kind, dtype, threads: 0.9 if kind == "linear" else 2.0)
    assert isinstance(fast_kernels(small_cnn()), kernels.FastKernels)
    assert not isinstance(fast_kernels(small_vit()), kernels.FastKernels)


@needs_onednn
def test_a_network_of_small_layers_keeps_torchs_kernels(calls, monkeypatch):
    monkeypatch.setattr(kernels, "OPERATION_COST", 2**20)
    assert engine_of(small_vit()).fast.kernels is None
    assert calls


def test_the_trial_refuses_missing_or_wrong_operators_and_draws_nothing(fresh_trial, monkeypatch):
    monkeypatch.setattr(kernels, "_seconds", lambda work: 9 if "plain" in work.args[0].__name__ else 1)
    monkeypatch.setattr(kernels.PackedLinear, "backward", lambda self, gradient, shape: gradient)
    state = torch.get_rng_state()
    assert not onednn_wins("linear", torch.float32)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert not onednn_wins("spatial", torch.float32)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("make", [small_vit, small_cnn])
def test_bf16_weights_are_cast_once_and_give_autocasts_result(calls, make):
    network = make().requires_grad_(False)
    found = engine_of(network, "bf16")
    expected = output_and_gradient(found.plain().fast, random_images())
    assert_close(output_and_gradient(found.fast, random_images()), expected, atol=0, rtol=0)
    held = [weight.casts[torch.bfloat16] for weight in found.fast.kernels.weights.values()]
    found.fast(random_images())
    again = [weight.casts[torch.bfloat16] for weight in found.fast.kernels.weights.values()]
    assert held
    assert list(map(id, held)) == list(map(id, again))
    assert {weight.dtype for weight in network.parameters()} == {torch.float32}


@pytest.mark.parametrize("make", [small_vit, small_cnn])
def test_packed_bf16_by_imitation(calls, monkeypatch, make):
    """Few processors have these kernels. The stand-ins refuse mixed types, as oneDNN does."""

    def strict(function):
        def product(inputs, weight, bias, *rest):
            assert {inputs.dtype, weight.dtype, weight.dtype if bias is None else bias.dtype} == {
                weight.dtype
            }
            return function(inputs, weight, bias, *rest)

        return staticmethod(product)

    class Operators:
        _reorder_linear_weight = _reorder_convolution_weight = staticmethod(lambda weight, *_: weight)
        _linear_pointwise = strict(lambda *args: functional.linear(*args[:3]))
        _convolution_pointwise = strict(
            lambda x, w, b, pad, stride, *_: functional.conv2d(x, w, b, stride, pad)
        )

    monkeypatch.setattr(torch.ops, "mkldnn", Operators)
    monkeypatch.setattr(kernels, "_gain", lambda *_: 2.0)
    found = engine_of(make().requires_grad_(False), "bf16")
    calls.clear()
    logits, gradient = output_and_gradient(found.fast, random_images())
    assert {layer.weight.dtype for layer in calls} == {torch.bfloat16}
    expected = output_and_gradient(found.plain().fast, random_images())
    assert (logits - expected[0]).norm() <= 0.02 * logits.norm()
    assert (gradient - expected[1]).norm() < 0.05 * gradient.norm()
