"""What a metric is handed and returns, and how one of ours, one of Quantus's or a function is called."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xaibook import settings
from xaibook.datasets.images import box_mask, tight_box
from xaibook.errors import InputError, unknown
from xaibook.explainers.batch import Batch, as_tensor
from xaibook.explainers.method import Method
from xaibook.hashing import source_version
from xaibook.metrics.catalog import METRICS
from xaibook.models.engine import Engine
from xaibook.models.model import Model
from xaibook.seeding import derive_seed, global_seed

MetricLike = str | type | Callable[..., Tensor | np.ndarray | Sequence[float] | float]
# auto: the mask where there is one, else the boxes. tight_box: the one box around the mask.
# others: in an audit with targets="present", the masks of the other categories.
RegionName = Literal["auto", "mask", "boxes", "tight_box", "others"]

# What each family of metrics takes besides the map.
_NEEDS = {
    "localisation": {"masks"},
    "agreement": {"images"},
    "complexity": set(),
    "balance": set(),
    "faithfulness": {"model", "images"},
    "robustness": {"model", "images", "method"},
    "sanity": {"model", "images", "method"},
    "cost": {"model", "images", "method"},
}


class Unscored(Exception):
    """Raised by a metric that has no value to give: `status` says why."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Score(NamedTuple):
    value: float = math.nan
    status: str = "ok"
    detail: str = ""
    fractions: list[float] | None = None  # where `value` is the area under a curve, that curve's x and y
    curve: list[float] | None = None


@dataclass(frozen=True, eq=False)
class Case:
    """One map with its sample's annotations. A metric never sees the other images of a batch."""

    map: Tensor  # (H, W), in double precision on the CPU
    mask: Tensor | None
    ignore: Tensor | None
    boxes: Tensor | None
    sample: Batch  # a batch of one, which all of this sample's maps share
    method: Method | None = None
    others: Tensor | None = None  # the mask of the objects that the target does not name

    def region_mask(self, region: RegionName = "auto") -> Tensor:
        """Return the pixels that count as the object."""
        counted = torch.ones_like(self.map, dtype=torch.bool) if self.ignore is None else ~self.ignore
        if region == "boxes" or (region == "auto" and self.mask is None):
            inside = None if self.boxes is None else box_mask(self.boxes, *self.map.shape)
        elif region == "tight_box" and self.mask is not None:
            inside = box_mask(tight_box(self.mask & counted), *self.map.shape)
        else:
            inside = self.others if region == "others" else self.mask
        if inside is None or not (inside & counted).any():
            wanted = {"auto": "mask or box", "boxes": "box"}.get(region, "mask")
            marked = "another category" if region == "others" else "an object"
            raise Unscored("no_annotation", f"no {wanted} marks {marked}")
        return inside & counted


def checked_mask(mask: Tensor | None, name: str, shape: Sequence[int]) -> Tensor | None:
    if mask is None:
        return None
    mask = as_tensor(mask, name).cpu()
    if mask.shape != tuple(shape):
        raise InputError(
            f"Each of {name} must have its map's shape {tuple(shape)}, not {tuple(mask.shape)}. "
            "Resize it by nearest neighbour."
        )
    values = set() if mask.dtype == torch.bool else set(mask.unique().tolist())
    if not (values <= {0, 1} or values <= {0, 255}):
        raise InputError(f"{name} must be true or false. Choose the object first, as in mask == 15.")
    return mask.bool()


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[..., float | Score]
    settings: Mapping[str, Any]
    version: str | None  # None for a function with no given name, which is never cached
    needs: frozenset[str]  # what it takes besides the map

    def unannotated(self, case: Case) -> Score | None:
        """Return the unscored result if the sample lacks the annotation that this metric needs."""
        try:
            if "masks" in self.needs:
                case.region_mask(self.settings.get("region", "auto"))
        except Unscored as reason:
            return Score(status=reason.status, detail=str(reason))
        return None

    def __call__(self, case: Case) -> Score:
        if unscored := self.unannotated(case):
            return unscored
        least, most = map(float, case.map.aminmax())  # both are NaN if any value is
        if not (math.isfinite(least) and math.isfinite(most)):
            return Score(status="degenerate", detail="the map has a value that is not finite")
        if least == most:
            return Score(status="degenerate", detail="the map is constant")
        try:
            result = self.function(case, **self.settings)
        except Unscored as reason:
            return Score(status=reason.status, detail=str(reason))
        score = result if isinstance(result, Score) else Score(result)
        if not math.isfinite(score.value):
            return Score(status="failed", detail=f"it gave {score.value}")
        return score


