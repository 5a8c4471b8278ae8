"""Fitting an architecture to a checkpoint's weights."""

import math
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from xaibook.errors import InputError, describe
from xaibook.state_dicts import read_weights


def unwrapped(state: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Strip a key prefix such as "model." or "_orig_mod.", which a module around `network` added."""
    wanted = list(network.state_dict()) or [""]
    middle = wanted[len(wanted) // 2]  # the first and the last may go with a class token or a head
    prefixes = sorted(
        (key.removesuffix(middle) for key in state if f".{key}".endswith(f".{middle}")), key=len
    )
    if not prefixes or state.keys() >= set(wanted):
        return state
    prefix = max(prefixes, key=lambda prefix: sum(prefix + key in state for key in wanted))
    if sum(all(other + key in state for key in wanted) for other in prefixes) > 1:
        warnings.warn(f"The checkpoint holds the networks {prefixes}. {prefix!r} is used.", stacklevel=1)
    # A loss may keep its classes' weights beside the network. A matrix there is a layer that would be lost.
    kept = {key: value for key, value in state.items() if key.startswith(prefix) or value.ndim == 2}
    others = tuple(other for other in prefixes if not prefix.startswith(other))
    return {key.removeprefix(prefix): value for key, value in kept.items() if not key.startswith(others)}


def apply_weights(network: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(
            f"{path} does not fit a {type(network).__name__} ({describe(error)}). Name the architecture that "
            "it was trained with, or build the network in a function and give it as module:function."
        ) from error


def from_checkpoint(
    create: Callable[..., Any], path: Path, size: tuple[int, int] | None, notes: list[str]
) -> nn.Module:
    """Make a timm network with the channels, head, pooling and size that the weights show, and load them."""
    network = create()
    state = unwrapped(read_weights(path), network)
    config = network.pretrained_cfg
    layers = (config.get(part) for part in ("first_conv", "classifier"))
    first, head = (layer[0] if isinstance(layer, tuple) else layer for layer in layers)
    inner = [key for key in state if re.fullmatch(rf"{head}\.\d+\.(weight|bias)", key)]
    if len({key.rpartition(".")[0] for key in inner}) == 1 and inner[0] not in network.state_dict():
        state |= {f"{head}.{key.rpartition('.')[2]}": state.pop(key) for key in inner}
        notes.append(
            "The head is one linear layer, and any layer beside it is taken to be dropout. If that is an "
            "activation, build the network in a function and give it as module:function."
        )
    channels, height, width = config["input_size"]
    changes = _vit_changes(network, state, size, notes)
    if f"{first}.weight" in state and state[f"{first}.weight"].shape[1] != channels:
        channels = changes["in_chans"] = state[f"{first}.weight"].shape[1]
    if f"{head}.weight" in state and len(state[f"{head}.weight"]) != network.num_classes:
        changes["num_classes"] = len(state[f"{head}.weight"])
    if changes:
        network = create(**changes)
        network.pretrained_cfg = config | {
            "input_size": (channels, *changes.get("img_size", (height, width)))
        }
    apply_weights(network, state, path)
    return network


def _vit_changes(
    network: Any, state: dict[str, Tensor], size: tuple[int, int] | None, notes: list[str]
) -> dict[str, Any]:
    own = network.state_dict()
    changes: dict[str, Any] = {}
    if not all("pos_embed" in weights and weights["pos_embed"].ndim == 3 for weights in (own, state)):
        return changes
    if not hasattr(getattr(network, "patch_embed", None), "grid_size"):
        return changes
    prefix = own["pos_embed"].shape[1] - math.prod(network.patch_embed.grid_size)
    if "cls_token" in own and "cls_token" not in state:
        changes |= {"class_token": False, "global_pool": "avg", "fc_norm": "fc_norm.weight" in state}
        prefix = max(0, prefix - 1)
    elif "fc_norm.weight" in state.keys() - own.keys():
        changes["global_pool"] = "avg"
    if changes:
        notes.append(
            "The weights pool the patches, and are taken to average them, not to take their maximum."
        )
    patches = state["pos_embed"].shape[1] - prefix
    if patches != math.prod(network.patch_embed.grid_size):
        side = math.isqrt(patches)
        height, width = changes["img_size"] = tuple(side * step for step in network.patch_embed.patch_size)
        advice = "Give the size that it was trained at, as --size HEIGHTxWIDTH."
        if size or side**2 != patches:
            raise InputError(f"The weights are for {patches} patches, which do not fit this size. {advice}")
        notes.append(
            f"The weights' {patches} patches are taken to be a square grid, for images of {height} x {width} "
            f"pixels. They would fit another grid too. {advice}"
        )
    return changes
