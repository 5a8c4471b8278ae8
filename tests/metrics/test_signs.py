"""The metrics that read a map's two signs apart."""

import pytest
import torch
from helpers import corner_mask, linear_model, random_images, recording, small_cnn
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import xaibook as xb
from xaibook.datasets.sample import Category, with_categories


@given(st.integers(0, 10**6), st.sampled_from(["signed", "positive", "negative"]))
def test_pixel_auroc_is_sklearns_with_ties_and_ignored_pixels(seed, part):
    draws = torch.Generator().manual_seed(seed)
    values = torch.randint(-3, 4, (1, 16, 16), generator=draws).double()
    mask, ignore = torch.rand(2, 1, 16, 16, generator=draws) < 0.3
    read = {"signed": values, "positive": values.relu(), "negative": (-values).relu()}[part]
    found = xb.score("pixel_auroc", values, masks=mask, ignore=ignore, part=part)
    assert found.item() == pytest.approx(roc_auc_score(mask[~ignore], read[~ignore]))


def test_a_region_that_fills_the_image_has_no_auroc():
    assert xb.score("pixel_auroc", torch.rand(1, 4, 4), masks=torch.ones(1, 4, 4)).isnan()


def test_the_other_objects_are_the_other_categories_masks():
    own, other = corner_mask(), corner_mask().flip(0, 1)
    kinds = [Category("cat", (0,), own, None), Category("person", (), other, None)]
    image = random_images()[0]
    data = [with_categories(xb.Sample(name, image), kinds[:n]) for name, n in (("two", 2), ("one", 1))]

    def planted(model, images, targets):
        return -(2.0 * own + other)[None]

    probe = {"region": "others", "part": "negative"}
    metrics = [("pixel_auroc", probe), ("pixel_auroc", probe | {"against": "background"})]
    metrics += [("box_recall", probe | {"threshold": t}) for t in (0.4, 0.6)]
    table = xb.audit(small_cnn(), planted, metrics, data, targets="present", progress=False)
    assert table.query("sample == 'two'")["value"].tolist() == pytest.approx([2 / 3, 1, 1, 0], abs=1e-5)
    assert set(table.query("sample == 'one'")["status"]) == {"no_annotation"}


@pytest.mark.parametrize("share", [0.1, 1.0])
@pytest.mark.parametrize(("part", "sign"), [("positive", 1), ("negative", -1)])
def test_a_linear_models_logit_drops_by_what_its_map_says(part, sign, share):
    model, images = linear_model(), random_images(1)
    maps = xb.explain(model, images, "input_x_gradient")
    patches = (sign * maps).view(8, 2, 8, 2).sum((1, 3)).flatten().sort(descending=True).values
    count = torch.ceil(share * (patches > 0).sum()).int()
    found = xb.score("logit_drop", maps, model=model, images=images, part=part, share=share, unit=2)
    assert found.item() == pytest.approx(sign * patches[:count].sum().item(), abs=1e-5)


def test_the_control_removes_as_many_pixels_from_anywhere():
    model, maps = linear_model(), 1 - 2.0 * corner_mask()[None]
    with recording(model) as seen:
        xb.score("logit_drop", maps, model=model, images=random_images(1), part="negative", at_random=True)
    removed = seen[-1][-1, 0] == 0
    assert removed.sum() == 64
    assert 5 < removed[corner_mask()].sum() < 30


def test_a_missing_sign_has_no_score_and_a_bad_share_is_refused():
    given = {"model": linear_model(), "images": random_images(1)}
    assert xb.score("logit_drop", torch.rand(1, 16, 16), part="negative", **given).isnan()
    with pytest.raises(xb.XaibookError, match="at most 1"):
        xb.score("logit_drop", torch.rand(1, 16, 16), share=10, **given)
