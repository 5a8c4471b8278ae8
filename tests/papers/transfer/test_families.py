"""The seven small networks."""

from typing import get_args

import pytest
import torch
from helpers import random_images
from study_helpers import cached

import xaibook as xb
from xaibook import paths
from xaibook.experiments.studies import recorded_outcomes
from xaibook.experiments.training import make_training
from xaibook.models.anatomy import find_target_layer
from xaibook.models.model import Model
from xaibook.papers.transfer.families import FamilyName, small
from xaibook.store.recording import read_recording

FAMILIES = get_args(FamilyName)


def test_all_are_timms_own_classes_and_within_a_quarter_of_one_size():
    networks = [small(3, 10, 64, family=family) for family in FAMILIES]
    sizes = [sum(weight.numel() for weight in each.parameters()) for each in networks]
    assert max(sizes) <= 1.25 * min(sizes)
    assert len({type(each) for each in networks if type(each).__module__.startswith("timm.")}) == 7


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cam_layer_has_a_grid_of_at_least_four(family):
    model, images, seen = Model(small(3, 10, 64, family=family)).eval(), random_images(1, 64), []
    readout = find_target_layer(model, images)
    with readout.module.register_forward_hook(lambda *given: seen.append(readout.as_grid(given[2]))):
        model(images)
    assert seen[0].shape[2:] == ((8, 8) if family == "vit" else (4, 4))


def test_a_trained_one_is_scored_behind_the_normalisation_that_it_learnt_with():
    data = "planted", {"copies": 1}
    recipe = {"steps": 100, "optimiser": "muon", "rate": 0.01, "augment": "none", "val_per_class": 1}
    trained = cached(make_training("Net", "small", data, 0, recipe))
    images = torch.stack([sample.image for sample in xb.load_dataset("planted", split="test")[:50]])
    model, predicted = trained.model(), trained.predictions["predicted"][:50].tolist()
    assert len(set(predicted)) > 3  # a network that gives one answer would hide the difference
    assert model(images).argmax(1).tolist() == predicted != model.network(images).argmax(1).tolist()


def test_the_recorded_study_has_three_seeds_of_each_family_at_85_percent():
    outcomes = recorded_outcomes(read_recording(paths.results_dir() / "transfer_controls")).values()
    trained = [each for each in outcomes if each.study.kind == "training"]
    found = sorted((each.training.shape.get("family", "resnet"), each.training.seed) for each in trained)
    assert found == sorted((family, seed) for family in FAMILIES for seed in range(3))
    assert min(each.predictions.eval("label == predicted").mean() for each in trained) >= 0.85
