import itertools
import math

import numpy as np
import pytest
import torch
import transformers
from bcos_helpers import small_fact
from helpers import random_images
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.nn import functional

import xaibook as xb
from xaibook.papers.fact import measures
from xaibook.papers.fact.measures import (
    c2_score,
    clip_describer,
    count_for_share,
    deletion_logits,
    label_entropy,
    matched_cosines,
    random_map,
    top_images,
    word_scores,
)

# A case worked out by hand: three images of two channels, two concepts and a random one.
FEATURES = [
    [[[4, 0], [0, 0]], [[1, 1], [1, 1]]],
    [[[1, 1], [1, 1]], [[0, 0], [4, 0]]],
    [[[4, 4], [-2, -2]], [[5, 5], [-3, -3]]],
]
FIRST = [[[2, -5], [0, 0]], [[0, 0], [3, 0]], [[1, 3], [0, -1]]], [1, 2, 3]
SECOND = [[[1, 1], [0, 0]], [[1, 0], [0, 0]], [[0, 0], [2, 2]]], [2, 1, 1]
RANDOM = [[[1, 0.5], [0.5, 0.5]], [[0.5, 0.5], [1, 0.5]], [[0.5, 0.5], [1, 1]]], [2.5, 2.5, 3]
seeds = st.integers(0, 10**6)


def case(seed, count=5):
    draws = torch.Generator().manual_seed(seed)
    shapes = (count, 4, 3, 2), (count, 7, 9), (count,), (4,)
    features, maps, strengths, centre = (torch.randn(each, generator=draws).double() for each in shapes)
    return features, maps, strengths.abs() + 0.1, centre


def test_the_case_worked_out_by_hand():
    found = np.array([xb.concept_consistency(FEATURES, *each, [1, 1]) for each in (FIRST, SECOND, RANDOM)])
    assert found == pytest.approx([3 / 5, -2 / 25, -42 / 85], abs=1e-9)
    assert c2_score(found[:2], found[2:]).mean() == pytest.approx(641 / 850, abs=1e-9)
    assert xb.concept_consistency(FEATURES, *FIRST) == pytest.approx(
        (16 / 17 + 207 / 697**0.5) / 11, abs=1e-9
    )
    assert [count_for_share(torch.tensor(maps)).tolist() for maps, _ in (FIRST, SECOND)] == [
        [1, 1, 2],
        [2, 1, 2],
    ]


@given(seeds, st.sampled_from([2, 5, 70]))
def test_it_equals_the_definition_on_enlarged_features(seed, count):
    features, maps, strengths, centre = case(seed, count)
    enlarged, weights = functional.interpolate(features, (7, 9), mode="bilinear"), maps.relu()[:, None]
    embeddings = (enlarged * weights).sum((2, 3)) / weights.sum((2, 3)) - centre
    pairs = torch.outer(strengths, strengths).fill_diagonal_(0)
    expected = (pairs * torch.cosine_similarity(embeddings[:, None], embeddings[None], 2)).sum() / pairs.sum()
    assert xb.concept_consistency(features, maps, strengths, centre) == pytest.approx(expected.item())


@given(seeds, st.permutations(range(5)), st.floats(1e-6, 1e6))
def test_order_scale_and_a_shift_of_the_features_change_nothing(seed, order, scale):
    features, maps, strengths, centre = case(seed)
    found = xb.concept_consistency(features, maps, strengths, centre)
    changed = xb.concept_consistency(
        features[order] + 3, scale * maps[order], scale * strengths[order], centre + 3
    )
    assert changed == pytest.approx(found, abs=1e-9)
    assert -1 <= found <= 1


def test_empty_maps_and_inactive_images_are_skipped_and_one_image_is_undefined():
    features, maps, strengths, _ = case(0)
    maps[3], strengths[4] = -1, 0
    expected = xb.concept_consistency(features[:3], maps[:3], strengths[:3])
    assert xb.concept_consistency(features, maps, strengths) == pytest.approx(expected)
    assert math.isnan(xb.concept_consistency(features[2:], maps[2:], strengths[2:]))


def test_a_map_coarser_than_the_features_is_enlarged():
    features, _, strengths, _ = case(0)
    found = xb.concept_consistency(features, torch.ones(5, 1, 1), strengths)
    assert found == pytest.approx(xb.concept_consistency(features, torch.ones(5, 3, 2), strengths))


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x[0], "Give features"),
        (1, lambda x: x[1:], "Give features"),
        (0, lambda x: x * math.inf, "finite"),
        (1, lambda x: x * math.nan, "finite"),
        (3, lambda x: x[1:], r"shape \(4,\)"),
    ],
)
def test_bad_input_is_refused(place, change, message):
    arguments = list(case(0))
    arguments[place] = change(arguments[place])
    with pytest.raises(xb.XaibookError, match=message):
        xb.concept_consistency(*arguments)


