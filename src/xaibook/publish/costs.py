"""How long a run will take here and how much memory, from measured runs and a short timing of this machine.

`python -m xaibook.publish.costs` measures the runs again, into data/results/costs.json.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil  # IPython installs it
import timm
import torch

from xaibook import paths
from xaibook.models.devices import choose_device, hardware, least_seconds
from xaibook.publish.notebooks import Notebook, chapters, find_chapter
from xaibook.publish.parameters import Parameters
from xaibook.report.display import duration
from xaibook.report.tables import table
from xaibook.store.recording import compute_minutes, read_manifest

_FILE = "costs.json"
# Recorded chapters that are short enough to run again, which ties the recordings' times to the timing.
# One gains from more threads, and the other, with its small networks, hardly does.
_ANCHORS = ("primer", "metrics")


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def pass_seconds(device: torch.device) -> float:
    """Time a gradient pass through a small CNN and a small ViT at random weights: the best of four."""
    images = torch.rand(4, 3, 224, 224, device=device, requires_grad=True)

    def seconds(name: str) -> float:
        network = timm.create_model(name).eval().requires_grad_(False).to(device)
        return least_seconds([lambda: torch.autograd.grad(network(images).sum(), images)], device, 4)[0]

    return seconds("resnet18") + seconds("vit_tiny_patch16_224")


def estimate(notebook: Notebook, parameters: Parameters, speed: float) -> Cost | None:
    """Estimate a run from an empty cache where `pass_seconds` is `speed`. None if it was never measured."""
    stored = _stored()
    if (quick := stored["quick"].get(notebook.name)) is None:
        return None
    needs = notebook.needs(parameters)
    measured = "quick" if parameters.profile == "quick" else "book"
    work = needs.work / notebook.needs(notebook.resolve({"profile": measured, "mode": "compute"})).work
    slower = speed / stored["pass_seconds"]
    # Starting up and drawing gain little from more cores or a GPU.
    seconds = quick["seconds"] * max(slower, 0.7)
    if parameters.profile == "quick":
        seconds *= (1 + work) / 2
    else:
        seconds += _recorded_seconds(notebook) * stored["per_recorded_second"] * slower * work
    return Cost(seconds, quick["gigabytes"] + needs.held_gigabytes)


def dry_run(name: str, given: Mapping[str, Any]) -> tuple[str, bool]:
    """Describe what a run needs and would cost on this machine, and say whether it could start."""
    notebook = find_chapter(name)
    parameters = notebook.resolve_computing(given)
    device = choose_device(parameters.device)
    items = list(notebook.needs(parameters).items())
    lines = [parameters.command(name), f"Device: {hardware(device)}", "Needs:" if items else "Needs nothing."]
    for item in items:
        lines += [f"  {item.kind:9}{item.name:44} {item.state}"]
        if item.fix:
            lines += [f"           {item.fix}"]
    if cost := estimate(notebook, parameters, pass_seconds(device)):
        lines += [f"Time: about {duration(cost.seconds)}, from an empty cache and without downloads"]
        lines += [f"Memory: about {cost.gigabytes:.1f} GB"]
        if parameters.profile == "paper" or parameters.changes or device.type != "cpu":
            lines += ["Both are scaled from other runs on a CPU, so take them as an order of magnitude."]
    missing = sum(bool(item.fix) for item in items)
    lines += [f"It cannot start: {missing} of its needs are not met." if missing else "It can start."]
    return "\n".join(lines), not missing


def costs_html() -> str:
    stored = _stored()
    rows = [
        [name, f"{run['seconds']:.0f}", f"{run['gigabytes']:.1f}"] for name, run in stored["quick"].items()
    ]
    return table(rows, ["Chapter", "Seconds", "Gigabytes"], f"On {stored['hardware']}.")._repr_html_()


def _stored() -> dict[str, Any]:
    return dict(json.loads((paths.results_dir() / _FILE).read_bytes()))


def _recorded_seconds(notebook: Notebook) -> float:
    if notebook.is_live():
        return 30  # own_model's training and audit
    return 60 * compute_minutes(read_manifest(paths.results_dir() / notebook.name))


def _measured(chapter: str, profile: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory(prefix="xaibook-") as folder:
        command = [sys.executable, "-m", "xaibook", "run", chapter, "--profile", profile, "--device", "cpu"]
        command.append("--no-page")
        environment = os.environ | {"XAIBOOK_CACHE": str(Path(folder) / "cache")}
        started = time.perf_counter()
        peak = 0
        run = psutil.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while run.poll() is None:
            try:
                peak = max(peak, sum(part.memory_info().rss for part in [run, *run.children(recursive=True)]))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.2)
        if run.returncode:
            raise subprocess.CalledProcessError(run.returncode, command)
    return {"seconds": round(time.perf_counter() - started, 1), "gigabytes": round(peak / 1e9, 2)}


def main() -> None:
    cpu = torch.device("cpu")
    costs: dict[str, Any] = {"hardware": hardware(cpu), "pass_seconds": pass_seconds(cpu)}
    costs["quick"] = {name: _measured(name, "quick") for name in chapters()}
    costs["book"] = {name: _measured(name, "book") for name in _ANCHORS}
    spent = {name: costs["book"][name]["seconds"] - costs["quick"][name]["seconds"] for name in _ANCHORS}
    ratios = [spent[name] / _recorded_seconds(chapters()[name]) for name in _ANCHORS]
    costs["per_recorded_second"] = statistics.geometric_mean(ratios)
    (paths.results_dir() / _FILE).write_text(json.dumps(costs, indent=2) + "\n", "utf-8")


if __name__ == "__main__":
    main()
