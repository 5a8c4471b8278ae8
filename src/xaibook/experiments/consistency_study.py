"""The studies behind the C²-score: an encoder's view of the test photos, and a set of concepts under it."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from xaibook.concepts.craft import Craft
from xaibook.concepts.crp import Crp
from xaibook.concepts.traces import Fact
from xaibook.datasets.sample import Dataset
from xaibook.errors import DataMissing, InputError
from xaibook.experiments.bcos_study import over
from xaibook.experiments.dictionary_study import DictionaryStudy, OnBackbone, from_cache
from xaibook.experiments.studies import Find, Outcome
from xaibook.metrics.consistency import (
    LEAST_IMAGES,
    c2_score,
    concept_consistency,
    on_grid,
    random_map,
    top_images,
)
from xaibook.metrics.dictionaries import fewest_holding
from xaibook.models import dino
from xaibook.models.loading import load_model
from xaibook.seeding import derive_seed, global_seed

ALL = -1  # in place of a class: a concept that all classes share
DRAWS = 3  # of the random concept
MATCHED_IMAGES, MATCHED_AREA = 10, 0.1


class Concepts(Protocol):
    def activations(self, images: Tensor) -> Tensor: ...
    def maps(self, image: Tensor, concepts: Sequence[int]) -> Tensor: ...


class ClassMarker:
    """A control that is active on every image that it is shown, and points nowhere."""

    def activations(self, images: Tensor) -> Tensor:
        return 1 + torch.rand(len(images), 1) / 1000  # the selection needs an order

    def maps(self, image: Tensor, concepts: Sequence[int]) -> Tensor:
        return torch.ones_like(image[:1])


@dataclass(frozen=True, kw_only=True)
class EncoderStudy(OnBackbone):
    """An encoder's mean feature (`centre`), and the random concept's consistency (`baselines`) over all
    classes and within each. The photos' features stay in the cache, as its weights.
    """

    kind = "encoder"
    version = 1
    encoder: str = dino.NAME
    side: int = 224

    def features(self, ids: list[str], device: torch.device) -> Tensor:
        model = dino.load_dino(self.side) if self.encoder == dino.NAME else load_model(self.encoder)
        network: Any = model.to(device).network

        def encode(images: Tensor) -> Tensor:
            images = model.normalised(functional.interpolate(images, self.side, mode="bilinear"))
            return network.forward_intermediates(images, indices=1, norm=True, intermediates_only=True)[
                0
            ].half()

        return over(encode, self.bcos().photos(size=self.side).only(ids), device)[0].contiguous()

    def run(self, device: torch.device) -> Outcome:
        data = self.bcos().photos()
        features, rows = self.features(data.ids, device), []
        centre = torch.stack([each.double().mean((1, 2)) for each in features]).mean(0)
        for group, ids in {ALL: data.ids, **_by_class(data)}.items():
            own = _lookup(data.ids, features)
            rows += [self._baseline(group, draw, ids, own, centre) for draw in range(DRAWS)]
        tables = {
            "baselines": pd.DataFrame(rows),
            "centre": pd.DataFrame({"channel": range(len(centre)), "mean": centre.numpy()}),
        }
        return Outcome(tables, weights=safetensors.torch.save({"features": features}))

    def recheck(
        self, recorded: Find, photos: int, draws: random.Random, device: torch.device
    ) -> dict[str, pd.DataFrame]:
        group, ids = draws.choice(sorted(_by_class(self.bcos().photos()).items()))
        row = self._baseline(group, 0, ids, lambda some: self.features(some, device), _centre(recorded(self)))
        return {"baselines": pd.DataFrame([row])}

    def _baseline(
        self, group: int, draw: int, ids: list[str], features: Callable[[list[str]], Tensor], centre: Tensor
    ) -> dict[str, Any]:
        def noise(name: str) -> Tensor:
            seed = derive_seed(self.seed, name, f"random concept {draw}")
            return random_map(self.side, torch.Generator().manual_seed(seed))

        if group != ALL:
            ids = [ids[at] for at in top_images(torch.stack([noise(name).sum() for name in ids]))]
        seen = features(ids)
        maps = torch.cat([on_grid(noise(name)[None], seen.shape[2:]) for name in ids])
        found = concept_consistency(seen, maps, maps.sum((1, 2)), centre)
        return {"group": group, "draw": draw, "consistency": found}


@dataclass(frozen=True, kw_only=True)
class ConsistencyStudy(OnBackbone):
    """A seeded sample of concepts: their top photos (`photos`), and their `scores` under each encoder.

    A score's `variant` is "plain", or a control: the maps "shuffled" among the concept's photos, or "flat";
    its top "ten" photos; each map's top "tenth" of the pixels; both, as "matched"; or "raw", not centred.

    Attributes:
        source: Whose concepts. CRP and CRAFT are those of the standard network's layer4.
        concepts: How many to score.
        encoders: DINOv2, or timm names.
        side: The size at which the encoders see the photos.
        craft_photos: The training photos of each class that CRAFT is fitted on.
    """

    kind = "consistency"
    version = 1 + DictionaryStudy.version + EncoderStudy.version
    source: Literal["fact", "channels", "crp", "craft", "class_marker"]
    concepts: int
    encoders: Sequence[str] = (dino.NAME,)
    side: int = 224
    craft_photos: int = 20

    def run(self, device: torch.device) -> Outcome:
        find, data, chosen = from_cache(device), self.bcos().photos(), []
        groups = _by_class(data) if self.source in ("craft", "class_marker") else {ALL: data.ids}
        make, features, eligible = self._maker(find, device), {}, 0
        for encoder in self.encoders:
            features[encoder] = _lookup(data.ids, find(self._seen_by(encoder)).state()["features"])
        for group, ids in groups.items():
            concepts = make(group)
            with global_seed(derive_seed(self.seed, str(group), "concepts")):
                activations = over(concepts.activations, data.only(ids), device)[0]
                tops = {
                    j: top_images(activations[:, j]) for j in torch.randperm(activations.shape[1]).tolist()
                }
            scored = [j for j, top in tops.items() if len(top) >= LEAST_IMAGES]
            eligible += len(scored)
            picked = scored[: math.ceil(self.concepts / len(groups))]
            selection = {j: {ids[at]: float(activations[at, j]) for at in tops[j]} for j in picked}
            if selection:
                chosen.append(self._score(group, concepts, selection, features, find, device))
        if not chosen:
            raise InputError(
                f"No {self.source} concept is active on {LEAST_IMAGES} photos. Score more photos."
            )
        tables = {name: pd.concat([each[name] for each in chosen], ignore_index=True) for name in chosen[0]}
        return Outcome(tables, {"eligible": eligible})

    def recheck(
        self, recorded: Find, photos: int, draws: random.Random, device: torch.device
    ) -> dict[str, pd.DataFrame]:
        """One concept on its recorded photos, under the first encoder."""
        data, make = self.bcos().photos(), self._maker(recorded, device)
        (group, concept), rows = draws.choice(
            list(recorded(self).tables["photos"].groupby(["group", "concept"]))
        )
        if not set(ids := list(rows["sample"])) <= set(data.ids):
            raise DataMissing(f"This copy of {data.name} lacks some of their photos.")
        concepts, encoder = make(int(group)), self._seen_by(self.encoders[0])
        with global_seed(self.seed):
            strengths = over(concepts.activations, data.only(ids), device)[0][:, concept].tolist()
        features = {encoder.encoder: _lookup(ids, encoder.features(ids, device))}
        selection = {int(concept): dict(zip(ids, strengths, strict=True))}
        return self._score(int(group), concepts, selection, features, recorded, device)

    def _seen_by(self, encoder: str) -> EncoderStudy:
        return EncoderStudy(backbone=self.backbone, encoder=encoder, side=self.side, seed=self.seed)

    def _maker(self, find: Find, device: torch.device) -> Callable[[int], Concepts]:
        """From a class, or ALL, to its concepts."""
        shared: Concepts = ClassMarker()
        if self.source == "craft":
            model, train = self.bcos().standard_model(device), self.bcos().photos(training=True)
            members = _by_class(train)
            return lambda group: Craft(
                model,
                torch.stack([each.image for each in train.only(members[group][: self.craft_photos])]).to(
                    device
                ),
            )
        if self.source == "fact":
            shared = self.fact(find, device)
        elif self.source == "channels":
            shared = Fact(find(self.bcos()).model(), self.layer).to(device)
        elif self.source == "crp":
            shared = Crp(self.bcos().standard_model(device))
        return lambda _: shared

    def _score(
        self,
        group: int,
        concepts: Concepts,
        selection: dict[int, dict[str, float]],
        features: dict[str, Callable[[list[str]], Tensor]],
        find: Find,
        device: torch.device,
    ) -> dict[str, pd.DataFrame]:
        """`selection` holds each concept's activation in its top photos, strongest first."""
        data, asked = self.bcos().photos(), defaultdict(list)
        for concept, top in selection.items():
            for name in top:
                asked[name].append(concept)
        grids = {encoder: seen(list(asked)[:1]).shape[2:] for encoder, seen in features.items()}
        weights, described = dict[tuple[int, str, str], Tensor](), {}
        for name, own in tqdm(asked.items(), desc=f"Tracing {self.source}", unit="image", leave=False):
            sample = data.read(name)
            maps = concepts.maps(sample.image.to(device), own).cpu()
            both = torch.stack([maps, _top_pixels(maps, derive_seed(self.seed, name, "ties"))], 1)
            for concept, pair, extent in zip(own, both, fewest_holding(maps) / maps[0].numel(), strict=True):
                described[concept, name] = sample.label, float(extent)
                weights |= {(concept, name, encoder): on_grid(pair, grid) for encoder, grid in grids.items()}

        photos = [
            [group, concept, name, described[concept, name][0], strength, described[concept, name][1]]
            for concept, top in selection.items()
            for name, strength in top.items()
        ]
        scores = []
        for encoder, seen in features.items():
            outcome = find(self._seen_by(encoder))
            baselines = outcome.tables["baselines"]
            baseline = baselines[(baselines["group"] == ALL) != (self.source == "craft")]["consistency"]
            for concept, top in selection.items():
                maps = torch.stack([weights[concept, name, encoder] for name in top])
                with global_seed(derive_seed(self.seed, f"{group} {concept}", "shuffle")):
                    found = _variants(seen(list(top)), maps, torch.tensor([*top.values()]), _centre(outcome))
                for variant, value in found.items():
                    score = math.nan if variant == "raw" else c2_score(value, baseline)
                    scores.append([group, concept, encoder, variant, value, score])
        return {
            "photos": pd.DataFrame(
                photos, columns=["group", "concept", "sample", "label", "activation", "extent"]
            ),
            "scores": pd.DataFrame(
                scores, columns=["group", "concept", "encoder", "variant", "consistency", "c2"]
            ),
        }


