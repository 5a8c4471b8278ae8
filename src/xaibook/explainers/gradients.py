"""Methods made of plain input gradients. f is the target's logit, x the image and k a colour."""

import torch
from torch import Tensor

from xaibook.explainers.fills import Fill, filled
from xaibook.explainers.method import Batch
from xaibook.models.probes import check_gradient, once


def require_gradient(batch: Batch) -> None:
    """Raise NotApplicable unless the whole gradient reaches the image."""
    once(batch.engine, check_gradient, batch.engine.original, batch.images)


def _gradients(batch: Batch) -> Tensor:
    def compute() -> Tensor:
        images = batch.images.detach().requires_grad_()
        return torch.autograd.grad(batch.target_logit_sum(batch.model(images), batch.model), images)[0]

    require_gradient(batch)
    return batch.shared("gradients", compute)


def _noisy_gradients(batch: Batch, samples: int, noise: float) -> Tensor:
    """Compute the gradient's mean, mean magnitude and variance over noisy copies, as (N, 3, H, W)."""

    def moments(image: Tensor, target: int) -> Tensor:
        # Drawn on the CPU, so that the device does not change the draws.
        draws = torch.randn(samples, *image.shape[1:]).to(image)
        copies = image + draws * noise * batch.model.std.to(image)
        parts = [part.requires_grad_() for part in copies.split(batch.batch_size)]
        gradients = torch.cat(
            [torch.autograd.grad(batch.model(part)[:, target].sum(), part)[0] for part in parts]
        )
        mean = gradients.mean(0)
        per_colour = [mean, gradients.abs().mean(0), (gradients - mean).square().mean(0)]
        return torch.stack(per_colour).sum(1)[None]

    require_gradient(batch)
    return batch.shared(("noisy gradients", samples, noise), lambda: batch.per_image("noise", moments))


def saliency(batch: Batch) -> Tensor:
    r"""Return :math:`\sum_k |\partial f / \partial x_k|` (Simonyan et al., 2014)."""
    return _gradients(batch).abs().sum(1)


def input_x_gradient(batch: Batch, *, baseline: Fill = "black") -> Tensor:
    r"""Return :math:`\sum_k (x_k - b_k)\, \partial f / \partial x_k` (Shrikumar et al., 2016).

    Args:
        baseline: The fill b. With "mean" the input is the normalised image, as in code that normalises first.
    """
    return ((batch.images - filled(batch.model, batch.images, baseline)) * _gradients(batch)).sum(1)


def smoothgrad(batch: Batch, *, samples: int = 20, noise: float = 1.0, absolute: bool = False) -> Tensor:
    r"""Return :math:`\sum_k \mathrm{E}_\epsilon\, \partial_k f(x + \epsilon)` (Smilkov et al., 2017).

    Args:
        samples: How many noisy copies are drawn.
        noise: The Gaussian noise's sd, after normalising.
        absolute: Average the gradients' magnitudes.
    """
    return _noisy_gradients(batch, samples, noise)[:, 1 if absolute else 0]


def vargrad(batch: Batch, *, samples: int = 20, noise: float = 1.0) -> Tensor:
    r"""Return :math:`\sum_k \mathrm{Var}_\epsilon\, \partial_k f(x + \epsilon)` (Adebayo et al., 2018).
    The settings are as in `smoothgrad`, whose draws it shares.
    """
    return _noisy_gradients(batch, samples, noise)[:, 2]
