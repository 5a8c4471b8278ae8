"""Google's ViT-B/16, moved from transformers' names into timm's class so that there is one ViT code path."""

from itertools import product

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

NAME = "google/vit-base-patch16-224"

_OUTER = {
    "patch_embed.proj": "vit.embeddings.patch_embeddings.projection",
    "norm": "vit.layernorm",
    "head": "classifier",
}
_BLOCK = {
    "norm1": "layernorm_before",
    "attn.proj": "attention.output.dense",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def create(pretrained: bool) -> nn.Module:
    # Drawing 86 million random weights takes seconds, so skip it when they are about to be replaced.
    with torch.device("meta" if pretrained else "cpu"):
        network = timm.create_model("vit_base_patch16_224")
    for module in network.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = 1e-12  # transformers' value; timm's is 1e-6
    if pretrained:
        weights = _renamed(load_file(hf_hub_download(NAME, "model.safetensors")))
        network.to_empty(device="cpu").load_state_dict(weights)
    return network


def _renamed(theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    ours = {
        "cls_token": theirs["vit.embeddings.cls_token"],
        "pos_embed": theirs["vit.embeddings.position_embeddings"],
    }
    for kind in ("weight", "bias"):
        ours |= {f"{new}.{kind}": theirs[f"{old}.{kind}"] for new, old in _OUTER.items()}
    return ours | block_weights(theirs, "vit.encoder.layer", _BLOCK)


def block_weights(theirs: dict[str, Tensor], prefix: str, names: dict[str, str]) -> dict[str, Tensor]:
    """Rename the weights of a ViT's twelve blocks from transformers' names to timm's."""
    ours: dict[str, Tensor] = {}
    for index, kind in product(range(12), ("weight", "bias")):
        block = f"blocks.{index}"
        layer = f"{prefix}.{index}"
        ours |= {f"{block}.{new}.{kind}": theirs[f"{layer}.{old}.{kind}"] for new, old in names.items()}
        ours[f"{block}.attn.qkv.{kind}"] = torch.cat(
            [theirs[f"{layer}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
        )
    return ours
