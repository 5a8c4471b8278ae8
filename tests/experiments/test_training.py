"""Trained classifiers in a chapter: computed, cached, recorded, replayed and verified."""

import json
from dataclasses import replace

import pandas as pd
import pytest
import torch
from study_helpers import cached

import xaibook as xb
from xaibook import settings
from xaibook.experiments import training
from xaibook.experiments.classifying import predict, train_classifier
from xaibook.experiments.plan import make_plan
from xaibook.experiments.runs import LiveRun, Replay
from xaibook.experiments.training import NETWORKS, make_training
from xaibook.experiments.verify import verify
from xaibook.store.recording import Recording, read_recording
from xaibook.store.snapshots import Snapshots

DATA = "simulated_wafers", {"per_class": 20, "size": 32}
NETWORK = "densenet", {"growth": 4, "depths": [1, 1, 1, 1]}


def small(title="Net", seed=0, data=DATA, **recipe):
    return make_training(title, NETWORK, data, seed, {"steps": 3, "batch": 8} | recipe)


def plan(classifiers):
    return make_plan(classifiers, ["saliency", "random"], ["deletion", "ebpg"], DATA, 4)


@pytest.fixture
def recorded(tmp_path):
    run = LiveRun("cpu", 8)
    classifiers = [run.study(small(), keep=True), run.study(small(seed=1), keep=False)]
    table = run.table(plan(classifiers[0]), curves=True)
    run.table(plan(classifiers[1]))
    tables, files = run.contents()
    Recording(run.manifest(), tables, [], files).write(tmp_path / "results")
    return classifiers, table, read_recording(tmp_path / "results")


def test_it_learns_and_its_predictions_are_those_of_its_stored_weights():
    data = "simulated_wafers", {"per_class": 100, "size": 32}
    network = "densenet", {"growth": 8, "depths": [1, 2, 2, 1], "head_dropout": 0}
    found = cached(make_training("Net", network, data, 0, {"steps": 120, "rate": 1e-2}))
    assert (found.predictions["label"] == found.predictions["predicted"]).mean() > 0.6
    test = xb.load_dataset(data[0], split="test", **data[1])
    assert predict(found.model(), test).argmax(1).tolist() == list(found.predictions["predicted"])
    assert found.facts["counts"] == {"train": [65] * 9, "val": [15] * 9, "test": [20] * 9}


def test_the_cache_answers_only_the_same_training(monkeypatch, tmp_path):
    state = torch.get_rng_state()
    first = cached(small())
    assert torch.get_rng_state().equal(state)
    assert len(list((tmp_path / "cache").rglob("*.pt"))) == 0  # the steps' checkpoints have gone
    others = [small(seed=1), small(rate=0.01), small(data=(DATA[0], DATA[1] | {"states": "three"}))]
    assert len({first.weights, *(cached(each).weights for each in others)}) == 4
    monkeypatch.setattr(training.Training, "run", None)
    assert cached(small("Another title")).weights == first.weights


def test_a_replay_trains_nothing_and_has_the_kept_weights(recorded, monkeypatch):
    classifiers, table, recording = recorded
    monkeypatch.setattr(training.Training, "run", None)
    replay = Replay(recording, "the command")
    kept, other = (replay.study(each.training, keep=False) for each in classifiers)
    assert kept.model().fingerprint() == classifiers[0].model().fingerprint()
    assert other.facts == classifiers[1].facts
    pd.testing.assert_frame_equal(other.predictions, classifiers[1].predictions)
    pd.testing.assert_frame_equal(replay.table(plan(kept), curves=True), table, atol=1e-4)
    with pytest.raises(xb.XaibookError, match="were not recorded"):
        other.model()
    with pytest.raises(xb.XaibookError, match="lack the deletion curves"):
        replay.table(plan(other), curves=True)


def test_a_replay_never_answers_another_training(recorded):
    replay = Replay(recorded[2], "the command")
    for changed in (small(steps=4), small(seed=2), replace(small(), version=0)):
        with pytest.raises(xb.XaibookError, match="run `the command`"):
            replay.study(changed, keep=False)
    with pytest.raises(xb.XaibookError, match="run `the command`"):
        replay.table(plan(cached(small(steps=4))))


def test_verify_recomputes_the_kept_models_and_notices_other_weights(recorded):
    classifiers, _, recording = recorded
    found = verify(recording)
    assert (found.problems, found.rows) == ([], 16)
    assert "1 of the 2 trained models" in found.notes[0]
    (name,) = recording.files
    problems = verify(replace(recording, files={name: classifiers[1].weights})).problems
    assert "fails its checksum" in problems[0]
    assert len(problems) > 1


