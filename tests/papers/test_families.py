"""The seven small networks, and the optimiser that trains them."""

import copy
from typing import get_args

import pytest
import torch
from helpers import random_images
from study_helpers import cached
from torch import nn
from torch.testing import assert_close

import xaibook as xb
from xaibook import paths
from xaibook.experiments.studies import recorded_outcomes
from xaibook.experiments.training import make_training
from xaibook.models.anatomy import find_target_layer
from xaibook.models.model import Model
from xaibook.models.muon import Muon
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
    trained = recorded_outcomes(read_recording(paths.results_dir() / "transfer_controls")).values()
    found = sorted((each.training.shape.get("family", "resnet"), each.training.seed) for each in trained)
    assert found == sorted((family, seed) for family in FAMILIES for seed in range(3))
    assert min(each.predictions.eval("label == predicted").mean() for each in trained) >= 0.85


def take_steps(network, optimisers, count=3):
    for step in range(count):
        inputs = torch.randn(64, 12, generator=torch.Generator().manual_seed(step))
        network.zero_grad()
        network(inputs).square().mean().backward()
        for each in optimisers:
            each.step()


def two_layers():
    return nn.Sequential(nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 9))


def test_muon_moves_as_torchs_muon_and_adamw_do():
    first = two_layers()
    ours, theirs = copy.deepcopy(first), copy.deepcopy(first)
    take_steps(ours, [Muon(ours, 0.01, 0.5)])
    matrix, *rest = theirs.parameters()
    muon = torch.optim.Muon([matrix], 0.01, weight_decay=0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    take_steps(theirs, [muon, torch.optim.AdamW(rest, 0.01, weight_decay=0.5)])
    for start, one, other in zip(*(each.parameters() for each in (first, ours, theirs)), strict=True):
        assert (one - other).norm() < 0.05 * (other - start).norm()  # torch's iterates in bf16


def test_muon_goes_on_from_a_saved_state():
    network = two_layers()
    take_steps(network, [optimiser := Muon(network, 0.01, 0.0)])
    resumed = copy.deepcopy(network)
    (its := Muon(resumed, 0.01, 0.0)).load_state_dict(copy.deepcopy(optimiser.state_dict()))
    take_steps(network, [optimiser])
    take_steps(resumed, [its])
    assert_close(resumed.state_dict(), network.state_dict(), rtol=0, atol=0)
