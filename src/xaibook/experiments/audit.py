"""`audit`: every model, method and metric on the same samples."""

import warnings
from collections.abc import Generator, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import pandas as pd
from tqdm import tqdm

from xaibook.errors import InputError, WeightsUnavailable, XaibookError
from xaibook.experiments.collector import Collector, open_cache
from xaibook.experiments.plan import Plan, Recipe, Targets, make_plan
from xaibook.experiments.training import Trained
from xaibook.experiments.worker import Job, Result, Worker
from xaibook.metrics.metric import Score
from xaibook.models.devices import choose_batch_size, choose_device, hardware
from xaibook.models.engine import Precision
from xaibook.models.loading import load_model
from xaibook.models.model import Model, frozen_eval
from xaibook.store.earlier import Earlier
from xaibook.store.table import COLUMNS, CURVE_COLUMNS, Row, as_table


def audit(
    models: Any,
    methods: Any,
    metrics: Any,
    data: Any,
    n: int | None = None,
    *,
    ids: Sequence[str] | None = None,
    targets: Targets = "predicted",
    seed: int = 0,
    device: str = "auto",
    batch_size: int | None = None,
    precision: Precision = "fp32",
    scheduler: str | None = None,
    curves: bool = False,
    cache: bool = True,
    progress: bool = True,
) -> pd.DataFrame:
    """The long table: a row for every model, sample, method and metric, whether or not it has a value.

    Args:
        models: One or a list of whatever `load_model` takes. A pair (name, module), or a dict of such
            pairs, names a module, which lets its rows be cached.
        methods: One or a list of whatever `explain` takes. A pair (method, settings) changes its settings,
            and a pair (name, function) names a function, which lets its rows be cached.
        metrics: Likewise, for `score`.
        data: A data set's name, a pair (name, options), a folder, or a sequence of `Sample`.
        n: Use the first n samples; by default, all.
        ids: Use the samples with these ids.
        targets: The class to explain: "predicted"; the sample's "label"; or "present", the strongest class
            that maps to an object in the picture, whose map is then scored against that category alone.
        seed: With each sample's id, it fixes every random draw.
        device: Where models given by name run. A module runs where it is.
        batch_size: The most inputs that go through a model at once; by default 4 on a CPU, and more on a
            GPU. It does not change the scores, and it halves if memory runs out.
        precision: "bf16" runs the models in mixed precision, which does change them and shows in `settings`.
        scheduler: The address of a Dask scheduler, whose workers then run the models on their `device`.
        curves: Add the columns `fractions` and `curve`, which hold deletion's and insertion's points.
        cache: Reuse and keep rows under `XAIBOOK_CACHE`.
        progress: Show a progress bar.
    """
    plan = make_plan(
        models, methods, metrics, data, n, ids=ids, targets=targets, seed=seed, precision=precision
    )
    result = compute(
        plan, device=device, batch_size=batch_size, scheduler=scheduler, cache=cache, progress=progress
    )
    return as_table(result.rows, COLUMNS + CURVE_COLUMNS * curves)


@dataclass
class Computed:
    """A plan's rows, and what they were computed from."""

    available: int  # how many samples the data set has
    positions: dict[str, int]  # the chosen samples, and where each stands in the data set's order
    rows: list[Row] = field(default_factory=list)
    sample_fingerprints: dict[str, str] = field(default_factory=dict)
    weight_fingerprints: dict[str, str] = field(default_factory=dict)
    hardware: set[str] = field(default_factory=set)


def compute(
    plan: Plan,
    *,
    device: str = "auto",
    batch_size: int | None = None,
    scheduler: str | None = None,
    cache: bool = True,
    progress: bool = True,
    earlier: Earlier | None = None,
) -> Computed:
    batch_size = choose_batch_size(device, batch_size)
    dataset = plan.load_data()
    ids = dataset.ids[: plan.n] if plan.ids is None else plan.ids
    order = {name: position for position, name in enumerate(dataset.ids)}
    if absent := set(ids) - order.keys():
        raise InputError(f"{dataset.name} has no sample {min(absent)!r}. Take ids from its `ids`.")
    result = Computed(len(dataset), {name: order[name] for name in ids})

    with _connect(scheduler, device, batch_size) as cluster:
        for subject in plan.subjects:
            collector = Collector(plan, subject, ids)
            try:
                source, place = subject.source, "cpu" if cluster else device
                source = source.model().to(choose_device(place)) if isinstance(source, Trained) else source
                model = load_model(source, device=place)
            except WeightsUnavailable as error:
                warnings.warn(f"{error} Its rows are marked unavailable.", stacklevel=3)
                for name in ids:
                    collector.give_up(name, Score(status="unavailable", detail=str(error)))
            else:
                # Hashing takes as long as a few passes, and nothing would read a bare module's hash.
                weights = model.fingerprint() if subject.cached or cluster else ""
                machine = cluster.hardware if cluster else hardware(model.device)
                result.weight_fingerprints[subject.name] = weights
                result.hardware.add(machine)
                collector.store = open_cache(model, weights) if cache and subject.cached else None
                collector.weights, collector.earlier = weights, earlier
                batches = collector.batches(dataset, batch_size, f"{machine}, batches of {batch_size}")
                if cluster:
                    finished = cluster.work(plan.recipe, source, weights, batches)
                else:
                    finished = _work_here(plan.recipe, model, batch_size, batches)
                label = f"{subject.name} on {plan.dataset}"
                with (
                    closing(finished),
                    tqdm(desc=label, total=len(ids), unit="image", disable=not progress) as bar,
                ):
                    collector.on_sample_done = bar.update
                    for results in finished:
                        collector.take(results)
            result.rows += [row for rows in collector.rows.values() for row in rows]
            result.sample_fingerprints |= collector.fingerprints
    return result


def _work_here(
    recipe: Recipe, model: Model, batch_size: int, batches: Iterable[list[Job]]
) -> Generator[Iterable[Result], None, None]:
    with frozen_eval(model):
        yield from map(Worker(recipe, model, batch_size).work, batches)


def _connect(scheduler: str | None, device: str, batch_size: int) -> AbstractContextManager[Any]:
    if scheduler is None:
        choose_device(device)
        return nullcontext()
    if find_spec("distributed") is None:
        raise XaibookError('A scheduler needs Dask. Run: pip install "dask[distributed]"')
    from xaibook.experiments.cluster import connect

    return connect(scheduler, device, batch_size)
