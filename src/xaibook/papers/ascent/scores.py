"""A trained concept model's row for each test image: as it is, under interventions, and in other views."""

from itertools import pairwise

import pandas as pd
import torch
from torch import Tensor

from xaibook.datasets.sample import Vocabulary
from xaibook.papers.ascent.batches import ConceptBatch, Feed
from xaibook.papers.ascent.heads import ConceptOutput, ConceptTargets
from xaibook.papers.ascent.measures import concept_error, concept_rates, patch_rates, steadiness
from xaibook.papers.ascent.views import View
from xaibook.seeding import derive_seed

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
