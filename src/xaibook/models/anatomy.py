"""The one place that knows each family's CAM target layer, its layout, its tokens and its attention."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from xaibook.errors import InputError, NotApplicable, unknown
from xaibook.models.model import Model

Layout = Literal["NCHW", "NHWC", "tokens"]
LayerLike = str | nn.Module | None  # a name, a module, or the family's own
_MOST_LISTED = 12  # candidate layers, in an error message


class NetworkFamily(NamedTuple):
    """Where CAMs read a family's features, and how that layer and the network's stages are laid out."""

    cam_layer: Callable[[Any], nn.Module]
    layout: Layout


# After a ViT's last attention only the class token reaches the output, so CAMs read just before it.
_VIT = NetworkFamily(lambda net: net.blocks[-1].norm1, "tokens")
_LAST_STAGE = NetworkFamily(lambda net: net.stages[-1], "NCHW")
_SWIN = NetworkFamily(lambda net: net.norm, "NHWC")

# By timm's class name. Subclasses, such as distilled DeiT, follow their base.
FAMILIES = {
    "ResNet": NetworkFamily(lambda net: net.layer4, "NCHW"),
    "DenseNet": NetworkFamily(lambda net: net.features.norm5, "NCHW"),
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
class TargetLayer:
    """A layer whose output can be read as a grid of features."""

    name: str
    module: nn.Module
    layout: Layout
    prefix_tokens: int = 0
    token_grid: tuple[int, int] = (0, 0)

    def as_grid(self, output: Tensor) -> Tensor:
        """Reshape the layer's output, or its gradient, to (N, C, h, w)."""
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


def _backbone(model: Model) -> tuple[Any, NetworkFamily | None]:
    """Find the first timm network of a known family inside `model`, however the caller has wrapped it."""
    for module in model.network.modules():
        for kind in type(module).__mro__:
            if kind.__module__.startswith("timm.") and kind.__name__ in FAMILIES:
                return module, FAMILIES[kind.__name__]
    return model.network, None


def _is_plain_cnn(network: nn.Module) -> bool:
    """Tell whether it has convolutions, which are channels first, and nothing that works on tokens."""
    kinds = [type(module) for module in network.modules()]
    on_tokens = any(
        issubclass(kind, nn.LayerNorm | nn.RMSNorm) or "Attention" in kind.__name__ for kind in kinds
    )
    return not on_tokens and any(issubclass(kind, nn.Conv2d) for kind in kinds)


def token_grid(backbone: Any, images: Tensor) -> tuple[int, int]:
    """Count the rows and columns of a ViT's patches."""
    return backbone.patch_embed.dynamic_feat_size(tuple(images.shape[-2:]))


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
    layout = layout or _declared_layout(backbone, family, module)
    if layout is None and not family:
        channels_first = [grid.module for grid in _feature_maps(model, images) if grid.channels_first]
        layout = "NCHW" if module in channels_first else None
    if layout is None:
        raise InputError(f'The layout of layer {name!r} is not known. Pass layout="NCHW" or layout="NHWC".')
    if layout != "tokens":
        return TargetLayer(name, module, layout)
    if family is not _VIT:
        raise NotApplicable("Tokens can be put back on a grid only for timm's ViTs. Choose a spatial layer.")
    return TargetLayer(name, module, layout, backbone.num_prefix_tokens, token_grid(backbone, images))


def _stages(backbone: Any) -> list[nn.Module]:
    """List the layers that a timm network itself declares to be feature maps."""
    info = getattr(backbone, "feature_info", None)
    modules = dict(backbone.named_modules())
    names = [stage.get("module") for stage in info] if isinstance(info, list) else []
    return [modules[name] for name in names if name and name in modules]


def _declared_layout(backbone: Any, family: NetworkFamily | None, module: nn.Module) -> Layout | None:
    if isinstance(module, nn.Conv2d | nn.BatchNorm2d) or _is_plain_cnn(backbone):
        return "NCHW"
    if family and (family is _VIT or module in [family.cam_layer(backbone), *_stages(backbone)]):
        return family.layout
    if module in _stages(backbone):
        return "NHWC" if getattr(backbone, "output_fmt", None) == "NHWC" else "NCHW"
    return None


def _last_feature_map(model: Model, images: Tensor) -> tuple[nn.Module, Layout | None]:
    """Choose a layer for an unknown family: the last stage that timm declares, or the last feature map."""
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
    outputs: dict[nn.Module, tuple[tuple[int, ...], Any]] = {}
    names = {module: name for name, module in model.network.named_modules()}

    def record(module: nn.Module, inputs: object, output: Any) -> Tensor | None:
        first = output[0] if isinstance(output, tuple) and output else output
        if not isinstance(first, Tensor) or not first.is_floating_point():
            return None
        if first is output and output.grad_fn is None:
            output = first = output.detach().requires_grad_().clone()
        outputs.pop(module, None)
        if first is output or first.ndim == 3:
            outputs[module] = tuple(first.shape[1:]), first.grad_fn
        return output if first is output else None

    with ExitStack() as hooks, torch.enable_grad():
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(module.register_forward_hook(record))
        reached = _autograd_nodes(model(images[:1].detach()).grad_fn)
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


def _autograd_nodes(node: Any) -> set[Any]:
    """Collect every step of autograd's graph that leads to `node`."""
    visited = set()
    waiting = [node]
    while waiting:
        if (node := waiting.pop()) is not None and node not in visited:
            visited.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return visited


def class_token_vit(model: Model) -> Any:
    """Return the ViT inside `model`, for methods that follow attention back from the class token."""
    backbone, family = _backbone(model)
    plain = family is _VIT and getattr(backbone, "cls_token", None) is not None
    if not plain or not all(hasattr(getattr(block, "attn", None), "fused_attn") for block in backbone.blocks):
        raise NotApplicable(
            f"This method needs a timm ViT with a class token, not a {type(backbone).__name__}."
        )
    return backbone


def unfuse_attention(attention: Any, undo: ExitStack) -> None:
    """Make a timm attention compute its matrix, which the fused kernel never does, until `undo` closes."""
    undo.callback(setattr, attention, "fused_attn", attention.fused_attn)
    attention.fused_attn = False


@contextmanager
def recording_attention(vit: Any) -> Iterator[list[Tensor]]:
    """Collect each block's (N, heads, T, T) attention."""
    matrices: list[Tensor] = []
    with ExitStack() as undo:
        for block in vit.blocks:
            unfuse_attention(block.attn, undo)
            dropout = block.attn.attn_drop
            undo.enter_context(dropout.register_forward_hook(lambda _, __, output: matrices.append(output)))
        yield matrices
