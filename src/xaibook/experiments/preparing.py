"""A model and its images, made ready for each other: the input's shape, the outputs and the classes."""

import os
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from xaibook.datasets.catalog import load_dataset
from xaibook.datasets.folder import BadAnnotation
from xaibook.datasets.images import common_side, open_image
from xaibook.datasets.sample import Dataset, Sample
from xaibook.errors import InputError, describe
from xaibook.experiments.plan import as_dataset
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import Model, OutputKind, frozen_eval
from xaibook.models.outputs import for_images, read_outputs

USUAL_SIDE = 224
ImageShape = tuple[int, ...]


class Prepared(NamedTuple):
    model: Model  # gives logits
    dataset: Dataset
    notes: list[str]  # what was assumed about the model and the files
    shape: ImageShape  # of one image
    classes: int


def prepare(
    model: ModelLike,
    data: str | os.PathLike[str] | Sequence[Sample],
    *,
    weights: str | os.PathLike[str] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    size: int | Sequence[int] | None = None,
    outputs: OutputKind | None = None,
    device: str = "auto",
    **options: Any,
) -> Prepared:
    """Load a model, and read a folder at its size, in its channels and with its classes.

    The named keywords are `load_model`'s. The other `options` go to the folder's loader, unless they are
    None. A sequence of `Sample` is taken as it is.
    """
    options = {name: value for name, value in options.items() if value is not None}
    folder = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if folder and not folder.is_dir():
        raise InputError(f"There is no folder at {folder}. Name the folder that holds the images.")
    if not folder and options:
        raise InputError(f"Options such as {min(options)} are for a folder. A Sample carries its own.")
    loaded = load_model(model, weights=weights, device=device, mean=mean, std=std, size=size, outputs=outputs)
    if not folder:
        dataset = as_dataset(data)
        image = first_sample(dataset).image
        if size and image.shape[1:] != loaded.size:
            raise InputError("A size that resizes the images is for a folder. A Sample is taken as it is.")
        ready, shape, classes, notes = _first_that_fits(loaded, [tuple(image.shape)])
        assumed = () if image.min() < 0 else loaded.notes
        return Prepared(ready, dataset, [*assumed, *notes, *dataset.notes], shape, classes)
    stored = common_side(folder)
    shapes = _likely_shapes(loaded, stored, options.get("channels"))
    ready, shape, classes, notes = _first_that_fits(loaded, shapes)
    channels, height, width = shape
    fitted: dict[str, Any] = {
        "size": height if height == width else (height, width),
        "channels": channels,
        "classes": classes,
    }
    if ready.class_names and "classes" not in options:
        options = {"class_names": ready.class_names} | options
    dataset = load_dataset(folder, **fitted | options)
    _check_grid(loaded, folder / dataset.ids[0], (height, width))
    if stored and not size and 2 * stored <= min(height, width):
        notes.append(
            f"The images are enlarged from {stored} to {min(height, width)} pixels. If the model was trained "
            f"on them as they are, pass --size {stored}."
        )
    return Prepared(ready, dataset, [*loaded.notes, *notes, *dataset.notes], shape, classes)


def _check_grid(model: Model, file: Path, size: tuple[int, int]) -> None:
    """Refuse images that would fill another grid of a ViT's patches, since its weights fit both."""
    is_sure = model.size or model.name is None or model.class_names == "imagenet"
    if is_sure or getattr(model.network, "pos_embed", None) is None:
        return
    try:
        width, height = open_image(file, upright=True).size
    except Exception:  # its rows say why
        return
    if (height, width) != size and height * width == size[0] * size[1]:
        raise InputError(
            f"The weights fit the images as they are, and also a grid of another shape. Give the size that "
            f"the model was trained at: --size {height}x{width} or --size {size[0]}x{size[1]}."
        )


def first_sample(dataset: Dataset) -> Sample:
    """Read the first image that can be read, without its mask or boxes if those cannot."""
    for name in dataset.ids:
        try:
            return dataset.read(name)
        except BadAnnotation as error:
            return error.sample
        except Exception as error:
            reason = describe(error)
    raise InputError(f"No image in {dataset.name} can be read. The last says: {reason}")


def for_dataset(model: Model, dataset: Dataset) -> Model:
    """Read a model's outputs at the first shape of `dataset` that it takes, and warn of what was assumed."""
    if model.is_read and not model.notes:
        return model
    refusal = None
    for image in _one_of_each_shape(dataset):
        try:
            return for_images(model, image[None])
        except Exception as error:  # if the model takes no shape, its rows say why
            refusal = error if isinstance(error, InputError) else refusal
    if refusal:
        raise refusal
    return model


def _one_of_each_shape(dataset: Dataset) -> Iterator[torch.Tensor]:
    shapes = set()
    for name in dataset.ids:
        try:
            image = dataset.read(name).image
            is_new = image.ndim == 3 and image.is_floating_point() and image.shape not in shapes
        except Exception:  # its rows say why
            continue
        if is_new:
            shapes.add(image.shape)
            yield image


def _likely_shapes(model: Model, stored_side: int | None, channels: int | None) -> list[ImageShape]:
    """List the inputs to try, in order. `stored_side` is that of most of the images, if they are square."""
    convolutions = (layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d))
    counts = [channels] if channels else [next(convolutions, 3), 3, 1, 4]
    network: Any = model.network
    config = getattr(network, "pretrained_cfg", None) or {}
    usual = tuple(config.get("input_size", [USUAL_SIDE] * 2)[-2:])
    usual = getattr(getattr(network, "patch_embed", None), "img_size", None) or usual
    sizes = [(usual, usual) if isinstance(usual, int) else tuple(usual)]
    # A module says nothing of its size, but small square images were probably prepared for it.
    if model.name is None and stored_side and stored_side <= 512:
        sizes.insert(0, (stored_side, stored_side))
    shapes = [(count, *size) for size, count in product([model.size] if model.size else sizes, counts)]
    return list(dict.fromkeys(shapes))


def _first_that_fits(model: Model, shapes: Sequence[ImageShape]) -> tuple[Model, ImageShape, int, list[str]]:
    """Find the first of `shapes` that the model takes. Return it read, that shape, its classes and notes."""
    errors = []
    for shape in (shape for shape in shapes if len(model.mean) in (1, shape[0])):
        try:
            view, notes = read_outputs(model, shape)
            with frozen_eval(view), torch.no_grad():
                logits = view(view.place(torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))))
        except InputError:
            raise
        except Exception as error:
            errors.append(f"{' x '.join(map(str, shape))} ({describe(error)})")
            continue
        if not logits.isfinite().all():
            raise InputError("The model's output is not finite. Check its weights for NaN.")
        view.notes = ()  # `prepare` returns them, so that nothing need warn of them again
        return view, shape, logits.shape[1], notes
    if not errors:
        raise InputError(f"The mean has {len(model.mean)} values. Give one, or one for each channel.")
    raise InputError(
        f"The model fails on images of {errors[0]}. If it takes another size, give it as --size."
    )
