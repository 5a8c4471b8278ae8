"""The studies that train a sparse autoencoder (SAE) in a B-cos classifier, and that compare two."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import pandas as pd
import torch
from torch import Tensor

from xaibook import settings
from xaibook.datasets.sample import Dataset, keeping_resized
from xaibook.errors import InputError
from xaibook.experiments.context import BATCH, Context, Recheck, in_parts, joined, resumed, split
from xaibook.experiments.studies import Outcome, Study, Tables, make_study
from xaibook.papers.fact.autoencoder import Dictionary, train_sae, training_vectors
from xaibook.papers.fact.bcos import six_channels
from xaibook.papers.fact.bcos_study import BcosStudy, batches, map_batches, round_and_save
from xaibook.papers.fact.measures import count_for_share, label_entropy, matched_cosines
from xaibook.papers.fact.traces import Fact
from xaibook.seeding import derive_seed, fingerprint, global_seed
from xaibook.store.snapshots import PartResult

TRACED = 100  # the first images, whose strongest concept is also traced to its pixels
MOST_KEPT = 1000  # held-out images whose features stay in memory between checkpoints


@dataclass(frozen=True, kw_only=True)
class DictionaryRecipe:
    """How a study's sparse autoencoder, its `dictionary`, is trained.

    Attributes:
        size: K, the number of concepts.
        k: How many are active at one position.
        steps: 0 leaves it untrained.
        batch: Feature vectors in a step.
        rate: Adam's peak learning rate.
        held_out: Training images set aside to choose the best checkpoint. With none, the last is kept.
        start: SAEs that share this and the seed share their first weights and their batches.
    """

    size: int
    k: int
    steps: settings.ZeroOrMore
    batch: int = 512
    rate: float = 0.003
    held_out: settings.ZeroOrMore = settings.ZeroOrMore(0)  # noqa: RUF009
    start: settings.Seed = settings.Seed(0)  # noqa: RUF009


@dataclass(frozen=True, kw_only=True)
class OnBackbone(Study):
    """A study that builds on the "bcos" study with the settings `backbone`, at one of its layers."""

    backbone: Mapping[str, Any]
    layer: str = "layer4"
    dictionary: Mapping[str, Any] | None = None

    def bcos(self) -> BcosStudy:
        return cast(BcosStudy, make_study(BcosStudy, {**self.backbone, "seed": self.seed}))

    def datasets(self, context: Context) -> Sequence[Dataset]:
        return self.bcos().datasets(context)

    def builds_on(self) -> dict[str, int]:
        versions = {"study bcos": BcosStudy.version}
        if self.dictionary is not None and not isinstance(self, DictionaryStudy):
            versions["study dictionary"] = DictionaryStudy.version
        return versions

    def recipe(self) -> DictionaryRecipe:
        if not {"size", "k", "steps"} <= set(self.dictionary or {}):
            raise InputError(f"The {self.kind} study needs a dictionary with a size, a k and steps.")
        return DictionaryRecipe(**settings.changed("dictionary", DictionaryRecipe, self.dictionary or {}))

    def sae(self, dictionary: Mapping[str, Any] | None = None) -> "DictionaryStudy":
        return DictionaryStudy(
            backbone=self.backbone, layer=self.layer, dictionary=dictionary or self.dictionary, seed=self.seed
        )

    def channels(self, context: Context) -> Fact:
        """Return the B-cos network with no SAE, whose concepts are the layer's channels."""
        return Fact(context.outcome(self.bcos()).model(), self.layer).to(context.device)

    def fact(self, context: Context) -> Fact:
        sae = context.outcome(self.sae()).model()
        return Fact(context.outcome(self.bcos()).model(), self.layer, sae).to(context.device)


