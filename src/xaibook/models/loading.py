"""From a name, a checkpoint or a module to a `Model`. No code that a checkpoint may hold is run."""

import argparse
import json
import math
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from xaibook.errors import InputError, describe, unknown
from xaibook.models.devices import choose_device
from xaibook.models.hub import GOOGLE_VIT, downloading, google_vit
from xaibook.models.model import Model

ModelLike = str | os.PathLike[str] | nn.Module
SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
# Plain values that training scripts save beside the weights: their arguments, and a score from NumPy.
_HARMLESS: list[Any] = [argparse.Namespace, np.dtype, np.float64().__reduce__()[0]]
_HARMLESS += [np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType]


@torch.inference_mode(False)  # tensors made in the caller's inference mode could never give a gradient
def load_model(
    model: ModelLike,
    *,
    pretrained: bool = True,
    weights: str | os.PathLike[str] | None = None,
    device: str = "cpu",
) -> Model:
    """Return a module from (N, C, H, W) images in [0, 1] to logits, with the classifier as its `network`.

    Args:
        model: A timm name or "google/vit-base-patch16-224", which gets its normalisation put inside it;
            a checkpoint with timm's config.json beside it; or any module, which is taken as it is.
        pretrained: False gives a named model random weights.
        weights: A safetensors file or state dict for a named model. It may have another number of classes
            or of channels, and a ViT another image size.
        device: Where a named model goes: "auto", "cpu", "cuda" or "mps". A module stays where it is.
    """
    if isinstance(model, nn.Module):
        if weights is not None:
            raise InputError("A module is taken as it is. Load the weights into it first, or give a name.")
        return model if isinstance(model, Model) else Model(model)
    check_name(model)
    name = str(model)
    options: dict[str, Any] = {}
    if _is_checkpoint(name):
        name, weights, options = _read_timm_config(Path(name).expanduser())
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
    if name == GOOGLE_VIT or _is_checkpoint(name):
        return
    name = name.removeprefix("timm/")
    tagged = timm.list_pretrained()
    if not timm.is_model(name) or ("." in name and name not in tagged):
        raise unknown("model", name, [GOOGLE_VIT, *timm.list_models(), *tagged])


def _is_checkpoint(name: str) -> bool:
    is_known = name == GOOGLE_VIT or timm.is_model(name.removeprefix("timm/"))
    return name.lower().endswith(SUFFIXES) or (not is_known and Path(name).expanduser().exists())


def _create(name: str, *, pretrained: bool, **options: Any) -> nn.Module:
    if name == GOOGLE_VIT:
        return google_vit(pretrained)
    return timm.create_model(name.removeprefix("timm/"), pretrained=pretrained, **options)


def _weight_of(state: dict[str, Tensor], layer: str | tuple[str, ...] | None) -> Tensor | None:
    return state.get(f"{layer[0] if isinstance(layer, tuple) else layer}.weight")


def _from_checkpoint(name: str, path: Path, options: dict[str, Any]) -> nn.Module:
    network: Any = _create(name, pretrained=False, **options)
    state = _unwrapped(read_weights(path), network)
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
    apply_weights(network, state, path)
    return network


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read safetensors or a state dict, also under "state_dict" or "model", or saved by DataParallel."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint at {path}. Check the path.")
    try:
        if path.suffix.lower() == ".safetensors":
            state: Any = load_file(path)
        else:
            allowed = torch.serialization.get_safe_globals()  # the caller's must stay so afterwards
            with torch.serialization.safe_globals([kind for kind in _HARMLESS if kind not in allowed]):
                state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is not a plain state dict, and unpickling anything else could run code. "
            "Save it again with torch.save(model.state_dict(), path) or as safetensors."
        ) from error
    except Exception as error:  # each reader has its own errors for a damaged file
        raise InputError(f"Cannot read {path} ({describe(error)}). Copy or save it again.") from error
    for wrapper in ("model", "net", "state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
            state = state[wrapper]
    if not isinstance(state, Mapping) or not state or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")
    return {str(key).removeprefix("module."): value for key, value in state.items()}


def _unwrapped(state: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Strip a key prefix such as "model." or "_orig_mod.", which a module around `network` added."""
    wanted = network.state_dict()
    first = next(iter(wanted), "")
    prefixes = [key.removesuffix(first) for key in state if key == first or key.endswith(f".{first}")]
    for prefix in sorted(prefixes, key=len):
        inner = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if not prefix or inner.keys() == wanted.keys():
            return inner
    return state


def apply_weights(network: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    try:
        network.load_state_dict(_unwrapped(state, network))
    except RuntimeError as error:
        raise InputError(
            f"{path} does not fit a {type(network).__name__} ({describe(error)}). "
            "Name the architecture that it was trained with."
        ) from error


def _read_timm_config(path: Path) -> tuple[str, Path, dict[str, Any]]:
    """Read the architecture, weights file and arguments of a checkpoint saved with timm's config.json."""
    if not path.exists():
        raise InputError(f"There is no checkpoint at {path}. Check the path.")
    weights = path / "model.safetensors" if path.is_dir() else path
    try:
        config = json.loads(weights.with_name("config.json").read_bytes())
        options = {**config.get("model_args", {}), "pretrained_cfg_overlay": config.get("pretrained_cfg")}
        return config["architecture"], weights, options
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} does not say which architecture it is for: there is no timm config.json beside the "
            f'weights. Name it, as in load_model("resnet50", weights="{weights.name}"), or on the command '
            f"line as in: resnet50 --weights {weights.name}"
        ) from error
