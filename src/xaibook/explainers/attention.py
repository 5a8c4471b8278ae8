"""Maps read from a ViT's attention."""

import torch
from torch import Tensor

from xaibook.explainers.batch import Batch
from xaibook.models.anatomy import class_token_vit, recording_attention, token_grid


def rollout(batch: Batch) -> Tensor:
    r"""The class token's row of :math:`B_L \cdots B_1`, with :math:`B_l = (\bar A_l + I) / 2` and
    :math:`\bar A_l` block l's attention averaged over heads (Abnar and Zuidema, 2020).

    It ignores the target.
    """
    vit = class_token_vit(batch.model)
    with recording_attention(vit) as matrices, torch.no_grad():
        batch.model(batch.images)
    row = torch.zeros_like(matrices[0][:, 0, :1], dtype=batch.images.dtype)
    row[..., 0] = 1
    for attention in reversed(matrices):
        row = (row @ attention.to(row).mean(1) + row) / 2
    patches = row[:, 0, vit.num_prefix_tokens :]
    return batch.upsampled(patches.unflatten(1, token_grid(vit, batch.images)))
