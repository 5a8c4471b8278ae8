"""The methods and metrics that apply to a model, at settings cheap enough for a first look."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from xaibook import settings
from xaibook.errors import NotApplicable
from xaibook.experiments.plan import Methods, Metrics, as_items
from xaibook.explainers.catalog import METHODS
from xaibook.metrics.metric import as_metric
from xaibook.models.anatomy import class_token_vit, find_target_layer
from xaibook.models.model import Model

DEFAULT = "default"
_PATCHES = 14  # a side. Single pixels would let speckle, which no model has seen, decide the curves.
_MAY_BE_DEFAULT = (
    "saliency",
    "integrated_gradients",
    "smoothgrad",
    "occlusion",
    "grad_cam",
    "rollout",
    "attn_lrp",
)


def including(method: str, given: list[str] | None) -> list[str]:
    """Add `method` to those that the command names, unless it is among them or among their defaults."""
    names = given or [DEFAULT]
    return names if method in names or (DEFAULT in names and method in _MAY_BE_DEFAULT) else [*names, method]


def choose_methods(
    given: Methods | None, model: Model, image: Tensor, cam: Mapping[str, Any]
) -> tuple[list[Any], list[str]]:
    """Return the methods with the controls, and notes on the choice. Call it inside `frozen_eval`.

    `cam` holds any layer and layout that the user named.
    """
    notes: list[str] = []

    def has_cam_layer() -> bool:
        try:
            readout = find_target_layer(model, model.place(image[None]), **cam)
        except NotApplicable as error:
            notes.append(f"No CAM is drawn. {error}")
            return False
        notes.append(f"The CAM layer is “{readout.name}”.")
        return True

    def defaults() -> list[Any]:
        stride = -(-min(image.shape[-2:]) // 5)
        methods: list[Any] = [
            "saliency",
            ("integrated_gradients", {"steps": 6}),
            ("smoothgrad", {"samples": 4, "absolute": True}),
            ("occlusion", {"window": 2 * stride, "stride": stride}),
        ]
        methods += ["grad_cam"] if has_cam_layer() else []
        try:
            class_token_vit(model)
        except NotApplicable:
            return methods
        return [*methods, "rollout", "attn_lrp"]

    def is_cam(item: Any) -> bool:
        return _settings(item) is not None and _name(item) in METHODS and METHODS[_name(item)].family == "CAM"

    methods = _expanded(given, "method", defaults)
    if not notes and any(map(is_cam, methods)):
        has_cam_layer()
    controls = ["random", "centre", "edges"]
    if torch.equal(image.amin(0), image.amax(0)):  # a grey image, such as a wafer map, is often its best map
        controls.append("input")
    chosen = [(_name(item), {**cam, **(_settings(item) or {})}) if is_cam(item) else item for item in methods]
    return chosen + [name for name in controls if name not in map(_name, chosen)], notes


def choose_metrics(given: Metrics | None, model: Model, side: int, *, annotated: bool) -> list[Any]:
    """Return the metrics, and again under another fill those of ours that remove pixels."""
    curve: dict[str, Any] = {"steps": 4, "unit": max(1, side // _PATCHES)}
    curve |= {} if model.mean.any() else {"fill": "black"}  # the same fill, under its plain name

    def defaults() -> list[Any]:
        located = ["pointing_game", "ebpg"] if annotated else []
        return [("insertion", curve), ("deletion", curve), *located, "randomisation"]

    metrics = _expanded(given, "metric", defaults)
    for item in list(metrics):
        own = _settings(item)
        if own is not None and "fill" in settings.declared(as_metric(_name(item), own).function):
            metrics.append((_name(item), {**own, "fill": "mean" if own.get("fill") == "blur" else "blur"}))
    return metrics


def _settings(item: Any) -> Mapping[str, Any] | None:
    """Return the settings of one of our methods or metrics, and None for a function of the user's."""
    name, given = item if isinstance(item, tuple) and len(item) == 2 else (item, {})
    return given if isinstance(name, str) and isinstance(given, Mapping) else None


def _name(item: Any) -> Any:
    return item[0] if isinstance(item, tuple) else item


def _expanded(given: Methods | None, kind: str, defaults: Callable[[], list[Any]]) -> list[Any]:
    """Put the defaults in place of the word for them. A default that is also named gives way."""
    items = as_items(DEFAULT if given is None else given, kind)
    named = [item for item in items if item != DEFAULT]
    added = defaults() if len(named) < len(items) else []
    return [item for item in added if _name(item) not in map(_name, named)] + named
