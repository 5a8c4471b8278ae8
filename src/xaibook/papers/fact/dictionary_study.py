"""The studies that train a dictionary in a B-cos classifier, and that compare two dictionaries."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from xaibook import paths, settings
from xaibook.datasets.resized import keeping_resized
from xaibook.datasets.sample import Dataset
from xaibook.errors import InputError
from xaibook.experiments.parts import BATCH, PartResult, current, in_parts, joined, resumed, split
from xaibook.experiments.studies import Outcome, Study, StudyLoader, make_study, run_cached
from xaibook.papers.fact.autoencoder import Dictionary, train_sae, training_vectors
from xaibook.papers.fact.bcos import six_channels
from xaibook.papers.fact.bcos_study import BcosStudy, drawn, round_and_save
from xaibook.papers.fact.measures import count_for_share, label_entropy, matched_cosines
from xaibook.papers.fact.passes import batches, over
from xaibook.papers.fact.traces import Fact
from xaibook.seeding import derive_seed, fingerprint, global_seed

TRACED = 100  # the first photos, whose strongest concept is also traced to its pixels


@dataclass(frozen=True, kw_only=True)
class DictionaryRecipe:
    """A study's `dictionary`.

    Attributes:
        size: K, the number of concepts.
        k: How many are active at one position.
        steps: 0 leaves the dictionary untrained.
        batch: Feature vectors in a step.
        rate: Adam's peak learning rate.
        held_out: Training photos set aside to choose the best checkpoint. With none, the last is kept.
        start: Dictionaries that share this and the seed share their first weights and their batches.
    """

    size: int
    k: int
    steps: settings.ZeroOrMore
    batch: int = 512
    rate: float = 0.003
    held_out: settings.ZeroOrMore = settings.ZeroOrMore(0)  # noqa: RUF009
    start: settings.Seed = settings.Seed(0)  # noqa: RUF009


def from_cache(device: torch.device) -> StudyLoader:
    return lambda study: run_cached(study, device)


@dataclass(frozen=True, kw_only=True)
class OnBackbone(Study):
    """A study that builds on the "bcos" study with the settings `backbone`, at one of its layers."""

    backbone: Mapping[str, Any]
    layer: str = "layer4"
    dictionary: Mapping[str, Any] | None = None

    def bcos(self) -> BcosStudy:
        found = make_study("bcos", {**self.backbone, "seed": self.seed})
        assert isinstance(found, BcosStudy)
        return found

    def datasets(self) -> Sequence[Dataset]:
        return self.bcos().datasets()

    def builds_on(self) -> dict[str, int]:
        uses_one = self.dictionary is not None and not isinstance(self, DictionaryStudy)
        return {"study bcos": BcosStudy.version} | (
            {"study dictionary": DictionaryStudy.version} if uses_one else {}
        )

    def recipe(self) -> DictionaryRecipe:
        if not {"size", "k", "steps"} <= set(self.dictionary or {}):
            raise InputError(f"The {self.kind} study needs a dictionary with a size, a k and steps.")
        return DictionaryRecipe(**settings.changed("dictionary", DictionaryRecipe, self.dictionary or {}))

    def trained(self, dictionary: Mapping[str, Any] | None = None) -> "DictionaryStudy":
        return DictionaryStudy(
            backbone=self.backbone, layer=self.layer, dictionary=dictionary or self.dictionary, seed=self.seed
        )

    def fact(self, find: StudyLoader, device: torch.device) -> Fact:
        dictionary = find(self.trained()).model()
        return Fact(find(self.bcos()).model(), self.layer, dictionary).to(device)

    def rebuilt(self, outcome: Outcome) -> Any:
        raise InputError(f'The {self.kind} study trains no model. Ask a "bcos" or a "dictionary" study.')


@dataclass(frozen=True, kw_only=True)
class DictionaryStudy(OnBackbone):
    """A trained dictionary, with what it does to each test photo (`photos`) and each concept's reach."""

    kind = "dictionary"
    version = 2

    def run(self, device: torch.device) -> Outcome:
        recipe, (train, test) = self.recipe(), self.datasets()
        if (kept := len(train) - recipe.held_out) < 1:
            raise InputError(f"Holding out {recipe.held_out} of {len(train)} photos leaves none. Hold fewer.")
        backbone = from_cache(device)(self.bcos())
        model, classes = Fact(backbone.model(), self.layer).to(device), backbone.facts["classes"]
        held_out, seen = keeping_resized(train[kept:]), fingerprint(*model.state_dict().values())
        channels = over(model.activations, test[:1], device)[0].shape[1]

        def accuracy() -> float:
            predicted, labels = over(lambda images: model(images).argmax(1), held_out, device)
            return float((torch.tensor(classes)[predicted] == torch.tensor(labels)).float().mean())

        def fit() -> PartResult:
            with global_seed(derive_seed(self.seed, str(recipe.start), "dictionary")):
                model.dictionary = fitted = Dictionary(channels, recipe.size, recipe.k).to(device)
                if recipe.steps:
                    vectors = _vectors(self.bcos(), paths.data_dir(), self.layer, kept, device)
                    choose, snapshots = (
                        accuracy if recipe.held_out else None,
                        current().snapshots(seen, "steps"),
                    )
                    train_sae(fitted, vectors, recipe.steps, recipe.batch, recipe.rate, choose, snapshots)
            return dict(fitted.state_dict())

        model.dictionary = dictionary = self._holding(resumed(seen, fit)).to(device)
        weights = round_and_save(dictionary)
        photos, activations = _measure(model, test, classes, test.ids[:TRACED], device)
        concepts = {
            "concept": range(recipe.size),
            "active": (activations > 0).double().mean(0).numpy(),
            "entropy": label_entropy(activations, photos["label"].tolist()).numpy(),
        }
        return Outcome({"photos": photos, "concepts": pd.DataFrame(concepts)}, weights=weights)

    def recheck(
        self, recorded: StudyLoader, photos: int, draws: random.Random, device: torch.device
    ) -> dict[str, pd.DataFrame]:
        outcome, model = recorded(self), self.fact(recorded, device)
        some = drawn(self.bcos().photos(), outcome, photos, draws)
        traced = list(outcome.tables["photos"]["sample"][:TRACED])
        classes = recorded(self.bcos()).facts["classes"]
        return {"photos": _measure(model, some, classes, traced, device)[0]}

    def test_scores(self, outcome: Outcome) -> dict[str, pd.Series]:
        rows = outcome.tables["photos"]
        return {"accuracy": rows["label"] == rows["predicted"]} if self.recipe().steps else {}

    def rebuilt(self, outcome: Outcome) -> Dictionary:
        return self._holding(outcome.state())

    def _holding(self, state: Mapping[str, Tensor]) -> Dictionary:
        recipe = self.recipe()
        with global_seed(0):
            dictionary = Dictionary(state["encoder"].shape[1], recipe.size, recipe.k)
        dictionary.load_state_dict(state)
        return dictionary.eval().requires_grad_(False)


