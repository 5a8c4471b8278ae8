"""Time each workload on both sides, and compare what the two computed."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from xaibook.bench import ours, peers
from xaibook.bench.passes import passes, threads
from xaibook.bench.peers import Inputs, Results
from xaibook.bench.scaling import help_seconds, scaling
from xaibook.datasets.catalog import load_dataset
from xaibook.models.anatomy import find_target_layer
from xaibook.models.devices import fast_in_bf16, hardware, synchronise
from xaibook.models.loading import load_model
from xaibook.models.model import Model
from xaibook.store import provenance

FORMAT_VERSION = 1
BATCH_SIZES = (1, 2, 4, 8, 16)
TOLERANCE = 0.02
REPEATS = 3  # of the two short workloads
# On fewer photos, a short workload would mostly time the tuning.
CAM_IMAGES, CURVE_IMAGES = 8, 4

CNN, VIT = "resnet50.a1_in1k", "google/vit-base-patch16-224"
WHOLE = "Seven methods, then Faithfulness Correlation of all seven"

Sizes = dict[Callable[..., Results], int]  # each peer's batch size
Summary = dict[str, Any]


@dataclass
class Timed:
    results: Results
    seconds: float
    in_passes: float


def measure(
    name: str, count: int, device: str, size: int = 224, *, also: str | None = None
) -> dict[str, Any]:
    """Run the benchmark.

    Args:
        name: The model that gets every workload.
        count: How many of the packaged photos it explains.
        device: As in `load_model`.
        size: The photos' side in pixels.
        also: A second model, which gets the main workloads on half as many photos.

    Returns:
        What `xaibook bench --json` prints. `workloads` holds the first model's fp32 times beside the peers.
    """
    model, pixels, inputs = _load(name, max(count, CAM_IMAGES), device, size)
    with warnings.catch_warnings(action="ignore"):  # the peers warn of many things that are meant here
        sizes = _best_batch_sizes(name, inputs, count)
        few = inputs.first(count)
        (whole, *more), maps, scores = _seven_methods(name, few, sizes)
        workloads = [
            whole,
            _correlation(name, few, maps, scores),
            _cams(name, inputs, sizes[peers.cams]),
            _deletion(name, few, maps, sizes[peers.deletion]),
        ]
        curves, timed = _beside_loaded(name, model, pixels[0], inputs)
        more += curves
        if also:
            half = (count + 1) // 2
            model, pixels, inputs = _load(also, half, device, size)
            more += _seven_methods(also, inputs, _best_batch_sizes(also, inputs, half))[0]
            curves, its_passes = _beside_loaded(also, model, pixels[0], inputs)
            more += curves
            timed += its_passes
    _say("audits of two sizes")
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
        "more_workloads": more,
        "native_bf16": fast_in_bf16(pixels.device),
        "passes": timed,
        "scaling": scaling(name, device, (3 * count, 30 * count)),
        "help_seconds": help_seconds(),
    }


def _load(name: str, count: int, device: str, size: int) -> tuple[Model, Tensor, Inputs]:
    model, photos = load_model(name, device=device), list(load_dataset("photos", size=size)[:count])
    pixels = model.place(torch.stack([photo.image for photo in photos]))
    with torch.no_grad():
        targets = model(pixels).argmax(1)
    readout, ids = find_target_layer(model, pixels), [photo.id for photo in photos]
    return model, pixels, Inputs(model.network, readout, model.normalised(pixels), targets, ids)


def _best_batch_sizes(name: str, every: Inputs, count: int) -> Sizes:
    """Each peer's fastest batch size in a short trial, up to as many inputs as it has."""
    _say(f"the peers at each batch size, on {name}")
    inputs, first, copies = every.first(count), every.first(1), max(4, count)
    maps = _random_maps(inputs)
    trials: list[tuple[partial[Results], int]] = [
        (partial(peers.gradients, inputs), count),
        (partial(peers.integrated_gradients, first, passes=copies), copies),
        (partial(peers.noise_tunnels, first, passes=copies), copies),
        (partial(peers.cams, every), len(every.ids)),
        (partial(peers.correlation, inputs, maps={"": maps}, passes=2), count),
        (partial(peers.deletion, inputs, maps=maps, passes=3), count),
    ]
    peers.cams(first, 1)  # warms up
    best = {}
    for trial, most in trials:
        sizes = [size for size in BATCH_SIZES if size <= most] or [1]
        if len(sizes) > 1:
            sizes.sort(key=lambda size: _once(partial(trial, size), inputs.images.device).seconds)
        best[trial.func] = sizes[0]
    return best


def _random_maps(inputs: Inputs) -> Tensor:
    return torch.rand(inputs.images[:, 0].shape, generator=torch.Generator().manual_seed(0))


