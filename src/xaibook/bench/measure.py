"""Time each workload on both sides, and compare what the two computed."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from xaibook.bench import ours, peers
from xaibook.bench.peers import Inputs, Results
from xaibook.bench.timing import help_seconds, passes, say, scaling, threads
from xaibook.datasets.catalog import load_dataset
from xaibook.models.anatomy import find_target_layer
from xaibook.models.devices import fast_in_bf16, hardware, synchronise
from xaibook.models.loading import load_model
from xaibook.models.model import Model
from xaibook.store.recording import commit, libraries

FORMAT_VERSION = 1
BATCH_SIZES = (1, 2, 4, 8, 16)
TOLERANCE = 0.02
REPEATS = 3  # of the two short workloads
CAM_IMAGES = 8  # on fewer photos, a short workload would mostly time the fusing
CURVE_IMAGES = 4
CNN = "resnet50.a1_in1k"
VIT = "google/vit-base-patch16-224"
MAIN = "Seven methods, then Faithfulness Correlation of all seven"

Sizes = dict[Callable[..., Results], int]  # each peer's batch size
Summary = dict[str, Any]


@dataclass
class Timed:
    results: Results
    seconds: float
    in_passes: float = 0


def measure(
    name: str, count: int, device: str, size: int = 224, *, also: str | None = None
) -> dict[str, Any]:
    """Benchmark the model `name` on `count` packaged photos, and return what `xaibook bench --json` prints.

    A second model, `also`, gets the main workloads on half as many photos.
    """
    inputs = _load(name, max(count, CAM_IMAGES), device, size)
    few = inputs.first(count)
    with warnings.catch_warnings(action="ignore"):  # the peers warn of many things that are meant here
        sizes = _best_batch_sizes(inputs, count)
        (main, *more), maps, scores = _seven_methods(few, sizes)
        our_scores = _once(partial(ours.correlation, few, maps), few)
        correlation = _summary("Faithfulness Correlation of seven maps", few, 8, scores, our_scores)
        workloads = [main, correlation, _cams(inputs, sizes), _deletion(few, maps, sizes)]
        more += _beside_loaded(inputs)
        timed = passes(name, inputs.model, inputs.photo)
        if also:
            other = _load(also, (count + 1) // 2, device, size)
            more += _seven_methods(other, _best_batch_sizes(other, len(other.ids)))[0]
            more += _beside_loaded(other)
            timed += passes(also, other.model, other.photo)
    say("audits of two sizes")
    return {
        "format_version": FORMAT_VERSION,
        "model": name,
        "images": count,
        "size": size,
        "hardware": hardware(inputs.images.device),
        "commit": commit(),
        "libraries": libraries() | {"quantus": version("quantus")},
        "peer_batch_sizes": {work.__name__: size for work, size in sizes.items()},
        "workloads": workloads,
        "more_workloads": more,
        "native_bf16": fast_in_bf16(inputs.images.device),
        "passes": timed,
        "scaling": list(scaling(name, device, (3 * count, 30 * count))),
        "help_seconds": help_seconds(),
    }


def _load(name: str, count: int, device: str, size: int) -> Inputs:
    model = load_model(name, device=device)
    photos = load_dataset("photos", size=size)[:count]
    pixels = model.place(torch.stack([photo.image for photo in photos]))
    with torch.no_grad():
        targets = model(pixels).argmax(1)
    layer = find_target_layer(model, pixels)
    return Inputs(name, model, model.network, layer, pixels[0], model.normalised(pixels), targets, photos.ids)


def _best_batch_sizes(every: Inputs, count: int) -> Sizes:
    """Find each peer's fastest batch size in a short trial, up to as many inputs as it has."""
    say(f"the peers at each batch size, on {every.name}")
    inputs = every.first(count)
    first = every.first(1)
    copies = max(4, count)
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
            sizes.sort(key=lambda size: _once(partial(trial, size), inputs).seconds)
        best[trial.func] = sizes[0]
    return best


def _random_maps(inputs: Inputs) -> Tensor:
    return torch.rand(inputs.images[:, 0].shape, generator=torch.Generator().manual_seed(0))


