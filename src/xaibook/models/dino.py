"""DINOv2-S (Oquab et al., 2024), moved from transformers' names into timm's class."""

from itertools import product
from typing import Any

import timm
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from xaibook.errors import InputError
from xaibook.models.google_vit import block_weights
from xaibook.models.loading import downloading
from xaibook.models.model import Model

NAME = "facebook/dinov2-small"
PATCH = 14
_BLOCK = {
    "norm1": "norm1",
    "attn.proj": "attention.output.dense",
    "norm2": "norm2",
    "mlp.fc1": "mlp.fc1",
    "mlp.fc2": "mlp.fc2",
}


def load_dino(side: int, *, pretrained: bool = True) -> Model:
    """Load it for images of `side` pixels. It has no classifier: use `network.forward_features`."""
    if side % PATCH:
        raise InputError(f"DINOv2 takes images whose side is a multiple of {PATCH}, not {side}.")
    network: Any = timm.create_model("vit_small_patch14_dinov2", img_size=side)
    if pretrained:
        with downloading(NAME):
            theirs = load_file(hf_hub_download(NAME, "model.safetensors"))
        network.load_state_dict(_renamed(theirs, side // PATCH))
    config = network.pretrained_cfg
    return Model(network, NAME, config["mean"], config["std"]).eval()


def _renamed(theirs: dict[str, Tensor], grid: int) -> dict[str, Tensor]:
    positions = theirs["embeddings.position_embeddings"]
    ours = {
        "cls_token": theirs["embeddings.cls_token"],
        "pos_embed": resample_abs_pos_embed(positions, [grid, grid], antialias=False),  # as transformers does
    }
    for kind in ("weight", "bias"):
        ours[f"patch_embed.proj.{kind}"] = theirs[f"embeddings.patch_embeddings.projection.{kind}"]
        ours[f"norm.{kind}"] = theirs[f"layernorm.{kind}"]
    for index, scale in product(range(12), (1, 2)):
        ours[f"blocks.{index}.ls{scale}.gamma"] = theirs[f"encoder.layer.{index}.layer_scale{scale}.lambda1"]
    return ours | block_weights(theirs, "encoder.layer", _BLOCK)
