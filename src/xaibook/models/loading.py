"""From a name, a checkpoint, a function or a module to a `Model`."""

import copy
import json
import math
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

from xaibook.errors import InputError, describe, unknown
from xaibook.models.checkpoints import apply_weights, from_checkpoint, unwrapped
from xaibook.models.devices import choose_device
from xaibook.models.hub import GOOGLE_VIT, downloading, google_vit
from xaibook.models.model import Model, OutputKind
from xaibook.models.outputs import ends_in_logits
from xaibook.models.pretrained import load_transformers
from xaibook.settings import checked
from xaibook.state_dicts import read_weights
from xaibook.user_code import build_network, is_function

ModelLike = str | os.PathLike[str] | nn.Module
SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
MAX_INPUT_PIXELS = 8192**2


@torch.inference_mode(False)  # tensors made in the caller's inference mode could never give a gradient
def load_model(
    model: ModelLike,
    *,
    pretrained: bool = True,
    weights: str | os.PathLike[str] | None = None,
    device: str = "cpu",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    size: int | Sequence[int] | None = None,
    outputs: OutputKind | None = None,
) -> Model:
    """Return a module of (N, C, H, W) images in [0, 1], with the classifier as its `network`.

    Args:
        model: A name of timm's or on the Hugging Face hub, or a folder that timm or transformers saved, which
            gets its normalisation put inside it; any module; or "module:function", which builds one.
        pretrained: False gives a named model random weights.
        weights: A safetensors file or state dict. For a timm name it may have another number of classes
            or of channels, and a ViT another image size or average pooling.
        device: Where the model goes: "auto", "cpu", "cuda" or "mps". A module stays where it is.
        mean, std: What images in [0, 1] are normalised by: one value each, or one for each channel.
        size: The side, or the (height, width), that the model was trained at. A folder is read at it.
        outputs: What it returns: "logits", of which a softmax is taken; "multilabel" logits, each with its
            own sigmoid; or "probabilities". By default `explain`, `score` and the audits look for a last
            softmax or sigmoid, and take anything else as logits.
    """
    checked("outputs", outputs, OutputKind | None)
    shape = _checked_size(size)
    statistics = _checked_statistics(mean, std)
    path = None if weights is None else Path(weights).expanduser()
    if isinstance(model, nn.Module):
        if weights is not None:
            raise InputError("A module is taken as it is. Load the weights into it first, or give a name.")
        loaded = _wrapped(model)
    else:
        check_name(model)
        place = choose_device(device)
        if is_function(name := str(model)):
            loaded = _wrapped(build_network(name)).to(place)
            if path:
                apply_weights(loaded.network, unwrapped(read_weights(path), loaded.network), path)
        else:
            loaded = (
                _named(name, path, shape, pretrained=pretrained, has_mean=bool(statistics)).eval().to(place)
            )
    if not (statistics or shape or outputs):
        return loaded
    loaded = copy.copy(loaded)
    loaded.size = shape or loaded.size
    loaded.outputs = outputs or loaded.outputs
    loaded.is_read = loaded.is_read and not outputs
    if statistics:
        loaded._buffers = dict(loaded._buffers)  # or the caller's model would change too
        loaded.mean, loaded.std = (torch.tensor(x, device=loaded.device).view(-1, 1, 1) for x in statistics)
        loaded.notes = loaded.notes if loaded.name else ()
    return loaded


