"""The rows of one model on a few samples. Whatever goes wrong with a sample becomes that sample's status."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from xaibook.datasets.sample import Sample
from xaibook.errors import NotApplicable, describe
from xaibook.experiments.plan import Recipe
from xaibook.explainers.batch import Batch, checked_images
from xaibook.explainers.method import Method
from xaibook.metrics.cost import timed_map
from xaibook.metrics.metric import Case, Score, Unscored, checked_mask
from xaibook.models.devices import BatchLimit
from xaibook.models.engine import Engine, make_engine
from xaibook.models.model import Model


@dataclass
class Job:
    """A sample, and the cells that it still lacks, by their index in the recipe."""

    sample: Sample
    cells: list[int]


class Result(NamedTuple):
    sample: str
    cell: int
    target: int | None
    outcome: Score


def outcome_of(error: BaseException) -> Score:
    if isinstance(error, Unscored):
        return Score(status=error.status, detail=str(error))
    return Score(
        status="not_applicable" if isinstance(error, NotApplicable) else "failed", detail=describe(error)
    )


class Worker:
    """Follows a recipe with one frozen model, in this process."""

    def __init__(self, recipe: Recipe, model: Model, batch_size: int) -> None:
        self.recipe, self.model, self.limit = recipe, model, BatchLimit(batch_size)
        self.engine: Engine | None = None

    def work(self, jobs: Sequence[Job]) -> Iterator[Result]:
        """Yield each result as it is made. A map is computed once, for all of its metrics."""
        groups: dict[tuple[object, ...], list[Job]] = {}
        for job in jobs:
            try:
                checked_images(job.sample.image[None], self.model)
                self._candidates(job.sample)
            except Exception as error:
                yield from self._settle(job, list(job.cells), None, outcome_of(error))
            else:
                groups.setdefault(tuple(job.sample.image.shape), []).append(job)
        for group in groups.values():
            yield from self._work_in_parts(group, alone=False)

    def _work_in_parts(self, jobs: list[Job], *, alone: bool) -> Iterator[Result]:
        """After a lack of memory go on in smaller batches, and after any other error one sample at a time."""
        while pending := [job for job in jobs if job.cells]:
            part = pending[: 1 if alone else self.limit.size]
            try:
                yield from self._work_together(part)
            except Exception as error:
                if self.limit.lowered_by(error):
                    continue
                if len(part) == 1:
                    yield from self._settle(part[0], list(part[0].cells), None, outcome_of(error))
                alone = True

    def _work_together(self, jobs: list[Job]) -> Iterator[Result]:
        images = self.model.place(torch.stack([job.sample.image for job in jobs]))
        self.engine = self.engine or make_engine(self.model, images, self.recipe.precision)
        candidates = [self._candidates(job.sample) for job in jobs]
        ids = [str(job.sample.id) for job in jobs]
        batch = Batch(self.engine, images, candidates, ids, self.recipe.seed, self.limit)

        # No map is made for a sample that none of its metrics could score.
        unscored = [self._unannotated(job, batch) for job in jobs]
        methods = {id(cell.method): cell.method for cell in self.recipe.cells}.values()
        wanted = {
            id(method): [[i for i in job.cells if self.recipe.cells[i].method is method and i not in lacks]
                         for job, lacks in zip(jobs, unscored, strict=True)]
            for method in methods
        }  # fmt: skip
        together = [each for each in methods if not each.costly and all(wanted[id(each)])]
        maps = {id(method): self.maps(method, batch) for method in together}
        for index, job in enumerate(jobs):
            target = batch.targets[index]
            case = self._case(job.sample, batch.single(index), target)
            for cell, outcome in unscored[index].items():
                yield from self._settle(job, [cell], target, outcome)
            for method in methods:
                if cells := wanted[id(method)][index]:
                    timed = method.costly and any(
                        self.recipe.cells[i].metric.name == "seconds" for i in cells
                    )
                    found = (
                        maps[id(method)][index]
                        if id(method) in maps
                        else self.maps(method, case.sample, timed=timed)[0]
                    )
                    for cell in cells:
                        yield from self._settle(job, [cell], target, self._score(cell, case, found))

    def _candidates(self, sample: Sample) -> list[int] | None:
        if self.recipe.targets == "predicted":
            return None
        if self.recipe.targets == "label":
            if sample.label is None:
                raise Unscored("no_annotation", "the sample has no label")
            return [int(sample.label)]
        if not sample.present_classes():
            raise Unscored("no_annotation", "no class maps to an object in the picture")
        return sample.present_classes()

    def _case(self, sample: Sample, batch: Batch, target: int | None = None) -> Case:
        """The sample's annotations, with a blank map. Until the target is known, those of all categories."""
        shape, others = sample.image.shape[-2:], None
        if self.recipe.targets == "present":
            others = checked_mask(sample.mask, "masks", shape) if len(sample.categories) > 1 else None
            if target is not None:
                sample = sample.about(target)
                others = None if others is None or sample.mask is None else others & ~sample.mask.bool()
        masks = checked_mask(sample.mask, "masks", shape), checked_mask(sample.ignore, "ignore", shape)
        return Case(torch.zeros(shape), *masks, sample.boxes, batch, others=others)

    def _unannotated(self, job: Job, batch: Batch) -> dict[int, Score]:
        case, cells = self._case(job.sample, batch), self.recipe.cells
        metrics = {id(cells[index].metric): cells[index].metric for index in job.cells}
        outcomes = {key: metric.unannotated(case) for key, metric in metrics.items()}
        return {index: found for index in job.cells if (found := outcomes[id(cells[index].metric)])}

    def maps(self, method: Method, batch: Batch, *, timed: bool = False) -> Sequence[Tensor | Score]:
        """An error in a batch of several goes up, since one sample must not take its mates with it."""

        def make() -> Tensor:
            return timed_map(method, batch)[0] if timed else method(batch)

        try:
            return list(self.limit.attempt(make) if len(batch.ids) == 1 else make())
        except Exception as error:
            if len(batch.ids) > 1 and not isinstance(error, NotApplicable):
                raise
            return [outcome_of(error)] * len(batch.ids)

    def _score(self, index: int, case: Case, found: Tensor | Score) -> Score:
        if isinstance(found, Score):
            return found
        cell = self.recipe.cells[index]
        try:
            return self.limit.attempt(
                lambda: cell.metric(replace(case, map=found.double(), method=cell.method))
            )
        except Exception as error:
            return outcome_of(error)

    @staticmethod
    def _settle(job: Job, cells: list[int], target: int | None, outcome: Score) -> Iterator[Result]:
        for cell in cells:
            job.cells.remove(cell)
            yield Result(str(job.sample.id), cell, target, outcome)
