"""A study's parts on Dask workers. The caller sends the model and the images, and keeps the cache."""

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
from xaibook.experiments.context import Context
from xaibook.experiments.parts import Part, Work, timed
from xaibook.models.devices import choose_device, ieee_fp32
from xaibook.store.snapshots import PartResult


class _Host(WorkerPlugin):
    """Holds the model on each worker, including those that join later, until the plugin is removed."""

    def __init__(self, work: Work, model: nn.Module, device: str, batch_size: int) -> None:
        self.work = work
        self.model = model
        self.device = device
        self.batch_size = batch_size

    def run(self, part: Part) -> tuple[PartResult, float]:
        context = Context(choose_device(self.device), self.batch_size)
        with ieee_fp32():
            result = timed(partial(self.work, self.model.to(context.device), *part, context), context)
        self.batch_size = context.batch_size  # lower, if memory ran out
        return result


class _Parcel:
    """A part with its images read, which Dask sends without searching it for tasks."""

    def __init__(self, part: Part) -> None:
        self.part = tuple(x.loaded() if isinstance(x, Dataset) else x for x in part)


def _run(plugin: str, parcel: _Parcel) -> tuple[PartResult, float]:
    with ONE_AT_A_TIME:
        host: Any = get_worker().plugins[plugin]
        return host.run(parcel.part)


def on_cluster(
    work: Work, model: nn.Module, parts: Mapping[int, Part], context: Context
) -> Generator[tuple[int, PartResult, float], None, None]:
    """Yield each part's number, result and seconds, in the order in which they finish."""
    assert context.scheduler is not None
    with connect(context.scheduler, context.worker_device, context.batch_size) as cluster:
        client = cluster.client
        name = f"xaibook-{uuid.uuid4().hex}"
        context.cluster_hardware.add(cluster.hardware)
        host = _Host(work, copy.deepcopy(model).cpu(), context.worker_device, context.batch_size)
        client.register_plugin(host, name=name)
        waiting = list(parts)[::-1]
        sent: dict[Any, tuple[Any, int]] = {}  # by its fetch, a Dask task and its part's number
        try:
            while waiting or sent:
                # Enough to keep every worker busy, and too few to hold the data set in memory.
                while (
                    waiting
                    and not any(future.done() for future in sent)
                    and len(sent) < 2 * max(1, len(client.nthreads()))
                ):
                    number = waiting.pop()
                    parcel = _Parcel(parts[number])
                    with warnings.catch_warnings():
                        # Scattered images, which Dask advises, would be lost with their worker.
                        warnings.filterwarnings("ignore", "Sending large graph")
                        task = client.submit(_run, name, parcel, key=f"study-{uuid.uuid4().hex}")
                    sent[fetch(task)] = task, number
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
