"""Concept relevance propagation (Achtibat et al., 2023): a standard ResNet's channels, mapped by LRP."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from xaibook.errors import NotApplicable
from xaibook.explainers.relevance import constant_ratio, rerouted
from xaibook.models.model import Model
from xaibook.papers.fact.bcosify import conv_norm_pairs
from xaibook.papers.fact.traces import input_times_gradients


def _fused_stages(model: Model) -> nn.Sequential:
    """Copy a timm ResNet up to layer4, frozen, with its batch norms fused into the convolutions."""
    names = ["conv1", "bn1", "act1", "maxpool", "layer1", "layer2", "layer3", "layer4"]
    if not all(hasattr(model.network, name) for name in names):
        raise NotApplicable(f"CRP and CRAFT need a ResNet from timm, not {model.name}. Name one.")
    stages = nn.Sequential(*(copy.deepcopy(getattr(model.network, name)) for name in names)).eval()
    paths = {layer: path for path, layer in stages.named_modules()}
    for conv, norm in list(conv_norm_pairs(stages)):
        stages.set_submodule(paths[conv], fuse_conv_bn_eval(conv, norm))
        stages.set_submodule(paths[norm], nn.Identity())
    return stages.requires_grad_(False)


class Crp:
    r"""Concept relevance propagation (Achtibat et al., 2023): a standard ResNet's channels, mapped by LRP.

    Relevance starts at one channel's activations in layer4. A convolution shares it by the
    :math:`z^+` rule, :math:`R_i = \sum_j x_i w^+_{ij} R_j / (\sum_i x_i w^+_{ij} + b^+_j)`, and a skip in
    proportion to its two parts. The first convolution spreads it evenly over each patch.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.stages = _fused_stages(model)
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
