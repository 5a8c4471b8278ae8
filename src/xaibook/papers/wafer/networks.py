"""The wafer-map audit's networks, built from timm's classes. The defaults are the paper's sizes."""

from collections.abc import Sequence
from typing import Literal

import timm
import torch
from timm.models import DenseNet, SwinTransformer, VisionTransformer
from timm.models.resnet import BasicBlock
from torch import Tensor, nn

from xaibook.errors import InputError
from xaibook.experiments.training import register_network
from xaibook.experiments.waves import init_with_waves
from xaibook.models.loading import load_model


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
    """Return a ResNet-18 with a CBAM after each stage.

    Args:
        channels, classes, side: The data's channels, number of classes and image side.
        width: The first stage's channels, which double with each stage.
        head_dropout: The dropout before the classifier.
        start: The name of timm weights to start from.
    """
    widths = [width * 2**stage for stage in range(4)]
    network = timm.create_model(
        "resnet18", in_chans=channels, num_classes=classes, channels=widths, drop_rate=head_dropout
    )
    if width != 64:  # timm's stem has 64 channels whatever the stages have
        network.conv1 = nn.Conv2d(channels, width, 7, 2, 3, bias=False)
        network.bn1 = nn.BatchNorm2d(width)
        network.set_submodule("layer1.0", BasicBlock(width, width))
    _start_from(network, start)
    for stage, stage_width in zip(("layer1", "layer2", "layer3", "layer4"), widths, strict=True):
        getattr(network, stage).append(CBAM(stage_width))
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
    """Return a DenseNet, by default DenseNet-121.

    Args:
        channels, classes, side: The data's channels, number of classes and image side.
        growth: The growth rate: the channels that each layer adds.
        depths: The layers of each dense block.
        head_dropout: The dropout before the classifier.
        start: The name of timm weights to start from.
    """
    return _start_from(DenseNet(growth, tuple(depths), classes, channels, drop_rate=head_dropout), start)


@register_network
def vit(
    channels: int,
    classes: int,
    side: int,
    *,
    patch: int = 4,
    width: int = 192,
    depth: int = 12,
    heads: int = 3,
    mlp_ratio: float = 4.0,
    dropout: float = 0.1,
    head_dropout: float = 0.3,
    positions: Literal["random", "waves"] = "random",
    start: str | None = None,
) -> nn.Module:
    """Return a vision transformer, by default ViT-Tiny.

    Args:
        channels, classes, side: The data's channels, number of classes and image side.
        patch: A patch's side in pixels.
        width, depth, heads: The tokens' width, and the numbers of blocks and of attention heads.
        mlp_ratio: The MLPs' hidden width over the tokens'.
        dropout: The dropout on the position embedding, the attention and the projections.
        head_dropout: The dropout before the classifier.
        positions: "waves" starts from sines and larger patch weights, for a short training run.
        start: The name of timm weights to start from.
    """
    network = VisionTransformer(
        side,
        patch,
        channels,
        classes,
        embed_dim=width,
        depth=depth,
        num_heads=heads,
        mlp_ratio=mlp_ratio,
        drop_rate=head_dropout,
        pos_drop_rate=dropout,
        proj_drop_rate=dropout,
        attn_drop_rate=dropout,
    )
    return _start_from(init_with_waves(network) if positions == "waves" else network, start)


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
    """Return a Swin transformer, by default Swin-Tiny.

    Args:
        channels, classes, side: The data's channels, number of classes and image side.
        width, heads: The first stage's token width and attention heads, which double with each stage.
        depths: The blocks of each stage.
        window: An attention window's side, in tokens.
        mlp_ratio: The MLPs' hidden width over the tokens'.
        drop_path: The rate of stochastic depth.
        head_dropout: The dropout before the classifier.
        start: The name of timm weights to start from.
    """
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
    return _start_from(network, start)


def _start_from(network: nn.Module, start: str | None) -> nn.Module:
    """Copy every weight of `start` but the classifier's, and the stem's if the data has other channels."""
    if start is None:
        return network
    source = load_model(start).network
    if isinstance(network, VisionTransformer) and isinstance(source, VisionTransformer):
        source.set_input_size(img_size=network.patch_embed.img_size)  # which resamples its positions
    shapes = {key: value.shape for key, value in network.state_dict().items()}
    fitting = {key: value for key, value in source.state_dict().items() if shapes.get(key) == value.shape}
    if len(shapes) - len(fitting) > 3:
        raise InputError(f"The weights of {start} do not fit this network. Use its size, or omit `start`.")
    network.load_state_dict(fitting, strict=False)
    return network
