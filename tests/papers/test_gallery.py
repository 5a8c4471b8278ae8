import numpy as np
import pytest
import torch
from helpers import small_cnn
from study_helpers import cached

import xaibook as xb
from xaibook.experiments.context import Context
from xaibook.experiments.studies import make_study
from xaibook.experiments.training import make_training
from xaibook.papers.gallery import GalleryStudy, decoded, encoded


def test_a_stored_map_keeps_its_magnitudes_in_proportion():
    heatmap = np.kron([[0, -1], [2, 4]], np.ones((4, 4)))
    assert decoded(encoded(heatmap)) == pytest.approx(abs(heatmap) / 4, abs=1 / 255)
    assert not decoded(encoded(np.full((4, 4), np.nan))).any()


def test_the_study_records_the_labels_map_and_passes_over_a_method_that_does_not_apply(monkeypatch):
    network = torch.nn.Sequential(small_cnn(), torch.nn.Linear(5, 1000)).eval()
    monkeypatch.setattr("xaibook.papers.gallery.load_model", lambda _: xb.load_model(network))
    study = GalleryStudy(backbone="net", methods=[("saliency", {}), ("rollout", {})], n=2)
    rows = study.run(Context(torch.device("cpu"))).tables["maps"]
    photos = xb.load_dataset("photos")[:2]
    assert rows[["sample", "method"]].to_numpy().tolist() == [[name, "saliency"] for name in photos.ids]
    expected = xb.explain(network, photos[1].image[None], "saliency", photos[1].label)[0]
    assert rows["png"][1] == encoded(expected.numpy())


def test_a_trained_classifier_explains_its_prediction_for_its_own_images():
    data = "simulated_wafers", {"per_class": 7, "size": 32}
    trained = cached(make_training("CNN", ("resnet_cbam", {"width": 8}), data, 0, {"steps": 1, "batch": 2}))
    wrong = trained.predictions.query("label != predicted").iloc[0]
    settings = {"backbone": trained, "methods": [("saliency", {})], "ids": [wrong["sample"]]}
    (png,) = cached(make_study("gallery", settings)).tables["maps"]["png"]
    image = xb.load_dataset(data[0], **data[1]).read(wrong["sample"]).image[None]
    assert png == encoded(xb.explain(trained.model(), image, "saliency", int(wrong["predicted"]))[0].numpy())
