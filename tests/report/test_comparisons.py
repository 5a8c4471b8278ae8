import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import balanced_accuracy_score
from statsmodels.stats.meta_analysis import effectsize_smd

import xaibook as xb
from xaibook import report
from xaibook.explainers.catalog import METHODS
from xaibook.store.table import COLUMNS, CURVE_COLUMNS, as_table


def cells(shown):
    rows = re.findall("<tr><td>(.*?)</td></tr>", shown.html)
    return [row.replace("&lt;\xa0", "< ").split("</td><td>") for row in rows]


def row(seed, method, sample, value, settings="{}"):
    scored = value is not None
    return {
        "dataset": "d", "model": f"Net (seed {seed})", "seed": 0, "method": method, "metric": "deletion",
        "settings": settings, "sample": sample, "target": 0, "value": value, "detail": "",
        "status": "ok" if scored else "degenerate",
        "fractions": [0, 1] if scored else None, "curve": [1, value] if scored else None,
    }  # fmt: skip


@pytest.fixture
def two_seeds():
    layer = '{"method.layer": "a"}'
    rows = [row(1, "grad_cam", "x", None, layer), row(2, "grad_cam", "x", 0.2, layer)]
    rows += [row(1, "grad_cam", "y", 0.1, layer), row(2, "grad_cam", "y", 0.3, layer)]
    rows += [row(1, "random", "x", 0.8), row(2, "random", "x", 0.6)]
    return as_table(rows, COLUMNS + CURVE_COLUMNS)


def test_seeds_are_averaged_after_a_degenerate_map_takes_its_own_seeds_random_score(two_seeds):
    scores = report.Scores(report.over_seeds(two_seeds), "deletion")
    assert scores.values("Net", "grad_cam").to_dict() == pytest.approx({"x": 0.5, "y": 0.2})
    assert scores.mean("Net", "grad_cam").n == 2
    assert scores.curve("Net", "grad_cam")[1].mean == pytest.approx(0.35)
    assert report.over_seeds(two_seeds, degenerate=0)["value"][0] == pytest.approx(0.1)
    assert two_seeds["status"][0] == "degenerate"  # the caller's table is untouched
    with pytest.raises(xb.XaibookError, match='add the "random" control'):
        report.over_seeds(two_seeds[:4])


def test_a_sample_that_fails_in_one_seed_has_no_average(two_seeds):
    two_seeds.loc[3, ["value", "status"]] = np.nan, "failed"
    merged = report.over_seeds(two_seeds)
    assert list(merged["status"]) == ["ok", "failed", "ok"]
    assert report.Scores(merged, "deletion").mean("Net", "grad_cam")[3:] == (1, 1)


def test_select_matches_a_methods_settings(two_seeds):
    assert len(report.select(two_seeds, [("grad_cam", {"layer": "a"})])) == 4
    with pytest.raises(xb.XaibookError, match="no grad_cam at settings"):
        report.select(two_seeds, ["grad_cam"])
    smoothed = two_seeds.assign(method="smoothgrad", settings="{}")
    assert len(report.select(smoothed, [("smoothgrad", METHODS["smoothgrad"].defaults)])) == 6


@given(st.integers(0, 1000))
def test_the_mean_over_classes_is_balanced_accuracy_with_welchs_interval(seed):
    draws = np.random.default_rng(seed)
    truth = np.repeat([0, 1], [60, 20])
    answers = np.where(draws.random(80) < 0.6, truth, 1 - truth)
    hits = (truth == answers).astype(float)
    found = report.estimate(hits, truth)
    assert found.mean == pytest.approx(balanced_accuracy_score(truth, answers))
    welch = stats.ttest_ind(hits[:60] / 2, -hits[60:] / 2, equal_var=False).confidence_interval()
    assert (found.low, found.high) == pytest.approx(tuple(welch))


def test_the_least_gap_is_bonferroni_corrected():
    gaps = np.random.default_rng(0).normal([[1], [0.3], [2]], 1, (3, 40))
    interval = stats.ttest_1samp(gaps[1], 0).confidence_interval(1 - 0.05 / 3)
    assert report.least(gaps)[:3] == pytest.approx((gaps[1].mean(), *interval))
    assert report.least([gaps[0], []]).n == 0


