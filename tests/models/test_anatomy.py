import pytest
import timm
import torch
import torchvision
from helpers import random_images, small_vit
from torch import nn

import xaibook as xb
from xaibook.models.anatomy import class_token_vit, find_target_layer, recording_attention


@pytest.mark.parametrize(
    ("name", "layer", "side"),
    [
        ("resnet10t", "layer4", 7),
        ("densenet121", "features.norm5", 7),
        ("vit_tiny_patch16_224", "blocks.11.norm1", 14),
        ("deit_tiny_distilled_patch16_224", "blocks.11.norm1", 14),
        ("swin_tiny_patch4_window7_224", "norm", 7),
        ("pvt_v2_b0", "stages.3", 7),
        ("maxvit_rmlp_tiny_rw_256", "stages.3", 8),
        ("mobilevitv2_050", "stages.4", 8),
        ("efficientvit_b0", "stages.3", 7),
        ("convnext_atto", "stages.3", 7),
        ("efficientnet_b0", "bn2", 7),
        ("poolformer_s12", "stages.3", 7),
        ("mambaout_femto", "stages.3", 7),
    ],
)
def test_each_family_has_a_cam_layer_that_the_gradient_reaches(name, layer, side):
    model = xb.load_model(name, pretrained=False)
    images = random_images(1, side=256 if name.endswith("256") else 224)
    target_layer, outputs = find_target_layer(model, images), []
    with target_layer.module.register_forward_hook(lambda _, __, output: outputs.append(output)):
        (gradient,) = torch.autograd.grad(model(images)[0, 0], outputs)
    assert target_layer.name == layer
    assert target_layer.as_grid(gradient).shape[2:] == (side, side)
    assert target_layer.as_grid(gradient).any()
    assert xb.explain(model, images, "grad_cam").shape == (1, *images.shape[2:])


def test_other_libraries_and_wrappers():
    assert (
        find_target_layer(xb.load_model(torchvision.models.resnet18().eval()), random_images(1, 64)).name
        == "layer4"
    )
    wrapped = xb.load_model(nn.Sequential(nn.Identity(), small_vit()))
    assert find_target_layer(wrapped, random_images()).name == "1.blocks.2.norm1"


def test_an_undeclared_layout_is_asked_for():
    model, images = xb.load_model("convnext_atto", pretrained=False), random_images(1, 64)
    layer = "stages.3.blocks.0.mlp"
    with pytest.raises(xb.XaibookError, match="Pass layout="):
        xb.explain(model, images, "grad_cam", layer=layer)
    assert xb.explain(model, images, "grad_cam", layer=layer, layout="NCHW").shape == (1, 64, 64)


def test_fused_attention_is_opened_and_closed_again():
    model = xb.load_model(timm.create_model("vit_tiny_patch16_224", img_size=32))
    vit = class_token_vit(model)
    assert all(block.attn.fused_attn for block in vit.blocks)
    with recording_attention(vit) as matrices:
        model(random_images(1, 32))
    assert [tuple(each.shape) for each in matrices] == [(1, 3, 5, 5)] * 12
    assert all(block.attn.fused_attn for block in vit.blocks)


def test_rollout_needs_a_class_token():
    with pytest.raises(xb.XaibookError, match="class token"):
        xb.explain(small_vit(class_token=False, global_pool="avg"), random_images(), "rollout")
