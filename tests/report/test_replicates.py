from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import balanced_accuracy_score
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm

import xaibook as xb
from xaibook import report


def simulated(draws, images=30, seeds=5, by_image=1.0, by_seed=0.3):
    shared = by_image * draws.normal(size=(images, 1)) + by_seed * draws.normal(size=seeds)
    return shared + draws.normal(size=(images, seeds))


@given(st.integers(0, 10**6))
def test_the_interval_follows_from_statsmodels_mean_squares(seed):
    values = simulated(np.random.default_rng(seed), 12, 3, by_image=3)
    long = pd.DataFrame(values).rename_axis(index="image", columns="seed").stack().rename("y").reset_index()
    of_images, of_seeds, residual = anova_lm(ols("y ~ C(image) + C(seed)", long).fit())["mean_sq"]
    total = of_images + of_seeds - residual
    freedom = total**2 / ((of_images - residual) ** 2 / 11 + of_seeds**2 / 2)
    expected = stats.t.interval(0.95, freedom, values.mean(), np.sqrt(total / 36))
    assert report.seed_estimate(values)[1:3] == pytest.approx(expected)


@pytest.mark.parametrize(("seeds", "by_image", "by_seed"), [(5, 1, 0.3), (3, 0, 1), (3, 1, 0), (5, 0, 0)])
def test_it_covers_the_truth_whichever_source_of_luck_rules(seeds, by_image, by_seed):
    draws = np.random.default_rng(0)
    found = [report.seed_estimate(simulated(draws, 100, seeds, by_image, by_seed)) for _ in range(600)]
    assert 0.92 < np.mean([each.low < 0 < each.high for each in found]) < 0.99


def test_with_one_seed_it_is_students_interval_and_the_noncentral_ts_power():
    values = simulated(np.random.default_rng(0), seeds=1)
    expected = stats.ttest_1samp(values[:, 0], 0).confidence_interval()
    assert report.seed_estimate(values)[1:3] == pytest.approx(expected)
    shift = report.detectable_gap(values) / stats.sem(values[:, 0])
    assert stats.nct.sf(stats.t.ppf(0.975, 29), 29, shift) == pytest.approx(0.8, abs=1e-9)
    assert np.isnan(report.detectable_gap(values[:1]))


def test_by_seed_reads_any_studys_table_with_or_without_views():
    def run(seed):
        scores = pd.DataFrame({"sample": ["a", "b"], "iou": [seed, 2 * seed]})
        images = pd.concat([scores.assign(view="plain"), scores.assign(view="flipped", iou=0)])
        return SimpleNamespace(study=SimpleNamespace(seed=seed), tables={"scores": scores, "images": images})

    runs = [run(1), run(3)]
    expected = {1: {"a": 1, "b": 2}, 3: {"a": 3, "b": 6}}
    assert report.by_seed(runs, "iou").to_dict() == expected
    assert report.by_seed(runs, "iou", table="scores").to_dict() == expected
    assert not report.by_seed(runs, "iou", "flipped").to_numpy().any()
    for mistyped in ({"measure": "io"}, {"view": "flip"}, {"table": "score"}):
        with pytest.raises(xb.XaibookError, match=next(iter(mistyped))):
            report.by_seed(runs, **{"measure": "iou"} | mistyped)


def test_the_table_has_the_paired_tests_p():
    first, second = (pd.DataFrame(simulated(np.random.default_rng(seed), seeds=1)) for seed in (0, 1))
    html = report.seed_table({"<a>": (first, second)}).html
    assert f"<td>{stats.ttest_rel(first[0], second[0]).pvalue:.3f}</td>" in html
    assert "&lt;a&gt;" in html


def test_an_unscored_image_is_counted_and_equal_models_differ_by_nothing():
    values = np.zeros((4, 3))
    values[0, 1] = np.nan
    assert report.seed_estimate(values) == (0, 0, 0, 3, 1)
    assert report.seed_estimate(np.full((4, 3), np.nan)).n == 0


def test_bounds_cut_the_interval_and_leave_the_mean():
    hits = np.array([[100.0, 100], [100, 100], [0, 100]])
    free = report.seed_estimate(hits)
    assert free.low < 0 < 100 < free.high
    assert report.seed_estimate(hits, bounds=(0, 100)) == free._replace(low=0, high=100)


def seeded_rows(cells):
    rows = pd.DataFrame(cells).stack().rename_axis(["sample", "number"]).rename("value").reset_index()
    named = {
        "dataset": "d",
        "method": "saliency",
        "metric": "ebpg",
        "seed": 0,
        "settings": "{}",
        "status": "ok",
    }
    return report.with_seeds(rows.assign(model=[f"Net (seed {7 * n})" for n in rows["number"]], **named))


def test_an_audits_intervals_count_its_training_seeds():
    draws = np.random.default_rng(0)
    cells = 0.5 + draws.normal(0, 0.01, (200, 3)) + np.array([-0.05, 0, 0.05])
    scores = report.Scores(seeded_rows(cells), "ebpg")
    by_seeds = stats.ttest_1samp(cells.mean(0), 0).confidence_interval()
    for found in (scores.mean("Net", "saliency"), report.estimate(scores.values("Net", "saliency"))):
        assert found[1:4] == pytest.approx((*by_seeds, 200), abs=2e-3)
    assert scores.block("Net").shape == (200, 1)


def test_balanced_accuracy_and_cohens_d_widen_when_the_seeds_disagree():
    alike = np.tile(np.random.default_rng(0).normal(size=(200, 1)), 3)
    apart, labels = alike + np.array([-0.5, 0, 0.5]), np.tile(np.arange(200)[:, None] < 40, 3)
    values = [
        seeded_rows(each).set_index(["sample", "training"])["value"] for each in (alike, apart, 1.0 * labels)
    ]
    steady, moved = (report.estimate(each, values[2]) for each in values[:2])
    assert steady[:3] == pytest.approx(report.estimate(alike[:, 0], labels[:, 0])[:3], abs=0.01)
    assert moved.mean == pytest.approx(steady.mean) and moved.high > steady.high + 0.5
    assert report.cohens_d(apart + 1, alike).low < report.cohens_d(alike + 1, alike).low - 0.5


def test_pairs_of_models_get_the_interval_of_the_models_themselves():
    own = dict(zip("abcd", [0.1, 0.4, 0.2, 0.7], strict=True))
    found = report.pairwise_estimate({(a, b): (own[a] + own[b]) / 2 for a, b in combinations(own, 2)})
    assert found[1:4] == pytest.approx((*stats.ttest_1samp(list(own.values()), 0).confidence_interval(), 4))


def test_the_mean_of_hits_within_labels_is_balanced_accuracy():
    labels, answers = [0, 0, 0, 1, 1, 2], [[0, 0, 1, 1, 0, 2], [0, 0, 0, 0, 0, 2]]
    tables = (pd.DataFrame({"sample": list("abcdef"), "label": labels, "predicted": x}) for x in answers)
    rows = report.hits(SimpleNamespace(tables={"predictions": table}) for table in tables)
    expected = np.mean([balanced_accuracy_score(labels, x) for x in answers])
    assert report.estimate(rows["hit"], rows["label"]).mean == pytest.approx(expected)
