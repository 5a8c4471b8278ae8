"""Small copies of a network's heatmaps, recorded so that a gallery needs no weights."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from xaibook.datasets.sample import Dataset
from xaibook.errors import NotApplicable
from xaibook.experiments.context import Context
from xaibook.experiments.studies import Outcome, Study
from xaibook.explainers.catalog import METHODS
from xaibook.explainers.method import explain
from xaibook.models.loading import load_model

SHRINK = 2  # a page shows a map at about half its size


@dataclass(frozen=True, kw_only=True)
class GalleryStudy(Study):
    """The magnitude of each method's map of a few images.

    Its table `maps` has a row for each `sample` and `method` that applies, and `decoded` reads its `png`.

    Attributes:
        backbone: A checkpoint's name, which explains the label of the first `n` packaged photos. Or a trained
            classifier, which explains its prediction for those of its own images that `ids` names.
        methods: Pairs of a name and its settings.
    """

    kind = "gallery"

    backbone: str | Mapping[str, Any]
    methods: Sequence[Sequence[Any]]
    n: int = 1
    ids: Sequence[str] = ()

    def datasets(self, context: Context) -> Sequence[Dataset]:
        if isinstance(self.backbone, str):
            return [context.dataset("photos")[: self.n]]
        return [context.dataset(self.backbone["dataset"], **self.backbone["options"]).only(list(self.ids))]

    def builds_on(self) -> dict[str, int]:
        return {f"method {name}": METHODS[name].version for name, _ in self.methods}

    def run(self, context: Context) -> Outcome:
        source = self.backbone
        model = load_model(source) if isinstance(source, str) else context.outcome(source).model()
        model.to(context.device)
        rows = []
        for photo in self.datasets(context)[0]:
            target = photo.label if isinstance(source, str) else None
            for name, settings in self.methods:
                try:
                    maps = explain(model, photo.image[None], name, target, seed=self.seed, **settings)
                except NotApplicable:
                    continue
                rows.append({"sample": photo.id, "method": name, "png": encoded(maps[0].cpu().numpy())})
        return Outcome({"maps": pd.DataFrame(rows, columns=["sample", "method", "png"])})


def encoded(heatmap: np.ndarray) -> str:
    """Store a map's magnitude in 8 bits, cut where a gallery cuts it, as a PNG in base64."""
    small = np.asarray(Image.fromarray(np.nan_to_num(abs(heatmap)).astype(np.float32)).reduce(SHRINK))
    top = np.percentile(small, 99.5) or small.max() or 1
    Image.fromarray((255 * (small / top).clip(0, 1)).round().astype(np.uint8)).save(
        file := io.BytesIO(), "png"
    )
    return base64.b64encode(file.getvalue()).decode()


def decoded(png: str) -> np.ndarray:
    """Return a stored map at its photo's size, from 0 to 1."""
    with Image.open(io.BytesIO(base64.b64decode(png)), formats=["PNG"]) as image:
        return np.kron(np.asarray(image) / 255, np.ones((SHRINK, SHRINK)))
