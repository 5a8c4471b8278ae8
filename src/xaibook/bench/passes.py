"""The time of one pass, and how close it comes to the device's fastest matrix product."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from xaibook.models.devices import fast_in_bf16, synchronise
from xaibook.models.engine import Precision, make_engine
from xaibook.models.kernels import FastKernels
from xaibook.models.model import Model, frozen_eval
from xaibook.models.packed import USUAL_BATCH

REPEATS = 2


def passes(name: str, model: Model, image: Tensor, thread_counts: Sequence[int]) -> list[dict[str, Any]]:
    """Time a model's forward pass and its input gradient, as loaded and as tuned.

    Args:
        name: The model's name in the result.
        model: It is left as it was found.
        image: (C, H, W), on the model's device.
        thread_counts: Each gets its own rows.

    Returns:
        A row for each number of threads, precision and pass, with the seconds and operations for one image.
    """
    rows = []
    with frozen_eval(model):
        flops = {work: _flops(partial(work, model, image[None])) for work in (forward, gradient)}
        for count in thread_counts:
            with threads(count):
                for precision in ("fp32", "bf16"):
                    timed = _timed(model, image, precision, flops)
                    rows += [{"model": name, "threads": count, "precision": precision} | row for row in timed]
    return rows


def _timed(
    model: Model, image: Tensor, precision: Precision, flops: dict[Callable[..., None], int]
) -> Iterator[dict[str, Any]]:
    device = image.device
    # Where bf16 is emulated, one gradient can take a minute. One image's forward pass shows the loss.
    emulated = precision == "bf16" and not fast_in_bf16(device)
    images = image.repeat(1 if emulated else USUAL_BATCH, 1, 1, 1)
    tuned = make_engine(model, image, precision).fast
    for work in [forward] if emulated else flops:
        work(tuned, images[:1])  # packs the weights
        sides = [
            partial(work, tuned, images),
            *([partial(work, model, images)] if precision == "fp32" else []),
        ]
        before = peak_flops(device, precision)
        own, *loaded = (each / len(images) for each in _best(sides, device, 1 if emulated else REPEATS))
        peak = max(before, peak_flops(device, precision))  # on both sides, since a machine's speed drifts
        yield {
            "pass": work.__name__,
            "seconds": own,
            "loaded_seconds": loaded[0] if loaded else None,
            "flops": flops[work],
            "peak_flops_per_second": peak,
            "share_of_peak": flops[work] / own / peak,
        }


@torch.no_grad()
def forward(model: Model, images: Tensor) -> None:
    model(images)


def gradient(model: Model, images: Tensor) -> None:
    model(images.detach().requires_grad_())[:, 0].sum().backward()  # the weights are frozen


def _flops(work: Callable[[], None]) -> int:
    """Those of matrix products and convolutions. The counter would miss the CPU's fused attention."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@torch.no_grad()
def peak_flops(device: torch.device, precision: Precision) -> float:
    """Measure the operations a second of a large matrix product, by the fastest kernel that we have."""
    rows, side = (512 * torch.get_num_threads(), 1024) if device.type == "cpu" else (8192, 4096)
    layer, inputs = nn.Linear(side, side, False, device), torch.rand(rows, side, device=device)
    kernels, mixed = FastKernels(layer), precision == "bf16"
    weight, inputs = (each.to(torch.bfloat16 if mixed else torch.float32) for each in (layer.weight, inputs))

    def rerouted() -> None:
        with kernels, torch.autocast(device.type, torch.bfloat16, mixed):
            layer(inputs)

    seconds = _best([rerouted, partial(nn.functional.linear, inputs, weight)], device, 4)
    return 2 * rows * side**2 / min(seconds)


def _best(sides: Sequence[Callable[[], Any]], device: torch.device, repeats: int) -> list[float]:
    """Each side's least time. They take turns, so that a slow spell of the machine falls on all."""

    def seconds(work: Callable[[], Any]) -> float:
        synchronise(device)
        started = time.perf_counter()
        work()
        synchronise(device)
        return time.perf_counter() - started

    return [min(side) for side in zip(*([*map(seconds, sides)] for _ in range(repeats)), strict=True)]


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Run torch on `count` threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
