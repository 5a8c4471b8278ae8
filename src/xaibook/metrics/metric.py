"""Running a metric: the case that it is handed, the metric itself, and `score`."""

import inspect
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xaibook.datasets.images import box_mask, tight_box
from xaibook.errors import InputError, unknown
from xaibook.explainers.method import (
    Batch,
    Method,
    MethodLike,
    TargetsLike,
    as_method,
    as_tensor,
    checked_ids,
    checked_images,
    checked_targets,
)
from xaibook.hashing import source_version
from xaibook.metrics.catalog import CURVED_METRICS, METRICS
from xaibook.models.devices import BatchLimit
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import Engine, Model, Precision, frozen_eval, make_engine
from xaibook.models.outputs import for_images
from xaibook.seeding import derive_seed, fingerprint, global_seed
from xaibook.settings import changed, checked, declared, import_function

MetricLike = str | type | Callable[..., Tensor | np.ndarray | Sequence[float] | float]
Masks = Tensor | Sequence[Tensor | None] | None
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
    """A metric with its settings: one of ours by name, one of Quantus's, or a plain function."""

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
        scored = result if isinstance(result, Score) else Score(result)
        if not math.isfinite(scored.value):
            return Score(status="failed", detail=f"it gave {scored.value}")
        return scored


def as_metric(metric: MetricLike, given: Mapping[str, Any], name: str | None = None) -> Metric:
    """Look up a name, or wrap a plug-in, with the `given` settings. A `name` lets its rows be cached."""
    if isinstance(metric, str):
        if metric not in METRICS:
            raise unknown("metric", metric, METRICS)
        entry = METRICS[metric]
        function = import_function("metrics", entry.function)
        settings = changed(metric, function, given)
        return Metric(metric, function, settings, str(entry.version), frozenset(_NEEDS[entry.family]))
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
    offers: dict[str, Callable[[], object]] = {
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


def score(
    metric: MetricLike,
    maps: Tensor,
    *,
    masks: Masks = None,
    boxes: Sequence[Tensor | None] | None = None,
    ignore: Masks = None,
    model: ModelLike | None = None,
    images: Tensor | None = None,
    targets: TargetsLike = None,
    method: MethodLike | tuple[MethodLike, Mapping[str, Any]] | None = None,
    seed: int = 0,
    ids: Sequence[str] | None = None,
    batch_size: int = 4,
    precision: Precision = "fp32",
    curves: bool = False,
    **settings: Any,
) -> Tensor:
    """Return each map's score, as (N,) doubles: NaN for a degenerate map or a missing annotation.

    Args:
        metric: A name from `xaibook list`; a metric of Quantus; or a function of `maps` and any of `masks`,
            `model`, `images` and `targets`.
        maps: (N, H, W). Several maps of one image share the passes that do not depend on the map.
        masks: (N, H, W), true on the object. In a list, None marks a sample that has no mask.
        boxes: For each map, (K, 4) boxes as in `Sample`.
        ignore: (N, H, W), true on pixels that count neither for a map nor against it.
        model: For a metric that runs the model.
        images: What the maps explain, one for each map.
        targets: The explained classes; by default, the model's predictions.
        method: For a metric that explains again: what `explain` takes, or a pair (method, settings). Such a
            metric compares the method with itself, so it makes its own map of the intact image too.
        seed: With the sample's id, it fixes a metric's random draws.
        ids, batch_size, precision: As in `explain`. The two correlations always use full precision.
        curves: For deletion and insertion, return the curves as (N, steps + 1) in place of their AUCs.
        settings: The metric's own, such as `region="tight_box"` or `fill="blur"`.
    """
    scorer = as_metric(metric, settings)
    limit = BatchLimit(checked("batch_size", batch_size, int))
    checked("precision", precision, Precision)
    if curves and metric not in CURVED_METRICS:
        raise InputError(f"Only deletion and insertion have curves, not {scorer.name}.")
    maps = _checked_maps(maps)
    given: dict[str, object] = {"masks": boxes if masks is None else masks, "model": model, "images": images}
    given |= {"method": method, "targets": model if targets is None else targets}
    if lacking := [f"{name}=" for name in given if name in scorer.needs and given[name] is None]:
        wanted = " and ".join(lacking).replace("masks=", "masks= or boxes=")
        raise InputError(f"{scorer.name} needs more than the maps. Pass {wanted}.")
    masks = [checked_mask(mask, "masks", maps.shape[1:]) for mask in _one_per_map(masks, "masks", maps)]
    ignore = [checked_mask(mask, "ignore", maps.shape[1:]) for mask in _one_per_map(ignore, "ignore", maps)]
    boxes = _checked_boxes(boxes, maps)
    explainer = None
    if method is not None:
        explainer = as_method(*method) if isinstance(method, tuple) else as_method(method, {})
    classifier = Model(torch.nn.Identity()) if model is None else load_model(model)
    images = maps[:, None] if images is None else checked_images(images, classifier)
    if (len(images), *images.shape[2:]) != maps.shape:
        raise InputError(f"maps of shape {tuple(maps.shape)} do not fit images of {tuple(images.shape)}.")
    candidates = checked_targets(targets, len(maps))
    ids = checked_ids(ids, images)
    if model is not None and scorer.needs & {"model", "targets"}:
        classifier = for_images(classifier, images)

    def score_map(index: int, sample: Batch) -> Score:
        heatmap = explainer(sample)[0].double() if explainer and "method" in scorer.needs else maps[index]
        return scorer(Case(heatmap, masks[index], ignore[index], boxes[index], sample, explainer))

    same_sample: dict[Hashable, list[int]] = {}
    for index, image in enumerate(images):
        same_sample.setdefault((ids[index], fingerprint(image), str(candidates[index])), []).append(index)
    results = [Score()] * len(maps)
    with frozen_eval(classifier):
        many_passes = isinstance(metric, str) and "model" in scorer.needs
        engine = make_engine(classifier, images, precision, fuse=many_passes)
        for indices in same_sample.values():
            one = slice(indices[0], indices[0] + 1)
            sample = Batch(engine, classifier.place(images[one]), candidates[one], ids[one], seed, limit)
            if model is None:  # there are no logits to check a given target against
                sample.known_targets = candidates[indices[0]]
            for index in indices:
                results[index] = limit.attempt(partial(score_map, index, sample))
    if curves:
        missing = [math.nan] * (settings.get("steps", declared(scorer.function)["steps"].default) + 1)
        return torch.tensor([result.curve or missing for result in results], dtype=torch.float64)
    return torch.tensor([result.value for result in results], dtype=torch.float64)


def _checked_maps(maps: Tensor) -> Tensor:
    maps = as_tensor(maps, "maps").cpu().double()
    if maps.ndim != 3 or 0 in maps.shape[1:]:
        raise InputError(
            f"maps must have shape (N, H, W), not {tuple(maps.shape)}. Sum over colours; for one map, "
            "pass map[None]."
        )
    return maps


def _checked_boxes(boxes: Sequence[Tensor | None] | None, maps: Tensor) -> list[Tensor | None]:
    boxes = [None if box is None else as_tensor(box, "boxes") for box in _one_per_map(boxes, "boxes", maps)]
    if any(box is not None and box.numel() and box.shape[-1:] != (4,) for box in boxes):
        raise InputError("Each box must be four numbers: left, top, right, bottom.")
    return boxes


def _one_per_map(values: Masks, name: str, maps: Tensor) -> list[Tensor | None]:
    if values is not None and len(values) != len(maps):
        raise InputError(f"There are {len(maps)} maps but {len(values)} {name}. Give one for each map.")
    return [None] * len(maps) if values is None else list(values)
