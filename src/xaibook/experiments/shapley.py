"""`train_shapley`: give a reader's own ViT the explainer that `vit_shapley` needs."""

import copy
from typing import Any

import torch

from xaibook import settings
from xaibook.datasets.sample import Dataset
from xaibook.errors import InputError
from xaibook.experiments import training
from xaibook.experiments.shapley_fitting import VALIDATED, fit_shapley
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import Model
from xaibook.models.vit_shapley import ShapleyViT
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
    """Train an explainer for a ViT, and return a copy of the ViT that the method `vit_shapley` can explain.

    The same call resumes from the cache, and once finished only reads it.

    Args:
        model: A ViT, as `load_model` takes it.
        data: From `load_dataset`. It needs no labels. The first tenth, or 256 images, validates.
        seed: It fixes every draw.
        device: Where a model given by name trains. A module trains where it is.
        progress: Show progress bars.
        recipe: `epochs`, `steps`, `batch`, `pairs`, `optimiser` and `rate`, as the manual's page on training
            lists.

    Returns:
        The copy, whose logits are unchanged.
    """
    recipe = settings.changed("train_shapley", fit_shapley, recipe)
    seed = settings.checked("seed", seed, settings.Seed)
    if not isinstance(data, Dataset) or len(data) < 2:
        raise InputError("train_shapley needs a data set of two images or more. Get one from load_dataset.")
    copied = copy.deepcopy(load_model(model, device=device))
    with global_seed(derive_seed(seed, "explainer", "weights")):
        copied.network = ShapleyViT(copied.network).to(next(copied.parameters()))
    split_at = min(VALIDATED, max(1, len(data) // 10))
    val_set = data[:split_at]
    key: tuple[object, ...] = (
        copied.fingerprint(),
        data.ids,
        val_set.fingerprint(),
        sorted(recipe.items()),
        seed,
    )
    key += _key_extension(key, data.fingerprint())
    fit_shapley(
        copied, data[split_at:], val_set, lambda stage: Snapshots(stage, *key), seed, progress, **recipe
    )
    copied.name = copied.name and f"{copied.name} with ViT-Shapley"
    return copied.eval()


def _key_extension(key: tuple[object, ...], images: str) -> tuple[object, ...]:
    """Add what the first release's key lacks, unless the cache under that key is still right.

    That key has no version, and leaves the training images out. So it serves the images that it first met.
    """
    first_met = Snapshots("images of ViT-Shapley", *key)
    if (stored := first_met.latest()) is None:
        stored = 0, {"images": images}
        first_met.save(*stored)
    version = () if training.VERSION == 1 else (training.VERSION,)
    return version if stored[1]["images"] == images else (*version, images)
