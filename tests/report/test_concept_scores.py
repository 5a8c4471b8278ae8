import numpy as np
import pandas as pd
import pytest
from scipy import stats

from xaibook.report.concept_scores import ConceptScores, distribution_plot

STILL = pd.Series(np.zeros(10))  # no fold matters


def scores(by_seed, folds=STILL):
    values = pd.DataFrame(by_seed).stack().rename_axis(["seed", "concept"])
    return ConceptScores(values, pd.Series(folds))


def test_concepts_alone_give_students_and_welchs_intervals():
    first, second = np.random.default_rng(0).normal(size=(2, 30)) * [[1], [3]]
    pairs = [
        (scores([first]).estimate(), stats.ttest_1samp(first, 0)),
        (scores([first]).minus(scores([second])), stats.ttest_rel(first, second)),
        (scores([first]).lead(scores([second])), stats.ttest_ind(first, second, equal_var=False)),
    ]
    for found, test in pairs:
        assert found[1:3] == pytest.approx(tuple(test.confidence_interval()))


def test_seeds_alone_give_students_interval_over_their_means():
    means = [0.1, 0.2, 0.6]
    found = scores([[mean] * 50 for mean in means]).estimate()
    assert found[1:3] == pytest.approx(tuple(stats.ttest_1samp(means, 0).confidence_interval()))


def test_photos_alone_give_the_jackknifes_interval_and_cancel_in_a_lead():
    photos = np.random.default_rng(1).normal(size=10)
    without = [np.delete(photos, fold).mean() for fold in range(10)]
    own = scores([[photos.mean()] * 5], without)
    assert own.estimate()[1:3] == pytest.approx(tuple(stats.ttest_1samp(photos, 0).confidence_interval()))
    rival = [0.0, 0.1, 0.3]
    assert own.lead(scores([rival], without)) == pytest.approx(
        scores([[photos.mean()] * 5]).lead(scores([rival]))
    )


def test_the_distributions_alt_text_has_each_median():
    plot = distribution_plot({"FaCT": pd.Series([0.1, 0.3, 0.9]), "CRP": pd.Series([0.0, 0.2])}, "C²", "")
    assert "FaCT 0.30, CRP 0.10" in plot.html
