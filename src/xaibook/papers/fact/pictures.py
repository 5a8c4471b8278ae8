"""Concepts drawn on the images where they fire."""

from collections.abc import Mapping

import pandas as pd
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur

from xaibook.datasets.sample import Dataset
from xaibook.papers.fact.traces import Fact

DIMMED = 0.2  # the brightness where a concept is absent
Strip = tuple[str, Tensor, None, dict[str, Tensor]]  # as `report.gallery` takes it


def spotlight(model: Fact, image: Tensor, concept: int) -> Tensor:
    """Dim a (3, H, W) image wherever a concept's map, blurred by a twentieth of the side, is low."""
    sigma = image.shape[-1] / 20
    blurred = gaussian_blur(model.maps(image, [concept]), [2 * round(2 * sigma) + 1] * 2, [sigma] * 2)
    light = (2 * blurred / blurred.max().clamp_min(1e-30)).clamp(0, 1)
    return image * (DIMMED + (1 - DIMMED) * light)


def concept_strips(
    model: Fact, photos: Dataset, tops: pd.DataFrame, headings: Mapping[int, str]
) -> list[Strip]:
    """Draw each concept that has a heading on its top images, which a "naming" study lists in `tops`."""
    strips: list[Strip] = []
    for concept, heading in headings.items():
        ids = tops.loc[tops["concept"] == concept, "sample"]
        first, *others = (spotlight(model, photos.read(name).image, concept) for name in ids)
        strips.append((heading, first, None, {f"Photo {number}": x for number, x in enumerate(others, 2)}))
    return strips
