"""Train a concept model on one data set, and score it on each test image."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from xaibook import settings
from xaibook.datasets.catalog import load_dataset
from xaibook.datasets.resized import keeping_resized
from xaibook.datasets.sample import Dataset
from xaibook.errors import DataMissing, InputError
from xaibook.experiments import training
from xaibook.experiments.parts import current
from xaibook.experiments.studies import Outcome, Study, StudyLoader
from xaibook.experiments.training import SPLITS, Training, rounded_weights, train
from xaibook.models.devices import fast_in_bf16
from xaibook.models.fitting import TrainConfig, fit
from xaibook.models.model import parameter_count
from xaibook.papers.ascent.batches import Feed, concept_targets
from xaibook.papers.ascent.fusion import Form, PyramidSource
from xaibook.papers.ascent.heads import BottleneckHead
from xaibook.papers.ascent.model import ConceptModel, Head, load_backbone
from xaibook.papers.ascent.scores import VIEWS, score_images
from xaibook.papers.ascent.views import View
from xaibook.seeding import derive_seed, global_seed
from xaibook.store.snapshots import Snapshots

DECAY, TURN = 1e-3, 30  # ConceptTransformer's weight decay, and its largest rotation in degrees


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

    epochs: int = 50
    warm_up: int | None = 10
    steps: int | None = None
    batch: int = 32
    rate: float = 5e-5
    concept_weight: float = 1.0
    sparsity_weight: float = 0.5
    augment: Literal["none", "flip", "flip_and_turn"] = "flip_and_turn"
    mixed_precision: bool = True

    def datasets(self) -> Sequence[Dataset]:
        """The training and validation images, then the test images as they are and under each shift."""
        wanted: list[tuple[str, Mapping[str, Any]]] = [(split, {}) for split in SPLITS]
        wanted += [("test", each) for each in (self.shifts or {}).values()]
        most = {"train": self.n_train, "val": self.n_val, "test": self.n_test}
        parts = [
            load_dataset(self.data, split=split, **{**(self.options or {}), **shift})[: most[split]]
            for split, shift in wanted
        ]
        if parts[0].vocabulary is None:
            raise InputError(f"{self.data} has no concepts. Use cub, mnist, digits, awa2, apy or planted's.")
        return parts

    def builds_on(self) -> dict[str, int]:
        return {"training": training.VERSION}  # it shares the loop, whatever its backbone is

    def pinned(self, facts: Mapping[str, Any]) -> "ConceptStudy":
        if self.data != "cub":
            return self
        attributes = "per_image" if facts["per_image"] else "per_class"
        return replace(self, options={**(self.options or {}), "attributes": attributes})

    def run(self, device: torch.device) -> Outcome:
        train_set, val_set, *tests = self.datasets()
        if not self.frozen:  # which holds its images anyway
            train_set, val_set = keeping_resized(train_set), keeping_resized(val_set)
        vocabulary, (channels, side, _) = train_set.vocabulary, train_set[0].image.shape
        assert vocabulary is not None
        streams = vocabulary.of_image, vocabulary.of_patches
        facts: dict[str, Any] = {
            "shape": [channels, side],
            "classes": train_set.classes,
            "concepts": [[vocabulary.names[at] for at in each] for each in streams],
            "per_image": vocabulary.per_image,
            "counts": [len(train_set), len(val_set), len(tests[0])],
        }
        model = self._build(facts, device).to(device)
        cached = [View(), View(flip=True), *VIEWS.values()] if self.frozen else []
        snapshots = Snapshots(self.key(), train_set.fingerprint(), val_set.fingerprint())
        facts["history"] = self._fit(
            model, Feed(train_set, model, cached), Feed(val_set, model, cached), snapshots
        )
        facts["parameters"] = {name: parameter_count(part) for name, part in model.named_children()}
        weights = {name: each for name, each in rounded_weights(model).items() if self._stores(name)}
        model.load_state_dict(weights, strict=False)
        feeds = [Feed(each, model.eval(), cached) for each in tests]
        rows = current().limit.attempt(lambda: self._score(feeds, self.n_viewed or 0))
        current().discard_later(snapshots)
        return Outcome({"images": rows}, facts, safetensors.torch.save(weights))

    def rebuilt(self, outcome: Outcome) -> ConceptModel:
        weights = outcome.state()
        model = self._build(outcome.facts, None)
        model.load_state_dict(
            {name: each for name, each in model.state_dict().items() if not self._stores(name)} | weights
        )
        return model.eval().requires_grad_(False)

    def recheck(
        self, recorded: StudyLoader, photos: int, draws: random.Random, device: torch.device
    ) -> dict[str, pd.DataFrame]:
        outcome = recorded(self)
        outcome.state()
        tests, rows = self.pinned(outcome.facts).datasets()[2:], outcome.tables["images"]
        scored = set(rows.loc[rows["view"] == ("blind" if self.n_viewed else "plain"), "sample"])
        if not (on_hand := sorted(scored & set(tests[0].ids))):
            raise DataMissing(f"This copy of {self.data} has none of the recorded images.")
        ids, model = draws.sample(on_hand, min(photos, len(on_hand))), self.rebuilt(outcome).to(device)
        feeds = [Feed(each.only(ids), model) for each in tests]
        return {"images": self._score(feeds, len(ids) if self.n_viewed else 0)}

    def test_scores(self, outcome: Outcome) -> dict[str, pd.Series]:
        rows = outcome.tables["images"].query("view == 'plain'")
        measures = {"accuracy": rows["correct"], "pixel TPR": rows["tpr"].dropna()}
        return {name: values for name, values in measures.items() if len(values)}

    def _stores(self, weight: str) -> bool:
        """All but those of a frozen backbone that its name brings back."""
        return not (weight.startswith("backbone.") and self.frozen and isinstance(self.backbone, str))

    def _build(self, facts: Mapping[str, Any], device: torch.device | None) -> ConceptModel:
        """With no `device`, its weights are about to be replaced, so no backbone is trained."""
        channels, side = facts["shape"]
        with global_seed(derive_seed(self.seed, "backbone", "weights")):
            if isinstance(self.backbone, str):
                fetched = self.pretrained and (self.frozen or device is not None)
                backbone = load_backbone(self.backbone, side, fetched)
            elif device is None:
                backbone = Training(**self.backbone).build(
                    [channels, len(facts["classes"]), side], trained=True
                )
            else:
                backbone = train(Training(**self.backbone), str(device)).model()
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
        steps, device = self.steps or math.ceil(len(train_set) / self.batch), train_set.device
        if isinstance(model.head, BottleneckHead):
            present = [
                concept_targets([each], train_set.vocabulary, 1)[0].present for each in train_set.samples
            ]
            model.head.balance(torch.cat(present))

        def precision() -> torch.autocast:
            return torch.autocast(device.type, torch.bfloat16, self.mixed_precision and fast_in_bf16(device))

        @lru_cache(maxsize=1)
        def order(epoch: int) -> list[tuple[int, View]]:
            # Drawn apart from the dropout, so that one seed gives every variant the same batches.
            draws, passes = random.Random(derive_seed(self.seed, str(epoch), "order")), list[int]()
            while len(passes) < steps * self.batch:
                passes += draws.sample(range(len(train_set)), len(train_set))
            return [(index, self._view(draws)) for index in passes]

        def loss(step: int) -> Tensor:
            epoch, place = divmod(step, steps)
            with precision():
                batch = train_set.batch(*zip(*order(epoch)[place * self.batch :][: self.batch], strict=True))
                reading = model(batch.images, batch.tokens)
                return model.loss(
                    reading, batch.labels, batch.truth, self.concept_weight, self.sparsity_weight
                )

        def validate() -> dict[str, float]:
            logits, labels = [], []
            for indices in torch.arange(len(val_set)).split(self.batch):
                with precision():
                    batch = val_set.batch(indices.tolist(), [View()] * len(indices))
                    logits.append(model(batch.images, batch.tokens).logits.float())
                labels.append(batch.labels)
            found, truth = torch.cat(logits), torch.cat(labels)
            hits = (found.argmax(1) == truth).float().mean().item()
            return {"likelihood": -cross_entropy(found, truth).item(), "accuracy": hits}

        trained: nn.Module = model
        if self.frozen:  # which keeps the backbone in evaluation mode, and out of the checkpoints
            model.eval()
            trained = nn.ModuleDict({"head": model.head, "fusion": model.fusion})
            trained.register_parameter("pool", model.pool)
        schedule: Any = "one_cycle" if self.warm_up is None else "cosine"
        config = TrainConfig(
            self.epochs, steps, self.rate, DECAY, schedule, "likelihood", None, warm_up=self.warm_up or 0
        )
        label = f"{self.head} head, fusion {self.fusion} (seed {self.seed})"
        return fit(trained, config, loss, validate, snapshots, seed=self.seed, label=label)

    def _view(self, draws: random.Random) -> View:
        flip = self.augment != "none" and draws.random() < 0.5
        return View(flip, draws.uniform(-TURN, TURN) if self.augment == "flip_and_turn" else 0.0)

    def _score(self, feeds: Sequence[Feed], viewed: int) -> pd.DataFrame:
        plain, *shifted = feeds
        rows = [score_images(plain, viewed, self.seed)]
        rows += [
            score_images(feed, 0, self.seed, name)
            for name, feed in zip(self.shifts or {}, shifted, strict=True)
        ]
        return pd.concat(rows, ignore_index=True)
