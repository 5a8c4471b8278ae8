"""The one place that knows each family's CAM layer, its layout, its tokens and its attention."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from xaibook.errors import InputError, NotApplicable, unknown
from xaibook.models.feature_maps import feature_maps, listed
from xaibook.models.model import Model

Layout = Literal["NCHW", "NHWC", "tokens"]


@dataclass(frozen=True)
class Family:
    """Where CAMs read a family's features, and how that layer and the network's stages are laid out."""

    cam_layer: Callable[[Any], nn.Module]
    layout: Layout


# After a ViT's last attention only the class token reaches the output, so CAMs read just before it.
_VIT = Family(lambda net: net.blocks[-1].norm1, "tokens")
_LAST_STAGE = Family(lambda net: net.stages[-1], "NCHW")
_SWIN = Family(lambda net: net.norm, "NHWC")

# By timm's class name. Subclasses, such as distilled DeiT, follow their base.
FAMILIES = {
    "ResNet": Family(lambda net: net.layer4, "NCHW"),
    "DenseNet": Family(lambda net: net.features.norm5, "NCHW"),
    "VisionTransformer": _VIT,
    "Beit": _VIT,
    "Eva": _VIT,
    "SwinTransformer": _SWIN,
    "SwinTransformerV2": _SWIN,
    "PyramidVisionTransformerV2": _LAST_STAGE,
    "MaxxVit": _LAST_STAGE,
    "ByobNet": _LAST_STAGE,  # MobileViT
    "EfficientVit": _LAST_STAGE,
    "ConvNeXt": _LAST_STAGE,
}


@dataclass(frozen=True)
class Readout:
    """A layer whose output can be read as a grid of features."""

    name: str
    module: nn.Module
    layout: Layout
    prefix_tokens: int = 0
    token_grid: tuple[int, int] = (0, 0)

    def as_grid(self, output: Tensor) -> Tensor:
        """The layer's output, or its gradient, as (N, C, h, w)."""
        rows, columns = self.token_grid
        if self.layout == "tokens" and output.ndim == 3:
            if output.shape[1] == self.prefix_tokens + rows * columns:
                return output[:, self.prefix_tokens :].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)
        elif self.layout != "tokens" and output.ndim == 4:
            return output.permute(0, 3, 1, 2) if self.layout == "NHWC" else output
        raise InputError(
            f"Layer {self.name!r} gives shape {tuple(output.shape)}, which is not a grid laid out as "
            f"{self.layout}. Choose another layer or layout."
        )


def _backbone(model: Model) -> tuple[Any, Family | None]:
    """The first timm network of a known family inside `model`, however the caller has wrapped it."""
    for module in model.network.modules():
        for kind in type(module).__mro__:
            if kind.__module__.startswith("timm.") and kind.__name__ in FAMILIES:
                return module, FAMILIES[kind.__name__]
    return model.network, None


def _is_plain_cnn(network: nn.Module) -> bool:
    """Built of convolutions, which PyTorch defines as channels first, with nothing that works on tokens."""
    kinds = [type(module) for module in network.modules()]
    on_tokens = any(
        issubclass(kind, nn.LayerNorm | nn.RMSNorm) or "Attention" in kind.__name__ for kind in kinds
    )
    return not on_tokens and any(issubclass(kind, nn.Conv2d) for kind in kinds)


def token_grid(backbone: Any, images: Tensor) -> tuple[int, int]:
    rows, columns = backbone.patch_embed.dynamic_feat_size(tuple(images.shape[-2:]))
    return rows, columns


