import numpy as np
import pytest
import torch
from helpers import small_cnn

import xaibook as xb
from xaibook.experiments.context import Context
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