@dataclass(frozen=True, kw_only=True)
class DictionaryStudy(OnBackbone):
    """A trained SAE, with what it does to each test image (`photos`) and where its `concepts` are active.

    The fact `held_out` is its accuracy on the held-out images, if there are any.
    """

    kind = "dictionary"
    version = 3

    def run(self, context: Context) -> Outcome:
        recipe = self.recipe()
        train_set, test_set = self.datasets(context)
        if (count := len(train_set) - recipe.held_out) < 1:
            raise InputError(
                f"Holding out {recipe.held_out} of {len(train_set)} images leaves none. Hold fewer."
            )
        backbone = context.outcome(self.bcos())
        classes = backbone.facts["classes"]
        model = Fact(backbone.model(), self.layer).to(context.device)
        val_set = keeping_resized(train_set[count:])
        network_id = fingerprint(*model.state_dict().values())
        channels = map_batches(model.activations, test_set[:1], context)[0].shape[1]

        def val_features() -> Iterator[tuple[Tensor, list[Any]]]:
            return ((model.front(six_channels(x)), labels) for x, labels in batches(val_set, context))

        @torch.no_grad()
        def accuracy() -> float:
            assert model.dictionary is not None
            key = network_id, self.layer, train_set.read, count
            kept = recipe.held_out <= MOST_KEPT and context.remember(
                "held out", key, lambda: [*val_features()]
            )
            right = 0
            for features, labels in kept or val_features():
                predicted = model.logits(model.dictionary.encode(features)).argmax(1).tolist()
                right += sum(classes[index] == label for index, label in zip(predicted, labels, strict=True))
            return right / len(val_set)

        def fit() -> PartResult:
            with global_seed(derive_seed(self.seed, str(recipe.start), "dictionary")):
                model.dictionary = sae = Dictionary(channels, recipe.size, recipe.k).to(context.device)
                if recipe.steps:
                    # A layer's SAEs are trained one after another, on the same vectors.
                    key = network_id, self.layer, self.seed, train_set.read, count
                    compute = partial(self._vectors, backbone, train_set[:count], context)
                    vectors = context.remember("feature vectors", key, compute)
                    validate = accuracy if recipe.held_out else None
                    snapshots = context.parts.snapshots(network_id, "steps")
                    train_sae(sae, vectors, recipe.steps, recipe.batch, recipe.rate, validate, snapshots)
            return dict(sae.state_dict())

        model.dictionary = self._with_weights(resumed(network_id, fit, context)).to(context.device)
        weights = round_and_save(model.dictionary)
        rows, activations = _measure(model, test_set, classes, test_set.ids[:TRACED], context)
        concepts = {
            "concept": range(recipe.size),
            "active": (activations > 0).double().mean(0).numpy(),
            "entropy": label_entropy(activations, rows["label"].tolist()).numpy(),
        }
        facts = {"held_out": accuracy()} if recipe.held_out else {}
        return Outcome({"photos": rows, "concepts": pd.DataFrame(concepts)}, facts, weights)

    def recheck(self, context: Recheck) -> Tables:
        model = self.fact(context)
        ids = list(context.outcome(self).tables["photos"]["sample"])
        data = context.sample(self.bcos().photos(context), ids)
        classes = context.outcome(self.bcos()).facts["classes"]
        return {"photos": _measure(model, data, classes, ids[:TRACED], context)[0]}

    def test_scores(self, outcome: Outcome) -> dict[str, pd.Series]:
        rows = outcome.tables["photos"]
        return {"accuracy": rows["label"] == rows["predicted"]} if self.recipe().steps else {}

    def rebuild(self, outcome: Outcome) -> Dictionary:
        return self._with_weights(outcome.state())

    def _with_weights(self, state: Mapping[str, Tensor]) -> Dictionary:
        recipe = self.recipe()
        with global_seed(0):
            dictionary = Dictionary(state["encoder"].shape[1], recipe.size, recipe.k)
        dictionary.load_state_dict(state)
        return dictionary.eval().requires_grad_(False)

    def _vectors(self, backbone: Outcome, data: Dataset, context: Context) -> Tensor:
        network = backbone.model().to(context.device)
        with global_seed(derive_seed(self.seed, self.layer, "vectors")):
            # In fixed batches: the draws follow them, and training amplifies rounding.
            return map_batches(partial(training_vectors, network, self.layer), data, context, BATCH)[0]


def _measure(
    model: Fact, data: Dataset, classes: list[int], traced: list[str], context: Context
) -> tuple[pd.DataFrame, Tensor]:
    """Return a row for each image, and the concepts' activations."""
    parts = [(part, classes, traced) for part in split(data)]
    results = in_parts("Scoring an SAE", _measure_part, model, parts, context)
    return joined(results, "photos"), torch.cat([result["activations"] for result in results])


@torch.no_grad()
def _measure_part(
    model: Fact, data: Dataset, classes: list[int], traced: list[str], context: Context
) -> PartResult:
    assert model.dictionary is not None
    tables = []
    activations = []
    names = iter(data.ids)
    for images, labels in batches(data, context):
        features = model.front(six_channels(images))
        codes = model.dictionary.encode(features)
        logit, predicted = model.logits(codes).max(1)
        shares = model.contributions(codes, predicted)
        strengths = codes.sum((2, 3))
        edited = model.logits(codes, torch.ones_like(shares).scatter(1, shares.argmax(1, keepdim=True), 0))
        residual = features - model.dictionary.decode(codes)
        ids = [next(names) for _ in labels]
        pixel_sums = torch.full((len(ids),), torch.nan)
        if rows := [row for row, name in enumerate(ids) if name in traced]:
            maps = model.batch_maps(images[rows], strengths[rows].argmax(1, keepdim=True).tolist())
            pixel_sums[rows] = torch.cat(maps).sum((1, 2)).cpu()
        measures = {
            "logit": logit,
            "logit_error": ((shares.sum(1) - logit) / logit).abs(),
            "pixel_error": (pixel_sums / strengths.amax(1).cpu() - 1).abs(),
            "explained": 1 - residual.square().sum((1, 2, 3)) / features.square().sum((1, 2, 3)),
            "active": (strengths > 0).sum(1),
            "covering": count_for_share(shares),
            "top_contribution": shares.amax(1),
            "logit_without_top": edited.gather(1, predicted[:, None])[:, 0],
            "changed_without_top": edited.argmax(1) != predicted,
        }
        row = {"sample": ids, "label": labels, "predicted": [classes[i] for i in predicted.tolist()]}
        tables.append(pd.DataFrame(row | {name: x.float().cpu().numpy() for name, x in measures.items()}))
        activations.append(strengths.cpu())
    return {"photos": pd.concat(tables, ignore_index=True), "activations": torch.cat(activations)}


@dataclass(frozen=True, kw_only=True)
class StabilityStudy(OnBackbone):
    """The cosine of each direction of the SAE `dictionary` with its partner in the SAE `other`."""

    kind = "stability"
    version = 3
    other: Mapping[str, Any]

    def run(self, context: Context) -> Outcome:
        return Outcome(self._tables(context))

    def recheck(self, context: Recheck) -> Tables:
        return self._tables(context)

    def _tables(self, context: Context) -> Tables:
        decoders = (
            context.outcome(sae).state()["decoder"].float() for sae in (self.sae(), self.sae(self.other))
        )
        cosines = matched_cosines(*decoders).numpy()
        return {"matches": pd.DataFrame({"concept": range(len(cosines)), "cosine": cosines})}
