"""The same jobs on Dask workers. The caller reads the data and keeps the cache, so workers need neither."""

import threading
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, KilledWorker, WorkerPlugin, as_completed, get_worker

from xaibook.errors import XaibookError, describe
from xaibook.experiments.plan import Recipe
from xaibook.experiments.worker import Job, Result, Worker, outcome_of
from xaibook.models.devices import choose_device, hardware
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import borrowed

# Methods hook the model and seed the process's generators, so a worker's threads must take turns.
_ONE_AT_A_TIME = threading.Lock()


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
        with borrowed(self.worker.model):
            # Copies, because Dask runs a task again with the same arguments if its result is lost.
            return list(self.worker.work([Job(job.sample, list(job.cells)) for job in jobs]))


def _work(plugin: str, jobs: list[Job]) -> list[Result]:
    with _ONE_AT_A_TIME:
        host: Any = get_worker().plugins[plugin]
        return host.work(jobs)


def _hardware(device: str) -> str:
    return hardware(choose_device(device))


class Cluster:
    def __init__(self, client: Client, device: str, batch_size: int) -> None:
        self.client, self.device, self.batch_size = client, device, batch_size
        if not client.nthreads():
            warnings.warn(
                f"Waiting for a worker: run `dask worker {client.scheduler.address}`.", stacklevel=2
            )
        self.hardware = "Dask on " + client.submit(_hardware, device, pure=False).result()

    def work(
        self, recipe: Recipe, source: ModelLike, weights: str, batches: Iterable[list[Job]]
    ) -> Iterator[list[Result]]:
        """Each batch's results, in the order in which they finish."""
        name = f"xaibook-{uuid.uuid4().hex}"
        self.client.register_plugin(_Host(recipe, source, weights, self.device, self.batch_size), name=name)
        running, sent = as_completed(loop=self.client.loop), dict[Any, list[Job]]()
        try:
            for jobs in batches:
                future = self.client.submit(_work, name, _Parcel(jobs), key=f"audit-{uuid.uuid4().hex}")
                sent[future] = jobs
                running.add(future)
                # Enough to keep every worker busy, and few enough that the data set is never all in memory.
                while len(sent) > 2 * max(1, len(self.client.nthreads())):
                    yield _results(next(running), sent)
            for future in running:
                yield _results(future, sent)
        finally:
            with suppress(Exception):  # the scheduler may be gone, and the first error matters more
                self.client.cancel(list(sent))
                self.client.unregister_worker_plugin(name)


class _Parcel(list[Job]):
    """A list that Dask sends as it is, without searching its items for tasks."""


def _results(future: Any, sent: dict[Any, list[Job]]) -> list[Result]:
    jobs = sent.pop(future)
    try:
        return list(future.result())
    except KilledWorker as error:
        return [
            Result(str(job.sample.id), cell, None, outcome_of(error)) for job in jobs for cell in job.cells
        ]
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
