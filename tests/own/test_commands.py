"""`xaibook audit` as a gate, and `xaibook explain`, on a network that looks for a red spot."""

import inspect
import json
import shutil
import sys
from typing import get_args

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import xaibook as xb
from xaibook import cli
from xaibook.datasets.regions import BoxFormat, BoxUnits
from xaibook.models.model import OutputKind
from xaibook.own import commands
from xaibook.own.findings import LEAST_EFFECT
from xaibook.own.scoring import Scorer

NETWORK = """
import torch
from torch import nn

def build(gain=12.0):
    conv, head = nn.Conv2d(3, 1, 1), nn.Linear(1, 2)
    conv.load_state_dict({"weight": torch.tensor([1.0, -1, 0]).view(1, 3, 1, 1), "bias": torch.tensor([-0.5])})
    head.load_state_dict({"weight": torch.tensor([[-gain], [gain]]) * 16, "bias": torch.tensor([1.0, -1])})
    return nn.Sequential(conv, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head).eval()

def other():
    return build(11.0)
"""
MODEL = "spot_net.py:build"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "spot_net", raising=False)
    (tmp_path / "spot_net.py").write_text(NETWORK)
    (tmp_path / "images").mkdir()
    draws = np.random.default_rng(0)
    for number in range(12):
        pixels = draws.integers(0, 256, (16, 16, 3), np.uint8)
        pixels[..., 0] = pixels[..., 1]  # so that the spot is all the red there is
        row, column = draws.choice([1, 12], 2)
        pixels[row : row + 3, column : column + 3] = 255, 0, 0
        Image.fromarray(pixels).save(tmp_path / f"images/{number:02}.png")


def command(*words):
    return CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)


def audit(*words):
    return command("audit", MODEL, "images", "--out", "audit", "--method", "saliency", *words)


def test_the_commands_offer_what_the_functions_take():
    arguments = inspect.signature(commands.audit).parameters
    for name, kind in {"box_format": BoxFormat, "box_units": BoxUnits, "outputs": OutputKind}.items():
        assert get_args(arguments[name].annotation)[0] == kind | None
    assert arguments["least_effect"].default == LEAST_EFFECT


def test_require_sets_the_exit_status_by_the_finding(tmp_path):
    assert audit("--require", "saliency").exit_code == 0
    finding = json.loads((tmp_path / "audit/finding.json").read_text())
    assert (finding["recommended"], finding["qualified"]) == ("saliency", ["saliency"])
    assert audit("--require", "any").exit_code == 0
    for required in ("saliency", "any"):
        result = audit("--require", required, "--least-effect", 2)
        assert (result.exit_code, f"--require {required} is not met" in result.output) == (3, True)
    assert audit("--require", "rollout").exit_code == 3  # it is audited, and does not apply to a CNN
    assert "rollout" in set(pd.read_csv(tmp_path / "audit/scores.csv")["method"])
    with pytest.raises(xb.XaibookError, match="Did you mean 'saliency'"):
        audit("--require", "salency")


@pytest.mark.parametrize("name", ["scores.csv", "report.html", "finding.json"])
@pytest.mark.parametrize("after_a_run", [False, True])
def test_a_readers_own_or_edited_file_is_never_replaced(tmp_path, monkeypatch, name, after_a_run):
    (tmp_path / "audit").mkdir()
    if after_a_run:
        audit("--metric", "sparseness")
    with (tmp_path / "audit" / name).open("a") as file:
        file.write("my notes")
    before = {path: path.read_bytes() for path in (tmp_path / "audit").iterdir()}
    monkeypatch.setattr(Scorer, "score_all", None)  # it is refused before the work
    with pytest.raises(xb.XaibookError, match=f"{name} was not written by xaibook, or has been edited"):
        audit()
    assert {path: path.read_bytes() for path in (tmp_path / "audit").iterdir()} == before


def test_a_report_of_the_first_release_is_replaced(tmp_path):
    audit("--metric", "sparseness")
    (tmp_path / "audit/finding.json").unlink()
    audit("--metric", "deletion")
    assert set(pd.read_csv(tmp_path / "audit/scores.csv")["metric"]) == {"deletion"}


