"""The study that makes a B-cos classifier of a data set, beside a standard one."""

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from xaibook import paths, settings
from xaibook.datasets.catalog import load_dataset, source
from xaibook.datasets.sample import Dataset
from xaibook.errors import InputError, unknown
from xaibook.experiments.parts import BATCH, current
from xaibook.experiments.studies import Outcome, Study, StudyLoader
from xaibook.experiments.training import rounded_weights
from xaibook.models.loading import load_model
from xaibook.models.model import Model
from xaibook.papers.fact.bcos import BcosNetwork
from xaibook.papers.fact.bcos_zoo import PUBLISHED, load_bcos
from xaibook.papers.fact.bcosify import absorb_biases, converted_resnet, distil
from xaibook.papers.fact.passes import batches, over_in_parts
from xaibook.seeding import derive_seed, global_seed


@dataclass(frozen=True, kw_only=True)
class BcosStudy(Study):
    """A B-cos classifier. Its table `predictions` also has the standard network's.

    On ImageNet the published networks keep their classifiers. Otherwise each network gets a logistic
    regression on its pooled features, which for a bias-free one has no intercept.

    Attributes:
        network: "converted", which is made from `standard`, or the name of a published B-cos network.
        standard: The ordinary network to compare with, by its timm name.
        data: A data set with a training split. Its "test" split is scored, or else its "val".
        size: The images' side.
        n_train: How many training photos to use, if not all.
        n_test: How many to score, if not all.
        effort: It multiplies the conversion's steps.
        pretrained: False gives both networks random weights.
    """

    kind = "bcos"
    version = 1
    network: str = "converted"
    standard: str = "resnet18.a1_in1k"
    data: str = "imagenette"
    size: int = 224
    n_train: int | None = None
    n_test: int | None = None
    effort: float = 1.0
    pretrained: bool = True

    def __post_init__(self) -> None:
        if self.network not in ("converted", *PUBLISHED):
            raise unknown("B-cos network", self.network, ["converted", *PUBLISHED])

    def photos(self, *, training: bool = False, size: int | None = None) -> Dataset:
        options = settings.declared(source(self.data).function())
        if "split" not in options:
            raise InputError(f"{self.data} has no training split. Use imagenette, cub, imagenet or planted.")
        split = "train" if training else "val" if self.data.startswith("imagenet") else "test"
        sized: dict[str, Any] = {"size": size or self.size} if "size" in options else {}
        whole = _listed(paths.data_dir(), self.data, split=split, **sized)
        return whole[: self.n_train if training else self.n_test]

    def datasets(self) -> Sequence[Dataset]:
        return [self.photos(training=True), self.photos()]

    def standard_model(self, device: torch.device) -> Model:
        with global_seed(self.seed):
            return load_model(self.standard, pretrained=self.pretrained).requires_grad_(False).to(device)

    def run(self, device: torch.device) -> Outcome:
        train, test = self.datasets()
        standard = self.standard_model(device)
        networks: dict[str, Any] = {"standard": standard}
        with global_seed(derive_seed(self.seed, "", "conversion")):
            if self.network == "converted":
                images = torch.cat([images for images, _ in batches(train, device)])
                networks["bias_free"] = absorb_biases(standard, images[:200])
                networks["bcos"] = distil(
                    networks["bias_free"], images, self.effort, current().snapshots("distil")
                )
            else:
                networks["bcos"] = load_bcos(self.network, pretrained=self.pretrained).to(device)
        classes, tables = list(range(1000)), []
        for name, network in networks.items():
            if not self.keeps_classifier():
                classes = _fit_classifier(network, train, device)
            if name == "bcos":
                weights = round_and_save(network)
            tables.append(_predictions(name, network, test, classes, device))
        return Outcome({"predictions": pd.concat(tables, ignore_index=True)}, {"classes": classes}, weights)

    def keeps_classifier(self) -> bool:
        return self.data == "imagenet" and self.network != "converted"

    def recheck(
        self, recorded: StudyLoader, photos: int, draws: random.Random, device: torch.device
    ) -> dict[str, pd.DataFrame]:
        outcome = recorded(self)
        network, some = outcome.model().to(device), drawn(self.photos(), outcome, photos, draws)
        return {"predictions": _predictions("bcos", network, some, outcome.facts["classes"], device)}

    def test_scores(self, outcome: Outcome) -> dict[str, pd.Series]:
        rows = outcome.tables["predictions"].query("network == 'bcos'")
        return {"accuracy": rows["label"] == rows["predicted"]}

    def rebuilt(self, outcome: Outcome) -> BcosNetwork:
        state = {name: each.float() for name, each in outcome.state().items()}
        network = copy.deepcopy(_weightless(self.network))
        if not self.keeps_classifier():
            classes, channels = state["stages.head.2.weight"].shape
            _pooling_head(network).append(nn.Linear(channels, classes, bias=False, device="meta"))
        network.load_state_dict(state, assign=True)
        # In the images' layout, or each pass would copy the kernels into it.
        return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)


