"""FaCT's studies, small, against the definitions written out with the public functions."""

import numpy as np
import pandas as pd
import pytest
import torch
from study_helpers import AT, BACKBONE, ENCODER, cached, rechecking

import xaibook as xb
from xaibook.experiments.studies import make_study
from xaibook.papers.fact.measures import top_images
from xaibook.seeding import derive_seed


def perform(kind, **settings):
    return cached(make_study(kind, settings))


@pytest.mark.slow
def test_the_rows_follow_their_definitions_and_a_recheck_finds_them_again():
    backbone, trained = perform("bcos", **BACKBONE), perform("dictionary", **AT)
    model, data = xb.Fact(backbone.model(), "layer2", trained.model()), backbone.study.photos()
    images = torch.stack([sample.image for sample in data])
    activations = model.activations(images)
    assert trained.tables["photos"]["logit"].tolist() == pytest.approx(
        model(images).amax(1).tolist(), rel=1e-3
    )
    assert trained.tables["concepts"]["active"].tolist() == (activations > 0).double().mean(0).tolist()

    scored = perform("consistency", **AT, source="fact", concepts=1, encoders=[ENCODER], side=64)
    rows = scored.tables["scores"].set_index("variant")
    concept, encoder = int(rows["concept"].iloc[0]), xb.load_model(ENCODER).requires_grad_(False)
    features, top = (
        encoder.network.forward_features(encoder.normalised(images)),
        top_images(activations[:, concept]),
    )
    maps = torch.cat([model.maps(image, [concept]) for image in images[top]])
    tenth = maps >= maps.flatten(1).quantile(0.9, 1)[:, None, None]
    for variant, each in {"plain": maps, "flat": torch.ones_like(maps), "tenth": tenth}.items():
        expected = xb.concept_consistency(
            features[top], each, activations[top, concept], features.mean((0, 2, 3))
        )
        assert rows.loc[variant, "consistency"] == pytest.approx(expected, abs=1e-3)
    baselines = perform("encoder", backbone=BACKBONE, encoder=ENCODER, side=64).tables["baselines"]
    chance = baselines.query("group == -1")["consistency"].mean()
    assert chance == pytest.approx(-1 / 11, abs=0.02)  # centring on n photos gives about -1 / (n - 1)
    assert rows.loc["plain", "c2"] == pytest.approx(rows.loc["plain", "consistency"] - chance)
    assert rows.loc["shuffled", "c2"] != rows.loc["plain", "c2"]
    folds = torch.tensor([derive_seed(0, data.ids[i], "fold") % 10 for i in top])
    rest = folds != folds[0]
    expected = xb.concept_consistency(
        features[top][rest], maps[rest], activations[top, concept][rest], features.mean((0, 2, 3))
    )
    without = scored.tables["folds"].query("variant == 'plain'").set_index("fold")["consistency"]
    assert without[int(folds[0])] == pytest.approx(expected, abs=1e-3)

    deleted = perform("concept_deletion", **AT, n=1, n_sobol=1, designs=2, steps=2)
    ends = deleted.tables["curves"].query("step == 2").groupby("spared")
    always = (activations > 0).all(0).float()
    left = model(images[:1], always)[0, model(images[:1]).argmax()].item()
    assert left != 0
    assert ends.get_group(True)["logit"].tolist() == pytest.approx([left] * 5, rel=1e-3)
    assert ends.get_group(False)[["logit", "correct"]].to_numpy() == pytest.approx(np.array([[0, 0.1]] * 5))

    encoded = perform("encoder", backbone=BACKBONE, encoder=ENCODER, side=64)
    context = rechecking(1, backbone, trained, encoded, scored, deleted)
    for outcome in (backbone, trained, scored, deleted):
        for title, fresh in context.fresh_rows(outcome.study).items():
            names = list(fresh.select_dtypes(exclude="floating"))
            stored = fresh[names].merge(outcome.tables[title])[list(fresh)]
            assert len(fresh)
            pd.testing.assert_frame_equal(fresh, stored, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_fewer_classes_are_scored_on_their_own_photos_and_centre():
    backbone = BACKBONE | {"n_test": 100}
    judge = {"backbone": backbone, "source": "class_marker", "concepts": 1, "encoders": [ENCODER], "side": 64}
    few, more = (perform("consistency", **judge, classes=count).tables["photos"] for count in (2, 4))
    assert few["label"].nunique() == 2
    assert set(few["label"]) < set(more["label"])
    encoded = perform("encoder", backbone=backbone, encoder=ENCODER, side=64, classes=2)
    images = torch.stack([x.image for x in encoded.study.bcos().photos() if x.label in set(few["label"])])
    encoder = xb.load_model(ENCODER).requires_grad_(False)
    centre = encoder.network.forward_features(encoder.normalised(images)).mean((0, 2, 3))
    assert encoded.tables["centre"]["mean"].tolist() == pytest.approx(centre.tolist(), abs=1e-2)


@pytest.mark.slow
def test_on_other_photos_a_concept_is_named_only_where_it_is_as_strong_as_on_its_top_ones():
    trained = perform("dictionary", **AT)
    model = xb.Fact(perform("bcos", **BACKBONE).model(), "layer2", trained.model())
    usual = model.activations(torch.stack([x.image for x in trained.study.bcos().photos()]))
    rows = perform("naming", **AT, namer=ENCODER, top=2, side=64, data="photos").tables["photos"]
    assert set(rows["sample"]) <= set(xb.load_dataset("photos").ids)
    for concept, own in rows.groupby("concept"):
        assert len(own) == 2
        assert own["activation"].min() >= 0.999 * usual[top_images(usual[:, concept]), concept].min()


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("bcos", {"network": "bcos_resnet5"}, "Did you mean 'bcos_resnet50'"),
        ("bcos", {"data": "photos"}, "no training split"),
        ("bcos", {"data": "imagenette"}, "xaibook data get imagenette"),
        ("dictionary", AT | {"dictionary": {"size": 8}}, "a size, a k and steps"),
        ("dictionary", AT | {"dictionary": AT["dictionary"] | {"rat": 1}}, "Did you mean 'rate'"),
        ("dictionary", AT | {"dictionary": AT["dictionary"] | {"held_out": 10}}, "leaves none"),
        ("naming", AT | {"namer": ENCODER, "words": ["fur"]}, "Name a CLIP"),
    ],
)
def test_bad_settings_are_refused(kind, settings, message):
    with pytest.raises(xb.XaibookError, match=message):
        perform(kind, **settings)
