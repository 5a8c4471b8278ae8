"""How well attention over concepts matches the true ones. Each score is one number an image.

Attention and truth are (B, rows, concepts). Only the rows that hold a true concept are annotated, and an
image with none scores NaN.
"""

import torch
from torch import Tensor

from xaibook.papers.ascent.heads import normalised

CUT = 0.6  # above which ASCENT-ViT's figures mark a patch


def concept_error(attention: Tensor, truth: Tensor) -> Tensor:
    r"""Return :math:`\|A - T\|_F` over the annotated rows, where T's rows sum to 1 (Sinha et al., 2025)."""
    kept = truth.any(-1)
    error = ((attention - normalised(truth)).square().sum(-1) * kept).sum(1).sqrt()
    return error.where(kept.any(1), torch.nan)


def concept_rates(attention: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Score the concepts that rows name: with k true ones, a row names its k strongest, sharing ties.

    Returns:
        `tpr`, the share of true cells that are named; `fpr`, that of the annotated rows' false cells;
        `chance`, the TPR of random attention; and `misplaced`, the TPR if each annotated row had the
        attention of a row drawn at random from its image.
    """
    rates = []
    for rows, target in zip(attention, truth, strict=True):
        annotated = target.any(-1).nonzero()[:, 0]
        counts = target[annotated].sum(-1)
        # Every row's k-th largest value, for each annotated row's k.
        boundary = rows.sort(descending=True).values[:, counts.long() - 1].T[..., None]
        above = rows > boundary
        tied = rows == boundary
        share = (counts[:, None] - above.sum(-1)) / tied.sum(-1)
        named = above + tied * share[..., None]
        hits = (named * target[annotated, None]).sum(-1)
        true_hits = hits[range(len(annotated)), annotated].sum()
        true = counts.sum()
        chance = counts.square().sum() / max(rows.shape[1], 1)
        fpr = (true - true_hits) / (len(annotated) * rows.shape[1] - true)
        rates.append(torch.stack([true_hits / true, fpr, chance / true, hits.mean(1).sum() / true]))
    return dict(zip(("tpr", "fpr", "chance", "misplaced"), torch.stack(rates).T, strict=True))


def patch_rates(attention: Tensor, truth: Tensor) -> dict[str, Tensor]:
    """Score the patches that are marked: those in which one concept has over 0.6 of the attention.

    Returns:
        `tpr` and `fpr`, the shares of annotated and of other patches that are marked; `chance`, the share of
        all; and `ideal`, the TPR of attention that equals the truth, which marks no patch of two concepts.
    """
    marked = (attention > CUT).any(-1)
    kept = truth.any(-1)
    count = kept.sum(1).where(kept.any(1), torch.nan)
    return {
        "tpr": (marked & kept).sum(1) / count,
        "fpr": (marked & ~kept).sum(1) / (kept.shape[1] - count),
        "chance": marked.float().mean(1).where(kept.any(1), torch.nan),
        "ideal": (truth.sum(-1) == 1).sum(1) / count,
    }


def steadiness(before: Tensor, after: Tensor, rows_before: Tensor, rows_after: Tensor) -> Tensor:
    r"""Return the overlap :math:`\sum_c \min(A_c, A'_c)` of a part's attention in two views of an image.

    It is 1 minus the total variation, and is averaged over the parts. Their rows are (B, parts), with -1 for
    a hidden one.
    """
    seen = (rows_before >= 0) & (rows_after >= 0)
    images = torch.arange(len(before))[:, None]
    overlap = torch.minimum(before[images, rows_before], after[images, rows_after]).sum(-1)
    return (overlap * seen).sum(1) / seen.sum(1)
