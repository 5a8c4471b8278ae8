"""What stands in for a removed pixel. Fills are named in pixel space."""

from typing import Literal

import torch
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur

from xaibook.models.model import Model

Fill = Literal["black", "mean", "min", "blur"]


def filled(model: Model, images: Tensor, fill: Fill) -> Tensor:
    """`images` with every pixel removed.

    black is 0; mean is 0 after normalising; min is each image's least value after normalising (Quantus's
    "black"); blur is a Gaussian blur with an sd of 1/20 of the shorter side.
    """
    mean, std = model.mean.to(images), model.std.to(images)
    if fill == "blur":
        sd = min(images.shape[-2:]) / 20
        return gaussian_blur(images, [2 * int(3 * sd) + 1] * 2, [sd, sd])
    if fill == "min":
        least = ((images - mean) / std).amin((1, 2, 3), keepdim=True)
        return (least * std + mean).expand_as(images).clone()
    return mean.expand_as(images).clone() if fill == "mean" else torch.zeros_like(images)
