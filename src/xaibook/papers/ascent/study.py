"""Train a concept model on one data set, and score it on each test image."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Literal

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from xaibook import settings
from xaibook.datasets.sample import Dataset, keeping_resized
from xaibook.errors import InputError
from xaibook.experiments import training
from xaibook.experiments.context import Context, Recheck
from xaibook.experiments.studies import Outcome, Study, Tables
from xaibook.experiments.training import SPLITS, Training, rounded_weights
from xaibook.models.devices import fast_in_bf16
from xaibook.models.fitting import Optimiser, Schedule, TrainConfig, fit
from xaibook.models.model import parameter_count
from xaibook.papers.ascent.batches import Feed, View, concept_targets
from xaibook.papers.ascent.fusion import DeformableAttention, Form, Normed, PyramidSource
from xaibook.papers.ascent.heads import BottleneckHead
from xaibook.papers.ascent.measures import VIEWS, concept_tpr, score_images
from xaibook.papers.ascent.model import ConceptModel, Head, load_backbone
from xaibook.seeding import derive_seed, global_seed
from xaibook.store.snapshots import Snapshots

# ConceptTransformer's.
WEIGHT_DECAY = 1e-3
MAX_DEGREES = 30


@dataclass(frozen=True, kw_only=True)
class ConceptStudy(Study):
    """The manual's page on concept heads lists the settings. Their defaults are the paper's for CUB."""

    kind = "concept_model"
    version = 1

    data: str = "cub"
    options: Mapping[str, Any] | None = None
    shifts: Mapping[str, Mapping[str, Any]] | None = None
    n_train: int | None = None
    n_val: int | None = None
    n_test: int | None = None
    n_viewed: int | None = None

    backbone: Any = "vit_base_patch16_224"
    pretrained: bool = True
    frozen: bool = False
    head: Head = "attention"
    fusion: Form = "paper"
    pyramid: PyramidSource = "learned"
    psi: float = 1.0
    stem: int = 64
    encoder_side: int | None = None
    heads: int | None = None
    matched_norm: bool = False

    epochs: int = 50
    warm_up: int | None = 10
    steps: int | None = None
    batch: int = 32
    optimiser: Optimiser = "adamw"
    rate: float = 5e-5
    offset_rate: float | None = None
    monitor: Literal["likelihood", "tpr"] = "likelihood"
    concept_weight: float = 1.0
    sparsity_weight: float = 0.5
    augment: Literal["none", "flip", "flip_and_turn"] = "flip_and_turn"
    mixed_precision: bool = True

    def datasets(self, context: Context) -> Sequence[Dataset]:
        """Return the training, validation and test images, and then the test images under each shift."""
        wanted: list[tuple[str, Mapping[str, Any]]] = [(split, {}) for split in SPLITS]
        wanted += [("test", shift) for shift in (self.shifts or {}).values()]
        most = {"train": self.n_train, "val": self.n_val, "test": self.n_test}
        parts = [
            context.dataset(self.data, split=split, **{**(self.options or {}), **shift})[: most[split]]
            for split, shift in wanted
        ]
        if parts[0].vocabulary is None:
            raise InputError(f"{self.data} has no concepts. Use cub, mnist, digits, awa2, apy or planted's.")
        return parts

    def builds_on(self) -> dict[str, int]:
        # It shares the loop, whatever its backbone is. The first warm-up spent an epoch at a rate of 0.
        return {"training": training.VERSION} | ({"warm-up": 2} if self.warm_up else {})

    def pinned(self, facts: Mapping[str, Any]) -> "ConceptStudy":
        if self.data != "cub":
            return self
        attributes = "per_image" if facts["per_image"] else "per_class"
        return replace(self, options={**(self.options or {}), "attributes": attributes})

    def run(self, context: Context) -> Outcome:
        train_set, val_set, *test_sets = self.datasets(context)
        if self.frozen:  # seeds and variants follow each other, and each would decode every image again
            train_set, val_set, *test_sets = (
                context.remember(("concept images", place), (data.read, data.ids), data.loaded)
                for place, data in enumerate([train_set, val_set, *test_sets])
            )
        else:
            train_set, val_set = map(keeping_resized, (train_set, val_set))
        channels, side, _ = train_set[0].image.shape
        vocabulary = train_set.vocabulary
        assert vocabulary is not None
        streams = vocabulary.of_image, vocabulary.of_patches
        facts: dict[str, Any] = {
            "shape": [channels, side],
            "classes": train_set.classes,
            "concepts": [[vocabulary.names[i] for i in stream] for stream in streams],
            "per_image": vocabulary.per_image,
            "counts": [len(train_set), len(val_set), len(test_sets[0])],
        }
        model = self._build(facts, context).to(context.device)
        cached = [View(), View(flip=True), *VIEWS.values()] if self.frozen else []
        feed = partial(Feed, model=model, cached=cached, cache=context.cache)
        snapshots = context.snapshots(
            self.key(),
            train_set.fingerprint(),
            val_set.fingerprint(),
            *map(context.cache_name, self.inputs()),
        )
        context.parts.spent.append(snapshots)
        facts["history"] = self._fit(model, feed(train_set), feed(val_set), snapshots)
        facts["parameters"] = {name: parameter_count(part) for name, part in model.named_children()}
        weights = {name: value for name, value in rounded_weights(model).items() if self._stores(name)}
        model.eval().load_state_dict(weights, strict=False)
        feeds = [feed(data) for data in test_sets]
        rows = context.limit.attempt(lambda: self._score(feeds, self.n_viewed or 0, context.batch_size))
        return Outcome({"images": rows}, facts, safetensors.torch.save(weights))

    def rebuild(self, outcome: Outcome) -> ConceptModel:
        weights = outcome.state()
        model = self._build(outcome.facts, None)
        unstored = {name: value for name, value in model.state_dict().items() if not self._stores(name)}
        model.load_state_dict(unstored | weights)
        return model.eval().requires_grad_(False)

    def recheck(self, context: Recheck) -> Tables:
        outcome = context.outcome(self)
        outcome.state()  # without weights, list no data
        test_sets = self.pinned(outcome.facts).datasets(context)[2:]
        rows = outcome.tables["images"]
        scored = rows.loc[rows["view"] == ("blind" if self.n_viewed else "plain"), "sample"]
        ids = context.sample(test_sets[0], scored).ids
        model = self.rebuild(outcome).to(context.device)
        feeds = [Feed(data.only(ids), model) for data in test_sets]
        return {"images": self._score(feeds, len(ids) if self.n_viewed else 0, context.batch_size)}

    def test_scores(self, outcome: Outcome) -> dict[str, pd.Series]:
        rows = outcome.tables["images"].query("view == 'plain'")
        measures = {"accuracy": rows["correct"], "pixel TPR": rows["tpr"].dropna()}
        return {name: values for name, values in measures.items() if len(values)}

    def _stores(self, weight: str) -> bool:
        """Store all but the weights of a frozen backbone that is loaded by name."""
        return not (weight.startswith("backbone.") and self.frozen and isinstance(self.backbone, str))

    def _build(self, facts: Mapping[str, Any], context: Context | None) -> ConceptModel:
        """Build the model. With no `context` its weights will be replaced, so no backbone is trained."""
        channels, side = facts["shape"]
        with global_seed(derive_seed(self.seed, "backbone", "weights")):
            if isinstance(self.backbone, str):
                fetched = self.pretrained and (self.frozen or context is not None)
                backbone = load_backbone(self.backbone, side, fetched)
            elif context is None:
                backbone = Training(**self.backbone).build(
                    [channels, len(facts["classes"]), side], trained=True
                )
            else:
                backbone = context.outcome(self.backbone).model()
        design = {name: getattr(self, name) for name in settings.declared(ConceptModel)}
        of_image, of_patches = map(len, facts["concepts"])
        with global_seed(derive_seed(self.seed, "concept model", "weights")):
            model = ConceptModel(
                backbone, len(facts["classes"]), (of_image, of_patches), (channels, side), **design
            )
        model.backbone.requires_grad_(not self.frozen)
        return model

    def _fit(
        self, model: ConceptModel, train_set: Feed, val_set: Feed, snapshots: Snapshots
    ) -> list[dict[str, float]]:
        steps = self.steps or math.ceil(len(train_set) / self.batch)
        if self.matched_norm and isinstance(model.fusion, Normed):
            count = min(len(train_set), self.batch)
            patches = train_set.batch(range(count), [View()] * count).tokens[:, model.prefix :]
            nn.init.constant_(model.fusion.norm.weight, float(patches.detach().std(2).mean()))
        if isinstance(model.head, BottleneckHead):
            present = [
                concept_targets([sample], train_set.vocabulary, 1)[0].present for sample in train_set.samples
            ]
            model.head.balance(torch.cat(present))

        def precision() -> torch.autocast:
            return torch.autocast(
                train_set.device.type, torch.bfloat16, self.mixed_precision and fast_in_bf16(train_set.device)
            )

        @lru_cache(maxsize=1)
        def order(epoch: int) -> list[tuple[int, View]]:
            # Drawn apart from the dropout, so that one seed gives every variant the same batches.
            draws = random.Random(derive_seed(self.seed, str(epoch), "order"))
            passes: list[int] = []
            while len(passes) < steps * self.batch:
                passes += draws.sample(range(len(train_set)), len(train_set))
            return [(index, self._view(draws)) for index in passes]

        def loss(step: int) -> Tensor:
            epoch, place = divmod(step, steps)
            with precision():
                batch = train_set.batch(*zip(*order(epoch)[place * self.batch :][: self.batch], strict=True))
                output = model(batch.images, batch.tokens)
                return model.loss(
                    output, batch.labels, batch.truth, self.concept_weight, self.sparsity_weight
                )

        def validate() -> dict[str, float]:
            outputs = []
            for indices in torch.arange(len(val_set)).split(self.batch):
                with precision():
                    batch = val_set.batch(indices.tolist(), [View()] * len(indices))
                    output = model(batch.images, batch.tokens)
                outputs.append((output.logits.float(), batch.labels, concept_tpr(output, batch.truth)))
            logits, labels, tprs = map(torch.cat, zip(*outputs, strict=True))
            return {
                "likelihood": -cross_entropy(logits, labels).item(),
                "accuracy": (logits.argmax(1) == labels).float().mean().item(),
                "tpr": tprs.nanmean().nan_to_num().item(),
            }

        trained: nn.Module = model
        if self.frozen:  # which keeps the backbone in evaluation mode, and out of the checkpoints
            model.eval()
            trained = nn.ModuleDict({"head": model.head, "fusion": model.fusion})
            trained.register_parameter("pool", model.pool)
        schedule: Schedule = "one_cycle" if self.warm_up is None else "cosine"
        recipe = self.epochs, steps, self.rate, WEIGHT_DECAY, schedule, self.monitor
        config = TrainConfig(*recipe, None, optimiser=self.optimiser, warm_up=self.warm_up or 0)
        # Muon spares only a network's last layer, which is not the head's once there is a fusion.
        own_lrs: list[tuple[nn.Module, float]] = [(model.head, self.rate)] * (self.optimiser == "muon")
        if self.offset_rate:
            layers = [layer for layer in model.modules() if isinstance(layer, DeformableAttention)]
            own_lrs += [(layer.offsets, self.offset_rate) for layer in layers]
        label = f"{self.head} head, fusion {self.fusion} (seed {self.seed})"
        return fit(trained, config, loss, validate, snapshots, seed=self.seed, label=label, own_lrs=own_lrs)

    def _view(self, draws: random.Random) -> View:
        flip = self.augment != "none" and draws.random() < 0.5
        return View(
            flip, draws.uniform(-MAX_DEGREES, MAX_DEGREES) if self.augment == "flip_and_turn" else 0.0
        )

    def _score(self, feeds: Sequence[Feed], viewed: int, batch_size: int) -> pd.DataFrame:
        plain, *shifted = feeds
        rows = [score_images(plain, viewed, self.seed, batch_size)]
        rows += [
            score_images(feed, 0, self.seed, batch_size, name)
            for name, feed in zip(self.shifts or {}, shifted, strict=True)
        ]
        return pd.concat(rows, ignore_index=True)