def test_cohens_d_equals_statsmodels_and_repeating_a_seed_does_not_narrow_it():
    first, second = np.random.default_rng(0).normal([[1], [0]], [[1], [2]], (2, 300))
    hedges, variance = effectsize_smd(
        first.mean(), first.std(ddof=1), 300, second.mean(), second.std(ddof=1), 300
    )
    found = report.cohens_d(first, second)
    assert found.mean == pytest.approx(hedges / (1 - 3 / (4 * 600 - 9)))
    assert found.high - found.low == pytest.approx(2 * 1.96 * variance**0.5, rel=0.1)
    thrice = report.cohens_d(np.tile(first, (3, 1)).T, np.tile(second, (3, 1)).T)
    assert thrice[:4] == pytest.approx(found[:4], rel=0.01)
    assert report.cohens_d([1.0], [2.0]).n == 0


def test_paired_tests_equal_scipys_times_their_number():
    first, second = np.random.default_rng(1).normal([[[0.6], [0.0], [3]], [[0], [0], [0]]], 1, (2, 3, 30))
    tests = stats.ttest_rel(first, second, axis=1)
    table = report.paired_table(dict(zip("abc", first - second, strict=True)))
    frame = table.to_frame()
    assert frame["t"].tolist() == pytest.approx(tests.statistic, rel=1e-9)
    assert frame["p"].tolist() == pytest.approx(np.minimum(3 * tests.pvalue, 1), rel=1e-9)
    assert frame["Difference low"].tolist() == pytest.approx(tests.confidence_interval(1 - 0.05 / 3).low)
    assert [row[3] for row in cells(table)] == [*(f"{p:.3f}" for p in frame["p"][:2]), "< 0.001"]


def test_a_two_by_two_anova_is_three_squared_paired_t_tests():
    a, b, c, d = np.random.default_rng(0).normal([[0], [0.5], [1], [2.5]], 1, (4, 25))
    levels = [("x", "u"), ("x", "v"), ("y", "u"), ("y", "v")]
    table = report.anova_table(dict(zip(levels, map(pd.Series, (a, b, c, d)), strict=True)), ("A", "B"))
    found = cells(table)
    expected = stats.ttest_1samp([a + b - c - d, a - b + c - d, a - b - c + d], 0, axis=1)
    assert [each[0] for each in found] == ["A", "B", "A × B"]
    assert table.to_frame()["F"].tolist() == pytest.approx(expected.statistic**2)
    assert table.to_frame()["Degrees of freedom error"].tolist() == [24] * 3
    assert found[2][3] == f"{expected.pvalue[2]:.3f}"


def test_charts_keep_a_readers_text_as_text_and_state_their_values():
    name, found = '<b>"$\\x$"', report.estimate([0.2, 0.3, 0.4])
    for shown in (
        report.interval_plot(
            [(name, name, name, found, 0.5), (name, "b", "random", report.estimate([]), None)], name, name
        ),
        report.line_plot([(name, name, x, found) for x in (1, 2)], name, name, name, doubling=True),
    ):
        assert "<b>" not in shown.html
        assert re.search(r'alt="[^"]*0\.30', shown.html)


def test_an_unpaired_lead_is_welchs_with_bonferronis_correction():
    first, second = np.random.default_rng(0).normal(size=(2, 30))
    expected = stats.ttest_ind(first, 3 * second[:8], equal_var=False).confidence_interval(0.975)
    found = report.lead([(first + 9, second), ([*first, np.nan], 3 * second[:8])])
    assert (found.low, found.high) == pytest.approx(expected)
    assert (found.n, found.not_ok) == (38, 1)
    assert report.lead([(first, second), (first, [])]).n == 0


def test_a_bootstrap_is_scipys_and_a_negated_estimate_swaps_its_ends():
    values = np.random.default_rng(0).exponential(size=200)
    expected = stats.bootstrap([values], np.std, method="percentile", rng=0).confidence_interval
    found = report.bootstrap([*values, np.nan], lambda x: x.std(-1))
    assert found == pytest.approx((values.std(), *expected, 200, 1), abs=0.02)
    assert -found == (-found.mean, -found.high, -found.low, 200, 1)
    assert np.isnan(report.bootstrap(values[:9], lambda x: x.std(-1)).low)
    assert report.bootstrap([], np.std).n == 0
