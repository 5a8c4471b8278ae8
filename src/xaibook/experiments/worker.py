"""The rows of one model on a few samples. Whatever goes wrong with a sample becomes that sample's status."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xaibook.datasets.sample import Sample
from xaibook.errors import NotApplicable, describe
from xaibook.experiments.plan import Cell, Plan, Targets
from xaibook.explainers.batch import Batch
from xaibook.explainers.inputs import check_classes, checked_images
from xaibook.explainers.method import Method
from xaibook.metrics.case import Case, Unscored
from xaibook.metrics.metric import Metric, Outcome
from xaibook.metrics.score import checked_mask
from xaibook.models.model import Model


@dataclass
class Job:
    """A sample, the cells that it still lacks (by their index in the plan), and what has been found."""

    sample: Sample
    cells: list[int]
    outcomes: dict[int, Outcome]
    target: int | None = None

    def pending(self) -> list[int]:
        return [index for index in self.cells if index not in self.outcomes]


def outcome_of(error: Exception) -> Outcome:
    if isinstance(error, Unscored):
        return Outcome(math.nan, error.status, str(error))
    return Outcome(
        math.nan, "not_applicable" if isinstance(error, NotApplicable) else "failed", describe(error)
    )


def work(plan: Plan, model: Model, jobs: Sequence[Job], batch_size: int) -> None:
    """Fill in each job's target and outcomes. Each map is computed once, for all of its metrics."""
    groups: dict[tuple[object, ...], list[tuple[Job, Case]]] = {}
    for job in jobs:
        try:
            case = _prepare(plan, model, job)
        except Exception as error:
            job.outcomes |= dict.fromkeys(job.cells, outcome_of(error))
            continue
        # Samples that need the same work go through the model together.
        groups.setdefault((job.sample.image.shape, *job.pending()), []).append((job, case))

    for group in groups.values():
        cases = [case for _, case in group]
        images = model.place(torch.stack([job.sample.image for job, _ in group]))
        targets = torch.tensor([case.target for case in cases], device=images.device)
        batch = Batch(model, images, targets, [case.id for case in cases], plan.seed, batch_size)
        for method, cells in _by_method(plan.cells, group[0][0].pending()):
            for (job, case), found in zip(group, _maps(method, batch), strict=True):
                for index in cells:
                    job.outcomes[index] = _score(plan.cells[index].metric, case, found)


def _prepare(plan: Plan, model: Model, job: Job) -> Case:
    """Choose the target, and settle the cells that no map could score."""
    image = model.place(checked_images(job.sample.image[None], model))
    job.target = _choose_target(model, image, job.sample, plan.targets)
    sample = job.sample.about(job.target) if plan.targets == "present" else job.sample
    shape = image.shape[-2:]
    mask, ignore = checked_mask(sample.mask, "masks", shape), checked_mask(sample.ignore, "ignore", shape)
    case = Case(
        torch.zeros(shape), mask, ignore, sample.boxes, model, image[0], job.target, str(sample.id), plan.seed
    )
    for index in job.cells:
        if outcome := plan.cells[index].metric.unannotated(case):
            job.outcomes[index] = outcome
    return case


def _choose_target(model: Model, image: Tensor, sample: Sample, rule: Targets) -> int:
    if rule == "predicted":
        return int(model(image).argmax())
    if rule == "label":
        candidates, lacking = [] if sample.label is None else [int(sample.label)], "the sample has no label"
    else:
        candidates, lacking = sample.present_classes(), "no class maps to an object in the picture"
    if not candidates:
        raise Unscored("no_annotation", lacking)
    logits = model(image)
    check_classes(torch.tensor(candidates), logits)
    return candidates[int(logits[0, candidates].argmax())]


def _by_method(cells: Sequence[Cell], pending: Sequence[int]) -> list[tuple[Method, list[int]]]:
    groups: dict[int, tuple[Method, list[int]]] = {}
    for index in pending:
        groups.setdefault(id(cells[index].method), (cells[index].method, []))[1].append(index)
    return list(groups.values())


def _maps(method: Method, batch: Batch) -> list[Tensor | Outcome]:
    try:
        return list(method(batch))
    except Exception as error:
        if len(batch.images) == 1 or isinstance(error, NotApplicable):
            return [outcome_of(error)] * len(batch.images)
    # One sample may be the cause, and must not take its batch mates with it.
    return [found for alone in batch.singles() for found in _maps(method, alone)]


def _score(metric: Metric, case: Case, found: Tensor | Outcome) -> Outcome:
    if isinstance(found, Outcome):
        return found
    try:
        return metric(replace(case, map=found.double()))
    except Exception as error:
        return outcome_of(error)
