import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score, roc_curve

import xaibook as xb
from xaibook import report

twins = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=9)


@given(twins)
def test_the_areas_and_curves_are_sklearns_with_ties(pairs):
    clean, attacked = np.array(pairs).T
    both = np.repeat([0, 1], len(pairs)), np.concatenate([clean, attacked])
    assert report.detection(clean, attacked).mean == pytest.approx(roc_auc_score(*both))
    assert report.detection(clean, attacked, "aupr").mean == pytest.approx(average_precision_score(*both))
    alarms, caught, _ = roc_curve(*both, drop_intermediate=False)
    for at, found in report.detection_curve(clean, attacked).items():
        assert found.mean == pytest.approx(caught[alarms <= at + 1e-9].max())
    precision, recall = (each[:-1] for each in precision_recall_curve(*both)[:2])
    for at, found in report.detection_curve(clean, attacked, "aupr").items():
        assert found.mean == pytest.approx(precision[recall >= at - 1e-9].max())


def test_the_interval_has_the_closed_forms_width_and_keeps_twins_together():
    clean, other = np.random.default_rng(0).normal(size=(2, 300))
    apart = report.detection(clean, other)
    assert apart.high - apart.low == pytest.approx(2 * 1.96 * (601 / 12 / 300**2) ** 0.5, rel=0.15)
    paired = report.detection(clean, clean + 1)
    assert paired.mean == pytest.approx(norm.cdf(0.5**0.5), abs=0.02)
    assert paired.high - paired.low < (apart.high - apart.low) / 2


def test_attacks_are_averaged_and_a_photo_with_a_gap_is_counted():
    found = report.detection([1, 2, 3], [[5, 0], [6, 0], [np.nan, 9]])
    assert (found.mean, found.n, found.not_ok) == (0.5, 2, 1)
    with pytest.raises(xb.XaibookError, match="as many rows"):
        report.detection([1, 2], [1])


@pytest.mark.parametrize("function", [report.detection, report.detection_curve])
def test_a_misspelt_measure_is_refused(function):
    with pytest.raises(xb.XaibookError, match="Did you mean 'auroc'"):
        function([1, 2], [3, 4], "AUROC")


def test_a_gap_reads_each_score_in_its_better_direction():
    clean = np.arange(4.0)
    backwards, blind = (clean, clean - 10), (clean, clean)
    assert report.detection_gap(backwards, blind).mean == 0.5
    assert report.detection_gap(blind, backwards).mean == -0.5


def test_correct_keeps_the_right_answers_and_the_unlabelled_in_order():
    predicted = pd.DataFrame({"sample": [*"ccbad"], "target": [1, 1, 2, 3, None]})
    labelled = pd.DataFrame({"sample": [*"abcd"], "target": [None, 7, 1, 1]})
    assert report.correct(predicted, labelled) == ["c", "a"]
    with pytest.raises(xb.XaibookError, match="lacks sample 'd'"):
        report.correct(predicted, labelled[:3])
