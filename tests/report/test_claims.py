import math

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import xaibook as xb
from xaibook import paths, report
from xaibook.report import claims
from xaibook.report.ledger import ledger_text, tally
from xaibook.report.outcomes import Criterion, needed
from xaibook.report.statistics import Estimate, decimals_for

CLAIMS = """id,claim,quantity,published,test,reference,margin,least,form,counted,source,touched_by
1,A beats <b>B</b>,the lead,0.2,above,0,,,,photos,paper,photos
2,A beats C,the lead,,above,0,,0.05,,photos,summary,photos model
3,A beats a coin,the lead,,above,0,,,,photos,ours,photos
4,A is small,the share,3,at most,3,,,exact,,paper,none
5,A's sum holds,the photos,1,at least,0.9,,,identity,photos,paper,photos
"""
BACKWARDS = Estimate(-0.2, -0.3, -0.1, 50)
MATCHED = report.Baseline("B", 0.5, Estimate(0.51, 0.48, 0.54, 50))


@pytest.fixture
def chapter(tmp_path, monkeypatch):
    (tmp_path / "data/published").mkdir(parents=True)
    (tmp_path / "data/published/mine_claims.csv").write_text(CLAIMS)
    monkeypatch.setattr(paths, "project_dir", lambda: tmp_path)
    made = xb.Chapter("mine", {"book": {}}, {"mode": "compute"})
    made.departs(smaller={"photos": "fewer photos"}, analogue={"model": "another model"})
    return made


def judged(chapter, name, found, **more):
    for each in "12345":
        chapter.claim(each, "Not here.")
    chapter.claim(name, found, **more)
    return chapter.conclude().set_index("id").loc[name]


def between(low, high, n=30):
    return Estimate((low + high) / 2, low, high, n)


@pytest.mark.parametrize(
    ("criterion", "interval", "outcome"),
    [
        (Criterion("above", 0, published=0.2), (0.05, 0.15), "agrees"),
        (Criterion("above", 0, published=0.2), (0.02, 0.09), "other size"),
        (Criterion("above", 0, published=0.2), (0.41, 0.5), "other size"),
        (Criterion("above", 0, published=0.2), (-0.1, 0.19), "no effect"),
        (Criterion("above", 0, published=0.2, least=0.5), (-0.1, 0.21), "underpowered"),
        (Criterion("above", 0, published=0.2), (-0.2, -0.1), "opposite"),
        (Criterion("above", 0.5, published=0.796), (0.36, 0.58), "no effect"),
        (Criterion("above", 0), (-0.001, 0.001), "underpowered"),
        (Criterion("below", 0, least=0.03), (-0.02, 0.1), "no effect"),
        (Criterion("below", 0, least=0.03), (0.01, 0.1), "opposite"),
        (Criterion("at least", 1.1, published=1.13), (1.3, 1.7), "agrees"),
        (Criterion("at most", 1.2, published=1.0), (1.1, 1.3), "underpowered"),
        (Criterion("value", 0.5, 0.1), (0.52, 0.58), "agrees"),
        (Criterion("value", 0.5, 0.1), (0.3, 0.9), "agrees"),
        (Criterion("value", 0.5, 0.1), (0.55, 0.65), "other size"),
        (Criterion("equivalent", 0, 0.1), (-0.05, 0.05), "agrees"),
        (Criterion("equivalent", 0, 0.1), (-0.05, 0.15), "underpowered"),
        (Criterion("equivalent", 0, 0.1), (0.15, 0.25), "opposite"),
        (Criterion("value", 0.5, 0.1), (math.nan, math.nan), "underpowered"),
    ],
)
def test_outcomes_follow_the_interval(criterion, interval, outcome):
    assert criterion.outcome(between(*interval)) == outcome


@pytest.mark.parametrize(
    ("name", "baseline", "verdict", "words"),
    [
        ("1", MATCHED, "contradicted", "contradicted"),
        ("1", None, "inconclusive", "opposite, in a smaller run"),
        ("1", MATCHED._replace(published=0.3), "inconclusive", "A baseline is missed. B: published 0.3"),
        ("1", MATCHED._replace(found=Estimate(0.7, 0.4, 1, 5)), "inconclusive", "A baseline is missed"),
        ("2", MATCHED, "inconclusive", "did not carry over"),
        ("3", MATCHED, "inconclusive", "our test: opposite"),
    ],
)
def test_only_a_papers_claim_under_a_matched_baseline_is_contradicted(
    chapter, name, baseline, verdict, words
):
    row = judged(chapter, name, BACKWARDS, baseline=baseline)
    assert (row.outcome, row.verdict, bool(row.baseline)) == ("opposite", verdict, baseline is MATCHED)
    assert words in chapter.verdicts()._repr_html_()
    assert ("1 did not carry over" in tally(chapter.conclude())) == (name == "2")


def test_a_row_names_only_the_departures_that_touch_it(chapter):
    assert judged(chapter, "1", BACKWARDS).reason.endswith("Departures: fewer photos.")
    assert judged(chapter, "2", BACKWARDS).reason.endswith("Departures: fewer photos; another model.")
    chapter.departs(smaller={"photos": ""}, analogue={})
    assert judged(chapter, "1", -BACKWARDS).verdict == "reproduced"


def test_a_departure_that_the_chapter_never_declared_is_refused(chapter):
    with pytest.raises(xb.XaibookError, match="departure of claim 1"):
        xb.Chapter("mine", {"book": {}}, {}).claim("1", BACKWARDS)


