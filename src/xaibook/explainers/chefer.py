"""Chefer's transformer attribution. Its rules hand relevance R from an operation's output to its inputs."""

from contextlib import ExitStack
from typing import Any

import torch
from timm.layers import Mlp
from torch import Tensor, nn
from torch.nn.functional import one_hot

from xaibook.errors import NotApplicable
from xaibook.explainers.gradients import require_gradient
from xaibook.explainers.method import Batch
from xaibook.models.anatomy import find_target_layer, recording_attention
from xaibook.models.attention import plain_vit, split_heads
from xaibook.models.probes import once

Activations = dict[nn.Module, tuple[Tensor, Tensor]]  # each layer's input and output


def chefer_lrp(batch: Batch) -> Tensor:
    r"""Return the class token's row of :math:`C_L \cdots C_1`, with
    :math:`C_l = I + \mathrm{mean}_h\, \mathrm{ReLU}(\partial f / \partial A \odot R_A)` and :math:`R_A` the
    relevance of block l's attention (Chefer, Gur and Wolf, 2021).

    A linear layer shares relevance among its positive contributions, each factor of a product gets half, and
    the two terms of a residual sum are rescaled to keep their total. Norms, activations and the softmax pass
    it on unchanged.
    """
    model = batch.engine.original  # the rules divide by activations, so they need full precision
    vit = plain_vit(model)
    one_head = isinstance(vit.head, nn.Linear) and not hasattr(vit, "head_dist")
    if not one_head or any(type(block.mlp) is not Mlp for block in vit.blocks):
        raise NotApplicable("Chefer's rules need one linear head and two-layer MLPs. Try attn_lrp.")
    tokens = once(batch.engine, find_target_layer, model, batch.images)
    require_gradient(batch)
    activations: Activations = {}

    def record(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        activations[module] = inputs[0].detach(), output.detach()

    with recording_attention(vit) as recorded, ExitStack() as hooks:
        for module in [vit.head, *(layer for block in vit.blocks for layer in _layers(block))]:
            hooks.enter_context(module.register_forward_hook(record))
        logits = model(batch.images.detach().requires_grad_())
        matrices = list(recorded)  # a checkpointed block runs again in the backward pass
        gradients = torch.autograd.grad(batch.target_logit_sum(logits, model), matrices)
    if vit.head not in activations or not _ranks_alike(activations[vit.head][1], logits):
        raise NotApplicable("Chefer's rules start at the ViT's own head, and this model's logits do not.")

    one_hot_targets = one_hot(torch.tensor(batch.targets), logits.shape[1]).to(logits)
    relevance = torch.zeros_like(activations[vit.blocks[-1].norm1][0])
    relevance[:, 0] = through_linear(vit.head, activations[vit.head][0], one_hot_targets)
    row = torch.zeros_like(relevance[..., :1]).mT
    row[..., 0] = 1
    for block, attention, gradient in reversed(list(zip(vit.blocks, matrices, gradients, strict=True))):
        relevance, of_attention = through_block(block, activations, attention.detach(), relevance)
        row = row + row @ (gradient * of_attention).relu().mean(1)
    return batch.upsampled(tokens.as_grid(row.mT)[:, 0])


def _ranks_alike(head: Tensor, logits: Tensor) -> bool:
    """Tell whether the logits are the head's outputs, but for a temperature or a softmax."""
    return head.shape == logits.shape and not (logits.gather(1, head.argsort(1)).diff() < 0).any()


def through_block(
    block: Any, activations: Activations, attention: Tensor, relevance: Tensor
) -> tuple[Tensor, Tensor]:
    """Propagate relevance to the block's input, and to its attention matrices."""
    skip, branch = through_sum(activations[block.norm2][0], activations[block.ls2][1], relevance)
    for layer in (block.mlp.fc2, block.mlp.fc1):
        branch = through_linear(layer, activations[layer][0], branch)
    skip, branch = through_sum(activations[block.norm1][0], activations[block.ls1][1], skip + branch)

    attn = block.attn
    queries, keys, values = (split_heads(x, attn.num_heads) for x in activations[attn.qkv][1].chunk(3, 2))
    branch = split_heads(through_linear(attn.proj, activations[attn.proj][0], branch), attn.num_heads)
    of_attention, of_values = through_product(attention, values, branch)
    of_queries, of_keys = through_product(attn.q_norm(queries), attn.k_norm(keys).mT, of_attention)
    branch = torch.cat([part.transpose(1, 2).flatten(2) for part in (of_queries, of_keys.mT, of_values)], 2)
    return skip + through_linear(attn.qkv, activations[attn.qkv][0], branch), of_attention


def through_linear(layer: nn.Linear, x: Tensor, relevance: Tensor) -> Tensor:
    """Share relevance among the contributions whose input and weight have one sign. The bias gets none."""
    pairs = [(x.clamp(min=0), layer.weight.clamp(min=0)), (x.clamp(max=0), layer.weight.clamp(max=0))]
    shares = _divided(relevance, sum(part @ weight.T for part, weight in pairs))
    return sum(part * (shares @ weight) for part, weight in pairs)  # type: ignore[return-value]


def through_product(left: Tensor, right: Tensor, relevance: Tensor) -> tuple[Tensor, Tensor]:
    shares = _divided(relevance, left @ right) / 2
    return left * (shares @ right.mT), right * (left.mT @ shares)


def through_sum(first: Tensor, second: Tensor, relevance: Tensor) -> tuple[Tensor, Tensor]:
    """Split relevance between two terms, rescaled: totals of opposite signs could grow without bound."""
    parts = torch.stack([first, second]) * _divided(relevance, first + second)
    totals = parts.sum((2, 3), keepdim=True)
    parts = parts * _divided(totals.sign() * relevance.sum((1, 2), keepdim=True), totals.abs().sum(0))
    return parts[0], parts[1]


def _divided(numerator: Tensor, denominator: Any) -> Tensor:
    return torch.where(denominator == 0, 0, numerator / denominator)


def _layers(block: Any) -> list[nn.Module]:
    norms_and_branches = [block.norm1, block.ls1, block.norm2, block.ls2]
    return [*norms_and_branches, block.attn.qkv, block.attn.proj, block.mlp.fc1, block.mlp.fc2]
