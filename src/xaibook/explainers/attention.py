"""Maps read from a ViT's attention."""

import torch
from torch import Tensor

from xaibook.errors import InputError
from xaibook.explainers.batch import Batch
from xaibook.models.anatomy import class_token_vit, recording_attention, token_grid


def rollout(batch: Batch, *, blocks: int | None = None, pool: int | None = None) -> Tensor:
    r"""The class token's row of :math:`B_L \cdots B_1`, with :math:`B_l = (\bar A_l + I) / 2` and
    :math:`\bar A_l` block l's attention averaged over heads (Abnar and Zuidema, 2020).

    It ignores the target. `blocks` keeps only that many of the last blocks; with 1, the map is half the last
    block's attention from the class token.
    """
    vit = class_token_vit(batch.model)
    if blocks is not None and blocks > len(vit.blocks):
        raise InputError(f"This ViT has {len(vit.blocks)} blocks, not {blocks}. Lower `blocks`.")
    with recording_attention(vit) as matrices, torch.no_grad():
        batch.model(batch.images)
    row = torch.zeros_like(matrices[0][:, 0, :1], dtype=batch.images.dtype)
    row[..., 0] = 1
    for attention in matrices[::-1][:blocks]:
        row = (row @ attention.to(row).mean(1) + row) / 2
    patches = row[:, 0, vit.num_prefix_tokens :]
    return batch.upsampled(patches.unflatten(1, token_grid(vit, batch.images)), pool)