@pytest.mark.parametrize(
    ("written", "typed", "message"),
    [
        (",exact,", ",Exact,", "Did you mean 'exact'"),
        (",ours,", ",own,", "source in"),
        ("\n3,", "\n2,", "twice"),
        (",reference,", ",null,", "lacks the columns reference"),
    ],
)
def test_a_mistyped_file_of_claims_is_refused(chapter, tmp_path, written, typed, message):
    (tmp_path / "data/published/mine_claims.csv").write_text(CLAIMS.replace(written, typed))
    with pytest.raises(xb.XaibookError, match=message):
        chapter.claim("1", BACKWARDS)


def test_exact_results_print_as_such_and_need_no_baseline(chapter):
    count = judged(chapter, "4", Estimate(3.004, 3.004, 3.004, 1))
    assert (count.reading, count.basis, count.verdict) == ("3.004", "exact", "contradicted")
    assert judged(chapter, "5", report.rate([1] * 99 + [0])).reading.startswith("99 of 100 [")


def test_every_part_is_listed_and_the_weakest_decides(chapter):
    parts = {"Narrow": between(0.1, 0.12), "Wide": between(-0.05, 0.5)}
    row = judged(chapter, "1", parts, beside={"Another layer": BACKWARDS})
    assert (row.outcome, row.measured, row.basis) == ("underpowered", 0.225, "Wide; 30 photos")
    assert [(each["name"], each["decides"]) for each in row.parts] == [
        ("Narrow", True),
        ("Wide", True),
        ("Another layer", False),
    ]
    assert judged(chapter, "1", parts | {"Wide": Estimate()}).outcome == "underpowered"


def test_an_underpowered_claim_plans_the_seeds_for_80_percent_power(chapter):
    reach = stats.t.ppf(0.975, 2) * 0.2 / 3**0.5
    # The published effect is one standard deviation.
    wanted = next(n for n in range(3, 99) if stats.nct.sf(stats.t.ppf(0.975, n - 1), n - 1, n**0.5) >= 0.8)
    assert needed(between(-reach, reach), 3, 0.2) == wanted
    assert (
        f"At least {wanted} seeds, in place of 3"
        in judged(chapter, "1", between(-reach, reach), seeds=3).reason
    )


@given(st.integers(-999, 999), st.integers(1, 999), st.integers(-9, 9))
def test_a_printed_interval_keeps_its_side_of_the_bound(low, width, bound):
    found, bound = between(low / 1e4, (low + width) / 1e4), bound / 100
    decimals = decimals_for(found, [bound])
    for end in (found.low, found.high):
        assert (round(end, decimals) > bound, round(end, decimals) < bound) == (end > bound, end < bound)


def test_a_chapter_must_judge_every_claim(chapter):
    chapter.claim("1", BACKWARDS)
    with pytest.raises(xb.XaibookError, match="each claim"):
        chapter.conclude()


def test_our_own_tests_leave_the_tally_and_a_claim_stays_text(chapter):
    judged(chapter, "3", -BACKWARDS)
    assert tally(chapter.conclude()) == "4 claims of the paper: 4 not run; and 1 test of our own"
    assert "&lt;b&gt;B" in chapter.verdicts()._repr_html_()


def test_a_released_file_of_claims_is_judged_all_at_once(chapter, tmp_path):
    lines = [
        "id,claim,quantity,published,test,reference,margin,section",
        "1,A,x,,above,0,,S",
        "2,B,x,,below,3,,S",
    ]
    (tmp_path / "data/published/mine_claims.csv").write_text("\n".join(lines))
    ledger = chapter.conclude({"1": -BACKWARDS, "2": BACKWARDS}, ["fewer birds"], ["2"])
    assert ledger["verdict"].tolist() == ["supported", "reproduced"]


def test_a_released_ledger_is_shown_by_its_verdicts():
    numbers = {"published": None, "measured": 0.2, "low": 0.1, "high": 0.3, "n": 9}
    stored = [{"paper": "p", "id": "1", "claim": "A", **numbers, "verdict": "supported", "reason": "So."}]
    assert claims.as_records(claims.as_ledger(stored))[0].items() >= (stored[0] | {"outcome": None}).items()
    for ledger in (pd.DataFrame(stored), claims.as_ledger(stored)):
        assert ">supported<" in report.ledger_table(ledger)._repr_html_()
        assert "measured 0.20 [0.10, 0.30] (n = 9)" in ledger_text(ledger)


def test_the_ledger_is_a_table_of_numbers_with_its_tally(chapter):
    judged(chapter, "1", BACKWARDS)
    ledger = chapter.conclude()
    for table in (report.ledger_table(ledger), report.verdict_list(ledger)):
        row = table.to_frame().set_index("Id").loc["1"]
        assert row[["Published", "Measured mean", "Measured low", "Measured n"]].tolist() == [
            0.2,
            -0.2,
            -0.3,
            50,
        ]
        assert "A beats <b>B</b>" in str(table)
        assert "50 photos" in str(table)
        assert rf"\caption{{{tally(ledger)}." in table.to_latex()
        assert "xb-caption" not in table.html
        assert "<b>Table 2.</b>" in table.numbered("Table 2").html
    empty = report.ledger_table(ledger[:0])
    assert empty.to_frame().empty
    assert str(empty).startswith("This run gives no verdicts")
