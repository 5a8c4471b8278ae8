"""`score`: one verb for every metric."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from xaibook.errors import InputError
from xaibook.explainers.inputs import as_tensor, check_classes, checked_images, checked_targets
from xaibook.metrics.case import Case
from xaibook.metrics.metric import as_metric
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import Model, borrowed
from xaibook.seeding import fingerprint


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
    seed: int = 0,
    **settings: Any,
) -> Tensor:
    """One value for each map, as (N,) doubles. It is NaN for a degenerate map or a missing annotation.

    Args:
        metric: A name from `xaibook list`, or a function of `maps` and any of `masks`, `model`, `images`
            and `targets`.
        maps: (N, H, W).
        masks: (N, H, W), true on the object. In a list, None marks a sample that has no mask.
        boxes: For each map, (K, 4) boxes as in `Sample`.
        ignore: (N, H, W), true on pixels that count neither for a map nor against it.
        model: For a metric that runs the model.
        images: What the maps explain, for a metric that needs it.
        targets: The explained classes; by default, the model's predictions.
        seed: With the image, it fixes a metric's random draws.
        settings: The metric's own, such as `region="tight_box"`.
    """
    chosen = as_metric(metric, settings)
    maps = as_tensor(maps, "maps").cpu().double()
    if maps.ndim != 3 or 0 in maps.shape[1:]:
        raise InputError(
            f"maps must have shape (N, H, W), not {tuple(maps.shape)}. Sum over colours; for one map, "
            "pass map[None]."
        )
    if chosen.needs_region and masks is None and boxes is None:
        raise InputError(f"{chosen.name} compares each map with an annotation. Pass masks= or boxes=.")
    regions = _masks(masks, "masks", maps), _masks(ignore, "ignore", maps), _boxes(boxes, len(maps))
    classifier = None if model is None else load_model(model)
    if images is not None:
        images = checked_images(images, classifier or Model(torch.nn.Identity()))
        if (len(images), *images.shape[2:]) != maps.shape:
            raise InputError(f"maps of shape {tuple(maps.shape)} do not fit images of {tuple(images.shape)}.")
    classes = None if targets is None else checked_targets(targets, len(maps))

    values = []
    with borrowed(classifier) if classifier else nullcontext():
        for index, (one, mask, ignored, its_boxes) in enumerate(zip(maps, *regions, strict=True)):
            image = None if images is None else images[index]
            name = fingerprint(one if image is None else image)
            target = None if classes is None else int(classes[index])
            if classifier and image is not None:
                image = classifier.place(image)
                logits = classifier(image[None])
                target = int(logits.argmax()) if target is None else target
                check_classes(torch.tensor([target]), logits)
            values.append(
                chosen(Case(one, mask, ignored, its_boxes, classifier, image, target, name, seed)).value
            )
    return torch.tensor(values, dtype=torch.float64)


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
