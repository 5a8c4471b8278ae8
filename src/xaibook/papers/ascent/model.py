"""A backbone, a fusion and a concept head as one classifier: ASCENT-ViT, its baselines and its controls."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from xaibook import settings
from xaibook.errors import InputError, NotApplicable, describe
from xaibook.models import dino
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import Model, frozen_eval
from xaibook.papers.ascent.digit_transformer import DigitTransformer
from xaibook.papers.ascent.fusion import Form, PaperFusion, make_fusion
from xaibook.papers.ascent.heads import AttentionHead, BottleneckHead, ConceptOutput, ConceptTargets
from xaibook.papers.ascent.pyramid import Encoder, Noise, PyramidSource

Head = Literal["attention", "bottleneck"]


def load_backbone(backbone: ModelLike, side: int, pretrained: bool = True) -> Model:
    if backbone == dino.NAME:
        return dino.load_dino(side, pretrained=pretrained)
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
        """
        if not isinstance(self.fusion, PaperFusion):
            raise NotApplicable('Sampling points by patch are those of fusion="paper".')
        return self.fusion.reader.sampling(self.tokens(images)[:, self.prefix :])

    def _probe(self, channels: int, side: int) -> Tensor:
        try:
            with frozen_eval(self.backbone):
                return self.tokens(self.backbone.place(torch.zeros(1, channels, side, side)))
        except (AttributeError, AssertionError, RuntimeError) as error:
            raise InputError(
                f"The backbone gives no tokens for {channels} channels of {side} pixels ({describe(error)}). "
                "Use a ViT, DeiT, DINO or Swin, with images of its own size."
            ) from error
