"""From a name, a checkpoint or a module to a `Model`."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from xaibook.errors import InputError, WeightsUnavailable, describe, unknown
from xaibook.models import checkpoints, google_vit
from xaibook.models.devices import choose_device
from xaibook.models.model import Model

ModelLike = str | os.PathLike[str] | nn.Module


@torch.inference_mode(False)  # tensors made in the caller's inference mode could never give a gradient
def load_model(
    model: ModelLike,
    *,
    pretrained: bool = True,
    weights: str | os.PathLike[str] | None = None,
    device: str = "cpu",
) -> Model:
    """Load a classifier by name or from a checkpoint, or wrap a module.

    Args:
        model: A timm name or "google/vit-base-patch16-224", which gets its normalisation put inside it;
            a checkpoint with timm's config.json beside it; or any module, which is taken as it is.
        pretrained: False gives a named model random weights.
        weights: A safetensors file or state dict for a named model. It may have another number of classes
            or of channels, and a ViT another image size.
        device: Where a named model goes: "auto", "cpu", "cuda" or "mps". A module stays where it is.

    Returns:
        A module that takes (N, C, H, W) images in [0, 1] and returns logits. Its `network` is the classifier.
    """
    if isinstance(model, nn.Module):
        if weights is not None:
            raise InputError("A module is taken as it is. Load the weights into it first, or give a name.")
        return model if isinstance(model, Model) else Model(model)
    check_name(model)
    name = str(model)
    options: dict[str, Any] = {}
    if _is_checkpoint(name):
        name, weights, options = checkpoints.read_timm_config(Path(name).expanduser())
        check_name(name)
    place = choose_device(device)
    if weights is not None:
        network = _from_checkpoint(name, Path(weights).expanduser(), options)
        name = f"{name} ({Path(weights).name})"
    elif pretrained:
        with downloading(name):
            network = _create(name, pretrained=True)
    else:
        network = _create(name, pretrained=False)
        name = f"{name} (random weights)"
    config: Any = network.pretrained_cfg
    statistics = [config["mean"], config["std"]]
    if len(config["mean"]) not in (1, config["input_size"][0]):  # those of colours do not fit other channels
        statistics = [[sum(values) / len(values)] for values in statistics]
    return Model(network, name, *statistics).eval().to(place)


def check_name(model: object) -> None:
    """Refuse a misspelt name without loading anything."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"A model is a name, a checkpoint's path or an nn.Module, not {model!r}.")
    name = str(model)
    if name == google_vit.NAME or _is_checkpoint(name):
        return
    name = name.removeprefix("timm/")
    tagged = timm.list_pretrained()
    if not timm.is_model(name) or ("." in name and name not in tagged):
        raise unknown("model", name, [google_vit.NAME, *timm.list_models(), *tagged])


def _is_checkpoint(name: str) -> bool:
    if name == google_vit.NAME or timm.is_model(name.removeprefix("timm/")):
        return name.lower().endswith(checkpoints.SUFFIXES)
    return name.lower().endswith(checkpoints.SUFFIXES) or Path(name).expanduser().exists()


def _create(name: str, *, pretrained: bool, **options: Any) -> nn.Module:
    if name == google_vit.NAME:
        return google_vit.create(pretrained)
    return timm.create_model(name.removeprefix("timm/"), pretrained=pretrained, **options)


@contextmanager
def downloading(name: str) -> Iterator[None]:
    """Turn any failure inside into WeightsUnavailable."""
    try:
        yield
    except Exception as error:  # the hub, its HTTP client and timm each have their own
        raise WeightsUnavailable(
            f"Cannot download the pretrained weights of {name} ({describe(error)}) Check the connection to "
            "huggingface.co, or pass weights=PATH for a file on this machine."
        ) from error


def _weight_of(state: dict[str, torch.Tensor], layer: str | tuple[str, ...] | None) -> torch.Tensor | None:
    return state.get(f"{layer[0] if isinstance(layer, tuple) else layer}.weight")


def _from_checkpoint(name: str, path: Path, options: dict[str, Any]) -> nn.Module:
    state = checkpoints.read_weights(path)
    network: Any = _create(name, pretrained=False, **options)
    state = checkpoints.unwrapped(state, network)
    config = network.pretrained_cfg
    channels, side, _ = config["input_size"]
    first, head = (_weight_of(state, config.get(part)) for part in ("first_conv", "classifier"))
    changes: dict[str, Any] = {}
    if first is not None and first.shape[1] != channels:
        channels = changes["in_chans"] = first.shape[1]
    positions = state.get("pos_embed")
    expected = network.state_dict().get("pos_embed")
    if positions is not None and expected is not None and positions.shape[1] != expected.shape[1]:
        # The root is rounded down, which leaves out the class token and its like.
        side = changes["img_size"] = math.isqrt(positions.shape[1]) * network.patch_embed.patch_size[0]
    if changes:
        network = _create(name, pretrained=False, **options | changes)
        network.pretrained_cfg = config | {"input_size": (channels, side, side)}
    if head is not None and len(head) != network.num_classes:
        network.reset_classifier(len(head))
    checkpoints.apply_weights(network, state, path)
    return network
