"""What ASCENT-ViT adds to a backbone's tokens, in its paper and in its code, and what its controls add."""

from typing import Literal

import torch
from timm.layers import Attention, Mlp
from torch import Tensor, nn
from torch.nn.functional import pad

from xaibook.models.model import parameter_count
from xaibook.papers.ascent.deformable import DeformableAttention
from xaibook.papers.ascent.pyramid import Encoder, Noise

Form = Literal["none", "paper", "code", "mlp", "self_attention", "scaled"]
SAMPLES = 12  # of each head, over all levels


class Fusion(nn.Module):
    """Leaves the tokens as they are. Every fusion takes (B, prefix + N, D), with any class token first."""

    def __init__(self, psi: float = 0.0) -> None:
        super().__init__()
        self.psi = psi

    def added(self, tokens: Tensor, images: Tensor) -> Tensor:
        """Return the learned term, which is the only way in for the image."""
        return torch.zeros_like(tokens)

    def joined(self, tokens: Tensor, added: Tensor) -> Tensor:
        return tokens + added


class Scaled(Fusion):
    r""":math:`(1 + \psi)\, x`: what the released code does before it has learned anything."""

    def joined(self, tokens: Tensor, added: Tensor) -> Tensor:
        return (1 + self.psi) * tokens + added


class Normed(Fusion):
    r""":math:`\mathrm{LN}(z + \psi\, I \odot t)` on the patches, for some term t. The class token passes."""

    def __init__(self, width: int, prefix: int, psi: float) -> None:
        super().__init__(psi)
        self.prefix = prefix
        self.norm = nn.LayerNorm(width, 1e-6)
        self.gate = nn.Parameter(torch.full((width,), 0.01))

    def added(self, tokens: Tensor, images: Tensor) -> Tensor:
        if not self.psi:
            return torch.zeros_like(tokens)
        return pad(self.psi * self.gate * self.term(tokens[:, self.prefix :], images), (0, 0, self.prefix, 0))

    def term(self, patches: Tensor, images: Tensor) -> Tensor:
        raise NotImplementedError

    def joined(self, tokens: Tensor, added: Tensor) -> Tensor:
        return torch.cat([tokens[:, : self.prefix], self.norm((tokens + added)[:, self.prefix :])], 1)


class PyramidReader(nn.Module):
    r""":math:`\mathrm{MSDA}(\mathrm{LN}(z), \mathrm{LN}(c))`, where c is the image's pyramid."""

    def __init__(self, pyramid: Encoder | Noise, width: int, heads: int) -> None:
        super().__init__()
        levels = len(pyramid.sides)
        self.pyramid = pyramid
        self.query_norm = nn.LayerNorm(width, 1e-6)
        self.map_norm = nn.LayerNorm(width, 1e-6)
        self.attention = DeformableAttention(width, heads, levels, SAMPLES // levels)

    def forward(self, queries: Tensor, images: Tensor) -> Tensor:
        return self.attention(self.query_norm(queries), list(map(self.map_norm, self.pyramid(images))))

    def sampling(self, queries: Tensor) -> tuple[Tensor, Tensor]:
        return self.attention.sampling(self.query_norm(queries), self.pyramid.sides)


class PaperFusion(Normed):
    r"""The paper's DMSF: :math:`\mathrm{LN}(z + \psi\, I \odot \mathrm{MSDA})`, with I from 0.01."""

    def __init__(self, reader: PyramidReader, width: int, prefix: int, psi: float) -> None:
        super().__init__(width, prefix, psi)
        self.reader = reader

    def term(self, patches: Tensor, images: Tensor) -> Tensor:
        return self.reader(patches, images)


class CodeFusion(Scaled):
    r""":math:`(1 + \psi)\, x + \psi\, I \odot \mathrm{MSDA}` on all tokens, with I from 0.

    As in the authors' code, the queries are the first N tokens, the class token among them. So each patch
    reads around its successor, and the last reads nothing.
    """

    def __init__(self, reader: PyramidReader, width: int, prefix: int, psi: float) -> None:
        super().__init__(psi)
        self.reader = reader
        self.prefix = prefix
        self.gate = nn.Parameter(torch.zeros(width))

    def added(self, tokens: Tensor, images: Tensor) -> Tensor:
        attended = self.reader(tokens[:, : tokens.shape[1] - self.prefix], images)
        return pad(self.psi * self.gate * attended, (0, 0, 0, self.prefix))


class MlpFusion(Fusion):
    r""":math:`x + \psi\, g(c)`, where g is an MLP from the pyramid's cells to the tokens.

    It is our guess at the ablation with the encoder alone, after a disabled variant in the authors' code.
    """

    def __init__(self, pyramid: Encoder | Noise, tokens: int, psi: float) -> None:
        super().__init__(psi)
        self.pyramid = pyramid
        self.mix = Mlp(sum(side**2 for side in pyramid.sides), 512, tokens, nn.ReLU)

    def added(self, tokens: Tensor, images: Tensor) -> Tensor:
        cells = torch.cat([level.flatten(1, 2) for level in self.pyramid(images)], 1)
        return self.psi * self.mix(cells.transpose(1, 2)).transpose(1, 2)


class SelfAttentionFusion(Normed):
    """The paper's form around a transformer block on the patches, of about `size` parameters in all."""

    def __init__(self, size: int, width: int, heads: int, prefix: int, psi: float) -> None:
        super().__init__(width, prefix, psi)
        self.attend = nn.Sequential(nn.LayerNorm(width, 1e-6), Attention(width, heads, qkv_bias=True))
        hidden = max(1, round((size - parameter_count(self) - 3 * width) / (2 * width + 1)))
        self.mix = nn.Sequential(nn.LayerNorm(width, 1e-6), Mlp(width, hidden))

    def term(self, patches: Tensor, images: Tensor) -> Tensor:
        attended = self.attend(patches)
        return attended + self.mix(patches + attended)


def make_fusion(
    form: Form, pyramid: Encoder | Noise, width: int, prefix: int, patches: int, heads: int | None, psi: float
) -> Fusion:
    if form in ("none", "scaled"):
        return Fusion() if form == "none" else Scaled(psi)
    if form == "mlp":
        return MlpFusion(pyramid, prefix + patches, psi)
    heads = heads or (8 if form == "code" else 16)
    reader = PyramidReader(pyramid, width, heads)
    fusion = (CodeFusion if form == "code" else PaperFusion)(reader, width, prefix, psi)
    if form == "self_attention":
        return SelfAttentionFusion(parameter_count(fusion), width, heads, prefix, psi)
    return fusion
