"""How well attention over concepts matches the true ones. Each score is one number an image.

Attention and truth are (B, rows, concepts). Only the rows that hold a true concept are annotated, and an
image with none scores NaN.
"""

import torch
from torch import Tensor

from xaibook.papers.ascent.heads import normalised

CUT = 0.6  # above which ASCENT-ViT's figures mark a patch


def concept_error(attention: Tensor, truth: Tensor) -> Tensor:
    r""":math:`\|A - T\|_F` over the annotated rows, where each row of T sums to 1 (Sinha et al., 2025)."""
    kept = truth.any(-1)
    error = ((attention - normalised(truth)).square().sum(-1) * kept).sum(1).sqrt()
    return error.where(kept.any(1), torch.nan)


def concept_rates(attention: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """A row with k true concepts names the k that it attends to most. Ties at the boundary are shared.

    Returns:
        `tpr`, the share of true cells that are named; `fpr`, that of the annotated rows' false cells;
        `chance`, the TPR of random attention; and `misplaced`, the TPR if each annotated row had the
        attention of a row drawn at random from its image.
    """
    rates = []
    for rows, wanted in zip(attention, truth, strict=True):
        ordered, annotated = rows.sort(descending=True).values, wanted.any(-1).nonzero()[:, 0]
        counts = wanted[annotated].sum(-1)
        boundary = ordered[:, counts.long() - 1].T[..., None]  # for each annotated row's k, in every row
        above, tied = rows > boundary, rows == boundary
        share = (counts[:, None] - above.sum(-1)) / tied.sum(-1)
        named = above + tied * share[..., None]
        hits = (named * wanted[annotated, None]).sum(-1)
        own, true, cells = hits[range(len(annotated)), annotated].sum(), counts.sum(), rows.shape[1]
        chance = counts.square().sum() / max(cells, 1)
        false_rate = (true - own) / (len(annotated) * cells - true)
        rates.append(torch.stack([own / true, false_rate, chance / true, hits.mean(1).sum() / true]))
    return dict(zip(("tpr", "fpr", "chance", "misplaced"), torch.stack(rates).T, strict=True))


def patch_rates(attention: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """A patch is marked if one concept has over 0.6 of its attention.

    Returns:
        `tpr` and `fpr`, the shares of annotated and of other patches that are marked; `chance`, the share of
        all; and `ideal`, the TPR of attention that equals the truth, which marks no patch of two concepts.
    """
    marked, kept = (attention > CUT).any(-1), truth.any(-1)
    count = kept.sum(1).where(kept.any(1), torch.nan)
    return {
        "tpr": (marked & kept).sum(1) / count,
        "fpr": (marked & ~kept).sum(1) / (kept.shape[1] - count),
        "chance": marked.float().mean(1).where(kept.any(1), torch.nan),
        "ideal": (truth.sum(-1) == 1).sum(1) / count,
    }


def steadiness(before: Tensor, after: Tensor, rows_before: Tensor, rows_after: Tensor) -> Tensor:
    r"""The overlap :math:`\sum_c \min(A_c, A'_c)` of the attention on one part in two views of an image.

    It is 1 minus the total variation, and is averaged over the parts. Their rows are (B, parts), with -1 for
    a hidden one.
    """
    seen, images = (rows_before >= 0) & (rows_after >= 0), torch.arange(len(before))[:, None]
    overlap = torch.minimum(before[images, rows_before], after[images, rows_after]).sum(-1)
    return (overlap * seen).sum(1) / seen.sum(1)