def cam_readout(
    model: Model, images: Tensor, layer: str | nn.Module | None = None, layout: Layout | None = None
) -> Readout:
    """The family's own CAM layer, or the caller's. Its layout is declared by one of them, never guessed."""
    backbone, family = _backbone(model)
    modules = dict(model.network.named_modules())
    if layer is None and family:
        module = family.cam_layer(backbone)
    elif layer is None:
        module, found = _find_cam_layer(model, images)
        layout = layout or found
    elif isinstance(layer, str) and layer not in modules:
        raise unknown("layer", layer, [name for name in modules if name])
    else:
        module = modules[layer] if isinstance(layer, str) else layer
    name = next((name for name, each in modules.items() if each is module), None)
    if name is None:
        raise InputError("That layer is not part of this model. Pass one of its modules, or a module's name.")
    layout = layout or _declared_layout(backbone, family, module)
    if layout is None and not family and module in _channels_first(model, images):
        layout = "NCHW"
    if layout is None:
        raise InputError(f'The layout of layer {name!r} is not known. Pass layout="NCHW" or layout="NHWC".')
    if layout != "tokens":
        return Readout(name, module, layout)
    if family is not _VIT:
        raise NotApplicable("Tokens can be put back on a grid only for timm's ViTs. Choose a spatial layer.")
    return Readout(name, module, layout, backbone.num_prefix_tokens, token_grid(backbone, images))


def _stages(backbone: Any) -> list[nn.Module]:
    """The layers that a timm network itself declares to be feature maps."""
    info = getattr(backbone, "feature_info", None)
    modules = dict(backbone.named_modules())
    names = [each.get("module") for each in info] if isinstance(info, list) else []
    return [modules[name] for name in names if name and name in modules]


def _declared_layout(backbone: Any, family: Family | None, module: nn.Module) -> Layout | None:
    if isinstance(module, nn.Conv2d | nn.BatchNorm2d) or _is_plain_cnn(backbone):
        return "NCHW"
    if family and (family is _VIT or module in [family.cam_layer(backbone), *_stages(backbone)]):
        return family.layout
    if module in _stages(backbone):
        return "NHWC" if getattr(backbone, "output_fmt", None) == "NHWC" else "NCHW"
    return None


def _channels_first(model: Model, images: Tensor) -> list[nn.Module]:
    return [each.module for each in feature_maps(model, images) if each.channels_first]


def _find_cam_layer(model: Model, images: Tensor) -> tuple[nn.Module, Layout | None]:
    """For a network of no known family: the last stage that timm declares, or else the last feature map."""
    maps, plain = feature_maps(model, images), _is_plain_cnn(model.network)
    if not plain and (stages := [each for each in maps if each.module in _stages(model.network)]):
        return stages[-1].module, None
    # A single channel among wider maps is a gate on them, and holds no features.
    last = next((each for each in reversed(maps) if each.shape[0] > 1), maps[-1] if maps else None)
    if last and (plain or (last.channels_first and not last.before_tokens)):
        return last.module, "NCHW"
    kind = type(model.network).__name__
    if not maps:
        raise NotApplicable(f"No feature map leads to the output of this {kind}, so it can have no CAM.")
    raise NotApplicable(
        f"No feature map of this {kind} is clearly its last. Name one with layer=, or --layer. "
        f"The candidates are: {listed(maps)}."
    )


def class_token_vit(model: Model) -> Any:
    """The plain ViT inside `model`, for methods that follow attention back from the class token."""
    backbone, family = _backbone(model)
    plain = family is _VIT and getattr(backbone, "cls_token", None) is not None
    if not plain or not all(hasattr(getattr(block, "attn", None), "fused_attn") for block in backbone.blocks):
        raise NotApplicable(
            f"This method needs a timm ViT with a class token, not a {type(backbone).__name__}."
        )
    return backbone


@contextmanager
def recording_attention(vit: Any) -> Iterator[list[Tensor]]:
    """Collect each block's (N, heads, T, T) attention, which the fused kernel would never compute."""
    matrices: list[Tensor] = []
    with ExitStack() as undo:
        for block in vit.blocks:
            undo.callback(partial(setattr, block.attn, "fused_attn", block.attn.fused_attn))
            block.attn.fused_attn = False
            undo.enter_context(
                block.attn.attn_drop.register_forward_hook(lambda _, __, out: matrices.append(out))
            )
        yield matrices
