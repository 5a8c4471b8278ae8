"""The wafer chapters' own cells, at settings that are too costly to run whole."""

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_grad_cam import GradCAM

import xaibook as xb
from xaibook import paths, report
from xaibook.experiments.studies import recorded_outcomes
from xaibook.experiments.training import make_training
from xaibook.papers.wafer import networks, recipes
from xaibook.publish.notebooks import chapters
from xaibook.store.recording import read_recording

FEW = "simulated_wafers", {"per_class": 7}


def run_training_cells(name, chapter_class, most=None, **parameters):
    """The notebook's set-up, and the cells that train."""
    cells = [cell.source for cell in chapters()[name].read().cells if cell.cell_type == "code"]
    exec("\n".join(cells[:2]), namespace := {})
    namespace |= parameters
    exec(cells[2], namespace)
    namespace["chapter"] = chapter_class(name, namespace["PROFILES"], namespace)
    for source in [each for each in cells if "chapter.train(" in each][:most]:
        exec(source, namespace)
    return namespace


class Planned(xb.Chapter):
    def train(self, title, network, data, seed, keep=False, **recipe):
        return make_training(title, network, data, seed, recipe)


class OneStep(xb.Chapter):
    def train(self, title, network, data, seed, keep=False, **recipe):
        data = data if data[0] == "mvtec" else FEW
        return super().train(title, network, data, seed, **recipe | {"epochs": 1, "steps": 1, "batch": 2})


def assert_grid(model, method, settings, side):
    image = xb.load_dataset("simulated_wafers").read("Loc-1").image[None]
    found = xb.explain(model, image, method, **settings)
    assert torch.equal(xb.explain(model, image, method, pool=side, **settings), found)
    with pytest.raises(xb.XaibookError, match=f"A grid of {side} cannot"):
        xb.explain(model, image, method, pool=side + 1, **settings)


@pytest.mark.slow
def test_one_step_of_the_paper_profile_at_random_weights(tmp_path, monkeypatch):
    for folder in ("test/good", "test/cut", "ground_truth/cut"):
        (place := tmp_path / "data/mvtec/leather" / folder).mkdir(parents=True)
        for number in range(7):
            pixels = np.random.default_rng(number).integers(0, 2, (8, 8), np.uint8) * 255
            Image.fromarray(pixels).save(place / f"{number}{'_mask' * ('truth' in folder)}.png")
    monkeypatch.setattr(networks, "load_model", lambda name: xb.load_model(name, pretrained=False))
    monkeypatch.setattr("xaibook.store.snapshots.Snapshots.save", lambda *_: None)  # gigabytes, at this size
    cells = run_training_cells("wafer", OneStep, profile="paper", seeds=[42], split="per_seed")
    assert cells["primary"]["Swin"].name == "Swin (seed 7)"
    for family, (method, settings) in recipes.NATIVE.items():
        classifier = cells["primary"][family]
        assert classifier.facts["parameters"] == report.published("wafer", "parameters")[family, ""]
        assert_grid(classifier.model(), method, settings, 16 if family == "ViT" else 2)
    assert cells["inspectors"]["Swin"].facts["parameters"] == 27_520_892  # the paper's Table S13
    for family, network in cells["inspectors"].items():
        held_out = {"data": cells["source"], "ids": list(network.predictions.query("label > 0")["sample"])}
        rows = xb.audit(network.model(), [recipes.NATIVE[family]], "mask_iou", n=1, **held_out)
        assert set(rows["status"]) <= {"ok", "degenerate"} and len(rows) == 1


def test_the_controls_paper_profile_has_the_published_recipe():
    models = run_training_cells("wafer_controls", Planned, profile="paper")["models"]
    shared = {"balance": "loss", "augment": "rare_doubled", "mixed_precision": True}
    assert models["binary", "ResNet+CBAM"][0].recipe == shared | {
        "epochs": 50, "decay": 0, "schedule": "plateau", "patience": 10,
    }  # fmt: skip
    assert models["binary", "ViT"][0].recipe == shared | {
        "epochs": 100, "batch": 64, "rate": 3e-4, "schedule": "cosine", "patience": 20, "monitor": "f1_macro",
    }  # fmt: skip


@pytest.mark.parametrize("profile", ["quick", "book", "paper"])
def test_the_controls_train_the_networks_of_the_live_examples(profile):
    controls = run_training_cells("wafer_controls", Planned, profile=profile)["models"]
    live = run_training_cells("wafer", Planned, most=1, profile=profile)["live"]
    for family in ("ViT", "ResNet+CBAM"):
        assert vars(controls["binary", family][0]) | {"title": family} == vars(live[family])


def recorded_networks():
    outcomes = recorded_outcomes(read_recording(paths.results_dir() / "wafer"))
    return {trained.name: trained for trained in outcomes.values() if trained.study.kind == "training"}


def test_the_recorded_networks_keep_the_papers_grids():
    recorded = recorded_networks()
    assert_grid(recorded["ViT (seed 42)"].model(), "rollout", {}, 16)
    for family, layer in {
        "Swin": "layers.3",
        "ResNet+CBAM": None,
        "DenseNet": "features.denseblock4",
    }.items():
        assert_grid(recorded[f"{family} (seed 42)"].model(), "grad_cam", {"layer": layer}, 2)


def test_the_recorded_cnns_have_the_papers_size_and_their_weights_are_not_kept():
    recorded = recorded_networks()
    for family in recipes.CNNS:
        large = recorded[f"{family}, large (seed 42)"]
        assert large.facts["parameters"] == report.published("wafer", "parameters")[family, ""]
        assert not large.has_weights


def test_swins_insertion_area_is_what_the_grad_cam_library_and_a_plain_loop_give():
    network = recorded_networks()["Swin (seed 42)"].model().network
    images = torch.stack([each.image for each in xb.load_dataset("simulated_wafers")[:9]])
    with GradCAM(network, [network.layers[3]], lambda features: features.permute(0, 3, 1, 2)) as library:
        heatmaps = torch.from_numpy(library(images, None))
    ranks, cuts = heatmaps.flatten(1).argsort(descending=True).argsort().view_as(images), 204 * np.arange(21)
    targets = network(images).argmax(1)
    curves = [network(images * (ranks < cut)).softmax(1)[range(9), targets].detach() for cut in cuts]
    ours = xb.explain(network, images, "grad_cam", layer="layers.3")
    found = xb.score("insertion", ours, model=network, images=images, fill="black", remainder="leave")
    # The two order a flat corner's tied pixels differently.
    assert found.numpy() == pytest.approx(np.trapezoid(curves, cuts / 4096, axis=0), abs=0.03)


def test_an_unknown_choice_is_refused_with_the_nearest():
    with pytest.raises(xb.XaibookError, match="Did you mean 'narrow'"):
        run_training_cells("wafer_controls", Planned, size="narow")
