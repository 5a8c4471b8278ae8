"""Taking parts of an image away, and the model's outputs on what is left, none computed twice."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xaibook.errors import InputError
from xaibook.explainers.fills import Fill, filled
from xaibook.explainers.method import Batch
from xaibook.metrics.metric import Case
from xaibook.models.model import Model
from xaibook.seeding import derive_seed

# A pixel goes with all its colours; a value is one colour of one pixel; a number is the side of a patch.
Unit = Literal["pixel", "value"] | int
Transform = Literal["signed", "abs"]
# Units that the steps do not divide are spread over them, or left in place so that all steps are equal.
Remainder = Literal["spread", "leave"]


def transformed(maps: Tensor, transform: Transform) -> Tensor:
    return maps.abs() if transform == "abs" else maps


def generator(sample: Batch, purpose: str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(sample.seed, sample.ids[0], purpose))


@dataclass(frozen=True)
class Units:
    """The parts of an image that can be removed, and the map's sum over each."""

    index: np.ndarray  # which unit each value is in: (C, H, W), or (1, H, W) if colours go together
    sums: np.ndarray

    def __len__(self) -> int:
        return len(self.sums)

    def mask(self, chosen: np.ndarray) -> np.ndarray:
        flags = np.zeros(len(self), bool)
        flags[chosen] = True
        return flags[self.index]

    def ranked(self, sample: Batch) -> np.ndarray:
        """Rank the units from the highest sum to the lowest, with ties in a seeded random order."""
        shuffled = generator(sample, "ties").permutation(len(self))
        return shuffled[np.argsort(-self.sums[shuffled], kind="stable")]

    def cuts(self, steps: int, remainder: Remainder = "spread") -> np.ndarray:
        """Count the units that have gone after 0, 1, ... `steps` steps."""
        if remainder == "leave":
            if steps > len(self):
                raise InputError(f"{len(self)} units cannot make {steps} equal steps. Lower `steps`.")
            return np.arange(steps + 1) * (len(self) // steps)
        return np.rint(np.linspace(0, len(self), steps + 1)).astype(int)


def units_of(case: Case, unit: Unit, transform: Transform) -> Units:
    values = transformed(case.map, transform).numpy()
    channels, height, width = case.sample.images.shape[1:]
    if unit == "value":
        # Each colour gets its pixel's score, as in Quantus.
        index = np.arange(values.size * channels).reshape(-1, height, width)
        return Units(index, np.tile(values.ravel(), channels))
    side = 1 if unit == "pixel" else unit
    index = (np.arange(height) // side)[:, None] * math.ceil(width / side) + np.arange(width) // side
    return Units(index[None], np.bincount(index.ravel(), values.ravel()))


class Outputs(NamedTuple):
    logits: np.ndarray
    probabilities: np.ndarray


def masked_outputs(sample: Batch, model: Model, fill: Fill, removed: Iterable[np.ndarray]) -> Outputs:
    """Compute the target's logit and probability with each mask's values filled.

    They are cached in `sample` by which values really changed. So a step that fills black with black costs
    nothing, and nor does an input that another method's or metric's curve has already visited.
    """
    background = sample.shared(("fill", fill), lambda: filled(model, sample.images, fill))
    differs = sample.shared(("differs", fill), lambda: (background != sample.images)[0].cpu().numpy())
    cache: dict[bytes, np.ndarray] = sample.shared(("outputs", fill, model.autocast), dict)
    intact = _key(np.zeros_like(differs))
    keys = []
    waiting: dict[bytes, np.ndarray] = {}

    def run_waiting() -> None:
        masks = torch.from_numpy(np.stack(list(waiting.values()))).to(sample.images.device)
        with torch.no_grad():
            logits = model(torch.where(masks, background, sample.images))
        cache.update(zip(waiting, _target_outputs(sample, logits), strict=True))
        waiting.clear()

    for mask in removed:
        keys.append(_key(mask & differs))
        if keys[-1] == intact:
            cache[intact] = _target_outputs(sample, sample.logits)[0]
        elif keys[-1] not in cache:
            waiting[keys[-1]] = mask
        if len(waiting) == sample.batch_size:
            run_waiting()
    if waiting:
        run_waiting()
    return Outputs(*np.array([cache[key] for key in keys]).T)


def _key(changed: np.ndarray) -> bytes:
    return hashlib.sha256(np.packbits(changed).tobytes()).digest()


def _target_outputs(sample: Batch, logits: Tensor) -> np.ndarray:
    logits = logits.cpu().double()
    return torch.stack([logits, sample.model.probabilities(logits)], 2)[:, sample.targets[0]].numpy().copy()
