"""A trained concept model's row for each test image: as it is, told its concepts, and in other views."""

from collections.abc import Sequence
from itertools import pairwise

import pandas as pd
import torch
from torch import Tensor

from xaibook.datasets.sample import Vocabulary
from xaibook.experiments.parts import batch_size
from xaibook.papers.ascent.batches import ConceptBatch, Feed
from xaibook.papers.ascent.heads import ConceptOutput, ConceptTargets
from xaibook.papers.ascent.measures import concept_error, concept_rates, patch_rates, steadiness
from xaibook.papers.ascent.views import View
from xaibook.seeding import derive_seed

VIEWS = {"rotation": View(degrees=20), "crop": View(zoom=1.25, shift=(0.125, 0.125)), "zoom": View(zoom=0.75)}
TOLD = (25, 50, 75, 100)  # the percentages of the concepts that an intervention corrects
MEASURES = [
    *("correct", "image_tpr", "image_fpr", "image_chance", "image_error"),
    *("tpr", "fpr", "chance", "misplaced", "error", "patch_tpr", "patch_fpr", "patch_chance", "patch_ideal"),
    *("added", "steadiness", *(f"told_{share}" for share in TOLD)),
]


@torch.no_grad()
def score_images(feed: Feed, viewed: int, seed: int, name: str = "plain") -> pd.DataFrame:
    """The view `name` is the images as they are. The first `viewed` also get `VIEWS`, and the view "blind",
    in which the encoder is shown a grey image and the backbone the real one."""
    model, frames = feed.model, []
    starts = sorted({*range(0, len(feed), batch_size()), min(viewed, len(feed)), len(feed)})
    for start, end in pairwise(starts):
        batch = feed.batch(range(start, end), [View()] * (end - start))
        added = model.added(batch.images, batch.tokens)
        fused = model.fusion.joined(batch.tokens, added)
        plain = model.read(fused)
        extra = {"added": added.flatten(1).norm(dim=1) / batch.tokens.flatten(1).norm(dim=1)}
        for share in TOLD:
            intervention = _told(batch, feed.vocabulary, share / 100, seed)
            extra[f"told_{share}"] = model.read(fused, intervention).logits.argmax(1) == batch.labels
        frames.append(_rows(name, batch, plain, extra))
        if start >= viewed:
            continue
        frames.append(_rows("blind", batch, model(torch.full_like(batch.images, 0.5), batch.tokens), {}))
        for title, view in VIEWS.items():
            moved = feed.batch(range(start, end), [view] * (end - start))
            reading = model(moved.images, moved.tokens)
            overlap = steadiness(plain.patches.cpu(), reading.patches.cpu(), batch.rows, moved.rows)
            frames.append(_rows(title, moved, reading, {"steadiness": overlap}))
    return pd.concat(frames, ignore_index=True).sort_values("view", kind="stable", ignore_index=True)


def _rows(view: str, batch: ConceptBatch, reading: ConceptOutput, extra: dict[str, Tensor]) -> pd.DataFrame:
    whole, patches = reading.image[:, None].cpu(), reading.patches.cpu()
    of_image, of_patches = batch.truth.image[:, None].cpu(), batch.truth.patches.cpu()
    found = extra | {"correct": reading.logits.argmax(1) == batch.labels}
    found |= {f"image_{name}": each for name, each in concept_rates(whole, of_image).items()}
    found |= {f"patch_{name}": each for name, each in patch_rates(patches, of_patches).items()}
    found |= concept_rates(patches, of_patches)
    found |= {"image_error": concept_error(whole, of_image), "error": concept_error(patches, of_patches)}
    values = pd.DataFrame({name: each.cpu().double().numpy() for name, each in found.items()})
    names = pd.DataFrame({"sample": batch.ids, "view": view})
    return names.join(values.reindex(columns=MEASURES).round(4))


def _told(batch: ConceptBatch, vocabulary: Vocabulary, share: float, seed: int) -> ConceptTargets:
    """The truth of each row, or of each group of a bottleneck's concepts, with probability `share`.

    An image's draws are its own, and are the same at every share.
    """
    truth, order = batch.truth, vocabulary.of_image + vocabulary.of_patches
    groups = _numbered([vocabulary.names[index].partition("::")[0] for index in order])
    sizes = [1, truth.patches.shape[1], len(order)]
    draws = [torch.Generator().manual_seed(derive_seed(seed, name, "intervention")) for name in batch.ids]
    chosen = torch.stack([torch.rand(sum(sizes), generator=each) < share for each in draws])
    whole, patches, by_group = chosen.to(truth.present.device).split(sizes, 1)
    known = truth.present.where(by_group[:, groups], torch.nan)
    return ConceptTargets(truth.image * whole, truth.patches * patches[..., None], known)


def _numbered(names: Sequence[str]) -> list[int]:
    return [names.index(name) for name in names]
