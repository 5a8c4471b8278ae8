"""The methods and metrics that apply to a model, at settings cheap enough for a first look."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from xaibook import settings
from xaibook.errors import NotApplicable
from xaibook.experiments.plan import as_items
from xaibook.explainers.catalog import METHODS
from xaibook.metrics.metric import as_metric
from xaibook.models.anatomy import class_token_vit, find_target_layer
from xaibook.models.model import Model

DEFAULT = "default"
_PATCHES = 14  # a side. Single pixels would let speckle, which no model has seen, decide the curves.
_SMALL = 128  # pixels a side. Above it, the default deletion gets one fill: curves take half of the time.


def choose_methods(
    given: Any, model: Model, image: Tensor, cam: Mapping[str, Any]
) -> tuple[list[Any], list[str]]:
    """The methods with the controls, and what the reader should know of the choice.

    `model` must be borrowed. `cam` holds any layer and layout that the reader named.
    """
    notes: list[str] = []
    side = min(image.shape[-2:])

    def has_cam_layer() -> bool:
        try:
            readout = find_target_layer(model, model.place(image[None]), **cam)
        except NotApplicable as error:
            notes.append(f"No CAM is drawn. {error}")
            return False
        notes.append(f"The CAM layer is “{readout.name}”.")
        return True

    def defaults() -> list[Any]:
        stride = -(-side // 5)
        found: list[Any] = [
            "saliency",
            ("integrated_gradients", {"steps": 6}),
            ("smoothgrad", {"samples": 4, "absolute": True}),
            ("occlusion", {"window": 2 * stride, "stride": stride}),
        ]
        found += ["grad_cam"] if has_cam_layer() else []
        try:
            class_token_vit(model)
        except NotApplicable:
            return found
        return [*found, "rollout", "attn_lrp"]

    def is_cam(item: Any) -> bool:
        name, own = _parts(item)
        return _is_ours(name, own) and name in METHODS and METHODS[name].family == "CAM"

    methods = _expanded(given, "method", defaults)
    if not notes and any(map(is_cam, methods)):
        has_cam_layer()
    # On a grey image, such as a wafer map, the image itself is often the best heatmap of all.
    controls = ["random", "centre", "edges", *["input"] * torch.equal(image.amin(0), image.amax(0))]
    chosen = [(_name(each), {**cam, **_parts(each)[1]}) if is_cam(each) else each for each in methods]
    return chosen + [each for each in controls if each not in map(_name, chosen)], notes


def choose_metrics(given: Any, model: Model, side: int, *, annotated: bool) -> list[Any]:
    """The metrics, and again under another fill those of ours that remove pixels."""
    curve: dict[str, Any] = {"steps": 4, "unit": max(1, side // _PATCHES)}
    curve |= {} if model.mean.any() else {"fill": "black"}  # the same fill, under its plain name
    deletion = ("deletion", curve)

    def defaults() -> list[Any]:
        located = ["pointing_game", "ebpg"] if annotated else []
        return [("insertion", curve), deletion, *located, "randomisation"]

    metrics = _expanded(given, "metric", defaults)
    for item in [each for each in metrics if each is not deletion or side <= _SMALL]:
        name, own = _parts(item)
        if _is_ours(name, own) and "fill" in settings.declared(as_metric(name, own).function):
            metrics.append((name, {**own, "fill": "mean" if own.get("fill") == "blur" else "blur"}))
    return metrics


def _parts(item: Any) -> tuple[Any, Any]:
    return item if isinstance(item, tuple) and len(item) == 2 else (item, {})


def _is_ours(name: Any, own: Any) -> bool:
    """A name with its settings, and no function of the reader's."""
    return isinstance(name, str) and isinstance(own, Mapping)


def _name(item: Any) -> Any:
    return item[0] if isinstance(item, tuple) else item


def _expanded(given: Any, kind: str, defaults: Callable[[], list[Any]]) -> list[Any]:
    """`given`, with the defaults in place of the word for them. One that is also named gives way."""
    items = as_items(DEFAULT if given is None else given, kind)
    named = [each for each in items if each != DEFAULT]
    if len(named) == len(items):
        return named
    return [each for each in defaults() if _name(each) not in map(_name, named)] + named
