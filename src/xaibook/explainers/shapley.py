"""Shapley values of a ViT's patches: from a trained explainer, or sampled by Captum."""

import torch
from captum.attr import ShapleyValueSampling
from torch import Tensor
from torch.nn.functional import interpolate

from xaibook.explainers.method import Batch
from xaibook.models.anatomy import token_grid
from xaibook.models.vit_shapley import shapley_vit


def vit_shapley(batch: Batch, *, permutations: int | None = None) -> Tensor:
    r"""Return a trained explainer's estimate of :math:`\phi_j = \mathrm{E}\,[v(S \cup j) - v(S)]`, where S
    holds the patches before j in a random order, and v is the target's probability under a surrogate that
    sees only those (Covert, Kim and Lee, 2023).

    The model must come from `train_shapley`. Each pixel gets its patch's value.

    Args:
        permutations: Sample the mean over this many orders instead, at one pass for each patch of each.
    """
    model = batch.engine.original
    network = shapley_vit(model)
    if permutations:
        values = sampled_values(batch, permutations, "vit_shapley")
    else:
        with torch.no_grad():
            estimates, _ = network.attributions(model.normalised(batch.images))
        values = estimates[range(len(estimates)), :, batch.targets]
    grids = values.unflatten(1, token_grid(network.classifier, batch.images))
    return interpolate(grids[:, None], batch.images.shape[-2:], mode="nearest")[:, 0]


def sampled_values(batch: Batch, permutations: int, purpose: str) -> Tensor:
    """Estimate the Shapley values by sampling permutations, as (N, patches)."""
    model = batch.engine.original
    network = shapley_vit(model)

    def attribute(image: Tensor, target: int) -> Tensor:
        sampler = ShapleyValueSampling(lambda shown: network.values(model.normalised(image), shown[None])[0])
        return sampler.attribute(
            image.new_ones(1, network.patches),
            target=target,
            n_samples=permutations,
            perturbations_per_eval=batch.batch_size,
        )

    return batch.per_image(purpose, attribute)
