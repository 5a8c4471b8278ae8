"""Simulated wafer maps in WM-811K's nine classes. Unlike real ones, they come with the defect's mask.

Dies fail at a low rate everywhere, and at a high rate inside one shape. The mask is that shape.
"""

import math
from pathlib import Path

import numpy as np

from xaibook.datasets.sample import Dataset, Sample
from xaibook.datasets.splits import Split
from xaibook.datasets.wafers import CLASSES, FAILED, NO_DIE, PASSED, States, resized, wafer_image
from xaibook.seeding import derive_seed
from xaibook.settings import Seed

PARTS = {"train": 65, "val": 15, "test": 20}


def load(
    root: Path,
    *,
    size: int = 64,
    states: States = "binary",
    split: Split = "all",
    split_seed: Seed | None = None,
    per_class: int = 500,
) -> Dataset:
    # Every wafer is drawn on its own, so there are no lots to keep together.
    numbers = np.random.default_rng(split_seed or 0).permutation(per_class)
    cuts = np.cumsum(list(PARTS.values())[:-1]) * per_class // 100
    parts = dict(zip(PARTS, np.split(numbers, cuts), strict=True), all=numbers)
    labels = {f"{name}-{number}": label for number in parts[split] for label, name in enumerate(CLASSES)}

    def read(name: str) -> Sample:
        dies, defect = simulate(CLASSES[labels[name]], np.random.default_rng(derive_seed(0, name, "wafer")))
        mask = resized(defect.astype(np.uint8), size).bool() if defect.any() else None
        return Sample(name, wafer_image(dies, size, states), labels[name], mask)

    return Dataset("simulated_wafers", list(labels), read, labels=labels)


def simulate(kind: str, draws: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A map of 26 to 52 dies a side, and its defect's mask."""
    side = int(draws.integers(26, 53))
    axis = (np.arange(side) + 0.5) / side * 2 - 1
    places = axis + 1j * axis[:, None]  # the wafer is the unit disc
    on_wafer = abs(places) <= 1
    defect = _shape(kind, places, 2 / side, draws) & on_wafer
    inside = draws.uniform(*{"Random": (0.35, 0.55), "Near-full": (0.85, 1.0)}.get(kind, (0.75, 0.95)))
    failed = draws.random(places.shape) < np.where(defect, inside, draws.uniform(0.02, 0.12))
    return np.where(on_wafer, np.where(failed, FAILED, PASSED), NO_DIE).astype(np.uint8), defect


def _shape(kind: str, places: np.ndarray, die: float, draws: np.random.Generator) -> np.ndarray:
    turned = places * np.exp(1j * draws.uniform(0, 2 * math.pi))
    radius, uniform = abs(places), draws.uniform
    if kind == "Edge-Loc":
        return abs(turned - 1) < uniform(0.3, 0.5)
    if kind == "Edge-Ring":
        return radius > uniform(0.82, 0.92)
    if kind == "Loc":
        return abs(turned - uniform(0.4, 0.55)) < uniform(0.15, 0.28)
    if kind == "Center":
        return radius < uniform(0.18, 0.35)
    if kind == "Scratch":
        off_line = turned.imag - uniform(0, 0.5) - uniform(-0.4, 0.4) * turned.real**2
        return (abs(off_line) < 0.7 * die) & (abs(turned.real) < uniform(0.45, 0.8))
    if kind == "Donut":
        return abs(radius - uniform(0.4, 0.55)) < uniform(0.1, 0.16)
    return np.full(places.shape, kind != "none")  # Random and Near-full cover the wafer
