"""`compare`, against a small recording of the benchmark that is made here."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from bs4 import BeautifulSoup
from helpers import corner_mask, random_images, small_cnn
from scipy import stats
from typer.testing import CliRunner

import xaibook as xb
from xaibook import paths
from xaibook.cli import app
from xaibook.datasets.catalog import DATASETS
from xaibook.errors import DataMissing
from xaibook.experiments.plan import make_plan
from xaibook.experiments.runs import LiveRun
from xaibook.models.model import Model
from xaibook.own.comparison import ranking_table
from xaibook.own.standing import standings
from xaibook.report.leaderboard import MEASURES, leaderboard_html
from xaibook.store.recording import Recording, read_intact

FULL, LOCATED = "resnet18.a1_in1k", "resnet50.a1_in1k"  # recorded on every metric, and on the first four
METHODS = ["saliency", "grad_cam", "random", "centre"]
SAMPLES = {
    str(i): xb.Sample(str(i), image, label=i % 5, mask=corner_mask())
    for i, image in enumerate(random_images(14))
}


def corner(model, images, targets):
    return corner_mask()[None].float()


def model_with(bias=0.0):
    model = Model(small_cnn())
    model.network[-1].bias.data += bias
    model.class_names = "imagenet"
    return model


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    run = LiveRun("cpu", 16)
    run.cache = None
    data = xb.Dataset("duts", list(SAMPLES), SAMPLES.get)
    metrics = [(measure.metric, measure.settings) for measure in MEASURES]
    run.table(
        make_plan(
            [(name, model_with()) for name in (FULL, LOCATED)], METHODS, metrics[:4], data, targets="label"
        )
    )
    run.table(make_plan((FULL, model_with()), METHODS, metrics[4:], data, 12, targets="label"))
    run.table(
        make_plan((FULL, model_with()), ("grad_cam_pp", {"clamp": 1}), metrics[1], data, targets="label")
    )
    manifest = run.manifest() | {"parameters": {"n_removal": 12, "removal_backbones": [FULL]}}
    folder = tmp_path_factory.mktemp("results")
    Recording(manifest, run.contents()[0], []).write(folder / "transfer")
    return folder


@pytest.fixture
def computed(recording, monkeypatch):
    """The (method, sample) of every row that is computed, and not carried."""
    monkeypatch.setattr(paths, "results_dir", lambda: recording)
    monkeypatch.setattr("xaibook.own.comparing.load_model", lambda *_, **__: model_with())
    use_photos(monkeypatch, SAMPLES)
    seen = set()

    def filled(row, score, target=None):
        seen.add((row["method"], row["sample"]))
        return row | score._asdict() | {"target": target}

    monkeypatch.setattr("xaibook.experiments.worker.filled", filled)
    return seen


def use_photos(monkeypatch, samples):
    def load(name):
        if name == "duts" and not samples:
            raise DataMissing("There is none.")
        return (
            xb.Dataset(name, sorted(samples), samples.get)
            if name == "duts"
            else xb.load_dataset(name, size=16)
        )

    monkeypatch.setattr("xaibook.own.baselines.load_dataset", load)


def test_only_the_new_method_is_computed_and_its_lead_is_a_corrected_paired_interval(computed):
    result = xb.compare(corner, progress=False)
    assert computed == {("corner", str(i)) for i in range(12)}
    assert result.notes == ["ResNet-18: its baselines and controls are carried from the recording."]
    assert set(result.table["method"]) == {"corner", *METHODS}
    ranking = result.ranking.to_frame().set_index("Metric")
    assert list(ranking.index) == [measure.title for measure in MEASURES]

    for measure, sign in ((MEASURES[0], 1), (MEASURES[4], -1)):
        values = measure.rows(result.table).pivot(index="sample", columns="method", values="value")
        values = values.apply(lambda column: column.fillna(values["random"]))  # noqa: B023
        leads = sign * values.rsub(values["corner"], axis=0)
        tests = [stats.ttest_1samp(leads[rival], 0) for rival in ("saliency", "grad_cam")]
        interval = np.min([test.confidence_interval(1 - 0.05 / (8 * 4)) for test in tests], 0)
        row = ranking.loc[measure.title]
        assert row[
            [f"Lead over the best baseline {end}" for end in ("low", "high")]
        ].tolist() == pytest.approx(interval)
        assert row["Rank"] == 1 + (leads[["saliency", "grad_cam"]].mean() < 0).sum()
    assert ranking.loc["EBPG", ["Score mean", "Over the best control verdict"]].tolist() == [1, "ahead"]
    assert result.sanity.to_frame()["The map"].tolist() == ["stays alike"]


def test_a_metric_with_no_baselines_is_left_out_and_a_costly_one_keeps_its_photos(computed):
    result = xb.compare(corner, models=[FULL, LOCATED], n=20, progress=False)
    assert {method for method, _ in computed} == {"corner"}
    counts = result.ranking.to_frame().groupby("Checkpoint")["Score n"].agg(list)
    assert counts.to_dict() == {"ResNet-18": [14] * 4 + [12] * 4, "ResNet-50": [14] * 4}
    assert "Only 14 of" in result.notes[0] and "left out: Deletion AUC, mean fill" in result.notes[-1]


@pytest.mark.parametrize("change", ["weights", "pixels", "model", "version"])
def test_baselines_that_do_not_match_are_computed_with_the_reason(computed, monkeypatch, change):
    if change in ("weights", "model"):
        monkeypatch.setattr("xaibook.own.comparing.load_model", lambda *_, **__: model_with(1))
    if change == "pixels":
        use_photos(monkeypatch, SAMPLES | {"1": replace(SAMPLES["1"], image=SAMPLES["1"].image / 2)})
    if change == "version":
        catalogue = xb.report.names.METHODS
        monkeypatch.setitem(catalogue, "saliency", replace(catalogue["saliency"], version=2))
    result = xb.compare(corner, models="densenet121" if change == "model" else FULL, n=3, progress=False)
    reason, methods, samples = {
        "weights": ("its weights or layers differ", METHODS, "012"),
        "pixels": ("1 of the photos differ", METHODS, "1"),
        "model": ("it was not recorded", METHODS, "012"),
        "version": ("has changed", ["saliency"], "012"),
    }[change]
    assert reason in result.notes[0]
    assert {pair for pair in computed if pair[0] != "corner"} == {(m, s) for m in methods for s in samples}


def test_a_checkpoint_is_known_by_its_weights_whatever_its_name(computed):
    result = xb.compare(corner, models="resnet50", n=3, progress=False)
    assert {method for method, _ in computed} == {"corner"}
    assert set(result.table["model"]) == {LOCATED}


def test_a_method_is_ahead_only_of_all_its_rivals_and_each_lead_gives_its_own_n():
    noise = np.tile([-0.2, 0.2], 10)
    values = {"new": [0.5] * 40, "saliency": [0.46] * 40, "smoothgrad": 0.45 + noise, "random": [0.1] * 40}
    row = {"dataset": "duts", "model": "A", "metric": "sparseness", "settings": "{}", "status": "ok"}
    table = pd.DataFrame(
        row | {"method": method, "sample": str(i), "value": value}
        for method, column in values.items()
        for i, value in enumerate(column)
    )
    (cell,), level = standings(table, "new")
    assert (cell.rank, cell.baseline.verdict, cell.control.verdict) == (1, "cannot tell", "ahead")
    assert "For every estimate" not in str(ranking_table([cell], "new", level, ""))


def test_with_no_data_it_says_that_it_shows_only_that_the_method_works(computed, monkeypatch):
    use_photos(monkeypatch, {})
    wide = Model(torch.nn.Sequential(small_cnn(), torch.nn.Linear(5, 1000)))
    wide.class_names = "imagenet"
    monkeypatch.setattr("xaibook.own.comparing.load_model", lambda *_, **__: wide)
    result = xb.compare(corner, progress=False)
    assert "only that the method works" in result.notes[0] and "only that the method works" in result.protocol
    assert set(result.table["dataset"]) == {"scenes"} <= DATASETS.keys()
    assert set(result.ranking.to_frame()["Over the best control verdict"]) == {"too few photos"}
    assert result.ranking.to_frame()["Over the best control low"].isna().all()


def test_a_failure_scores_as_noise_and_a_method_that_never_works_is_an_error(computed):
    def partly(model, images, targets):
        return corner(model, images, targets) if targets.item() else 1 / 0

    result = xb.compare(partly, progress=False)
    assert "the map of 3 photos is failed (ZeroDivisionError" in result.notes[-1]
    assert result.ranking.to_frame().loc[0, ["Score n", "Over the best control n"]].tolist() == [9, 12]
    with pytest.raises(xb.XaibookError, match=r"no usable map .* shape \(1, 2, 2\)"):
        xb.compare(lambda *_: torch.rand(1, 2, 2), progress=False)


def test_a_baseline_given_as_the_new_method_equals_its_recorded_rows(computed):
    table = MEASURES[5].rows(xb.compare("saliency", n=3, progress=False).table)
    values = table.pivot(index="sample", columns="method", values="value")
    assert np.allclose(values["Saliency (yours)"], values["saliency"], atol=1e-5)


def test_the_command_writes_files_in_which_a_name_stays_text_and_replaces_only_its_own(computed, tmp_path):
    (tmp_path / "new_method.py").write_text("def edge(model, images, targets):\n    return images.mean(1)\n")
    name, out = r"=a_b & <i>$\input{x}%∇", tmp_path / "out"
    words = ["compare", f"{tmp_path}/new_method.py:edge", "--out", str(out), "--name", name, "--images", "3"]
    assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code == 0
    assert BeautifulSoup((out / "comparison.html").read_text(), "html.parser").h1.text.startswith(name)
    assert f"'{name}" in set(pd.read_csv(out / "scores.csv")["method"])
    assert len(pd.read_csv(out / "ranking.csv")) == len(MEASURES)
    assert (out / "resnet-18.pdf").read_bytes().startswith(b"%PDF")
    assert r"\input{" not in (out / "comparison.tex").read_text()
    assert {*json.loads((out / "comparison.json").read_text())["files"], "comparison.json"} == {
        path.name for path in out.iterdir()
    }
    if shutil.which("pdflatex"):
        done = subprocess.run(["pdflatex", "-halt-on-error", "comparison.tex"], cwd=out, capture_output=True)
        assert done.returncode == 0, done.stdout
    (out / "comparison.tex").write_text("edited")
    with pytest.raises(xb.XaibookError, match="has been edited since"):
        CliRunner().invoke(app, words, catch_exceptions=False)


def test_the_leaderboard_has_each_recorded_mean(recording):
    stored = read_intact(recording / "transfer")
    rows = BeautifulSoup(leaderboard_html(stored), "html.parser").select("tbody tr")
    assert len(rows) == 2 * len(METHODS)
    cells = rows[0].select("td")
    scores = MEASURES[0].rows(stored.tables["scores"]).query("model == @FULL and method == 'saliency'")
    assert float(cells[1]["data-value"]) == pytest.approx(scores["value"].mean())
    assert [cell.text for cell in rows[-1].select("td")[5:]] == ["not run"] * 4
    assert rows[-1]["class"] == ["xb-control"]