def _seven_methods(name: str, inputs: Inputs, sizes: Sizes) -> tuple[list[Summary], Results, Timed]:
    """The whole workload in fp32, and in bf16 if the device has it; and the peers' maps and scores."""
    device = inputs.images.device

    def peer(work: Callable[..., Results], *more: Any) -> Timed:
        return _once(partial(work, inputs, sizes[work], *more), device)

    _say("the seven methods and their Faithfulness Correlation")
    explainers = peers.gradients, peers.integrated_gradients, peers.noise_tunnels, peers.cams
    explained = list(map(peer, explainers))
    maps = {method: each for timed in explained for method, each in timed.results.items()}
    our_whole = partial(ours.maps_and_scores, inputs, list(maps), scored=True)
    in_fp32 = _once(our_whole, device)
    scores = peer(peers.correlation, maps)
    results = maps | {f"{method} score": each for method, each in scores.results.items()}
    whole = Timed(results, sum(each.seconds for each in [*explained, scores]), 0)
    summaries = [_summary(WHOLE, name, inputs, 3.6 if name == VIT else 3.3, whole, in_fp32)]
    if fast_in_bf16(device):  # emulated, it would take hours
        mixed = _summary(WHOLE, name, inputs, 5.5, whole, _once(partial(our_whole, precision="bf16"), device))
        summaries.append(mixed | {"precision": "bf16", "agree": None})  # the peers stay in fp32
    return summaries, maps, scores


def _correlation(name: str, inputs: Inputs, maps: Results, theirs: Timed) -> Summary:
    own = _once(partial(ours.correlation, inputs, maps), inputs.images.device)
    return _summary("Faithfulness Correlation of seven maps", name, inputs, 8, theirs, own)


def _cams(name: str, inputs: Inputs, size: int) -> Summary:
    _say("the two CAMs")
    own = partial(ours.maps_and_scores, inputs, ["grad_cam", "grad_cam_pp"], scored=False)
    sides = _in_turns(partial(peers.cams, inputs, size), own, inputs.images.device, REPEATS)
    return _summary("Grad-CAM and Grad-CAM++", name, inputs, 3, *sides)


def _deletion(name: str, inputs: Inputs, maps: Results, size: int) -> Summary:
    _say("deletion curves")
    ranked = maps["integrated_gradients"]  # it has no ties, which the two sides would break differently
    theirs = partial(peers.deletion, inputs, size, ranked)
    curves, own = _in_turns(theirs, partial(ours.deletion, inputs, ranked, 20), inputs.images.device, REPEATS)
    # Our 21 points start at the intact image and Quantus's do not, so compare on its grid, untimed.
    own.results = {"curves": ours.deletion(inputs, ranked, 21)["curves"][:, 1:]}
    return _summary("A deletion curve of 21 points", name, inputs, 1.1, curves, own)


def _beside_loaded(
    name: str, model: Model, image: Tensor, inputs: Inputs
) -> tuple[list[Summary], list[dict[str, Any]]]:
    """Our fused copy beside the model as loaded: a deletion curve on one thread, and single passes."""
    _say("single passes")
    if image.device.type != "cpu":
        return [], passes(name, model, image, [torch.get_num_threads()])
    timed = passes(name, model, image, sorted({torch.get_num_threads(), 1}, reverse=True))
    _say("a deletion curve on one thread")
    inputs = inputs.first(1 if name == VIT else CURVE_IMAGES)
    given = inputs, _random_maps(inputs), 20
    with threads(1):
        sides = _in_turns(
            partial(ours.deletion_as_loaded, *given), partial(ours.deletion, *given), image.device, 1
        )
        title = "A deletion curve on one thread, beside the model as loaded"
        return [_summary(title, name, inputs, 1.7 if name == VIT else 1.4, *sides)], timed


def _summary(title: str, name: str, inputs: Inputs, target: float, theirs: Timed, own: Timed) -> Summary:
    gap = max(_difference(own.results[key], values) for key, values in theirs.results.items())
    return {
        "work": title,
        "model": name,
        "images": len(inputs.ids),
        "precision": "fp32",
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
    theirs: Callable[[], Results], own: Callable[[], Results], device: torch.device, repeats: int
) -> tuple[Timed, Timed]:
    """Each side's best run. They alternate, so that a slow spell of the machine falls on both."""
    runs = [(_once(theirs, device), _once(own, device)) for _ in range(repeats)]
    first, second = (min(side, key=lambda run: run.seconds) for side in zip(*runs, strict=True))
    return first, second


def _once(work: Callable[[], Results], device: torch.device) -> Timed:
    with _timing_passes(device) as seconds:
        started = time.perf_counter()
        results = work()
        return Timed(results, time.perf_counter() - started, sum(seconds))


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
