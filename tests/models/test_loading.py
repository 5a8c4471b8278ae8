import json
from pathlib import Path

import pytest
import timm
import torch
from helpers import small_cnn
from safetensors.torch import save_file
from torch.testing import assert_close

import xaibook as xb

IMAGES = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
def test_googles_vit_gives_the_logits_of_transformers():
    from transformers import ViTForImageClassification

    name, photo = "google/vit-base-patch16-224", xb.load_dataset("photos")[0]
    with torch.no_grad():
        expected = ViTForImageClassification.from_pretrained(name)(photo.image[None] * 2 - 1).logits
        assert_close(xb.load_model(name)(photo.image[None]), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_pretrained_model_knows_the_packaged_photos():
    model = xb.load_model("timm/resnet18.a1_in1k")
    with torch.no_grad():
        assert sum(model(each.image[None]).argmax() == each.label for each in xb.load_dataset("photos")) >= 14


@pytest.mark.parametrize(("name", "mean", "std"), [("resnet18", 0.485, 0.229), ("mobilevitv2_050", 0, 1)])
def test_a_named_model_has_its_own_normalisation_inside(name, mean, std):
    model, seen = xb.load_model(name, pretrained=False), []
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert model(IMAGES).shape == (1, 1000)
    assert_close(seen[0][:, 0], (IMAGES[:, 0] - mean) / std)
    assert model.name == f"{name} (random weights)"
    assert not model.network.training


def test_a_bare_module_is_taken_as_it_is():
    network = small_cnn()
    assert torch.equal(xb.load_model(network)(IMAGES), network(IMAGES))
    assert xb.load_model(network.train()).network.training


@pytest.mark.parametrize("form", ["safetensors", "plain", "wrapped", "parallel", "timm folder"])
def test_checkpoints(tmp_path, form):
    network = timm.create_model("resnet10t", num_classes=7).eval()
    state, path = network.state_dict(), tmp_path / "weights.pt"
    if form in ("safetensors", "timm folder"):
        save_file(state, path := tmp_path / "model.safetensors")
    else:
        forms = {
            "wrapped": {"state_dict": state, "epoch": 3},
            "parallel": {f"module.{k}": v for k, v in state.items()},
        }
        torch.save(forms.get(form, state), path)
    if form == "timm folder":
        config = {"architecture": "resnet10t", "pretrained_cfg": {"mean": [0.1] * 3, "std": [0.5] * 3}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert_close(xb.load_model(tmp_path)(IMAGES), network((IMAGES - 0.1) / 0.5))
    else:
        model = xb.load_model("resnet10t", weights=path)
        assert_close(model(IMAGES), network((IMAGES - model.mean) / model.std))


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    torch.save({"weight": TouchesAFile(tmp_path / "ran")}, tmp_path / "weights.pt")
    with pytest.raises(xb.XaibookError, match="not a plain state dict"):
        xb.load_model("resnet18", weights=tmp_path / "weights.pt")
    assert not (tmp_path / "ran").exists()


def test_bad_checkpoints_are_named(tmp_path):
    torch.save(small_cnn().state_dict(), tmp_path / "other.pt")
    (tmp_path / "cut.safetensors").write_bytes(b"\x10\0\0")
    for name, message in [
        ("other.pt", "does not fit"),
        ("cut.safetensors", "Cannot read"),
        ("no.pt", "no checkpoint"),
    ]:
        with pytest.raises(xb.XaibookError, match=message):
            xb.load_model("resnet10t", weights=tmp_path / name)
    with pytest.raises(xb.XaibookError, match="which architecture"):
        xb.load_model(tmp_path / "other.pt")


@pytest.mark.parametrize(
    ("name", "nearest"), [("resnet5O", "resnet5"), ("resnet50.a1_in1", "resnet50.a1_in1k")]
)
def test_a_misspelt_name_gets_the_nearest(name, nearest):
    with pytest.raises(xb.XaibookError, match=f"Did you mean '{nearest}"):
        xb.load_model(name)


@pytest.mark.parametrize("name", ["resnet18", "google/vit-base-patch16-224"])
def test_weights_that_cannot_be_downloaded(offline, name):
    with pytest.raises(
        xb.XaibookError, match=rf"Cannot download the pretrained weights of {name}.*weights=PATH"
    ):
        xb.load_model(name)


def test_a_missing_device_is_named():
    with pytest.raises(xb.XaibookError, match="no device 'cuda:99'"):
        xb.load_model("resnet10t", pretrained=False, device="cuda:99")
