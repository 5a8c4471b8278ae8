"""A backbone, a fusion and a concept head as one classifier: ASCENT-ViT, its baselines and its controls."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate, max_pool2d

from xaibook import settings
from xaibook.errors import InputError, NotApplicable, describe
from xaibook.models.hub import DINO, load_dino
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import Model, frozen_eval
from xaibook.papers.ascent.fusion import (
    CodeFusion,
    Encoder,
    Form,
    Noise,
    PaperFusion,
    PyramidSource,
    make_fusion,
)
from xaibook.papers.ascent.heads import AttentionHead, BottleneckHead, ConceptOutput, ConceptTargets

Head = Literal["attention", "bottleneck"]
WIDTH = 128  # this and the next two are the digit transformer's
HEADS = 2
DROPOUT = 0.1


def load_backbone(backbone: ModelLike, side: int, pretrained: bool = True) -> Model:
    if backbone == DINO:
        return load_dino(side, pretrained=pretrained)
    if backbone == "digit_transformer":
        return Model(DigitTransformer(), "digit_transformer", (0.1307,), (0.3081,))
    return load_model(backbone, pretrained=pretrained)


class ConceptModel(nn.Module):
    """A classifier that decides through named concepts. By default it is ASCENT-ViT as its paper has it.

    Called on images in [0, 1], it returns `logits`, and the attention over the concepts of the `image` and
    of each of its `patches`. `explain` and `audit` take it as a model.

    Args:
        backbone: A ViT, DeiT, DINO or Swin of timm's, as `load_model` takes it; "facebook/dinov2-small"; or
            "digit_transformer". A module is shared, not copied.
        classes: The number of classes.
        concepts: The numbers of global and of spatial concepts. Either may be 0.
        shape: The images' channels and side.
        head: "attention" is ConceptTransformer's, and "bottleneck" a concept bottleneck.
        fusion: "paper", "code" or "none"; the ablation "mlp"; or the controls "self_attention" and "scaled".
        pyramid: "learned", or the controls "frozen", "noise" and "one_scale".
        psi: The strength of the fusion.
        stem: The width of the encoder's first layers. The later ones are twice and four times as wide.
        encoder_side: The side to which the encoder resizes the images, if it does.
        heads: The heads of the deformable attention: 16, or 8 in the code's form.
    """

    def __init__(
        self,
        backbone: ModelLike,
        classes: int,
        concepts: tuple[int, int],
        shape: tuple[int, int] = (3, 224),
        *,
        head: Head = "attention",
        fusion: Form = "paper",
        pyramid: PyramidSource = "learned",
        psi: float = 1.0,
        stem: int = 64,
        encoder_side: int | None = None,
        heads: int | None = None,
    ) -> None:
        super().__init__()
        given = {"head": head, "fusion": fusion, "pyramid": pyramid, "psi": psi, "stem": stem, "heads": heads}
        settings.changed("ConceptModel", ConceptModel, given | {"encoder_side": encoder_side})
        if classes < 1 or min(concepts) < 0 or not sum(concepts):
            raise InputError(f"A concept model needs a class and a concept, not {classes} and {concepts}.")
        channels, side = shape
        self.backbone = load_backbone(backbone, side)
        self.prefix = int(getattr(self.backbone.network, "cls_token", None) is not None)
        _, count, width = self._probe(channels, side).shape
        self.grid = math.isqrt(count - self.prefix)
        # The head comes first, so that one seed gives every variant the same one.
        self.head = (AttentionHead if head == "attention" else BottleneckHead)(width, *concepts, classes)
        # Nothing is fused into a class token, so with no spatial concept it would leave the fusion unused.
        self.pool = None if self.prefix and concepts[1] else nn.Parameter(torch.zeros(width))
        side = encoder_side or side
        maps = Noise(side, width) if pyramid == "noise" else Encoder(channels, side, width, stem, pyramid)
        self.fusion = make_fusion(fusion, maps, width, self.prefix, self.grid**2, heads, psi)

    def forward(self, images: Tensor, tokens: Tensor | None = None) -> ConceptOutput:
        """Classify `images`. Their `tokens`, if they are at hand, spare the backbone's pass."""
        tokens = self.tokens(images) if tokens is None else tokens
        return self.read(self.fusion.joined(tokens, self.added(images, tokens)))

    def tokens(self, images: Tensor) -> Tensor:
        """Return the backbone's last tokens: any class token, then the patches. Swin's grid is doubled."""
        network: Any = self.backbone.network
        features = network.forward_features(self.backbone.normalised(images))
        if features.ndim == 4 and getattr(network, "output_fmt", None) == "NHWC":
            return interpolate(features.permute(0, 3, 1, 2), scale_factor=2, mode="bilinear").flatten(2).mT
        return torch.cat([features[:, : self.prefix], features[:, network.num_prefix_tokens :]], 1)

    def added(self, images: Tensor, tokens: Tensor) -> Tensor:
        return self.fusion.added(tokens, self.backbone.normalised(images))

    def read(self, fused: Tensor, intervention: ConceptTargets | None = None) -> ConceptOutput:
        """Apply the head to fused tokens. The true concepts in `intervention` override the predicted ones."""
        if self.pool is None:
            return self.head(fused[:, 0], fused[:, 1:], intervention)
        pooled = ((fused @ self.pool).softmax(1)[..., None] * fused).sum(1)
        return self.head(pooled, fused[:, self.prefix :], intervention)

    def loss(
        self,
        reading: ConceptOutput,
        labels: Tensor,
        truth: Sequence[Tensor],
        concepts: float = 1.0,
        sparsity: float = 0.5,
    ) -> Tensor:
        """Return the head's training loss, as a scalar.

        Args:
            reading: The model's output for B images.
            labels: Their (B,) classes.
            truth: Their concepts as 0 and 1: (B, global), (B, patches, spatial) and (B, global + spatial).
            concepts, sparsity: The attention head's weights for its concept error and for its entropy.
        """
        return self.head.loss(reading, labels, ConceptTargets(*truth), concepts, sparsity)

    def sampling(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Find where each patch of (B, channels, side, side) `images` samples the pyramid.

        Returns:
            The (B, N, heads, levels, points, 2) places in shares of the width and height, and their weights.
            In the code's form, each patch reads around its successor, and the last has no weight.
        """
        if not isinstance(self.fusion, PaperFusion | CodeFusion):
            raise NotApplicable('Sampling points by patch are those of fusion="paper" and "code".')
        return self.fusion.sampling(self.tokens(images))

    def _probe(self, channels: int, side: int) -> Tensor:
        try:
            with frozen_eval(self.backbone):
                return self.tokens(self.backbone.place(torch.zeros(1, channels, side, side)))
        except (AttributeError, AssertionError, RuntimeError) as error:
            raise InputError(
                f"The backbone gives no tokens for {channels} channels of {side} pixels ({describe(error)}). "
                "Use a ViT, DeiT, DINO or Swin, with images of its own size."
            ) from error


class DigitTransformer(nn.Module):
    """ConceptTransformer's backbone for MNIST (Rigotti et al., 2022), after Hassani et al.'s compact one.

    One convolution makes a token of every two by two pixels. There is no class token.
    """

    num_prefix_tokens = 0

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Conv2d(1, WIDTH, 3, 1, 1, bias=False)
        self.layers = nn.Sequential(QuickDropout(), _Layer(0.0), _Layer(0.1), nn.LayerNorm(WIDTH))
        nn.init.kaiming_normal_(self.embed.weight)

    def forward_features(self, images: Tensor) -> Tensor:
        features = self.embed(images).contiguous(memory_format=torch.channels_last)
        tokens = max_pool2d(features, 3, 2, 1).relu().flatten(2).mT
        angles = torch.arange(tokens.shape[1])[:, None] / 10000 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        return self.layers(tokens + torch.stack([angles.sin(), angles.cos()], 2).flatten(1).to(tokens.device))


class QuickDropout(nn.Module):
    """Dropout that gets four choices from each random number. On a CPU, torch's is a quarter of a step."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return values
        bits = values.new_empty(values.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        kept = bits.view(torch.int16)[: values.numel()].view(values.shape) >= round(2**16 * (DROPOUT - 0.5))
        return values * kept.view(torch.uint8).to(values.dtype).div_(1 - DROPOUT)


class _Layer(nn.Module):
    def __init__(self, drop_path: float) -> None:
        super().__init__()
        self.before = nn.LayerNorm(WIDTH)
        self.between = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.project, self.hidden, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.drop = QuickDropout()
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(self.before(tokens)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attention = self.drop(((query / key.shape[-1] ** 0.5) @ key.mT).softmax(-1))
        attended = self.project((attention @ value).transpose(1, 2).flatten(2))
        tokens = self.between(tokens + self.drop_path(self.drop(attended)))
        return tokens + self.drop_path(self.drop(self.output(self.drop(gelu(self.hidden(tokens))))))
