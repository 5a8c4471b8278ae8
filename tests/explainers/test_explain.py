import copy
import random

import numpy as np
import pytest
import torch
from captum.attr import DeepLift
from helpers import FEW_PASSES, NEED_A_VIT, linear_model, random_images, shapley_vit, small_cnn, small_vit
from torch import nn
from torch.testing import assert_close

import xaibook as xb
from xaibook.explainers.catalog import CONTROLS, METHODS

every_method = pytest.mark.parametrize("method", METHODS)


def model_for(method):
    if method == "vit_shapley":
        return shapley_vit()
    return small_vit() if method in NEED_A_VIT else small_cnn()


def explain(model, images, method, **options):
    return xb.explain(model, images, method, **FEW_PASSES.get(method, {}), **options)


def state_of(model):
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
    return {
        "weights": {name: value.tolist() for name, value in model.state_dict().items()},
        "gradients": [
            (w.requires_grad, None if w.grad is None else w.grad.tolist()) for w in model.parameters()
        ],
        "modules": [
            (m.training, getattr(m, "fused_attn", None), [len(getattr(m, each)) for each in hooks])
            for m in model.modules()
        ],
    }


@every_method
def test_a_map_depends_on_its_image_alone(method):
    model, images = model_for(method), random_images(5)
    maps = explain(model, images, method, batch_size=5)
    assert maps.shape == (5, 16, 16)
    assert (maps.std((1, 2)) > 0).all()
    for batch_size in (1, 2):
        assert_close(
            explain(model, images.flip(0), method, batch_size=batch_size).flip(0), maps, atol=1e-4, rtol=1e-4
        )


@every_method
def test_the_model_the_images_and_the_generators_are_left_as_found(method):
    model, images = model_for(method), random_images()
    expected = explain(model, images, method)
    model.train()
    list(model.children())[1].eval()
    first, second, *_ = model.parameters()
    first.requires_grad_(False)
    second.grad = torch.ones_like(second)

    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, draws = state_of(model), generators()
    assert_close(explain(model, images, method), expected)
    assert state_of(model) == before
    assert generators() == draws
    assert torch.equal(images, random_images())
    assert not images.requires_grad


@pytest.mark.parametrize("method", ["rollout", "grad_cam", "saliency"])
def test_the_model_is_restored_after_an_error(method):
    model = small_vit().train()
    before = state_of(model)
    with pytest.raises(xb.XaibookError, match="Target 9"):
        explain(model, random_images(), method, targets=9)
    with model.head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        explain(model, random_images(), method, targets=0)
    assert state_of(model) == before


@every_method
def test_autograd_state_is_not_hidden_input(method):
    model = model_for(method)
    expected = explain(model, random_images(), method)
    assert_close(explain(copy.deepcopy(model).requires_grad_(False), random_images(), method), expected)
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert_close(explain(model, random_images(), method), expected)


@pytest.mark.parametrize("method", ["smoothgrad", "vargrad", "gradient_shap", "rise", "lime", "random"])
def test_draws_follow_the_seed_and_the_id(method):
    image = random_images(1)
    maps = [
        explain(small_cnn(), image, method, seed=seed, ids=[name])
        for seed, name in [(0, "a"), (1, "a"), (0, "b")]
    ]
    assert not torch.equal(maps[0], maps[1])
    assert not torch.equal(maps[0], maps[2])


@pytest.mark.parametrize("control", CONTROLS)
def test_a_control_never_runs_the_model(control):
    assert_close(
        xb.explain(nn.Module(), random_images(), control), xb.explain(None, random_images(), control)
    )


@pytest.mark.parametrize("method", [name for name, entry in METHODS.items() if entry.costly])
def test_no_pass_exceeds_the_batch_size(method):
    model, sizes = small_cnn(), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    explain(model, random_images(), method, batch_size=2)
    assert max(sizes) == 2


def test_targets_default_to_the_prediction():
    model, images = linear_model(), random_images(8) - 0.5
    predicted = model(images).argmax(1)
    assert len(predicted.unique()) > 1
    assert_close(xb.explain(model, images, "saliency"), xb.explain(model, images, "saliency", predicted))


def test_the_layout_of_the_input_is_declared():
    model = nn.Sequential(nn.Conv2d(512, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    for method in ("saliency", "grad_cam", "edges"):
        assert xb.explain(model, torch.rand(1, 512, 8, 8), method).shape == (1, 8, 8)


def test_images_need_not_be_square():
    images = torch.rand(2, 3, 16, 24)
    for method in METHODS.keys() - {"vit_shapley"}:  # whose explainer knows one grid
        model = small_vit(dynamic_img_size=True) if method in NEED_A_VIT else small_cnn()
        assert explain(model, images, method).shape == (2, 16, 24)


def test_a_layer_that_is_cut_off_names_one_that_works():
    vit = small_vit()
    for layer in ("blocks.2", vit.blocks[-1], "norm"):
        with pytest.raises(xb.XaibookError, match=r"cut off .* Use layer='blocks\.2\.norm1'"):
            xb.explain(vit, random_images(), "grad_cam", layer=layer)
    assert xb.explain(vit, random_images(), "grad_cam", layer="blocks.2.norm1").any()


def test_captum_classes_and_functions_plug_in():
    model, images = linear_model(), random_images()
    expected = xb.explain(model, images, "input_x_gradient", 1)

    def own(model, images, targets, factor=1):
        return factor * (images * model.network[1].weight[targets].view(-1, 3, 16, 16)).detach().numpy()

    assert_close(xb.explain(model, images, DeepLift, 1), expected)
    assert_close(xb.explain(model, images, own, 1, factor=2), 2 * expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": [1]}, "2 images but 1 targets"),
        ({"targets": [0, 5000]}, "Target 5000 is not among the model's 5 classes"),
        ({"targets": [0, -1]}, "Target -1"),
        ({"targets": [0.5, 1]}, "whole numbers"),
        ({"method": "gradcam"}, "Did you mean 'grad_cam'"),
        ({"method": "rollout"}, "needs a timm ViT"),
        ({"method": "smoothgrad", "sample": 3}, "Did you mean 'samples'"),
        ({"method": "smoothgrad", "samples": 0}, "at least 1"),
        ({"method": "smoothgrad", "absolute": "false"}, "True or False"),
        ({"method": "occlusion", "window": 2}, "skips pixels"),
        ({"method": "grad_cam", "layer": "44"}, "Did you mean '4'"),
        ({"method": "grad_cam", "layer": "8"}, "not a grid"),
        ({"method": "grad_cam", "model": linear_model()}, "No feature map"),
        ({"method": lambda model, images, targets: images[:, 0, :4]}, "images' size"),
        ({"images": torch.rand(3, 16, 16)}, r"image\[None\]"),
        ({"images": torch.ones(2, 3, 16, 16, dtype=torch.uint8)}, "Divide them by 255"),
        ({"model": None}, "needs a model"),
        ({"model": nn.Identity()}, r"logits as \(N, classes\)"),
        ({"ids": ["a"]}, "2 images but 1 ids"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(xb.XaibookError, match=message):
        xb.explain(**{"model": small_cnn(), "images": random_images(2), "method": "saliency"} | arguments)


def test_a_named_model_refuses_normalised_or_channels_last_images():
    model = xb.load_model("resnet18", pretrained=False)
    with pytest.raises(xb.XaibookError, match="Do not normalise"):
        xb.explain(model, torch.randn(1, 3, 32, 32), "saliency")
    with pytest.raises(xb.XaibookError, match="3 channels, first"):
        xb.explain(model, torch.rand(1, 32, 32, 3), "saliency")
