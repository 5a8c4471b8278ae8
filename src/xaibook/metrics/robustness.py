"""Does the map hold still when the image hardly changes? The class explained stays the same."""

from collections.abc import Callable, Hashable
from typing import Literal

import torch
from torch import Tensor
from torchvision.transforms.functional import affine

from xaibook.explainers.batch import Batch
from xaibook.metrics.case import Case, Unscored
from xaibook.metrics.removal import Transform, generator, transformed


def max_sensitivity(
    case: Case, *, samples: int = 3, radius: float = 0.2, transform: Transform = "signed"
) -> float:
    r""":math:`\max_\epsilon \|m(x + \epsilon) - m(x)\| \,/\, \|m(x)\|` (Yeh et al., 2019).

    Each value of the noise is uniform within `radius` after normalising. A method that draws at random
    draws anew for each copy, so its own noise counts.
    """
    sample = case.sample

    def noisy() -> Tensor:
        noise = generator(sample, "max_sensitivity").uniform(
            -radius, radius, (samples, *sample.images.shape[1:])
        )
        return sample.images + torch.from_numpy(noise).float().to(sample.images) * sample.model.std.to(
            sample.images
        )

    original = transformed(case.map, transform)
    others = transformed(_maps_of_copies(case, ("max_sensitivity", samples, radius), noisy), transform)
    return ((others - original).flatten(1).norm(dim=1).max() / original.norm()).item()


def stability(
    case: Case,
    *,
    samples: int = 5,
    rotation: float = 15.0,
    shift: float = 3.0,
    noise: float = 0.02,
    pixels: Literal["all", "nonzero"] = "all",
) -> float:
    r""":math:`\mathrm{E}_T \cos\big(m(x), m(T x)\big)`, as in the wafer-map audit.

    T rotates by up to `rotation` degrees, shifts by up to `shift` whole pixels, adds Gaussian noise of sd
    `noise` and clips to [0, 1]. The map is not moved back. `pixels="nonzero"` counts only the pixels where
    the image is above 0, as that paper does. An empty map has a cosine of 0.
    """
    sample = case.sample

    def moved() -> Tensor:
        draws, copies = generator(sample, "stability"), []
        for _ in range(samples):
            angle = float(draws.uniform(-rotation, rotation))
            offset = draws.integers(-int(shift), int(shift), 2, endpoint=True).tolist()
            copy = affine(sample.images, angle, offset, 1.0, [0.0, 0.0])  # nearest neighbour, 0 outside
            copies.append(copy + torch.from_numpy(draws.normal(0, noise, copy.shape)).float().to(copy))
        return torch.cat(copies).clamp(0, 1)

    counted = (sample.images[0] > 0).any(0).cpu() | (pixels == "all")
    original = case.map[counted]
    others = _maps_of_copies(case, ("stability", samples, rotation, shift, noise), moved)[:, counted]
    return (others @ original / (others.norm(dim=1) * original.norm())).nan_to_num(0).mean().item()


def _maps_of_copies(case: Case, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
    """The method's maps of altered copies. Methods share the copies, and so their passes over them."""
    sample, method = case.sample, case.method
    assert method is not None

    def batches() -> list[Batch]:
        copies = make()
        parts = torch.arange(len(copies)).split(sample.batch_size)
        return [
            sample.copies(copies[part], [f"{sample.ids[0]} copy {i}" for i in part.tolist()])
            for part in parts
        ]

    maps = torch.cat([method(batch) for batch in sample.shared((key, sample.batch_size), batches)]).double()
    if not maps.isfinite().all():
        raise Unscored("degenerate", "the map of an altered copy has a value that is not finite")
    return maps
