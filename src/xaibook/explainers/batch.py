"""What every method is handed: a few images, their targets, and the passes that methods share."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from xaibook.models.model import Model
from xaibook.seeding import derive_seed, global_seed

T = TypeVar("T")


@dataclass
class Batch:
    model: Model
    images: Tensor
    targets: Tensor
    ids: Sequence[str]
    seed: int
    batch_size: int  # the most inputs that go through the model at once
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, done once for all the methods that ask for `key`."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def each(self, purpose: str, compute: Callable[[Tensor, int], Tensor]) -> Tensor:
        """Join `compute(image, target)` over the images, each as (1, C, H, W) and under its own seed."""
        results = []
        for image, target, name in zip(self.images.split(1), self.targets.tolist(), self.ids, strict=True):
            with global_seed(derive_seed(self.seed, name, purpose)):
                results.append(compute(image, target))
        return torch.cat(results)

    def singles(self) -> list["Batch"]:
        return [
            Batch(self.model, image, target, [name], self.seed, self.batch_size)
            for image, target, name in zip(self.images.split(1), self.targets.split(1), self.ids, strict=True)
        ]

    def upsampled(self, grids: Tensor) -> Tensor:
        """(N, h, w) maps at the images' size."""
        return interpolate(grids[:, None], self.images.shape[-2:], mode="bilinear")[:, 0]
