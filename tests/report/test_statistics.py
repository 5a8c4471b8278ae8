import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.stats.proportion import proportion_confint
from statsmodels.stats.weightstats import DescrStatsW

from xaibook.report.claims import allowed_range, judge, verdict
from xaibook.report.published import published, read_published
from xaibook.report.statistics import Estimate, mean_interval, rate_gap_interval, rate_interval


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


@pytest.mark.parametrize(
    ("test", "interval", "exact", "altered"),
    [
        ("above", (0.6, 0.9), "reproduced", "supported"),
        ("above", (0.4, 0.9), "inconclusive", "inconclusive"),
        ("above", (0.1, 0.4), "contradicted", "contradicted"),
        ("below", (0.1, 0.4), "reproduced", "supported"),
        ("below", (0.6, 0.9), "contradicted", "contradicted"),
        ("value", (0.45, 0.55), "reproduced", "supported"),
        ("value", (0.0, 1.0), "inconclusive", "inconclusive"),
        ("value", (0.7, 0.8), "contradicted", "inconclusive"),
        ("equivalent", (0.45, 0.55), "reproduced", "supported"),
        ("equivalent", (0.7, 0.8), "contradicted", "contradicted"),
        ("above", (math.nan, math.nan), "inconclusive", "inconclusive"),
    ],
)
def test_verdicts_follow_the_interval(test, interval, exact, altered):
    found, allowed = Estimate(sum(interval) / 2, *interval, 30), allowed_range(test, 0.5, 0.1)
    assert [verdict(test, allowed, found, altered=each) for each in (False, True)] == [exact, altered]


def test_the_ledger_names_departures_and_needs_every_claim():
    evidence = dict.fromkeys(read_published("transfer_claims")["id"], "No weights.")
    ledger = judge(
        "transfer", evidence | {"1": Estimate(-0.2, -0.3, -0.1, 50)}, ["fewer photos", "other masks"]
    )
    assert " ".join(ledger.columns) == "paper id claim published measured low high n verdict reason"
    assert ledger["verdict"].tolist() == ["contradicted"] + ["not run"] * (len(evidence) - 1)
    assert ledger["reason"][0].endswith("Departures: fewer photos; other masks.")
    with pytest.raises(ValueError, match="each claim"):
        judge("transfer", {"1": "x"}, [])


def test_no_departure_touches_an_unaltered_claim():
    evidence = dict.fromkeys(read_published("ascent_claims")["id"], Estimate(2, 2, 2, 1))
    verdicts = judge("ascent", evidence, ["fewer birds"], ["4a"]).set_index("id")["verdict"]
    assert (verdicts["4a"], verdicts["4b"]) == ("reproduced", "supported")


def test_the_records_outrank_the_summary():
    assert published("transfer", "pointing_game")["PVTv2-B2", "grad_cam"] == 0.84
