"""What every method is handed: a few checked images, their targets, and the passes that methods share."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from xaibook.errors import InputError
from xaibook.models.devices import BatchLimit
from xaibook.models.engine import Engine
from xaibook.models.model import Model
from xaibook.seeding import derive_seed, fingerprint, global_seed

T = TypeVar("T")
TargetsLike = Tensor | Sequence[int] | int | None


@dataclass
class Batch:
    engine: Engine
    images: Tensor
    candidates: Sequence[Sequence[int] | None]  # each target is the strongest of these; None is any class
    ids: Sequence[str]
    seed: int
    limit: BatchLimit
    # Filled on first use. `dataclasses.replace` leaves them empty, so other images inherit no result.
    known_logits: Tensor | None = field(default=None, init=False)
    known_targets: list[int] | None = field(default=None, init=False)
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False)

    @property
    def model(self) -> Model:
        return self.engine.fast

    @property
    def batch_size(self) -> int:
        return self.limit.size

    @property
    def logits(self) -> Tensor:
        if self.known_logits is None:
            with torch.no_grad():
                self.known_logits = self.engine.precise(self.images)
        return self.known_logits

    @property
    def targets(self) -> list[int]:
        if self.known_targets is None:
            self.known_targets = self._choose_targets()
        return self.known_targets

    def _choose_targets(self) -> list[int]:
        given = [classes[0] for classes in self.candidates if classes is not None and len(classes) == 1]
        # Given targets need no pass, once an earlier one has shown that such classes exist.
        if len(given) == len(self.ids) and all(0 <= target < self.engine.classes for target in given):
            return given
        self.engine.classes = self.logits.shape[1]
        return list(map(_strongest, self.logits.cpu(), self.candidates))

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Cache `compute()` under `key` for as long as this batch lives, and return it.

        Every method and metric that asks for `key` gets the same object. So the key must hold every setting
        that the result depends on, and a change made to the result in place reaches them all.
        """
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def target_logit_sum(self, logits: Tensor, model: Model) -> Tensor:
        """Sum the target logits of `model`'s pass. In fp32 it also sets `known_logits`, to save a pass."""
        if model.autocast is None and self.known_logits is None:
            self.known_logits = logits.detach()
        return logits.gather(1, torch.tensor(self.targets, device=logits.device)[:, None]).sum()

    def per_image(self, purpose: str, compute: Callable[[Tensor, int], Tensor]) -> Tensor:
        """Join `compute(image, target)` over the images, each as (1, C, H, W) and under its own seed."""
        results = []
        for image, target, sample_id in zip(self.images.split(1), self.targets, self.ids, strict=True):
            with global_seed(derive_seed(self.seed, sample_id, purpose)):
                results.append(compute(image, target))
        return torch.cat(results)

    each = per_image

    def single(self, index: int) -> "Batch":
        """Return one image as a batch: always the same object, so that its methods and metrics share it."""

        def split_off() -> Batch:
            one = slice(index, index + 1)
            batch = replace(self, images=self.images[one], candidates=self.candidates[one], ids=self.ids[one])
            batch.known_logits = None if self.known_logits is None else self.known_logits[one]
            batch.known_targets = None if self.known_targets is None else self.known_targets[one]
            return batch

        return self if len(self.ids) == 1 else self.shared(("single", index), split_off)

    def copies(self, images: Tensor, ids: Sequence[str], engine: Engine | None = None) -> "Batch":
        """Make a batch of altered copies of this batch's one image, with its target and an empty cache."""
        (target,) = self.targets
        batch = Batch(engine or self.engine, images, [[target]] * len(ids), ids, self.seed, self.limit)
        batch.known_targets = [target] * len(ids)
        return batch

    def upsampled(self, grids: Tensor, pool: int | None = None) -> Tensor:
        """Resize (N, h, w) maps to the images' size, after averaging them down to `pool` cells a side."""
        if pool is not None and pool > min(grids.shape[1:]):
            raise InputError(f"A grid of {min(grids.shape[1:])} cannot be pooled to {pool}. Lower `pool`.")
        grids = grids[:, None].cpu().double()
        grids = grids if pool is None else adaptive_avg_pool2d(grids, pool)
        # In single precision, rounding would split the flat borders' ties, and so decide a ranking.
        return interpolate(grids, self.images.shape[-2:], mode="bilinear")[:, 0].float()


def _strongest(logits: Tensor, candidates: Sequence[int] | None) -> int:
    if candidates is None:
        return int(logits.argmax())
    for target in candidates:
        if not 0 <= target < len(logits):
            raise InputError(
                f"Target {target} is not among the model's {len(logits)} classes, 0 to {len(logits) - 1}."
            )
    return candidates[int(logits[list(candidates)].argmax())]


def as_tensor(values: object, name: str) -> Tensor:
    """Convert a tensor, an array, or a list of either."""
    try:
        if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor | np.ndarray):
            return torch.stack([as_tensor(value, name) for value in values])
        return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be numbers of one shape: a tensor, an array or a list.") from error


def checked_images(images: Tensor, model: Model) -> Tensor:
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


def checked_targets(targets: TargetsLike, count: int) -> list[list[int] | None]:
    """Return the candidate classes of each image. A single number, not in a list, serves them all."""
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
    """Return the samples' ids: by default, a hash of each image."""
    if ids is not None and len(ids) != len(images):
        raise InputError(f"There are {len(images)} images but {len(ids)} ids. Give one for each image.")
    return [fingerprint(image) for image in images] if ids is None else [str(name) for name in ids]
