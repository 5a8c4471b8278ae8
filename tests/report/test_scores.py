import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from xaibook import report
from xaibook.metrics.catalog import METRICS
from xaibook.report.names import method_colour
from xaibook.store.table import as_table, encode_settings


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


@pytest.mark.parametrize(
    ("metric", "settings", "better"),
    [
        ("deletion", {}, "lower"),
        ("deletion", {"order": "least_first"}, "higher"),
        ("logit_drop", {}, "higher"),
        ("logit_drop", {"part": "negative"}, "lower"),
    ],
)
def test_the_settings_decide_which_way_is_better(metric, settings, better):
    text = encode_settings("predicted", "fp32", metric=settings)
    table = table_of(saliency=[0.8, 0.81, 0.83], random=[0.4] * 3).assign(metric=metric, settings=text)
    scores = report.Scores(table, metric, **settings)
    best = "saliency" if better == "higher" else "random"
    assert scores.entry.better == scores.entry.direction(settings) == better
    assert scores.entry.direction({}) == METRICS[metric].better
    assert scores.entry.at(settings).at({}) == METRICS[metric]
    assert next(iter(scores.ranking("resnet50"))) == scores.block("resnet50").mean().idxmax() == best
    assert scores.beating("resnet50", "random") == ([best] if best == "saliency" else [])
    assert f"{better} is better" in report.score_table(scores).caption


def test_a_setting_may_be_given_at_its_default():
    steps = METRICS["deletion"].defaults["steps"]
    usual = table_of(saliency=[0.5]).assign(metric="deletion")
    table = pd.concat([usual, usual.assign(value=0.1, settings='{"metric.steps": 3}')])
    assert report.Scores(table, "deletion", steps=steps).rows["value"].tolist() == [0.5]
    assert report.Scores(table, "deletion", steps=3).rows["value"].tolist() == [0.1]


@pytest.mark.parametrize("timms", ["vit_base_patch16_224", "vit_base_patch16_224.augreg2_in21k_ft_in1k"])
def test_two_checkpoints_of_one_architecture_are_told_apart(timms):
    googles = table_of("google/vit-base-patch16-224", saliency=[0.2])
    assert report.Scores(googles, "ebpg").backbones == ["ViT-B/16"]
    scores = report.Scores(pd.concat([googles, table_of(timms, saliency=[0.7])]), "ebpg")
    assert scores.backbones == ["ViT-B/16", "ViT-B/16 (AugReg2)"]
    for name in ("google/vit-base-patch16-224", "ViT-B/16"):
        assert scores.mean(name, "saliency").mean == 0.2
    for name in (timms, "vit_base_patch16_224", "ViT-B/16 (AugReg2)"):
        assert scores.mean(name, "saliency").mean == 0.7


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("resnet18.a1_in1k", "ResNet-18"),
        ("resnet50.tv2_in1k", "ResNet-50 (tv2_in1k)"),
        ("resnet101", "ResNet-101"),
        ("densenet121.ra_in1k", "DenseNet-121"),
        ("swin_tiny_patch4_window7_224", "Swin-T"),
        ("deit_tiny_patch16_224", "DeiT-Ti"),
        ("vit_small_patch32_224", "ViT-S/32"),
        ("facebook/dinov2-small", "DINOv2-S"),
        ("resnet18.pt", "resnet18.pt"),
        ("my_net", "my_net"),
    ],
)
def test_a_backbones_title_follows_from_its_name_and_is_its_own_title(name, title):
    assert report.backbone_title(name) == report.backbone_title(title) == title


def test_an_unlisted_method_has_one_colour_in_every_process():
    code = "from xaibook.report.names import method_colour; print(method_colour('score_cam'))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == method_colour("score_cam")
    assert len({method_colour(f"method {number}") for number in range(20)}) > 4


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
