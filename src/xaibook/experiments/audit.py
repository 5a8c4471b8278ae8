"""The audit loop: a plan's blank rows are looked up, and those that are missing are computed and cached."""

import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
from tqdm import tqdm

from xaibook import paths
from xaibook.datasets.sample import Dataset, Sample
from xaibook.errors import InputError, WeightsUnavailable
from xaibook.experiments.plan import Data, Methods, Metrics, Models, Plan, Targets, make_plan
from xaibook.experiments.preparing import for_dataset, prepare
from xaibook.experiments.training import Trained
from xaibook.experiments.worker import Worker, unscored
from xaibook.hashing import network_version
from xaibook.metrics.catalog import MACHINE_METRICS
from xaibook.models.devices import choose_batch_size, choose_device
from xaibook.models.loading import load_model
from xaibook.models.model import Model, Precision, frozen_eval
from xaibook.models.probes import is_stock
from xaibook.seeding import fingerprint
from xaibook.store.index import RowIndex
from xaibook.store.row_cache import RowCache
from xaibook.store.table import Row, as_table, row_key

if TYPE_CHECKING:
    from xaibook.experiments.cluster import Cluster, RemoteWorker

FLUSH_SECONDS = 1.0  # rows are written once they hold this much work, since each write waits for the disk


def audit(
    models: Models,
    methods: Methods,
    metrics: Metrics,
    data: Data,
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
    """Score every method's maps under every metric, for every model and sample.

    Args:
        models: One or a list of whatever `load_model` takes. A pair (name, module), or a dict of such
            pairs, names a module, which lets its rows be cached.
        methods: One or a list of whatever `explain` takes. A pair (method, settings) changes its settings,
            and a pair (name, function) names a function, which lets its rows be cached.
        metrics: Likewise, for `score`.
        data: A data set's name, a pair (name, options), a folder, a `Dataset`, or a sequence of `Sample`.
            A folder is read at each model's size and with its classes, as `audit_report` reads it.
        n: Use the first n samples; by default, all.
        ids: Use the samples with these ids.
        targets: The class to explain: "predicted"; the sample's "label"; or "present", the strongest class
            that maps to an object in the image, whose map is then scored against that category alone.
        seed: With each sample's id, it fixes every random draw.
        device: Where models given by name run. A module runs where it is.
        batch_size: The most inputs that go through a model at once; by default 4 on a CPU, and more on a
            GPU. It does not change the scores, and it halves if memory runs out.
        precision: "bf16" runs the models in mixed precision, which does change them and shows in `settings`.
        scheduler: The address of a Dask scheduler, whose workers then run the models on their `device`.
        curves: Add the columns `fractions` and `curve`, which hold deletion's and insertion's points.
        cache: Reuse and keep rows under `XAIBOOK_CACHE`.
        progress: Show a progress bar.

    Returns:
        The long table: a row for every model, sample, method and metric, whether or not it has a value.
    """
    plan = make_plan(
        models, methods, metrics, data, n, ids=ids, targets=targets, seed=seed, precision=precision
    )
    folder = paths.cache_dir() if cache else None
    rows = compute(plan, device, batch_size, scheduler, cache=folder, progress=progress)
    return as_table(rows, curves=curves)


def compute(
    plan: Plan,
    device: str = "auto",
    batch_size: int | None = None,
    scheduler: str | None = None,
    *,
    cache: Path | None = None,
    earlier: Sequence[RowIndex] = (),
    progress: bool = True,
) -> list[Row]:
    """Return a plan's rows in order: from the folder `cache`, from `earlier` recordings, or afresh."""
    batch_size = choose_batch_size(device, batch_size)
    dataset = None if plan.folder else _chosen(plan, plan.load_data())
    rows = []
    with _connect(scheduler, device, batch_size) as cluster:
        place = "cpu" if cluster else device
        for name, source in plan.models.items():
            try:
                source = source.model().to(choose_device(place)) if isinstance(source, Trained) else source
                model = load_model(
                    source, device=place, size=plan.folder[1].get("size") if plan.folder else None
                )
            except WeightsUnavailable as error:
                warnings.warn(f"{error} Its rows are marked unavailable.", stacklevel=3)
                blanks = _blank_rows(
                    plan, name, _chosen(plan, plan.load_data()) if dataset is None else dataset
                )
                rows += [row | {"status": "unavailable"} for row in unscored(blanks, error)]
                continue
            if plan.folder:
                model, dataset, notes, *_ = prepare(model, plan.folder[0], **plan.folder[1])
                dataset = _chosen(plan, dataset)
                for note in notes:
                    warnings.warn(note, stacklevel=3)
            else:
                assert dataset is not None
                try:
                    model = for_dataset(model, dataset)
                except InputError as error:
                    rows += unscored(_blank_rows(plan, name, dataset), error)
                    continue
                if plan.targets != "predicted":
                    _check_numbering(model, dataset)
            ids = dict.fromkeys(dataset.ids)
            source = (
                model if model.read_logits or plan.folder else source
            )  # a cluster's workers read it the same way
            # Hashing takes as long as a few passes, and nothing would read a bare module's hash.
            weights = model.fingerprint() if name in plan.named or cluster else ""
            row_cache = open_cache(cache, model, weights) if cache and name in plan.named else None
            with cluster.worker(plan, source, weights) if cluster else frozen_eval(model) as remote:
                worker = remote or Worker(plan, model, batch_size)
                stream = audit_samples(worker, name, dataset, batch_size, row_cache, earlier, weights)
                label = f"{name} on {plan.dataset}"
                by_sample = dict(tqdm(stream, label, len(ids), unit="image", disable=not progress))
            rows += [row for sample in ids for row in by_sample[sample]]
    return rows


def _chosen(plan: Plan, dataset: Dataset) -> Dataset:
    if absent := set(plan.ids or []).difference(dataset.ids):
        raise InputError(f"{dataset.name} has no sample {min(absent)!r}. Take ids from its `ids`.")
    return dataset[: plan.n] if plan.ids is None else dataset.only(plan.ids)


def _blank_rows(plan: Plan, model: str, dataset: Dataset) -> list[Row]:
    return [row for sample in dict.fromkeys(dataset.ids) for row in plan.blank_rows(model, sample)]


def _check_numbering(model: Model, dataset: Dataset) -> None:
    """Warn if a folder's classes were numbered without this model, which has names for its own."""
    titles = tuple(title for _, title in sorted(dataset.class_titles.items()))
    is_matched = bool({"classes", "class_names"} & dataset.options.keys())
    if titles and not is_matched and model.class_names not in (None, titles):
        warnings.warn(
            f"The classes of {dataset.name} were numbered without {model.name}, and may not be its own. "
            "Pass the folder itself as the data, to have them matched.",
            stacklevel=4,
        )


def open_cache(folder: Path, model: Model, weights: str, suffix: str = "") -> RowCache | None:
    """Open the cached rows of a model's weights and of its user's code, unless that cannot be hashed."""
    code = network_version(model.network)
    probed = "" if is_stock(model.network) else "probed"  # release 0.1.0 cached such a model's maps unchecked
    return None if code is None else RowCache(folder, "-".join(filter(None, [weights, code, probed, suffix])))


def audit_samples(
    worker: "Worker | RemoteWorker",
    model: str,
    dataset: Dataset,
    at_once: int = 1,
    cache: RowCache | None = None,
    earlier: Sequence[RowIndex] = (),
    weights: str = "",
) -> Iterator[tuple[str, list[Row]]]:
    """Yield each sample's id and rows as soon as it has them all, working on `at_once` samples at a time.

    A sample's own `id` seeds its draws and keys its cached rows, and may differ from its id in `dataset`.
    """
    machine = f"{worker.hardware}, batches of {worker.batch_size}"
    writer = _RowWriter(cache)

    def look_up(row: Row) -> Row | None:
        if cache and row["key"] and (stored := cache.get(row["key"])):
            return stored | {"source": "cache"}
        return next(filter(None, (index.carried(row) for index in reversed(earlier))), None)

    def stream() -> Iterator[Row]:
        missing: dict[Sample, list[Row]] = {}
        for name in dict.fromkeys(dataset.ids):
            blanks = worker.plan.blank_rows(model, name, weights=weights, hardware=worker.hardware)
            try:
                sample = dataset.read(name)
                content = sample.fingerprint()
            except Exception as error:
                yield from unscored(blanks, error)
                continue
            for blank in blanks:
                key = cache and _cache_key(blank | {"sample": str(sample.id)}, content, machine)
                row = blank | {"content": content, "key": key}
                if stored := look_up(row):
                    yield row | stored
                else:
                    missing.setdefault(sample, []).append(row | {"source": "worker"})
            if len(missing) == at_once:
                yield from writer.write(worker.work(missing), missing)
                missing = {}
        if missing:
            yield from writer.write(worker.work(missing), missing)
        for rows in worker.finish():
            yield from writer.write(rows, {})

    by_sample: dict[str, list[Row]] = {}
    for row in stream():
        timed_here = row["metric"] in MACHINE_METRICS and row["source"] in ("worker", "cache")
        if timed_here and row["status"] == "ok":
            row["detail"] = machine
        by_sample.setdefault(name := row["sample"], []).append(row)
        if len(by_sample[name]) == len(worker.plan.cells):
            yield name, sorted(by_sample.pop(name), key=lambda row: row["cell"])


def _cache_key(row: Row, content: str, machine: str) -> str | None:
    timed_on = [machine] if row["metric"] in MACHINE_METRICS else []
    return row["version"] and fingerprint(content, row["version"], *row_key(row), *timed_on)


class _RowWriter:
    """Gives fresh rows their share of the time since the last write, and caches them."""

    def __init__(self, cache: RowCache | None) -> None:
        self._cache = cache
        self._fresh: list[Row] = []
        self._flushed_at = time.perf_counter()

    def write(self, rows: Iterable[Row], missing: dict[Sample, list[Row]]) -> Iterator[Row]:
        """Pass rows on once they are written. What was finished is cached even if the rest is interrupted."""
        awaited = Counter((row["sample"], row["method"]) for blanks in missing.values() for row in blanks)
        half_written = False
        try:
            for row in rows:
                self._fresh.append(row)
                awaited[row["sample"], row["method"]] -= 1
                # A map's quick scores follow its first at once, and must not wait for the next slow map.
                map_done = awaited[row["sample"], row["method"]] <= 0
                if time.perf_counter() - self._flushed_at > FLUSH_SECONDS or (half_written and map_done):
                    yield from self._flush()
                    half_written = not map_done
        finally:
            rest = self._flush()
        yield from rest

    def _flush(self) -> list[Row]:
        now = time.perf_counter()
        rows = [row | {"seconds": (now - self._flushed_at) / len(self._fresh)} for row in self._fresh]
        if rows:
            self._fresh = []
            self._flushed_at = now
            if self._cache:
                self._cache.add(rows)
        return rows


def _connect(scheduler: str | None, device: str, batch_size: int) -> "AbstractContextManager[Cluster | None]":
    if scheduler is None:
        choose_device(device)
        return nullcontext()
    from xaibook.experiments.cluster import connect

    return connect(scheduler, device, batch_size)
