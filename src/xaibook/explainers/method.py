"""A method with its settings: one of ours by name, a Captum or grad-cam class, or a plain function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xaibook import settings
from xaibook.errors import InputError, unknown
from xaibook.explainers.batch import Batch
from xaibook.explainers.catalog import METHODS


@dataclass(frozen=True)
class Method:
    name: str
    function: Callable[..., Any]
    settings: Mapping[str, Any]
    version: str | None  # None for a function with no given name, which is never cached
    costly: bool = True  # needs many passes for one map, so nothing is gained by batching its images

    def __call__(self, batch: Batch) -> Tensor:
        """The batch's maps, as (N, H, W) on the CPU."""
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
        """Return the method with the version that its rows carry in `precision`.

        Grad-CAM++ runs in fp32 whatever the precision. Its version says so, which keeps those rows apart from
        any in a cache whose maps were made in bf16.
        """
        variants = [
            variant.__name__ for variant in getattr(self.function, "args", ()) if isinstance(variant, type)
        ]
        in_fp32 = self.name == "grad_cam_pp" or "GradCAMPlusPlus" in variants
        if precision == "fp32" or not in_fp32 or self.version is None:
            return self
        return replace(self, version=f"{self.version}-fp32")


def as_method(method: str | Callable[..., Any], given: Mapping[str, Any], name: str | None = None) -> Method:
    if isinstance(method, str):
        if method not in METHODS:
            raise unknown("method", method, METHODS)
        entry = METHODS[method]
        function = settings.import_function("explainers", entry.function)
        return Method(
            method, function, settings.changed(method, function, given), str(entry.version), entry.costly
        )
    if not callable(method):
        raise InputError(f"A method is a name, a function, or a class of Captum or grad-cam, not {method!r}.")
    return Method(
        name or getattr(method, "__name__", type(method).__name__),
        _adapted(method),
        dict(given),
        settings.source_version(method) if name else None,
    )


def _adapted(method: Any) -> Callable[..., Tensor]:
    if isinstance(method, type) and hasattr(method, "get_cam_image"):
        return partial(settings.import_function("explainers", "cams.weighted_cam"), method)

    def call(batch: Batch, image: Tensor, target: int, **options: Any) -> Tensor:
        model = batch.engine.original
        image = image.clone().requires_grad_(isinstance(method, type))
        if isinstance(method, type):
            return method(model).attribute(image, target=target, **options)
        return torch.as_tensor(method(model, image, torch.tensor([target], device=image.device), **options))

    # One image at a time, so that foreign code cannot make a map depend on its batch mates.
    return lambda batch, **options: batch.each("plug-in", partial(call, batch, **options))
