"""Recording, replaying and verifying, on a small network and a small ImageNet."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
from helpers import samples
from PIL import Image
from safetensors.torch import save_file

import xaibook as xb
from xaibook.datasets.sample import Dataset
from xaibook.experiments.plan import make_plan, sparse_plan
from xaibook.experiments.runs import LiveRun, Replay
from xaibook.experiments.training import make_training
from xaibook.experiments.verify import verify
from xaibook.explainers.catalog import METHODS
from xaibook.papers.wafer.recipes import network
from xaibook.store.index import lineage
from xaibook.store.recording import Recording, read_recording


def write_photos(tmp_path, noise=0):
    folder = tmp_path / "data/imagenet/val"
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(12):
        pixels = np.random.default_rng(i).integers(0, 200, (32, 32, 3), np.uint8) + np.uint8(noise)
        Image.fromarray(pixels).save(folder / f"{i}.png")
    rows = "".join(f"{i},n01440764 0 0 {10 + i} 20\n" for i in range(12))
    (folder.parent / "LOC_val_solution.csv").write_text(f"ImageId,PredictionString\n{rows}")


@pytest.fixture
def recorded(tmp_path):
    write_photos(tmp_path)
    (tmp_path / "net").mkdir()
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "net/model.safetensors")
    (tmp_path / "net/config.json").write_text('{"architecture": "test_resnet"}')
    request = {
        "models": str(tmp_path / "net"),
        "methods": ["saliency", ("smoothgrad", {"samples": 2}), "rollout", "random"],
        "metrics": ["ebpg", ("pointing_game", {"region": "boxes"})],
        "data": ("imagenet", {"size": 32}),
        "n": 10,
    }
    run = LiveRun("cpu", 4)
    table = run.table(make_plan(**request))
    Recording(run.manifest(), run.contents()[0], []).write(tmp_path / "results")
    return request, table, read_recording(tmp_path / "results")


def test_a_replay_needs_no_data_and_no_weights(recorded, tmp_path):
    request, table, recording = recorded
    shutil.rmtree(tmp_path / "data")
    (tmp_path / "net/model.safetensors").unlink()
    pd.testing.assert_frame_equal(Replay(recording, "").table(make_plan(**request)), table)
    pd.testing.assert_frame_equal(Replay(recording, "").table(make_plan(**request | {"n": 3})), table[:24])


def extend(recording, request, tmp_path, monkeypatch):
    """Run `request` on top of `recording`, with an empty cache."""
    monkeypatch.setenv("XAIBOOK_CACHE", str(tmp_path / f"cache-{len(list(tmp_path.iterdir()))}"))
    run = LiveRun("cpu", 4, earlier={"first": recording})
    table = run.table(make_plan(**request))
    return run, table, sum(each["rows"] for each in run.manifest()["extends"])


def test_extending_computes_only_what_the_recording_lacks_and_says_so(recorded, tmp_path, monkeypatch):
    request, table, recording = recorded
    run, longer, carried = extend(recording, request | {"n": 12}, tmp_path, monkeypatch)
    pd.testing.assert_frame_equal(longer[:80], table)
    assert (carried, len(longer)) == (80, 96)
    assert sum(len(pd.read_parquet(path)) for path in tmp_path.glob("cache-*/**/*.parquet")) == 16

    Recording(run.manifest(), run.contents()[0], []).write(tmp_path / "results")
    again, _, _ = extend(read_recording(tmp_path / "results"), request | {"n": 12}, tmp_path, monkeypatch)
    assert [each["rows"] for each in lineage(again.manifest())] == [96, 80]


@pytest.mark.parametrize("change", ["pixels", "weights", "seed", "version"])
def test_extending_carries_no_row_that_would_come_out_otherwise(recorded, tmp_path, monkeypatch, change):
    request, _, recording = recorded
    if change == "pixels":
        write_photos(tmp_path, noise=1)
    elif change == "weights":
        save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "net/model.safetensors")
    elif change == "version":
        monkeypatch.setitem(METHODS, "saliency", replace(METHODS["saliency"], version=2))
    request = request | {"methods": "saliency", "seed": int(change == "seed")}
    assert extend(recording, request, tmp_path, monkeypatch)[2] == 0


def chapter(tmp_path, monkeypatch, **parameters):
    monkeypatch.setattr("xaibook.paths.results_dir", lambda: tmp_path / "recorded")
    return xb.Chapter("sixth", {"book": {}}, parameters)


@pytest.mark.parametrize("change", [None, "no fingerprint", "weights left out", "version"])
def test_extending_carries_a_complete_training_and_no_other(tmp_path, monkeypatch, change):
    data, recipe = ("simulated_wafers", {"per_class": 7}), {"epochs": 1, "steps": 1, "batch": 2}
    training = make_training("Net", network("ViT", "narrow"), data, 0, recipe)
    first = LiveRun("cpu", 4)
    trained = first.study(training, keep=change != "weights left out")
    if change == "no fingerprint":
        del trained.facts["data"]
        change = None
    tables, files = first.contents()
    Recording(first.manifest(), tables, [], files).write(tmp_path / "results")
    if change == "version":
        training = replace(training, version=training.version + 1)
    monkeypatch.setenv("XAIBOOK_CACHE", str(tmp_path / "empty"))
    again = LiveRun("cpu", 4, earlier={"first": read_recording(tmp_path / "results")})
    assert again.study(training, keep=True).weights == trained.weights
    assert [each["studies"] for each in again.manifest()["extends"]] == ([] if change else [1])
    assert (tmp_path / "empty").exists() == bool(change)


def test_a_sparse_plan_holds_only_the_wanted_pairs(recorded):
    request, table, _ = recorded
    cells = table[["method", "metric", "settings"]].drop_duplicates().to_numpy().tolist()
    plan = sparse_plan(request["models"], [cells[0], cells[3]], request["data"], 2)
    assert [[x["method"], x["metric"], x["settings"]] for x in plan.cells] == [cells[0], cells[3]]
    assert cells[0][0] != cells[3][0] and cells[0][1] != cells[3][1]  # a full plan would have four


def test_a_data_set_that_is_passed_in_is_audited_and_replayed(recorded, tmp_path, monkeypatch):
    def tables(run, dataset):
        parts = [dataset[:2], dataset[2:], dataset]
        return [run.audit(recorded[0]["models"], "saliency", "ebpg", part, n=3) for part in parts]

    by_id = {sample.id: sample for sample in samples(6)}
    dataset = Dataset("mine", list(by_id), by_id.__getitem__, options={"size": 16})
    live = chapter(tmp_path, monkeypatch, mode="compute", results_dir=str(tmp_path / "recorded/sixth"))
    expected = tables(live, dataset)
    assert [" ".join(table["sample"]) for table in expected] == ["s0 s1", "s2 s3 s4", "s0 s1 s2"]
    assert set(pd.concat(expected)[["dataset", "status"]].itertuples(index=False)) == {("mine", "ok")}
    other = live.audit(recorded[0]["models"], "saliency", "ebpg", replace(dataset, name="other"), n=3)
    live.conclude()

    by_id.clear()  # a replay reads no image
    replay = chapter(tmp_path, monkeypatch, mode="replay")
    for replayed, table in zip(tables(replay, dataset), expected, strict=True):
        pd.testing.assert_frame_equal(replayed, table)
    with pytest.raises(xb.XaibookError, match="on sample s5 of mine"):
        replay.audit(recorded[0]["models"], "saliency", "ebpg", dataset)
    # On a machine without its files, a data set has no ids: the recording gives their order, if it has one.
    absent = replace(dataset, ids=[])
    pd.testing.assert_frame_equal(tables(replay, replace(absent, name="other"))[2], other)
    with pytest.raises(xb.XaibookError, match="parts were audited under one name"):
        tables(replay, absent)


def test_an_altered_recording_is_not_extended(recorded, tmp_path, monkeypatch):
    folder = shutil.copytree(tmp_path / "results", tmp_path / "recorded/sixth")
    recorded[2].tables["scores"].assign(value=0.123).to_parquet(folder / "scores.parquet")
    with pytest.raises(xb.XaibookError, match="scores fail their checksum"):
        chapter(tmp_path, monkeypatch, mode="extend").audit(**recorded[0])


@pytest.mark.parametrize(
    "change",
    [
        {"n": 11},
        {"n": None},
        {"seed": 1},
        {"methods": "smoothgrad"},
        {"models": "resnet18"},
        {"data": "imagenet"},
    ],
)
def test_a_replay_never_answers_another_question(recorded, change):
    request, _, recording = recorded
    with pytest.raises(xb.XaibookError, match="run `the command`"):
        Replay(recording, "the command").table(make_plan(**request | change))


def test_curves_are_recorded_and_times_are_not_verified(recorded, tmp_path):
    plan, run = make_plan(**recorded[0] | {"metrics": ["deletion", "seconds"], "n": 2}), LiveRun("cpu", 4)
    table = run.table(plan, curves=True)
    assert np.trapezoid(table["curve"][0], table["fractions"][0]) == pytest.approx(table["value"][0])
    Recording(run.manifest(), run.contents()[0], []).write(tmp_path / "results")
    recording = read_recording(tmp_path / "results")
    pd.testing.assert_frame_equal(Replay(recording, "").table(plan, curves=True), table, rtol=1e-3)
    assert recording.manifest["precision"] == "fp32"
    found = verify(recording)
    assert (found.problems, found.rows) == ([], 2 * 3 + 1)
    assert found.result() == "no difference in the part checked"
    assert "checked by sample: 50% of the 16 recorded rows" in found.summary()


def test_a_new_version_is_neither_replayed_nor_verified(recorded, monkeypatch):
    request, _, recording = recorded
    monkeypatch.setitem(METHODS, "saliency", replace(METHODS["saliency"], version=2))
    with pytest.raises(xb.XaibookError, match=r"version 2\.1"):
        Replay(recording, "").table(make_plan(**request))
    assert verify(recording).problems


def test_verify_passes_and_draws_by_its_seed(recorded):
    found = verify(recorded[2], photos=3)
    assert (found.problems, found.rows, found.result()) == ([], 3 * 6 + 2, "passed")
    assert "100% of the 80 recorded rows" in found.summary()


def test_one_altered_value_fails_even_if_it_is_not_drawn(recorded, tmp_path):
    path = tmp_path / "results/scores.parquet"
    pd.read_parquet(path).to_parquet(path, compression="gzip")
    assert not read_recording(path.parent).altered()
    scores = pd.read_parquet(path)
    scores.loc[0, "value"] += 1e-9
    scores.to_parquet(path)
    (problem,) = verify(read_recording(path.parent), photos=1).problems
    assert "checksum" in problem


def resealed(recording, tmp_path, shift):
    """The recording with saliency's EBPG moved, and checksums that match."""
    scores = recording.tables["scores"]
    scores.loc[(scores["method"] == "saliency") & (scores["metric"] == "ebpg"), "value"] += shift
    recording.write(tmp_path / "results")
    return read_recording(tmp_path / "results")


