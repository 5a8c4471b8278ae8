"""A study's work in independent parts, which the cache keeps as they finish and a cluster can share."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from typing import Any

import pandas as pd
from torch import nn
from tqdm import tqdm

from xaibook.datasets.sample import Dataset
from xaibook.errors import XaibookError
from xaibook.experiments.context import Context
from xaibook.seeding import fingerprint
from xaibook.store.snapshots import PartResult

PART_SIZE = 128  # images. It is fixed, so that a study resumes under any batch size.
Part = tuple[Any, ...]  # data sets and plain values
Work = Callable[..., PartResult]  # called as work(model, *part, context)


def timed(compute: Callable[[], PartResult], context: Context) -> tuple[PartResult, float]:
    """Call `compute`, again with a smaller batch size if memory runs out. Also return its seconds."""
    started = time.perf_counter()
    return context.limit.attempt(compute), time.perf_counter() - started


def resumed(key: object, compute: Callable[[], PartResult], context: Context) -> PartResult:
    """Compute one part on this machine, unless an interrupted run of the study has."""
    name = fingerprint(key)
    if (result := context.parts.load(name)) is None:
        result, seconds = timed(compute, context)
        context.parts.save(name, result, seconds)
    return result


def in_parts(
    label: str, work: Work, model: nn.Module, parts: Sequence[Part], context: Context
) -> list[PartResult]:
    """Return `work(model, *part, context)` for each part, from the cache, the cluster or this machine.

    Within a study, `label`, the weights and the part must decide the result. So `work` seeds its own draws.
    """
    weights = fingerprint(*model.state_dict().values()) if context.parts.study else ""
    keys = [
        fingerprint(label, weights, [x.ids if isinstance(x, Dataset) else x for x in part]) for part in parts
    ]
    results = {i: result for i, key in enumerate(keys) if (result := context.parts.load(key)) is not None}
    missing = {i: part for i, part in enumerate(parts) if i not in results}
    if missing and context.scheduler:
        if find_spec("distributed") is None:
            raise XaibookError('A scheduler needs Dask. Run: pip install "dask[distributed]"')
        from xaibook.experiments.cluster_parts import on_cluster

        finished = on_cluster(work, model, missing, context)
    else:
        model = model.to(context.device)
        finished = ((i, *timed(partial(work, model, *part, context), context)) for i, part in missing.items())
    bar = tqdm(desc=label, total=len(parts), initial=len(results), unit="part", leave=False)
    with closing(finished), bar:
        for i, result, seconds in finished:
            context.parts.save(keys[i], result, seconds)
            results[i] = result
            bar.update()
    return [results[i] for i in range(len(parts))]


def split(data: Dataset, size: int | None = None) -> list[Dataset]:
    size = size or PART_SIZE
    return [data[start : start + size] for start in range(0, len(data), size)]


def joined(results: Sequence[PartResult], name: str) -> pd.DataFrame:
    return pd.concat([result[name] for result in results], ignore_index=True)
