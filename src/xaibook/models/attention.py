"""The attention heads of a ViT or a Swin: their scores, and what the logit would gain by each weight."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from timm.layers import Attention
from timm.models.swin_transformer import SwinTransformerBlock, window_reverse
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from xaibook.errors import NotApplicable
from xaibook.models.anatomy import class_token_vit, patch_grid, unfuse_attention
from xaibook.models.model import Model


@dataclass(frozen=True)
class Heads:
    """One block, as (images or windows, heads, queries, keys). A ViT's only query is its class token."""

    scores: Tensor  # before the softmax
    gradients: Tensor  # of the logit, by each attention weight
    as_grid: Callable[[Tensor], Tensor]  # from one value for each key to (images, rows, columns)


def plain_vit(model: Model) -> Any:
    """Return the ViT inside `model`, if it classifies by its class token and has only textbook blocks."""
    vit = class_token_vit(model)
    textbook = all(
        type(block) is Block
        and type(block.attn) is Attention
        and isinstance(block.attn.norm, nn.Identity)
        and getattr(block.attn, "gate", None) is None
        for block in getattr(vit, "blocks", [None])
    )
    if not textbook or vit.global_pool != "token":
        raise NotApplicable(
            "This method needs a ViT with timm's plain blocks that classifies by its class token. "
            "Try attn_lrp or grad_cam."
        )
    return vit


def swin_blocks(model: Model) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, SwinTransformerBlock)]


def split_heads(tokens: Tensor, heads: int) -> Tensor:
    """Reshape (N, tokens, heads x d) to (N, heads, tokens, d)."""
    return tokens.unflatten(2, (heads, -1)).transpose(1, 2)


def read_heads(model: Model, images: Tensor, score: Callable[[Tensor], Tensor], detach: bool) -> list[Heads]:
    """Record each block's heads in one forward pass and one backward pass of `score(logits)`.

    With `detach`, no gradient passes through an attention to the blocks before it.
    """
    swin = swin_blocks(model)
    block_hooks: list[_AttentionHooks] = [_SwinHooks(block) for block in swin]
    if not swin:
        vit = plain_vit(model)
        grid = patch_grid(model, vit, images)
        block_hooks = [_ViTHooks(block, vit.num_prefix_tokens, grid) for block in vit.blocks]
    with ExitStack() as undo:
        for hooks in block_hooks:
            hooks.register(undo, detach)
        logits = model(images)
        # A checkpointed block runs again in the backward pass, and must meet the same hooks.
        outputs = [hooks.output for hooks in block_hooks]
        gradients = torch.autograd.grad(score(logits), outputs)
    return [hooks.heads(gradient) for hooks, gradient in zip(block_hooks, gradients, strict=True)]


class _AttentionHooks(ABC):
    """Forward hooks that record what one block's attention computes."""

    scores: Tensor
    values: Tensor
    output: Tensor  # the heads side by side, before the projection

    def __init__(self, block: Any) -> None:
        self.block = block
        self.attention = block.attn

    def register(self, undo: ExitStack, detach: bool) -> None:
        if detach:
            undo.enter_context(self.attention.qkv.register_forward_pre_hook(lambda _, x: x[0].detach()))
        undo.enter_context(self.attention.qkv.register_forward_hook(self._record_values))
        undo.enter_context(self.attention.proj.register_forward_pre_hook(self._record_output))

    def heads(self, gradient: Tensor) -> Heads:
        by_query = split_heads(gradient[:, : self.scores.shape[2]], self.attention.num_heads)
        dtype = torch.promote_types(gradient.dtype, torch.float32)  # bf16 is too coarse for the sums
        return Heads(self.scores.to(dtype), by_query.to(dtype) @ self.values.to(dtype).mT, self.as_grid)

    @abstractmethod
    def as_grid(self, keys: Tensor) -> Tensor: ...

    def _record_values(self, module: nn.Module, inputs: object, output: Tensor) -> None:
        self.values = split_heads(output.detach().chunk(3, 2)[2], self.attention.num_heads).clone()

    def _record_output(self, module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        # The weights are frozen, so the graph must start here.
        self.output = inputs[0] if inputs[0].requires_grad else inputs[0].detach().requires_grad_()
        return self.output


class _ViTHooks(_AttentionHooks):
    def __init__(self, block: Any, prefix: int, grid: tuple[int, int]) -> None:
        super().__init__(block)
        self.prefix = prefix
        self.grid = grid

    def as_grid(self, keys: Tensor) -> Tensor:
        return keys[:, self.prefix :].unflatten(1, self.grid)

    def _record_values(self, module: nn.Module, inputs: object, output: Tensor) -> None:
        super()._record_values(module, inputs, output)
        # One row of scores is cheap to compute again, and the pass keeps its fused kernel.
        queries, keys, _ = (split_heads(x, self.attention.num_heads) for x in output.detach().chunk(3, 2))
        query = self.attention.q_norm(queries[:, :, :1]) * self.attention.scale
        self.scores = query @ self.attention.k_norm(keys).mT


class _SwinHooks(_AttentionHooks):
    def register(self, undo: ExitStack, detach: bool) -> None:
        super().register(undo, detach)
        unfuse_attention(self.attention, undo)
        undo.enter_context(self.block.register_forward_pre_hook(self._record_size))
        undo.enter_context(self.attention.softmax.register_forward_pre_hook(self._record_scores))

    def as_grid(self, keys: Tensor) -> Tensor:
        window = self.block.window_size
        rows, columns = self.size
        padded = rows + -rows % window[0], columns + -columns % window[1]
        merged = window_reverse(keys.view(-1, *window, 1), window, *padded)[:, :rows, :columns, 0]
        return merged.roll(self.block.shift_size, (1, 2))

    def _record_size(self, module: nn.Module, inputs: tuple[Tensor]) -> None:
        self.size = inputs[0].shape[1:3]

    def _record_scores(self, module: nn.Module, inputs: tuple[Tensor]) -> None:
        self.scores = inputs[0].detach()
