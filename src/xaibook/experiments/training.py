"""A classifier named by how it is trained, so that naming it trains and loads nothing."""

import json
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import safetensors.torch
import torch

from xaibook import settings
from xaibook.datasets.catalog import load_dataset, source
from xaibook.datasets.sample import Dataset
from xaibook.errors import InputError, WeightsUnavailable, unknown
from xaibook.models.classifying import predict, train_classifier
from xaibook.models.devices import choose_device, hardware
from xaibook.models.model import Model, parameter_count
from xaibook.models.shapley import ShapleyViT, fit_shapley
from xaibook.papers.transfer.families import small
from xaibook.papers.wafer.networks import densenet, resnet_cbam, swin, vit
from xaibook.seeding import derive_seed, fingerprint, global_seed
from xaibook.store.recording import Recording
from xaibook.store.snapshots import Snapshots

VERSION = 1  # raise it whenever a network, the loop or a default changes: it is part of every stored key
NETWORKS: dict[str, Callable[..., torch.nn.Module]] = {
    build.__name__: build for build in (resnet_cbam, densenet, vit, swin, small)
}
SPLITS = ("train", "val", "test")
Named = str | tuple[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Training:
    """All that decides a classifier's weights. Options are those that differ from the defaults."""

    title: str
    network: str
    shape: dict[str, Any]
    dataset: str
    options: dict[str, Any]
    recipe: dict[str, Any]
    seed: int
    version: int = VERSION
    shapley: dict[str, Any] | None = None  # the recipe of its ViT-Shapley explainer, if it has one

    @property
    def name(self) -> str:
        return f"{self.title} (seed {self.seed})"

    def as_json(self) -> str:
        return json.dumps(
            {name: each for name, each in vars(self).items() if each is not None}, sort_keys=True
        )

    def build(self, inputs: list[int], *, trained: bool) -> Model:
        """The network for `inputs`: channels, classes and side. A trained one downloads no first weights."""
        shape = {name: value for name, value in self.shape.items() if name != "start" or not trained}
        with global_seed(derive_seed(self.seed, self.network, "weights")):
            network = NETWORKS[self.network](*inputs, **shape)
        return self.around(Model(network, self.name, *getattr(network, "normalisation", ())))

    def around(self, classifier: Model) -> Model:
        """The classifier, with an untrained surrogate and explainer if it is to have them."""
        if self.shapley is not None:
            with global_seed(derive_seed(self.seed, "explainer", "weights")):
                classifier.network = ShapleyViT(classifier.network)
        return classifier


def make_training(
    title: str,
    network: Named,
    data: Named,
    seed: int,
    recipe: Mapping[str, Any],
    shapley: Mapping[str, Any] | None = None,
) -> Training:
    (family, shape), (dataset, options) = (
        (each, {}) if isinstance(each, str) else each for each in (network, data)
    )
    if family not in NETWORKS:
        raise unknown("network", family, NETWORKS)
    loader = source(dataset).function()
    if "split" in options or "split_seed" not in settings.declared(loader):
        raise InputError(f"Training needs all three splits of a data set that has them, not {data!r}.")
    return Training(
        title,
        family,
        settings.changed(family, NETWORKS[family], shape),
        dataset,
        settings.changed(dataset, loader, options),
        settings.changed("training", train_classifier, recipe),
        settings.checked("seed", seed, settings.Seed),
        shapley=None if shapley is None else settings.changed("shapley", fit_shapley, shapley),
    )


@dataclass(frozen=True, eq=False)
class Trained:
    """A trained classifier, which `Chapter.audit` takes as a model.

    Attributes:
        facts: Its number of `parameters`, each split's `counts` by class, the validation `history`, and the
            `hardware` and `seconds` of the run, or of its last part if it was resumed. Under `shapley`, the
            histories of any `surrogate` and `explainer`.
        predictions: The test split, with the columns `sample`, `label` and `predicted`.
    """

    training: Training
    facts: dict[str, Any] = field(repr=False)
    predictions: pd.DataFrame = field(repr=False)
    weights: bytes | None = field(repr=False)  # a safetensors file

    @property
    def name(self) -> str:
        """Its title and its seed, which name it in the long table."""
        return self.training.name

    @property
    def has_weights(self) -> bool:
        """False in a replay, unless the chapter kept them."""
        return self.weights is not None

    @torch.inference_mode(False)
    def model(self) -> Model:
        """The classifier, on the CPU."""
        if self.weights is None:
            raise WeightsUnavailable(
                f"The weights of {self.name} were not recorded. Set mode to compute, which trains it."
            )
        model = self.training.build(self.facts["inputs"], trained=True)
        model.network.load_state_dict(safetensors.torch.load(self.weights))
        return model.eval()


def recorded_classifiers(recording: Recording) -> dict[str, Trained]:
    """The classifiers that a recorded run trained, by name."""
    if "trainings" not in recording.tables:
        return {}
    predictions = dict(iter(recording.tables["predictions"].groupby("model")))
    return {
        row.model: Trained(
            Training(**json.loads(row.training)),
            json.loads(row.facts),
            predictions[row.model].drop(columns="model").reset_index(drop=True),
            recording.files.get(row.weights),
        )
        for row in recording.tables["trainings"].itertuples()
    }


def classifiers_for_recording(
    classifiers: Collection[Trained], kept: Collection[str]
) -> tuple[dict[str, pd.DataFrame], dict[str, bytes]]:
    """The tables that `recorded_classifiers` reads, and the weights files of those named in `kept`."""
    rows, files = [], {}
    for each in classifiers:
        file = ""
        if each.name in kept and each.weights is not None:
            file = f"{each.training.network}-{fingerprint(each.training.as_json())[:8]}.safetensors"
            files[file] = each.weights
        rows.append([each.name, each.training.as_json(), json.dumps(each.facts), file])
    if not rows:
        return {}, {}
    predictions = pd.concat(
        [each.predictions.assign(model=each.name) for each in classifiers], ignore_index=True
    )
    trainings = pd.DataFrame(rows, columns=["model", "training", "facts", "weights"])
    return {"trainings": trainings, "predictions": predictions}, files


def train(training: Training, device: str = "auto", *, progress: bool = True) -> Trained:
    """Train, going on from the cache. A finished run is only read."""
    parts = {part: load_dataset(training.dataset, split=part, **training.options) for part in SPLITS}
    key = replace(training, title="").as_json(), *(p.fingerprint() for p in parts.values())
    finished = Snapshots("finished", *key)
    if (found := finished.latest()) is None:
        steps = Snapshots(*key)
        if training.shapley is None:
            found = 0, _run(training, parts, steps, choose_device(device), progress)
        else:
            found = 0, _run_shapley(training, parts, key, device, progress)
        finished.save(*found)
        if finished.latest():
            steps.clear()
    test, state = parts["test"], found[1]
    answers = {"sample": test.ids, "label": test.all_labels(), "predicted": state["predicted"].numpy()}
    return Trained(training, state["facts"], pd.DataFrame(answers), safetensors.torch.save(state["weights"]))


def _run(
    training: Training,
    parts: Mapping[str, Dataset],
    snapshots: Snapshots,
    device: torch.device,
    progress: bool,
) -> dict[str, Any]:
    started, labels = time.perf_counter(), {name: part.all_labels() for name, part in parts.items()}
    channels, side, _ = parts["train"][0].image.shape
    inputs = [channels, max(map(max, labels.values())) + 1, side]
    model = training.build(inputs, trained=False).to(device)
    network = model.network
    history = train_classifier(
        model,
        parts["train"],
        parts["val"],
        snapshots,
        training.seed,
        training.name,
        progress,
        **training.recipe,
    )
    weights = rounded_weights(network)
    network.load_state_dict(weights)
    predicted = predict(model, parts["test"]).argmax(1)
    facts = {
        "inputs": inputs,
        "parameters": parameter_count(network),
        "counts": {
            name: torch.tensor(each).bincount(minlength=inputs[1]).tolist() for name, each in labels.items()
        },
        "history": history,
        "hardware": hardware(device),
        "seconds": round(time.perf_counter() - started),
    }
    return {"facts": facts, "predicted": predicted, "weights": weights}


def _run_shapley(
    training: Training, parts: Mapping[str, Dataset], key: tuple[str, ...], device: str, progress: bool
) -> dict[str, Any]:
    base = train(replace(training, shapley=None), device, progress=progress)
    started, model = time.perf_counter(), training.around(base.model()).to(choose_device(device))
    recipe = training.shapley or {}
    history = fit_shapley(
        model,
        parts["train"],
        parts["val"],
        lambda stage: Snapshots(stage, *key),
        training.seed,
        progress,
        **recipe,
    )
    facts = {"shapley": history, "seconds": base.facts["seconds"] + round(time.perf_counter() - started)}
    predicted = torch.tensor(base.predictions["predicted"].tolist())
    return {"facts": base.facts | facts, "predicted": predicted, "weights": rounded_weights(model.network)}


def rounded_weights(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Rounded before any score is taken, so that the recorded weights are the ones that were scored."""
    return {
        name: (value.half() if value.ndim > 1 else value).cpu().contiguous()
        for name, value in network.state_dict().items()
    }
