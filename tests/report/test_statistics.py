import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from xaibook import report
from xaibook.report.comparisons import rate_gap_interval
from xaibook.report.published import published


@given(st.lists(st.integers(-100, 100), min_size=2, max_size=40, unique=True))
def test_the_t_interval_equals_scipys(values):
    found = report.estimate([*values, math.nan], level=0.9)
    assert found[1:3] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval(0.9), abs=1e-9)
    assert (found.n, found.not_ok) == (len(values), 1)


@given(st.lists(st.booleans(), min_size=1, max_size=60))
def test_wilsons_interval_equals_scipys_and_holds_its_mean(hits):
    found = report.rate(hits)
    expected = stats.binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    assert found[1:3] == pytest.approx(expected, abs=1e-9)
    assert 0 <= found.low <= found.mean <= found.high <= 1


def test_an_exact_estimate_has_no_width():
    assert report.Estimate.exact(3, n=8) == (3, 3, 3, 8, 0)


def test_paired_hits_follow_bonett_and_price():
    wins, losses = (9 + 1) / 42, (3 + 1) / 42
    reach = 1.959964 * math.sqrt((wins + losses - (wins - losses) ** 2) / 42)
    found = rate_gap_interval(np.repeat([1.0, -1, 0], [9, 3, 28]))
    assert found[:3] == pytest.approx((6 / 40, wins - losses - reach, wins - losses + reach))
    assert rate_gap_interval(np.ones(2)).low < 0


def test_the_records_outrank_the_summary():
    assert published("transfer", "pointing_game")["PVTv2-B2", "grad_cam"] == 0.84
