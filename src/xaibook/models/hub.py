"""Weights from the Hugging Face hub. Two ViTs move into timm's class, so that there is one ViT code path."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from xaibook.errors import InputError, WeightsUnavailable, describe
from xaibook.models.model import Model

GOOGLE_VIT = "google/vit-base-patch16-224"
DINO = "facebook/dinov2-small"
DINO_PATCH = 14

# From timm's names to transformers'.
_OUTER = {"patch_embed.proj": "embeddings.patch_embeddings.projection", "norm": "layernorm"}
_GOOGLE_BLOCK = {
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}
_DINO_BLOCK = {name: name for name in _GOOGLE_BLOCK}


@contextmanager
def downloading(name: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """Turn any failure of this `kind` inside into WeightsUnavailable."""
    try:
        yield
    except kind as error:  # the hub, its HTTP client and timm each have their own
        raise WeightsUnavailable(
            f"Cannot download the pretrained weights of {name} ({describe(error)}) Check the name and the "
            "connection to huggingface.co, or pass weights=PATH for a file on this machine."
        ) from error


def google_vit(pretrained: bool, **options: Any) -> nn.Module:
    # Drawing 86 million random weights takes seconds, so skip it when they are about to be replaced.
    with torch.device("meta" if pretrained else "cpu"):
        network = timm.create_model("vit_base_patch16_224", **options)
    for module in network.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = 1e-12  # transformers' value; timm's is 1e-6
    if pretrained:
        theirs = _download(GOOGLE_VIT)
        head = {f"head.{kind}": theirs[f"classifier.{kind}"] for kind in ("weight", "bias")}
        network.to_empty(device="cpu").load_state_dict(_renamed(theirs, _GOOGLE_BLOCK) | head)
    return network


def load_dino(side: int, *, pretrained: bool = True) -> Model:
    """Load DINOv2-S (Oquab et al., 2024) for `side` pixels. It has no head: use `forward_features`."""
    if side % DINO_PATCH:
        raise InputError(f"DINOv2 takes images whose side is a multiple of {DINO_PATCH}, not {side}.")
    network: Any = timm.create_model("vit_small_patch14_dinov2", img_size=side)
    if pretrained:
        with downloading(DINO):
            theirs = _download(DINO)
        ours = _renamed(theirs, _DINO_BLOCK)
        grid = [side // DINO_PATCH] * 2  # resampled with no antialiasing, as in transformers
        ours["pos_embed"] = resample_abs_pos_embed(ours["pos_embed"], grid, antialias=False)
        for index, k in product(range(12), (1, 2)):
            ours[f"blocks.{index}.ls{k}.gamma"] = theirs[f"encoder.layer.{index}.layer_scale{k}.lambda1"]
        network.load_state_dict(ours)
    config = network.pretrained_cfg
    return Model(network, DINO, config["mean"], config["std"]).eval()


def _download(name: str) -> dict[str, Tensor]:
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    return {key.removeprefix("vit."): value for key, value in weights.items()}


def _renamed(theirs: dict[str, Tensor], block_names: dict[str, str]) -> dict[str, Tensor]:
    """Give timm's names to the weights that both ViTs have."""
    ours = {
        "cls_token": theirs["embeddings.cls_token"],
        "pos_embed": theirs["embeddings.position_embeddings"],
    }
    names = block_names | {"attn.proj": "attention.output.dense"}
    for kind in ("weight", "bias"):
        ours |= {f"{new}.{kind}": theirs[f"{old}.{kind}"] for new, old in _OUTER.items()}
        for index in range(12):
            block = f"blocks.{index}"
            layer = f"encoder.layer.{index}"
            ours |= {f"{block}.{new}.{kind}": theirs[f"{layer}.{old}.{kind}"] for new, old in names.items()}
            ours[f"{block}.attn.qkv.{kind}"] = torch.cat(
                [theirs[f"{layer}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
            )
    return ours