def _seven_methods(inputs: Inputs, sizes: Sizes) -> tuple[list[Summary], Results, Timed]:
    """Time the main workload in fp32, and in bf16 if it is native. Also return the peers' maps and scores."""

    def peer(work: Callable[..., Results], *more: Any) -> Timed:
        return _once(partial(work, inputs, sizes[work], *more), inputs)

    say("the seven methods and their Faithfulness Correlation")
    explainers = peers.gradients, peers.integrated_gradients, peers.noise_tunnels, peers.cams
    explained = list(map(peer, explainers))
    maps = {method: values for timed in explained for method, values in timed.results.items()}
    our_side = partial(ours.maps_and_scores, inputs, list(maps), scored=True)
    in_fp32 = _once(our_side, inputs)
    scores = peer(peers.correlation, maps)
    results = maps | {f"{method} score": values for method, values in scores.results.items()}
    theirs = Timed(results, sum(timed.seconds for timed in [*explained, scores]))
    summaries = [_summary(MAIN, inputs, 3.6 if inputs.name == VIT else 3.3, theirs, in_fp32)]
    if fast_in_bf16(inputs.images.device):  # emulated, it would take hours
        mixed = _summary(MAIN, inputs, 5.5, theirs, _once(partial(our_side, precision="bf16"), inputs))
        summaries.append(mixed | {"precision": "bf16", "agree": None})  # the peers stay in fp32
    return summaries, maps, scores


def _cams(inputs: Inputs, sizes: Sizes) -> Summary:
    say("the two CAMs")
    own = partial(ours.maps_and_scores, inputs, ["grad_cam", "grad_cam_pp"], scored=False)
    sides = _in_turns([partial(peers.cams, inputs, sizes[peers.cams]), own], inputs, REPEATS)
    return _summary("Grad-CAM and Grad-CAM++", inputs, 3, *sides)


def _deletion(inputs: Inputs, maps: Results, sizes: Sizes) -> Summary:
    say("deletion curves")
    ranked = maps["integrated_gradients"]  # it has no ties, which the two sides would break differently
    peer = partial(peers.deletion, inputs, sizes[peers.deletion], ranked)
    theirs, own = _in_turns([peer, partial(ours.deletion, inputs, ranked, 20)], inputs, REPEATS)
    # Our 21 points start at the intact image and Quantus's do not, so compare on its grid, untimed.
    own.results = {"curves": ours.deletion(inputs, ranked, 21)["curves"][:, 1:]}
    return _summary("A deletion curve of 21 points", inputs, 1.1, theirs, own)


def _beside_loaded(inputs: Inputs) -> list[Summary]:
    """On a CPU, time our fused copy beside the model as it was loaded."""
    if inputs.images.device.type != "cpu":
        return []
    say("a deletion curve on one thread")
    inputs = inputs.first(1 if inputs.name == VIT else CURVE_IMAGES)
    maps = _random_maps(inputs)
    curves = [partial(work, inputs, maps, 20) for work in (ours.deletion_as_loaded, ours.deletion)]
    with threads(1):
        sides = _in_turns(curves, inputs, 1)
    title = "A deletion curve on one thread, beside the model as loaded"
    return [_summary(title, inputs, 1.7 if inputs.name == VIT else 1.4, *sides)]


def _summary(title: str, inputs: Inputs, target: float, theirs: Timed, own: Timed) -> Summary:
    gap = max(_difference(own.results[key], values) for key, values in theirs.results.items())
    return {
        "work": title,
        "model": inputs.name,
        "images": len(inputs.ids),
        "precision": "fp32",
        "peer_seconds": theirs.seconds,
        "our_seconds": own.seconds,
        "target": target,
        "share_in_passes": own.in_passes / own.seconds,
        "difference": gap,
        "agree": gap <= TOLERANCE,
    }


def _difference(actual: Tensor, expected: Tensor) -> float:
    """Return the worst gap: between scores as they are, and between maps as a share of the peer's map."""
    if actual.ndim < 3:
        return (actual.nan_to_num(9) - expected.nan_to_num(9)).abs().max().item()
    actual = actual.flatten(1)
    expected = expected.flatten(1)
    if expected.min() == 0 and 0.99 < expected.max() <= 1:  # grad-cam scales each map from 0 to 1
        actual = actual - actual.amin(1, keepdim=True)
        actual = (actual / actual.amax(1, keepdim=True)).nan_to_num(0)
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(0).max().item()


def _in_turns(sides: Sequence[Callable[[], Results]], inputs: Inputs, repeats: int) -> list[Timed]:
    """Return each side's best run. They alternate, so that a slow spell of the machine falls on both."""
    runs = [[_once(work, inputs) for work in sides] for _ in range(repeats)]
    return [min(side, key=lambda run: run.seconds) for side in zip(*runs, strict=True)]


def _once(work: Callable[[], Results], inputs: Inputs) -> Timed:
    """Time `work`, and within it our forward and backward passes."""
    in_passes: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments, **options)
            synchronise(inputs.images.device)
            in_passes.append(time.perf_counter() - started)
            return result

        return call

    with (
        mock.patch.object(Model, "forward", timed(Model.forward)),
        mock.patch("torch.autograd.grad", timed(torch.autograd.grad)),
    ):
        started = time.perf_counter()
        results = work()
        return Timed(results, time.perf_counter() - started, sum(in_passes))
