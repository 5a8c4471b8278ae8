"""What stands in for a removed pixel. Fills are named in pixel space."""

from typing import Literal

import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur

from xaibook.models.model import Model

Fill = Literal["black", "mean", "min", "blur", "blur_3px", "passed"]


def filled(model: Model, images: Tensor, fill: Fill) -> Tensor:
    """Return `images` with every pixel removed.

    black is 0; mean is 0 after normalising; min is each image's least value after normalising (Quantus's
    "black"); blur is a Gaussian blur with an sd of 1/20 of the shorter side; blur_3px is SciPy's, with an sd
    of 3 pixels; and passed turns a three-state wafer map's failed dies into passed ones.
    """
    mean = model.mean.to(images)
    if fill == "blur":
        sd = min(images.shape[-2:]) / 20
        return gaussian_blur(images, [2 * int(3 * sd) + 1] * 2, [sd, sd])
    if fill == "blur_3px":
        return torch.from_numpy(gaussian_filter(images.detach().cpu().numpy(), (0, 0, 3, 3))).to(images)
    if fill == "passed":
        return images.clamp(max=0.5)
    if fill == "min":
        std = model.std.to(images)
        least = ((images - mean) / std).amin((1, 2, 3), keepdim=True)
        return (least * std + mean).expand_as(images).clone()
    return mean.expand_as(images).clone() if fill == "mean" else torch.zeros_like(images)
