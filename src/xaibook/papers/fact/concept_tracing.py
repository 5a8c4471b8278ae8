"""Choose a sample of concepts and their top images, and trace each concept onto the encoders' grids."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from xaibook.datasets.sample import Dataset
from xaibook.experiments.context import Context, in_parts, split
from xaibook.papers.fact.baselines import Craft, Crp
from xaibook.papers.fact.bcos_study import batches, map_batches
from xaibook.papers.fact.measures import LEAST_IMAGES, count_for_share, on_grid, top_images
from xaibook.seeding import derive_seed, global_seed
from xaibook.store.snapshots import PartResult

ALL = -1  # in place of a class: a concept that all classes share
MATCHED_AREA = 0.1
ConceptSource = Literal["fact", "channels", "crp", "craft", "class_marker"]
Selection = dict[int, dict[str, float]]  # each concept's activation in its top images, strongest first


class Concepts(Protocol):
    def activations(self, images: Tensor) -> Tensor: ...
    def batch_maps(self, images: Tensor, concepts: Sequence[Sequence[int]]) -> list[Tensor]: ...


class ClassMarker:
    """A control that is active on every image that it is shown, and points nowhere."""

    def activations(self, images: Tensor) -> Tensor:
        return 1 + torch.rand(len(images), 1) / 1000  # the selection needs an order

    def batch_maps(self, images: Tensor, concepts: Sequence[Sequence[int]]) -> list[Tensor]:
        return list(torch.ones_like(images[:, :1]))


def by_image(selection: Selection) -> dict[str, list[int]]:
    """List each image's concepts. Images with equally many are neighbours, so no backward pass is wasted."""
    wanted = defaultdict(list)
    for concept, top in selection.items():
        for name in top:
            wanted[name].append(concept)
    return dict(sorted(wanted.items(), key=lambda item: -len(item[1])))


@dataclass(frozen=True)
class Tracer:
    """Traces the concepts of one `source`, for encoders whose features have the sizes `grids`.

    A group's result has its `selection`, its count of `eligible` concepts, and its `traces` in parts. Those
    follow the order of `by_image`, with each image's `labels`, and for each of its concepts the map's
    `extents` and by encoder the `weights` of the map and of its top pixels, as (2, *grid).
    """

    source: ConceptSource
    grids: Mapping[str, tuple[int, ...]]
    seed: int

    def concepts(self, model: Any, examples: Dataset | None, context: Context) -> Concepts:
        """Build the concepts of `model`. CRAFT fits those of one class to its `examples`."""
        if examples is not None:
            return Craft(
                model, torch.stack([sample.image for sample in examples.loaded()]).to(context.device)
            )
        if self.source == "class_marker":
            return ClassMarker()
        return Crp(model) if self.source == "crp" else model

    def shared(self, model: nn.Module, data: Dataset, count: int, context: Context) -> PartResult:
        """Trace `count` concepts that all classes share."""
        label = f"Activating {self.source}"
        results = in_parts(label, self._activate, model, [(part,) for part in split(data)], context)
        with global_seed(derive_seed(self.seed, str(ALL), "concepts")):
            chosen = _select(torch.cat([result["activations"] for result in results]), data.ids, count)
        wanted = by_image(chosen["selection"])
        parts = [(part, [wanted[name] for name in part.ids]) for part in split(data.only(list(wanted)))]
        return chosen | {"traces": in_parts(f"Tracing {self.source}", self._trace, model, parts, context)}

    def of_class(
        self,
        model: nn.Module,
        group: int,
        data: Dataset,
        examples: Dataset | None,
        count: int,
        context: Context,
    ) -> PartResult:
        """Trace `count` concepts of the class `group`, whose images are `data`."""
        concepts = self.concepts(model, examples, context)
        data = data.loaded()
        with global_seed(derive_seed(self.seed, str(group), "concepts")):
            chosen = _select(map_batches(concepts.activations, data, context)[0], data.ids, count)
        wanted = by_image(chosen["selection"])
        data = data.only(list(wanted))
        return chosen | {
            "traces": [self.trace(concepts, data, [*wanted.values()], context)] if wanted else []
        }

    def trace(
        self, concepts: Concepts, data: Dataset, wanted: list[list[int]], context: Context
    ) -> PartResult:
        """Trace the `wanted` concepts of each image."""
        labels: list[Any] = []
        extents = []
        weights = defaultdict(list)
        for images, batch_labels in batches(data, context):
            here = slice(len(labels), len(labels) + len(images))
            labels += batch_labels
            for name, maps in zip(data.ids[here], concepts.batch_maps(images, wanted[here]), strict=True):
                extents.append(count_for_share(maps) / maps[0].numel())
                both = torch.stack([maps, top_pixels(maps, derive_seed(self.seed, name, "ties"))], 1)
                for encoder, grid in self.grids.items():
                    weights[encoder].append(on_grid(both.flatten(0, 1), grid).unflatten(0, (-1, 2)).cpu())
        stacked = {encoder: torch.cat(parts) for encoder, parts in weights.items()}
        return {"labels": labels, "extents": torch.cat(extents), "weights": stacked}

    def _activate(self, model: nn.Module, data: Dataset, context: Context) -> PartResult:
        return {"activations": map_batches(self.concepts(model, None, context).activations, data, context)[0]}

    def _trace(
        self, model: nn.Module, data: Dataset, wanted: list[list[int]], context: Context
    ) -> PartResult:
        return self.trace(self.concepts(model, None, context), data, wanted, context)


def _select(activations: Tensor, ids: list[str], count: int) -> PartResult:
    """Draw `count` of the concepts that have enough images, by the global generator."""
    tops = {j: top_images(activations[:, j]) for j in torch.randperm(activations.shape[1]).tolist()}
    eligible = [j for j, top in tops.items() if len(top) >= LEAST_IMAGES]
    selection = {
        j: dict(zip((ids[i] for i in tops[j].tolist()), activations[tops[j], j].tolist(), strict=True))
        for j in eligible[:count]
    }
    return {"selection": selection, "eligible": len(eligible)}


def top_pixels(maps: Tensor, seed: int) -> Tensor:
    """Put 1 on each map's highest pixels, with ties in a seeded random order."""
    order = torch.randperm(maps[0].numel(), generator=torch.Generator().manual_seed(seed)).to(maps.device)
    values = maps.flatten(1)[:, order]
    count = round(MATCHED_AREA * len(order))
    lowest = values.topk(max(count, 1), sorted=False).values.amin(1, keepdim=True)  # far quicker than a sort
    above = values > lowest
    tied = values == lowest
    top = above | (tied & (tied.cumsum(1) <= count - above.sum(1, keepdim=True)))
    return torch.zeros_like(values).index_copy(1, order, top.to(values)).view(maps.shape)
