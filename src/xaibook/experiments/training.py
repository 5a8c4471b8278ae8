"""The study that trains a classifier."""

import json
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import pandas as pd
import safetensors.torch
import torch
from torch import Tensor, nn

from xaibook import settings
from xaibook.datasets.catalog import register_dataset, source
from xaibook.datasets.sample import Dataset
from xaibook.errors import InputError, WeightsUnavailable, unknown
from xaibook.experiments.classifying import predict, train_classifier
from xaibook.experiments.context import Context
from xaibook.experiments.shapley_fitting import fit_shapley
from xaibook.experiments.studies import Outcome, Study
from xaibook.models.model import Model, frozen_eval, fused, parameter_count
from xaibook.models.vit_shapley import ShapleyViT
from xaibook.seeding import derive_seed, global_seed

VERSION = 1  # raise it whenever a network, the loop or a default changes: it is part of every stored key
SPLITS = ("train", "val", "test")
Builder = Callable[..., nn.Module]
NETWORKS: dict[str, Builder] = {}  # by name; the papers register theirs
Choice = str | Callable[..., Any]  # a registered name, or a function to register
Configured = Choice | tuple[Choice, Mapping[str, Any]]


def register_network(build: Builder) -> Builder:
    """Let `Chapter.train` and `xaibook verify` find a network by its function's name.

    Args:
        build: A function of the data's `(channels, classes, side)` that returns a module. Its keyword-only
            arguments are its settings.

    Returns:
        The function, so that this serves as a decorator.
    """
    name = getattr(build, "__name__", "")
    if not name.isidentifier():
        raise InputError(f"A network is built by a function with a name, not by {build!r}.")
    former = NETWORKS.get(name, build)  # a notebook's cell may define the same function again
    if former.__module__ != build.__module__:
        raise InputError(f"{former.__module__} already has a network called {name}. Rename yours.")
    NETWORKS[name] = build
    return build


class Trained(Outcome):
    """A trained classifier, which `Chapter.audit` takes as a model.

    Attributes:
        facts: Its number of `parameters`, each split's `counts` by class, the validation `history`, and the
            `hardware` and `seconds` of the run, or of its last part if it was resumed. Under `shapley`, the
            histories of any `surrogate` and `explainer`.
    """

    @property
    def training(self) -> "Training":
        """Its `title`, `seed` and `recipe`."""
        return self.study

    @property
    def name(self) -> str:
        """Its title and its seed, which name it in the long table."""
        return self.training.label()

    @property
    def predictions(self) -> pd.DataFrame:
        """The test split, with the columns `sample`, `label` and `predicted`."""
        return self.tables["predictions"]

    @property
    def has_weights(self) -> bool:
        """False in a replay, unless the chapter kept them."""
        return self.weights is not None

    @torch.inference_mode(False)
    def model(self) -> Model:
        """Return the classifier, on the CPU."""
        if self.weights is None:
            raise WeightsUnavailable(
                f"The weights of {self.name} were not recorded. Set mode to compute, which trains it."
            )
        model = self.training.build(self.facts["inputs"], trained=True)
        model.network.load_state_dict(self.state())
        return model.eval()


