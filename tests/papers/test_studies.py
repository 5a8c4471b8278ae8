from dataclasses import replace

import pandas as pd
import pytest
import torch
from PIL import Image
from study_helpers import cached, uncached

import xaibook as xb
from xaibook import paths, report
from xaibook.errors import DataMissing, WeightsUnavailable
from xaibook.experiments.context import Context
from xaibook.experiments.runs import LiveRun, Replay
from xaibook.experiments.studies import make_study
from xaibook.experiments.training import make_training
from xaibook.experiments.verify import verify
from xaibook.papers.ascent.batches import Feed, View
from xaibook.papers.ascent.measures import score_images
from xaibook.papers.ascent.model import ConceptModel
from xaibook.papers.ascent.study import ConceptStudy
from xaibook.publish.notebooks import chapters
from xaibook.store.recording import Recording, read_recording
from xaibook.store.studies import StoredStudy, to_recording

CPU = torch.device("cpu")
PLANTED = {"concepts": True, "copies": 1}
SHORT = {"n_train": 20, "n_val": 5, "n_test": 6, "epochs": 2, "warm_up": None, "batch": 10, "stem": 2}


def planted_study(**changes):
    """On a frozen ViT that has taken one step."""
    recipe = {"steps": 1, "batch": 2, "val_per_class": 1}
    base = make_training("ViT", ("small", {"family": "vit"}), ("planted", {"copies": 1}), 0, recipe)
    settings = {"data": "planted", "options": PLANTED, "backbone": cached(base)}
    settings |= {"frozen": True, "heads": 4, "rate": 0.01, "augment": "flip", "n_viewed": 4}
    return make_study("concept_model", SHORT | settings | changes)


def digit_study(**changes):
    settings = {"data": "digits", "backbone": "digit_transformer", "augment": "none", "epochs": 1}
    return make_study("concept_model", SHORT | settings | changes)


def recorded(folder, *studies):
    """The first keeps its weights."""
    live = LiveRun("cpu", 4)
    outcomes = [live.study(each, keep=each is studies[0]) for each in studies]
    tables, files = live.contents()
    Recording(live.manifest(), tables, [], files).write(folder)
    return outcomes, read_recording(folder)


def test_a_replay_gives_what_was_computed_and_nothing_else(tmp_path, monkeypatch):
    studies = planted_study(shifts={"small": {"smallest": 20}}), digit_study(seed=3)
    outcomes, recording = recorded(tmp_path / "run", *studies)
    assert (recording.altered(), recording.manifest["seeds"]) == ([], [0, 3])
    monkeypatch.setattr(ConceptStudy, "datasets", None)
    replay = Replay(recording, "the command")
    for study, outcome in zip(studies, outcomes, strict=True):
        pd.testing.assert_frame_equal(replay.study(study, False).tables["images"], outcome.tables["images"])
        assert replay.study(study, False).facts == outcome.facts
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(replay.study(studies[0], True).model()(images), outcomes[0].model()(images))
    with pytest.raises(WeightsUnavailable, match="not recorded"):
        replay.study(studies[1], False).model()
    with pytest.raises(xb.XaibookError, match=r"lack the concept_model study.*the command"):
        replay.study(digit_study(seed=3, psi=2), False)
    counts = outcomes[0].tables["images"]["view"].value_counts().to_dict()
    assert counts == {"plain": 6, "small": 6, "blind": 4, "rotation": 4, "crop": 4, "zoom": 4}
    assert report.by_seed(outcomes[1:], "correct").shape == (6, 1)
    with pytest.raises(xb.XaibookError, match="Did you mean 'tpr'"):
        report.by_seed(outcomes, "trp")


def test_verify_recomputes_kept_studies_and_finds_a_wrong_row(tmp_path, monkeypatch):
    _, recording = recorded(tmp_path / "run", planted_study(), digit_study())
    found = verify(recording, photos=4, device="cpu")
    assert (found.problems, found.rows) == ([], 20)
    assert "Not checked: 1 of the 2 studies" in found.notes[-1]

    monkeypatch.setattr(Recording, "altered", lambda _: [])
    rows = recording.tables["concept_model_images"]
    rows.loc[rows.index[rows["view"] == "zoom"][0], "error"] += 0.1
    (problem,) = verify(recording, photos=4, device="cpu").problems
    assert "'view': 'zoom'}: error recorded" in problem

    monkeypatch.setattr(Context, "has_data_of", lambda *_: False)  # as with another copy of the images
    assert verify(recording, photos=4, device="cpu").problems == []
    rows["tpr"] += 0.5
    assert "images, tpr: mean" in verify(recording, photos=4, device="cpu").problems[0]

    monkeypatch.setattr(ConceptStudy, "version", 2)
    assert "another version" in verify(recording, device="cpu").problems[0]


