"""A cached study is never stale, and never lost to a failed write."""

import json
from dataclasses import replace

import pytest
from study_helpers import AT, STUDIES, TRIAL, assert_same, cached, outcomes, rechecking, uncached

from xaibook import paths
from xaibook.experiments import training
from xaibook.experiments.studies import make_study, recorded_outcomes
from xaibook.explainers.catalog import METHODS
from xaibook.metrics.catalog import METRICS
from xaibook.papers.fact.bcos_study import BcosStudy
from xaibook.papers.fact.consistency_study import EncoderStudy
from xaibook.papers.fact.dictionary_study import DictionaryStudy
from xaibook.papers.metric_trial.study import MetricStudy
from xaibook.store.recording import read_recording, recorded_chapters

ALL = STUDIES | {
    "concepts": make_study("concept_model", {}),
    "stability": make_study("stability", AT | {"other": AT["dictionary"]}),
    "trained trial": make_study("metric_trial", {"classifier": {"title": "CNN"}}),
}
ON_A_DICTIONARY = {"fact", "deletion", "naming", "stability"}
OTHER_CONCEPTS = {"crp", "craft", "class_marker"}


def keys_moved_by(change):
    before = {name: study.key() for name, study in ALL.items()}
    change()
    return {name for name, study in ALL.items() if study.key() != before[name]}


@pytest.mark.parametrize(
    ("owner", "name", "moved"),
    [
        (BcosStudy, "version", {"bcos", "dictionary"} | ON_A_DICTIONARY | OTHER_CONCEPTS),
        (DictionaryStudy, "version", {"dictionary"} | ON_A_DICTIONARY),
        (EncoderStudy, "version", {"fact"} | OTHER_CONCEPTS),
        (training, "VERSION", {"concepts", "trained trial"}),
    ],
)
def test_a_key_follows_the_studies_and_trainings_beneath_it(monkeypatch, owner, name, moved):
    assert keys_moved_by(lambda: monkeypatch.setattr(owner, name, getattr(owner, name) + 1)) == moved


@pytest.mark.parametrize(
    ("catalog", "name", "moved"),
    [(METHODS, "saliency", {"trial"}), (METRICS, "ebpg", {"trial"}), (METHODS, "rise", set())],
)
def test_a_key_follows_the_methods_and_metrics_that_it_uses(monkeypatch, catalog, name, moved):
    raised = replace(catalog[name], version=catalog[name].version + 1)
    assert keys_moved_by(lambda: monkeypatch.setitem(catalog, name, raised)) == moved


@pytest.mark.slow
def test_every_recorded_study_has_todays_key():
    recordings = [read_recording(paths.results_dir() / name) for name in recorded_chapters()]
    keys = [(key, each.study.key()) for one in recordings for key, each in recorded_outcomes(one).items()]
    assert keys
    assert all(then == now for then, now in keys)


def test_only_the_digit_with_a_failed_row_is_tried_again(monkeypatch):
    seen, method = [], MetricStudy.method

    def flaky_mask(model, images, targets):
        seen.append(images.sum().item())
        return 1 / 0 if len(seen) == 2 else method("mask", {})(model, images, targets)

    def flaky(name, given):
        return flaky_mask if name == "mask" else method(name, given)

    monkeypatch.setattr(MetricStudy, "method", staticmethod(flaky))
    with pytest.warns(UserWarning, match="1 rows of the metric_trial study failed.*ZeroDivisionError"):
        (broken,) = outcomes("trial")
    assert not list(paths.cache_dir().glob("studies-v1/*"))
    (mended,) = outcomes("trial")
    assert seen[3:] == [seen[1]]
    assert_same([mended], [uncached(STUDIES["trial"])], 0)
    rechecked = rechecking(3, broken).fresh_rows(STUDIES["trial"])
    assert len(rechecked["scores"]) == len(mended.tables["scores"]) - 1


@pytest.mark.slow
def test_a_map_that_quantus_refuses_is_no_failure(monkeypatch):
    def never_positive(name, given):
        return lambda model, images, targets: -1 - images

    monkeypatch.setattr(MetricStudy, "method", staticmethod(never_positive))
    study = make_study(
        "metric_trial",
        TRIAL | {"maps": [["mask", {}]], "metrics": [["mprt", {"abs": False, "normalise": False}]], "n": 1},
    )
    assert set(cached(study).tables["scores"]["status"]) == {"not_applicable"}


def test_a_released_entry_is_found_and_a_damaged_one_stays_until_its_successor_is_complete(monkeypatch):
    (first,) = outcomes("trial")
    (file,) = paths.cache_dir().glob("studies-v1/*/manifest.json")
    manifest = json.loads(file.read_text())
    file.write_text(json.dumps({name: each for name, each in manifest.items() if name != "facts_checksum"}))
    with monkeypatch.context() as patch:
        patch.setattr(MetricStudy, "run", None)
        assert outcomes("trial")[0].facts == first.facts

    file.write_text(altered := json.dumps(manifest | {"facts": first.facts | {"correct": []}}))

    def full(*given):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr("xaibook.store.recording._write_json", full)
        assert outcomes("trial")[0].facts["correct"] == first.facts["correct"]
    assert file.read_text() == altered

    file.write_text("{")
    monkeypatch.setattr(MetricStudy, "_score_one", lambda *_: 1 / 0)  # its parts outlived the failed write
    assert_same(outcomes("trial"), [first], 0)
    assert json.loads(file.read_text())["facts"]["correct"] == first.facts["correct"]


def test_only_a_study_with_a_warm_up_left_its_released_key():
    keys = [json.loads(make_study("concept_model", {"warm_up": epochs}).key()) for epochs in (None, 10)]
    assert keys[0] == {"kind": "concept_model", "version": 1, "settings": {"warm_up": None}}
    assert keys[1]["builds_on"] == {"warm-up": 2}
