"""The wafer-map audit's networks, built from timm's classes. The defaults are the paper's sizes.

Each takes the data's channels, classes and side. `start` names the timm weights that training starts from.
"""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from timm.models import DenseNet, SwinTransformer
from timm.models.resnet import BasicBlock
from torch import Tensor, nn

from xaibook.experiments.training import register_network
from xaibook.models.vit import start_from
from xaibook.models.vit import vit as vit


class CBAM(nn.Module):
    r""":math:`y = x\,\sigma(\mathrm{MLP}(\bar x))`, then :math:`y\,\sigma(\mathrm{conv}[\mathrm{mean}_c\,y,
    \max_c y])` (Woo et al., 2018). As in the wafer audit's code, the channel gate pools by the mean alone.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = max(1, width // 16)
        self.channel = nn.Sequential(nn.Conv2d(width, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, width, 1))
        self.spatial = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, features: Tensor) -> Tensor:
        features = features * self.channel(features.mean((2, 3), keepdim=True)).sigmoid()
        summary = torch.stack([features.mean(1), features.amax(1)], 1)
        return features * self.spatial(summary).sigmoid()


class TwiceNormedSwin(SwinTransformer):
    """The wafer audit's Swin, which applies the final layer norm a second time."""

    def forward_features(self, x: Tensor) -> Tensor:
        return self.norm(super().forward_features(x))


@register_network
def resnet_cbam(
    channels: int,
    classes: int,
    side: int,
    *,
    width: int = 64,
    head_dropout: float = 0.5,
    start: str | None = None,
) -> nn.Module:
    """ResNet-18 with a CBAM after each stage. `width` is the first stage's, and doubles with each."""
    widths = [width * 2**stage for stage in range(4)]
    network: Any = timm.create_model(
        "resnet18", in_chans=channels, num_classes=classes, channels=widths, drop_rate=head_dropout
    )
    if width != 64:  # timm's stem has 64 channels whatever the stages have
        network.conv1, network.bn1 = nn.Conv2d(channels, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        network.layer1[0] = BasicBlock(width, width)
    start_from(network, start)
    for stage, its_width in enumerate(widths, 1):
        network.get_submodule(f"layer{stage}").append(CBAM(its_width))
    return network


@register_network
def densenet(
    channels: int,
    classes: int,
    side: int,
    *,
    growth: int = 32,
    depths: Sequence[int] = (6, 12, 24, 16),
    head_dropout: float = 0.5,
    start: str | None = None,
) -> nn.Module:
    """DenseNet-121, or one with a lower `growth` rate or fewer layers in its four blocks."""
    network = DenseNet(growth, tuple(depths), classes, channels, drop_rate=head_dropout)
    return start_from(network, start)


@register_network
def swin(
    channels: int,
    classes: int,
    side: int,
    *,
    width: int = 96,
    depths: Sequence[int] = (2, 2, 6, 2),
    heads: int = 3,
    window: int = 4,
    mlp_ratio: float = 4.0,
    drop_path: float = 0.1,
    head_dropout: float = 0.3,
    start: str | None = None,
) -> nn.Module:
    """Swin-Tiny. `width` and `heads` are the first stage's, and double with each."""
    network = TwiceNormedSwin(
        side,
        in_chans=channels,
        num_classes=classes,
        embed_dim=width,
        depths=tuple(depths),
        num_heads=tuple(heads * 2**stage for stage in range(len(depths))),
        window_size=window,
        mlp_ratio=mlp_ratio,
        drop_rate=head_dropout,
        drop_path_rate=drop_path,
    )
    return start_from(network, start)
