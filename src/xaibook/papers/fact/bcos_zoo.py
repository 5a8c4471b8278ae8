"""The published B-cos networks (Böhle et al., 2024), rebuilt from our layers to take their checkpoints."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from xaibook import paths
from xaibook.errors import InputError, WeightsUnavailable, describe, unknown
from xaibook.models.loading import read_weights
from xaibook.papers.fact.bcos import Attention, BcosConv, BcosLinear, BcosNetwork, Gain, Norm, unit_rows
from xaibook.papers.fact.bcosify import TO_BCOS, Rules, replace_layers, resnet_stages

RELEASE = "https://github.com/B-cos/B-cos-v2/releases/download/v0.0.1-weights"
# The published CNNs have B-cos units, no shift, no ReLU, and average pooling.
_AS_PUBLISHED: Rules = {
    **TO_BCOS,
    nn.Linear: lambda linear: BcosConv(linear.in_features, linear.out_features),
    nn.ReLU: nn.Identity,
    nn.MaxPool2d: lambda _: nn.AvgPool2d(3, 2, 1),
}


def _cnn(architecture: str) -> BcosNetwork:
    cnn: Any = torchvision.models.get_model(architecture)
    replace_layers(cnn, _AS_PUBLISHED)
    stages = resnet_stages(cnn) if "resnet" in architecture else dict(cnn.features.named_children())
    *_, classifier = cnn.children()
    return BcosNetwork(stages | {"head": nn.Sequential(classifier, nn.AdaptiveAvgPool2d(1), nn.Flatten())})


class _OnTokens(nn.Sequential):
    """Layers that read tokens, between maps of (N, C, H, W)."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class Positions(nn.Module):
    """Adds the fixed sine and cosine code of each token's place. It is the ViT's one bias: what it
    contributes to a logit or a concept belongs to no pixel.
    """

    def forward(self, x: Tensor) -> Tensor:
        _, width, *sides = x.shape
        rates = 10000 ** -torch.linspace(0, 1, width // 4).to(x)[:, None, None]
        rows, columns = torch.meshgrid(*(torch.arange(side).to(x) for side in sides), indexing="ij")
        return x + torch.cat([wave(at * rates) for at in (columns, rows) for wave in (torch.sin, torch.cos)])


def _vit(width: int) -> BcosNetwork:
    """Build ViT-C, which has four strided convolutions in place of the patch embedding and one block."""
    stem: list[nn.Module] = []
    for inputs, outputs in zip((6, width // 8, width // 4, width // 2), (8, 4, 2, 1), strict=True):
        stem += [BcosConv(inputs, width // outputs, 3, 2), Norm(width // outputs, whole=True)]
    stages: dict[str, nn.Module] = {
        "stem": nn.Sequential(*stem, _OnTokens(BcosLinear(width, width))),
        "positions": Positions(),
    }
    for index in range(11):
        attention = _Residual(Attention(width, width // 64))
        mlp = _Residual(Norm(width), BcosLinear(width, 4 * width), BcosLinear(4 * width, width))
        stages[f"encoder_{index}"] = _OnTokens(attention, mlp)
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), Norm(width), BcosLinear(width, 1000))
    return BcosNetwork(stages | {"head": head})


# Each file's name ends in the start of its SHA-256.
PUBLISHED: dict[str, tuple[Callable[[], BcosNetwork], str]] = {
    "bcos_resnet18": (partial(_cnn, "resnet18"), "resnet_18-68b4160fff.pth"),
    "bcos_resnet34": (partial(_cnn, "resnet34"), "resnet_34-a63425a03e.pth"),
    "bcos_resnet50": (partial(_cnn, "resnet50"), "resnet_50_long-ef38a88533.pth"),
    "bcos_densenet121": (partial(_cnn, "densenet121"), "densenet_121_long-5175461597.pth"),
    "bcos_vitc_s": (partial(_vit, 384), "bcos_vitc_s_patch1_14-cf55c88f0c.pth"),
}


def load_bcos(name: str, *, pretrained: bool = True) -> BcosNetwork:
    """Load a published network, whose logits lack the constant that its loss added."""
    if name not in PUBLISHED:
        raise unknown("B-cos network", name, PUBLISHED)
    network = PUBLISHED[name][0]().eval().requires_grad_(False)
    if pretrained:
        take_published(network, read_weights(fetched(name)))
    else:
        _level_gains(network)
    return network


def _level_gains(network: BcosNetwork) -> None:
    """Do what the batch norms would. Random units pass so little that the signal would underflow."""

    def level(gain: Gain, inputs: tuple[Tensor]) -> None:
        gain.weight.copy_(inputs[0].square().mean().rsqrt())

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, Gain):
                hooks.enter_context(layer.register_forward_pre_hook(level))
        network(torch.rand(1, 3, 32, 32))


def take_published(network: BcosNetwork, state: dict[str, Tensor]) -> None:
    """Load a checkpoint of the bcos package. Its layers come in the order of ours, under other names."""
    theirs = [key.removesuffix("weight") for key in state if key.endswith("weight")]
    ours = [layer for layer in network.modules() if isinstance(getattr(layer, "weight", None), Tensor)]
    if [state[f"{key}weight"].shape for key in theirs] != [layer.weight.shape for layer in ours]:
        raise InputError("The checkpoint does not fit this B-cos network. Name the one it was trained as.")
    for key, layer in zip(theirs, ours, strict=True):
        weight = state[f"{key}weight"]
        if isinstance(layer, BcosConv | BcosLinear):
            weight = unit_rows(weight)
        elif isinstance(layer, Gain):
            weight = weight / (state[f"{key}running_var"] + 1e-5).sqrt()
        layer.load_state_dict({"weight": weight})


def weights_file(name: str) -> Path:
    return paths.cache_dir() / "bcos" / PUBLISHED[name][1]


def fetched(name: str) -> Path:
    """Return the checkpoint's path, after downloading it unless the cache has it intact."""
    path = weights_file(name)
    url = f"{RELEASE}/{path.name}"
    digest = path.stem.rpartition("-")[2]
    if not path.is_file() or not hashlib.sha256(path.read_bytes()).hexdigest().startswith(digest):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path), digest)
        except (OSError, RuntimeError) as error:
            raise WeightsUnavailable(
                f"Cannot download {url} ({describe(error)}). Check the connection, or put the "
                f"file in {path.parent} yourself."
            ) from error
    return path
