"""Timings with no peer: one pass beside the device's fastest matrix product, and audits of two sizes."""

import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms.functional import to_pil_image

from xaibook.datasets.catalog import load_dataset
from xaibook.experiments.audit import audit
from xaibook.models.devices import fast_in_bf16, least_seconds
from xaibook.models.kernels import USUAL_BATCH, FastKernels
from xaibook.models.loading import load_model
from xaibook.models.model import Model, Precision, frozen_eval, make_engine

REPEATS = 2


def say(text: str) -> None:
    print(f"Timing {text}", file=sys.stderr)


def passes(name: str, model: Model, image: Tensor) -> list[dict[str, Any]]:
    """Time an image's forward pass and input gradient in each precision, and on a CPU on one thread too."""
    say("single passes")
    most = torch.get_num_threads()
    thread_counts = [most, 1] if image.device.type == "cpu" and most > 1 else [most]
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
    fused = make_engine(model, image, precision).fast
    for work in [forward] if emulated else flops:
        work(fused, images[:1])  # packs the weights
        sides = [partial(work, side, images) for side in ([fused, model] if precision == "fp32" else [fused])]
        before = peak_flops(device, precision)
        times = least_seconds(sides, device, 1 if emulated else REPEATS)
        ours, *loaded = (seconds / len(images) for seconds in times)
        peak = max(before, peak_flops(device, precision))  # on both sides, since a machine's speed drifts
        yield {
            "pass": work.__name__,
            "seconds": ours,
            "loaded_seconds": loaded[0] if loaded else None,
            "flops": flops[work],
            "peak_flops_per_second": peak,
            "share_of_peak": flops[work] / ours / peak,
        }


@torch.no_grad()
def forward(model: Model, images: Tensor) -> None:
    model(images)


def gradient(model: Model, images: Tensor) -> None:
    model(images.detach().requires_grad_())[:, 0].sum().backward()  # the weights are frozen


def _flops(work: Callable[[], None]) -> int:
    """Count those of matrix products and convolutions. The counter would miss the CPU's fused attention."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@torch.no_grad()
def peak_flops(device: torch.device, precision: Precision) -> float:
    """Measure the operations a second of a large matrix product, by the fastest kernel that we have."""
    rows, side = (512 * torch.get_num_threads(), 1024) if device.type == "cpu" else (8192, 4096)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    layer = nn.Linear(side, side, False, device)
    inputs = torch.rand(rows, side, device=device).to(dtype)
    kernels = FastKernels(layer)

    def rerouted() -> None:
        with kernels, torch.autocast(device.type, torch.bfloat16, precision == "bf16"):
            layer(inputs)

    plain = partial(nn.functional.linear, inputs, layer.weight.to(dtype))
    return 2 * rows * side**2 / min(least_seconds([rerouted, plain], device, 4))


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def scaling(model: str, device: str, counts: tuple[int, int]) -> Iterator[dict[str, float]]:
    """Measure the time and peak memory of audits from files on disk, each in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        for number, photo in zip(range(max(counts)), cycle(load_dataset("photos"))):
            to_pil_image(photo.image).save(Path(folder, f"{number}.jpg"))
        for count in counts:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                yield process.submit(_audit, model, device, folder, count).result()


def _audit(name: str, device: str, folder: str, count: int) -> dict[str, float]:
    methods = ["saliency", "input_x_gradient", "grad_cam", "grad_cam_pp", "random"]
    run = partial(audit, load_model(name, device=device), methods, "sparseness", cache=False, progress=False)
    run(folder, 1)  # imports and warms up
    started = time.perf_counter()
    run(folder, count)
    return {"images": count, "seconds": time.perf_counter() - started, "peak_megabytes": _peak_bytes() / 1e6}


def _peak_bytes() -> int:
    if sys.platform == "win32":
        import psutil  # IPython installs it

        return psutil.Process().memory_info().peak_wset
    # On Linux getrusage would report the parent's peak, which a new process inherits.
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    import resource  # Windows has none

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def help_seconds() -> float:
    """Time `xaibook --help`, as the median of five runs."""
    run = partial(
        subprocess.run, [sys.executable, "-m", "xaibook", "--help"], capture_output=True, check=True
    )
    return statistics.median(timeit.repeat(run, number=1, repeat=5))