@cache  # every study that builds on a network asks for it again, and for its data
def _weightless(name: str) -> BcosNetwork:
    with torch.device("meta"):
        return converted_resnet() if name == "converted" else PUBLISHED[name][0]()


@cache
def _listed(folder: Path, name: str, **options: Any) -> Dataset:
    return load_dataset(name, root=folder / name, **options)


def drawn(data: Dataset, outcome: Outcome, count: int, draws: random.Random) -> Dataset:
    """Some of the samples that are both on hand and in a study's first table."""
    shared = sorted(set(data.ids) & set(next(iter(outcome.tables.values()))["sample"]))
    return data.only(draws.sample(shared, min(count, len(shared))))


def round_and_save(module: nn.Module) -> bytes:
    """Matrices go to half precision in the module too, so that what is recorded is what was scored."""
    module.load_state_dict(state := rounded_weights(module))
    return safetensors.torch.save(state)


def _forward(network: nn.Module, images: Tensor) -> Tensor:
    return network(images)


def _pooling_head(network: Any) -> nn.Sequential:
    """Make `network` return its pooled features. A classifier can be appended to the result."""
    if hasattr(network, "stages"):
        network.stages.head = head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    else:
        network.network.reset_classifier(0)
        network.network = head = nn.Sequential(network.network)
    return head


def _fit_classifier(network: Any, train: Dataset, device: torch.device) -> list[int]:
    """Features are scaled and never centred, which would be a bias."""
    head, biased = _pooling_head(network), isinstance(network, Model)
    # In fixed batches: dictionaries learn from this classifier, and training amplifies rounding.
    features, labels = over_in_parts("Pooling features", _forward, network, train, device, BATCH)
    if len(set(labels)) < 3:
        raise InputError(f"The {len(train)} training photos hold fewer than three classes. Use more.")
    scale = float(features.square().mean().sqrt())
    fitted = LogisticRegression(C=0.1, fit_intercept=biased, max_iter=1000)
    fitted.fit(features.double().numpy() / scale, labels)
    with global_seed(0):
        linear = nn.Linear(features.shape[1], len(fitted.classes_), bias=biased)
    state = {"weight": fitted.coef_ / scale} | ({"bias": fitted.intercept_} if biased else {})
    linear.load_state_dict({name: torch.from_numpy(each) for name, each in state.items()})
    head.append(linear.requires_grad_(False).to(device))
    return fitted.classes_.tolist()


def _predictions(
    name: str, network: nn.Module, data: Dataset, classes: list[int], device: torch.device
) -> pd.DataFrame:
    logits, labels = over_in_parts(f"Scoring the {name} network", _forward, network, data, device)
    top, predicted = logits.max(1)
    answers = {"predicted": np.array(classes)[predicted.numpy()], "logit": top.numpy()}
    return pd.DataFrame({"sample": data.ids, "network": name, "label": labels, **answers})