def test_explain_writes_each_images_map_and_overlay(tmp_path):
    (tmp_path / "images/broken.png").write_bytes(b"no image")
    result = command("explain", MODEL, "images", "--method", "saliency", "--out", "maps")
    assert "12 of 13 images" in result.output
    red = np.asarray(Image.open(tmp_path / "images/03.png"), float)
    spot = red[..., 0] > red[..., 1]
    heatmap = np.load(tmp_path / "maps/03.png.npy")
    # The logit's gradient is 12 * 16 / 256 in the spot's red, minus that in its green, and 0 elsewhere.
    assert ((heatmap != 0) == spot).all()
    assert heatmap[spot] == pytest.approx(xb.explain(xb.load_model(MODEL), image(red), "saliency")[0][spot])
    picture = np.asarray(Image.open(tmp_path / "maps/03.png.overlay.png").resize((16, 16), 0), float).sum(2)
    assert picture[spot].min() > picture[~spot].max()
    records = {x["image"]: x for x in json.loads((tmp_path / "maps/maps.json").read_text())["images"]}
    probability = torch.tensor(2 * 12 * 16 * 9 * 0.5 / 256 - 2).sigmoid().item()
    assert (records["03.png"]["class"], records["03.png"]["probability"]) == (1, pytest.approx(probability))
    assert records["broken.png"]["status"] == "failed"


def image(pixels):
    return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None] / 255


def test_explain_repeats_the_very_maps_that_were_audited(tmp_path, monkeypatch):
    scored = {}
    keep = Scorer._keep_map

    def kept(self, method, batch, maps):
        scored.setdefault(method.name, []).append(maps[0].numpy())
        keep(self, method, batch, maps)

    monkeypatch.setattr(Scorer, "_keep_map", kept)
    feeding = "--size", "24x32", "--mean", "0.1", "--std", "0.5", "--seed", 7
    command("audit", MODEL, "images", "--out", "audit", "--metric", "deletion", *feeding)
    command("explain", MODEL, "images", "--out", "maps", "--audited", "audit", "--method", "smoothgrad")
    maps = [np.load(path) for path in (tmp_path / "maps").glob("*.npy")]
    assert (len(maps), maps[0].shape) == (12, (24, 32))
    assert all(any(np.array_equal(heatmap, other) for other in scored["smoothgrad"]) for heatmap in maps)
    assert json.loads((tmp_path / "maps/maps.json").read_text())["settings"]["samples"] == 4
    with pytest.raises(xb.XaibookError, match="not the model that was audited"):
        command(
            "explain",
            "spot_net.py:other",
            "images",
            "--out",
            "maps",
            "--audited",
            "audit",
            "--method",
            "saliency",
        )


def test_explain_takes_the_recommended_method_and_leaves_a_readers_files_alone(tmp_path):
    audit()
    command("explain", MODEL, "images", "--out", "maps", "--audited", "audit")
    assert json.loads((tmp_path / "maps/maps.json").read_text())["method"] == "saliency"
    first = np.load(tmp_path / "maps/00.png.npy")
    command("explain", MODEL, "images", "--out", "maps", "--method", "input_x_gradient", "--class", 0)
    assert np.load(tmp_path / "maps/00.png.npy").min() < 0 <= first.min()
    shutil.copy(tmp_path / "images/00.png", tmp_path / "maps/00.png.overlay.png")
    with pytest.raises(xb.XaibookError, match="left alone"):
        command("explain", MODEL, "images", "--out", "maps", "--method", "saliency")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--method", "rollout"], "ViT"),
        (["--method", "saliency", "--class", 2], "at most 1"),
        (["--method", "saliency", "--layer", "0"], "for a CAM"),
        (["--method", "saliency", "--size", "big"], "32x128"),
        (["--method", "saliency", "--out", "images/maps"], "among the images"),
        (["--audited", "images"], "holds no finding.json"),
        ([], "Name a --method"),
    ],
)
def test_explain_names_what_is_wrong_and_writes_nothing(tmp_path, words, message):
    with pytest.raises(xb.XaibookError, match=message):
        command("explain", MODEL, "images", "--out", "maps", *words)
    assert not list(tmp_path.rglob("maps"))
