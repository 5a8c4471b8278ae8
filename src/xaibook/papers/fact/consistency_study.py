"""The studies behind the C²-score: an encoder's view of the test images, and a set of concepts under it."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from xaibook.datasets.sample import Dataset
from xaibook.errors import DataMissing, InputError
from xaibook.experiments.context import Context, Recheck, in_parts, joined, resumed
from xaibook.experiments.studies import Outcome, Tables
from xaibook.models.hub import DINO, load_dino
from xaibook.models.loading import load_model
from xaibook.papers.fact.bcos_study import map_batches, map_in_parts
from xaibook.papers.fact.concept_tracing import ALL, ConceptSource, Selection, Tracer, by_image
from xaibook.papers.fact.dictionary_study import OnBackbone
from xaibook.papers.fact.measures import (
    LEAST_IMAGES,
    c2_score,
    concept_consistency,
    mean_cosines,
    on_grid,
    random_map,
    region_means,
    top_images,
)
from xaibook.seeding import derive_seed, fingerprint, global_seed
from xaibook.store.snapshots import PartResult

DRAWS = 3  # of the random concept
MATCHED_IMAGES = 10
FOLDS = 10  # of the test images, for a jackknife


class _Encoded(NamedTuple):
    """What scoring needs of an encoder. It is read once a study: ImageNet's features take 10 GB."""

    features: Callable[[list[str]], Tensor]
    grid: tuple[int, ...]
    centre: Tensor
    baseline: pd.Series


@dataclass(frozen=True, kw_only=True)
class _OnSomeClasses(OnBackbone):
    classes: int | None = None

    def test_set(self, context: Context) -> Dataset:
        """Return the test images, or those of the first `classes` classes in a seeded order."""
        data = self.bcos().photos(context)
        if self.classes is None:
            return data
        members = _by_class(data)
        chosen = sorted(members, key=lambda label: derive_seed(self.seed, str(label), "classes"))
        kept = {name for label in chosen[: self.classes] for name in members[label]}
        return data.only([name for name in data.ids if name in kept])


@dataclass(frozen=True, kw_only=True)
class EncoderStudy(_OnSomeClasses):
    """An encoder's mean feature (`centre`), and the random concept's consistency (`baselines`) over all
    classes and within each. The images' features stay in the cache, as its weights.
    """

    kind = "encoder"
    version = 1
    encoder: str = DINO
    side: int = 224

    def features(self, ids: list[str], context: Context) -> Tensor:
        model = load_dino(self.side) if self.encoder == DINO else load_model(self.encoder)
        data = self.bcos().photos(context, size=self.side).only(ids)
        features, _ = map_in_parts(f"Encoding with {self.encoder}", self._encode, model, data, context)
        return features.contiguous()

    def _encode(self, model: Any, images: Tensor) -> Tensor:
        images = model.normalised(functional.interpolate(images, self.side, mode="bilinear"))
        (last,) = model.network.forward_intermediates(images, indices=1, norm=True, intermediates_only=True)
        return last.half()

    def run(self, context: Context) -> Outcome:
        data = self.test_set(context)
        if self.classes is None:
            features = self.features(data.ids, context)
        else:
            every = context.outcome(replace(self, classes=None)).state()["features"]
            features = _lookup(self.bcos().photos(context).ids, every)(data.ids)
        centre = torch.stack([image.double().mean((1, 2)) for image in features]).mean(0)
        lookup = _lookup(data.ids, features)
        rows = [
            resumed((group, draw), partial(self._baseline, group, draw, ids, lookup, centre), context)
            for group, ids in {ALL: data.ids, **_by_class(data)}.items()
            for draw in range(DRAWS)
        ]
        tables = {
            "baselines": pd.DataFrame(rows),
            "centre": pd.DataFrame({"channel": range(len(centre)), "mean": centre.numpy()}),
        }
        return Outcome(tables, weights=safetensors.torch.save({"features": features}))

    def recheck(self, context: Recheck) -> Tables:
        group, ids = context.draws.choice(sorted(_by_class(self.test_set(context)).items()))
        row = self._baseline(
            group, 0, ids, partial(self.features, context=context), _centre(context.outcome(self))
        )
        return {"baselines": pd.DataFrame([row])}

    def _baseline(
        self, group: int, draw: int, ids: list[str], features: Callable[[list[str]], Tensor], centre: Tensor
    ) -> dict[str, Any]:
        def noise(name: str) -> Tensor:
            seed = derive_seed(self.seed, name, f"random concept {draw}")
            return random_map(self.side, torch.Generator().manual_seed(seed))

        if group != ALL:
            ids = [ids[i] for i in top_images(torch.stack([noise(name).sum() for name in ids]))]
        encoded = features(ids)
        maps = torch.cat([on_grid(noise(name)[None], encoded.shape[2:]) for name in ids])
        consistency = concept_consistency(encoded, maps, maps.sum((1, 2)), centre)
        return {"group": group, "draw": draw, "consistency": consistency}


