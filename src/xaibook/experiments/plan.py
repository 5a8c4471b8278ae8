"""An audit's arguments as a checked plan. Nothing is loaded here, so a plan can also be replayed."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Literal, TypeVar

from torch import nn

from xaibook import settings
from xaibook.datasets import folder
from xaibook.datasets.catalog import DATASETS, load_dataset
from xaibook.datasets.sample import Dataset, Sample
from xaibook.errors import InputError
from xaibook.experiments.training import Trained
from xaibook.explainers.catalog import METHODS
from xaibook.explainers.method import Method, as_method
from xaibook.metrics.catalog import METRICS
from xaibook.metrics.metric import Metric, as_metric
from xaibook.models.loading import ModelLike, check_name, load_model
from xaibook.models.model import Precision
from xaibook.store.table import PROVENANCE, Row, decode_settings, encode_settings

_Options = Mapping[str, Any]
_Function = Callable[..., Any]
_Model = ModelLike | Trained | tuple[str, ModelLike]
_Step = str | _Function | tuple[str | _Function, _Options] | tuple[str, _Function]
Models = _Model | Sequence[_Model] | Mapping[str, ModelLike]
Methods = _Step | Sequence[_Step] | Mapping[str, _Function | _Options]
Metrics = Methods  # given in the same forms
Data = str | os.PathLike[str] | tuple[str | os.PathLike[str], _Options] | Dataset | Sequence[Sample]
Targets = Literal["predicted", "label", "present"]
Step = TypeVar("Step", Method, Metric)


@dataclass(frozen=True)
class Plan:
    models: dict[str, ModelLike | Trained]
    named: set[str]  # the models that have a name of their own, which lets their rows be cached
    methods: list[Method]
    metrics: list[Metric]
    cells: list[Row]  # a blank row for each method and metric, whose `cell` is their two indices
    dataset: str
    options: _Options
    data: (
        Dataset | None
    )  # None for a data set of the catalogue or a folder, which is loaded when it is needed
    n: int | None
    ids: list[str] | None
    targets: Targets
    seed: int
    precision: Precision
    folder: tuple[Path, _Options] | None = None  # with the options as given; each model reads it its own way

    def load_data(self) -> Dataset:
        source, options = self.folder or (self.dataset, self.options)
        return load_dataset(source, **options) if self.data is None else self.data

    def blank_rows(self, model: str, sample: str, **known: str) -> list[Row]:
        columns = {"dataset": self.dataset, "model": model, "seed": self.seed, "sample": sample}
        return [PROVENANCE | columns | cell | known for cell in self.cells]


def make_plan(
    models: Models,
    methods: Methods,
    metrics: Metrics,
    data: Data,
    n: int | None = None,
    *,
    ids: Sequence[str] | None = None,
    targets: Targets = "predicted",
    seed: int = 0,
    precision: Precision = "fp32",
) -> Plan:
    """Check the arguments of `audit`, which documents them."""
    settings.checked("precision", precision, Precision)
    settings.checked("targets", targets, Targets)
    if n is not None:
        n = settings.checked("n", n, int)
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or not -(2**63) <= seed < 2**63:
        raise InputError(f"seed must be a whole number that fits in 64 bits, not {seed!r}.")
    name, options, dataset, files = _data(data)
    scorers = _steps(metrics, as_metric, "metric", METRICS)
    explainers = [method.versioned_for(precision) for method in _steps(methods, as_method, "method", METHODS)]
    cells = [
        {
            "cell": (i, j),
            "method": method.name,
            "metric": metric.name,
            "settings": encode_settings(
                targets, precision, data=options, method=method.settings, metric=metric.settings
            ),
            "version": method.version and metric.version and f"{method.version}.{metric.version}",
        }
        for (i, method), (j, metric) in product(enumerate(explainers), enumerate(scorers))
    ]
    ids = None if ids is None else list(dict.fromkeys(ids))[:n]
    sources, named = _models(models)
    return Plan(
        sources,
        named,
        explainers,
        scorers,
        cells,
        name,
        options,
        dataset,
        n,
        ids,
        targets,
        int(seed),
        precision,
        files,
    )


def sparse_plan(
    model: _Model, wanted: Iterable[Sequence[str]], data: Data, n: int | None = None, **options: Any
) -> Plan:
    """Plan only the `wanted` cells, each a stored row's `method`, `metric` and `settings`."""
    cells = [_cell_choices(*cell) for cell in wanted]
    methods, metrics = map(list, zip(*cells, strict=True))
    plan = make_plan(model, methods, metrics, data, n, **options)
    kept = [x for x in plan.cells if _cell_choices(x["method"], x["metric"], x["settings"]) in cells]
    return replace(plan, cells=kept)


