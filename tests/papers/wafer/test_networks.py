import pytest
import timm
import torch
from torch.testing import assert_close

import xaibook as xb
from xaibook import report
from xaibook.papers.wafer import networks
from xaibook.papers.wafer.networks import CBAM

FAMILIES = {"ViT": "vit", "Swin": "swin", "ResNet+CBAM": "resnet_cbam", "DenseNet": "densenet"}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_size_has_the_published_number_of_parameters(family):
    network = getattr(networks, FAMILIES[family])(1, 9, 64)
    count = sum(weight.numel() for weight in network.parameters())
    assert count == report.published("wafer", "parameters")[family, ""]


def test_cbam_in_closed_form():
    gate, features = CBAM(16), torch.rand(2, 16, 4, 4)
    for weight in gate.parameters():
        weight.data.zero_()
    assert_close(gate(features), features / 4)  # both gates are a half, and nothing goes around them
    gate.spatial.weight.data[0, :, 3, 3] = torch.tensor([2.0, -1])
    summary = 2 * (features / 2).mean(1, keepdim=True) - (features / 2).amax(1, keepdim=True)
    assert_close(gate(features), features / 2 * summary.sigmoid())


@pytest.mark.parametrize(
    ("family", "start", "shape"),
    [
        ("resnet_cbam", "resnet18.tv_in1k", {}),
        ("densenet", "densenet121.tv_in1k", {}),
        ("vit", "deit_tiny_patch16_224.fb_in1k", {"patch": 16}),
        ("swin", "swin_tiny_patch4_window7_224.ms_in1k", {"window": 7}),
    ],
)
def test_training_can_start_from_timms_weights(monkeypatch, family, start, shape):
    source = xb.load_model(start, pretrained=False)
    for weight in source.parameters():
        weight.data.fill_(0.5)
    monkeypatch.setattr(networks, "load_model", lambda name: source)
    network = getattr(networks, family)(3, 2, 256, start=start, **shape)
    fresh = [name for name, weight in network.named_parameters() if (weight - 0.5).abs().max() > 1e-4]
    head = timm.get_pretrained_cfg(start).classifier
    assert [name for name in fresh if "channel" not in name and "spatial" not in name] == [
        f"{head}.weight",
        f"{head}.bias",
    ]


def test_weights_of_another_size_are_refused(monkeypatch):
    monkeypatch.setattr(networks, "load_model", lambda name: xb.load_model(name, pretrained=False))
    with pytest.raises(xb.XaibookError, match="do not fit"):
        networks.resnet_cbam(1, 9, 64, width=16, start="resnet18")
