"""A study gives the same rows however it is batched, interrupted or shared out."""

import signal
from collections import Counter

import pytest
import torch
from bcos_helpers import small_fact
from distributed import LocalCluster
from helpers import ROOT, random_images, run
from study_helpers import BACKBONE, STUDIES, assert_same, cached, outcomes

from xaibook import paths
from xaibook.experiments import context, studies
from xaibook.experiments.context import Context
from xaibook.models import fitting
from xaibook.papers.fact import autoencoder as dictionary
from xaibook.papers.fact import bcosify
from xaibook.papers.fact.concept_tracing import top_pixels
from xaibook.papers.fact.traces import Fact
from xaibook.seeding import global_seed
from xaibook.store.snapshots import PartCache, Snapshots


@pytest.fixture
def new_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(context, "PART_SIZE", 4)
    return lambda: monkeypatch.setenv("XAIBOOK_CACHE", str(tmp_path / "other"))


def test_maps_in_a_batch_are_each_images_own():
    model, images, wanted = small_fact(), random_images(3).double(), [[3, 0, 7], [5], [7, 3]]
    for image, concepts, maps in zip(images, wanted, model.batch_maps(images, wanted), strict=True):
        assert maps.any()
        torch.testing.assert_close(maps, model.maps(image, concepts))


def test_the_top_pixels_are_those_of_a_stable_sort_in_the_seeded_order():
    maps = torch.stack([torch.rand(10, 10), torch.randint(30, (10, 10)).float(), torch.zeros(10, 10)])
    order = torch.randperm(100, generator=torch.Generator().manual_seed(3))
    ranked = order[maps.flatten(1)[:, order].argsort(dim=1, descending=True, stable=True)]
    assert top_pixels(maps, 3).flatten(1).equal(torch.zeros(3, 100).scatter(1, ranked[:, :10], 1))


@pytest.mark.slow
def test_a_cluster_and_another_batch_size_give_the_same_rows(new_cache, monkeypatch):
    names = [name for name in STUDIES if name != "craft"]  # slow, and shared out as the class marker is
    expected = outcomes(*names)
    new_cache()
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    with LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster:
        monkeypatch.setattr(Fact, "batch_maps", None)  # only the worker can trace
        found = outcomes(*names, batch_size=3, scheduler=cluster.scheduler_address)
    assert_same(found, expected)
    assert [each.weights for each in found] == [each.weights for each in expected]
    assert all("Dask on" in each.facts["hardware"] for each in found)


@pytest.mark.slow
def test_a_killed_study_computes_only_its_missing_parts(new_cache, monkeypatch):
    saved, save = [], PartCache.save
    monkeypatch.setattr(PartCache, "save", lambda *given: saved.append(save(*given)))

    def beneath():
        outcomes("dictionary")
        cached(STUDIES["fact"]._encoder_study(STUDIES["fact"].encoders[0]))
        saved.clear()

    beneath()
    expected, total = outcomes("fact"), len(saved)
    new_cache()
    beneath()
    killed = run(5, "fact", module="study_helpers", cwd=ROOT / "tests")
    assert killed.returncode == -signal.SIGKILL
    kept = list(paths.cache_dir().glob("parts-v1/*/*/*.pt"))
    assert len(kept) == 5
    kept[0].write_bytes(b"damaged")
    assert_same(outcomes("fact"), expected, 0)
    assert len(saved) == total - 4
    assert not list(paths.cache_dir().glob("parts-v1/*"))


@pytest.mark.slow
def test_the_encoders_features_are_read_once_for_all_classes(monkeypatch):
    reads, read = Counter(), Context.outcome
    monkeypatch.setattr(
        Context, "outcome", lambda self, study: reads.update([study.kind]) or read(self, study)
    )
    (outcome,) = outcomes("class_marker")
    assert outcome.tables["scores"]["group"].nunique() > 1
    assert reads["encoder"] == 1


@pytest.mark.slow
def test_passes_take_the_batch_size_and_halve_it_when_memory_runs_out(monkeypatch):
    outcomes("dictionary")
    sizes, activations = [], Fact.activations

    def cramped(model, images):
        sizes.append(len(images))
        if len(images) > 5:
            raise torch.OutOfMemoryError
        return activations(model, images)

    monkeypatch.setattr(Fact, "activations", cramped)
    with pytest.warns(UserWarning, match="batch_size=5"):
        outcomes("naming", batch_size=10)
    assert sizes == [10, 5, 5, 2]


def interrupted_at(count, module, name, monkeypatch):
    calls, function = [], getattr(module, name)

    def counting(*given):
        calls.append(1)
        if len(calls) == count:
            raise KeyboardInterrupt
        return function(*given)

    monkeypatch.setattr(module, name, counting)
    return calls


def test_an_interrupted_dictionary_goes_on_to_the_same_weights(monkeypatch):
    vectors = torch.randn(50, 8)

    def trained(snapshots):
        with global_seed(0):
            found = dictionary.Dictionary(8, 32, 2)
            dictionary.train_sae(
                found, vectors, 16, 20, 0.01, lambda: -found.encoder.sum().abs().item(), snapshots
            )
        return found.state_dict()

    expected = trained(None)
    monkeypatch.setattr(fitting, "SNAPSHOT_SECONDS", -1)
    calls = interrupted_at(6, dictionary, "sae_loss", monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        trained(Snapshots())
    torch.testing.assert_close(trained(Snapshots()), expected, atol=0, rtol=0)
    assert len(calls) == 17


@pytest.mark.slow
def test_an_interrupted_conversion_goes_on_to_the_same_weights(new_cache, monkeypatch):
    def converted():
        study = studies.make_study("bcos", BACKBONE | {"network": "converted", "effort": 0.01})
        return cached(study).weights

    expected = converted()
    new_cache()
    calls = interrupted_at(3, bcosify, "_imitate", monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        converted()
    assert converted() == expected
    assert len(calls) == 6
