"""One small network of each of seven families, all of about one size, built from timm's own classes."""

from collections.abc import Callable
from typing import Any, Literal

from timm.models import ByobNet, ByoModelCfg, MaxxVit, ResNet, SwinTransformer
from timm.models.byobnet import ByoBlockCfg
from timm.models.efficientvit_mit import EfficientVit
from timm.models.maxxvit import MaxxVitCfg, MaxxVitTransformerCfg
from timm.models.pvt_v2 import PyramidVisionTransformerV2
from timm.models.resnet import BasicBlock
from torch import nn

from xaibook.experiments.training import register_network
from xaibook.models.vit import vit

FamilyName = Literal["resnet", "vit", "swin", "pvt", "maxvit", "mobilevit", "efficientvit"]


@register_network
def small(channels: int, classes: int, side: int, *, family: FamilyName = "resnet") -> nn.Module:
    """About 100,000 parameters. The last feature grid is a sixteenth of the side, and the ViT's an eighth.

    Its input is normalised with a mean and an sd of 0.25, which suit the planted digits.
    """
    network: Any = _BUILDERS[family](channels, classes, side)
    network.normalisation = (0.25,) * channels, (0.25,) * channels
    # timm's sd of 0.02 suits widths in the hundreds. At these, it leaves a transformer at chance for long.
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Linear):
            gain = 0.5 if name.endswith(("proj", "fc2", "head", "fc")) else 1.0
            nn.init.normal_(layer.weight, std=gain * layer.in_features**-0.5)
    return network


def _resnet(channels: int, classes: int, side: int) -> nn.Module:
    block: Any = BasicBlock  # timm annotates an instance, and takes a class
    network: Any = ResNet(block, (1, 1, 1, 1), classes, channels, output_stride=16, channels=(16, 24, 40, 64))
    # timm's stem has 64 channels whatever the stages have.
    network.conv1, network.bn1 = nn.Conv2d(channels, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16)
    network.layer1[0] = BasicBlock(16, 16)
    return network


def _vit(channels: int, classes: int, side: int) -> nn.Module:
    shape: dict[str, Any] = {"patch": 8, "width": 56, "depth": 3, "heads": 4}
    return vit(channels, classes, side, **shape, mlp_ratio=2.5, dropout=0, head_dropout=0, positions="waves")


def _swin(channels: int, classes: int, side: int) -> nn.Module:
    return SwinTransformer(
        side, 4, channels, classes, embed_dim=16, depths=(2, 2, 2), num_heads=(1, 2, 4), window_size=4,
        mlp_ratio=2.0, drop_path_rate=0.0,
    )  # fmt: skip


def _pvt(channels: int, classes: int, side: int) -> nn.Module:
    return PyramidVisionTransformerV2(
        channels, classes, depths=(1, 1, 1), embed_dims=(16, 32, 64), num_heads=(1, 2, 4),
        sr_ratios=(4, 2, 1), mlp_ratios=(2, 4, 4),
    )  # fmt: skip


def _maxvit(channels: int, classes: int, side: int) -> nn.Module:
    attention = MaxxVitTransformerCfg(dim_head=8, expand_ratio=3.0, partition_ratio=16)
    shape = MaxxVitCfg((8, 24, 48), (1, 1, 1), ("M",) * 3, 8, transformer_cfg=attention)
    return MaxxVit(shape, side, channels, classes)


def _mobilevit(channels: int, classes: int, side: int) -> nn.Module:
    def local(width: int) -> ByoBlockCfg:
        return ByoBlockCfg(
            "bottle", 1, width, 2, 1, 2.0, block_kwargs={"bottle_in": True, "linear_out": True}
        )

    def separable(width: int) -> tuple[ByoBlockCfg, ...]:
        options = {"transformer_depth": 2, "patch_size": 2}
        return local(width), ByoBlockCfg("mobilevit2", 1, width, 1, 1, 0.5, block_kwargs=options)

    blocks = local(24), separable(56), separable(104)
    shape = ByoModelCfg(blocks, "", "3x3", "", 8, act_layer="silu")
    return ByobNet(shape, classes, channels)


def _efficientvit(channels: int, classes: int, side: int) -> nn.Module:
    return EfficientVit(
        channels, (8, 16, 32, 48), (1, 1, 1, 2), head_dim=16, expand_ratio=2, head_widths=(144, 160),
        num_classes=classes,
    )  # fmt: skip


_BUILDERS: dict[str, Callable[[int, int, int], nn.Module]] = {
    build.__name__[1:]: build for build in (_resnet, _vit, _swin, _pvt, _maxvit, _mobilevit, _efficientvit)
}