def as_metric(metric: MetricLike, given: Mapping[str, Any], name: str | None = None) -> Metric:
    """Look up a name, or wrap a plug-in, with the `given` settings. A `name` lets its rows be cached."""
    if isinstance(metric, str):
        if metric not in METRICS:
            raise unknown("metric", metric, METRICS)
        entry = METRICS[metric]
        function = settings.import_function("metrics", entry.function)
        changed = settings.changed(metric, function, given)
        return Metric(metric, function, changed, str(entry.version), frozenset(_NEEDS[entry.family]))
    if not callable(metric):
        raise InputError(f"A metric is a name, a function or one of Quantus's, not {metric!r}.")
    if given and _is_quantus(metric) and not isinstance(metric, type):
        raise InputError("This Quantus metric already has its settings. To give others, pass its class.")
    version = source_version(metric) if name else None
    name = name or str(getattr(metric, "__name__", type(metric).__name__))
    return Metric(name, partial(_call_plugin, metric), dict(given), version, _needs_of(metric))


def _is_quantus(metric: object) -> bool:
    return hasattr(metric, "evaluate_batch")


def _needs_of(metric: Any) -> frozenset[str]:
    """Find which of masks, model, images, targets and method a plug-in asks for."""
    if not _is_quantus(metric):
        return frozenset(inspect.signature(metric).parameters) & {"masks", "model", "images", "targets"}
    category = getattr(metric.evaluation_category, "name", "")
    needs = {"LOCALISATION": ["masks"], "COMPLEXITY": []}
    explains = ["method"] if category in ("ROBUSTNESS", "RANDOMISATION") else []
    return frozenset(needs.get(category, ["model", "images", *explains]))


def _call_plugin(metric: Any, case: Case, /, **options: Any) -> float:
    with global_seed(derive_seed(case.sample.seed, case.sample.ids[0], "plug-in metric")):
        value = (_call_quantus if _is_quantus(metric) else _call_function)(metric, case, options)
    try:
        return torch.as_tensor(value, dtype=torch.float64).item()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            "A metric must give one number for each map. Reduce its result to one: a Quantus metric has an "
            "option for that, such as return_auc_per_sample or return_average_correlation."
        ) from error


def _call_function(function: Callable[..., Any], case: Case, options: dict[str, Any]) -> Any:
    sample = case.sample
    offers: dict[str, Callable[[], Any]] = {
        "masks": lambda: case.region_mask()[None],
        "model": lambda: sample.engine.original,
        "images": sample.images.clone,
        "targets": lambda: torch.tensor(sample.targets, device=sample.images.device),
    }
    arguments = {name: offers[name]() for name in _needs_of(function)}
    return function(case.map[None].clone(), **arguments, **options)


def _call_quantus(metric: Any, case: Case, options: dict[str, Any]) -> Any:
    sample = case.sample
    needs = _needs_of(metric)
    metric = metric(**{"disable_warnings": True} | options) if isinstance(metric, type) else metric

    def explain(model: Model, inputs: np.ndarray, targets: np.ndarray, **_: Any) -> np.ndarray:
        """Explain again for Quantus, which may alter the image, the class or its copy of the model."""
        if case.method is None:
            raise InputError("This metric explains again, so it must know how. Pass method=.")
        images = model.place(torch.as_tensor(inputs))
        ids = [f"{sample.ids[0]} copy {np.random.randint(2**31)}" for _ in images]
        classes = [[int(target)] for target in targets]
        batch = Batch(Engine(model, model, model), images, classes, ids, sample.seed, replace(sample.limit))
        with torch.enable_grad():
            return case.method(batch)[:, None].numpy()

    result = metric(
        model=sample.engine.original if "model" in needs else None,
        x_batch=sample.images.cpu().numpy().copy(),
        y_batch=np.array(sample.targets if "model" in needs else [0]),
        a_batch=case.map[None, None].numpy().copy(),
        s_batch=case.region_mask()[None, None].float().numpy() if "masks" in needs else None,
        channel_first=True,
        explain_func=explain,
        device=str(sample.images.device),
    )
    return np.array(result, dtype=float) if isinstance(result, list) else result
