"""CRAFT (Fel et al., 2023): a class's concepts are the non-negative factors of its crops' features."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import nnls
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor
from torch.nn import functional

from xaibook.models.model import Model, in_batches
from xaibook.papers.fact.crp import _fused_stages


def crops(image: Tensor) -> Tensor:
    """Cut squares of 64 pixels at a stride of 51 for an image of 224, each enlarged to the image's size."""
    side = max(round(image.shape[-1] * 64 / 224), 2)
    stride = int(0.8 * side)
    squares = image.unfold(1, side, stride).unfold(2, side, stride).flatten(1, 2).transpose(0, 1)
    return functional.interpolate(squares, image.shape[1:], mode="bilinear")


class Craft:
    r"""CRAFT (Fel et al., 2023): a class's concepts are the non-negative factors of its crops' features.

    :math:`A \approx U W` with :math:`U, W \ge 0`, where A holds the pooled layer4 features of the crops
    of one class's `images`. A new image's codes solve the same problem at each position, with W fixed.
    """

    def __init__(self, model: Model, images: Tensor, count: int = 16) -> None:
        self.model = model
        self.stages = _fused_stages(model)
        pooled = torch.cat([in_batches(self._features, crops(image)).mean((2, 3)) for image in images])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # CRAFT stops there too
            factors = NMF(min(count, len(pooled)), random_state=0).fit(pooled.cpu().double().numpy())
        self.directions = factors.components_

    def codes(self, images: Tensor) -> Tensor:
        features = in_batches(self._features, images).movedim(1, -1)
        vectors = features.flatten(0, 2).cpu().double().numpy()
        solved = np.stack([nnls(self.directions.T, vector, maxiter=1000)[0] for vector in vectors])
        return torch.from_numpy(solved).to(images).unflatten(0, features.shape[:3]).movedim(-1, 1)

    def activations(self, images: Tensor) -> Tensor:
        return self.codes(images).sum((2, 3))

    def batch_maps(self, images: Tensor, concepts: Sequence[Sequence[int]]) -> list[Tensor]:
        return [
            functional.interpolate(codes[list(indices)][None], images.shape[2:], mode="bilinear")[0]
            for codes, indices in zip(self.codes(images), concepts, strict=True)
        ]

    def _features(self, images: Tensor) -> Tensor:
        return self.stages(self.model.normalised(images))
