"""`explain`: one verb for every method."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from xaibook.errors import InputError
from xaibook.explainers.batch import Batch
from xaibook.explainers.catalog import CONTROLS
from xaibook.explainers.inputs import check_classes, checked_images, checked_targets
from xaibook.explainers.method import as_method
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import Model, borrowed
from xaibook.seeding import fingerprint
from xaibook.settings import checked


def explain(
    model: ModelLike | None,
    images: Tensor,
    method: str | Callable[..., Any],
    targets: Tensor | Sequence[int] | int | None = None,
    *,
    seed: int = 0,
    ids: Sequence[str] | None = None,
    batch_size: int = 4,
    **settings: Any,
) -> Tensor:
    """One map for each image, as (N, H, W) on the CPU: unscaled, and summed over colours.

    Args:
        model: Anything that `load_model` takes. It is left as it was found. A control needs none.
        images: (N, C, H, W) floats in [0, 1].
        method: A name from `xaibook list`; a class of Captum or grad-cam; or a function of
            (model, images, targets) that returns maps.
        targets: The class to explain in each image; by default, the prediction.
        seed: With the sample's id, it fixes a method's random draws.
        ids: The samples' ids, to get the draws that `audit` uses. By default, a hash of each image.
        batch_size: The most inputs that go through the model at once. It does not change the maps.
        settings: The method's own, such as `steps=20` or `layer="layer3"`.
    """
    chosen = as_method(method, settings)
    checked("batch_size", batch_size, int)
    is_control = method in CONTROLS
    if model is None and not is_control:
        raise InputError(f"{chosen.name} needs a model. Only the controls do without: {', '.join(CONTROLS)}.")
    classifier = Model(nn.Identity()) if model is None or is_control else load_model(model)
    images = checked_images(images, classifier)
    if is_control and targets is None:
        targets = 0
    given = None if targets is None else checked_targets(targets, len(images))
    ids = [fingerprint(image) for image in images] if ids is None else [str(name) for name in ids]
    if len(ids) != len(images):
        raise InputError(f"There are {len(images)} images but {len(ids)} ids. Give one for each image.")

    maps = []
    with borrowed(classifier):
        if given is not None and not is_control:
            check_classes(given, classifier(classifier.place(images[:1])))
        for start in range(0, len(images), batch_size):
            part = slice(start, start + batch_size)
            inputs = classifier.place(images[part])
            classes = (
                classifier(inputs).argmax(1) if given is None else given[part].to(inputs.device, copy=True)
            )
            maps.append(chosen(Batch(classifier, inputs, classes, ids[part], seed, batch_size)))
    return torch.cat(maps)
