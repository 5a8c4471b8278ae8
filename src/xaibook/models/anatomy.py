"""The one place that knows each family's CAM target layer, its layout, its tokens and its attention."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule

from xaibook.errors import InputError, NotApplicable, unknown
from xaibook.models.model import Model
from xaibook.models.probes import (
    check_eager,
    check_gradient,
    check_grid,
    is_stock,
    output_of,
    upstream,
    watch,
)

Layout = Literal["NCHW", "NHWC", "tokens"]
LayerLike = str | nn.Module | None  # a name, a module, or the family's own
_MOST_LISTED = 12  # candidate layers, in an error message


class NetworkFamily(NamedTuple):
    """Where CAMs read a family's features, and how that layer and the network's stages are laid out."""

    cam_layer: Callable[[Any], nn.Module]
    layout: Layout
    prefix_tokens: int = 0  # before the patches, unless the network counts them itself


def _last_named(name: str) -> Callable[[Any], nn.Module]:
    return lambda net: [module for path, module in net.named_modules() if path.endswith(name)][-1]


# After a ViT's last attention only the class token reaches the output, so CAMs read just before it.
_VIT = NetworkFamily(lambda net: net.blocks[-1].norm1, "tokens", 1)
_LAST_STAGE = NetworkFamily(lambda net: net.stages[-1], "NCHW")
_SWIN = NetworkFamily(lambda net: net.norm, "NHWC")
_TOKEN_SWIN = NetworkFamily(lambda net: net.layernorm, "tokens")

# By library and class name. Subclasses, such as timm's distilled DeiT, follow their base.
FAMILIES = {
    "timm.ResNet": NetworkFamily(lambda net: net.layer4, "NCHW"),
    "timm.DenseNet": NetworkFamily(lambda net: net.features.norm5, "NCHW"),
    "timm.VisionTransformer": _VIT,
    "timm.Beit": _VIT,
    "timm.Eva": _VIT,
    "timm.SwinTransformer": _SWIN,
    "timm.SwinTransformerV2": _SWIN,
    "timm.PyramidVisionTransformerV2": _LAST_STAGE,
    "timm.MaxxVit": _LAST_STAGE,
    "timm.ByobNet": _LAST_STAGE,  # MobileViT
    "timm.EfficientVit": _LAST_STAGE,
    "timm.ConvNeXt": _LAST_STAGE,
    "torchvision.VisionTransformer": NetworkFamily(_last_named("ln_1"), "tokens", 1),
    "torchvision.SwinTransformer": _SWIN,
    "transformers.ViTModel": NetworkFamily(_last_named("layernorm_before"), "tokens", 1),
    "transformers.DeiTModel": NetworkFamily(_last_named("layernorm_before"), "tokens", 2),
    "transformers.SwinModel": _TOKEN_SWIN,
    "transformers.Swinv2Model": _TOKEN_SWIN,
}


@dataclass(frozen=True)
class TargetLayer:
    """A layer whose output can be read as a grid of features."""

    name: str
    module: nn.Module
    layout: Layout
    prefix_tokens: int = 0
    token_grid: tuple[int, int] = (0, 0)
    merges: bool = False  # as in a Swin, each stage halves that grid, rounding up

    def as_grid(self, output: Tensor) -> Tensor:
        """Reshape the layer's output, or its gradient, to (N, C, h, w)."""
        rows, columns = self.token_grid
        if self.layout == "tokens" and output.ndim == 3:
            while self.merges and rows * columns > output.shape[1]:
                rows, columns = (-(-side // 2) for side in (rows, columns))
            if output.shape[1] == self.prefix_tokens + rows * columns:
                return output[:, self.prefix_tokens :].unflatten(1, (rows, columns)).permute(0, 3, 1, 2)
        elif self.layout != "tokens" and output.ndim == 4:
            return output.permute(0, 3, 1, 2) if self.layout == "NHWC" else output
        raise InputError(
            f"Layer {self.name!r} gives shape {tuple(output.shape)}, which is not a grid laid out as "
            f"{self.layout}. Choose another layer or layout."
        )


def _backbone(model: Model, layer: nn.Module | None = None) -> tuple[Any, NetworkFamily | None]:
    """Find the first network of a known family inside `model`, or the one that holds `layer`."""
    for module in model.network.modules():
        for kind in type(module).__mro__:
            family = FAMILIES.get(f"{kind.__module__.partition('.')[0]}.{kind.__name__}")
            if family and (layer is None or layer in module.modules()):
                return module, family
    return model.network, None


def _is_plain_cnn(network: nn.Module) -> bool:
    """Tell whether it has convolutions, which are channels first, and nothing that works on tokens."""
    kinds = [type(module) for module in network.modules()]
    on_tokens = any(
        issubclass(kind, nn.LayerNorm | nn.RMSNorm) or "Attention" in kind.__name__ for kind in kinds
    )
    return not on_tokens and any(issubclass(kind, nn.Conv2d) for kind in kinds)


def token_grid(backbone: Any, images: Tensor) -> tuple[int, int]:
    """Count the rows and columns of the patches of a timm ViT that is given `images`."""
    return backbone.patch_embed.dynamic_feat_size(tuple(images.shape[-2:]))


def patch_grid(model: Model, backbone: Any, images: Tensor) -> tuple[int, int]:
    """Count the rows and columns of any transformer's patches, after whatever resizing `model` does."""
    if not hasattr(backbone, "patch_embed"):
        projection = next(module for module in backbone.modules() if isinstance(module, nn.Conv2d))
        return output_of(model, images[:1], projection).shape[-2:]  # type: ignore[return-value]
    if backbone is not model.network or not is_stock(backbone):
        images = output_of(model, images[:1], backbone.patch_embed, before=True)
    return token_grid(backbone, images)


def find_target_layer(
    model: Model, images: Tensor, layer: LayerLike = None, layout: Layout | None = None
) -> TargetLayer:
    """Return the family's own CAM layer, or the caller's. Its layout is declared, never guessed."""
    backbone, family = _backbone(model)
    modules = dict(model.network.named_modules())
    if layer is None and family:
        module = family.cam_layer(backbone)
    elif layer is None:
        module, its_layout = _last_feature_map(model, images)
        layout = layout or its_layout
    elif isinstance(layer, str) and layer not in modules:
        raise unknown("layer", layer, [name for name in modules if name])
    else:
        module = modules[layer] if isinstance(layer, str) else layer
    name = next((name for name, candidate in modules.items() if candidate is module), None)
    if name is None:
        raise InputError("That layer is not part of this model. Pass one of its modules, or a module's name.")
    if isinstance(module, ScriptModule):
        check_eager(module)
    backbone, family = _backbone(model, module)
    check_grid(model, images, module, backbone if family else None, sole=layer is None)
    layout = layout or _declared_layout(backbone, family, module)
    if layout is None and not family:
        channels_first = [grid.module for grid in _feature_maps(model, images) if grid.channels_first]
        layout = "NCHW" if module in channels_first else None
    if layout is None:
        raise InputError(f'The layout of layer {name!r} is not known. Pass layout="NCHW" or layout="NHWC".')
    if layout != "tokens":
        return TargetLayer(name, module, layout)
    if not family or family.layout != "tokens":
        raise NotApplicable(
            "Tokens can be put on a grid only for a known ViT or Swin. Choose a spatial layer."
        )
    prefix = getattr(backbone, "num_prefix_tokens", family.prefix_tokens)
    return TargetLayer(
        name, module, layout, prefix, patch_grid(model, backbone, images), family is _TOKEN_SWIN
    )


def _stages(backbone: Any) -> list[nn.Module]:
    """List the layers that a timm network itself declares to be feature maps."""
    info = getattr(backbone, "feature_info", None)
    modules = dict(backbone.named_modules())
    names = [stage.get("module") for stage in info] if isinstance(info, list) else []
    return [modules[name] for name in names if name and name in modules]


def _declared_layout(backbone: Any, family: NetworkFamily | None, module: nn.Module) -> Layout | None:
    if isinstance(module, nn.Conv2d | nn.BatchNorm2d) or _is_plain_cnn(backbone):
        return "NCHW"
    if family and (family.prefix_tokens or module in [family.cam_layer(backbone), *_stages(backbone)]):
        return family.layout
    if module in _stages(backbone):
        return "NHWC" if getattr(backbone, "output_fmt", None) == "NHWC" else "NCHW"
    return None


def _last_feature_map(model: Model, images: Tensor) -> tuple[nn.Module, Layout | None]:
    """Choose a layer for an unknown family: the last stage that timm declares, or the last feature map."""
    check_eager(model.network)
    maps = _feature_maps(model, images)
    plain = _is_plain_cnn(model.network)
    if not plain and (stages := [grid for grid in maps if grid.module in _stages(model.network)]):
        return stages[-1].module, None
    # A single channel among wider maps is a gate on them, and holds no features.
    last = next((grid for grid in reversed(maps) if grid.shape[0] > 1), maps[-1] if maps else None)
    if last and (plain or (last.channels_first and not last.before_tokens)):
        return last.module, "NCHW"
    kind = type(model.network).__name__
    if not maps:
        check_gradient(model, images)
        raise NotApplicable(f"No feature map leads to the output of this {kind}, so it can have no CAM.")
    listed = ", ".join(f"{grid.name} ({' x '.join(map(str, grid.shape))})" for grid in maps[-_MOST_LISTED:])
    raise NotApplicable(
        f"No feature map of this {kind} is clearly its last. Name one with layer=, or --layer. "
        f"The candidates are: {listed}."
    )


class _FeatureMap(NamedTuple):
    name: str
    module: nn.Module
    shape: tuple[int, ...]
    channels_first: bool  # it has the shape of a convolution's output, which is defined to be so
    before_tokens: bool  # a later layer works on a sequence, so positions are still to be mixed


def _feature_maps(model: Model, images: Tensor) -> list[_FeatureMap]:
    """Watch one pass for the grids that the logits depend on, in the order of their modules' last calls."""
    names = {module: name for name, module in model.network.named_modules()}
    logits, calls = watch(model, images[:1].detach().requires_grad_())
    reached = upstream(logits.grad_fn)
    outputs = {
        module: (tuple(call.output.shape[1:]), call.node)
        for (module, count), call in calls.items()
        if (module, count + 1) not in calls and (call.alone or call.output.ndim == 3)
    }
    used = [(module, shape) for module, (shape, node) in outputs.items() if node in reached]
    convolved = {shape for module, (shape, _) in outputs.items() if isinstance(module, nn.Conv2d)}
    widths = {shape[0] for shape in convolved}
    tokens = [index for index, (_, shape) in enumerate(used) if len(shape) == 2 and min(shape) > 1]
    return [
        _FeatureMap(
            names[module],
            module,
            shape,
            shape in convolved or (shape[0] in widths and shape[2] not in widths),
            index < max(tokens, default=0),
        )
        for index, (module, shape) in enumerate(used)
        if len(shape) == 3 and shape[1] * shape[2] > 1
    ]


def class_token_vit(model: Model) -> Any:
    """Return the ViT inside `model`, for methods that follow attention back from the class token."""
    vit, family = _backbone(model)
    readable = bool(family and family.prefix_tokens)
    if family is _VIT:
        fusable = all(hasattr(getattr(block, "attn", None), "fused_attn") for block in vit.blocks)
        readable = fusable and getattr(vit, "cls_token", None) is not None
    if not readable:
        check_eager(model.network)
        raise NotApplicable(
            "This method needs a timm ViT with a class token, or for rollout one of torchvision or "
            f"transformers, not a {type(vit).__name__}."
        )
    return vit


def unfuse_attention(attention: Any, undo: ExitStack) -> None:
    """Make a timm attention compute its matrix, which the fused kernel never does, until `undo` closes."""
    undo.callback(setattr, attention, "fused_attn", attention.fused_attn)
    attention.fused_attn = False


@contextmanager
def recording_attention(vit: Any) -> Iterator[list[Tensor]]:
    """Collect each block's (N, heads, T, T) attention."""
    matrices: list[Tensor] = []

    def record(module: nn.Module, inputs: object, output: Any) -> None:
        matrices.append(output if isinstance(output, Tensor) else output[1])

    def ask_for_weights(module: nn.Module, inputs: Any, options: dict[str, Any]) -> Any:
        return inputs, options | {"need_weights": True, "average_attn_weights": False}

    with ExitStack() as undo:
        if hasattr(vit, "blocks"):  # timm
            sources = [block.attn.attn_drop for block in vit.blocks]
            for block in vit.blocks:
                unfuse_attention(block.attn, undo)
        elif hasattr(vit, "config"):  # transformers
            sources = [module for module in vit.modules() if hasattr(module, "num_attention_heads")]
            undo.callback(setattr, vit.config, "_attn_implementation", vit.config._attn_implementation)
            vit.config._attn_implementation = "eager"
        else:
            sources = [block.self_attention for block in vit.encoder.layers]
            for source in sources:
                undo.enter_context(source.register_forward_pre_hook(ask_for_weights, with_kwargs=True))
        for source in sources:
            undo.enter_context(source.register_forward_hook(record))
        yield matrices
