"""What every method is handed: a few images, their targets, and the passes that methods share."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from xaibook.errors import InputError
from xaibook.models.devices import BatchLimit
from xaibook.models.engine import Engine
from xaibook.models.model import Model
from xaibook.seeding import derive_seed, global_seed

T = TypeVar("T")


@dataclass
class Batch:
    engine: Engine
    images: Tensor
    candidates: Sequence[Sequence[int] | None]  # each target is the strongest of these; None is any class
    ids: Sequence[str]
    seed: int
    limit: BatchLimit
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        return self.engine.fast

    @property
    def batch_size(self) -> int:
        return self.limit.size

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, done once for all the methods and metrics that ask for `key`."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    @property
    def logits(self) -> Tensor:
        with torch.no_grad():
            return self.shared("logits", lambda: self.engine.precise(self.images))

    @property
    def targets(self) -> list[int]:
        return self.shared("targets", self._choose_targets)

    def _choose_targets(self) -> list[int]:
        given = [each[0] for each in self.candidates if each is not None and len(each) == 1]
        # Given targets need no pass, once an earlier one has shown that such classes exist.
        if len(given) == len(self.ids) and all(0 <= each < self.engine.classes for each in given):
            return given
        self.engine.classes = self.logits.shape[1]
        return list(map(_strongest, self.logits.cpu(), self.candidates))

    def explained(self, logits: Tensor, model: Model) -> Tensor:
        """The sum of the targets' logits from a method's own pass, which spares the targets a pass."""
        if model.autocast is None:
            self._shared.setdefault("logits", logits.detach())
        return logits.gather(1, torch.tensor(self.targets, device=logits.device)[:, None]).sum()

    def each(self, purpose: str, compute: Callable[[Tensor, int], Tensor]) -> Tensor:
        """Join `compute(image, target)` over the images, each as (1, C, H, W) and under its own seed."""
        results = []
        for image, target, name in zip(self.images.split(1), self.targets, self.ids, strict=True):
            with global_seed(derive_seed(self.seed, name, purpose)):
                results.append(compute(image, target))
        return torch.cat(results)

    def single(self, index: int) -> "Batch":
        """One image as a batch of its own: always the same one, so that its methods and metrics share it."""
        if len(self.ids) == 1:
            return self
        one = slice(index, index + 1)
        known = {key: self._shared[key][one] for key in ("logits", "targets") if key in self._shared}
        parts = {"images": self.images[one], "candidates": self.candidates[one], "ids": self.ids[one]}
        return self.shared(("single", index), lambda: replace(self, **parts, _shared=known))  # type: ignore[arg-type]

    def copies(self, images: Tensor, ids: Sequence[str]) -> "Batch":
        """Altered copies of this batch's one image. They keep its target, and share none of its passes."""
        (target,) = self.targets
        known: dict[Hashable, Any] = {"targets": [target] * len(ids)}
        return replace(self, images=images, candidates=[[target]] * len(ids), ids=ids, _shared=known)

    def upsampled(self, grids: Tensor, pool: int | None = None) -> Tensor:
        """(N, h, w) maps at the images' size, after averaging them down to `pool` cells a side."""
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
