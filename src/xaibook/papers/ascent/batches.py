"""Batches for a concept model: images in some view, their true concepts, and a frozen backbone's tokens."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from xaibook.datasets.sample import Dataset, Sample, Vocabulary
from xaibook.models.kernels import fast_kernels
from xaibook.models.model import in_batches
from xaibook.papers.ascent.heads import ConceptTargets
from xaibook.papers.ascent.model import ConceptModel
from xaibook.seeding import fingerprint
from xaibook.store.snapshots import Snapshots


@dataclass(frozen=True)
class View:
    """Flip left to right, turn anticlockwise, zoom about the middle, and shift by shares of the side.

    A crop is a zoom above 1 with a shift. What comes into view from outside is black.
    """

    flip: bool = False
    degrees: float = 0.0
    zoom: float = 1.0
    shift: tuple[float, float] = (0.0, 0.0)

    @torch.autocast("cpu", enabled=False)  # a grid in bf16 would miss its pixels
    def of(self, sample: Sample) -> Sample:
        """Transform a square image, keeping its label and concepts. A part that leaves it is hidden."""
        # One matrix, on coordinates from -1 to 1, moves both the pixels and the points.
        cos = self.zoom * math.cos(math.radians(self.degrees))
        sin = self.zoom * math.sin(math.radians(self.degrees))
        mirror = -1 if self.flip else 1
        right, down = self.shift
        matrix = torch.tensor([[mirror * cos, sin, 2 * right], [-mirror * sin, cos, 2 * down], [0, 0, 1]])
        image = sample.image
        side = image.shape[-1]
        if self == View(self.flip):
            image = image.flip(-1) if self.flip else image  # exact, and far quicker
        else:
            grid = affine_grid(matrix.inverse()[None, :2], [1, *image.shape], align_corners=False)
            image = grid_sample(image[None], grid, align_corners=False)[0]
        if (parts := sample.parts) is not None:
            moved = (2 * parts.double() / side - 1) @ matrix[:2, :2].T.double() + matrix[:2, 2]
            parts = ((moved + 1) * side / 2).float()
            parts = parts.where(((parts >= 0) & (parts < side)).all(1, keepdim=True), math.nan)
        return Sample(sample.id, image, sample.label, concepts=sample.concepts, parts=parts)


def patches_of(parts: Tensor, side: int, grid: int) -> Tensor:
    """Return the row-major index of the patch that holds each point, or -1 for one hidden or outside."""
    inside = ((parts >= 0) & (parts < side)).all(-1)
    column, row = (parts.nan_to_num() * grid / side).long().clamp(max=grid - 1).unbind(-1)
    return torch.where(inside, row * grid + column, -1)


CHUNK = 50  # images whose tokens are cached together


class ConceptBatch(NamedTuple):
    ids: list[str]
    images: Tensor
    tokens: Tensor
    labels: Tensor
    truth: ConceptTargets
    rows: Tensor  # (B, parts): the patch of each part, or -1


def concept_targets(
    samples: Sequence[Sample], vocabulary: Vocabulary, grid: int
) -> tuple[ConceptTargets, Tensor]:
    """Put each present spatial concept at its visible parts' patches, and also return those patches."""
    present = torch.stack([sample.concepts for sample in samples if sample.concepts is not None]).float()
    parts = torch.stack([torch.zeros(0, 2) if sample.parts is None else sample.parts for sample in samples])
    rows = patches_of(parts, samples[0].image.shape[-1], grid)
    spatial = vocabulary.of_patches
    shows = [[part in vocabulary.parts[index] for index in spatial] for part in range(rows.shape[1])]
    holds = rows[:, None] == torch.arange(grid**2)[:, None]
    placed = (holds.float() @ torch.tensor(shows).float().view(len(shows), len(spatial))).clamp(max=1)
    image = present[:, vocabulary.of_image]
    anywhere = present[:, spatial]
    return ConceptTargets(image, placed * anywhere[:, None], torch.cat([image, anywhere], 1)), rows


class Feed:
    """One split, served to `model`. The tokens of the `cached` views are computed once, and kept on disk."""

    def __init__(
        self, data: Dataset, model: ConceptModel, cached: Collection[View] = (), cache: Path | None = None
    ) -> None:
        assert data.vocabulary is not None
        self.vocabulary = data.vocabulary
        self.model = model
        self.cached = cached
        self.cache = cache
        self.samples = data.loaded() if cached else data
        self.weights = model.backbone.fingerprint() if cached else ""
        self.device = next(model.parameters()).device
        self._tokens: dict[tuple[int, View], Tensor] = {}

    def __len__(self) -> int:
        return len(self.samples)

    def batch(self, indices: Sequence[int], views: Sequence[View]) -> ConceptBatch:
        samples = [view.of(sample) for sample, view in zip(self.samples.take(indices), views, strict=True)]
        images = torch.stack([sample.image for sample in samples]).to(self.device)
        if all(view in self.cached for view in views):
            pairs = zip(indices, views, strict=True)
            tokens = torch.stack([self._chunk(i // CHUNK, view)[i % CHUNK] for i, view in pairs]).to(
                self.device
            )
        else:
            tokens = self.model.tokens(images)
        truth, rows = concept_targets(samples, self.vocabulary, self.model.grid)
        labels = torch.tensor([sample.label for sample in samples], device=self.device)
        placed = ConceptTargets(*(part.to(self.device) for part in truth))
        return ConceptBatch([sample.id for sample in samples], images, tokens, labels, placed, rows)

    def _chunk(self, number: int, view: View) -> Tensor:
        if (number, view) not in self._tokens:
            samples = self.samples[number * CHUNK : (number + 1) * CHUNK]
            images = torch.stack([view.of(sample).image for sample in samples])
            stored = Snapshots("tokens", self.weights, fingerprint(images), cache=self.cache)
            if (latest := stored.latest()) is None:
                with torch.autocast(self.device.type, enabled=False), fast_kernels(self.model.backbone):
                    tokens = in_batches(
                        lambda part: self.model.tokens(part.to(self.device)).cpu(), images, 10
                    )
                latest = 0, {"tokens": tokens}
                stored.save(*latest)
            self._tokens[number, view] = latest[1]["tokens"]
        return self._tokens[number, view]
