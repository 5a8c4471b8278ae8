"""Time each workload on both sides, and compare what the two computed."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from xaibook.bench import ours, peers
from xaibook.bench.peers import Inputs, Results
from xaibook.bench.scaling import help_seconds, scaling
from xaibook.datasets.catalog import load_dataset
from xaibook.experiments import provenance
from xaibook.models.anatomy import cam_readout
from xaibook.models.devices import hardware, synchronise
from xaibook.models.loading import load_model
from xaibook.models.model import Model

FORMAT_VERSION = 1
BATCH_SIZES = (1, 2, 4, 8, 16)
TOLERANCE = 0.02
REPEATS = 3  # of the two short workloads


@dataclass
class Timed:
    results: Results
    seconds: float
    in_passes: float


def measure(name: str, count: int, device: str, size: int = 224) -> dict[str, Any]:
    model, photos = load_model(name, device=device), list(load_dataset("photos", size=size)[:count])
    pixels = model.place(torch.stack([photo.image for photo in photos]))
    with torch.no_grad():
        targets = model(pixels).argmax(1)
    layer, ids = cam_readout(model, pixels).module, [photo.id for photo in photos]
    inputs = Inputs(model.network, layer, model.normalised(pixels), targets, ids)
    with warnings.catch_warnings(action="ignore"):  # the peers warn of many things that are meant here
        _say("the peers at each batch size")
        sizes = _best_batch_sizes(inputs)
        workloads = _workloads(inputs, sizes)
    return {
        "format_version": FORMAT_VERSION,
        "model": name,
        "images": count,
        "size": size,
        "hardware": hardware(pixels.device),
        "commit": provenance.commit(),
        "libraries": provenance.libraries() | {"quantus": version("quantus")},
        "peer_batch_sizes": {work.__name__: size for work, size in sizes.items()},
        "workloads": workloads,
        "scaling": scaling(name, device, (3 * count, 30 * count)),
        "help_seconds": help_seconds(),
    }


def _best_batch_sizes(inputs: Inputs) -> dict[Callable[..., Results], int]:
    """Each peer's fastest batch size in a short trial, up to as many inputs as it has."""
    count = len(inputs.ids)
    first = replace(inputs, images=inputs.images[:1], targets=inputs.targets[:1], ids=inputs.ids[:1])
    maps = torch.rand(count, *inputs.images.shape[-2:], generator=torch.Generator().manual_seed(0))
    trials: list[tuple[partial[Results], int]] = [
        (partial(peers.gradients, inputs), count),
        (partial(peers.integrated_gradients, first, passes=2 * count), 2 * count),
        (partial(peers.noise_tunnels, first, passes=count), count),
        (partial(peers.cams, inputs), count),
        (partial(peers.correlation, inputs, maps={"": maps}, passes=2), count),
        (partial(peers.deletion, inputs, maps=maps, passes=3), count),
    ]
    peers.cams(first, 1)  # warms up
    best = {}
    for trial, most in trials:
        sizes = [size for size in BATCH_SIZES if size <= most]
        best[trial.func] = min(
            sizes, key=lambda size: _once(partial(trial, size), inputs.images.device).seconds
        )
    return best


def _workloads(inputs: Inputs, sizes: dict[Callable[..., Results], int]) -> list[dict[str, Any]]:
    device = inputs.images.device

    def peer(work: Callable[..., Results], *more: Any) -> Callable[[], Results]:
        return partial(work, inputs, sizes[work], *more)

    _say("the two CAMs")
    our_cams = partial(ours.maps_and_scores, inputs, ["grad_cam", "grad_cam_pp"], scored=False)
    cams = _in_turns(peer(peers.cams), our_cams, device)

    _say("the seven methods and their Faithfulness Correlation")
    explained = [
        _once(peer(each), device)
        for each in (peers.gradients, peers.integrated_gradients, peers.noise_tunnels)
    ]
    maps = {name: each for timed in [*explained, cams[0]] for name, each in timed.results.items()}
    our_whole = _once(partial(ours.maps_and_scores, inputs, list(maps), scored=True), device)
    scores = _once(peer(peers.correlation, maps), device)
    our_scores = _once(partial(ours.correlation, inputs, maps), device)
    results = maps | {f"{name} score": each for name, each in scores.results.items()}
    whole = Timed(results, sum(each.seconds for each in [*explained, cams[0], scores]), 0)

    _say("deletion curves")
    ranked = maps["integrated_gradients"]  # it has no ties, which the two sides would break differently
    curves, our_curves = _in_turns(
        peer(peers.deletion, ranked), partial(ours.deletion, inputs, ranked, 20), device
    )
    # Our 21 points start at the intact image and Quantus's do not, so compare on its grid, untimed.
    our_curves.results = {"curves": ours.deletion(inputs, ranked, 21)["curves"][:, 1:]}
    return [
        _summary("Seven methods, then Faithfulness Correlation of all seven", 2.3, whole, our_whole),
        _summary("Faithfulness Correlation of seven maps", 8, scores, our_scores),
        _summary("Grad-CAM and Grad-CAM++", 3, *cams),
        _summary("A deletion curve of 21 points", 1.1, curves, our_curves),
    ]


def _summary(title: str, target: float, theirs: Timed, own: Timed) -> dict[str, Any]:
    gap = max(_difference(own.results[key], values) for key, values in theirs.results.items())
    return {
        "work": title,
        "peer_seconds": theirs.seconds,
        "our_seconds": own.seconds,
        "target": target,
        "share_in_passes": own.in_passes / own.seconds,
        "difference": gap,
        "agree": gap <= TOLERANCE,
    }


def _difference(found: Tensor, expected: Tensor) -> float:
    """The worst gap: between scores as they are, and between maps as a share of the peer's map."""
    if found.ndim < 3:
        return (found.nan_to_num(9) - expected.nan_to_num(9)).abs().max().item()
    found, expected = found.flatten(1), expected.flatten(1)
    if expected.min() == 0 and 0.99 < expected.max() <= 1:  # grad-cam scales each map from 0 to 1
        found = found - found.amin(1, keepdim=True)
        found = (found / found.amax(1, keepdim=True)).nan_to_num(0)
    return ((found - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(0).max().item()


def _in_turns(
    theirs: Callable[[], Results], own: Callable[[], Results], device: torch.device
) -> tuple[Timed, Timed]:
    """Each side's best run. They alternate, so that a slow spell of the machine falls on both."""
    runs = [(_once(theirs, device), _once(own, device)) for _ in range(REPEATS)]
    first, second = (min(side, key=lambda run: run.seconds) for side in zip(*runs, strict=True))
    return first, second


def _once(work: Callable[[], Results], device: torch.device) -> Timed:
    with _timing_passes(device) as passes:
        started = time.perf_counter()
        results = work()
        return Timed(results, time.perf_counter() - started, sum(passes))


@contextmanager
def _timing_passes(device: torch.device) -> Iterator[list[float]]:
    """The seconds of each of our forward and backward passes."""
    seconds: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments, **options)
            synchronise(device)
            seconds.append(time.perf_counter() - started)
            return result

        return call

    with (
        mock.patch.object(Model, "forward", timed(Model.forward)),
        mock.patch("torch.autograd.grad", timed(torch.autograd.grad)),
    ):
        yield seconds


def _say(text: str) -> None:
    print(f"Timing {text}", file=sys.stderr)
