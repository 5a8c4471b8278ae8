"""Metrics from outside: a plain function, or one of Quantus's. Each gets one image at a time."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from xaibook.errors import InputError
from xaibook.explainers.batch import Batch
from xaibook.metrics.case import Case
from xaibook.metrics.localisation import region_of
from xaibook.models.engine import Engine
from xaibook.seeding import derive_seed, global_seed


def is_quantus(metric: Any) -> bool:
    return hasattr(metric, "evaluate_batch")


def needs_of(metric: Any) -> frozenset[str]:
    """Which of masks, model, images, targets and method a plug-in asks for."""
    if not is_quantus(metric):
        return frozenset(inspect.signature(metric).parameters) & {"masks", "model", "images", "targets"}
    category = getattr(metric.evaluation_category, "name", "")
    needs = {"LOCALISATION": ["masks"], "COMPLEXITY": []}
    explains = ["method"] if category in ("ROBUSTNESS", "RANDOMISATION") else []
    return frozenset(needs.get(category, ["model", "images", *explains]))


def call_plugin(metric: Any, case: Case, /, **options: Any) -> float:
    with global_seed(derive_seed(case.sample.seed, case.sample.ids[0], "plug-in metric")):
        value = (_call_quantus if is_quantus(metric) else _call_function)(metric, case, options)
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
        "masks": lambda: region_of(case)[None],
        "model": lambda: sample.engine.original,
        "images": sample.images.clone,
        "targets": lambda: torch.tensor(sample.targets, device=sample.images.device),
    }
    return function(
        case.map[None].clone(), **{name: offers[name]() for name in needs_of(function)}, **options
    )


def _call_quantus(metric: Any, case: Case, options: dict[str, Any]) -> Any:
    sample, needs = case.sample, needs_of(metric)
    metric = metric(**{"disable_warnings": True} | options) if isinstance(metric, type) else metric

    def explain(model: Any, inputs: np.ndarray, targets: np.ndarray, **_: Any) -> np.ndarray:
        """Quantus may pass an altered image, another class, or its own randomised copy of the model."""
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
        s_batch=region_of(case)[None, None].float().numpy() if "masks" in needs else None,
        channel_first=True,
        explain_func=explain,
        device=str(sample.images.device),
    )
    return np.array(result, dtype=float) if isinstance(result, list) else result