@pytest.mark.parametrize(("active", "kept"), [(0, 0), (7, 7), (11, 10), (200, 10), (1000, 50)])
def test_a_concept_is_scored_on_its_top_twentieth_or_its_top_ten(active, kept):
    activations = (torch.randperm(active + 300) - 299.0).float()
    assert activations[top_images(activations)].tolist() == list(range(active, active - kept, -1))


def test_the_random_concept_is_the_larger_of_two_uniform_draws():
    draws = torch.Generator().manual_seed(0)
    maps = torch.stack([random_map(8, draws) for _ in range(1000)])
    assert stats.kstest(maps[:, 0, 0], stats.beta(2, 1).cdf).pvalue > 0.01
    assert maps.amin((1, 2)).mean() == pytest.approx(0.5, abs=0.03)  # one floor an image


@given(seeds)
def test_entropy_and_matching_against_scipy_and_brute_force(seed):
    draws = torch.Generator().manual_seed(seed)
    activations, (first, second) = torch.rand(6, 3, generator=draws), torch.randn(2, 4, 3, generator=draws)
    expected = stats.entropy(activations.view(2, 3, 3).sum(0))
    assert label_entropy(activations, [217, 0, 9] * 2).tolist() == pytest.approx(expected, abs=1e-5)
    best = max(
        torch.cosine_similarity(first, second[[*order]]).mean() for order in itertools.permutations(range(4))
    )
    assert matched_cosines(first, second).mean() == pytest.approx(best.item(), abs=1e-6)


def test_what_is_never_active_has_no_entropy_and_no_extent():
    assert label_entropy(torch.zeros(2, 1), [0, 1]).isnan().all()
    assert count_for_share(-torch.ones(1, 2, 2)).isnan().all()
    assert count_for_share(torch.ones(1, 10, 10)).tolist() == [80]


def test_at_the_last_layer_a_deletion_costs_exactly_the_contribution():
    model = small_fact("late")
    codes = model.codes(random_images(1).double())
    shares = model.contributions(codes, [1])[0]
    removable = shares != 0
    removable[shares.argmax()] = False
    found = deletion_logits(model, codes[0], shares, removable, int(removable.sum()))[:, 1]
    torch.testing.assert_close(-found.diff(), shares[removable].sort(descending=True).values)
    torch.testing.assert_close(found[-1], shares.max())
    tied = [deletion_logits(model, codes[0], 0 * shares, removable, 4) for _ in range(2)]
    assert not torch.equal(*tied)


def test_a_concept_gets_its_own_word_and_not_the_commonest():
    words = torch.tensor([[0.6, 0.39, 0.01]] * 2 + [[0.6, 0.01, 0.39]] * 2).double()
    scores = word_scores(torch.tensor([[2.0, 0], [1, 0], [0, 1], [0, 2]]), words, top=2)
    assert scores.argmax(1).tolist() == [1, 2]
    own, other = ((1 - 0.998 * (1 - q)) * (1 - 0.97 * (1 - q)) for q in (0.39, 0.01))
    assert scores[0].tolist() == pytest.approx(
        np.log([1, *np.divide([own, other], (own + other) / 2)]), abs=1e-4
    )


def test_clips_words_are_transformers_own_at_a_temperature_of_ten(tmp_path):
    tokens = ["<|startoftext|>", "<|endoftext|>", *"abc", *(f"{letter}</w>" for letter in "abc")]
    tokeniser = transformers.CLIPTokenizer({token: at for at, token in enumerate(tokens)}, [])
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=small | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1},
        vision_config=small | {"image_size": 16, "patch_size": 8},
        logit_scale_init_value=float(np.log(10)),
    )
    clip, words, images = transformers.CLIPModel(config).eval(), ["a", "cab", "bc"], random_images(2)
    clip.save_pretrained(tmp_path)
    tokeniser.save_pretrained(tmp_path)
    prepare = transformers.CLIPImageProcessor(do_resize=False, do_center_crop=False, do_rescale=False)
    inputs = {**tokeniser(words, padding=True, return_tensors="pt"), **prepare(images, return_tensors="pt")}
    found = clip_describer(str(tmp_path), words, torch.device("cpu"))(images)
    torch.testing.assert_close(found, clip(**inputs).logits_per_image.softmax(1))
    assert found.std(1).min() > 0.01


@given(st.integers(2, 9), st.integers(0, 99))
def test_many_weightings_at_once_equal_one_at_a_time(count, seed):
    generator = torch.Generator().manual_seed(seed)
    embeddings = torch.randn(count, 4, generator=generator, dtype=torch.double)
    embeddings[seed % count :][: seed % 2] = torch.nan
    activations = torch.randn(6, count, generator=generator).add(0.5).relu()
    expected = [measures.mean_cosine(embeddings, row) for row in activations]
    assert measures.mean_cosines(embeddings, activations).tolist() == pytest.approx(expected, nan_ok=True)
