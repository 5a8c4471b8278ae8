"""An initialisation with which a small ViT learns in a short training run."""

from timm.layers import build_sincos2d_pos_embed
from timm.models import VisionTransformer
from torch import nn


def init_with_waves(vit: VisionTransformer) -> VisionTransformer:
    """Start the position embedding from sines and cosines, and the patch embedding from larger weights."""
    assert vit.pos_embed is not None
    vit.pos_embed.data[0, 1:] = build_sincos2d_pos_embed(vit.patch_embed.grid_size, vit.embed_dim, 100) / 2
    kernels = vit.patch_embed.proj.weight
    nn.init.normal_(kernels, std=kernels[0].numel() ** -0.5)
    return vit
