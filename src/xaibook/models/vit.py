"""The ViT that several chapters train, and starting any network from pretrained weights."""

from typing import Any, Literal

from timm.layers import build_sincos2d_pos_embed
from timm.models import VisionTransformer
from torch import nn

from xaibook.errors import InputError
from xaibook.models.loading import load_model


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
    """ViT-Tiny. `positions="waves"` starts from sines and larger patch weights, for a short training run."""
    network: Any = VisionTransformer(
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
    if positions == "waves":
        network.pos_embed.data[0, 1:] = build_sincos2d_pos_embed([side // patch] * 2, width, 100) / 2
        nn.init.normal_(network.patch_embed.proj.weight, std=(channels * patch**2) ** -0.5)
    if start is not None:  # timm fits the positions to another grid
        source = load_model(start).network
        source.set_input_size(img_size=(side, side))  # type: ignore[operator]
        _copy_fitting(network, source, start)
    return network


def start_from(network: nn.Module, start: str | None) -> nn.Module:
    if start is not None:
        _copy_fitting(network, load_model(start).network, start)
    return network


def _copy_fitting(network: nn.Module, source: nn.Module, name: str) -> None:
    """Copy every weight but the classifier's, and the stem's if the data has other channels."""
    own, given = network.state_dict(), source.state_dict()
    fitting = {key: value for key, value in given.items() if key in own and own[key].shape == value.shape}
    if len(own) - len(fitting) > 3:
        raise InputError(
            f"The weights of {name} do not fit this network. Use its size, or leave out `start`."
        )
    network.load_state_dict(fitting, strict=False)
