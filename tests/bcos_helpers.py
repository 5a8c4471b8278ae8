"""Small B-cos networks with a sparse autoencoder in them."""

import torch
from torch import nn

from xaibook.papers.fact.autoencoder import Dictionary
from xaibook.papers.fact.bcos import BcosConv, BcosNetwork, Gain
from xaibook.papers.fact.traces import Fact


def small_bcos():
    """With the ReLUs, max-pool and linear head of a converted network. "late" is its last layer."""

    def stage(inputs, outputs, stride):
        gain = Gain(outputs)
        gain.weight.data.uniform_(8, 16)
        return nn.Sequential(BcosConv(inputs, outputs, 3, stride), gain, nn.ReLU())

    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 5, bias=False))
    early = nn.Sequential(stage(6, 8, 1), nn.MaxPool2d(2))
    return BcosNetwork({"early": early, "late": stage(8, 12, 2), "head": head}).eval()


def small_fact(layer="early", dtype=torch.double):
    channels = {"early": 8, "late": 12}[layer]
    return Fact(small_bcos(), layer, Dictionary(channels, 24, 3)).to(dtype).requires_grad_(False)
