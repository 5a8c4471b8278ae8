"""Checkpoints as training code saves them give the logits of the network that was trained."""

import json
import sys
from collections import defaultdict
from datetime import datetime
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import xaibook as xb
from xaibook.experiments.preparing import prepare
from xaibook.user_code import no_imports

PLAIN = {"mean": [0], "std": [1]}


class AttributeDict(dict):
    """As Lightning keeps hyper-parameters."""


def saved(folder, state):
    torch.save(state, folder / "w.ckpt")
    return folder / "w.ckpt"


def same_logits(model, network, *size):
    images = torch.rand(2, 3, *size)
    assert_close(model(images), network.eval()(images))


def test_a_lightning_checkpoint_is_read_without_its_hyper_parameters(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    network = timm.create_model("test_resnet", num_classes=3)
    parameters = AttributeDict(root=Path("data"), out=PureWindowsPath("C:/runs"), kind=nn.ReLU, x=Touches())
    parameters |= {"at": datetime(2020, 1, 1), "counts": np.arange(3), "seen": defaultdict(list, a=[1])}
    state = {f"model.{key}": value for key, value in network.state_dict().items()}
    path = saved(tmp_path, {"state_dict": state, "hyper_parameters": parameters})
    before = torch.serialization.get_safe_globals()
    same_logits(xb.load_model("test_resnet", weights=path, **PLAIN), network, 32, 32)
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == set(before)


@pytest.mark.parametrize("prefix", ["", "net."])
def test_a_head_behind_dropout_loads_and_a_deeper_one_is_refused(tmp_path, prefix):
    network = timm.create_model("test_resnet")
    width = network.num_features
    network.fc = nn.Sequential(nn.Dropout(), nn.Linear(width, 3))
    model = xb.load_model("test_resnet", weights=saved(tmp_path, network.state_dict(prefix=prefix)), **PLAIN)
    same_logits(model, network, 32, 32)
    assert "dropout" in model.notes[0]
    network.fc = nn.Sequential(nn.Linear(width, 8), nn.GELU(), nn.Linear(8, 3))
    with pytest.raises(xb.XaibookError, match="module:function"):
        xb.load_model("test_resnet", weights=saved(tmp_path, network.state_dict(prefix=prefix)))


def test_a_wrappers_own_layer_is_never_dropped_and_a_second_network_is_remarked_on(tmp_path):
    network = timm.create_model("test_resnet")
    wrapper = nn.ModuleDict({"net": network, "head": nn.Linear(1000, 2)})
    with pytest.raises(xb.XaibookError, match=r"head\.weight"):
        xb.load_model("test_resnet", weights=saved(tmp_path, wrapper.state_dict()))
    both = nn.ModuleDict({"average": timm.create_model("test_resnet"), "net": network})
    with pytest.warns(UserWarning, match=r"'net\.' is used"):
        model = xb.load_model("test_resnet", weights=saved(tmp_path, both.state_dict()), **PLAIN)
    same_logits(model, network, 32, 32)


@settings(max_examples=10)
@given(
    st.tuples(st.integers(1, 4), st.integers(1, 4)),
    st.sampled_from([{}, {"global_pool": "avg"}, {"global_pool": "avg", "class_token": False}]),
    st.sampled_from(["", "backbone."]),
)
def test_a_vit_of_any_grid_and_pooling_comes_back(tmp_path_factory, grid, options, prefix):
    size = 16 * grid[0], 16 * grid[1]
    network = timm.create_model("test_vit", num_classes=3, img_size=size, **options)
    path = saved(tmp_path_factory.mktemp("vit"), network.state_dict(prefix=prefix))
    same_logits(xb.load_model("test_vit", weights=path, size=size, **PLAIN), network, *size)


def test_a_grid_that_the_weights_leave_open_is_asked_for(tmp_path):
    path = saved(tmp_path, timm.create_model("test_vit", img_size=(16, 64)).state_dict())
    assert "square grid" in xb.load_model("test_vit", weights=path).notes[0]
    Image.new("RGB", (64, 16)).save(tmp_path / "a.png")
    with pytest.raises(xb.XaibookError, match="--size 16x64 or --size 32x32"):
        prepare("test_vit", tmp_path, weights=path)
    assert prepare("test_vit", tmp_path, weights=path, size=(16, 64)).dataset[0].image.shape == (3, 16, 64)
    with pytest.raises(xb.XaibookError, match="4 patches, which do not fit"):
        xb.load_model("test_vit", weights=path, size=48)
    path = saved(tmp_path, timm.create_model("test_vit", img_size=(32, 48)).state_dict())
    with pytest.raises(xb.XaibookError, match=r"6 patches.*--size"):
        xb.load_model("test_vit", weights=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": [123.7], "std": [58.4]}, "Divide both by 255"),
        ({"mean": [103.9], "std": [1]}, "Divide both by 255"),
        ({"mean": [float("nan")], "std": [1]}, "finite"),
        ({"mean": [0], "std": [float("inf")]}, "finite"),
        ({"mean": [0.5]}, "together"),
        ({"mean": "grey", "std": [1]}, "together"),
        ({"size": 10**5}, "--size"),
        ({"size": (3, 8, 8)}, "--size"),
        ({"size": 0}, "at least 1"),
    ],
)
def test_a_bad_normalisation_or_size_is_refused(options, message):
    with pytest.raises(xb.XaibookError, match=message):
        xb.load_model(nn.Identity(), **options)


