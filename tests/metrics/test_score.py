import numpy as np
import pytest
import quantus
import torch
from helpers import corner_mask, random_images, small_cnn
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import xaibook as xb

MASK = corner_mask()


def one(metric, values, mask=MASK, **options):
    return xb.score(metric, values[None], masks=mask[None], **options).item()


@pytest.mark.parametrize("metric", ["pointing_game", "ebpg", "sparseness"])
@pytest.mark.parametrize("bad", [0.0, 3.0, torch.nan, torch.inf])
def test_a_degenerate_map_has_no_value_and_spoils_nothing(metric, bad):
    maps = torch.rand(4, 16, 16)
    alone = [one(metric, each) for each in maps]
    if np.isfinite(bad):
        maps[1] = bad
    else:
        maps[1, 9, 9] = bad
    values = xb.score(metric, maps, masks=[MASK] * 4)
    assert values[1].isnan()
    assert values[[0, 2, 3]].tolist() == [alone[0], *alone[2:]]


@pytest.mark.parametrize("metric", ["pointing_game", "ebpg"])
def test_an_empty_or_missing_mask_is_no_hit(metric):
    values = xb.score(metric, torch.rand(3, 16, 16), masks=[torch.zeros_like(MASK), None, MASK])
    assert values.isnan().tolist() == [True, True, False]


def test_tied_maxima_share_the_point():
    values = torch.zeros(16, 16)
    values[[0, 0, 15, 15], [0, 15, 0, 15]] = 1
    assert one("pointing_game", values) == 0.25
    values[0, 0] += 2**-23  # rounding does not break a tie
    assert one("pointing_game", values) == 0.25
    values[0, 0] += 1e-5
    assert one("pointing_game", values) == 1


def test_scale_does_not_leak_between_samples():
    maps = torch.zeros(3, 16, 16)
    maps[:, 3, 3] = torch.tensor([1, 1e-4, 1e-6])
    assert xb.score("sparseness", maps).tolist() == pytest.approx([255 / 256] * 3)


def test_localisation_uses_the_magnitude():
    assert one("ebpg", torch.where(MASK, 1, -0.9)) == pytest.approx(1 / 3.7)
    assert one("pointing_game", torch.where(MASK, -1, 0.9)) == 1


def test_minmax_subtracts_the_least_magnitude():
    values = torch.where(MASK, 3.0, 1.0)
    assert (one("ebpg", values), one("ebpg", values, scale="minmax")) == (0.5, 1)


def test_ignored_pixels_count_neither_for_nor_against():
    values, ignore = torch.where(MASK, 2.0, 1.0), torch.zeros_like(MASK)
    values[15], ignore[15] = 99, True
    assert one("pointing_game", values, ignore=ignore[None]) == 1
    assert one("ebpg", values, ignore=ignore[None]) == pytest.approx(128 / (128 + 176))
    assert np.isnan(one("ebpg", ignore.float(), ignore=ignore[None]))


def test_regions():
    values, diagonal = torch.zeros(16, 16), torch.eye(16, dtype=torch.bool) & MASK
    values[0, 7] = 1
    boxes = [torch.tensor([[0, 0, 7, 1], [10, 10, 16, 16]])]  # the first ends just short of the peak
    regions = ["auto", "mask", "tight_box", "boxes"]
    assert [one("pointing_game", values, diagonal, boxes=boxes, region=each) for each in regions] == [
        0,
        0,
        1,
        0,
    ]
    assert xb.score("pointing_game", values[None], boxes=[[[7, 0, 8, 1]]]).item() == 1


@pytest.mark.parametrize(
    ("metric", "theirs"),
    [
        ("pointing_game", quantus.PointingGame),
        ("ebpg", quantus.AttributionLocalisation),
        ("sparseness", quantus.Sparseness),
    ],
)
def test_equal_to_quantus(metric, theirs):
    maps, masks = torch.randn(8, 16, 16), torch.rand(8, 16, 16) < 0.5
    expected = [
        theirs(abs=True, disable_warnings=True)(
            model=None,
            x_batch=np.ones((1, 1, 16, 16)),
            y_batch=np.zeros(1, int),
            a_batch=values.abs().numpy()[None, None],
            s_batch=mask.numpy()[None, None].astype(float),
            channel_first=True,
        )[0]
        for values, mask in zip(maps, masks, strict=True)
    ]
    assert len(set(expected)) > 1
    assert xb.score(metric, maps, masks=masks).tolist() == pytest.approx(
        [float(x) for x in expected], abs=1e-5
    )


_MAPS = arrays(float, (6, 6), elements=st.integers(-50, 50)).filter(lambda m: np.ptp(m) > 0)
_MASKS = arrays(bool, (6, 6)).filter(lambda m: 0 < m.sum() < m.size)


@given(
    st.sampled_from(["pointing_game", "ebpg", "sparseness"]),
    _MAPS,
    _MASKS,
    st.sampled_from([-1, 1e-20, 1e20]),
)
def test_scores_are_bounded_and_ignore_scale_and_position(metric, values, mask, factor):
    value = one(metric, values, mask)
    assert -1e-12 <= value <= 1
    assert one(metric, values * factor, mask) == pytest.approx(value)
    assert one(metric, values.T[::-1], mask.T[::-1]) == pytest.approx(value)


@given(st.sampled_from(["pointing_game", "ebpg"]), _MAPS, _MASKS)
def test_a_mask_and_its_complement_share_the_whole(metric, values, mask):
    assert one(metric, values, mask) + one(metric, values, ~mask) == pytest.approx(1)


def test_a_function_gets_the_inputs_that_it_names():
    def logit(maps, model, images, targets):
        return model(images)[0, targets]

    model, images = small_cnn(), random_images()
    values = xb.score(logit, images[:, 0], model=model, images=images)
    assert values.tolist() == pytest.approx(model(images).amax(1).tolist())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": "ebgp"}, "Did you mean 'ebpg'"),
        ({"masks": None}, "Pass masks= or boxes="),
        ({"masks": [MASK]}, "2 maps but 1 masks"),
        ({"masks": torch.ones(2, 8, 8)}, "nearest neighbour"),
        ({"masks": torch.stack([MASK * 15] * 2)}, "Choose the object"),
        ({"maps": torch.ones(2, 3, 16, 16)}, "Sum over colours"),
        ({"boxes": [[1, 2, 3]] * 2}, "four numbers"),
        ({"regoin": "mask"}, "Did you mean 'region'"),
        ({"region": "box"}, "one of auto, mask"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(xb.XaibookError, match=message):
        xb.score(**{"metric": "ebpg", "maps": torch.ones(2, 16, 16), "masks": [MASK] * 2} | arguments)
