import math

import numpy as np
import pandas as pd
import pytest

from xaibook import report
from xaibook.store.table import as_table


def table_of(model="resnet50", **methods):
    """EBPG rows from each method's values, in which a word stands for a status."""
    rows = []
    for method, values in methods.items():
        for sample, value in enumerate(values):
            status = value if isinstance(value, str) else "ok"
            rows.append(
                {
                    "dataset": "coco",
                    "model": model,
                    "seed": 0,
                    "method": method,
                    "metric": "ebpg",
                    "settings": "{}",
                }
                | {"sample": str(sample), "value": value if status == "ok" else math.nan}
                | {"status": status, "detail": "why"}
            )
    return as_table(rows)


def scores_of(model="resnet50", **methods):
    return report.Scores(table_of(model, **methods), "ebpg")


def test_a_mean_shows_its_interval_and_counts():
    found = scores_of(saliency=[0.4, 0.5, 0.6, "failed"]).mean("ResNet-50", "saliency")
    assert str(found) == "0.50 [0.25, 0.75] (n = 3, 1 not scored)"


def test_no_method_gains_by_failing():
    scores = scores_of(grad_cam=[0.9, "degenerate", "degenerate"], saliency=[0.5] * 3, random=[0.0, 0.1, 0.2])
    ranking = scores.ranking("ResNet-50")
    assert list(ranking) == ["saliency", "grad_cam", "random"]
    assert ranking["grad_cam"].mean == pytest.approx(0.4)
    assert scores.gap(("resnet50", "grad_cam"), ("resnet50", "saliency")).mean == pytest.approx(-0.1)
    with pytest.raises(ValueError, match='"random" control'):
        scores_of(grad_cam=["degenerate"]).ranking("ResNet-50")


def test_a_ranking_uses_shared_samples_and_breaks_ties_by_seed():
    scores = scores_of(saliency=[0.5, 0.5, 0.9], vargrad=[0.5, 0.5], rollout=["not_applicable"] * 3)
    assert {next(iter(scores.ranking("resnet50", seed))) for seed in range(10)} == {"saliency", "vargrad"}
    assert list(scores.ranking("resnet50", 3)) == list(
        scores_of(vargrad=[0.5], saliency=[0.5]).ranking("resnet50", 3)
    )
    assert [found.n for found in scores.ranking("resnet50").values()] == [2, 2]


def test_gaps_are_paired_and_extremes_are_corrected():
    base, noise = np.linspace(0, 0.8, 20), np.tile([0.01, -0.01], 10)
    scores = scores_of(
        saliency=base + 0.05 + noise, vargrad=base + 0.1 + noise, lime=base + noise, centre=base
    )
    assert scores.beating("resnet50", "centre") == ["saliency", "vargrad"]
    pairs = [(("resnet50", name), ("resnet50", "centre")) for name in ("vargrad", "saliency")]
    smallest = scores.smallest_gap(pairs)
    assert smallest.mean == pytest.approx(0.05)
    assert 0 < smallest.low < scores.gap(*pairs[1]).low
    assert scores.highest_mean().high > scores.mean("resnet50", "vargrad").high
    assert scores.smallest_gap([*pairs, (("swin", "lime"), ("swin", "centre"))]).n == 0


def test_rows_that_would_be_pooled_in_silence_are_refused():
    table = table_of(saliency=[0.5])
    with pytest.raises(ValueError, match="count twice"):
        report.Scores(pd.concat([table, table.assign(seed=1)]), "ebpg")
    with pytest.raises(ValueError, match="no ebpg at settings"):
        report.Scores(table, "ebpg", region="mask")


def test_a_score_table_has_intervals_controls_reasons_and_published_values():
    scores = scores_of(centre=[0.2, 0.3], rollout=["not_applicable"] * 2, grad_cam=[0.5, "degenerate"])
    html = report.score_table(scores, {("ResNet-50", "grad_cam"): 0.98})._repr_html_()
    wanted = ["ResNet-50", "Grad-CAM", "1 not scored", "0.98", "not applicable", "(control)", "[0.00, 0.89]"]
    assert sorted(wanted, key=html.index) == wanted
    assert "grad_cam" not in html


def test_names_stay_text():
    name = '<script>"$\\x$'
    table = table_of(name, **{name: [0.1, 0.2, "failed"]})
    scores, picture = report.Scores(table, "ebpg"), np.random.default_rng(0).random((3, 8, 8))
    for shown in (
        report.score_table(scores, caption=name),
        report.ranking_table(scores),
        report.status_table(table),
        report.dot_plot(scores, caption=name),
        report.gallery([(name, picture, None, {name: picture[0]})], name),
        report.table([[name]], [name], name),
    ):
        assert "<script>" not in shown._repr_html_()
        assert "&lt;script&gt;" in shown._repr_html_()


@pytest.mark.parametrize("signs", [[1], [-1], [1, -1], []])
def test_a_gallerys_key_names_only_the_colours_that_it_uses(signs):
    maps = {f"map{sign}": sign * np.eye(4) for sign in signs}
    html = report.gallery([("a", np.zeros((3, 4, 4)), None, maps)]).html
    assert ("yellow" in html, "blue" in html) == (1 in signs, -1 in signs)
