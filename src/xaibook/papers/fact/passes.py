"""A network's passes over a data set, for the studies."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from xaibook.datasets.sample import Dataset
from xaibook.experiments.parts import PartResult, batch_size, in_parts, split
from xaibook.models.kernels import fast_kernels

Readout = Callable[[Any, Tensor], Tensor]  # from a model and images to a row for each image


def batches(
    data: Dataset, device: torch.device, size: int | None = None
) -> Iterator[tuple[Tensor, list[Any]]]:
    """Yield images and their labels, by default in the running study's batch size."""
    for samples in data.batches(size or batch_size()):
        images = torch.stack([each.image for each in samples]).to(device)
        yield images.contiguous(memory_format=torch.channels_last), [each.label for each in samples]


@torch.no_grad()
def over(
    function: Callable[[Tensor], Tensor], data: Dataset, device: torch.device, size: int | None = None
) -> tuple[Tensor, list[Any]]:
    """Return `function` of every image, on the CPU, and the labels."""
    parts = [(function(images).cpu(), labels) for images, labels in batches(data, device, size)]
    return torch.cat([values for values, _ in parts]), [label for _, labels in parts for label in labels]


def over_in_parts(
    label: str,
    reading: Readout,
    model: nn.Module,
    data: Dataset,
    device: torch.device,
    size: int | None = None,
) -> tuple[Tensor, list[Any]]:
    """Do as `over`, in parts that resume and that a cluster can share."""
    parts = in_parts(label, partial(_part, reading, size), model, [(some,) for some in split(data)], device)
    return torch.cat([part["values"] for part in parts]), [each for part in parts for each in part["labels"]]


def _part(
    reading: Readout, size: int | None, model: nn.Module, data: Dataset, device: torch.device
) -> PartResult:
    with fast_kernels(model):
        values, labels = over(partial(reading, model), data, device, size)
    return {"values": values, "labels": labels}
