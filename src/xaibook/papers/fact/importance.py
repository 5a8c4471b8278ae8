"""Other answers to the question of which concepts matter to a logit."""

from collections.abc import Callable

import torch
from scipy.stats import qmc
from torch import Tensor

from xaibook.errors import InputError
from xaibook.models.model import frozen_eval, in_batches
from xaibook.papers.fact.traces import Fact, target_logits


def saliency(model: Fact, codes: Tensor, target: int) -> Tensor:
    r"""Return :math:`\sum_p |\partial L / \partial U_{pj}|` for one image, by the ordinary gradient."""
    with frozen_eval(model):
        codes = codes.detach()[None].requires_grad_()
        (gradient,) = torch.autograd.grad(target_logits(model.logits(codes), [target]), codes)
    return gradient[0].abs().sum((1, 2))


def total_indices(function: Callable[[Tensor], Tensor], inputs: int, designs: int, seed: int) -> Tensor:
    r"""Estimate Sobol's total indices by Jansen's method, as in CRAFT (Fel et al., 2023):
    :math:`T_j = \sum_n (y(M_n) - y(M^j_n))^2 / (2 N \operatorname{Var} y(M))`.

    M and M' are Halton designs on [0, 1], and :math:`M^j` is M with column j from M'.
    """
    if designs < 2:
        raise InputError(f"Sobol's indices need a variance, so at least 2 designs, not {designs}.")
    first, second = torch.from_numpy(qmc.Halton(2 * inputs, seed=seed).random(designs)).chunk(2, 1)
    plain = function(first)
    swapped = [function(torch.where(torch.arange(inputs) == j, second, first)) for j in range(inputs)]
    return (plain - torch.stack(swapped)).square().mean(1) / (2 * plain.var()).clamp_min(1e-30)


def sobol(model: Fact, codes: Tensor, target: int, designs: int, seed: int, batch_size: int = 16) -> Tensor:
    """Return the total index of a factor on each concept. Each active one costs `designs` passes."""
    active = codes.flatten(1).any(1)
    indices = codes.new_zeros(len(codes))

    def logit(masks: Tensor) -> Tensor:
        factors = codes.new_zeros(len(masks), len(codes))
        factors[:, active] = masks.to(codes)
        return in_batches(lambda batch: model.logits(codes[None], batch), factors, batch_size)[:, target]

    if active.any():
        indices[active] = total_indices(logit, int(active.sum()), designs, seed)
    return indices
