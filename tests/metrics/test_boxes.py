"""The box metrics against OpenCV and scikit-learn, and the positive-to-negative ratio."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import xaibook as xb

ORACLES = {
    "box_iou": metrics.jaccard_score,
    "box_f1": metrics.f1_score,
    "box_precision": metrics.precision_score,
    "box_recall": metrics.recall_score,
    "box_accuracy": metrics.accuracy_score,
}


@given(st.integers(0, 999), st.floats(0, 0.95), st.sampled_from(["signed", "positive", "negative"]))
def test_they_score_opencvs_boxes_as_scikit_learn_does(seed, threshold, part):
    draws = np.random.default_rng(seed)
    values, mask = draws.normal(size=(12, 15)), draws.random((12, 15)) < 0.4
    kept = {"signed": values, "positive": np.maximum(values, 0), "negative": np.maximum(-values, 0)}[part]
    bright = (kept - kept.min()) / (kept.max() - kept.min()) > threshold
    boxed = np.zeros_like(mask)
    for x, y, width, height, _ in cv2.connectedComponentsWithStats(bright.astype(np.uint8))[2][1:]:
        boxed[y : y + height, x : x + width] = True
    for name, oracle in ORACLES.items():
        found = xb.score(name, values[None], masks=mask[None], threshold=threshold, part=part)
        assert found.item() == pytest.approx(oracle(mask.ravel(), boxed.ravel()))


def test_a_diagonal_is_one_group_and_ignored_pixels_count_nowhere():
    maps, ignore = torch.zeros(1, 8, 8), torch.zeros(1, 8, 8, dtype=torch.bool)
    maps[0, range(4), range(4)], maps[0, 7, 7] = 1, 9
    ignore[0, 7, 7] = ignore[0, 0, 3] = True
    assert xb.score("box_iou", maps, boxes=[[[0, 0, 8, 4]]], ignore=ignore).item() == 15 / 31


def test_an_empty_part_has_no_score_and_an_unreachable_threshold_is_refused():
    maps, boxes = torch.eye(4)[None], [[[0, 0, 2, 2]]]
    assert xb.score("box_precision", maps, boxes=boxes, part="negative").isnan()
    with pytest.raises(xb.XaibookError, match="from 0 to below 1"):
        xb.score("box_iou", maps, boxes=boxes, threshold=1)


@given(st.floats(1e-12, 1e12))
def test_pnr_ignores_scale_and_inverts_with_the_sign(scale):
    maps = scale * torch.tensor([[[1.0, 5.0], [-2.0, 0.0]]]).double()
    found = xb.score("pnr", torch.cat([maps, -maps, maps.abs()])).tolist()
    assert found == pytest.approx([3, 1 / 3, np.nan], nan_ok=True)