def test_a_recorded_study_answers_only_for_the_labels_that_it_read():
    def asking_for(**options):
        return make_study("concept_model", {"options": options})

    stored = StoredStudy({"images": pd.DataFrame({"sample": ["1"]})}, {"per_image": False}, None)
    tables, files = to_recording({asking_for().key(): stored})
    recording = read_recording(paths.results_dir() / "primer")
    replay = Replay(replace(recording, tables=recording.tables | tables, files=files), "the command")
    assert replay.study(asking_for(attributes="per_class"), False) is replay.study(asking_for(), False)
    with pytest.raises(xb.XaibookError, match="lack the concept_model study"):
        replay.study(asking_for(attributes="per_image"), False)


def test_verify_fails_if_it_can_check_no_study(tmp_path):
    _, recording = recorded(tmp_path / "run", digit_study())
    with pytest.raises(DataMissing, match="weights were not recorded"):
        verify(replace(recording, files={}), device="cpu")


def test_the_cache_answers_only_for_the_same_settings_and_data_and_survives_damage(monkeypatch):
    calls, run = [], ConceptStudy.run
    monkeypatch.setattr(ConceptStudy, "run", lambda *given: calls.append(1) or run(*given))
    first = cached(digit_study(fusion="none"))
    assert cached(digit_study(fusion="none", psi=1)).weights == first.weights
    assert len(calls) == 1
    next(paths.cache_dir().glob("studies-v1/*/*.safetensors")).write_bytes(b"cut")
    assert cached(digit_study(fusion="none")).weights == first.weights
    assert cached(digit_study(fusion="none", seed=1)).weights != first.weights
    monkeypatch.setattr("xaibook.datasets.sample.Dataset.fingerprint", lambda _: "other pixels")
    cached(digit_study(fusion="none"))
    assert len(calls) == 4


def test_an_interrupted_training_goes_on_to_the_same_weights(monkeypatch, tmp_path):
    study, calls, loss = planted_study(), [], ConceptModel.loss
    unbroken = Context(CPU, cache=tmp_path / "other").outcome(study)

    def third_fails(*given):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return loss(*given)

    monkeypatch.setattr(ConceptModel, "loss", third_fails)
    with pytest.raises(KeyboardInterrupt):
        uncached(study)
    assert uncached(study).weights == unbroken.weights
    assert len(calls) == 5


@pytest.mark.parametrize("frozen", [True, False])
def test_only_an_unfrozen_backbone_changes(frozen):
    study = planted_study(frozen=frozen, augment="flip_and_turn")
    outcome = uncached(study)
    before = study._build(outcome.facts, Context(CPU)).backbone.fingerprint()
    assert (study.rebuild(outcome).backbone.fingerprint() == before) == frozen


def test_the_offsets_learn_at_their_own_rate():
    def moved(**changes):
        return cached(planted_study(**changes)).model().fusion.reader.attention.offsets.weight.abs().mean()

    assert 0 < moved(offset_rate=1e-4) < moved() / 20


def test_a_matched_norm_starts_at_the_scale_of_the_tokens(monkeypatch):
    tokens = ConceptModel.tokens
    monkeypatch.setattr(ConceptModel, "tokens", lambda *given: 3 * tokens(*given))
    study = planted_study(psi=0.0, rate=1e-9, matched_norm=True)
    model, image = cached(study).model(), study.datasets(Context(CPU))[0][0].image[None]
    before = model.tokens(image)
    assert model.fusion.joined(before, 0 * before).std().item() == pytest.approx(
        before.std().item(), rel=0.05
    )


def test_the_validation_tpr_is_the_tests_measure_on_the_kept_epoch():
    study = planted_study(fusion="none", monitor="tpr", epochs=6, mixed_precision=False, n_val=30)
    outcome = cached(study)
    rows = score_images(Feed(study.datasets(Context(CPU))[1], outcome.model()), 0, seed=0)
    assert rows["tpr"].mean() == pytest.approx(
        max(each["tpr"] for each in outcome.facts["history"]), abs=1e-3
    )