def test_altered_values_with_fresh_checksums_fail_on_recomputation(recorded, tmp_path):
    problems = verify(resealed(recorded[2], tmp_path, 0.01), photos=2).problems
    assert len(problems) == 2
    assert all("saliency, ebpg" in each for each in problems)


def test_another_copy_of_the_data_is_compared_by_means(recorded, tmp_path):
    write_photos(tmp_path, noise=1)
    found = verify(recorded[2])
    assert not found.problems
    assert "means are compared" in found.notes[0]
    (problem,) = verify(resealed(recorded[2], tmp_path, 0.2)).problems
    assert "saliency, ebpg" in problem


@pytest.mark.parametrize("seed", range(5))
def test_another_copy_exposes_a_costly_method_whose_scores_are_the_random_controls(recorded, tmp_path, seed):
    run, methods = LiveRun("cpu", 4), [("integrated_gradients", {"steps": 2}), "random"]
    run.table(make_plan(**recorded[0] | {"methods": methods, "metrics": ["ebpg", "sparseness"], "n": 12}))
    tables = run.contents()[0]
    write_photos(tmp_path, noise=1)

    def checked():
        Recording(run.manifest(), tables, []).write(tmp_path / "results")
        return verify(read_recording(tmp_path / "results"), seed=seed)

    honest = checked()
    assert (honest.problems, honest.result()) == ([], "no difference in the part checked")
    assert honest.summary().endswith(
        "too few to test 50% (raise --photos); checked by sample: 50% of the 48 recorded rows"
    )
    scores = tables["scores"]
    scores.loc[scores["method"] != "random", "value"] = scores.query("method == 'random'")["value"].to_numpy()
    swapped = checked()
    assert swapped.result() == "FAILED"
    assert all("integrated_gradients" in each for each in swapped.problems)


