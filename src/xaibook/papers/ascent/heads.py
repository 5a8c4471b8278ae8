"""Two heads that classify through named concepts, with their losses."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, dropout

HEADS, DROPOUT = 2, 0.1  # in effect in ConceptTransformer's code, whatever its model asks for
JOINT_WEIGHT = 0.01


class ConceptTargets(NamedTuple):
    """The true concepts, as 0 and 1. A row of `image` or `patches` with none says nothing, as does a NaN.

    Attributes:
        image: (B, global concepts).
        patches: (B, N, spatial concepts).
        present: (B, all concepts), the global ones first, wherever in the image they show.
    """

    image: Tensor
    patches: Tensor
    present: Tensor


class ConceptOutput(NamedTuple):
    """What a concept model makes of images.

    Attributes:
        logits: (B, classes).
        image: (B, global concepts): the attention of the whole image, which sums to 1.
        patches: (B, N, spatial concepts): that of each patch, row by row.
        bottleneck: (B, all concepts): a bottleneck's logits.
    """

    logits: Tensor
    image: Tensor
    patches: Tensor
    bottleneck: Tensor | None = None


def normalised(rows: Tensor) -> Tensor:
    """Each row over its sum. An empty one stays empty."""
    return rows / rows.sum(-1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny)


class ConceptStream(nn.Module):
    r""":math:`A = \mathrm{softmax}(X W_q (E W_k)^\top / \sqrt{d})` over the concepts E, and the logits are
    the mean over the queries X of :math:`(A E W_v) W_o + b` (Rigotti et al., 2022).
    """

    def __init__(self, width: int, concepts: int, classes: int) -> None:
        super().__init__()
        self.concepts = nn.Parameter(nn.init.trunc_normal_(torch.empty(concepts, width), std=width**-0.5))
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.output = nn.Linear(width, classes)

    def forward(self, queries: Tensor, intervention: Tensor | None) -> tuple[Tensor, Tensor]:
        """An `intervention`, the ground-truth concepts, overrides the predicted ones."""
        keys, values = (each(self.concepts).unflatten(1, (HEADS, -1)) for each in (self.key, self.value))
        # The concepts are fewer than the queries, so both projections are applied on their side.
        probes = torch.einsum("chd,hdw->hcw", keys, self.query.weight.unflatten(0, (HEADS, -1)))
        votes = torch.einsum("chd,khd->hck", values, self.output.weight.unflatten(1, (HEADS, -1)))
        scores = torch.einsum("bnw,hcw->bnhc", queries, probes) / keys.shape[2] ** 0.5
        attention = dropout(scores.softmax(-1, dtype=self.concepts.dtype), DROPOUT, self.training)
        if intervention is not None:
            attention = torch.where(
                intervention.any(-1)[..., None, None], normalised(intervention)[:, :, None], attention
            )
        logits = torch.einsum("bnhc,hck->bnk", attention, votes) + self.output.bias
        return dropout(logits, DROPOUT, self.training).mean(1), attention.mean(2)


class AttentionHead(nn.Module):
    """ConceptTransformer's head: one stream for the image and one for the patches, whose logits add."""

    def __init__(self, width: int, of_image: int, of_patches: int, classes: int) -> None:
        super().__init__()
        self.image = ConceptStream(width, of_image, classes) if of_image else None
        self.patches = ConceptStream(width, of_patches, classes) if of_patches else None

    def forward(
        self, whole: Tensor, patches: Tensor, intervention: ConceptTargets | None = None
    ) -> ConceptOutput:
        given = (None, None) if intervention is None else (intervention.image[:, None], intervention.patches)
        (first, of_image), (second, of_patches) = (
            (0, queries[..., :0]) if stream is None else stream(queries, rows)
            for stream, queries, rows in zip(
                (self.image, self.patches), (whole[:, None], patches), given, strict=True
            )
        )
        return ConceptOutput(first + second, of_image[:, 0], of_patches)  # type: ignore[arg-type]

    def loss(
        self, read: ConceptOutput, labels: Tensor, truth: ConceptTargets, concepts: float, sparsity: float
    ) -> Tensor:
        r""":math:`\mathrm{CE} + \lambda \sum_\mathrm{streams} \mathrm{mean}_\mathrm{labelled\ rows}
        \|A - T\|^2 + \mu \sum_\mathrm{streams} \mathrm{mean}(-A \log A)`, where each row of T sums to 1."""
        total = cross_entropy(read.logits, labels)
        for attention, wanted in ((read.image, truth.image), (read.patches, truth.patches)):
            if attention.shape[-1]:
                kept = wanted.any(-1)
                error = (attention[kept] - normalised(wanted[kept])).square().sum() / kept.sum().clamp(min=1)
                total = total + concepts * error - sparsity * (attention * (attention + 1e-8).log()).mean()
        return total


class BottleneckHead(nn.Module):
    r"""A joint concept bottleneck: :math:`W_2\,\sigma(W_1 z)` (Koh et al., 2020).

    It has no patches, so its reading gives each one the whole image's probabilities, scaled to sum to 1.
    """

    imbalance: Tensor

    def __init__(self, width: int, of_image: int, of_patches: int, classes: int) -> None:
        super().__init__()
        self.sizes, count = [of_image, of_patches], of_image + of_patches
        self.concepts, self.output = nn.Linear(width, count), nn.Linear(count, classes)
        self.register_buffer("imbalance", torch.ones(count))

    def balance(self, present: Tensor) -> None:
        """Weigh each concept's positives by how rare they are in the training images' `present`."""
        self.imbalance.copy_((1 - present).sum(0).clamp(min=1) / present.sum(0).clamp(min=1))

    def forward(
        self, whole: Tensor, patches: Tensor, intervention: ConceptTargets | None = None
    ) -> ConceptOutput:
        scores = self.concepts(whole).to(self.imbalance.dtype)
        beliefs = (
            scores.sigmoid()
            if intervention is None
            else scores.sigmoid().where(intervention.present.isnan(), intervention.present)
        )
        of_image, of_patches = map(normalised, beliefs.split(self.sizes, 1))
        return ConceptOutput(
            self.output(beliefs), of_image, of_patches[:, None].expand(-1, patches.shape[1], -1), scores
        )

    def loss(
        self, read: ConceptOutput, labels: Tensor, truth: ConceptTargets, concepts: float, sparsity: float
    ) -> Tensor:
        r""":math:`(\mathrm{CE} + w \sum_j \mathrm{BCE}_j) / (1 + w C)`, where w is always 0.01."""
        assert read.bottleneck is not None
        mean = binary_cross_entropy_with_logits(read.bottleneck, truth.present, pos_weight=self.imbalance)
        weight = JOINT_WEIGHT * len(self.imbalance)
        return (cross_entropy(read.logits, labels) + weight * mean) / (1 + weight)
