"""A data set of the user's own: built as a `Dataset`, and registered under a name."""

import pickle
from functools import partial

import pytest
import torch
from helpers import random_images, small_cnn
from study_helpers import cached
from typer.testing import CliRunner

import xaibook as xb
from xaibook.cli import app
from xaibook.datasets.catalog import DATASETS, count_on_hand, register_dataset
from xaibook.experiments.training import make_training


@pytest.fixture(autouse=True)
def unregister():
    yield
    DATASETS.pop("noise", None)


def read_noise(name):
    return xb.Sample(name, random_images(6)[int(name)], int(name) % 2)


def load_noise(root, *, count: int = 6):
    return xb.Dataset("any name", map(str, range(count)), read_noise)


def test_a_dataset_needs_only_a_name_ids_and_read():
    data = xb.Dataset("noise", ("0", "1", "2"), read_noise)
    assert [sample.id for sample in data[1:]] == ["1", "2"]
    assert data.all_labels() == [0, 1, 0]
    assert [sample.id for sample in data.only(["2", "2"]).loaded()] == ["2", "2"]
    assert pickle.loads(pickle.dumps(data)).fingerprint() == data.fingerprint()
    table = xb.audit(small_cnn(), "saliency", "sparseness", data, progress=False)
    assert table[["dataset", "sample", "status"]].to_numpy().tolist() == [["noise", i, "ok"] for i in "012"]


@pytest.mark.parametrize(
    ("ids", "read", "message"),
    [
        (["0", "1", "0"], read_noise, "lists the id '0' 2 times"),
        (range(3), read_noise, "list of strings"),
        ("012", read_noise, "list of strings"),
        (["0"], {"0": None}, "must be a function"),
        (["0"], lambda name: (torch.zeros(3, 4, 4), 1), r"read\('0'\) returned a tuple"),
        (["0"], lambda name: xb.Sample(name, torch.zeros(3, 4, 4)), "Only 0 of the 1 samples"),
    ],
)
def test_a_mistake_in_a_dataset_is_named(ids, read, message):
    with pytest.raises(xb.XaibookError, match=message):
        xb.Dataset("noise", ids, read).all_labels()


def test_a_registered_data_set_is_loaded_audited_and_listed_by_name():
    register_dataset("noise", load_noise, "uniform noise")
    data = xb.load_dataset("noise", count=2)
    assert (data.name, data.ids, data.options) == ("noise", ["0", "1"], {"count": 2})
    table = xb.audit(small_cnn(), "saliency", "sparseness", ("noise", {"count": 3}), progress=False)
    assert table["dataset"].tolist() == ["noise"] * 3
    listed = CliRunner().invoke(app, ["data", "list"]).output.splitlines()
    assert listed[-1].split() == ["noise", "6", "images", "uniform", "noise"]
    with pytest.raises(xb.XaibookError, match="Did you mean 'count'"):
        xb.load_dataset("noise", counts=2)


def test_a_registered_data_set_is_trained_on_by_name():
    def load(root, *, split="all", split_seed=None):
        ids = [f"{split}-{number}" for number in range(4)]
        return xb.Dataset(
            "noise", ids, lambda name: xb.Sample(name, torch.ones(1, 32, 32), int(name[-1]) % 2)
        )

    register_dataset("noise", load)
    network = "densenet", {"growth": 4, "depths": [1, 1, 1, 1]}
    trained = cached(make_training("Net", network, "noise", 0, {"steps": 1, "batch": 4}))
    assert trained.predictions["sample"].tolist() == ["test-0", "test-1", "test-2", "test-3"]
    assert trained.predictions["label"].tolist() == [0, 1, 0, 1]


def test_a_cell_that_runs_again_replaces_its_loader_and_no_other():
    def cell(count):
        register_dataset("noise", lambda root: load_noise(root, count=count))

    cell(2)
    cell(3)
    assert count_on_hand("noise") == 3
    with pytest.raises(xb.XaibookError, match=r"already registered to .*cell"):
        register_dataset("noise", partial(load_noise, count=1))
    with pytest.raises(xb.XaibookError, match="one of the package's data sets"):
        register_dataset("coco", load_noise)
    with pytest.raises(xb.XaibookError, match="a name and a function"):
        register_dataset("noise", load_noise(None))


@pytest.mark.parametrize(
    ("result", "message"),
    [([], "returned a list"), (xb.Dataset.empty(""), "data.noise. Put its files there")],
)
def test_a_loader_that_gives_no_samples_is_named(result, message):
    register_dataset("noise", lambda root: result)
    with pytest.raises(xb.XaibookError, match=message):
        xb.load_dataset("noise")
