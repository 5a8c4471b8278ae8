"""Two heads that classify through named concepts, with their losses."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, dropout

HEADS = 2  # this and the dropout are in effect in ConceptTransformer's code, whatever its model asks for
DROPOUT = 0.1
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
        image: (B, global concepts): the attention of the image, which sums to 1.
        patches: (B, N, spatial concepts): that of each patch, row by row.
        bottleneck: (B, all concepts): a bottleneck's logits.
    """

    logits: Tensor
    image: Tensor
    patches: Tensor
    bottleneck: Tensor | None = None


def normalised(rows: Tensor) -> Tensor:
    """Divide each row by its sum. An empty one stays empty."""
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
        """Return the logits and the heads' mean attention, which non-empty `intervention` rows replace."""
        keys = self.key(self.concepts).unflatten(1, (HEADS, -1))
        values = self.value(self.concepts).unflatten(1, (HEADS, -1))
        # The concepts are fewer than the queries, so both projections are applied on their side.
        probes = torch.einsum("chd,hdw->hcw", keys, self.query.weight.unflatten(0, (HEADS, -1)))
        votes = torch.einsum("chd,khd->hck", values, self.output.weight.unflatten(1, (HEADS, -1)))
        scores = torch.einsum("bnw,hcw->bnhc", queries, probes) / keys.shape[2] ** 0.5
        attention = dropout(scores.softmax(-1, dtype=self.concepts.dtype), DROPOUT, self.training)
        if intervention is not None:
            known = intervention.any(-1)[..., None, None]
            attention = torch.where(known, normalised(intervention)[:, :, None], attention)
        logits = torch.einsum("bnhc,hck->bnk", attention, votes) + self.output.bias
        return dropout(logits, DROPOUT, self.training).mean(1), attention.mean(2)


def _attend(stream: ConceptStream | None, queries: Tensor, truth: Tensor | None) -> tuple[Tensor, Tensor]:
    return stream(queries, truth) if stream else (queries.new_zeros(()), queries[..., :0])


class AttentionHead(nn.Module):
    """ConceptTransformer's head: one stream for the image and one for the patches, whose logits add."""

    def __init__(self, width: int, of_image: int, of_patches: int, classes: int) -> None:
        super().__init__()
        self.image = ConceptStream(width, of_image, classes) if of_image else None
        self.patches = ConceptStream(width, of_patches, classes) if of_patches else None

    def forward(self, pooled: Tensor, patches: Tensor, intervention: ConceptTargets | None) -> ConceptOutput:
        true_image = intervention.image[:, None] if intervention else None
        true_patches = intervention.patches if intervention else None
        image_logits, of_image = _attend(self.image, pooled[:, None], true_image)
        patch_logits, of_patches = _attend(self.patches, patches, true_patches)
        return ConceptOutput(image_logits + patch_logits, of_image[:, 0], of_patches)

    def loss(
        self, output: ConceptOutput, labels: Tensor, truth: ConceptTargets, concepts: float, sparsity: float
    ) -> Tensor:
        r"""Return :math:`\mathrm{CE} + \lambda \sum_\mathrm{streams} \mathrm{mean}_\mathrm{labelled\ rows}
        \|A - T\|^2 + \mu \sum_\mathrm{streams} \mathrm{mean}(-A \log A)`, where each row of T sums to 1."""
        total = cross_entropy(output.logits, labels)
        for attention, target in ((output.image, truth.image), (output.patches, truth.patches)):
            if attention.shape[-1]:
                kept = target.any(-1)
                error = (attention[kept] - normalised(target[kept])).square().sum() / kept.sum().clamp(min=1)
                total = total + concepts * error - sparsity * (attention * (attention + 1e-8).log()).mean()
        return total


class BottleneckHead(nn.Module):
    r"""A joint concept bottleneck: :math:`W_2\,\sigma(W_1 z)` (Koh et al., 2020).

    It has no patches, so its output gives each one the image's probabilities, scaled to sum to 1.
    """

    imbalance: Tensor

    def __init__(self, width: int, of_image: int, of_patches: int, classes: int) -> None:
        super().__init__()
        self.sizes = [of_image, of_patches]
        self.concepts = nn.Linear(width, sum(self.sizes))
        self.output = nn.Linear(sum(self.sizes), classes)
        self.register_buffer("imbalance", torch.ones(sum(self.sizes)))

    def balance(self, present: Tensor) -> None:
        """Weigh each concept's positives by how rare they are in the training images' `present`."""
        self.imbalance.copy_((1 - present).sum(0).clamp(min=1) / present.sum(0).clamp(min=1))

    def forward(self, pooled: Tensor, patches: Tensor, intervention: ConceptTargets | None) -> ConceptOutput:
        concept_logits = self.concepts(pooled).to(self.imbalance.dtype)
        probabilities = concept_logits.sigmoid()
        if intervention is not None:
            probabilities = probabilities.where(intervention.present.isnan(), intervention.present)
        of_image, of_patches = map(normalised, probabilities.split(self.sizes, 1))
        of_patches = of_patches[:, None].expand(-1, patches.shape[1], -1)
        return ConceptOutput(self.output(probabilities), of_image, of_patches, concept_logits)

    def loss(
        self, output: ConceptOutput, labels: Tensor, truth: ConceptTargets, concepts: float, sparsity: float
    ) -> Tensor:
        r"""Return :math:`(\mathrm{CE} + w \sum_j \mathrm{BCE}_j) / (1 + w C)`, where w is always 0.01."""
        assert output.bottleneck is not None
        mean = binary_cross_entropy_with_logits(output.bottleneck, truth.present, pos_weight=self.imbalance)
        weight = JOINT_WEIGHT * len(self.imbalance)
        return (cross_entropy(output.logits, labels) + weight * mean) / (1 + weight)
