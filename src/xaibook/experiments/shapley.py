"""`train_shapley`: give a reader's own ViT the explainer that `vit_shapley` needs."""

import copy
from typing import Any

import torch

from xaibook import settings
from xaibook.datasets.sample import Dataset
from xaibook.errors import InputError
from xaibook.experiments import training
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import Model
from xaibook.models.shapley import VALIDATED, ShapleyViT, fit_shapley
from xaibook.seeding import derive_seed, global_seed
from xaibook.store.snapshots import Snapshots


@torch.inference_mode(False)
def train_shapley(
    model: ModelLike,
    data: Dataset,
    *,
    seed: int = 0,
    device: str = "auto",
    progress: bool = True,
    **recipe: Any,
) -> Model:
    """A copy of a ViT that the method `vit_shapley` can explain. Its logits are unchanged.

    The same call goes on from the cache, and once finished only reads it.

    Args:
        model: A ViT, as `load_model` takes it.
        data: From `load_dataset`. It needs no labels. The first tenth, or 256 images, validates.
        seed: It fixes every draw.
        device: Where a model given by name trains. A module trains where it is.
        progress: Show progress bars.
        recipe: `epochs`, `steps`, `batch`, `pairs`, `optimiser` and `rate`, as the manual's page on training
            lists.
    """
    recipe = settings.changed("train_shapley", fit_shapley, recipe)
    seed = settings.checked("seed", seed, settings.Seed)
    if not isinstance(data, Dataset) or len(data) < 2:
        raise InputError("train_shapley needs a data set of two images or more. Get one from load_dataset.")
    copied = copy.deepcopy(load_model(model, device=device))
    with global_seed(derive_seed(seed, "explainer", "weights")):
        copied.network = ShapleyViT(copied.network).to(next(copied.parameters()))
    held = min(VALIDATED, max(1, len(data) // 10))
    key = copied.fingerprint(), data.ids, data[:held].fingerprint(), sorted(recipe.items()), seed
    version = () if training.VERSION == 1 else (training.VERSION,)  # the first version's keys lack it
    # A released key leaves the training images out, so it serves only the images that it is first seen with.
    images, first_seen = data.fingerprint(), Snapshots("images of ViT-Shapley", *key)
    if (stored := first_seen.latest()) is None:
        first_seen.save(*(stored := (0, {"images": images})))
    others = () if stored[1]["images"] == images else (images,)
    checkpoints = lambda stage: Snapshots(stage, *key, *version, *others)  # noqa: E731
    fit_shapley(copied, data[held:], data[:held], checkpoints, seed, progress, **recipe)
    copied.name = copied.name and f"{copied.name} with ViT-Shapley"
    return copied.eval()
