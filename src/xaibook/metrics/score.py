"""`score`: one verb for every metric."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xaibook.errors import InputError
from xaibook.explainers.batch import Batch
from xaibook.explainers.inputs import as_tensor, checked_ids, checked_images, checked_targets
from xaibook.explainers.method import as_method
from xaibook.metrics.case import Case, Score
from xaibook.metrics.catalog import CURVED_METRICS
from xaibook.metrics.metric import Metric, as_metric
from xaibook.models.devices import BatchLimit
from xaibook.models.engine import Precision, make_engine
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import Model, frozen_eval
from xaibook.seeding import fingerprint
from xaibook.settings import checked, declared


def score(
    metric: str | Callable[..., Any],
    maps: Tensor,
    *,
    masks: Tensor | Sequence[Tensor | None] | None = None,
    boxes: Sequence[Tensor | None] | None = None,
    ignore: Tensor | Sequence[Tensor | None] | None = None,
    model: ModelLike | None = None,
    images: Tensor | None = None,
    targets: Tensor | Sequence[int] | int | None = None,
    method: Any = None,
    seed: int = 0,
    ids: Sequence[str] | None = None,
    batch_size: int = 4,
    precision: Precision = "fp32",
    curves: bool = False,
    **settings: Any,
) -> Tensor:
    """One value for each map, as (N,) doubles. It is NaN for a degenerate map or a missing annotation.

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
        ids: As in `explain`.
        batch_size: As in `explain`.
        precision: As in `explain`. The two correlations always use full precision.
        curves: For deletion and insertion, return the curves as (N, steps + 1) in place of their areas.
        settings: The metric's own, such as `region="tight_box"` or `fill="blur"`.
    """
    chosen = as_metric(metric, settings)
    limit = BatchLimit(checked("batch_size", batch_size, int))
    checked("precision", precision, Precision)
    if curves and metric not in CURVED_METRICS:
        raise InputError(f"Only deletion and insertion have curves, not {chosen.name}.")
    maps = _maps(maps)
    given = {"masks": boxes if masks is None else masks, "model": model, "images": images, "method": method}
    _check_needs(chosen, given | {"targets": model if targets is None else targets})
    regions = _masks(masks, "masks", maps), _masks(ignore, "ignore", maps), _boxes(boxes, len(maps))
    explainer = (
        None if method is None else as_method(*(method if isinstance(method, tuple) else (method, {})))
    )
    classifier = Model(torch.nn.Identity()) if model is None else load_model(model)
    images = maps[:, None] if images is None else _images(images, classifier, maps)
    candidates, ids = checked_targets(targets, len(maps)), checked_ids(ids, images)

    def outcome(index: int, sample: Batch) -> Score:
        mask, ignored, its_boxes = (each[index] for each in regions)
        own = explainer(sample)[0].double() if explainer and "method" in chosen.needs else maps[index]
        return chosen(Case(own, mask, ignored, its_boxes, sample, explainer))

    same_sample: dict[Hashable, list[int]] = {}
    for index, image in enumerate(images):
        same_sample.setdefault((ids[index], fingerprint(image), str(candidates[index])), []).append(index)
    outcomes: dict[int, Score] = {}
    with frozen_eval(classifier):
        engine = make_engine(
            classifier, images, precision, tune=isinstance(metric, str) and "model" in chosen.needs
        )
        for indices in same_sample.values():
            one = slice(indices[0], indices[0] + 1)
            sample = Batch(engine, classifier.place(images[one]), candidates[one], ids[one], seed, limit)
            if model is None and targets is not None:
                sample.shared("targets", candidates[indices[0]].copy)  # type: ignore[union-attr]
            outcomes |= {index: limit.attempt(partial(outcome, index, sample)) for index in indices}
    ordered = [outcomes[index] for index in range(len(maps))]
    if curves:
        missing = [math.nan] * (settings.get("steps", declared(chosen.function)["steps"].default) + 1)
        return torch.tensor([each.curve or missing for each in ordered], dtype=torch.float64)
    return torch.tensor([each.value for each in ordered], dtype=torch.float64)


def _check_needs(metric: Metric, given: Mapping[str, Any]) -> None:
    if lacking := [f"{name}=" for name in given if name in metric.needs and given[name] is None]:
        wanted = " and ".join(lacking).replace("masks=", "masks= or boxes=")
        raise InputError(f"{metric.name} needs more than the maps. Pass {wanted}.")


def _maps(maps: Any) -> Tensor:
    maps = as_tensor(maps, "maps").cpu().double()
    if maps.ndim != 3 or 0 in maps.shape[1:]:
        raise InputError(
            f"maps must have shape (N, H, W), not {tuple(maps.shape)}. Sum over colours; for one map, "
            "pass map[None]."
        )
    return maps


def _images(images: Any, model: Model, maps: Tensor) -> Tensor:
    images = checked_images(images, model)
    if (len(images), *images.shape[2:]) != maps.shape:
        raise InputError(f"maps of shape {tuple(maps.shape)} do not fit images of {tuple(images.shape)}.")
    return images


def checked_mask(mask: Any, name: str, shape: Sequence[int]) -> Tensor | None:
    if mask is None:
        return None
    mask = as_tensor(mask, name).cpu()
    if mask.shape != tuple(shape):
        raise InputError(
            f"Each of {name} must have its map's shape {tuple(shape)}, not {tuple(mask.shape)}. "
            "Resize it by nearest neighbour."
        )
    if mask.dtype != torch.bool and not ({0, 1} >= (seen := set(mask.unique().tolist())) or {0, 255} >= seen):
        raise InputError(f"{name} must be true or false. Choose the object first, as in mask == 15.")
    return mask.bool()


def _masks(masks: Any, name: str, maps: Tensor) -> list[Tensor | None]:
    return [checked_mask(each, name, maps.shape[1:]) for each in _one_each(masks, name, len(maps))]


def _boxes(boxes: Any, count: int) -> list[Tensor | None]:
    found = [None if each is None else as_tensor(each, "boxes") for each in _one_each(boxes, "boxes", count)]
    if any(each is not None and each.numel() and each.shape[-1:] != (4,) for each in found):
        raise InputError("Each box must be four numbers: left, top, right, bottom.")
    return found


def _one_each(values: Any, name: str, count: int) -> list[Any]:
    if values is not None and len(values) != count:
        raise InputError(f"There are {count} maps but {len(values)} {name}. Give one for each map.")
    return [None] * count if values is None else list(values)
