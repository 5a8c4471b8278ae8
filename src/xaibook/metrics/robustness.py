"""Does the map hold still when the image hardly changes? The class explained stays the same."""

from collections.abc import Callable, Hashable
from typing import Literal

import torch
from torch import Tensor
from torchvision.transforms.functional import affine

from xaibook.explainers.method import Batch
from xaibook.metrics.metric import Case, Unscored
from xaibook.metrics.removal import Transform, generator, transformed


def max_sensitivity(
    case: Case, *, samples: int = 3, radius: float = 0.2, transform: Transform = "signed"
) -> float:
    r"""Return :math:`\max_\epsilon \|m(x + \epsilon) - m(x)\| \,/\, \|m(x)\|` (Yeh et al., 2019).

    Args:
        samples: How many noisy copies. A method that draws at random draws anew for each, so that counts too.
        radius: Each value of the noise is uniform within this, after normalising.
        transform: Whether the maps are compared as they are or by magnitude.
    """
    sample = case.sample

    def noisy() -> Tensor:
        shape = (samples, *sample.images.shape[1:])
        noise = torch.from_numpy(generator(sample, "max_sensitivity").uniform(-radius, radius, shape))
        return sample.images + noise.float().to(sample.images) * sample.model.std.to(sample.images)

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
    r"""Return :math:`\mathrm{E}_T \cos\big(m(x), m(T x)\big)`, as in the wafer-map audit.

    T rotates, shifts, adds noise and clips to [0, 1]. The map is not moved back. An empty map's cosine is 0.

    Args:
        samples: How many T are drawn.
        rotation: The largest angle, in degrees.
        shift: The largest shift, in whole pixels.
        noise: The Gaussian noise's sd.
        pixels: "nonzero" counts only the pixels where the image is above 0, as that paper does.
    """
    sample = case.sample

    def moved() -> Tensor:
        draws = generator(sample, "stability")
        copies = []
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
    """Compute the method's maps of altered copies. Methods share the copies, and their passes over them."""
    sample = case.sample
    assert case.method is not None

    def batches() -> list[Batch]:
        copies = make()
        ids = [f"{sample.ids[0]} copy {index}" for index in range(len(copies))]
        parts = [slice(start, start + sample.batch_size) for start in range(0, len(ids), sample.batch_size)]
        return [sample.copies(copies[part], ids[part]) for part in parts]

    maps = torch.cat(list(map(case.method, sample.shared((key, sample.batch_size), batches)))).double()
    if not maps.isfinite().all():
        raise Unscored("degenerate", "the map of an altered copy has a value that is not finite")
    return maps
