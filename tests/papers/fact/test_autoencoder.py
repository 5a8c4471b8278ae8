import pytest
import torch
from bcos_helpers import small_bcos
from helpers import random_images
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import xaibook as xb
from xaibook.papers.fact import autoencoder as module
from xaibook.papers.fact.autoencoder import Dictionary, sae_loss, train_sae, training_vectors
from xaibook.papers.fact.bcos import six_channels
from xaibook.papers.fact.measures import matched_cosines


@given(st.integers(1, 12), st.floats(0.01, 100))
def test_i6_codes_are_sparse_and_scale_with_the_features(k, scale):
    sae, features = Dictionary(5, 12, k).double(), torch.randn(2, 5, 3, 4).double()
    codes = sae.encode(features)
    scores = torch.einsum("kc,nchw->nkhw", sae.encoder, features).relu()
    assert (codes > 0).sum(1).max() <= k
    torch.testing.assert_close(codes, scores * (scores >= scores.sort(1).values[:, -k, None]))
    torch.testing.assert_close(sae.encode(scale * features), scale * codes)


def test_training_finds_planted_directions_and_keeps_i6():
    planted = functional.normalize(torch.randn(12, 32))
    vectors = 50 * (torch.rand(4000, 2, 1).add(0.5) * planted[torch.randint(12, (4000, 2))]).sum(1)
    sae = Dictionary(32, 24, 2)
    assert matched_cosines(planted, sae.decoder.detach()).mean() < 0.5
    train_sae(sae, vectors, 400, 128, 0.03)
    assert matched_cosines(planted, sae.decoder).mean() > 0.95
    torch.testing.assert_close(sae.decoder.norm(dim=1), torch.ones(24))


def test_the_loss_by_hand_and_dead_concepts_learn_only_from_its_second_term():
    sae = Dictionary(2, 2, 1)
    sae.load_state_dict({"encoder": torch.tensor([[1, 0], [0, 0.5]]), "decoder": torch.eye(2)})
    vectors = torch.tensor([[4.0, 1.0], [4.0, 3.0]])  # the errors are (0, 1) and (0, 3)
    for dead, expected in ((False, 5), (True, 5 + (0.25 + 2.25) / 2 / 32)):
        loss, fired = sae_loss(sae, vectors, torch.tensor([False, dead]))
        assert (loss.item(), fired.tolist()) == (pytest.approx(expected), [0, 0])
        assert torch.autograd.grad(loss, sae.encoder)[0][1].any() == dead


def test_the_most_accurate_of_eight_checkpoints_is_kept():
    sae, seen, scores = Dictionary(4, 8, 2), [], [0, 1, 5, 2, 0, 0, 0, 3]

    def accuracy():
        seen.append(sae.encoder.detach().clone())
        return scores[len(seen) - 1]

    train_sae(sae, torch.randn(50, 4), 32, 16, 0.01, accuracy)
    assert [torch.equal(sae.encoder, each) for each in seen] == [score == 5 for score in scores]


def test_with_no_usable_accuracy_the_last_weights_are_kept():
    vectors = torch.randn(50, 4)

    def trained(accuracy):
        torch.manual_seed(0)
        sae = Dictionary(4, 8, 2)
        train_sae(sae, vectors, 16, 16, 0.01, accuracy)
        return sae.state_dict()

    torch.testing.assert_close(trained(lambda: torch.nan), trained(None), atol=0, rtol=0)


def test_positions_are_drawn_by_their_contribution(monkeypatch):
    network, images = small_bcos().requires_grad_(False), random_images(1)
    features = network.split("late")[0](six_channels(images))[0].flatten(1).T
    assert torch.equal(training_vectors(network, "late", images), features)
    monkeypatch.setattr(module, "VALUES_PER_IMAGE", 12)
    drawn = training_vectors(network, "late", images.expand(4000, -1, -1, -1))
    shares = torch.cdist(drawn, features).argmin(1).bincount(minlength=16) / 4000
    sizes = (features @ network.stages.head[2].weight[network(images).argmax()]).abs()
    assert (shares - sizes / sizes.sum()).abs().max() < 0.015 < (shares - 1 / 16).abs().max()


def test_bad_input_is_refused():
    with pytest.raises(xb.XaibookError, match="Choose k from 1 to 8"):
        Dictionary(4, 8, 9)
    with pytest.raises(xb.XaibookError, match="all zero"):
        train_sae(Dictionary(4, 8, 2), torch.zeros(9, 4), 1, 4, 0.1)
