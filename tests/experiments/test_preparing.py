"""`audit` and `audit_report` read a folder in the same way: the model's."""

import pytest
import timm
import torch
from helpers import small_cnn
from PIL import Image
from torch import nn

import xaibook as xb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def folder(tmp_path):
    for name in ("n01440764", "n03888257"):  # tench and parachute
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.effect_noise((24, 24), 60).save(tmp_path / "images" / name / "a.png")
    return tmp_path / "images"


def test_each_model_gets_a_folder_at_its_own_size_and_channels(folder):
    shapes = []

    def watch(model, images, targets):
        shapes.append(tuple(images.shape[1:]))
        return images

    grey = nn.Sequential(nn.Conv2d(1, 2, 24), nn.Flatten())
    models = [grey, xb.load_model("test_resnet", pretrained=False), xb.load_model(small_cnn(), size=(8, 12))]
    table = xb.audit(models, watch, "sparseness", folder, n=1, progress=False)
    assert shapes == [(1, 24, 24), (3, 160, 160), (3, 8, 12)]
    assert set(table["status"]) == {"ok"}
    xb.audit(models[1], watch, "sparseness", (folder, {"size": 224}), n=1, progress=False)
    assert shapes[-1] == (3, 224, 224)


def test_both_audits_explain_imagenets_own_classes(folder, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))
    options = {"targets": "label", "progress": False}
    audited = xb.audit("test_resnet", "centre", "sparseness", folder, **options)
    report = xb.audit_report("test_resnet", folder, methods="centre", metrics="sparseness", **options)
    for table in (audited, report.table):
        targets = dict(zip(table["sample"], table["target"], strict=True))
        assert targets == {"n01440764/a.png": 0, "n03888257/a.png": 701}
    with pytest.warns(UserWarning, match="numbered without test_resnet"):
        xb.audit("test_resnet", "centre", "sparseness", xb.load_dataset(folder), **options)


def test_a_sample_that_the_model_refuses_does_not_decide_how_it_is_read():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    model[1].load_state_dict({"weight": torch.ones(1, 4), "bias": torch.zeros(1)})
    samples = [xb.Sample("odd", torch.ones(1, 3, 3)), xb.Sample("fits", torch.ones(1, 2, 2))]
    table = xb.audit(model, "random", "sparseness", samples, progress=False)
    assert table["status"].tolist() == ["failed", "ok"]
    assert table["target"].iloc[1] == 1


def test_a_seed_that_no_table_can_hold_is_refused(folder):
    with pytest.raises(xb.XaibookError, match="64 bits"):
        xb.audit(small_cnn(), "random", "sparseness", folder, seed=10**30)
