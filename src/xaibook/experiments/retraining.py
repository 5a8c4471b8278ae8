"""Check a recording's trainings: train each design once more, and compare it with the recorded seeds."""

import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from xaibook.errors import DataMissing, WeightsUnavailable
from xaibook.experiments.checks import Checks
from xaibook.experiments.context import Context
from xaibook.experiments.studies import Outcome
from xaibook.models.devices import choose_device
from xaibook.user_code import no_imports

SPREADS = 3  # how many standard deviations a retrained score may lie from the seeds' mean


@no_imports()
def retrain(recorded: Iterable[Outcome], checks: Checks, *, seed: int = 0, device: str = "auto") -> None:
    """Train one random seed of each design from nothing, and add what that shows to `checks`."""
    designs = defaultdict(list)
    for outcome in recorded:
        if outcome.study.test_scores(outcome):
            designs[replace(outcome.study, seed=0).key()].append(outcome)
    if not designs:
        checks.notes.append("Nothing was retrained, because this chapter trains nothing.")
        return
    draws = random.Random(seed)
    drawn = [draws.choice(seeds) for seeds in designs.values()]
    minutes = sum(outcome.facts["seconds"] for outcome in drawn) / 60
    print(f"Retraining {len(designs)} models, which took {minutes:.0f} minutes to record.", file=sys.stderr)
    # The reader's own cache would answer in place of the training.
    with tempfile.TemporaryDirectory(prefix="xaibook-") as empty:
        context = Context(choose_device(device), cache=Path(empty))
        for outcome, seeds in zip(drawn, designs.values(), strict=True):
            try:
                _retrain_one(outcome, seeds, context, checks)
            except (DataMissing, WeightsUnavailable) as error:
                checks.notes.append(f"{outcome.study.label()}: not retrained. {error}")


def compare(fresh: pd.Series, seeds: Sequence[pd.Series]) -> tuple[bool, str]:
    """Say whether a score lies within the seeds' spread, and give a sentence that says so.

    Each Series holds the test images' scores, indexed by stratum. A few seeds can agree by chance, and one
    has no spread. So the spread is at least the standard error that the test images give a share, with a hit
    and a miss added so that a perfect score has one too.
    """
    now, *means = (scores.groupby(level=0).mean().mean() for scores in (fresh, *seeds))
    strata = seeds[0].groupby(level=0)
    shares = (strata.sum() + 1) / (strata.count() + 2)
    error = np.sqrt((shares * (1 - shares) / (strata.count() + 2)).sum()) / len(shares)
    spread = np.std(means, ddof=1) if len(means) > 1 else 0.0
    source = f"the spread of {len(means)} seeds" if spread > error else "the test images' standard error"
    margin = SPREADS * max(spread, error)
    text = f"retrained {now:.3f}, recorded {np.mean(means):.3f} ± {margin:.3f} ({SPREADS} times {source})."
    return bool(abs(now - np.mean(means)) <= margin), text


def _retrain_one(outcome: Outcome, seeds: Sequence[Outcome], context: Context, checks: Checks) -> None:
    study = outcome.study.to_retrain(outcome, context)
    if study is None:
        raise DataMissing("This copy of its data is not the recorded one, so the scores would not compare.")
    fresh = _test_scores(context.outcome(study))
    checks.rows += max(map(len, fresh.values()))
    for measure, scores in fresh.items():
        agrees, text = compare(scores, [_test_scores(seed)[measure] for seed in seeds])
        (checks.notes if agrees else checks.problems).append(f"{outcome.study.label()}, {measure}: {text}")


def _test_scores(outcome: Outcome) -> dict[str, pd.Series]:
    by_measure = {}
    for measure, values in outcome.study.test_scores(outcome).items():
        scores = pd.Series(values, dtype=float)
        by_measure[measure] = scores if scores.index.name == "label" else scores.set_axis([0] * len(scores))
    return by_measure