@dataclass(frozen=True, kw_only=True)
class Training(Study):
    """All that decides a classifier's weights. The dicts hold what differs from the defaults."""

    kind = "training"
    outcome_class = Trained
    allows_tf32 = True
    version: int = VERSION  # type: ignore[misc]  # a field, since the stored key lists it as one

    title: str
    network: str
    shape: dict[str, Any]
    dataset: str
    options: dict[str, Any]
    recipe: dict[str, Any]
    shapley: dict[str, Any] | None = None  # the recipe of its ViT-Shapley explainer, if it has one

    @classmethod
    def from_key(cls, key: str) -> Study:
        return cls(**json.loads(key))

    def key(self) -> str:
        return json.dumps({name: x for name, x in asdict(self).items() if x is not None}, sort_keys=True)

    def cache_key(self) -> str:
        return replace(self, title="").key()

    def code(self) -> Builder:
        if self.network not in NETWORKS:
            raise unknown("network", self.network, NETWORKS)
        return NETWORKS[self.network]

    def trains_a_model(self) -> bool:
        return True

    def label(self) -> str:
        return f"{self.title} (seed {self.seed})"

    def datasets(self, context: Context) -> Sequence[Dataset]:
        return [context.dataset(self.dataset, split=split, **self.options) for split in SPLITS]

    def build(self, inputs: Sequence[int], *, trained: bool) -> Model:
        """Build the network for `inputs`: channels, classes and side. A trained one downloads no weights."""
        shape = {name: value for name, value in self.shape.items() if name != "start" or not trained}
        with global_seed(derive_seed(self.seed, self.network, "weights")):
            network = self.code()(*inputs, **shape)
        return self._with_explainer(Model(network, self.label(), *getattr(network, "normalisation", ())))

    def run(self, context: Context) -> Outcome:
        key: tuple[object, ...] = self.cache_key(), *context.fingerprints(self).values()
        if self.has_readers_code():
            key = (context.cache_name(self) or uuid.uuid4(),)
        # The first release kept a finished training as one more checkpoint.
        if finished := context.snapshots("finished", *key).latest():
            state = finished[1]
        elif self.shapley is None:
            state = self._train_classifier(context, key)
        else:
            state = self._train_explainer(context, key)
        test_set = self.datasets(context)[-1]
        predictions = pd.DataFrame(
            {"sample": test_set.ids, "label": test_set.all_labels(), "predicted": state["predicted"].numpy()}
        )
        return Outcome({"predictions": predictions}, state["facts"], safetensors.torch.save(state["weights"]))

    def test_scores(self, outcome: Outcome) -> dict[str, pd.Series]:
        rows = outcome.tables["predictions"]
        return {"balanced accuracy": (rows["label"] == rows["predicted"]).set_axis(rows["label"])}

    def to_retrain(self, outcome: Outcome, context: Context) -> Study | None:
        same_images = self.datasets(context)[-1].ids == list(outcome.tables["predictions"]["sample"])
        return replace(self, shapley=None) if same_images else None

    def _with_explainer(self, classifier: Model) -> Model:
        if self.shapley is not None:
            with global_seed(derive_seed(self.seed, "explainer", "weights")):
                classifier.network = ShapleyViT(classifier.network)
        return classifier

    def _train_classifier(self, context: Context, key: tuple[object, ...]) -> dict[str, Any]:
        train_set, val_set, test_set = splits = self.datasets(context)
        labels = {name: torch.tensor(data.all_labels()) for name, data in zip(SPLITS, splits, strict=True)}
        classes = max(int(values.max()) for values in labels.values()) + 1
        channels, side, _ = train_set[0].image.shape
        model = self.build([channels, classes, side], trained=False).to(context.device)
        snapshots = context.snapshots(*key)
        context.parts.spent.append(snapshots)
        history = train_classifier(
            model, train_set, val_set, snapshots, self.seed, self.label(), context.progress, **self.recipe
        )
        weights = rounded_weights(model.network)
        model.network.load_state_dict(weights)
        facts = {
            "inputs": [channels, classes, side],
            "parameters": parameter_count(model.network),
            "counts": {name: values.bincount(minlength=classes).tolist() for name, values in labels.items()},
            "history": history,
        }
        with frozen_eval(model):
            predicted = predict(fused(model, train_set[0].image), test_set).argmax(1)
        return {"facts": facts, "predicted": predicted, "weights": weights}

    def _train_explainer(self, context: Context, key: tuple[object, ...]) -> dict[str, Any]:
        classifier = context.outcome(replace(self, shapley=None))
        started = time.perf_counter()
        model = self._with_explainer(classifier.model()).to(context.device)
        train_set, val_set, _ = self.datasets(context)
        history = fit_shapley(
            model,
            train_set,
            val_set,
            lambda stage: context.snapshots(stage, *key),
            self.seed,
            context.progress,
            **self.shapley or {},
        )
        seconds = classifier.facts["seconds"] + round(time.perf_counter() - started)
        return {
            "facts": classifier.facts | {"shapley": history, "seconds": seconds},
            "predicted": torch.tensor(classifier.tables["predictions"]["predicted"].tolist()),
            "weights": rounded_weights(model.network),
        }


def make_training(
    title: str,
    network: Configured,
    data: Configured,
    seed: int,
    recipe: Mapping[str, Any],
    shapley: Mapping[str, Any] | None = None,
) -> Training:
    """Build a training from the arguments of `Chapter.train`, checked."""
    network, shape = network if isinstance(network, tuple | list) else (network, {})
    data, options = data if isinstance(data, tuple | list) else (data, {})
    if not isinstance(network, str):
        network = register_network(network).__name__
    if callable(data):
        register_dataset(data.__name__, data)
        data = data.__name__
    if network not in NETWORKS:
        raise unknown("network", network, NETWORKS)
    if not isinstance(data, str) or "split" in options or not _has_splits(source(data).function()):
        raise InputError(
            f"Training needs all three splits of a data set that has them, not {data!r}. Give its name, or a "
            "function that loads it and takes `split`."
        )
    return Training(
        title=title,
        network=network,
        shape=settings.changed(network, NETWORKS[network], shape),
        dataset=data,
        options=settings.changed(data, source(data).function(), options),
        recipe=settings.changed("training", train_classifier, recipe),
        seed=settings.checked("seed", seed, settings.Seed),
        shapley=None if shapley is None else settings.changed("shapley", fit_shapley, shapley),
    )


def _has_splits(loader: Callable[..., Dataset]) -> bool:
    try:
        for split in SPLITS:
            settings.changed("data", loader, {"split": split})
    except InputError:
        return False
    return True


def rounded_weights(network: nn.Module) -> dict[str, Tensor]:
    """Round the matrices to half precision. Load the result before scoring, so that it is what is scored."""
    return {
        name: (value.half() if value.ndim > 1 else value).cpu().contiguous()
        for name, value in network.state_dict().items()
    }
