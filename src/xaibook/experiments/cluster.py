"""Audits and studies on Dask workers, which need neither the data nor the cache: the caller has both."""

import copy
import threading
import time
import uuid
import warnings
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from xaibook.datasets.sample import Dataset, Sample
from xaibook.errors import XaibookError, describe
from xaibook.experiments.context import Context, PartArgs, Work
from xaibook.experiments.plan import Plan
from xaibook.experiments.worker import Worker, unscored
from xaibook.models.devices import choose_device, hardware, ieee_fp32
from xaibook.models.loading import ModelLike, load_model
from xaibook.models.model import frozen_eval
from xaibook.store.snapshots import PartResult
from xaibook.store.table import Row

try:
    import dask.config
    from dask.utils import format_time, parse_timedelta
    from distributed import Client, KilledWorker, WorkerPlugin, get_worker
except ImportError as error:
    raise XaibookError('A scheduler needs Dask. Run: pip install "dask[distributed]"') from error

POLL_SECONDS = 2.0
PATIENCE = "1 hour"  # without a worker, unless Dask's own setting for that says otherwise
# Methods hook the model and seed the process's generators, so a worker's threads must take turns.
_ONE_AT_A_TIME = threading.Lock()


@dataclass
class _AuditHost(WorkerPlugin):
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

    def run(self, missing: dict[Sample, list[Row]]) -> list[Row]:
        with frozen_eval(self.worker.model):
            return list(self.worker.work(missing))


@dataclass
class _StudyHost(WorkerPlugin):
    work: Work
    model: nn.Module
    device: str
    batch_size: int

    @cached_property
    def context(self) -> Context:
        return Context(choose_device(self.device), self.batch_size)

    @ieee_fp32()
    def run(self, part: PartArgs) -> tuple[PartResult, float]:
        return self.context.timed(partial(self.work, self.model.to(self.context.device), *part, self.context))


class _Parcel:
    """Something that Dask sends as it is, without searching it for tasks."""

    def __init__(self, content: object) -> None:
        self.content = content


def _run(plugin: str, parcel: _Parcel) -> Any:
    with _ONE_AT_A_TIME:
        host: Any = get_worker().plugins[plugin]
        return host.run(parcel.content)


def _hardware(device: str) -> str:
    return hardware(choose_device(device))


@dataclass
class _Queue:
    """The work that has been sent to one host, which comes back in the order in which it finishes."""

    cluster: "Cluster"
    plugin: str
    sent: dict[Future[Any], tuple[Any, Any]] = field(default_factory=dict)  # by its fetch, a task and a tag

    def send(self, content: object, tag: object) -> None:
        with warnings.catch_warnings():
            # Scattered images, which Dask advises, would be lost with their worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            task = self.cluster.client.submit(_run, self.plugin, _Parcel(content), key=uuid.uuid4().hex)
        self.sent[_fetch(task)] = task, tag

    def is_full(self) -> bool:
        """Allow enough to keep every worker busy, and too few to hold the data set in memory."""
        return len(self.sent) > 2 * max(1, len(self.cluster.client.nthreads()))

    def take(self) -> tuple[Future[Any], Any]:
        fetched = self.cluster.first(self.sent)
        return fetched, self.sent.pop(fetched)[1]


@dataclass
class RemoteWorker:
    """Stands in for a `Worker`, whose batches come back later."""

    plan: Plan
    hardware: str
    batch_size: int
    queue: _Queue

    def work(self, missing: dict[Sample, list[Row]]) -> list[Row]:
        """Send a batch. Once enough are under way, wait for the first to finish, and return its rows."""
        self.queue.send(missing, [row for rows in missing.values() for row in rows])
        return next(self.finish()) if self.queue.is_full() else []

    def finish(self) -> Iterator[list[Row]]:
        while self.queue.sent:
            fetched, blanks = self.queue.take()
            error = fetched.exception()
            yield unscored(blanks, error) if isinstance(error, KilledWorker) else fetched.result()


class Cluster:
    def __init__(self, client: Client, device: str, batch_size: int) -> None:
        self.client = client
        self.device = device
        self.batch_size = batch_size
        with _explained():
            asked = _fetch(client.submit(_hardware, device, pure=False))
            self.hardware = "Dask on " + self.first([asked]).result()

    @contextmanager
    def worker(self, plan: Plan, source: ModelLike, weights: str) -> Iterator[RemoteWorker]:
        """Have every machine load the model in `source`, whose fingerprint must be `weights`."""
        host = _AuditHost(replace(plan, models={}, data=None), source, weights, self.device, self.batch_size)
        with self._hosting(host) as queue:
            yield RemoteWorker(plan, self.hardware, self.batch_size, queue)

    def run_parts(
        self, work: Work, model: nn.Module, parts: Mapping[int, PartArgs]
    ) -> Iterator[tuple[int, PartResult, float]]:
        """Yield each part's number, result and seconds."""
        host = _StudyHost(work, copy.deepcopy(model).cpu(), self.device, self.batch_size)
        waiting = list(parts)[::-1]
        with self._hosting(host) as queue:
            while waiting or queue.sent:
                if waiting and not queue.is_full() and not any(fetch.done() for fetch in queue.sent):
                    number = waiting.pop()
                    queue.send([x.loaded() if isinstance(x, Dataset) else x for x in parts[number]], number)
                else:
                    fetched, number = queue.take()
                    yield number, *fetched.result()

    @contextmanager
    def _hosting(self, host: WorkerPlugin) -> Iterator[_Queue]:
        """Keep `host`, and so its model, on each worker, including those that join later."""
        queue = _Queue(self, f"xaibook-{uuid.uuid4().hex}")
        try:
            with _explained():
                self.client.register_plugin(host, name=queue.plugin)
                yield queue
        finally:
            with suppress(Exception):  # the scheduler may be gone, and the first error matters more
                self.client.cancel([task for task, _ in queue.sent.values()])
                self.client.unregister_worker_plugin(queue.plugin)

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
                    "again: finished work is in the cache."
                )


def _fetch(task: Any) -> Future[Any]:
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
            "have this version of xaibook, then run again: finished work is in the cache."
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
