"""Images and targets as callers give them, checked before any model runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xaibook.errors import InputError
from xaibook.models.model import Model
from xaibook.seeding import fingerprint


def as_tensor(values: Any, name: str) -> Tensor:
    """A tensor, an array, or a list of either."""
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor | np.ndarray):
            return torch.stack([as_tensor(each, name) for each in values])
        return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be numbers of one shape: a tensor, an array or a list.") from error


def checked_images(images: Any, model: Model) -> Tensor:
    images = as_tensor(images, "images")
    if images.ndim != 4 or not len(images):
        raise InputError(
            f"images must have shape (N, C, H, W), not {tuple(images.shape)}. For one, pass image[None]."
        )
    if not images.is_floating_point():
        raise InputError(f"images must be floats in [0, 1], not {images.dtype}. Divide them by 255.")
    if model.name is not None and len(model.mean) not in (1, images.shape[1]):
        raise InputError(
            f"{model.name} takes {len(model.mean)} channels, first: (N, C, H, W), not {tuple(images.shape)}."
        )
    if model.name is not None and ((images < -0.01) | (images > 1.01)).any():
        raise InputError(f"images must lie in [0, 1]. Do not normalise them: {model.name} does that itself.")
    return images


def checked_targets(targets: Any, count: int) -> list[list[int] | None]:
    """The candidate classes of each image. A single number, not in a list, serves them all."""
    if targets is None:
        return [None] * count
    targets = as_tensor(targets, "targets")
    if targets.is_floating_point() or targets.dtype == torch.bool:
        raise InputError(f"targets must be class indices, which are whole numbers, not {targets.dtype}.")
    if targets.ndim == 0:
        targets = targets.expand(count)
    if targets.shape != (count,):
        raise InputError(f"There are {count} images but {targets.numel()} targets. Give one for each image.")
    return [[target] for target in targets.tolist()]


def checked_ids(ids: Sequence[str] | None, images: Tensor) -> list[str]:
    if ids is not None and len(ids) != len(images):
        raise InputError(f"There are {len(images)} images but {len(ids)} ids. Give one for each image.")
    return [fingerprint(image) for image in images] if ids is None else [str(name) for name in ids]
