"""Filling in blank rows with one model. Whatever goes wrong with a sample becomes that sample's status."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby

import torch
from torch import Tensor

from xaibook.datasets.sample import Sample
from xaibook.errors import NotApplicable, describe
from xaibook.experiments.plan import Plan
from xaibook.explainers.method import Batch, Method, checked_images
from xaibook.metrics.catalog import TIMED_METRICS
from xaibook.metrics.cost import timed_map
from xaibook.metrics.metric import Case, Score, Unscored, checked_mask
from xaibook.models.devices import BatchLimit, hardware
from xaibook.models.model import Engine, Model, make_engine
from xaibook.store.table import Row


def filled(row: Row, score: Score, target: int | None = None) -> Row:
    return row | score._asdict() | {"target": target}


def unscored(rows: Iterable[Row], error: Exception) -> list[Row]:
    """Fill in rows with the error that left them without a value."""
    return [filled(row, _reason(error)) for row in rows]


def _reason(error: Exception) -> Score:
    if isinstance(error, Unscored):
        return Score(status=error.status, detail=str(error))
    status = "not_applicable" if isinstance(error, NotApplicable) else "failed"
    return Score(status=status, detail=describe(error))


@dataclass
class Worker:
    """Follows a plan in this process. Use it inside `frozen_eval(model)`."""

    plan: Plan
    model: Model
    batch_size: int
    on_map: Callable[[Method, Batch, Tensor], None] | None = None  # sees every batch's maps

    def __post_init__(self) -> None:
        self.hardware = hardware(self.model.device)
        self._limit = BatchLimit(self.batch_size)
        self._engine: Engine | None = None  # tuned on the first images, so a fully cached audit needs none

    def work(self, missing: dict[Sample, list[Row]]) -> Iterator[Row]:
        """Yield each of the samples' blank rows as soon as it is filled in."""
        by_shape: dict[torch.Size, list[Sample]] = {}
        for sample, rows in missing.items():
            try:
                checked_images(sample.image[None], self.model)
                self._candidates(sample)
            except Exception as error:
                yield from unscored(rows, error)
            else:
                by_shape.setdefault(sample.image.shape, []).append(sample)
        for samples in by_shape.values():
            # After a lack of memory go on in smaller batches, and after any other error one sample at a time.
            alone = False
            while part := samples[: 1 if alone else self._limit.size]:
                try:
                    yield from self._work_together({sample: missing[sample] for sample in part})
                except Exception as error:
                    if self._limit.lowered_by(error):
                        continue
                    alone = True
                    if len(part) > 1:
                        continue
                    yield from unscored(missing[part[0]], error)
                samples = samples[len(part) :]

    def finish(self) -> Iterable[list[Row]]:
        """Return the batches that are still under way, as only a cluster's can be."""
        return []

    def batch(self, samples: Sequence[Sample], candidates: Sequence[list[int] | None]) -> Batch:
        images = self.model.place(torch.stack([sample.image for sample in samples]))
        self._engine = self._engine or make_engine(self.model, images, self.plan.precision)
        ids = [str(sample.id) for sample in samples]
        return Batch(self._engine, images, candidates, ids, self.plan.seed, self._limit)

    def maps(self, method: Method, batch: Batch, *, timed: bool = False) -> Sequence[Tensor | Score]:
        """Return each image's map, or why it has none. A batch of several raises, to be tried in parts."""

        def explain() -> Tensor:
            return timed_map(method, batch)[0] if timed else method(batch)

        try:
            maps = self._limit.attempt(explain) if len(batch.ids) == 1 else explain()
        except Exception as error:
            if len(batch.ids) > 1 and not isinstance(error, NotApplicable):
                raise
            return [_reason(error)] * len(batch.ids)
        if self.on_map:
            self.on_map(method, batch, maps)
        return list(maps)

    def _work_together(self, missing: dict[Sample, list[Row]]) -> Iterator[Row]:
        """Make the maps that gain from a batch. All that can raise comes before the first row."""
        batch = self.batch(list(missing), [self._candidates(sample) for sample in missing])
        unannotated, scorable = zip(*(self._split(*item, batch) for item in missing.items()), strict=True)
        wanted_by_all = set.intersection(*({row["cell"][0] for row in rows} for rows in scorable))
        batched = {
            number: self.maps(method, batch)
            for number, method in enumerate(self.plan.methods)
            if number in wanted_by_all and not method.costly
        }
        streams: list[Iterable[Row]] = []
        for index, (sample, target) in enumerate(zip(missing, batch.targets, strict=True)):
            case = self._case(sample, batch.single(index), target)
            its_maps = {number: maps[index] for number, maps in batched.items()}
            streams.append([row | {"target": target} for row in unannotated[index]])
            streams.append(self._score_sample(scorable[index], case, target, its_maps))
        return chain(*streams)

    def _split(self, sample: Sample, rows: list[Row], batch: Batch) -> tuple[list[Row], list[Row]]:
        """Separate the rows whose metric lacks its annotation, so that no map is made for them."""
        case = self._case(sample, batch)
        reasons = {j: self.plan.metrics[j].unannotated(case) for j in {row["cell"][1] for row in rows}}
        unannotated = [filled(row, reason) for row in rows if (reason := reasons[row["cell"][1]])]
        return unannotated, [row for row in rows if not reasons[row["cell"][1]]]

    def _score_sample(
        self, rows: list[Row], case: Case, target: int, maps: dict[int, Tensor | Score]
    ) -> Iterator[Row]:
        """Score one sample. A map that `maps` lacks is made once, for all of its metrics."""
        for number, group in groupby(rows, lambda row: row["cell"][0]):
            method = self.plan.methods[number]
            its_rows = list(group)
            timed = method.costly and any(row["metric"] in TIMED_METRICS for row in its_rows)
            heatmap = maps[number] if number in maps else self.maps(method, case.sample, timed=timed)[0]
            for row in its_rows:
                score = self._score(row, case, heatmap) if isinstance(heatmap, Tensor) else heatmap
                yield filled(row, score, target)

    def _score(self, row: Row, case: Case, heatmap: Tensor) -> Score:
        i, j = row["cell"]
        try:
            case = replace(case, map=heatmap.double(), method=self.plan.methods[i])
            return self._limit.attempt(lambda: self.plan.metrics[j](case))
        except Exception as error:
            return _reason(error)

    def _candidates(self, sample: Sample) -> list[int] | None:
        if self.plan.targets == "predicted":
            return None
        if self.plan.targets == "label":
            if sample.label is None:
                raise Unscored("no_annotation", "the sample has no label")
            return [int(sample.label)]
        if not sample.present_classes():
            raise Unscored("no_annotation", "no class maps to an object in the picture")
        return sample.present_classes()

    def _case(self, sample: Sample, batch: Batch, target: int | None = None) -> Case:
        """Pair the sample's annotations with a blank map: all categories' until the target is known."""
        shape = sample.image.shape[-2:]
        others = None
        if self.plan.targets == "present":
            others = checked_mask(sample.mask, "masks", shape) if len(sample.categories) > 1 else None
            if target is not None:
                sample = sample.about(target)
                others = None if others is None or sample.mask is None else others & ~sample.mask.bool()
        mask = checked_mask(sample.mask, "masks", shape)
        ignore = checked_mask(sample.ignore, "ignore", shape)
        return Case(torch.zeros(shape), mask, ignore, sample.boxes, batch, others=others)
