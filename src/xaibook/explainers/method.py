"""A method with its settings: one of ours by name, a Captum or grad-cam class, or a plain function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xaibook import settings
from xaibook.errors import InputError, unknown
from xaibook.explainers.batch import Batch
from xaibook.explainers.catalog import METHODS
from xaibook.hashing import source_version

MethodLike = str | type | Callable[..., Tensor | np.ndarray]


@dataclass(frozen=True)
class Method:
    name: str
    function: Callable[..., Tensor]  # of a Batch and the settings
    settings: Mapping[str, Any]
    version: str | None  # None for a function with no given name, which is never cached
    costly: bool = True  # needs many passes for one map, so nothing is gained by batching its images
    fp32_in_version: bool = False  # as in MethodEntry

    def __call__(self, batch: Batch) -> Tensor:
        """Compute the batch's maps, as (N, H, W) on the CPU."""
        maps = torch.as_tensor(self.function(batch, **self.settings)).detach()
        count, _, height, width = batch.images.shape
        maps = maps.sum(1) if maps.ndim == 4 else maps
        if maps.shape != (count, height, width):
            raise InputError(
                f"{self.name} gave maps of shape {tuple(maps.shape)}. Return (N, H, W) or (N, C, H, W), at "
                f"the images' size of {height} x {width}."
            )
        return maps.to("cpu", torch.promote_types(batch.images.dtype, torch.float32), copy=True)

    def versioned_for(self, precision: str) -> "Method":
        """Return the method with the version that its rows carry in `precision`."""
        if precision == "fp32" or not self.fp32_in_version or self.version is None:
            return self
        return replace(self, version=f"{self.version}-fp32")


def as_method(method: MethodLike, given: Mapping[str, Any], name: str | None = None) -> Method:
    """Look up a name, or wrap a plug-in, with the `given` settings. A `name` lets its rows be cached."""
    if isinstance(method, str):
        if method not in METHODS:
            raise unknown("method", method, METHODS)
        entry = METHODS[method]
        function = settings.import_function("explainers", entry.function)
        changed = settings.changed(method, function, given)
        return Method(method, function, changed, str(entry.version), entry.costly, entry.fp32_in_version)
    if not callable(method):
        raise InputError(f"A method is a name, a function, or a class of Captum or grad-cam, not {method!r}.")
    version = source_version(method) if name else None
    name = name or str(getattr(method, "__name__", type(method).__name__))
    if isinstance(method, type) and hasattr(method, "get_cam_image"):
        from xaibook.explainers import cams  # grad-cam takes seconds to import

        function = partial(cams.weighted_cam, method)
        return Method(name, function, dict(given), version, fp32_in_version=method is cams.GradCAMPlusPlus)
    return Method(name, partial(_call_plugin, method), dict(given), version)


def _call_plugin(plugin: Callable[..., Any], batch: Batch, /, **options: Any) -> Tensor:
    """Run a Captum class or a function on one image at a time, so that no map depends on its batch mates."""
    model = batch.engine.original

    def attribute(image: Tensor, target: int) -> Tensor:
        image = image.clone().requires_grad_(isinstance(plugin, type))
        if isinstance(plugin, type):
            return plugin(model).attribute(image, target=target, **options)
        return torch.as_tensor(plugin(model, image, torch.tensor([target], device=image.device), **options))

    return batch.per_image("plug-in", attribute)
