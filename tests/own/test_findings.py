"""The decision, on made-up tables whose true leads are known."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from xaibook.own import audit_page
from xaibook.own.findings import Findings
from xaibook.own.model_checks import ModelChecks
from xaibook.store.table import as_table, encode_settings

MEAN = ("insertion", "mean")
BLUR = ("insertion", "blur")
EBPG = ("ebpg", None)
SANITY = ("randomisation", None)


def long_table(values, targets=None):
    """Make rows from {(metric, fill): {method: a value for each image}}. NaN is a failure."""
    rows = [
        {
            "dataset": "d",
            "model": "m",
            "seed": 0,
            "method": method,
            "metric": metric,
            "settings": encode_settings("predicted", "fp32", metric={"fill": fill} if fill == "blur" else {}),
            "sample": f"{index}.png",
            "target": 0 if targets is None else targets[index],
            "value": value,
            "status": "failed" if np.isnan(value) else "ok",
            "detail": "boom" if np.isnan(value) else "",
        }
        for (metric, fill), by_method in values.items()
        for method, column in by_method.items()
        for index, value in enumerate(column)
    ]
    return as_table(rows)


def scores(n=30, noise=0.002, **leads):
    """Score two controls about 0.3 and 0.2, and each method its lead above the first."""
    draws = np.random.default_rng(0)
    base = draws.uniform(0.2, 0.4, n)
    methods = {name: base + lead + draws.normal(0, noise, n) for name, lead in leads.items()}
    return methods | {"random": base - 0.1, "centre": base}


def both_fills(targets=None, **given):
    return long_table({MEAN: scores(**given), BLUR: scores(**given)}, targets)


def checks(labels, predictions, classes=3):
    seen = ModelChecks()
    for label, prediction in zip(labels, predictions, strict=True):
        seen.add(np.stack([np.eye(classes)[prediction], np.full(classes, 1 / classes)]), label)
    return seen


def test_a_lead_is_scipys_corrected_paired_interval_under_the_worse_fill():
    values = {MEAN: scores(saliency=0.2, rise=0.1), BLUR: scores(saliency=0.05, rise=0.1)}
    decision = Findings(long_table(values)).decision()
    (metric,) = decision["methods"]["saliency"]["metrics"]
    expected = stats.ttest_rel(values[BLUR]["saliency"], values[BLUR]["centre"]).confidence_interval(0.975)
    assert (metric["lead"]["low"], metric["lead"]["high"]) == pytest.approx(expected)
    assert metric["by_fill"]["mean"]["lead"]["mean"] == pytest.approx(0.2, abs=0.002)
    assert (decision["recommended"], decision["qualified"]) == ("rise", ["rise", "saliency"])
    assert decision["reason"].startswith("Use RISE. On these 30 images")


@pytest.mark.parametrize(("least", "winner"), [(0, "saliency"), (0.01, None)])
def test_a_certain_but_tiny_lead_wins_only_above_the_least_effect(least, winner):
    findings = Findings(both_fills(saliency=0.004), least_effect=least)
    assert findings.recommended == winner
    assert ("lower --least-effect" in " ".join(findings.summary())) == (winner is None)


@pytest.mark.parametrize("weak", [MEAN, BLUR])
def test_a_win_under_one_fill_is_none(weak):
    values = {MEAN: scores(saliency=0.2), BLUR: scores(saliency=0.2)} | {weak: scores(saliency=0)}
    findings = Findings(long_table(values))
    assert findings.qualified == []
    assert "fill only" in findings.objections("saliency")[0]


def test_localising_is_not_enough_and_nor_is_a_map_that_ignores_the_weights():
    faithful = scores(saliency=0, rise=0.3, lime=0.1)
    alike = {"saliency": [0.1] * 30, "rise": [0.9] * 30, "lime": [0.1] * 30, "random": [1] * 30}
    values = {MEAN: faithful, BLUR: faithful, EBPG: scores(saliency=0.5, rise=0.5, lime=0), SANITY: alike}
    methods = Findings(long_table(values)).decision()["methods"]
    assert methods["lime"]["verdict"] == "recommended"
    assert methods["saliency"]["reasons"] == ["it beats the controls in EBPG, but not in faithfulness"]
    assert methods["rise"]["reasons"] == ["it gives much the same map at random weights"]


@pytest.mark.parametrize(("failures", "winner"), [(3, "saliency"), (4, None), (30, None)])
def test_a_method_that_fails_often_cannot_win_on_the_rest(failures, winner):
    values = scores(saliency=0.5)
    values["saliency"][:failures] = np.nan
    findings = Findings(long_table({MEAN: values, BLUR: values}))
    assert findings.recommended == winner
    assert f"Saliency failed on {failures} of the 30 images: boom." in findings.summary()
    if winner:  # where it failed it scores as noise does, 0.1 below the closest control
        lead = findings.decision()["methods"]["saliency"]["metrics"][0]["lead"]
        assert lead["mean"] == pytest.approx(0.9 * 0.5 - 0.1 * 0.1, abs=0.002)
    json.dumps(findings.decision(), allow_nan=False)
    audit_page.sections(findings, [], {}, [], {})


def test_what_was_left_out_is_counted():
    table = both_fills(saliency=0.3)
    is_flat = (table["method"] == "saliency") & table["sample"].isin(["0.png", "1.png"])
    table.loc[is_flat, ["value", "status"]] = np.nan, "degenerate"
    table.loc[table["sample"] == "2.png", ["value", "status"]] = np.nan, "failed"  # the model refuses it
    unread = table.head(2).assign(method="", metric="", status="failed", sample=["cut.png", "3.png"])
    skipped = {".DS_Store": "It is hidden.", "a.gif": "Not an image.", "b.gif": "Not an image."}
    findings = Findings(pd.concat([table, unread]), skipped=skipped, copies=["4.png"])
    counts = {"scored": 28, "unscored": 1, "unreadable": 1, "unreadable_annotations": 1, "copies": 1}
    assert findings.decision()["images"] == counts | {"skipped_files": 3}
    assert (findings.failed, findings.degenerate) == ({"saliency": 0}, {"saliency": 2})
    for words in ("Files skipped: 3, such as a.gif", "could not be read: 1", "on 2 of the 28 images"):
        assert words in " ".join(findings.summary())


@pytest.mark.parametrize(
    ("labels", "predictions", "at_chance"),
    [
        ([0] * 27 + [1, 1, 2], [0] * 30, True),  # 90% right, by naming the commonest label
        ([0] * 27 + [1, 1, 2], [0] * 27 + [1, 1, 2], False),
        ([0] * 50 + [1] * 10, [0] * 49 + [1] * 10 + [0], False),
        ([0, 1, 2] * 10, [0, 1, 2] * 4 + [1, 2, 0] * 6, True),  # 40% of three classes may be luck
        ([0, 1, 2] * 10, [0, 1, 2] * 7 + [1, 2, 0] * 3, False),
        ([1] * 30, [1] * 27 + [0] * 3, False),  # a folder of one class has no majority to beat
        ([1] * 30, [0, 1, 2] * 10, True),
    ],
)
def test_a_model_at_chance_gets_no_winner(labels, predictions, at_chance):
    decision = Findings(both_fills(saliency=0.3), checks=checks(labels, predictions)).decision()
    assert (decision["recommended"] is None) == at_chance == ("beat chance" in decision["reason"])


@pytest.mark.parametrize(("other", "at_chance"), [(0.1, False), (0.7, True)])
def test_a_multilabel_model_may_name_more_than_the_label_but_not_everything(other, at_chance):
    seen = ModelChecks(multilabel=True)
    for label in [0, 1] * 10:
        probabilities = np.array([[other, other, 0.99]])
        probabilities[0, label] = 0.8
        seen.add(probabilities, label)
    assert (seen.accuracy().mean, seen.is_at_chance()) == (1, at_chance)


@pytest.mark.parametrize(("between", "removed", "winner"), [(0.01, 0.02, None), (0, 0.4, "saliency")])
def test_a_model_whose_output_hardly_moves_gets_no_winner(between, removed, winner):
    seen = ModelChecks()
    for sign in (1, -1):
        first = 0.5 + sign * between + np.array([0, removed])
        seen.add(np.column_stack([first, 1 - first]), None)
    assert seen.movement() == pytest.approx((between, removed))
    findings = Findings(both_fills(saliency=0.3), checks=seen)
    assert findings.recommended == winner
    assert ("hardly moves" in findings.summary()[0]) == (winner is None)


def test_a_class_on_which_the_winner_loses_is_named_among_many_small_ones():
    targets = np.array([*np.repeat(range(12), 8), *[999] * 6, *range(100, 200)])
    table = both_fills(targets, n=len(targets), saliency=np.where(targets == 999, -0.1, 0.3))
    findings = Findings(table, class_title={999: "<b>scratch"}.get)
    assert findings.decision()["methods"]["saliency"]["loses_on_classes"] == [999]
    assert findings.summary()[0].endswith("though not on every class.")
    assert "loses to a control on class 999 (<b>scratch)" in findings.summary()[1]
    html = audit_page.sections(findings, [], {}, [], {})["By class"].html
    assert html.count("<tr>") == 1 + 1 + 10 + 1  # the header, that class, the largest, and the rest
    assert all(words in html for words in ("999 (&lt;b&gt;scratch)", "102 more", "n = 116"))


@pytest.mark.slow
def test_methods_no_better_than_a_control_are_seldom_recommended():
    """The hardest case: few images, no least effect, one rival control, one fill, and skewed scores."""
    audits = 400
    size = 10 * audits
    draws = np.random.default_rng(0)
    values = {}
    for metric, sign in {"insertion": 1, "deletion": -1}.items():
        spread = draws.beta(1, 3, size)  # images differ in how far a probability can move
        names = ["saliency", "rise", "lime", "occlusion", "centre"]
        drawn = {name: 0.5 + sign * spread * draws.beta(1, 4, size) / 2 for name in names}
        values[metric, "mean"] = drawn | {"random": np.full(size, 0.5 - sign / 2)}
    findings = Findings(long_table(values), least_effect=0)

    def fooled(level):
        return np.mean(
            [
                any(findings.is_win(metric.lead_on(name, images, level)) for metric, name in findings.leads)
                for images in np.split(findings.targets.index.to_numpy(), audits)
            ]
        )

    assert fooled(findings.level) <= 0.05 < fooled(0.95)  # without the correction, it is fooled too often
