"""`score`: one verb for every metric."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xaibook.errors import InputError
from xaibook.explainers.method import (
    Batch,
    MethodLike,
    TargetsLike,
    as_method,
    as_tensor,
    checked_ids,
    checked_images,
    checked_targets,
)
from xaibook.metrics.catalog import CURVED_METRICS
from xaibook.metrics.metric import Case, MetricLike, Score, as_metric, checked_mask
from xaibook.models.devices import BatchLimit
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import Model, Precision, frozen_eval, make_engine
from xaibook.seeding import fingerprint
from xaibook.settings import checked, declared

Masks = Tensor | Sequence[Tensor | None] | None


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
    given = {"masks": boxes if masks is None else masks, "model": model, "images": images, "method": method}
    given["targets"] = model if targets is None else targets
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