def test_a_manifest_cannot_name_a_file_elsewhere(recorded, tmp_path):
    manifest = recorded[2].manifest
    manifest |= {"files": ["../mine"], "checksums": manifest["checksums"] | {"../mine": ""}}
    (tmp_path / "results/manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(xb.XaibookError, match="outside the folder"):
        read_recording(tmp_path / "results")


def test_two_trainings_cannot_share_a_name():
    run = LiveRun("cpu", 4)
    run.study(small(), keep=False)
    with pytest.raises(xb.XaibookError, match="Retitle"):
        run.study(small(steps=4), keep=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("resnet", DATA, 0, {}), "Did you mean"),
        ((("vit", {"widht": 8}), DATA, 0, {}), "Did you mean 'width'"),
        (("vit", "coco", 0, {}), "all three splits"),
        (("vit", "imagenette", 0, {}), "all three splits"),
        (("vit", DATA, -1, {}), "at least 0"),
        (("vit", DATA, 0, {"schedule": "linear"}), "must be one of"),
    ],
)
def test_a_wrong_training_is_refused_before_it_starts(arguments, message):
    with pytest.raises(xb.XaibookError, match=message):
        make_training("Net", *arguments)


def test_a_changed_default_needs_a_new_version():
    """A training's key holds only the settings that differ from these."""
    found = {
        function.__name__: [each.default for each in settings.declared(function).values()]
        for function in (
            *map(NETWORKS.get, ["resnet_cbam", "densenet", "vit", "swin", "small"]),
            train_classifier,
        )
    }
    assert training.VERSION == 1
    assert found == {
        "resnet_cbam": [64, 0.5, None],
        "densenet": [32, (6, 12, 24, 16), 0.5, None],
        "vit": [4, 192, 12, 3, 4, 0.1, 0.3, "random", None],
        "swin": [96, (2, 2, 6, 2), 3, 4, 4, 0.1, 0.3, None],
        "small": ["resnet"],
        "train_classifier": [
            1, None, 32, "adamw", 1e-3, 0.05, "one_cycle", "draws", "even", "balanced_accuracy", None, None,
            None, False,
        ],
    }  # fmt: skip


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_training_on_cuda_in_mixed_precision():
    found = cached(small(mixed_precision=True), torch.device("cuda"))
    assert found.facts["hardware"] == torch.cuda.get_device_name()
    assert found.model()(torch.zeros(1, 1, 32, 32)).isfinite().all()


def test_a_shapley_explainer_is_recorded_with_its_classifier_and_verifies(tmp_path):
    network = "vit", {"patch": 16, "width": 16, "depth": 1, "heads": 2}
    plain = make_training("ViT", network, DATA, 0, {"steps": 2, "batch": 8})
    run = LiveRun("cpu", 8)
    found = run.study(replace(plain, shapley={"epochs": 1, "steps": 2, "batch": 8, "pairs": 1}), keep=True)
    table = run.table(make_plan(found, "vit_shapley", ("shapley_agreement", {"permutations": 2}), DATA, 2))
    assert set(table["status"]) == {"ok"}
    test = xb.load_dataset(DATA[0], split="test", **DATA[1])
    assert predict(found.model(), test).equal(predict(cached(plain).model(), test))
    tables, files = run.contents()
    Recording(run.manifest(), tables, [], files).write(tmp_path / "results")
    recording = read_recording(tmp_path / "results")
    assert Replay(recording, "").study(found.training, keep=True).weights == found.weights
    checked = verify(recording)
    assert (checked.problems, checked.rows) == ([], 2)


def test_a_training_that_the_first_release_finished_is_not_run_again(monkeypatch):
    key = (
        '{"dataset": "simulated_wafers", "network": "densenet", "options": {"per_class": 20, "size": 32}, '
        '"recipe": {"batch": 8, "steps": 3}, "seed": 0, "shape": {"depths": [1, 1, 1, 1], "growth": 4}, '
        '"title": "", "version": 1}'
    )
    data = [xb.load_dataset(DATA[0], split=split, **DATA[1]).fingerprint() for split in training.SPLITS]
    state = {"facts": {"seconds": 7}, "predicted": torch.ones(36, dtype=int), "weights": {"w": torch.eye(2)}}
    Snapshots("finished", key, *data).save(0, state)
    monkeypatch.setattr(training.Training, "_train_classifier", None)
    trained = cached(small())
    assert (trained.facts["seconds"], set(trained.predictions["predicted"])) == (7, {1})
    assert trained.state()["w"].equal(torch.eye(2))
