"""The same jobs on Dask workers. The caller reads the data and keeps the cache, so workers need neither."""

import threading
import time
import uuid
import warnings
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any

import dask.config
from dask.utils import format_time, parse_timedelta
from distributed import Client, KilledWorker, WorkerPlugin, get_worker

from xaibook.errors import XaibookError, describe
from xaibook.experiments.plan import Recipe
from xaibook.experiments.worker import Job, Result, Worker, outcome_of
from xaibook.models.devices import choose_device, hardware
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import frozen_eval

# Methods hook the model and seed the process's generators, so a worker's threads must take turns.
ONE_AT_A_TIME = threading.Lock()
POLL_SECONDS = 2.0
PATIENCE = "1 hour"  # without a worker, unless Dask's own setting for that says otherwise

_Sent = dict[Future[Any], tuple[Any, list[Job]]]  # by its fetch, a Dask task and its batch


class _Host(WorkerPlugin):
    """Holds one model on each worker, including those that join later, until the plugin is removed."""

    def __init__(self, recipe: Recipe, source: ModelLike, weights: str, device: str, batch_size: int) -> None:
        self.recipe, self.source, self.weights = recipe, source, weights
        self.device, self.batch_size = device, batch_size
        self.worker: Worker | None = None

    def work(self, jobs: list[Job]) -> list[Result]:
        if self.worker is None:
            model = load_model(self.source)
            if model.fingerprint() != self.weights:
                raise XaibookError(
                    f"A worker loaded other weights or layers for {model.name} than this machine did. "
                    "Give every machine the same versions of xaibook, timm and the weights."
                )
            self.worker = Worker(self.recipe, model.to(choose_device(self.device)), self.batch_size)
        with frozen_eval(self.worker.model):
            # Copies, because Dask runs a task again with the same arguments if its result is lost.
            return list(self.worker.work([Job(job.sample, list(job.cells)) for job in jobs]))


def _work(plugin: str, jobs: list[Job]) -> list[Result]:
    with ONE_AT_A_TIME:
        host: Any = get_worker().plugins[plugin]
        return host.work(jobs)


def _hardware(device: str) -> str:
    return hardware(choose_device(device))


class Cluster:
    def __init__(self, client: Client, device: str, batch_size: int) -> None:
        self.client, self.device, self.batch_size = client, device, batch_size
        with _explained():
            asked = fetch(client.submit(_hardware, device, pure=False))
            self.hardware = "Dask on " + self.first([asked]).result()

    def work(
        self, recipe: Recipe, source: ModelLike, weights: str, batches: Iterable[list[Job]]
    ) -> Iterator[list[Result]]:
        """Each batch's results, in the order in which they finish."""
        name = f"xaibook-{uuid.uuid4().hex}"
        self.client.register_plugin(_Host(recipe, source, weights, self.device, self.batch_size), name=name)
        sent: _Sent = {}
        try:
            with _explained():
                for jobs in batches:
                    task = self.client.submit(_work, name, _Parcel(jobs), key=f"audit-{uuid.uuid4().hex}")
                    sent[fetch(task)] = task, jobs
                    # Enough to keep every worker busy, and too few to hold the data set in memory.
                    while len(sent) > 2 * max(1, len(self.client.nthreads())):
                        yield _results(self.first(sent), sent)
                while sent:
                    yield _results(self.first(sent), sent)
        finally:
            with suppress(Exception):  # the scheduler may be gone, and the first error matters more
                self.client.cancel([task for task, _ in sent.values()])
                self.client.unregister_worker_plugin(name)

    def first(self, fetches: Collection[Future[Any]]) -> Future[Any]:
        """Wait for one of `fetches`. A batch may take any time, but only while some worker can run it."""
        patience = parse_timedelta(dask.config.get("distributed.scheduler.no-workers-timeout") or PATIENCE)
        alone_since = None
        while True:
            if done := wait(fetches, POLL_SECONDS, FIRST_COMPLETED).done:
                return done.pop()
            # A worker that nears its memory limit is paused, and may stay so.
            if any(each["status"] == "running" for each in self.client.scheduler_info()["workers"].values()):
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


class _Parcel(list[Job]):
    """A list that Dask sends as it is, without searching its items for tasks."""


def fetch(task: Any) -> Future[Any]:
    """Get a task's result in a thread: even a finished task's blocks, if its worker has died holding it."""
    pool = ThreadPoolExecutor(1)
    fetched = pool.submit(task.result)
    pool.shutdown(wait=False)
    return fetched


def _results(future: Future[Any], sent: _Sent) -> list[Result]:
    _, jobs = sent.pop(future)
    try:
        return list(future.result())
    except KilledWorker as error:
        return [
            Result(str(job.sample.id), cell, None, outcome_of(error)) for job in jobs for cell in job.cells
        ]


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
