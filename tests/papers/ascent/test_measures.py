import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cityblock
from sklearn.metrics import confusion_matrix

from xaibook.papers.ascent.heads import normalised
from xaibook.papers.ascent.measures import concept_error, concept_rates, patch_rates, steadiness

seeds = st.integers(0, 10**6)


def case(seed):
    """Three images of six rows and seven concepts. Row 0 is annotated, and row 1 is not."""
    draws = torch.Generator().manual_seed(seed)
    truth = (torch.rand(3, 6, 7, generator=draws) < 0.2).float()
    truth[:, 0, 0], truth[:, 1], truth[:, :, 6] = 1, 0, 0
    return (3 * torch.randn(3, 6, 7, generator=draws)).softmax(-1), truth


def rates_by_sklearn(wanted, named):
    (_, false), (_, true) = confusion_matrix(np.ravel(wanted), np.ravel(named), normalize="true")
    return true, false


@given(seeds)
def test_concept_rates_are_those_of_the_confusion_matrix(seed):
    attention, truth = case(seed)
    found = concept_rates(attention, truth)
    for at in range(3):
        kept = truth[at].any(1)
        wanted, ranks = truth[at, kept], attention[at].argsort(1, descending=True).argsort(1)
        expected = rates_by_sklearn(wanted, ranks[kept] < wanted.sum(1, keepdim=True))
        assert (found["tpr"][at], found["fpr"][at]) == pytest.approx(expected, abs=1e-6)
        each_row = [rates_by_sklearn(wanted, row < wanted.sum(1, keepdim=True))[0] for row in ranks]
        assert found["misplaced"][at] == pytest.approx(np.mean(each_row), abs=1e-6)


@given(seeds)
def test_patch_rates_are_those_of_the_confusion_matrix(seed):
    attention, truth = case(seed)
    found = patch_rates(attention, truth)
    expected = rates_by_sklearn(truth[0].any(1), attention[0].amax(1) > 0.6)
    assert (found["tpr"][0], found["fpr"][0]) == pytest.approx(expected)


@given(seeds)
def test_the_truth_is_perfect_and_flat_attention_is_at_chance(seed):
    truth = case(seed)[1]
    ideal, flat = normalised(truth), torch.full_like(truth, 1 / 7)
    assert concept_rates(ideal, truth)["tpr"].tolist() == [1] * 3
    assert concept_error(ideal, truth).tolist() == [0] * 3
    torch.testing.assert_close(patch_rates(ideal, truth)["tpr"], patch_rates(flat, truth)["ideal"])
    found = concept_rates(flat, truth)
    torch.testing.assert_close(found["tpr"], found["chance"])


@given(seeds)
def test_the_error_is_the_frobenius_norm_of_the_annotated_rows(seed):
    attention, truth = (each[0].numpy() for each in case(seed))
    kept = truth.any(1)
    expected = np.linalg.norm(attention[kept] - truth[kept] / truth[kept].sum(1, keepdims=True))
    assert concept_error(*case(seed))[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("concepts", [0, 4])
def test_an_image_with_no_annotation_has_no_score(concepts):
    attention, truth = torch.rand(1, 5, concepts), torch.zeros(1, 5, concepts)
    found = [concept_error(attention, truth), *concept_rates(attention, truth).values()]
    assert torch.stack([*found, *patch_rates(attention, truth).values()]).isnan().all()


@given(seeds)
def test_steadiness_follows_each_part_and_leaves_out_hidden_ones(seed):
    before, after = case(seed)[0], case(seed + 1)[0]
    found = steadiness(
        before, after, torch.tensor([[0, 2, -1]] * 3), torch.tensor([[4, -1, 1]] * 2 + [[-1] * 3])
    )
    assert found[0] == pytest.approx(1 - cityblock(before[0, 0], after[0, 4]) / 2, abs=1e-6)
    assert found[2].isnan()