@lru_cache(maxsize=1)  # a layer's dictionaries are trained one after another
def _vectors(study: BcosStudy, data_folder: Path, layer: str, count: int, device: torch.device) -> Tensor:
    network = from_cache(device)(study).model().to(device)
    with global_seed(derive_seed(study.seed, layer, "vectors")):
        train = study.photos(training=True)[:count]
        # In fixed batches: the draws follow them, and training amplifies rounding.
        return over(partial(training_vectors, network, layer), train, device, BATCH)[0]


def _measure(
    model: Fact, data: Dataset, classes: list[int], traced: list[str], device: torch.device
) -> tuple[pd.DataFrame, Tensor]:
    """Return a row for each photo, and the concepts' activations."""
    jobs = [(some, classes, traced) for some in split(data)]
    parts = in_parts("Scoring a dictionary", _measure_part, model, jobs, device)
    return joined(parts, "photos"), torch.cat([part["activations"] for part in parts])


@torch.no_grad()
def _measure_part(
    model: Fact, data: Dataset, classes: list[int], traced: list[str], device: torch.device
) -> PartResult:
    assert model.dictionary is not None
    parts, activations, names = [], [], iter(data.ids)
    for images, labels in batches(data, device):
        features = model.front(six_channels(images))
        codes = model.dictionary.encode(features)
        logit, predicted = model.logits(codes).max(1)
        shares, strengths = model.contributions(codes, predicted), codes.sum((2, 3))
        edited = model.logits(codes, torch.ones_like(shares).scatter(1, shares.argmax(1, keepdim=True), 0))
        residual = features - model.dictionary.decode(codes)
        ids = [next(names) for _ in labels]
        pixel_sums = [
            model.maps(image, [int(own.argmax())]).sum() if name in traced else own.new_tensor(torch.nan)
            for name, image, own in zip(ids, images, strengths, strict=True)
        ]
        measures = {
            "logit": logit,
            "logit_error": ((shares.sum(1) - logit) / logit).abs(),
            "pixel_error": (torch.stack(pixel_sums) / strengths.amax(1) - 1).abs(),
            "explained": 1 - residual.square().sum((1, 2, 3)) / features.square().sum((1, 2, 3)),
            "active": (strengths > 0).sum(1),
            "covering": count_for_share(shares),
            "top_contribution": shares.amax(1),
            "logit_without_top": edited.gather(1, predicted[:, None])[:, 0],
            "changed_without_top": edited.argmax(1) != predicted,
        }
        row = {"sample": ids, "label": labels, "predicted": [classes[each] for each in predicted.tolist()]}
        parts.append(
            pd.DataFrame(row | {name: each.float().cpu().numpy() for name, each in measures.items()})
        )
        activations.append(strengths.cpu())
    return {"photos": pd.concat(parts, ignore_index=True), "activations": torch.cat(activations)}


@dataclass(frozen=True, kw_only=True)
class StabilityStudy(OnBackbone):
    """The cosine of each direction of `dictionary` with its partner in the dictionary `other`."""

    kind = "stability"
    version = 3
    other: Mapping[str, Any]

    def run(self, device: torch.device) -> Outcome:
        return Outcome(self._tables(from_cache(device)))

    def recheck(
        self, recorded: StudyLoader, photos: int, draws: random.Random, device: torch.device
    ) -> dict[str, pd.DataFrame]:
        return self._tables(recorded)

    def _tables(self, find: StudyLoader) -> dict[str, pd.DataFrame]:
        pair = (find(each).state()["decoder"].float() for each in (self.trained(), self.trained(self.other)))
        cosines = matched_cosines(*pair).numpy()
        return {"matches": pd.DataFrame({"concept": range(len(cosines)), "cosine": cosines})}
