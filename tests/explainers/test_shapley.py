"""ViT-Shapley, against Shapley values that are summed over every order."""

from dataclasses import replace
from itertools import permutations

import pytest
import torch
from helpers import random_images, shapley_vit, small_cnn, small_vit
from PIL import Image
from torch.testing import assert_close

import xaibook as xb
from xaibook.experiments.shapley_fitting import shapley_subsets

IMAGES, FOUR_PATCHES = random_images(4), {"patch_size": 8, "depth": 1}


def exact(network, image, target):
    orders = torch.tensor(list(permutations(range(4))))  # each patch's turn
    shown = (orders[:, None] < torch.arange(5)[:, None]).float()
    values = network.values(image[None], shown.flatten(0, 1)[None])[0, :, target].view(24, 5)
    return values.diff().gather(1, orders).mean(0)


def by_patch(maps):
    return maps[:, ::8, ::8].flatten(1)


def test_hiding_patches_is_dropping_their_tokens():
    network, kept = shapley_vit(), [0, 3, 4, 9]
    vit, shown = network.surrogate, torch.zeros(4, 1, 16)
    shown[..., kept] = 1
    tokens = vit._pos_embed(vit.patch_embed(IMAGES))[:, [0, *(patch + 1 for patch in kept)]]
    expected = vit.forward_head(vit.norm(vit.blocks(tokens)))
    assert_close(network.masked_logits(IMAGES, shown)[:, 0], expected)


def test_sampling_approaches_the_exact_values():
    network = shapley_vit(**FOUR_PATCHES)
    expected = exact(network, IMAGES[0], 2)
    found = by_patch(xb.explain(network, IMAGES[:1], "vit_shapley", 2, permutations=300))[0]
    assert_close(found, expected, rtol=0, atol=0.15 * expected.abs().max().item())
    true_map = expected.view(1, 2, 2).repeat_interleave(8, 1).repeat_interleave(8, 2)
    given = {"model": network, "images": IMAGES[[0, 0]], "targets": 2, "permutations": 300}
    agreement = xb.score("shapley_agreement", torch.cat([true_map, -true_map]), **given)
    assert agreement.tolist() == pytest.approx([1, -1], abs=0.03)


def test_even_an_untrained_explainers_values_add_up():
    network = shapley_vit(**FOUR_PATCHES)
    totals = torch.stack([exact(network, image, 1).sum() for image in IMAGES])
    assert_close(by_patch(xb.explain(network, IMAGES, "vit_shapley", 1)).sum(1), totals)


def test_subsets_follow_the_shapley_kernel_in_complementary_pairs():
    shown = shapley_subsets(2000, 2, 6)
    assert shown[:, :2].equal(~shown[:, 2:])
    kernel = torch.tensor([0, 1 / 5, 1 / 8, 1 / 9, 1 / 8, 1 / 5, 0])
    shares = shown[:, :2].sum(2).flatten().bincount(minlength=7) / 4000
    assert_close(shares, kernel / kernel.sum(), rtol=0, atol=0.02)


@pytest.fixture
def photos(tmp_path):
    for index in range(60):
        colours = torch.randint(256, (2, 2, 3), dtype=torch.uint8).numpy()
        Image.fromarray(colours).resize((16, 16), Image.Resampling.NEAREST).save(tmp_path / f"{index}.png")
    return xb.load_dataset(str(tmp_path), size=16)


def test_training_learns_the_exact_values_and_leaves_the_classifier_alone(photos, monkeypatch):
    vit, recipe = (
        small_vit(**FOUR_PATCHES),
        {"epochs": 2, "steps": 150, "batch": 16, "pairs": 2, "rate": 1e-2},
    )
    images = torch.stack([photos[index].image for index in range(6)])  # which it is not trained on
    before = vit(images)
    model = xb.train_shapley(vit, photos, progress=False, **recipe)
    assert_close(model(images), before)
    assert vit(images).equal(before)
    found = by_patch(xb.explain(model, images, "vit_shapley"))
    expected = torch.stack(
        [exact(model.network, *pair) for pair in zip(images, before.argmax(1), strict=True)]
    )
    even_split = expected.mean(1, keepdim=True)
    assert (found - expected).square().mean() < 0.3 * (even_split - expected).square().mean()

    monkeypatch.setattr("xaibook.experiments.shapley_fitting.kl_div", None)
    assert xb.train_shapley(vit, photos, progress=False, **recipe).fingerprint() == model.fingerprint()


def test_other_training_images_under_the_same_names_train_another_explainer(photos):
    def spoilt(name):
        sample = photos.read(name)
        return replace(sample, image=1 - sample.image) if name == photos.ids[-1] else sample

    recipe = {"epochs": 1, "steps": 8, "batch": 8, "progress": False}
    first, other, again = (
        xb.train_shapley(small_vit(**FOUR_PATCHES), each[-20:], **recipe).fingerprint()
        for each in (photos, replace(photos, read=spoilt), photos)
    )
    assert first == again != other


def test_what_it_cannot_train_or_explain_is_refused(photos):
    with pytest.raises(xb.XaibookError, match="train_shapley"):
        xb.explain(small_vit(), IMAGES, "vit_shapley")
    with pytest.raises(xb.XaibookError, match="ViT"):
        xb.train_shapley(small_cnn(), photos)
    with pytest.raises(xb.XaibookError, match="load_dataset"):
        xb.train_shapley(small_vit(), IMAGES)
    with pytest.raises(xb.XaibookError, match="Did you mean 'pairs'"):
        xb.train_shapley(small_vit(), photos, pair=2)