def test_cached_tokens_are_the_backbones_own_for_each_view(monkeypatch):
    study = planted_study()
    model, data = (
        study._build({"shape": [3, 64], "classes": "ab", "concepts": "ab"}, Context(CPU)),
        study.datasets(Context(CPU))[0],
    )
    asked = [3, 1], [View(flip=True), View()]
    expected = Feed(data, model).batch(*asked).tokens
    torch.testing.assert_close(Feed(data, model, asked[1]).batch(*asked).tokens, expected, atol=1e-4, rtol=0)
    monkeypatch.setattr(model, "tokens", None)
    torch.testing.assert_close(Feed(data, model, asked[1]).batch(*asked).tokens, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("head", ["attention", "bottleneck"])
def test_an_intervention_tells_the_asked_share_of_the_truth(head):
    """The model never sees the image and always believes in an 8. Each digit votes for its parity."""
    model = ConceptModel("digit_transformer", 2, (10, 0), (1, 28), head=head, fusion="none").eval()
    model.tokens = lambda images: torch.ones(len(images), 1, 128)
    for weight in model.head.requires_grad_(False).parameters():
        weight.zero_()
    votes = torch.eye(2).repeat(1, 5)
    if head == "bottleneck":
        model.head.concepts.bias.copy_(40 * torch.eye(10)[8] - 20)
        model.head.output.weight.copy_(votes)
    else:
        stream = model.head.image
        stream.concepts.copy_(torch.eye(10, 128))
        stream.key.weight.copy_(torch.eye(128))
        stream.value.weight.copy_(torch.eye(128))
        stream.query.weight[8] = 1
        stream.output.weight[:, :10] = votes
    model.grid, data = 1, xb.load_dataset("digits", split="test")[:400]
    rows = score_images(Feed(data, model), 0, seed=0)
    means = rows.mean(numeric_only=True)
    assert means[["correct", "image_tpr", "told_100"]].tolist() == pytest.approx([0.5, 0.1, 1])
    assert means[["told_25", "told_50", "told_75"]].tolist() == pytest.approx([0.625, 0.75, 0.875], abs=0.05)
    alone = score_images(Feed(data[7:8], model), 0, seed=0)
    pd.testing.assert_frame_equal(alone, rows[7:8].reset_index(drop=True))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("concept_modle", {}, "Did you mean 'concept_model'"),
        ("concept_model", {"fusoin": "none"}, "Did you mean 'fusion'"),
        ("concept_model", {"epochs": 0}, "at least 1"),
        ("concept_model", {"data": "planted"}, "planted has no concepts"),
        ("concept_model", {}, "xaibook data get cub"),
    ],
)
def test_bad_settings_are_named(kind, settings, message):
    with pytest.raises(xb.XaibookError, match=message):
        xb.Chapter("mine", {"book": {}}, {"mode": "compute"}).study(kind, **settings)


PAPER = chapters()["ascent"].resolve({"profile": "paper"}).values


@pytest.mark.slow
def test_one_step_of_the_paper_profile_at_random_weights():
    folder = paths.data_dir() / "awa2"
    for name, number in [(name, number) for name in "ab" for number in range(7)]:
        (folder / "JPEGImages" / name).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((30, 30), 50).save(folder / "JPEGImages" / name / f"{name}_{number}.jpg")
    for name, text in {
        "classes": "1 a\n2 b",
        "predicates": "1 c\n2 d",
        "predicate-matrix-binary": "1 0\n0 1",
    }.items():
        (folder / f"{name}.txt").write_text(text)
    settings = {name: PAPER[name] for name in ("backbone", "frozen", "stem", "warm_up")}
    settings |= {
        "data": "awa2",
        "options": {"size": PAPER["side"]},
        "rate": PAPER["rates"][0],
        "pretrained": False,
    }
    one = dict.fromkeys(["n_train", "n_val", "n_test", "epochs", "batch"], 1)
    outcome = uncached(make_study("concept_model", settings | one))
    assert outcome.facts["parameters"]["fusion"] == 3_161_216
    assert outcome.tables["images"][["correct", "image_tpr", "added"]].notna().all(axis=None)
