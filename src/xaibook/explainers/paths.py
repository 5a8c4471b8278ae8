"""Gradients along the straight path from a baseline b to the image x, computed by Captum."""

import torch
from captum.attr import GradientShap, IntegratedGradients
from torch import Tensor

from xaibook.explainers.fills import Fill, filled
from xaibook.explainers.gradients import require_gradient
from xaibook.explainers.method import Batch


def integrated_gradients(batch: Batch, *, steps: int = 50, baseline: Fill = "mean") -> Tensor:
    r"""Return :math:`\sum_k (x_k - b_k) \int_0^1 \partial_k f(b + \alpha (x - b))\, d\alpha`
    (Sundararajan et al., 2017).

    Args:
        steps: The points of the Gauss-Legendre sum that approximates the integral.
        baseline: The fill b.
    """

    def attribute(image: Tensor, target: int) -> Tensor:
        start = filled(batch.model, image, baseline)
        return IntegratedGradients(batch.model).attribute(
            image, start, target, n_steps=steps, internal_batch_size=batch.batch_size
        )

    require_gradient(batch)
    return batch.per_image("integrated_gradients", attribute).sum(1)


def gradient_shap(batch: Batch, *, samples: int = 20, baseline: Fill = "mean") -> Tensor:
    r"""Return :math:`\sum_k (x_k - b_k)\, \mathrm{E}_{\alpha \sim U(0, 1)}\,
    \partial_k f(b + \alpha (x - b))` (Lundberg and Lee, 2017; Erion et al., 2021).

    Args:
        samples: How many points of the path are drawn.
        baseline: The fill b.
    """

    def attribute(image: Tensor, target: int) -> Tensor:
        start = filled(batch.model, image, baseline)
        shap = GradientShap(batch.model)
        # Captum has no batch limit here. Successive calls continue one stream of draws.
        counts = [len(part) for part in torch.arange(samples).split(batch.batch_size)]
        parts = [shap.attribute(image, start, n_samples=count, target=target) * count for count in counts]
        return torch.stack(parts).sum(0) / samples

    require_gradient(batch)
    return batch.per_image("gradient_shap", attribute).sum(1)
