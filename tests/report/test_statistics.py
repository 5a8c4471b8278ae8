import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats.proportion import proportion_confint
from statsmodels.stats.weightstats import DescrStatsW

from xaibook.report.published import published
from xaibook.report.statistics import mean_interval, rate_gap_interval, rate_interval


@given(st.lists(st.integers(-100, 100), min_size=2, max_size=40, unique=True))
def test_the_t_interval_equals_statsmodels(values):
    found = mean_interval(np.array([*values, math.nan]))
    assert (found.low, found.high) == pytest.approx(DescrStatsW(values).tconfint_mean())
    assert (found.n, found.not_ok) == (len(values), 1)


@given(st.lists(st.booleans(), min_size=1, max_size=60))
def test_wilsons_interval_equals_statsmodels(hits):
    found = rate_interval(np.array(hits, float))
    assert (found.low, found.high) == pytest.approx(proportion_confint(sum(hits), len(hits), method="wilson"))


def test_paired_hits_follow_bonett_and_price():
    wins, losses = (9 + 1) / 42, (3 + 1) / 42
    reach = 1.959964 * math.sqrt((wins + losses - (wins - losses) ** 2) / 42)
    found = rate_gap_interval(np.repeat([1.0, -1, 0], [9, 3, 28]))
    assert found[:3] == pytest.approx((6 / 40, wins - losses - reach, wins - losses + reach))
    assert rate_gap_interval(np.ones(2)).low < 0


def test_the_records_outrank_the_summary():
    assert published("transfer", "pointing_game")["PVTv2-B2", "grad_cam"] == 0.84
