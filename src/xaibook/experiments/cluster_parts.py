"""A study's parts on Dask workers. The caller sends the model and the photos, and keeps the cache."""

import copy
import uuid
import warnings
from collections.abc import Generator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import WorkerPlugin, get_worker
from torch import nn

from xaibook.datasets.sample import Dataset
from xaibook.errors import XaibookError, describe
from xaibook.experiments.cluster import ONE_AT_A_TIME, connect, fetch
from xaibook.experiments.parts import Part, PartResult, Progress, Resources, Work, running, timed
from xaibook.models.devices import choose_device


class _Host(WorkerPlugin):
    """Holds the model on each worker, including those that join later, until the plugin is removed."""

    def __init__(self, work: Work, model: nn.Module, device: str, batch_size: int) -> None:
        self.work, self.model, self.device = work, model, device
        self.progress = Progress(Resources(batch_size))

    def run(self, job: Part) -> tuple[PartResult, float]:
        device = choose_device(self.device)
        with running(self.progress):
            return timed(partial(self.work, self.model.to(device), *job, device))


class _Parcel:
    """A job with its photos read, which Dask sends without searching it for tasks."""

    def __init__(self, job: Part) -> None:
        self.job = tuple(each.loaded() if isinstance(each, Dataset) else each for each in job)


def _run(plugin: str, parcel: _Parcel) -> tuple[PartResult, float]:
    with ONE_AT_A_TIME:
        host: Any = get_worker().plugins[plugin]
        return host.run(parcel.job)


def on_cluster(
    work: Work, model: nn.Module, jobs: Mapping[int, Part], progress: Progress
) -> Generator[tuple[int, PartResult, float], None, None]:
    """Yield each job's number, result and seconds, in the order in which they finish."""
    scheduler, device = progress.resources.scheduler, progress.resources.worker_device
    assert scheduler is not None
    with connect(scheduler, device, progress.limit.size) as cluster:
        client, name = cluster.client, f"xaibook-{uuid.uuid4().hex}"
        progress.hardware.add(cluster.hardware)
        client.register_plugin(
            _Host(work, copy.deepcopy(model).cpu(), device, progress.limit.size), name=name
        )
        waiting = list(jobs)[::-1]
        sent: dict[Any, tuple[Any, int]] = {}  # by its fetch, a Dask task and its job's number
        try:
            while waiting or sent:
                # Enough to keep every worker busy, and too few to hold the data set in memory.
                while (
                    waiting
                    and not any(each.done() for each in sent)
                    and len(sent) < 2 * max(1, len(client.nthreads()))
                ):
                    parcel = _Parcel(jobs[at := waiting.pop()])
                    with warnings.catch_warnings():
                        # Scattered photos, which Dask advises, would be lost with their worker.
                        warnings.filterwarnings("ignore", "Sending large graph")
                        task = client.submit(_run, name, parcel, key=f"study-{uuid.uuid4().hex}")
                    sent[fetch(task)] = task, at
                finished = cluster.first(sent)
                result, seconds = finished.result()
                yield sent.pop(finished)[1], result, seconds
        except XaibookError:
            raise
        except Exception as error:
            raise XaibookError(
                f"A study stopped on the cluster ({describe(error)}). Check that the scheduler runs and that "
                "the workers have this version of xaibook, then run again: finished parts are in the cache."
            ) from error
        finally:
            with suppress(Exception):  # the scheduler may be gone, and the first error matters more
                client.cancel([task for task, _ in sent.values()])
                client.unregister_worker_plugin(name)
