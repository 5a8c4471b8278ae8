"""One small network of each of seven families, all of about one size, built from timm's own classes."""

from typing import Any, Literal, get_args

from timm.models import ByobNet, ByoModelCfg, MaxxVit, ResNet, SwinTransformer, VisionTransformer
from timm.models.byobnet import ByoBlockCfg
from timm.models.efficientvit_mit import EfficientVit
from timm.models.maxxvit import MaxxVitCfg, MaxxVitTransformerCfg
from timm.models.pvt_v2 import PyramidVisionTransformerV2
from timm.models.resnet import BasicBlock
from torch import nn

from xaibook.errors import unknown
from xaibook.experiments.training import register_network
from xaibook.experiments.waves import init_with_waves

FamilyName = Literal["resnet", "vit", "swin", "pvt", "maxvit", "mobilevit", "efficientvit"]
TITLES = {
    "resnet": "ResNet",
    "vit": "ViT",
    "swin": "Swin",
    "pvt": "PVT",
    "maxvit": "MaxViT",
    "mobilevit": "MobileViT",
    "efficientvit": "EfficientViT",
}
# The steps between two validations. Some families need many more than others to reach one accuracy.
STEPS = {"resnet": 20, "vit": 320, "swin": 80, "pvt": 50, "maxvit": 25, "mobilevit": 25, "efficientvit": 30}


def recipe(family: str, **changes: Any) -> dict[str, Any]:
    """Return the training recipe of the equal-size study, as keywords of `Chapter.train`, with `changes`."""
    optimiser = {"optimiser": "muon", "rate": 0.01, "decay": 0.01, "augment": "none"}
    length = {"epochs": 20, "steps": STEPS.get(family, 1), "enough": 0.91, "val_per_class": 50}
    return optimiser | length | changes


@register_network
def small(channels: int, classes: int, side: int, *, family: FamilyName = "resnet") -> nn.Module:
    """Return a network of about 100,000 parameters, for inputs normalised with a mean and an sd of 0.25.

    Args:
        channels, classes, side: The data's channels, number of classes and image side.
        family: The architecture. The last feature grid is a sixteenth of the side, and the ViT's an eighth.
    """
    network: Any = _build(family, channels, classes, side)
    network.normalisation = (0.25,) * channels, (0.25,) * channels  # these suit the planted digits
    # timm's sd of 0.02 suits widths in the hundreds. At these, it leaves a transformer at chance for long.
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Linear):
            gain = 0.5 if name.endswith(("proj", "fc2", "head", "fc")) else 1.0
            nn.init.normal_(layer.weight, std=gain * layer.in_features**-0.5)
    return network


def _build(family: FamilyName, channels: int, classes: int, side: int) -> nn.Module:
    match family:
        case "resnet":
            block: Any = BasicBlock  # timm annotates an instance, and takes a class
            resnet = ResNet(block, (1,) * 4, classes, channels, output_stride=16, channels=(16, 24, 40, 64))
            resnet.set_submodule("conv1", nn.Conv2d(channels, 16, 7, 2, 3, bias=False))  # timm's is 64 wide
            resnet.bn1 = nn.BatchNorm2d(16)
            resnet.set_submodule("layer1.0", BasicBlock(16, 16))
            return resnet
        case "vit":
            # The rates are 0 and not timm's 0.0, because a fingerprint hashes their repr.
            return init_with_waves(
                VisionTransformer(
                    side, 8, channels, classes, embed_dim=56, depth=3, num_heads=4, mlp_ratio=2.5,
                    drop_rate=0, pos_drop_rate=0, proj_drop_rate=0, attn_drop_rate=0,
                )
            )  # fmt: skip
        case "swin":
            return SwinTransformer(
                side, 4, channels, classes, embed_dim=16, depths=(2, 2, 2), num_heads=(1, 2, 4),
                window_size=4, mlp_ratio=2.0, drop_path_rate=0.0,
            )  # fmt: skip
        case "pvt":
            return PyramidVisionTransformerV2(
                channels, classes, depths=(1, 1, 1), embed_dims=(16, 32, 64), num_heads=(1, 2, 4),
                sr_ratios=(4, 2, 1), mlp_ratios=(2, 4, 4),
            )  # fmt: skip
        case "maxvit":
            attention = MaxxVitTransformerCfg(dim_head=8, expand_ratio=3.0, partition_ratio=16)
            config = MaxxVitCfg((8, 24, 48), (1, 1, 1), ("M",) * 3, 8, transformer_cfg=attention)
            return MaxxVit(config, side, channels, classes)
        case "mobilevit":
            blocks = _inverted_residual(24), _separable_attention(56), _separable_attention(104)
            return ByobNet(ByoModelCfg(blocks, "", "3x3", "", 8, act_layer="silu"), classes, channels)
        case "efficientvit":
            return EfficientVit(
                channels, (8, 16, 32, 48), (1, 1, 1, 2), head_dim=16, expand_ratio=2, head_widths=(144, 160),
                num_classes=classes,
            )  # fmt: skip
    raise unknown("family", family, get_args(FamilyName))


def _inverted_residual(width: int) -> ByoBlockCfg:
    return ByoBlockCfg("bottle", 1, width, 2, 1, 2.0, block_kwargs={"bottle_in": True, "linear_out": True})


def _separable_attention(width: int) -> tuple[ByoBlockCfg, ...]:
    options = {"transformer_depth": 2, "patch_size": 2}
    return _inverted_residual(width), ByoBlockCfg("mobilevit2", 1, width, 1, 1, 0.5, block_kwargs=options)
