"""An audit on Dask workers. The caller reads the data and keeps the cache, so workers need neither."""

import threading
import time
import uuid
import warnings
from collections.abc import Collection, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dask.config
from dask.utils import format_time, parse_timedelta
from distributed import Client, KilledWorker, WorkerPlugin, get_worker

from xaibook.datasets.sample import Sample
from xaibook.errors import XaibookError, describe
from xaibook.experiments.plan import Plan
from xaibook.experiments.worker import Worker, unscored
from xaibook.models.devices import choose_device, hardware
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import frozen_eval
from xaibook.store.table import Row

# Methods hook the model and seed the process's generators, so a worker's threads must take turns.
ONE_AT_A_TIME = threading.Lock()
POLL_SECONDS = 2.0
PATIENCE = "1 hour"  # without a worker, unless Dask's own setting for that says otherwise


@dataclass
class _Host(WorkerPlugin):
    """Holds one model on each worker, including those that join later, until the plugin is removed."""

    plan: Plan
    source: ModelLike
    weights: str
    device: str
    batch_size: int

    @cached_property
    def worker(self) -> Worker:
        model = load_model(self.source)
        if model.fingerprint() != self.weights:
            raise XaibookError(
                f"A worker loaded other weights or layers for {model.name} than this machine did. "
                "Give every machine the same versions of xaibook, timm and the weights."
            )
        return Worker(self.plan, model.to(choose_device(self.device)), self.batch_size)


class _Parcel(dict[Sample, list[Row]]):
    """A dict that Dask sends as it is, without searching its items for tasks."""


def _work(plugin: str, missing: _Parcel) -> list[Row]:
    with ONE_AT_A_TIME:
        host: Any = get_worker().plugins[plugin]
        with frozen_eval(host.worker.model):
            return list(host.worker.work(missing))


def _hardware(device: str) -> str:
    return hardware(choose_device(device))


class RemoteWorker:
    """Stands in for a `Worker`. Its batches come back later, in the order in which they finish."""

    def __init__(self, cluster: "Cluster", plan: Plan, plugin: str) -> None:
        self.plan = plan
        self.hardware = cluster.hardware
        self.batch_size = cluster.batch_size
        self.sent: dict[Future[Any], tuple[Any, list[Row]]] = {}  # by its fetch, a task and its blank rows
        self._cluster = cluster
        self._plugin = plugin

    def work(self, missing: dict[Sample, list[Row]]) -> list[Row]:
        """Send a batch. Once enough are under way, wait for the first to finish, and return its rows."""
        client = self._cluster.client
        task = client.submit(_work, self._plugin, _Parcel(missing), key=f"audit-{uuid.uuid4().hex}")
        self.sent[fetch(task)] = task, [row for rows in missing.values() for row in rows]
        # Enough to keep every worker busy, and too few to hold the data set in memory.
        return next(self.finish()) if len(self.sent) > 2 * max(1, len(client.nthreads())) else []

    def finish(self) -> Iterator[list[Row]]:
        while self.sent:
            fetched = self._cluster.first(self.sent)
            _, blanks = self.sent.pop(fetched)
            error = fetched.exception()
            yield unscored(blanks, error) if isinstance(error, KilledWorker) else fetched.result()


class Cluster:
    def __init__(self, client: Client, device: str, batch_size: int) -> None:
        self.client = client
        self.device = device
        self.batch_size = batch_size
        with _explained():
            asked = fetch(client.submit(_hardware, device, pure=False))
            self.hardware = "Dask on " + self.first([asked]).result()

    @contextmanager
    def worker(self, plan: Plan, source: ModelLike, weights: str) -> Iterator[RemoteWorker]:
        """Have every machine load the model in `source`, whose fingerprint must be `weights`."""
        name = f"xaibook-{uuid.uuid4().hex}"
        host = _Host(replace(plan, models={}, data=None), source, weights, self.device, self.batch_size)
        self.client.register_plugin(host, name=name)
        worker = RemoteWorker(self, plan, name)
        try:
            with _explained():
                yield worker
        finally:
            with suppress(Exception):  # the scheduler may be gone, and the first error matters more
                self.client.cancel([task for task, _ in worker.sent.values()])
                self.client.unregister_worker_plugin(name)

    def first(self, fetches: Collection[Future[Any]]) -> Future[Any]:
        """Wait for one of `fetches`. A batch may take any time, but only while some worker can run it."""
        patience = parse_timedelta(dask.config.get("distributed.scheduler.no-workers-timeout") or PATIENCE)
        alone_since = None
        while True:
            if done := wait(fetches, POLL_SECONDS, FIRST_COMPLETED).done:
                return done.pop()
            # A worker that nears its memory limit is paused, and may stay so.
            if any(info["status"] == "running" for info in self.client.scheduler_info()["workers"].values()):
                alone_since = None
                continue
            advice = (
                f"Start one: `dask worker {self.client.scheduler.address} --nthreads 1 --memory-limit 0`."
            )
            if alone_since is None:
                alone_since = time.monotonic()
                warnings.warn(
                    f"Waiting for a worker, for up to {format_time(patience)}. {advice}", stacklevel=1
                )
            elif time.monotonic() - alone_since > patience:
                raise XaibookError(
                    f"The cluster has had no running worker for {format_time(patience)}. {advice} Then run "
                    "again: finished rows are in the cache."
                )


def fetch(task: Any) -> Future[Any]:
    """Get a task's result in a thread: even a finished task's blocks, if its worker has died holding it."""
    pool = ThreadPoolExecutor(1)
    fetched = pool.submit(task.result)
    pool.shutdown(wait=False)
    return fetched


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except XaibookError:
        raise
    except Exception as error:
        raise XaibookError(
            f"The cluster stopped ({describe(error)}). Check that the scheduler runs and that the workers "
            "have this version of xaibook, then run again: finished rows are in the cache."
        ) from error


@contextmanager
def connect(address: str, device: str, batch_size: int) -> Iterator[Cluster]:
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise XaibookError(
            f"No Dask scheduler answers at {address} ({describe(error)}). Start one with `dask scheduler`, "
            "and give the address that it prints."
        ) from error
    with client:
        yield Cluster(client, device, batch_size)
