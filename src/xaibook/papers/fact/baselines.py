"""FaCT's baselines: the concepts of CRP and CRAFT, and concept importance by saliency and Sobol."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls
from scipy.stats import qmc
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn
from torch.nn import functional

from xaibook.errors import InputError
from xaibook.explainers.relevance import constant_ratio, rerouted
from xaibook.models.model import Model, frozen_eval, in_batches
from xaibook.papers.fact.bcosify import fused_stages
from xaibook.papers.fact.traces import Fact, input_times_gradients, target_logits


class Crp:
    r"""Concept relevance propagation (Achtibat et al., 2023): a standard ResNet's channels, mapped by LRP.

    Relevance starts at one channel's activations in layer4. A convolution shares it by the
    :math:`z^+` rule, :math:`R_i = \sum_j x_i w^+_{ij} R_j / (\sum_i x_i w^+_{ij} + b^+_j)`, and a skip in
    proportion to its two parts. The first convolution spreads it evenly over each patch.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.stages = fused_stages(model)
        for layer in self.stages[1:].modules():
            if isinstance(layer, nn.Conv2d):
                layer.register_forward_hook(_z_plus(layer))

    @torch.no_grad()
    def activations(self, images: Tensor) -> Tensor:
        return self.stages(self.model.normalised(images)).sum((2, 3))

    @torch.enable_grad()
    def batch_maps(self, images: Tensor, concepts: Sequence[Sequence[int]]) -> list[Tensor]:
        first: Any = self.stages[0]
        start = first(self.model.normalised(images.detach())).requires_grad_()
        sums = self.stages[1:](start.clone()).sum((2, 3))
        relevance = torch.cat(input_times_gradients(sums, start, concepts))[:, None]

        ones = images.new_ones(len(relevance), 1, *images.shape[2:], requires_grad=True)
        patches = functional.avg_pool2d(ones, first.kernel_size, first.stride, first.padding)
        maps = torch.autograd.grad(patches, ones, relevance / patches.detach())[0][:, 0]
        return list(maps.split([len(indices) for indices in concepts]))


def _z_plus(layer: Any) -> Callable[..., Tensor]:
    weight = layer.weight.clamp_min(0)
    bias = layer.bias.clamp_min(0)

    def hook(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        positive = functional.conv2d(
            inputs[0], weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups
        )
        return rerouted(output, positive * constant_ratio(output, positive))

    return hook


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
        self.stages = fused_stages(model)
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
    # Several columns at a time, since a few designs alone make too small a batch.
    columns = torch.arange(inputs)
    swapped = (torch.where(columns == part[:, None, None], second, first) for part in columns.split(8))
    others = torch.cat([function(masks.flatten(0, 1)) for masks in swapped]).view(inputs, designs)
    return (plain - others).square().mean(1) / (2 * plain.var()).clamp_min(1e-30)


def sobol(model: Fact, codes: Tensor, target: int, designs: int, seed: int, batch_size: int = 16) -> Tensor:
    """Return the total index of a factor on each concept. Each active one costs `designs` passes."""
    active = codes.flatten(1).any(1)
    indices = codes.new_zeros(len(codes))
    # Decoding only the active concepts is several times quicker.
    directions = torch.eye(len(codes)).to(codes) if model.dictionary is None else model.dictionary.decoder
    directions = directions[active]
    strengths = codes[active].movedim(0, -1)

    def logits(masks: Tensor) -> Tensor:
        return model.back(((strengths * masks[:, None, None]) @ directions).movedim(-1, 1))

    def logit(masks: Tensor) -> Tensor:
        return in_batches(logits, masks.to(codes), batch_size)[:, target]

    if active.any():
        indices[active] = total_indices(logit, int(active.sum()), designs, seed)
    return indices
