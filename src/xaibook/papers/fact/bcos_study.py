"""The study that makes a B-cos classifier beside a standard one, and the passes that the studies share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from xaibook import settings
from xaibook.datasets.catalog import load_dataset, source
from xaibook.datasets.sample import Dataset
from xaibook.errors import InputError, unknown
from xaibook.experiments.context import BATCH, Context, Recheck, in_parts, split
from xaibook.experiments.studies import Outcome, Study, Tables
from xaibook.experiments.training import rounded_weights
from xaibook.models.kernels import fast_kernels
from xaibook.models.loading import load_model
from xaibook.models.model import Model
from xaibook.papers.fact.bcos import BcosNetwork, unit_rows
from xaibook.papers.fact.bcos_zoo import PUBLISHED, load_bcos
from xaibook.papers.fact.bcosify import absorb_biases, converted_resnet, distil, distil_end_to_end
from xaibook.seeding import derive_seed, global_seed
from xaibook.store.snapshots import PartResult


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
        n_train: How many training images to use, if not all.
        n_test: How many to score, if not all.
        effort: It multiplies the steps of the conversion's stages.
        end_to_end: The steps that then train all the stages at once. With any, the kernels are stored in
            8 bits, which halves the file.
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
    end_to_end: settings.ZeroOrMore = settings.ZeroOrMore(0)  # noqa: RUF009
    pretrained: bool = True

    def __post_init__(self) -> None:
        if self.network not in ("converted", *PUBLISHED):
            raise unknown("B-cos network", self.network, ["converted", *PUBLISHED])

    def photos(
        self, context: Context | None = None, *, training: bool = False, size: int | None = None
    ) -> Dataset:
        """Return the images that are scored, or those that are trained on."""
        declared = settings.declared(source(self.data).function())
        if "split" not in declared:
            raise InputError(f"{self.data} has no training split. Use imagenet75, cub, imagenet or planted.")
        split = "train" if training else "val" if self.data.startswith("imagenet") else "test"
        options: dict[str, Any] = {"size": size or self.size} if "size" in declared else {}
        data = (context.dataset if context else load_dataset)(self.data, split=split, **options)
        return data[: self.n_train if training else self.n_test]

    def datasets(self, context: Context) -> Sequence[Dataset]:
        return [self.photos(context, training=True), self.photos(context)]

    def standard_model(self, context: Context) -> Model:
        with global_seed(self.seed):
            return (
                load_model(self.standard, pretrained=self.pretrained).requires_grad_(False).to(context.device)
            )

    def run(self, context: Context) -> Outcome:
        train_set, test_set = self.datasets(context)
        standard = self.standard_model(context)
        networks: dict[str, nn.Module] = {"standard": standard}
        with global_seed(derive_seed(self.seed, "", "conversion")):
            if self.network == "converted":
                images = torch.cat([images for images, _ in batches(train_set, context)])
                networks["bias_free"] = bias_free = absorb_biases(standard, images[:200])
                networks["bcos"] = student = distil(
                    bias_free, images, self.effort, context.parts.snapshots("distil")
                )
                if self.end_to_end:
                    snapshots = context.parts.snapshots("end to end")
                    distil_end_to_end(student, standard, images, self.end_to_end, snapshots)
            else:
                networks["bcos"] = load_bcos(self.network, pretrained=self.pretrained).to(context.device)
        classes = list(range(1000))
        tables = []
        for name, network in networks.items():
            if not self.keeps_classifier():
                classes = _fit_classifier(network, train_set, context)
            if name == "bcos":
                weights = round_and_save(
                    network, in_bytes=self.network == "converted" and self.end_to_end > 0
                )
            tables.append(_predictions(name, network, test_set, classes, context))
        return Outcome({"predictions": pd.concat(tables, ignore_index=True)}, {"classes": classes}, weights)

    def keeps_classifier(self) -> bool:
        return self.data == "imagenet" and self.network != "converted"

    def recheck(self, context: Recheck) -> Tables:
        outcome = context.outcome(self)
        network = outcome.model().to(context.device)
        data = context.sample(self.photos(context), outcome.tables["predictions"]["sample"])
        return {"predictions": _predictions("bcos", network, data, outcome.facts["classes"], context)}

    def test_scores(self, outcome: Outcome) -> dict[str, pd.Series]:
        rows = outcome.tables["predictions"].query("network == 'bcos'")
        return {"accuracy": rows["label"] == rows["predicted"]}

    def rebuild(self, outcome: Outcome) -> BcosNetwork:
        state = _as_floats(outcome.state())
        with torch.device("meta"):
            network = converted_resnet() if self.network == "converted" else PUBLISHED[self.network][0]()
        if not self.keeps_classifier():
            classes, channels = state["stages.head.2.weight"].shape
            _pooling_head(network).append(nn.Linear(channels, classes, bias=False, device="meta"))
        network.load_state_dict(state, assign=True)
        # In the images' layout, or each pass would copy the kernels into it.
        return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def round_and_save(module: nn.Module, *, in_bytes: bool = False) -> bytes:
    """Round the module's own matrices too, so that the recorded weights are those that were scored.

    With `in_bytes`, each B-cos kernel is kept in 8 bits. It has unit length, and so needs no scale.
    """
    state = rounded_weights(module)
    for name, kernels in state.items():
        if in_bytes and kernels.ndim == 4:
            state[name] = (127 * (kernels / kernels.abs().amax((1, 2, 3), True)).float()).round().char()
    module.load_state_dict(_as_floats(state))
    return safetensors.torch.save(state)


def _as_floats(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.float() if x.is_floating_point() else unit_rows(x.float()) for name, x in state.items()}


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


def _fit_classifier(network: Any, train_set: Dataset, context: Context) -> list[int]:
    """Append a logistic regression, and return its classes. Centring the features would be a bias."""
    head = _pooling_head(network)
    biased = isinstance(network, Model)
    # In fixed batches: SAEs learn from this classifier, and training amplifies rounding.
    features, labels = map_in_parts("Pooling features", _forward, network, train_set, context, BATCH)
    if len(set(labels)) < 3:
        raise InputError(f"The {len(train_set)} training images hold fewer than three classes. Use more.")
    scale = float(features.square().mean().sqrt())
    fitted = LogisticRegression(C=0.1, fit_intercept=biased, max_iter=1000)
    fitted.fit(features.double().numpy() / scale, labels)
    with global_seed(0):
        linear = nn.Linear(features.shape[1], len(fitted.classes_), bias=biased)
    state = {"weight": fitted.coef_ / scale} | ({"bias": fitted.intercept_} if biased else {})
    linear.load_state_dict({name: torch.from_numpy(value) for name, value in state.items()})
    head.append(linear.requires_grad_(False).to(context.device))
    return fitted.classes_.tolist()


def _predictions(
    name: str, network: nn.Module, data: Dataset, classes: list[int], context: Context
) -> pd.DataFrame:
    logits, labels = map_in_parts(f"Scoring the {name} network", _forward, network, data, context)
    top, predicted = logits.max(1)
    answers = {"predicted": np.array(classes)[predicted.numpy()], "logit": top.numpy()}
    return pd.DataFrame({"sample": data.ids, "network": name, "label": labels, **answers})


Readout = Callable[[Any, Tensor], Tensor]  # from a model and images to a row for each image


def batches(data: Dataset, context: Context, size: int | None = None) -> Iterator[tuple[Tensor, list[Any]]]:
    """Yield images and their labels, by default in the context's batch size."""
    for samples in data.batches(size or context.batch_size):
        images = torch.stack([sample.image for sample in samples]).to(context.device)
        yield images.contiguous(memory_format=torch.channels_last), [sample.label for sample in samples]


@torch.no_grad()
def map_batches(
    function: Callable[[Tensor], Tensor], data: Dataset, context: Context, size: int | None = None
) -> tuple[Tensor, list[Any]]:
    """Return `function` of every image, on the CPU, and the labels."""
    parts = [(function(images).cpu(), labels) for images, labels in batches(data, context, size)]
    return torch.cat([values for values, _ in parts]), [label for _, labels in parts for label in labels]


def map_in_parts(
    label: str, readout: Readout, model: nn.Module, data: Dataset, context: Context, size: int | None = None
) -> tuple[Tensor, list[Any]]:
    """Do as `map_batches`, in parts that resume and that a cluster can share."""
    parts = in_parts(label, partial(_part, readout, size), model, [(part,) for part in split(data)], context)
    return torch.cat([part["values"] for part in parts]), [y for part in parts for y in part["labels"]]


def _part(
    readout: Readout, size: int | None, model: nn.Module, data: Dataset, context: Context
) -> PartResult:
    with fast_kernels(model):
        values, labels = map_batches(partial(readout, model), data, context, size)
    return {"values": values, "labels": labels}
