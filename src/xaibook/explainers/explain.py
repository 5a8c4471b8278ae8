"""`explain`: one verb for every method."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from xaibook.errors import InputError
from xaibook.explainers.batch import Batch, TargetsLike, checked_ids, checked_images, checked_targets
from xaibook.explainers.catalog import CONTROLS
from xaibook.explainers.method import MethodLike, as_method
from xaibook.models.devices import BatchLimit
from xaibook.models.engine import Precision, make_engine
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import Model, frozen_eval
from xaibook.settings import checked

# Making a fused copy takes about as long as it saves on this many passes.
WORTH_FUSING = 16


def explain(
    model: ModelLike | None,
    images: Tensor,
    method: MethodLike,
    targets: TargetsLike = None,
    *,
    seed: int = 0,
    ids: Sequence[str] | None = None,
    batch_size: int = 4,
    precision: Precision = "fp32",
    **settings: Any,
) -> Tensor:
    """Compute an attribution map for each image.

    Args:
        model: Anything that `load_model` takes. It is left unchanged. A control needs none.
        images: (N, C, H, W) floats in [0, 1].
        method: A name from `xaibook list`; a class of Captum or grad-cam; or a function of
            (model, images, targets) that returns maps.
        targets: The class to explain in each image; by default, the prediction.
        seed: With the sample's id, it fixes a method's random draws.
        ids: The samples' ids, to get the draws that `audit` uses. By default, a hash of each image.
        batch_size: The most inputs that go through the model at once. It does not change the maps, and it
            halves if memory runs out.
        precision: "bf16" runs the model in mixed precision, which does change them. Grad-CAM++, Occlusion,
            LIME and the relevance methods stay in fp32.
        settings: The method's own, such as `steps=20` or `layer="layer3"`.

    Returns:
        The maps, as (N, H, W) on the CPU: unscaled, and summed over colours.
    """
    explainer = as_method(method, settings)
    limit = BatchLimit(checked("batch_size", batch_size, int))
    checked("precision", precision, Precision)
    is_control = method in CONTROLS
    if model is None and not is_control:
        raise InputError(
            f"{explainer.name} needs a model. Only the controls do without: {', '.join(CONTROLS)}."
        )
    classifier = Model(nn.Identity()) if model is None or is_control else load_model(model)
    images = checked_images(images, classifier)
    candidates = checked_targets(targets, len(images))
    ids = checked_ids(ids, images)
    maps: list[Tensor] = []

    def next_batch() -> Tensor:
        part = slice(len(maps), len(maps) + limit.size)
        batch = Batch(engine, classifier.place(images[part]), candidates[part], ids[part], seed, limit)
        batch_maps = explainer(batch)
        if targets is not None and not is_control:
            _ = batch.targets  # checks that they exist, even for a method that ignores them
        return batch_maps

    with frozen_eval(classifier):
        many_passes = len(images) >= WORTH_FUSING or (isinstance(method, str) and explainer.costly)
        engine = make_engine(classifier, images, precision, fuse=many_passes)
        while len(maps) < len(images):
            maps.extend(limit.attempt(next_batch))
    return torch.stack(maps)
