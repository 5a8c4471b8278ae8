"""`audit`: every model, method and metric on the same samples."""

import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from tqdm import tqdm

from xaibook.datasets.sample import Dataset
from xaibook.errors import InputError, WeightsUnavailable
from xaibook.experiments.cache import RowCache
from xaibook.experiments.plan import Plan, Subject, Targets, make_plan
from xaibook.experiments.table import KEY, Row, as_table
from xaibook.experiments.worker import Job, outcome_of, work
from xaibook.metrics.metric import Outcome
from xaibook.models.loading import load_model
from xaibook.models.model import Model, borrowed, choose_device
from xaibook.seeding import fingerprint
from xaibook.settings import checked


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
    batch_size: int = 4,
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
        batch_size: The most inputs that go through a model at once. It does not change the scores.
        cache: Reuse and keep rows under `XAIBOOK_CACHE`.
        progress: Show a progress bar.
    """
    plan = make_plan(models, methods, metrics, data, n, ids=ids, targets=targets, seed=seed)
    return as_table(compute(plan, device=device, batch_size=batch_size, cache=cache, progress=progress).rows)


@dataclass
class Computed:
    """A plan's rows, and what they were computed from."""

    available: int  # how many samples the data set has
    positions: dict[str, int]  # the chosen samples, and where each stands in the data set's order
    rows: list[Row] = field(default_factory=list)
    sample_fingerprints: dict[str, str] = field(default_factory=dict)
    weight_fingerprints: dict[str, str] = field(default_factory=dict)


def compute(
    plan: Plan, *, device: str = "auto", batch_size: int = 4, cache: bool = True, progress: bool = True
) -> Computed:
    checked("batch_size", batch_size, int)
    choose_device(device)
    dataset = plan.load_data()
    ids = dataset.ids[: plan.n] if plan.ids is None else plan.ids
    order = {name: position for position, name in enumerate(dataset.ids)}
    if absent := set(ids) - order.keys():
        raise InputError(f"{dataset.name} has no sample {min(absent)!r}. Take ids from its `ids`.")
    result = Computed(len(dataset), {name: order[name] for name in ids})
    for subject in plan.subjects:
        try:
            model = load_model(subject.source, device=device)
        except WeightsUnavailable as error:
            warnings.warn(f"{error} Its rows are marked unavailable.", stacklevel=3)
            outcome = Outcome(math.nan, "unavailable", str(error))
            result.rows += [row for name in ids for row in _rows_without_work(plan, subject, name, outcome)]
            continue
        weights = result.weight_fingerprints[subject.name] = model.fingerprint()
        store = RowCache(weights) if cache and subject.cached else None
        label = f"{subject.name} on {plan.dataset}"
        with borrowed(model), tqdm(desc=label, total=len(ids), unit="image", disable=not progress) as bar:
            for start in range(0, len(ids), batch_size):
                names = ids[start : start + batch_size]
                result.rows += _batch_rows(plan, subject, model, dataset, names, store, batch_size, result)
                bar.update(len(names))
    return result


def _rows_without_work(plan: Plan, subject: Subject, sample: str, outcome: Outcome) -> list[Row]:
    filled = {"target": None, "seconds": 0.0, **outcome._asdict()}
    return [plan.blank_row(subject, cell, sample) | filled for cell in plan.cells]


def _batch_rows(
    plan: Plan,
    subject: Subject,
    model: Model,
    dataset: Dataset,
    names: Sequence[str],
    store: RowCache | None,
    batch_size: int,
    result: Computed,
) -> list[Row]:
    """The rows of a few samples: from the cache where it has them, and otherwise computed and kept."""
    started = time.perf_counter()
    rows: dict[str, list[Row]] = {}
    jobs: dict[str, Job] = {}
    for name in names:
        try:
            sample = dataset.read(name)
            content = result.sample_fingerprints[name] = sample.fingerprint()
        except Exception as error:
            rows[name] = _rows_without_work(plan, subject, name, outcome_of(error))
            continue
        rows[name] = [plan.blank_row(subject, cell, name) for cell in plan.cells]
        for row in rows[name]:
            row["key"] = row["version"] and fingerprint(content, row["version"], *(row[each] for each in KEY))
            row.update(store.rows.get(row["key"], {}) if store else {})
        if lacking := [index for index, row in enumerate(rows[name]) if "status" not in row]:
            jobs[name] = Job(sample, lacking, {})

    work(plan, model, list(jobs.values()), batch_size)
    fresh = []
    for name, job in jobs.items():
        for index, outcome in job.outcomes.items():
            rows[name][index].update(outcome._asdict(), target=job.target)
            fresh.append(rows[name][index])
    seconds = time.perf_counter() - started
    for row in fresh:
        row["seconds"] = seconds / len(fresh)
    if store:
        store.add(fresh)
    return [row for name in names for row in rows[name]]
