"""Concepts drawn on the images where they fire."""

import pandas as pd
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur

from xaibook.datasets.sample import Dataset
from xaibook.experiments.studies import Tables
from xaibook.papers.fact.traces import Fact

DIMMED = 0.3  # the brightness where a concept is absent
Strip = tuple[str, Tensor, None, dict[str, Tensor]]  # as `report.gallery` takes it


def smooth_map(model: Fact, image: Tensor, concept: int) -> Tensor:
    """Blur a concept's map of a (3, H, W) image by a twentieth of the side, and return its positive part."""
    sigma = image.shape[-1] / 20
    width = 2 * round(2 * sigma) + 1
    return gaussian_blur(model.maps(image, [concept]), [width] * 2, [sigma] * 2)[0].clamp_min(0)


def spotlight(model: Fact, image: Tensor, concept: int) -> Tensor:
    """Dim the image wherever `smooth_map` is under half its peak."""
    heatmap = smooth_map(model, image, concept)
    light = (2 * heatmap / heatmap.max().clamp_min(1e-30)).clamp_max(1)
    return image * (DIMMED + (1 - DIMMED) * light)


def concept_strips(model: Fact, photos: Dataset, naming: Tables, chosen: pd.DataFrame) -> list[Strip]:
    """Draw the `chosen` rows of a "naming" study's `words` on their top images, with any column `c2`."""
    strips: list[Strip] = []
    for row in chosen.to_dict("records"):
        concept = row["concept"]
        score = f", C² {row['c2']:z.2f}" if "c2" in row else ""
        first, *others = (
            spotlight(model, photos.read(name).image, concept) for name in _top(naming, concept)
        )
        tiles = {f"Photo {number}": tile for number, tile in enumerate(others, 2)}
        strips.append((f"Concept {concept}{score}: “{row['words'].partition(',')[0]}”", first, None, tiles))
    return strips


def credit_line(photos: Dataset, naming: Tables, chosen: pd.DataFrame) -> str:
    """Credit the images of `concept_strips`, in their order."""
    return "; ".join(photos.credits[name] for concept in chosen["concept"] for name in _top(naming, concept))


def _top(naming: Tables, concept: int) -> pd.Series:
    rows = naming["photos"]
    return rows.loc[rows["concept"] == concept, "sample"]
