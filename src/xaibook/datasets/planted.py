"""Real handwritten digits, planted on crops of real photos, so that the evidence for each class is known.

The photo, the digit's size and place, and the stray strokes around it are drawn without a look at the label.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from xaibook.datasets import packaged
from xaibook.datasets.concepts import Vocabulary
from xaibook.datasets.sample import Dataset, Sample
from xaibook.datasets.splits import Split
from xaibook.errors import InputError
from xaibook.seeding import derive_seed
from xaibook.settings import Seed

SIDE = 64
DIGIT_SIDES = (30, 44)  # of the square that holds a digit
LARGEST = 48  # a larger one could not lie off the centre
OFF_CENTRE = 10  # the least distance of its middle from the image's
STRAYS, STRAY_SIDE = 2, 12
# scikit-image's photos that are in the public domain or under CC0.
PHOTOS = ("astronaut.png", "brick.png", "camera.png", "chelsea.png", "coffee.png", "grass.png", "rocket.jpg")


def load(
    root: Path,
    *,
    split: Split = "all",
    split_seed: Seed | None = None,
    copies: int = 40,
    smallest: int = DIGIT_SIDES[0],
    largest: int = DIGIT_SIDES[1],
    concepts: bool = False,
) -> Dataset:
    """With `concepts`, the digit is also a global concept, and a spatial one at the middle of its ink."""
    if not STRAY_SIDE <= smallest <= largest <= LARGEST:
        raise InputError(
            f"A digit's smallest and largest sides lie from {STRAY_SIDE} to {LARGEST}, in order."
        )
    digits, parts = _digits(), packaged.digit_parts(split_seed or 0)
    plantings = {"test": 1, "val": 2, "train": copies}
    named = {
        f"{number}-{copy}": label
        for part, count in plantings.items() if split in (part, "all")
        for copy in range(count)
        for row in parts[part].tolist()
        for label, number in enumerate(row)
    }  # fmt: skip
    strays = _strays(digits[parts["train"][:20].ravel()])

    def read(name: str) -> Sample:
        draws = random.Random(derive_seed(0, name, "planted"))
        image, mask = plant(digits[int(name.partition("-")[0])], strays, draws, (smallest, largest))
        if not concepts:
            return Sample(name, image, named[name], mask)
        middle = mask.nonzero().flip(1).float().mean(0, keepdim=True) + 0.5
        return Sample(
            name, image, named[name], mask, concepts=torch.arange(20) % 10 == named[name], parts=middle
        )

    dataset = Dataset("planted", list(named), read, labels=named, generated=True)
    if not concepts:
        return dataset
    names = tuple(f"{group}::{digit}" for group in ("digit", "digit_here") for digit in range(10))
    vocabulary = Vocabulary(names, ((),) * 10 + ((0,),) * 10)
    return replace(dataset, classes=tuple("0123456789"), vocabulary=vocabulary)


def plant(
    digit: np.ndarray,
    strays: Sequence[np.ndarray],
    draws: random.Random,
    sides: tuple[int, int] = DIGIT_SIDES,
) -> tuple[Tensor, Tensor]:
    """An image, and the mask of exactly those pixels that `digit` has changed."""

    def corner(height: int, width: int, side: int) -> tuple[int, int]:
        return draws.randint(0, height - side), draws.randint(0, width - side)

    side = draws.randint(*sides)
    top, left = corner(SIDE, SIDE, side)
    while math.hypot(top + (side - SIDE) / 2, left + (side - SIDE) / 2) < OFF_CENTRE:
        top, left = corner(SIDE, SIDE, side)
    ink = np.zeros((SIDE, SIDE), np.float32)
    ink[top : top + side, left : left + side] = _strokes(digit, side)
    mask = ink > 0

    for _ in range(STRAYS):  # in the same ink, so that brightness does not give the digit away
        y, x = top, left
        while -STRAY_SIDE < y - top < side and -STRAY_SIDE < x - left < side:
            y, x = corner(SIDE, SIDE, STRAY_SIDE)
        ink[y : y + STRAY_SIDE, x : x + STRAY_SIDE] = draws.choice(strays)

    photo = draws.choice(_photos())
    y, x = corner(photo.shape[1], photo.shape[2], SIDE)
    return torch.from_numpy(np.maximum(photo[:, y : y + SIDE, x : x + SIDE], ink)), torch.from_numpy(mask)


def _strokes(digit: np.ndarray, side: int) -> np.ndarray:
    """Ink that is brighter than any photo, or none."""
    resized = np.asarray(Image.fromarray(digit).resize((side, side), Image.Resampling.BILINEAR))
    return resized * (resized >= 112) * np.float32(1 / 255)


def _strays(digits: np.ndarray) -> list[np.ndarray]:
    """Of each digit, the small square with the most ink, in its four turns."""
    side = sum(DIGIT_SIDES) // 2
    cuts = range(0, side - STRAY_SIDE + 1, STRAY_SIDE // 2)
    pieces = [
        max((whole[y : y + STRAY_SIDE, x : x + STRAY_SIDE] for y in cuts for x in cuts), key=np.sum)
        for whole in (_strokes(digit, side) for digit in digits)
    ]
    return [np.rot90(piece, turns) for piece in pieces for turns in range(4)]


@cache
def _digits() -> np.ndarray:
    """The packaged digits, less their margins."""
    return np.ascontiguousarray(packaged.digits()[0][:, 3:-3, 3:-3])


@cache
def _photos() -> list[np.ndarray]:
    """At half their size, and at 0.4 of their brightness."""
    photos = [Image.open(packaged.data_folder("skimage") / name).convert("RGB").reduce(2) for name in PHOTOS]
    return [np.asarray(photo, np.float32).transpose(2, 0, 1).copy() * (0.4 / 255) for photo in photos]
