"""A reader's model as it really comes gives the maps that the plain one gives."""

import argparse
from collections import OrderedDict

import numpy as np
import pytest
import timm
import torch
from helpers import random_images, small_cnn
from PIL import Image
from pytorch_grad_cam import GradCAM
from safetensors.torch import save_file
from torch import nn

import xaibook as xb
from xaibook.experiments.preparing import prepare
from xaibook.models.anatomy import find_target_layer


class Returning(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.body, self.finish = small_cnn(), finish
        self.body[-1].weight.data /= 200

    def forward(self, images):
        features = self.body[:-1](images)
        return self.finish(self.body[-1](features), features)


def made_ready(module):
    return prepare(module.eval(), [xb.Sample("a", random_images()[0])])


def saliency(model, target):
    return xb.explain(model, random_images(), "saliency", targets=[target] * 3)


@pytest.mark.parametrize(
    ("finish", "note"),
    [
        (lambda z, _: z.softmax(1), "ends in a softmax"),
        (lambda z, _: nn.functional.log_softmax(z, 1), "ends in a log softmax"),
        (lambda z, _: torch.sigmoid(z), "ends in a sigmoid"),
        (lambda z, f: (z, f), "at [0]"),
        (lambda z, f: (f, z.softmax(1)), "at [1]"),
        (lambda z, f: {"features": f, "logits": z}, "at ['logits']"),
        (lambda z, _: z[..., None, None], ""),
    ],
)
def test_any_output_is_read_as_its_logits(finish, note):
    ready = made_ready(Returning(finish))
    assert note in " ".join(ready.notes)
    assert ready.classes == 5
    torch.testing.assert_close(saliency(ready.model, 2), saliency(Returning(lambda z, _: z), 2))


def test_probabilities_from_no_softmax_keep_their_values_and_are_remarked_on():
    module, images = Returning(lambda z, _: z.exp() / z.exp().sum(1, keepdim=True)), random_images()
    ready = made_ready(module)
    torch.testing.assert_close(ready.model(images).softmax(1), module(images))
    assert "no softmax was seen" in ready.notes[0]


@pytest.mark.parametrize("finish", [lambda z, _: z[:, :1], lambda z, _: z[:, 0].sigmoid().squeeze()])
def test_one_logit_becomes_two_classes_with_its_probability(finish):
    images = random_images()
    expected = Returning(lambda z, _: z).eval()(images)[:, 0].sigmoid()
    model = made_ready(Returning(finish)).model
    torch.testing.assert_close(model(images).softmax(1)[:, 1], expected)
    assert saliency(model, 0).any()


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda z, _: z.argmax(1), "Wrap it to return its logits"),
        (lambda z, _: (z, z[:, :3]), "not clear which"),
        (lambda z, _: z * torch.nan, "not finite"),
        (lambda z, _: z.view(7, 7), "fails on images of 3 x 16 x 16"),
    ],
)
def test_what_is_no_classifier_is_refused(finish, message):
    with pytest.raises(xb.XaibookError, match=message):
        made_ready(Returning(finish))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


WRAPPERS = {
    "plain.safetensors": dict,
    "parallel.pth": lambda state: {"state_dict": prefixed("module.", state), "best": np.float64(0.9)},
    "script.pt": lambda state: {"model": state, "epoch": 3, "args": argparse.Namespace(rate=0.1)},
    "lightning.ckpt": lambda state: {"state_dict": prefixed("net.", state) | {"loss.weight": torch.ones(3)}},
    "compiled.pt": lambda state: prefixed("_orig_mod.", state),
}


@pytest.mark.parametrize("file", WRAPPERS)
@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("test_resnet", {"num_classes": 3, "in_chans": 1}, (1, 160, 160)),
        ("test_vit", {"num_classes": 2, "img_size": 32}, (3, 32, 32)),
    ],
)
def test_a_checkpoint_gives_the_network_that_was_saved(tmp_path, file, name, options, shape):
    saved = timm.create_model(name, **options).eval()
    (save_file if file.endswith("tensors") else torch.save)(
        WRAPPERS[file](saved.state_dict()), tmp_path / file
    )
    Image.new("RGB", (20, 30)).save(tmp_path / "a.png")
    ready = prepare(name, tmp_path, weights=tmp_path / file, mean=[0], std=[1], device="cpu")
    images = torch.rand(2, *shape)
    assert (ready.shape, ready.classes) == (shape, options["num_classes"])
    torch.testing.assert_close(ready.model(images), saved(images))


def test_a_function_builds_the_model_and_takes_weights(tmp_path, monkeypatch):
    (tmp_path / "a_readers_net.py").write_text("from helpers import small_cnn\ndef number(): return 3\n")
    torch.save({"model": small_cnn(seed=4).state_dict()}, tmp_path / "w.pt")
    monkeypatch.chdir(tmp_path)
    for source in ("a_readers_net", tmp_path / "a_readers_net.py"):
        model = xb.load_model(f"{source}:small_cnn", weights="w.pt")
        torch.testing.assert_close(model(random_images()), small_cnn(seed=4)(random_images()))
    for given, message in {"a_readers_net:number": "return an nn.Module", "nowhere:f": "nowhere"}.items():
        with pytest.raises(xb.XaibookError, match=message):
            xb.load_model(given)


class Unknown(nn.Module):
    """Has a gate, an unused branch that runs last, and a norm of its own."""

    def __init__(self):
        super().__init__()
        layers = OrderedDict(
            stem=nn.Conv2d(3, 6, 3, 2), norm=nn.LayerNorm([6, 7, 7]), last=nn.Conv2d(6, 4, 3)
        )
        self.features, self.gate = nn.Sequential(layers), nn.Conv2d(4, 1, 1)
        self.unused, self.head = nn.Conv2d(4, 4, 1), nn.Linear(4, 5)

    def forward(self, images):
        features = self.features(images)
        gate, _ = self.gate(features).sigmoid(), self.unused(features)
        return self.head((features * gate).mean((2, 3)))


def test_a_second_file_of_one_name_is_not_answered_with_the_firsts_model(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "namesake.py").write_text("from torch.nn import Identity as build")
    assert isinstance(xb.load_model(f"{tmp_path}/a/namesake.py:build").network, nn.Identity)
    with pytest.raises(xb.XaibookError, match="already called namesake"):
        xb.load_model(f"{tmp_path}/b/namesake.py:build")


def test_an_unknown_network_gets_the_last_features_that_its_answer_depends_on():
    module, images = Unknown().eval(), random_images()
    assert find_target_layer(xb.load_model(module), images).name == "features"
    with GradCAM(module, [module.features]) as cam:
        theirs = torch.from_numpy(cam(images, None))
    ours = xb.explain(module, images, "grad_cam")
    ours = ours - ours.amin((1, 2), keepdim=True)
    torch.testing.assert_close(ours / (ours.amax((1, 2), keepdim=True) + 1e-7), theirs, atol=0.01, rtol=0)


def test_a_network_that_mixes_tokens_afterwards_gets_a_list_of_candidates():
    stem = [nn.Conv2d(3, 4, 4, 4), nn.Flatten(2), nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)]
    module = nn.Sequential(*stem, nn.Flatten(), nn.Linear(64, 5))
    with pytest.raises(xb.XaibookError, match=r"The candidates are: 0 \(4 x 4 x 4\)"):
        xb.explain(module, random_images(), "grad_cam")
    assert xb.explain(module, random_images(), "grad_cam", layer="0").shape == (3, 16, 16)
