"""A start for small ViTs, which the wafer audit and the equal-size study share."""

from timm.layers import build_sincos2d_pos_embed
from timm.models import VisionTransformer
from torch import nn


def init_with_waves(vit: VisionTransformer) -> VisionTransformer:
    """Help a small ViT to learn in a short run, by sinusoidal positions and larger patch weights."""
    assert vit.pos_embed is not None
    vit.pos_embed.data[0, 1:] = build_sincos2d_pos_embed(vit.patch_embed.grid_size, vit.embed_dim, 100) / 2
    kernels = vit.patch_embed.proj.weight
    nn.init.normal_(kernels, std=kernels[0].numel() ** -0.5)
    return vit