def _cell_choices(method: str, metric: str, text: str) -> tuple[tuple[str, _Options], ...]:
    return (method, decode_settings(text, "method")), (metric, decode_settings(text, "metric"))


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def as_items(given: Any, kind: str) -> list[Any]:
    """Turn one item, a list of items or a dict of (name, value) pairs into a list."""
    if isinstance(given, Mapping):
        items = list(given.items())
    elif isinstance(given, list | tuple) and not (_is_pair(given) and not isinstance(given[1], str | tuple)):
        items = list(given)
    else:
        items = [given]
    if not items:
        raise InputError(f"An audit needs at least one {kind}. `xaibook list` names the methods and metrics.")
    return items


def _numbered(name: str, taken: Collection[str]) -> str:
    """Tell apart two things that only have a default name in common, such as two lambdas."""
    candidates = [name, *(f"{name} #{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)


def _models(models: Models) -> tuple[dict[str, ModelLike | Trained], set[str]]:
    sources: dict[str, ModelLike | Trained] = {}
    named = set()
    for item in as_items(models, "model"):
        name, source = item if _is_pair(item) else (None, item)
        if isinstance(source, Trained):
            name = source.name
        elif isinstance(source, nn.Module):
            name = name or load_model(source).name
        else:
            check_name(source)
            name = name or os.fspath(source)
        label = _numbered(name or type(load_model(source).network).__name__, sources)
        sources[label] = source
        if name is not None:
            named.add(label)
    return sources, named


def _steps(given: Methods, make: Callable[..., Step], kind: str, ours: Collection[str]) -> list[Step]:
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
        if step not in steps:
            clashes = [other.name for other in steps if other.settings == step.settings]
            steps.append(replace(step, name=_numbered(step.name, clashes)))
    return steps


def _data(data: Any) -> tuple[str, _Options, Dataset | None, tuple[Path, _Options] | None]:
    has_options = isinstance(data, tuple) and len(data) == 2 and isinstance(data[1], Mapping)
    name, options = data if has_options else (data, {})
    if isinstance(name, str) and name in DATASETS:
        return name, settings.changed(name, DATASETS[name].function(), options), None, None
    if isinstance(name, str | os.PathLike) and (root := Path(name).expanduser()).is_dir():
        options = {key: os.fspath(x) if isinstance(x, os.PathLike) else x for key, x in options.items()}
        changed = settings.changed(str(name), folder.load, options)
        return folder.storable(root.resolve().name), changed, None, (root, options)
    dataset = load_dataset(name, **options) if isinstance(name, str | os.PathLike) else as_dataset(data)
    return dataset.name, dataset.options, dataset, None


def as_dataset(data: object) -> Dataset:
    if isinstance(data, Dataset):
        return data
    if not (isinstance(data, Sequence) and data and all(isinstance(item, Sample) for item in data)):
        raise InputError("data must be a data set or its name, a folder, or a non-empty sequence of Sample.")
    samples = {str(sample.id): sample for sample in data}
    if len(samples) < len(data):
        raise InputError("Two samples have the same id, so their rows would mix. Make ids unique.")
    return Dataset("samples", list(samples), samples.__getitem__)
