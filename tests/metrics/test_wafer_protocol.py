"""The settings and metrics that the wafer audit needs, against closed forms and plain NumPy."""

import numpy as np
import pytest
import torch
from helpers import corner_mask, random_images, recording, small_cnn, small_vit
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import convolve1d
from sklearn.metrics import jaccard_score
from torch import nn
from torch.nn.functional import avg_pool2d, interpolate
from torch.testing import assert_close

import xaibook as xb
from xaibook.explainers.fills import filled
from xaibook.models.model import Model


class Brightness(nn.Module):
    """The probability of class 0 is the image's mean."""

    def forward(self, images):
        mean = images.mean((1, 2, 3))
        return torch.stack([mean, 1 - mean], 1).log()


def stretched(grids, side=16):
    return interpolate(grids[:, None], (side, side), mode="bilinear")[:, 0]


def test_twenty_steps_of_204_pixels():
    inputs = {"model": Brightness(), "images": torch.ones(1, 1, 64, 64), "targets": 0, "remainder": "leave"}
    heatmap, end = torch.rand(1, 64, 64), 20 * 204 / 4096
    curve = xb.score("deletion", heatmap, curves=True, **inputs)[0]
    assert_close(curve, 1 - 204 * torch.arange(21.0).double() / 4096, atol=1e-6, rtol=0)
    assert xb.score("deletion", heatmap, **inputs).item() == pytest.approx(end - end**2 / 2)
    assert xb.score("insertion", heatmap, **inputs).item() == pytest.approx(end**2 / 2)
    with pytest.raises(xb.XaibookError, match="equal steps"):
        xb.score("deletion", heatmap, steps=5000, **inputs)


def test_the_wafer_fills():
    model, images = Model(nn.Identity()), torch.randint(0, 3, (2, 1, 64, 64)) / 2
    assert filled(model, images, "passed").equal(torch.where(images == 1, 0.5, images))
    kernel = np.exp(-(np.arange(-12, 13) ** 2) / 18)
    blurred = convolve1d(convolve1d(images.numpy(), kernel / kernel.sum(), 2), kernel / kernel.sum(), 3)
    assert_close(filled(model, images, "blur_3px"), torch.from_numpy(blurred))


def test_confidence_drop_removes_the_top_share_and_all_its_ties():
    inputs = {"model": Brightness(), "images": torch.ones(2, 1, 10, 10), "targets": 0}
    distinct = torch.arange(100.0).view(10, 10)
    maps = torch.stack([distinct, distinct.clamp(max=60)])
    assert xb.score("confidence_drop", maps, **inputs).tolist() == pytest.approx([0.1, 0.4])
    assert xb.score("confidence_drop", maps, share=0.5, **inputs).tolist() == pytest.approx([0.5, 0.5])
    with pytest.raises(xb.XaibookError, match="at most 1"):
        xb.score("confidence_drop", maps, share=10, **inputs)


@given(st.integers(0, 1000))
def test_alignment_with_a_binary_image_is_the_rank_biserial_closed_form(seed):
    draws = np.random.default_rng(seed)
    failed, ranks = draws.permutation(64) < 20, draws.permutation(64)
    expected = (ranks[failed].mean() - ranks[~failed].mean()) * np.sqrt(20 * 44) / 64 / ranks.std()
    image = failed.reshape(1, 1, 8, 8).astype(np.float32)
    assert xb.score("alignment", np.exp(ranks).reshape(1, 8, 8), images=image).item() == pytest.approx(
        expected
    )
    assert xb.score("alignment", image[0], images=image).item() == pytest.approx(1)
    assert xb.score("alignment", image[0], images=0 * image).isnan().all()


@given(st.integers(0, 1000), st.floats(0.05, 0.95))
def test_mask_iou_equals_scikit_learns_at_any_scale(seed, threshold):
    heatmap = torch.rand(16, 16, generator=torch.Generator().manual_seed(seed)).double()
    scaled = (heatmap - heatmap.min()) / (heatmap.max() - heatmap.min())
    expected = jaccard_score(corner_mask().flatten(), scaled.flatten() >= threshold)
    found = xb.score("mask_iou", 7 * heatmap[None] + 3, masks=[corner_mask()], threshold=threshold)
    assert found.item() == pytest.approx(expected)


def test_rise_without_shifts_is_the_weighted_mean_of_its_masks():
    model, ones = small_cnn(), torch.ones(1, 3, 16, 16)
    with model[0].register_forward_hook(lambda *_: None), recording(model) as seen:  # a hook prevents folding
        found = xb.explain(model, ones, "rise", 2, masks=8, grid=4, shift=False, divisor="coverage")
    masks = torch.cat([each for each in seen if len(each) == 4])[:, 0]
    cells = (masks[:, 1::4, 1::4] > 0.5).float()
    assert_close(masks, stretched(cells))
    probability = model(masks[:, None].expand(-1, 3, -1, -1)).softmax(1)[:, 2, None, None]
    assert_close(found[0], ((probability * masks).sum(0) / masks.sum(0)).nan_to_num().detach())


def test_rollout_of_one_block_is_half_its_attention():
    model, images, seen = small_vit(), random_images(), []
    with (
        model.blocks[-1].attn.qkv.register_forward_hook(lambda *call: seen.append(call[-1])),
        torch.no_grad(),
    ):
        model(images)
    queries, keys, _ = seen[0].unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    attention = (queries @ keys.mT / 8**0.5).softmax(-1).mean(1)[:, 0, 1:]
    assert_close(xb.explain(model, images, "rollout", blocks=1), stretched(attention.view(-1, 4, 4)) / 2)
    assert xb.explain(model, images, "rollout", blocks=3).equal(xb.explain(model, images, "rollout"))
    with pytest.raises(xb.XaibookError, match="has 3 blocks"):
        xb.explain(model, images, "rollout", blocks=4)


@pytest.mark.parametrize("method", ["rollout", "grad_cam", "input"])
def test_pooling_averages_a_maps_own_grid(method):
    model, images = small_vit(img_size=8, patch_size=1), random_images(side=8)  # a cell is a pixel
    fine = xb.explain(model, images, method)
    assert_close(xb.explain(model, images, method, pool=2), stretched(avg_pool2d(fine, 4), 8))
    with pytest.raises(xb.XaibookError, match="cannot be pooled"):
        xb.explain(model, images, method, pool=9)
