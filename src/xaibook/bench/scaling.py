"""Time and peak memory of an audit from files on disk, each in a process of its own."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Any

from torchvision.transforms.functional import to_pil_image

from xaibook.datasets.catalog import load_dataset
from xaibook.experiments.audit import audit
from xaibook.models.loading import load_model


def scaling(model: str, device: str, counts: tuple[int, int]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for number, photo in zip(range(max(counts)), cycle(load_dataset("photos"))):
            to_pil_image(photo.image).save(folder / f"{number}.jpg")
        runs = []
        for count in counts:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                runs.append(process.submit(_audit, model, device, folder, count).result())
        return runs


def _audit(name: str, device: str, folder: Path, count: int) -> dict[str, Any]:
    model = load_model(name, device=device)
    methods = ["saliency", "input_x_gradient", "grad_cam", "grad_cam_pp", "random"]
    audit(model, methods, "sparseness", folder, 1, cache=False, progress=False)  # imports and warms up
    started = time.perf_counter()
    audit(model, methods, "sparseness", folder, count, cache=False, progress=False)
    return {"images": count, "seconds": time.perf_counter() - started, "peak_megabytes": _peak_bytes() / 1e6}


def _peak_bytes() -> int:
    if sys.platform == "win32":
        import psutil  # IPython installs it

        return psutil.Process().memory_info().peak_wset
    # On Linux getrusage would report the parent's peak, which a new process inherits.
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    import resource  # Windows has none

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def help_seconds() -> float:
    """The median of five runs of `xaibook --help`."""
    times = []
    for _ in range(5):
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "xaibook", "--help"], capture_output=True, check=True)
        times.append(time.perf_counter() - started)
    return sorted(times)[2]
