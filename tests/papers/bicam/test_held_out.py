"""Category heads, and the audit under them, on a small random ViT and made-up scenes."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import corner_mask, random_images, small_vit
from sklearn.linear_model import LogisticRegression

import xaibook as xb
from xaibook.datasets import catalog
from xaibook.datasets.sample import Category, with_categories
from xaibook.experiments.context import Context
from xaibook.experiments.plan import as_dataset
from xaibook.experiments.studies import make_study
from xaibook.papers.bicam.heads import CategoryHeads, fit_heads
from xaibook.papers.bicam.held_out import HeldOutAudit, chosen_photos

BACKBONE = "test_vit.r160_in1k"  # only its name is used


def scenes(rare_in=0):
    """Every scene has a cat; odd ones have a dog, and one has an owl."""
    samples = []
    for index, image in enumerate(random_images(8)):
        kinds = {"cat": corner_mask()} | ({"dog": corner_mask().flip(0)} if index % 2 else {})
        kinds |= {"owl": corner_mask().flip(1)} if index == rare_in else {}
        categories = [Category(name=name, classes=(), mask=mask, boxes=None) for name, mask in kinds.items()]
        samples.append(with_categories(xb.Sample(f"s{index}", image), categories))
    return as_dataset(samples)


@pytest.fixture
def context(monkeypatch):
    monkeypatch.setitem(catalog.DATASETS, "pets", catalog.DatasetEntry(lambda root: scenes(), ""))
    for module in ("heads", "held_out"):
        monkeypatch.setattr(f"xaibook.papers.bicam.{module}.load_model", lambda _: xb.load_model(small_vit()))
    return Context(torch.device("cpu"), progress=False)


def test_a_head_is_scikit_learns():
    features = np.random.default_rng(0).normal(size=(30, 4))
    labels = np.stack([features[:, 0] > 0.5, np.zeros(30, bool)], 1)
    theirs = LogisticRegression(class_weight="balanced").fit([*features, [0] * 4], [*labels[:, 0], False])
    heads = fit_heads(features, labels).numpy()
    assert heads[0] == pytest.approx([*theirs.coef_[0], *theirs.intercept_])
    assert not heads[1, :-1].any() and heads[1, -1] < -10


def test_no_photo_meets_a_head_that_saw_it(context):
    logits = context.outcome(CategoryHeads(backbone=BACKBONE, data="pets")).tables["logits"]
    # The only owl is in fold 0, so the photos of that fold have no head for owls.
    assert set(logits.query("category == 'owl'")["sample"]) == {"s1", "s2", "s3", "s5", "s6", "s7"}


@pytest.mark.parametrize(("rule", "expected"), [("any", "abd"), ("correct", "ad"), ("pair", "d")])
def test_the_rules_choose_their_photos(rule, expected):
    present = [True, False, False, True, False, False, True, True]
    logits = pd.DataFrame({"sample": list("aabbccdd"), "present": present, "logit": [1, 0] * 4})
    assert chosen_photos(logits, rule) == list(expected)


@pytest.mark.parametrize("photos", ["any", "pair"])
def test_a_row_is_what_explain_and_score_give_under_that_photos_heads(context, photos):
    heads = context.outcome(CategoryHeads(backbone=BACKBONE, data="pets"))
    curve = {"steps": 2, "fill": "black"}
    audits = [(["bicam"], ["ebpg"]), (["saliency"], [("deletion", curve)])]
    study = make_study(HeldOutAudit, {"heads": heads, "audits": audits, "photos": photos})
    rows = context.outcome(study).tables["scores"]
    assert len(rows) == 2 * {"any": 8, "pair": 4}[photos]

    sample, network = scenes().read("s3"), small_vit()
    weights = heads.model()[3][: 2 if photos == "pair" else 3]  # cat, dog and owl, of which s3 shows two
    network.head = torch.nn.Linear(16, len(weights))
    network.head.load_state_dict({"weight": weights[:, :-1], "bias": weights[:, -1]})
    images = sample.image[None]
    target = int(network(images)[0, :2].argmax())
    bicam, saliency = (xb.explain(network, images, method, [target]) for method in ("bicam", "saliency"))
    expected = [
        xb.score("ebpg", bicam, masks=[sample.categories[target].mask]).item(),
        xb.score("deletion", saliency, model=network, images=images, targets=[target], **curve).item(),
    ]
    assert list(rows.query("sample == 's3'")["value"]) == pytest.approx(expected, abs=1e-4)