@dataclass(frozen=True, kw_only=True)
class ConsistencyStudy(_OnSomeClasses):
    """A seeded sample of concepts: their top images (`photos`), and their `scores` under each encoder.

    A score's `variant` is "plain", or a control: the maps "shuffled" among the concept's images, or "flat";
    its top "ten" images; each map's top "tenth" of the pixels; both, as "matched"; or "raw", not centred.
    For a jackknife over the images, `folds` has each mean consistency with a tenth of them left out.

    Attributes:
        source: Whose concepts. CRP and CRAFT are those of the standard network's layer4.
        concepts: How many to score.
        classes: Score on the test images of only so many classes, drawn at random.
        encoders: DINOv2, or timm names.
        side: The size at which the encoders see the images.
        craft_photos: The training images of each class that CRAFT is fitted on.
    """

    kind = "consistency"
    version = 5
    source: ConceptSource
    concepts: int
    encoders: Sequence[str] = (DINO,)
    side: int = 224
    craft_photos: int = 20

    def builds_on(self) -> dict[str, int]:
        return super().builds_on() | {"study encoder": EncoderStudy.version}

    def run(self, context: Context) -> Outcome:
        data = self.test_set(context)
        model = self._model(context)
        encoded = {}
        for encoder in self.encoders:
            outcome = context.outcome(self._encoder_study(encoder))
            encoded[encoder] = self._encoded(outcome, data.ids, outcome.state()["features"])
        tracer = self._tracer(encoded)
        if self.source in ("craft", "class_marker"):
            groups = _by_class(data)
            examples = self._examples(context)
            count = math.ceil(self.concepts / len(groups))
            parts = [(group, data.only(ids), examples(group), count) for group, ids in groups.items()]
            results = in_parts(f"Tracing {self.source}", tracer.of_class, model, parts, context)
            traced = dict(zip(groups, results, strict=True))
        else:
            traced = {ALL: tracer.shared(model, data, self.concepts, context)}
        scored = [
            self._score(group, result["selection"], result["traces"], encoded, context)
            for group, result in traced.items()
            if result["selection"]
        ]
        if not scored:
            raise InputError(f"No {self.source} concept is active on {LEAST_IMAGES} images. Score more.")
        tables = {name: joined(scored, name) for name in scored[0]}
        by_fold = tables["folds"].groupby(["encoder", "variant", "fold"], as_index=False, sort=False)
        tables["folds"] = by_fold.mean()
        return Outcome(tables, {"eligible": sum(result["eligible"] for result in traced.values())})

    def recheck(self, context: Recheck) -> Tables:
        """Recompute one concept on its recorded images, under the first encoder."""
        data = self.bcos().photos(context)
        model = self._model(context)
        by_concept = context.outcome(self).tables["photos"].groupby(["group", "concept"])
        names, rows = context.draws.choice(list(by_concept))
        group, concept = map(int, names)
        if not set(ids := list(rows["sample"])) <= set(data.ids):
            raise DataMissing(f"This copy of {data.name} lacks some of their images.")
        data = data.only(ids)
        study = self._encoder_study(self.encoders[0])
        encoded = {study.encoder: self._encoded(context.outcome(study), ids, study.features(ids, context))}
        tracer = self._tracer(encoded)
        concepts = tracer.concepts(model, self._examples(context)(group), context)
        with global_seed(self.seed):
            strengths = map_batches(concepts.activations, data, context)[0][:, concept].tolist()
        trace = tracer.trace(concepts, data, [[concept]] * len(ids), context)
        selection = {concept: dict(zip(ids, strengths, strict=True))}
        tables = self._score(group, selection, [trace], encoded, context)
        return {name: tables[name] for name in ("photos", "scores")}

    def _encoder_study(self, encoder: str) -> EncoderStudy:
        return EncoderStudy(
            backbone=self.backbone, classes=self.classes, encoder=encoder, side=self.side, seed=self.seed
        )

    def _encoded(self, outcome: Outcome, ids: list[str], features: Tensor) -> _Encoded:
        rows = outcome.tables["baselines"]
        baseline = rows[(rows["group"] == ALL) != (self.source == "craft")]["consistency"]
        return _Encoded(_lookup(ids, features), tuple(features.shape[2:]), _centre(outcome), baseline)

    def _tracer(self, encoded: Mapping[str, _Encoded]) -> Tracer:
        return Tracer(self.source, {name: encoder.grid for name, encoder in encoded.items()}, self.seed)

    def _model(self, context: Context) -> nn.Module:
        """Load the network that holds the concepts."""
        if self.source == "fact":
            return self.fact(context)
        if self.source == "channels":
            return self.channels(context)
        return nn.Identity() if self.source == "class_marker" else self.bcos().standard_model(context)

    def _examples(self, context: Context) -> Callable[[int], Dataset | None]:
        """Map a class to the training images that CRAFT is fitted on. Other sources have none."""
        if self.source != "craft":
            return lambda _: None
        train_set = self.bcos().photos(context, training=True)
        members = _by_class(train_set)
        return lambda group: train_set.only(members[group][: self.craft_photos])

    def _score(
        self,
        group: int,
        selection: Selection,
        traces: Sequence[PartResult],
        encoded: Mapping[str, _Encoded],
        context: Context,
    ) -> Tables:
        wanted = by_image(selection)
        labels = dict(zip(wanted, (label for part in traces for label in part["labels"]), strict=True))
        pairs = ((concept, name) for name, own in wanted.items() for concept in own)
        places = {pair: i for i, pair in enumerate(pairs)}
        extents = torch.cat([part["extents"] for part in traces]).tolist()
        images = [
            [group, concept, name, labels[name], strength, extents[places[concept, name]]]
            for concept, top in selection.items()
            for name, strength in top.items()
        ]
        scores = []
        folds = []
        for encoder, view in encoded.items():
            weights = torch.cat([part["weights"][encoder] for part in traces])
            for concept, top in selection.items():
                maps = weights[[places[concept, name] for name in top]]
                seed = derive_seed(self.seed, f"{group} {concept}", "shuffle")
                variants = resumed(
                    fingerprint(encoder, seed, top, maps), partial(_variants, view, top, maps, seed), context
                )
                for variant, (value, *without) in variants.items():
                    folds += [[encoder, variant, fold, left] for fold, left in enumerate(without)]
                    score = math.nan if variant == "raw" else c2_score(value, view.baseline)
                    scores.append([group, concept, encoder, variant, value, score])
        return {
            "photos": pd.DataFrame(
                images, columns=["group", "concept", "sample", "label", "activation", "extent"]
            ),
            "scores": pd.DataFrame(
                scores, columns=["group", "concept", "encoder", "variant", "consistency", "c2"]
            ),
            "folds": pd.DataFrame(folds, columns=["encoder", "variant", "fold", "consistency"]),
        }


