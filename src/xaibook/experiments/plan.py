"""An audit's arguments as a checked plan. Nothing is loaded here, so a plan can also be replayed."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from torch import nn

from xaibook import settings
from xaibook.datasets.catalog import DATASETS, load_dataset
from xaibook.datasets.sample import Dataset, Sample
from xaibook.errors import InputError
from xaibook.experiments.training import Trained
from xaibook.explainers.catalog import METHODS
from xaibook.explainers.method import Method, as_method
from xaibook.metrics.catalog import METRICS
from xaibook.metrics.metric import Metric, as_metric
from xaibook.models.engine import Precision
from xaibook.models.loading import ModelLike, check_name, load_model
from xaibook.store.table import Row, encode_settings

Targets = Literal["predicted", "label", "present"]
Step = TypeVar("Step", Method, Metric)


@dataclass(frozen=True)
class Subject:
    """A model under audit."""

    name: str
    source: ModelLike | Trained
    cached: bool


@dataclass(frozen=True)
class Cell:
    method: Method
    metric: Metric
    settings: str

    @property
    def version(self) -> str | None:
        versions = self.method.version, self.metric.version
        return None if None in versions else "{}.{}".format(*versions)


@dataclass(frozen=True)
class Recipe:
    """What to do with each sample: all that a worker needs besides the model."""

    cells: list[Cell]
    targets: Targets
    seed: int
    precision: Precision


@dataclass(frozen=True)
class Plan:
    subjects: list[Subject]
    recipe: Recipe
    dataset: str
    options: Mapping[str, Any]
    load_data: Callable[[], Dataset]
    n: int | None
    ids: list[str] | None

    def blank_row(self, subject: Subject, cell: Cell, sample: str) -> Row:
        return {
            "dataset": self.dataset,
            "model": subject.name,
            "seed": self.recipe.seed,
            "method": cell.method.name,
            "metric": cell.metric.name,
            "settings": cell.settings,
            "sample": sample,
            "version": cell.version,
        }


def make_plan(
    models: Any,
    methods: Any,
    metrics: Any,
    data: Any,
    n: int | None = None,
    *,
    ids: Sequence[str] | None = None,
    targets: Targets = "predicted",
    seed: int = 0,
    precision: Precision = "fp32",
) -> Plan:
    settings.checked("precision", precision, Precision)
    settings.checked("targets", targets, Targets)
    if n is not None:
        n = settings.checked("n", n, int)
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise InputError(f"seed must be a whole number, not {seed!r}.")
    dataset, options, load_data = _data(data)
    chosen_metrics = _steps(metrics, as_metric, "metric", METRICS)
    cells = [
        Cell(
            method,
            metric,
            encode_settings(targets, precision, data=options, method=method.settings, metric=metric.settings),
        )
        for method in (
            each.versioned_for(precision) for each in _steps(methods, as_method, "method", METHODS)
        )
        for metric in chosen_metrics
    ]
    chosen = None if ids is None else list(dict.fromkeys(ids))[:n]
    recipe = Recipe(cells, targets, int(seed), precision)
    return Plan(_subjects(models), recipe, dataset, options, load_data, n, chosen)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def as_items(given: Any, kind: str) -> list[Any]:
    """One item, a list of items, or a dict of (name, value) pairs."""
    if isinstance(given, Mapping):
        items = list(given.items())
    elif isinstance(given, list | tuple) and not (_is_pair(given) and not isinstance(given[1], str | tuple)):
        items = list(given)
    else:
        items = [given]
    if not items:
        raise InputError(f"An audit needs at least one {kind}. `xaibook list` names the methods and metrics.")
    return items


def _numbered(name: str, taken: Sequence[str]) -> str:
    """Tell apart two things that only have a default name in common, such as two lambdas."""
    candidates = [name, *(f"{name} #{number}" for number in range(2, len(taken) + 2))]
    return next(each for each in candidates if each not in taken)


def _subjects(models: Any) -> list[Subject]:
    subjects: list[Subject] = []
    for item in as_items(models, "model"):
        name, source = item if _is_pair(item) else (None, item)
        if isinstance(source, Trained):
            name = label = source.name
        elif isinstance(source, nn.Module):
            model = load_model(source)
            name = name or model.name
            label = name or type(model.network).__name__
        else:
            check_name(source)
            name = label = name or os.fspath(source)
        subjects.append(Subject(_numbered(label, [each.name for each in subjects]), source, name is not None))
    return subjects


def _steps(given: Any, make: Callable[..., Step], kind: str, ours: Mapping[str, Any]) -> list[Step]:
    steps: list[Step] = []
    for item in as_items(given, kind):
        if _is_pair(item) and callable(item[1]):
            step = make(item[1], {}, item[0])
        elif isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Mapping):
            step = make(*item)
        else:
            step = make(item, {})
        if not isinstance(item[-1] if _is_pair(item) else item, str | Mapping) and step.name in ours:
            raise InputError(f"{step.name!r} names one of the package's {kind}s. Give yours another name.")
        if step in steps:
            continue
        clashes = [each.name for each in steps if each.settings == step.settings]
        steps.append(replace(step, name=_numbered(step.name, clashes)))
    return steps


def _data(data: Any) -> tuple[str, Mapping[str, Any], Callable[[], Dataset]]:
    name, options = data if _is_pair(data) and isinstance(data[1], Mapping) else (data, {})
    if isinstance(name, str) and name in DATASETS:
        options = settings.changed(name, DATASETS[name].function(), options)
        return name, options, lambda: load_dataset(name, **options)
    if isinstance(name, str | os.PathLike):
        dataset = load_dataset(name, **options)
    elif isinstance(data, Dataset):
        dataset = data
    elif isinstance(data, Sequence) and data and all(isinstance(each, Sample) for each in data):
        samples = {str(sample.id): sample for sample in data}
        if len(samples) < len(data):
            raise InputError("Two samples have the same id, so their rows would mix. Make ids unique.")
        dataset = Dataset("samples", list(samples), samples.__getitem__)
    else:
        raise InputError("data must be a data set's name, a folder, or a non-empty sequence of Sample.")
    return dataset.name, dataset.options, lambda: dataset