def _variants(features: Tensor, maps: Tensor, strengths: Tensor, centre: Tensor) -> dict[str, float]:
    (own, tenth), cycle, ten = maps.unbind(1), torch.randperm(len(maps)), slice(MATCHED_IMAGES)
    shuffled = torch.empty_like(own).index_copy(0, cycle, own[cycle.roll(1)])  # no photo keeps its own
    kinds = {"plain": own, "shuffled": shuffled, "flat": torch.ones_like(own), "tenth": tenth}
    found = {name: concept_consistency(features, each, strengths, centre) for name, each in kinds.items()}
    for name, each in {"ten": own, "matched": tenth}.items():
        found[name] = concept_consistency(features[ten], each[ten], strengths[ten], centre)
    return found | {"raw": concept_consistency(features, own, strengths)}


def _top_pixels(maps: Tensor, seed: int) -> Tensor:
    """1 on each map's highest pixels, with ties in a seeded random order."""
    order = torch.randperm(maps[0].numel(), generator=torch.Generator().manual_seed(seed))
    ranked = order[maps.flatten(1)[:, order].argsort(dim=1, descending=True, stable=True)]
    top = ranked[:, : round(MATCHED_AREA * len(order))]
    return torch.zeros_like(maps).flatten(1).scatter(1, top, 1).view_as(maps)


def _by_class(data: Dataset) -> dict[int, list[str]]:
    members = defaultdict[Any, list[str]](list)
    for name in data.ids:
        members[data.labels[name] if data.labels else data.read(name).label].append(name)
    return dict(sorted(members.items()))


def _lookup(ids: list[str], values: Tensor) -> Callable[[list[str]], Tensor]:
    places = {name: at for at, name in enumerate(ids)}
    return lambda some: values if some == ids else values[[places[name] for name in some]]


def _centre(outcome: Outcome) -> Tensor:
    return torch.tensor(outcome.tables["centre"]["mean"].tolist())
