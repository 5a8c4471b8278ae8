"""Removal that leaves no telltale shape: a removed pixel is filled in from its neighbours."""

import numpy as np
import torch
from pytorch_grad_cam.metrics.road import NoisyLinearImputer

from xaibook.metrics.metric import Case
from xaibook.metrics.removal import Transform, units_of
from xaibook.models.model import in_batches
from xaibook.seeding import derive_seed, global_seed


def road(case: Case, *, steps: int = 4, noise: float = 0.01, transform: Transform = "signed") -> float:
    r"""Return :math:`\mathrm{E}_t\, P(x \text{ with its top share } t \text{ imputed})` (Rong et al., 2022).

    Each removed pixel is solved to be the weighted mean of its eight neighbours. The solver is grad-cam's,
    since Quantus's fails on colour images.

    Args:
        steps: How many shares t, evenly spaced between 0 and 1.
        noise: The sd of the Gaussian noise added to the imputed pixels.
        transform: As in `deletion`.
    """
    sample = case.sample
    units = units_of(case, "pixel", transform)
    ranked = units.ranked(sample)
    image = sample.images[0].detach().cpu().float()
    counts = np.clip(units.cuts(steps + 1)[1:-1], 1, len(units) - 1)  # the solver needs a pixel of each kind
    with global_seed(derive_seed(sample.seed, sample.ids[0], "road")):
        kept = [torch.from_numpy(~units.mask(ranked[:count])[0]) for count in counts]
        imputed = torch.stack([NoisyLinearImputer(noise)(image, mask) for mask in kept])
    logits = in_batches(sample.model, imputed.to(sample.images), sample.batch_size)
    return sample.model.probabilities(logits.cpu().double())[:, sample.targets[0]].mean().item()
