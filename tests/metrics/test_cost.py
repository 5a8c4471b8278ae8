import pytest
import torch
from helpers import random_images, small_cnn

import xaibook as xb


def test_megabytes_is_the_peak_and_counts_a_view_or_a_freed_tensor_once():
    def wasteful(model, images, targets):
        for _ in range(3):
            held = torch.zeros(2, 250_000)  # 2 MB
            views = held[0], held.add_(1), held.T
            del held, views
        return images[:, 0]

    images = random_images(1)
    found = xb.score("megabytes", images[:, 0], model=small_cnn(), images=images, method=wasteful)
    assert found.item() == pytest.approx(2, abs=0.05)
