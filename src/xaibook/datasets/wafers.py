"""A wafer map as a sample. A map holds 0 where there is no die, 1 where one passed and 2 where one failed."""

from typing import Literal

import numpy as np
import torch
from scipy.ndimage import zoom
from torch import Tensor

CLASSES = ("none", "Edge-Loc", "Edge-Ring", "Loc", "Center", "Scratch", "Random", "Donut", "Near-full")
NO_DIE, PASSED, FAILED = range(3)

# binary: 1 on failed dies and 0 elsewhere. three: 0 off the wafer, 0.5 on passed dies, 1 on failed ones.
States = Literal["binary", "three"]


def resized(dies: np.ndarray, size: int) -> Tensor:
    """By nearest neighbour to a square, with the SciPy call that the wafer audit uses."""
    return torch.from_numpy(zoom(dies, (size / dies.shape[0], size / dies.shape[1]), order=0))


def wafer_image(dies: np.ndarray, size: int, states: States) -> Tensor:
    square = resized(dies, size)[None]
    return (square == FAILED).float() if states == "binary" else square / FAILED
