import numpy as np
import pytest
import torch
from PIL import Image
from study_helpers import cached

from xaibook.experiments.studies import make_study
from xaibook.publish.notebooks import chapters

PAPER = chapters()["fact"].resolve({"profile": "paper"}).values


@pytest.mark.parametrize("profile", ["quick", "book", "paper"])
def test_the_controls_study_the_same_networks_and_dictionaries(profile):
    main, controls = (
        chapters()[each].resolve({"profile": profile}).values for each in ("fact", "fact_controls")
    )
    assert controls.pop("class_counts")
    assert controls.items() <= main.items()


@pytest.mark.slow
@pytest.mark.parametrize("entry", [f"{PAPER['network']}:{PAPER['featured_layer']}", *PAPER["other_networks"]])
def test_one_step_of_the_paper_profile_at_random_weights(tmp_path, entry):
    for split in ("train", "val"):
        (folder := tmp_path / "data/imagenet" / split / "n01443537").mkdir(parents=True)
        pixels = np.random.default_rng(len(split)).integers(0, 255, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{split}.png")
    network, layer = entry.split(":")
    backbone = {name: PAPER[name] for name in ("standard", "data", "size")}
    recipe = {
        "size": PAPER["sizes"][1],
        "k": PAPER["featured_k"],
        "batch": PAPER["vectors"],
        "rate": PAPER["rate"],
    }
    settings = {"backbone": backbone | {"network": network, "pretrained": False}, "layer": layer}
    study = make_study("dictionary", settings | {"dictionary": recipe | {"steps": 1}})
    assert study.bcos().photos(training=True).ids == ["train"]
    outcome = cached(study)
    (row,) = outcome.tables["photos"].itertuples()
    assert (row.sample, row.label) == ("val", 1)
    assert row.logit_error < 1e-3
    assert (row.pixel_error < 1e-3) == ("vit" not in network)
    assert not torch.equal(outcome.model().encoder, outcome.model().decoder)
