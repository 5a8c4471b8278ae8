import re

import numpy as np
import pandas as pd
import pytest
import scikit_posthocs
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from xaibook import report
from xaibook.report.comparisons import median_interval
from xaibook.report.significance import _groups, critical_difference

METHODS = ["saliency", "grad_cam", "rise", "lime", "random"]


def block(seed=0, count=40, step=0.3):
    return pd.DataFrame(
        np.random.default_rng(seed).normal(step * np.arange(5), 1, (count, 5)), columns=METHODS
    )


def scores_of(values, metric="ebpg", **more):
    rows = values.rename_axis(index="sample", columns="method").unstack().rename("value").reset_index()
    status = np.where(rows["value"].isna(), "no_annotation", "ok")
    rows = rows.assign(dataset="d", model="net", metric=metric, settings="{}", status=status)
    return report.Scores(rows.assign(**more), metric)


def cells(shown):
    return [re.findall("<td>(.*?)</td>", row) for row in shown.html.split("<tr>")[2:]]


def test_friedman_is_its_closed_form_corrected_for_the_blocks_that_are_large_enough():
    weak, unanimous = block(step=0.15), block(step=100)
    rows = cells(report.friedman_table({"weak": weak, "<b>": unanimous, "few": block(count=29)}))
    statistic = 12 * 40 / (5 * 6) * ((weak.rank(axis=1).mean() - 3) ** 2).sum()
    assert rows[0][3:5] == [f"{statistic:.1f}", f"{2 * stats.chi2.sf(statistic, 4):.3f}"]
    assert (rows[1][0], rows[1][-1]) == ("&lt;b&gt;", "1.00")
    assert rows[2][2:5] == ["29", "–", "not tested"]


@pytest.mark.parametrize(("methods", "quantile"), [(2, 1.960), (4, 2.569), (10, 3.164)])
def test_the_critical_difference_matches_demsars_table(methods, quantile):
    expected = quantile * np.sqrt(methods * (methods + 1) / (6 * 14))
    assert critical_difference(pd.DataFrame(np.zeros((14, methods)))) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("seed", range(4))
def test_bars_join_exactly_the_pairs_that_nemenyis_test_cannot_tell_apart(seed):
    values = block(seed)
    ranks = values.rank(axis=1, ascending=False).mean().sort_values()
    joined = np.eye(5, dtype=bool)
    for first, last in _groups(ranks.to_numpy(), critical_difference(values)):
        joined[first : last + 1, first : last + 1] = True
    p = scikit_posthocs.posthoc_nemenyi_friedman(values).loc[ranks.index, ranks.index]
    assert 5 < joined.sum() < 25
    assert (joined == (p.to_numpy() > 0.05)).all()


def test_the_diagram_puts_the_best_first_and_needs_thirty_samples():
    lower_is_better = scores_of(block(step=100), "deletion").block("net")
    assert "Mean ranks: Saliency 1.0, Grad-CAM 2.0" in report.rank_plot({"net": lower_is_better}).html
    assert "<img" not in report.rank_plot({"net": block(count=29)}).html


@given(st.integers(0, 999))
def test_rank_agreement_is_kendalls_tau_of_the_means(seed):
    one, other, third = ((block(seed + i, 4) > 0.5).astype(float) for i in range(3))  # hits, so with ties
    taus = np.nan_to_num([stats.kendalltau(one.mean(), each.mean()).statistic for each in (other, third)])
    assert report.rank_agreement([(one, other), (one, third)]).mean == pytest.approx(taus.mean())
    assert report.rank_agreement([(one, other)], [(one, third)]).mean == pytest.approx(taus[0] - taus[1])


def test_its_interval_is_a_paired_bootstrap_over_what_the_blocks_share():
    one, other = block(1, step=0.15), block(2, step=0.15)
    found = report.rank_agreement([(one.assign(mine=1.0), pd.concat([other, other[:3].rename(str)]))])

    def tau(rows):
        return stats.kendalltau(one.to_numpy()[rows].mean(0), other.to_numpy()[rows].mean(0)).statistic

    counts = np.random.default_rng(0).multinomial(40, np.full(40, 1 / 40), 2000)
    error = np.std([tau(np.repeat(np.arange(40), drawn)) for drawn in counts])
    expected = np.clip(stats.norm.interval(0.95, tau(np.arange(40)), error), -1, 1)
    assert (found.low, found.high, found.n) == pytest.approx((*expected, 40), abs=1e-9)
    assert report.rank_agreement([(one, one)])[:3] == pytest.approx((1, 1, 1))
    assert not report.rank_agreement([(one, other[[]])]).n


def test_a_block_drops_a_rare_method_before_it_drops_samples():
    values = block()
    values.loc[5:, "rise"], values.loc[0, "lime"] = np.nan, np.nan
    scores = scores_of(values)
    assert scores.block("net").shape == (4, 5)
    assert list(scores.block("net", 30, controls=False)) == ["saliency", "grad_cam", "lime"]
    assert len(scores.block("net", 30)) == 39


def test_the_widest_gap_leaves_the_controls_out_and_is_corrected_for_six_pairs():
    values = block(step=2)
    found = scores_of(values).widest_gap()
    theirs = stats.ttest_rel(values["lime"], values["saliency"]).confidence_interval(1 - 0.05 / 6)
    assert (found.low, found.high) == pytest.approx(theirs)


def test_the_medians_interval_is_the_sign_tests():
    values = np.append(np.arange(1.0, 21) ** 3, np.nan)
    assert median_interval(values) == (
        (10**3 + 11**3) / 2,
        6**3,
        15**3,
        20,
        1,
    )  # ranks 6 and 15, by the tables
    assert np.isnan(median_interval(values[:5]).low)


def test_a_grid_and_a_published_table_say_what_they_lack():
    values = block().assign(rise=np.nan)
    shown = report.grid_plot(scores_of(values, "own"))
    assert f"Grad-CAM {values['grad_cam'].mean():.2f}; RISE none" in shown.html
    known = {("B2", "vargrad"): 0.57, ("B1", "grad_cam"): 0.39, ("B2", "grad_cam"): 0.27}
    table = report.published_table(known, ["B1", "B2"])
    marked = "{}<br><small>not\xa0run</small>".format
    assert cells(table) == [["VarGrad", "–", marked("0.57")], ["Grad-CAM", marked("0.39"), marked("0.27")]]