def _checked_size(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = [checked("size", side, int) for side in (size if isinstance(size, list | tuple) else [size])]
    if len(sides) not in (1, 2) or sides[0] * sides[-1] > MAX_INPUT_PIXELS:
        raise InputError(
            f"--size is a side, or a height and a width, of up to 8192 x 8192 pixels, not {size}."
        )
    return sides[0], sides[-1]


def _checked_statistics(mean: Any, std: Any) -> list[list[float]]:
    if mean is None and std is None:
        return []
    try:
        mean, std = (torch.as_tensor(x, dtype=torch.float64).flatten().tolist() for x in (mean, std))
    except (TypeError, ValueError, RuntimeError):
        mean = std = []
    if not mean or len(mean) != len(std) or min(std) <= 0:
        raise InputError("Give the mean and the std together, with as many values each, and the std above 0.")
    if not all(map(math.isfinite, mean + std)):
        raise InputError(f"--mean and --std must be finite numbers, not {mean} and {std}.")
    if max(map(abs, mean + std)) > 2:
        raise InputError(
            f"A --mean of {mean} and a --std of {std} look like values from 0 to 255, and images here run "
            "from 0 to 1. Divide both by 255."
        )
    return [mean, std]


def _wrapped(network: nn.Module) -> Model:
    if isinstance(network, Model):
        return network
    model = Model(network)
    model.is_read = ends_in_logits(network)
    config = getattr(network, "pretrained_cfg", None) or {}
    if any(config.get("mean", ())) or type(network).__module__.startswith("transformers."):
        own = f" by a mean of {config['mean']} and a std of {config['std']}" if config else ""
        model.notes = (
            f"The module gets values from 0 to 1, though its library normalises them{own}. Give --mean and "
            "--std (mean= and std= of load_model) as it was trained: 0 and 1 if that was without.",
        )
    return model


def _named(
    name: str, weights: Path | None, size: tuple[int, int] | None, *, pretrained: bool, has_mean: bool
) -> Model:
    config: dict[str, Any] = {}
    if _is_checkpoint(name):
        config, own = _read_config(path := Path(name).expanduser())
        name = config.get("architecture") or str(own.parent)
        is_saved_whole = path.is_dir() or own.name in ("model.safetensors", "pytorch_model.bin")
        weights = weights or (None if is_saved_whole and "architecture" not in config else own)
    if (config and "architecture" not in config) or _is_on_hub(name):
        model = load_transformers(name, weights, pretrained=pretrained, has_mean=has_mean)
        model.is_read = not model.outputs and model.network.config.num_labels > 1  # type: ignore[union-attr]
    else:
        model = _from_timm(name, weights, size, config, pretrained=pretrained)
    if weights or not pretrained:
        model.name = f"{name} ({weights.name if weights else 'random weights'})"
    return model


def _from_timm(
    name: str, weights: Path | None, size: tuple[int, int] | None, saved: dict[str, Any], *, pretrained: bool
) -> Model:
    _check_timm_name(name)
    options = {**saved.get("model_args", {}), "pretrained_cfg_overlay": saved.get("pretrained_cfg")}
    architecture = name.removeprefix("timm/")
    usual = timm.get_pretrained_cfg("vit_base_patch16_224" if name == GOOGLE_VIT else architecture)
    if size and usual and usual.fixed_input_size:
        options["img_size"] = size
    create = partial(
        google_vit if name == GOOGLE_VIT else partial(timm.create_model, architecture), **options
    )
    notes: list[str] = []
    try:
        if weights:
            network: Any = from_checkpoint(partial(create, pretrained=False), weights, size, notes)
        elif pretrained:
            if name == GOOGLE_VIT and size not in (None, (224, 224)):
                raise InputError(f"{name} takes images of 224 x 224 pixels. Leave out --size.")
            with downloading(name):
                network = create(pretrained=True)
        else:
            network = create(pretrained=False)
    except (TypeError, AssertionError) as error:
        raise InputError(
            f"{name} cannot be built for these weights or this size ({describe(error)}). Build it in a "
            "function, and give that as module:function."
        ) from error
    config = network.pretrained_cfg
    statistics = [config["mean"], config["std"]]
    if len(config["mean"]) not in (1, config["input_size"][0]):  # those of colours do not fit other channels
        statistics = [[sum(values) / len(values)] for values in statistics]
    model = Model(network, name, *statistics)
    model.notes = tuple(notes)
    model.is_read = ends_in_logits(network) or network.num_classes > 1
    if isinstance(names := saved.get("label_names"), list) and len(names) == network.num_classes > 1:
        model.class_names = tuple(map(str, names))
    elif pretrained and not weights and network.num_classes == 1000:
        model.class_names = "imagenet"
    return model


def check_name(model: object) -> None:
    """Refuse a misspelt name without loading anything."""
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"A model is a name, a checkpoint's path or an nn.Module, not {model!r}.")
    if not (is_function(name := str(model)) or _is_checkpoint(name) or _is_on_hub(name)):
        _check_timm_name(name)


def _check_timm_name(name: str) -> None:
    name = name.removeprefix("timm/")
    tagged = timm.list_pretrained()
    if name != GOOGLE_VIT and (not timm.is_model(name) or ("." in name and name not in tagged)):
        raise unknown("model", name, [GOOGLE_VIT, *timm.list_models(), *tagged])


def _is_on_hub(name: str) -> bool:
    return name != GOOGLE_VIT and bool(re.fullmatch(r"(?!timm/)\w[\w.-]*/[\w.-]+", name))


def _is_checkpoint(name: str) -> bool:
    is_known = name == GOOGLE_VIT or timm.is_model(name.removeprefix("timm/"))
    return name.lower().endswith(SUFFIXES) or (not is_known and Path(name).expanduser().exists())


def _read_config(path: Path) -> tuple[dict[str, Any], Path]:
    """Read the config.json that timm or transformers saved with a checkpoint, and find the weights' file."""
    if not path.exists():
        raise InputError(f"There is no checkpoint at {path}. Check the path.")
    weights = path / "model.safetensors" if path.is_dir() else path
    try:
        config = json.loads(weights.with_name("config.json").read_bytes())
        if not isinstance(config.get("architecture") or config["model_type"], str):
            raise TypeError
        return config, weights
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} does not say which architecture it is for: there is no readable config.json of timm or "
            f'transformers beside it. Name it, as in load_model("resnet50", weights="{weights.name}"), or on '
            f"the command line as in: resnet50 --weights {weights.name}"
        ) from error
