"""An image classifier of transformers, by its name on the hub or its folder. No remote code is run."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from xaibook.errors import InputError, XaibookError, describe
from xaibook.models.checkpoints import apply_weights, unwrapped
from xaibook.models.hub import downloading
from xaibook.models.model import Model
from xaibook.state_dicts import read_weights


def load_transformers(name: str, weights: Path | None, *, pretrained: bool, has_mean: bool) -> Model:
    """Load the network with its own preprocessing and classes. `has_mean` lets it do without the first."""
    try:
        from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification
    except ImportError as error:
        raise InputError(f'{name} needs transformers. Run: pip install "transformers>=5"') from error
    safe: dict[str, Any] = {"trust_remote_code": False}
    try:
        with nullcontext() if Path(name).is_dir() else downloading(name, OSError):
            config = AutoConfig.from_pretrained(name, **safe)
            if weights or not pretrained:
                state = read_weights(weights) if weights else {}
                heads = [x for key, x in state.items() if "classifier." in key and x.ndim == 2]
                config.num_labels = len(heads[-1]) if heads else config.num_labels
                network = AutoModelForImageClassification.from_config(config, dtype=torch.float32, **safe)
            else:
                network, report = AutoModelForImageClassification.from_pretrained(
                    name, dtype=torch.float32, output_loading_info=True, **safe
                )
                if lacking := report["missing_keys"]:
                    raise ValueError(f"it has no weights for {min(lacking)}")
    except Exception as error:
        if isinstance(error, XaibookError):
            raise
        raise InputError(f"Cannot load {name} as an image classifier ({describe(error)[:200]}).") from error
    if weights:
        apply_weights(network, unwrapped(state, network), weights)
    side = getattr(config, "image_size", 224)
    size = (side, side) if isinstance(side, int) else (side[0], side[1])
    try:
        processor = AutoImageProcessor.from_pretrained(name, **safe)
        model = _behind(processor, network, name, size, getattr(config, "num_channels", 3))
    except (OSError, ValueError, TypeError) as error:
        if not has_mean:
            raise InputError(
                f"Cannot tell how {name} prepares its images ({describe(error)[:200]}). Save its image "
                "processor beside it, or give --mean and --std."
            ) from error
        model = Model(network, name)
        model.size = size
    names = tuple(str(label) for _, label in sorted(config.id2label.items()))
    if not weights and pretrained and names[0] != "LABEL_0" and len(names) > 1:
        is_imagenet = len(names) == 1000 and names[0].startswith("tench") and names[-1].startswith("toilet")
        model.class_names = "imagenet" if is_imagenet else names
    model.outputs = "multilabel" if config.problem_type == "multi_label_classification" else None
    return model


def _behind(processor: Any, network: Any, name: str, size: tuple[int, int], channels: int) -> Model:
    """Measure a processor on a black and a white image: each family has its own words for what it does."""
    if getattr(processor, "do_flip_channel_order", False):
        raise InputError(f"{name} takes its colours as BGR. Flip them in a module, given as module:function.")
    images = [Image.new("L" if channels == 1 else "RGB", size[::-1], colour) for colour in ("black", "white")]
    pixels = processor(images, return_tensors="pt")["pixel_values"].double()
    black, white = pixels.flatten(2).median(2).values
    mean, std = (
        values.round(decimals=6).tolist() for values in (black / (black - white), 1 / (white - black))
    )
    model = Model(network, name, mean, std)
    model.size = pixels.shape[2], pixels.shape[3]
    if getattr(processor, "do_center_crop", False) or (
        getattr(processor, "crop_pct", 0) and model.size[0] < 384
    ):
        model.notes = (f"{name}'s own preprocessing crops the centre. Here the whole image is squashed.",)
    return model