def _variants(encoded: _Encoded, top: dict[str, float], maps: Tensor, seed: int) -> dict[str, list[float]]:
    """Return each variant's consistency on all the concept's images, and then without each fold."""
    own, tenth = maps.unbind(1)
    cycle = torch.randperm(len(maps), generator=torch.Generator().manual_seed(seed))
    shuffled = torch.empty_like(own).index_copy(0, cycle, own[cycle.roll(1)])  # no image keeps its own
    kinds = {"plain": own, "shuffled": shuffled, "flat": torch.ones_like(own), "tenth": tenth}
    raw = region_means(encoded.features(list(top)), torch.stack([*kinds.values()], 1))
    means = dict(zip(kinds, (raw - encoded.centre).unbind(1), strict=True))
    means |= {"ten": means["plain"][:MATCHED_IMAGES], "matched": means["tenth"][:MATCHED_IMAGES]}
    folds = torch.tensor([derive_seed(0, name, "fold") % FOLDS for name in top])
    strengths = torch.tensor([*top.values()]) * (folds != torch.arange(-1, FOLDS)[:, None])
    means["raw"] = raw[:, 0]
    return {name: mean_cosines(x, strengths[:, : len(x)]).tolist() for name, x in means.items()}


def _by_class(data: Dataset) -> dict[int, list[str]]:
    members = defaultdict[Any, list[str]](list)
    for name in data.ids:
        members[data.label(name)].append(name)
    return dict(sorted(members.items()))


def _lookup(ids: list[str], values: Tensor) -> Callable[[list[str]], Tensor]:
    places = {name: i for i, name in enumerate(ids)}
    return lambda wanted: values if wanted == ids else values[[places[name] for name in wanted]]


def _centre(outcome: Outcome) -> Tensor:
    return torch.tensor(outcome.tables["centre"]["mean"].tolist())
