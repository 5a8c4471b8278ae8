import json
import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats.proportion import proportion_confint

import xaibook as xb
from xaibook import paths
from xaibook.experiments.checks import Checks
from xaibook.experiments.retraining import compare, retrain
from xaibook.experiments.studies import recorded_outcomes
from xaibook.store.recording import read_recording


def hits(right, count=1000):
    return pd.Series(np.arange(count) < right, [0] * count, float)


def test_the_seeds_spread_sets_the_reach_where_it_is_the_larger():
    seeds = [hits(700), hits(750), hits(800)]
    agrees, text = compare(hits(890), seeds)
    assert (agrees, text) == (
        True,
        "retrained 0.890, recorded 0.750 ± 0.150 (3 times the spread of 3 seeds).",
    )
    assert not compare(hits(910), seeds)[0]
    assert not compare(hits(590), seeds)[0]


@pytest.mark.parametrize("seeds", [1, 3])
def test_with_no_spread_the_reach_is_three_standard_errors(seeds):
    low, high = proportion_confint(800, 1000, alpha=0.0027)
    inside = [compare(hits(right), [hits(800)] * seeds)[0] for right in range(750, 851)]
    assert inside == [low <= right / 1000 <= high for right in range(750, 851)]


def test_a_rare_class_counts_as_much_as_a_common_one():
    def of(rare):
        return pd.Series([1.0] * 990 + [rare] * 10, [0] * 990 + [1] * 10)

    assert compare(of(0.0), [of(1.0)])[1].startswith("retrained 0.500, recorded 1.000")


@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.data())
def test_a_run_that_repeats_a_recorded_seed_always_agrees(counts, data):
    assert compare(hits(data.draw(st.sampled_from(counts)), 50), [hits(each, 50) for each in counts])[0]


@pytest.fixture
def recording(tmp_path):
    chapter = xb.Chapter("tiny", {"book": {}}, {"mode": "compute", "results_dir": str(tmp_path / "run")})
    data = ("simulated_wafers", {"per_class": 20})
    for seed in (0, 1):
        chapter.train("CNN", ("small", {"family": "resnet"}), data, seed, steps=2, epochs=1)
    chapter.study("metric_trial", maps=[["random", {}]], metrics=[["ebpg", {}]], n=20, n_train=300)
    chapter.conclude()
    return read_recording(tmp_path / "run")


@pytest.mark.slow
def test_retraining_bypasses_the_cache_and_catches_results_that_the_recipe_does_not_give(recording, capsys):
    cache, before = os.environ["XAIBOOK_CACHE"], sorted(paths.cache_dir().rglob("*"))
    capsys.readouterr()
    retrain(recorded_outcomes(recording).values(), honest := Checks())
    assert honest.problems == []
    assert [note.split(": ")[0].split(", ")[1] for note in honest.notes] == ["balanced accuracy", "accuracy"]
    assert "Trying the metrics" in capsys.readouterr().err  # which a study from the cache does not print
    assert (os.environ["XAIBOOK_CACHE"], sorted(paths.cache_dir().rglob("*"))) == (cache, before)

    predictions, studies = recording.tables["predictions"], recording.tables["studies"]
    predictions["predicted"] = predictions["label"]
    studies["facts"] = json.dumps(json.loads(studies["facts"][0]) | {"data": {}})
    retrain(recorded_outcomes(recording).values(), flattered := Checks())
    assert len(flattered.problems) == 1
    assert "recorded 1.000" in flattered.problems[0]
    assert "not retrained. This copy of its data is not the recorded one" in flattered.notes[0]
