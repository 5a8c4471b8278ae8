"""A linear model's exact attribution, spoilt by a known amount, to see which metrics notice."""

from typing import Literal

import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor, nn

Damage = Literal["noise", "blur", "shift", "class"]


def damaged(model: nn.Module, images: Tensor, targets: Tensor, *, kind: Damage, amount: float) -> Tensor:
    r""":math:`m = x \odot \partial f / \partial x`, which is exact if f is linear, and then one of these.

    - noise: plus Gaussian noise, of `amount` times the map's own sd
    - blur: a Gaussian blur with an sd of `amount` pixels
    - shift: moved down and right by `amount` pixels, coming back in at the other side
    - class: with the share `amount` of it replaced by the map of the strongest other class
    """
    logits = model(images.requires_grad_())

    def exact(classes: Tensor) -> Tensor:
        (slope,) = torch.autograd.grad(logits.gather(1, classes[:, None]).sum(), images, retain_graph=True)
        return (slope * images).sum(1).detach().cpu()

    maps = exact(targets)
    if kind == "noise":
        return maps + amount * maps.std((1, 2), keepdim=True) * torch.randn_like(maps)
    if kind == "blur":
        return torch.from_numpy(gaussian_filter(maps.numpy(), (0, amount, amount)))
    if kind == "shift":
        return maps.roll((round(amount), round(amount)), (1, 2))
    return maps.lerp(exact(logits.scatter(1, targets[:, None], -torch.inf).argmax(1)), amount)
