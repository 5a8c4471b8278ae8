from dataclasses import replace

import pytest
import torch
from helpers import linear_model, random_images, recording

from xaibook.explainers.method import Batch
from xaibook.models.devices import BatchLimit
from xaibook.models.model import Engine, Model


@pytest.fixture
def batch():
    model = Model(linear_model())
    return Batch(Engine(model, model, model), random_images(2), [None, None], ["a", "b"], 0, BatchLimit(4))


def test_a_methods_own_pass_saves_the_pass_for_the_targets(batch):
    logits = batch.model(batch.images)
    with recording(batch.model) as passes:
        assert batch.target_logit_sum(logits, batch.model) == logits.amax(1).sum()
        assert batch.single(1).targets == [logits[1].argmax()]
        assert torch.equal(batch.single(1).logits, logits[1:])
    assert not passes


def test_other_images_inherit_no_result(batch):
    assert batch.shared("key", lambda: 1) == batch.shared("key", lambda: 2) == 1
    assert batch.targets == batch.model(batch.images).argmax(1).tolist()
    other = replace(batch, images=-batch.images)
    assert other.shared("key", lambda: 2) == 2
    assert other.targets == batch.model(other.images).argmax(1).tolist() != batch.targets


@pytest.mark.parametrize("name", ["per_image", "each"])
def test_an_images_draws_do_not_depend_on_its_batch(batch, name):
    def draw(source):
        return getattr(source, name)("noise", lambda image, target: torch.rand(1))

    assert draw(batch)[1] == draw(batch.single(1))[0] != draw(batch)[0]
