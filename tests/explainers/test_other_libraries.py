"""The ViTs and Swins of torchvision and transformers, and images without three channels."""

from typing import get_args

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import FEW_PASSES, NEED_A_VIT, shapley_vit
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import nn
from torch.nn.functional import interpolate
from torch.testing import assert_close

import xaibook as xb
from xaibook.errors import NotApplicable
from xaibook.explainers.catalog import METHODS
from xaibook.explainers.fills import Fill
from xaibook.report.gallery import deletion_explorer, gallery

transformers = pytest.importorskip("transformers")
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
VIT |= {"image_size": (16, 32), "patch_size": 8}
SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}


class Logits(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        output = self.network(images)
        return getattr(output, "logits", output)


def hub(family, options):
    config = getattr(transformers, f"{family}Config")(**options)
    return getattr(transformers, f"{family}ForImageClassification")(config)


def tokens(prefix, rows, columns):
    return lambda x: x[:, prefix:].reshape(len(x), rows, columns, -1).permute(0, 3, 1, 2)


def channels_first(x):
    return x.permute(0, 3, 1, 2)


# A builder, the image's size, the end of the usual layer's name, and grad-cam's reshape_transform.
NETWORKS = {
    "ViT": (lambda: hub("ViT", VIT), (16, 32), "layernorm_before", tokens(1, 2, 4)),
    "DeiT": (lambda: hub("DeiT", VIT), (16, 32), "layernorm_before", tokens(2, 2, 4)),
    "Swin": (lambda: hub("Swin", SWIN), (20, 48), "swin.layernorm", tokens(0, 3, 6)),
    "Swinv2": (lambda: hub("Swinv2", SWIN), (48, 16), "swinv2.layernorm", tokens(0, 6, 2)),
    "torchvision ViT": (
        lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 16, num_classes=2),
        (32, 32),
        "ln_1",
        tokens(1, 4, 4),
    ),
    "torchvision Swin": (
        lambda: torchvision.models.SwinTransformer([4, 4], 8, [1, 1], [1, 2], [2, 2], num_classes=2),
        (16, 40),
        "norm",
        channels_first,
    ),
    "timm ViT": (
        lambda: timm.models.VisionTransformer((32, 16), 8, embed_dim=16, depth=2, num_heads=2),
        (32, 16),
        "norm1",
        tokens(1, 4, 2),
    ),
    "timm Swin": (
        lambda: timm.models.SwinTransformer((16, 32), num_classes=2, **SWIN),
        (16, 32),
        "norm",
        channels_first,
    ),
}


def built(name):
    torch.manual_seed(0)
    network = NETWORKS[name][0]().eval()
    for weight in network.parameters():
        weight.data.add_(0.3 * torch.randn_like(weight))
    return network, torch.rand(2, 3, *NETWORKS[name][1])


def rolled_out(matrices, prefix, grid, size):
    product = torch.eye(matrices[0].shape[-1])
    for attention in matrices:
        product = (attention.detach().mean(1) + torch.eye(attention.shape[-1])) / 2 @ product
    return interpolate(product[:, 0, prefix:].reshape(-1, 1, *grid), size, mode="bilinear")[:, 0]


@pytest.mark.parametrize("name", NETWORKS)
def test_grad_cam_equals_the_librarys_at_the_usual_layer(name):
    network, images = built(name)
    ending, reshape = NETWORKS[name][2:]
    layer = [path for path, _ in network.named_modules() if path.endswith(ending)][-1]
    with GradCAM(Logits(network), [network.get_submodule(layer)], reshape) as cam:
        theirs = np.concatenate([cam(images, [ClassifierOutputTarget(target)] * 2) for target in (0, 1)])
    assert theirs.any()
    for model, settings in [(network, {}), (network, {"layer": layer}), (Logits(network), {})]:
        ours = torch.cat([xb.explain(model, images, "grad_cam", target, **settings) for target in (0, 1)])
        ours = ours - ours.amin((1, 2), keepdim=True)
        ours = ours / (ours.amax((1, 2), keepdim=True) + 1e-7)
        assert_close(ours, torch.from_numpy(theirs), atol=0.03, rtol=0)


@pytest.mark.parametrize(("name", "prefix"), [("ViT", 1), ("DeiT", 2)])
def test_rollout_equals_that_of_transformers_own_attentions(name, prefix):
    network, images = built(name)
    maps = [xb.explain(model, images, "rollout") for model in (network, Logits(network))]
    assert network.config._attn_implementation == "sdpa"
    network.set_attn_implementation("eager")
    expected = rolled_out(network(images, output_attentions=True).attentions, prefix, (2, 4), (16, 32))
    assert_close(maps, [expected, expected])


def test_rollout_on_torchvisions_vit():
    network, images = built("torchvision ViT")
    maps = xb.explain(network, images, "rollout")
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())
    matrices = []

    def record(attention, inputs):
        projected = nn.functional.linear(inputs[0], attention.in_proj_weight, attention.in_proj_bias)
        queries, keys, _ = projected.view(2, 17, 3, 2, 8).permute(2, 0, 3, 1, 4)
        matrices.append((queries @ keys.mT / 8**0.5).softmax(-1))

    for block in network.encoder.layers:
        block.self_attention.register_forward_pre_hook(record)
    network(images)
    assert_close(maps, rolled_out(matrices, 1, (4, 4), (32, 32)))


@pytest.mark.parametrize("name", ["ViT", "Swin", "torchvision ViT", "torchvision Swin"])
def test_methods_written_for_timms_blocks_are_not_applicable(name):
    for method in ["bicam", "ag_cam", "chefer_lrp", "vit_shapley", *(["rollout"] if "Swin" in name else [])]:
        with pytest.raises(NotApplicable):
            xb.explain(*built(name), method)


@pytest.mark.parametrize("channels", [2, 4, 5])
def test_any_number_of_channels_has_maps_and_scores(channels):
    torch.manual_seed(0)
    images = torch.rand(1, channels, 16, 16)
    cnn = nn.Sequential(nn.Conv2d(channels, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    for method in METHODS:
        model = shapley_vit(in_chans=channels) if method in NEED_A_VIT else cnn
        maps = xb.explain(model, images, method, **FEW_PASSES.get(method, {}))
        assert maps.shape == (1, 16, 16)
        assert maps.isfinite().all()
    for fill in get_args(Fill):
        assert np.isfinite(float(xb.score("deletion", maps, model=cnn, images=images, fill=fill)[0]))
    assert np.isfinite(float(xb.score("road", maps, model=cnn, images=images)[0]))


@pytest.mark.parametrize(
    ("channels", "colour", "note"),
    [(1, [0, 0, 0], ""), (2, [0, 0, 0], "first is shown"), (3, [0, 51, 102], ""), (5, [0, 51, 102], "three")],
)
def test_pictures_say_which_channels_they_show(channels, colour, note):
    image = (np.arange(channels) / 5)[:, None, None] * np.ones((4, 4))
    picture = gallery([("a", image, None, {})])
    assert picture.figure.axes[0].images[0].get_array()[0, 0].tolist() == colour
    explorer = deletion_explorer(image, {"rise": image[0]}, {"black": image}, {("rise", "black"): [1, 0]})
    for caption in (picture.caption, explorer.caption):
        assert note in caption
        assert (f"{channels} channels" in caption) == bool(note)
