"""A network's passes over a data set, for the studies."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from xaibook.datasets.sample import Dataset
from xaibook.experiments.context import Context
from xaibook.experiments.parts import in_parts, split
from xaibook.models.kernels import fast_kernels
from xaibook.store.snapshots import PartResult

Readout = Callable[[Any, Tensor], Tensor]  # from a model and images to a row for each image


def batches(data: Dataset, context: Context, size: int | None = None) -> Iterator[tuple[Tensor, list[Any]]]:
    """Yield images and their labels, by default in the context's batch size."""
    for samples in data.batches(size or context.batch_size):
        images = torch.stack([sample.image for sample in samples]).to(context.device)
        yield images.contiguous(memory_format=torch.channels_last), [sample.label for sample in samples]


@torch.no_grad()
def map_batches(
    function: Callable[[Tensor], Tensor], data: Dataset, context: Context, size: int | None = None
) -> tuple[Tensor, list[Any]]:
    """Return `function` of every image, on the CPU, and the labels."""
    parts = [(function(images).cpu(), labels) for images, labels in batches(data, context, size)]
    return torch.cat([values for values, _ in parts]), [label for _, labels in parts for label in labels]


def map_in_parts(
    label: str, readout: Readout, model: nn.Module, data: Dataset, context: Context, size: int | None = None
) -> tuple[Tensor, list[Any]]:
    """Do as `map_batches`, in parts that resume and that a cluster can share."""
    parts = in_parts(label, partial(_part, readout, size), model, [(part,) for part in split(data)], context)
    return torch.cat([part["values"] for part in parts]), [y for part in parts for y in part["labels"]]


def _part(
    readout: Readout, size: int | None, model: nn.Module, data: Dataset, context: Context
) -> PartResult:
    with fast_kernels(model):
        values, labels = map_batches(partial(readout, model), data, context, size)
    return {"values": values, "labels": labels}
