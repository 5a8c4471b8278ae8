import copy

import torch
from torch import nn
from torch.testing import assert_close

from xaibook.models.fitting import Muon


def take_steps(network, optimisers, count=3):
    for step in range(count):
        inputs = torch.randn(64, 12, generator=torch.Generator().manual_seed(step))
        network.zero_grad()
        network(inputs).square().mean().backward()
        for each in optimisers:
            each.step()


def two_layers():
    return nn.Sequential(nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 9))


def test_muon_moves_as_torchs_muon_and_adamw_do():
    first = two_layers()
    ours, theirs = copy.deepcopy(first), copy.deepcopy(first)
    take_steps(ours, [Muon(ours, 0.01, 0.5)])
    matrix, *rest = theirs.parameters()
    muon = torch.optim.Muon([matrix], 0.01, weight_decay=0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    take_steps(theirs, [muon, torch.optim.AdamW(rest, 0.01, weight_decay=0.5)])
    for start, one, other in zip(*(each.parameters() for each in (first, ours, theirs)), strict=True):
        assert (one - other).norm() < 0.05 * (other - start).norm()  # torch's iterates in bf16


def test_muon_goes_on_from_a_saved_state():
    network = two_layers()
    take_steps(network, [optimiser := Muon(network, 0.01, 0.0)])
    resumed = copy.deepcopy(network)
    (its := Muon(resumed, 0.01, 0.0)).load_state_dict(copy.deepcopy(optimiser.state_dict()))
    take_steps(network, [optimiser])
    take_steps(resumed, [its])
    assert_close(resumed.state_dict(), network.state_dict(), rtol=0, atol=0)
