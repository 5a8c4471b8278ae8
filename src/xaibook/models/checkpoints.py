"""Weights from a file, read without running any code that the file may hold."""

import argparse
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from xaibook.errors import InputError, describe

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
# Plain values that training scripts save beside the weights: their arguments, and a score from NumPy.
_HARMLESS: list[Any] = [argparse.Namespace, np.dtype, np.float64().__reduce__()[0]]
_HARMLESS += [np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType]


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


def unwrapped(state: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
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
        network.load_state_dict(unwrapped(state, network))
    except RuntimeError as error:
        raise InputError(
            f"{path} does not fit a {type(network).__name__} ({describe(error)}). "
            "Name the architecture that it was trained with."
        ) from error


def read_timm_config(path: Path) -> tuple[str, Path, dict[str, Any]]:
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