def test_a_timm_folder_brings_its_class_names_and_has_its_normalisation_checked(tmp_path):
    save_file(timm.create_model("test_resnet", num_classes=2).state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": "test_resnet", "label_names": ["good", "dent"]}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert xb.load_model(tmp_path).class_names == ("good", "dent")
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": {"mean": [124, 116, 104]}}))
    with pytest.raises(xb.XaibookError, match="0 to 255"):
        xb.load_model(tmp_path)


def test_a_name_from_a_recording_imports_nothing():
    with no_imports(), pytest.raises(xb.XaibookError, match="no recording may run code"):
        xb.load_model("torch.nn:Identity")
    assert isinstance(xb.load_model("torch.nn:Identity").network, nn.Identity)


def saved_by_transformers(folder, family, **options):
    import transformers as hf

    small = {"depths": [1, 1], "id2label": {0: "scratch", 1: "dent", 2: "good"}} | options
    statistics = {"image_mean": [0.2, 0.3, 0.4], "image_std": [0.5, 0.25, 0.1]}
    size = (16, 32) if family == "vit" else (32, 32)
    processor = hf.ViTImageProcessor(size={"height": size[0], "width": size[1]}, **statistics)
    if family == "vit":
        config = hf.ViTConfig(
            image_size=size, hidden_size=12, num_hidden_layers=1, intermediate_size=8, **small
        )
    elif family == "swin":
        config = hf.SwinConfig(image_size=32, embed_dim=6, num_heads=[1, 2], window_size=2, **small)
    else:
        config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[4, 8], **small)
        processor = hf.ConvNextImageProcessor(size={"shortest_edge": 32}, **statistics)
    network = hf.AutoModelForImageClassification.from_config(config).eval()
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return network, processor, size


@pytest.mark.slow
@pytest.mark.parametrize("family", ["vit", "swin", "convnext"])
def test_a_folder_of_transformers_brings_its_preprocessing_and_classes(tmp_path, family):
    network, processor, size = saved_by_transformers(tmp_path / "model", family)
    image = Image.new("RGB", (50, 50), (200, 30, 90))  # which no crop changes
    for name in ("dent", "good"):
        (tmp_path / "images" / name).mkdir(parents=True)
        image.save(tmp_path / "images" / name / "a.png")
    ready = prepare(tmp_path / "model", tmp_path / "images", device="cpu")
    assert ready.shape == (3, *size)
    assert ready.dataset.labels == {"dent/a.png": 1, "good/a.png": 2}
    expected = network(**processor(image, return_tensors="pt")).logits
    assert_close(ready.model(ready.dataset[0].image[None]), expected)
    assert any("crops the centre" in note for note in ready.notes) == (family == "convnext")
    tuned = xb.load_model(tmp_path / "model", weights=saved(tmp_path, network.state_dict(prefix="model.")))
    assert_close(tuned(ready.dataset[0].image[None]), expected)


@pytest.mark.slow
def test_a_folder_of_transformers_is_never_guessed_at(tmp_path, monkeypatch):
    network, *_ = saved_by_transformers(tmp_path, "vit", problem_type="multi_label_classification")
    assert xb.load_model(tmp_path / "model.safetensors").outputs == "multilabel"
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(xb.XaibookError, match="give --mean and --std"):
        xb.load_model(tmp_path)
    assert xb.load_model(tmp_path, **PLAIN).size == (16, 32)
    network.vit.save_pretrained(tmp_path)
    with pytest.raises(xb.XaibookError, match="no weights for classifier"):
        xb.load_model(tmp_path, **PLAIN)
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    remote = {"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(remote))
    with pytest.raises(xb.XaibookError, match="Cannot load"):
        xb.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(xb.XaibookError, match="pip install"):
        xb.load_model("microsoft/resnet-50")