def test_a_few_photos_of_another_copy_are_too_few_to_test(recorded, tmp_path):
    write_photos(tmp_path, noise=1)
    recording = recorded[2]
    recording.tables["scores"] = recording.tables["scores"].query("method != 'rollout'")
    recording.write(tmp_path / "results")
    found = verify(read_recording(tmp_path / "results"), photos=1)
    assert found.result() == "too few to test"
    assert "checked by sample: 0% of" in found.summary()


@pytest.mark.parametrize(("shift", "passes"), [(0.02, True), (0.2, False)])
def test_a_method_that_amplifies_rounding_is_held_to_its_mean(recorded, tmp_path, monkeypatch, shift, passes):
    monkeypatch.setitem(METHODS, "saliency", replace(METHODS["saliency"], unsteady=True))
    assert (verify(resealed(recorded[2], tmp_path, shift)).problems == []) == passes


@pytest.mark.parametrize(
    ("method", "shift", "passes"),
    [("saliency", 0.1, True), ("saliency", 0.2, False), ("random", 0.01, False)],
)
def test_faithfulness_estimate_has_a_wider_tolerance_but_for_controls(
    recorded, tmp_path, method, shift, passes
):
    run = LiveRun("cpu", 4)
    run.table(make_plan(**recorded[0] | {"methods": method, "metrics": "faithfulness_estimate", "n": 2}))
    tables = run.contents()[0]
    tables["scores"]["value"] += shift
    Recording(run.manifest(), tables, []).write(tmp_path / "results")
    assert (verify(read_recording(tmp_path / "results")).problems == []) == passes


def test_verify_does_not_pass_without_data(recorded, tmp_path):
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(xb.XaibookError, match=r"Nothing could be recomputed.*xaibook data get imagenet"):
        verify(recorded[2])


def test_a_newer_or_damaged_recording_is_refused(recorded, tmp_path):
    folder = tmp_path / "results"
    (folder / "scores.parquet").write_bytes(b"cut")
    with pytest.raises(xb.XaibookError, match="Restore them"):
        read_recording(folder)
    (folder / "manifest.json").write_text(json.dumps(recorded[2].manifest | {"format_version": 99}))
    with pytest.raises(xb.XaibookError, match="Upgrade xaibook"):
        read_recording(folder)


def test_results_never_replace_other_files(recorded, tmp_path):
    (tmp_path / "results/notes.txt").write_text("mine")
    with pytest.raises(xb.XaibookError, match="other files"):
        recorded[2].write(tmp_path / "results")
    assert (tmp_path / "results/notes.txt").read_text() == "mine"
