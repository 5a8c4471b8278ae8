import math
from types import SimpleNamespace

import pytest

import xaibook as xb
from xaibook.experiments.studies import Outcome, make_study
from xaibook.papers.ascent import recipes
from xaibook.report.concept_models import search_table


class Peaked:
    """A chapter whose models do best at one learning rate."""

    parameters = SimpleNamespace(offset_share=0.1)

    def __init__(self, peak):
        self.peak = peak

    def study(self, kind, keep, **settings):
        epoch = {"tpr": 1 / (1 + abs(math.log(settings["rate"] / self.peak))), "accuracy": 0.5}
        history = [epoch | {"tpr": 0}, epoch]
        return Outcome({}, {"history": history}, b"" if keep else None, make_study(kind, settings))


def tune(peak, rates, **design):
    return recipes.tune(Peaked(peak), {"monitor": "tpr"} | design, rates, [5, 6], keep=True)


@pytest.mark.parametrize(
    ("peak", "tried"), [(2, [1, 2, 4]), (8, [1, 2, 4, 8, 16]), (0.5, [0.25, 0.5, 1, 2, 4])]
)
def test_the_grid_grows_until_the_best_rate_is_inside_it(peak, tried):
    tuned = tune(peak, [1, 2, 4])
    assert (tuned.rate, list(tuned.tried)) == (peak, tried)
    assert [(run.study.seed, run.study.rate) for run in tuned.runs] == [(5, peak), (6, peak)]
    assert [run.weights is not None for run in tuned.runs] == [True, False]
    assert search_table({"Mine": tuned}, "").html.count("100.0 (50) ✓") == 1


def test_one_rate_is_no_search_and_a_search_ends():
    assert list(tune(8, [1]).tried) == [1]
    assert len(tune(1e9, [1, 2]).tried) == 2 + recipes.MOST_WIDENINGS
    with pytest.raises(xb.XaibookError, match="at least one learning rate"):
        tune(1, [])


@pytest.mark.parametrize(("fusion", "rate"), [("code", 0.2), ("paper", 0.2), ("none", None)])
def test_only_a_model_with_offsets_gets_a_rate_for_them(fusion, rate):
    assert tune(2, [2], fusion=fusion).runs[0].study.offset_rate == rate
