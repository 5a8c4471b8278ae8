"""Check a recording's trainings: train each design once more, and compare it with the recorded seeds."""

import os
import random
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from xaibook.datasets.catalog import load_dataset
from xaibook.errors import DataMissing, WeightsUnavailable
from xaibook.experiments.checks import Checks
from xaibook.experiments.studies import Outcome, recorded_outcomes, run_cached, short_id
from xaibook.experiments.training import Trained, recorded_classifiers, train
from xaibook.models.devices import choose_device
from xaibook.store.recording import Recording

SPREADS = 3  # how many standard deviations a retrained score may lie from the seeds' mean
_OTHER_DATA = "This copy of its data is not the recorded one, so the scores would not compare."
TestScores = Mapping[
    str, pd.Series
]  # by measure, each test image's score from 0 to 1, indexed by its stratum


@dataclass(frozen=True)
class _Design:
    label: str
    seeds: Sequence[TestScores]
    seconds: float
    again: Callable[[], TestScores]


def retrain(recording: Recording, checks: Checks, *, seed: int = 0, device: str = "auto") -> None:
    """Train one random seed of each design from nothing, and add what that shows to `checks`."""
    designs = list(_designs(recording, random.Random(seed), device))
    if not designs:
        checks.notes.append("Nothing was retrained, because this chapter trains nothing.")
        return
    minutes = sum(each.seconds for each in designs) / 60
    print(f"Retraining {len(designs)} models, which took {minutes:.0f} minutes to record.", file=sys.stderr)
    with _empty_cache():
        for design in designs:
            try:
                fresh = design.again()
            except (DataMissing, WeightsUnavailable) as error:
                checks.notes.append(f"{design.label}: not retrained. {error}")
                continue
            checks.rows += max(map(len, fresh.values()))
            for measure, values in fresh.items():
                agrees, text = compare(values, [each[measure] for each in design.seeds])
                (checks.notes if agrees else checks.problems).append(f"{design.label}, {measure}: {text}")


def compare(fresh: pd.Series, seeds: Sequence[pd.Series]) -> tuple[bool, str]:
    """Whether a score lies within the seeds' spread, and a sentence that says so.

    A few seeds can agree by chance, and one has no spread. So the spread is at least the standard error
    that the test images give a share, with a hit and a miss added so that a perfect score has one too.
    """
    now, *means = (each.groupby(level=0).mean().mean() for each in (fresh, *seeds))
    strata = seeds[0].groupby(level=0)
    shares = (strata.sum() + 1) / (strata.count() + 2)
    error = np.sqrt((shares * (1 - shares) / (strata.count() + 2)).sum()) / len(shares)
    spread = np.std(means, ddof=1) if len(means) > 1 else 0.0
    source = f"the spread of {len(means)} seeds" if spread > error else "the test images' standard error"
    reach = SPREADS * max(spread, error)
    text = f"retrained {now:.3f}, recorded {np.mean(means):.3f} ± {reach:.3f} ({SPREADS} times {source})."
    return bool(abs(now - np.mean(means)) <= reach), text


def _designs(recording: Recording, draws: random.Random, device: str) -> Iterator[_Design]:
    classifiers: dict[str, list[Trained]] = {}
    for each in recorded_classifiers(recording).values():
        classifiers.setdefault(replace(each.training, seed=0).as_json(), []).append(each)
    for seeds in classifiers.values():
        one = draws.choice(seeds)
        again = partial(_classifier_again, one, device)
        yield _Design(one.name, [_balanced(each) for each in seeds], one.facts["seconds"], again)

    studies: dict[str, list[Outcome]] = {}
    for outcome in recorded_outcomes(recording).values():
        if outcome.study.test_scores(outcome):
            studies.setdefault(replace(outcome.study, seed=0).key(), []).append(outcome)
    for outcomes in studies.values():
        drawn = draws.choice(outcomes)
        label = f"{drawn.study.kind} {short_id(drawn.study.key())}"
        again = partial(_study_again, drawn, device)
        yield _Design(label, [_pooled(each) for each in outcomes], drawn.facts["seconds"], again)


def _balanced(trained: Trained) -> TestScores:
    rows = trained.predictions
    return {"balanced accuracy": (rows["label"] == rows["predicted"]).astype(float).set_axis(rows["label"])}


def _pooled(outcome: Outcome) -> TestScores:
    test_scores = outcome.study.test_scores(outcome).items()
    return {name: pd.Series(np.asarray(each, float), [0] * len(each)) for name, each in test_scores}


def _classifier_again(recorded: Trained, device: str) -> TestScores:
    training = replace(recorded.training, shapley=None)
    tested = load_dataset(training.dataset, split="test", **training.options).ids
    if tested != list(recorded.predictions["sample"]):
        raise DataMissing(_OTHER_DATA)
    return _balanced(train(training, device))


def _study_again(recorded: Outcome, device: str) -> TestScores:
    prints: dict[str, str] = {}
    if not recorded.read_the_same(prints):
        raise DataMissing(_OTHER_DATA)
    return _pooled(run_cached(recorded.repeatable(), choose_device(device), prints))


@contextmanager
def _empty_cache() -> Iterator[None]:
    """The reader's own cache would answer in place of the training."""
    former = os.environ.get("XAIBOOK_CACHE")
    with tempfile.TemporaryDirectory(prefix="xaibook-") as folder:
        os.environ["XAIBOOK_CACHE"] = folder
        try:
            yield
        finally:
            del os.environ["XAIBOOK_CACHE"]
            os.environ.update({} if former is None else {"XAIBOOK_CACHE": former})
