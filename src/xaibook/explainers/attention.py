"""Maps read from a transformer's attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from xaibook.errors import InputError
from xaibook.explainers.gradients import require_gradient
from xaibook.explainers.method import Batch
from xaibook.models.anatomy import class_token_vit, find_target_layer, recording_attention
from xaibook.models.attention import Heads, plain_vit, read_heads, swin_blocks
from xaibook.models.probes import check_grid, once


def rollout(batch: Batch, *, blocks: int | None = None, pool: int | None = None) -> Tensor:
    r"""Return the class token's row of :math:`B_L \cdots B_1`, with :math:`B_l = (\bar A_l + I) / 2` and
    :math:`\bar A_l` block l's attention averaged over heads (Abnar and Zuidema, 2020). It ignores the target.

    Args:
        blocks: Keep only this many of the last blocks. With 1, the map is half the last block's attention.
        pool: Average the map down to this many cells a side before it is resized.
    """
    vit = class_token_vit(batch.model)
    tokens = once(batch.engine, find_target_layer, batch.model, batch.images)
    with recording_attention(vit) as matrices, torch.no_grad():
        batch.model(batch.images)
    _check_blocks(blocks, len(matrices))
    row = torch.zeros_like(matrices[0][:, 0, :1], dtype=batch.images.dtype)
    row[..., 0] = 1
    for attention in matrices[::-1][:blocks]:
        row = (row @ attention.to(row).mean(1) + row) / 2
    return batch.upsampled(tokens.as_grid(row.mT)[:, 0], pool)


def bicam(
    batch: Batch,
    *,
    temperature: float = 2.0,
    blocks: int | None = None,
    detach: bool = True,
    signed: bool = True,
) -> Tensor:
    r"""Return :math:`m_j = \sum_{l, h} \mathrm{softmax}(Z / T)_{0j}\ \partial f / \partial A_{0j}`, where
    head h of block l has the scores Z and the attention A, and token 0 is the class token (Su and Luo, 2026).

    A Swin has no class token, so as our own extension the sum there runs over every query of j's window.

    Args:
        temperature: T, above 0.
        blocks: How many of the last blocks are summed; by default, two thirds of them.
        detach: Pass no gradient through an attention to earlier blocks, as in the authors' code.
        signed: False puts each head's gradient through a ReLU, as in AG-CAM.
    """
    if not temperature:
        raise InputError("bicam's temperature must be above 0. The paper's is 2.")
    all_blocks = _heads(batch, detach)
    _check_blocks(blocks, len(all_blocks))
    grids = []
    for heads in all_blocks[-(blocks or round(2 * len(all_blocks) / 3)) :]:
        gradients = heads.gradients if signed else heads.gradients.relu()
        grids.append(heads.as_grid(((heads.scores / temperature).softmax(-1) * gradients).sum((1, 2))))
    return batch.upsampled(torch.stack([_resized(grid, grids[0]) for grid in grids]).sum(0))


def ag_cam(batch: Batch) -> Tensor:
    r"""Return :math:`m_j = \sum_{l, h} \mathrm{sigmoid}(Z_{0j})\ \mathrm{ReLU}(\partial f / \partial A_{0j})`
    over all blocks, with BiCAM's notation and its detach (Leem and Seo, 2024).
    """
    plain_vit(batch.model)
    grids = [
        heads.as_grid((heads.scores.sigmoid() * heads.gradients.relu()).sum((1, 2)))
        for heads in _heads(batch, detach=True)
    ]
    return batch.upsampled(torch.stack(grids).sum(0))


def _heads(batch: Batch, detach: bool) -> list[Heads]:
    swin = swin_blocks(batch.model)
    backbone: Any = batch.model.network if swin else plain_vit(batch.model)
    once(batch.engine, check_grid, batch.model, batch.images, (swin or backbone.blocks)[-1], backbone, True)
    require_gradient(batch)
    score = partial(batch.target_logit_sum, model=batch.model)
    return batch.shared(("heads", detach), lambda: read_heads(batch.model, batch.images, score, detach))


def _resized(grid: Tensor, finest: Tensor) -> Tensor:
    """Resize a later stage's coarser grid to the finest one's size, keeping its sum."""
    resized = interpolate(grid[:, None], finest.shape[1:], mode="bilinear")[:, 0]
    return resized * (grid.numel() / finest.numel())


def _check_blocks(blocks: int | None, depth: int) -> None:
    if blocks is not None and blocks > depth:
        raise InputError(f"This network has {depth} blocks, not {blocks}. Lower `blocks`.")
