"""How well attention over concepts matches the true ones, and the row of those scores for each test image.

Attention and truth are (B, rows, concepts). Only the rows that hold a true concept are annotated, and an
image with none scores NaN.
"""

from itertools import pairwise

import pandas as pd
import torch
from torch import Tensor

from xaibook.datasets.sample import Vocabulary
from xaibook.papers.ascent.batches import ConceptBatch, Feed, View
from xaibook.papers.ascent.heads import ConceptOutput, ConceptTargets, normalised
from xaibook.seeding import derive_seed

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
        boundary = rows.topk(int(max(counts.tolist(), default=0))).values[:, counts.long() - 1].T[..., None]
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


def concept_tpr(output: ConceptOutput, truth: ConceptTargets) -> Tensor:
    """Return each image's TPR of its spatial concepts or, if the model has none, of its global ones."""
    if output.patches.shape[-1]:
        return concept_rates(output.patches.cpu(), truth.patches.cpu())["tpr"]
    return concept_rates(output.image[:, None].cpu(), truth.image[:, None].cpu())["tpr"]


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


VIEWS = {"rotation": View(degrees=20), "crop": View(zoom=1.25, shift=(0.125, 0.125)), "zoom": View(zoom=0.75)}
INTERVENTIONS = (25, 50, 75, 100)  # the percentages of the concepts that an intervention corrects
MEASURES = [
    *("correct", "image_tpr", "image_fpr", "image_chance", "image_error"),
    *("tpr", "fpr", "chance", "misplaced", "error", "patch_tpr", "patch_fpr", "patch_chance", "patch_ideal"),
    *("added", "steadiness", *(f"told_{share}" for share in INTERVENTIONS)),
]


@torch.no_grad()
def score_images(
    feed: Feed, viewed: int, seed: int, batch_size: int = 16, name: str = "plain"
) -> pd.DataFrame:
    """Score the images as they are, as the view `name`.

    The first `viewed` also get `VIEWS`, and the view "blind", in which the pyramid's encoder is shown a grey
    image and the backbone the real one.
    """
    model = feed.model
    frames = []
    starts = sorted({*range(0, len(feed), batch_size), min(viewed, len(feed)), len(feed)})
    for start, end in pairwise(starts):
        batch = feed.batch(range(start, end), [View()] * (end - start))
        added = model.added(batch.images, batch.tokens)
        fused = model.fusion.joined(batch.tokens, added)
        plain = model.read(fused)
        extra = {"added": added.flatten(1).norm(dim=1) / batch.tokens.flatten(1).norm(dim=1)}
        for share in INTERVENTIONS:
            intervention = _intervention(batch, feed.vocabulary, share / 100, seed)
            extra[f"told_{share}"] = model.read(fused, intervention).logits.argmax(1) == batch.labels
        frames.append(_rows(name, batch, plain, extra))
        if start >= viewed:
            continue
        frames.append(_rows("blind", batch, model(torch.full_like(batch.images, 0.5), batch.tokens), {}))
        for title, view in VIEWS.items():
            moved = feed.batch(range(start, end), [view] * (end - start))
            output = model(moved.images, moved.tokens)
            overlap = steadiness(plain.patches.cpu(), output.patches.cpu(), batch.rows, moved.rows)
            frames.append(_rows(title, moved, output, {"steadiness": overlap}))
    return pd.concat(frames, ignore_index=True).sort_values("view", kind="stable", ignore_index=True)


def _rows(view: str, batch: ConceptBatch, output: ConceptOutput, extra: dict[str, Tensor]) -> pd.DataFrame:
    image = output.image[:, None].cpu()
    true_image = batch.truth.image[:, None].cpu()
    patches = output.patches.cpu()
    true_patches = batch.truth.patches.cpu()
    measures = extra | {"correct": output.logits.argmax(1) == batch.labels}
    measures |= {f"image_{name}": rate for name, rate in concept_rates(image, true_image).items()}
    measures |= {f"patch_{name}": rate for name, rate in patch_rates(patches, true_patches).items()}
    measures |= concept_rates(patches, true_patches)
    measures |= {
        "image_error": concept_error(image, true_image),
        "error": concept_error(patches, true_patches),
    }
    values = pd.DataFrame({name: x.cpu().double().numpy() for name, x in measures.items()})
    names = pd.DataFrame({"sample": batch.ids, "view": view})
    return names.join(values.reindex(columns=MEASURES).round(4))


def _intervention(batch: ConceptBatch, vocabulary: Vocabulary, share: float, seed: int) -> ConceptTargets:
    """Reveal the ground truth of each row, or group of a bottleneck's concepts, with probability `share`.

    An image's draws are its own, and are the same at every share.
    """
    truth = batch.truth
    order = vocabulary.of_image + vocabulary.of_patches
    names = [vocabulary.names[index].partition("::")[0] for index in order]
    groups = [names.index(name) for name in names]
    sizes = [1, truth.patches.shape[1], len(order)]
    draws = [torch.Generator().manual_seed(derive_seed(seed, name, "intervention")) for name in batch.ids]
    chosen = torch.stack([torch.rand(sum(sizes), generator=draw) < share for draw in draws])
    image, patches, by_group = chosen.to(truth.present.device).split(sizes, 1)
    known = truth.present.where(by_group[:, groups], torch.nan)
    return ConceptTargets(truth.image * image, truth.patches * patches[..., None], known)
