"""Whether a named network's pretrained weights are on this machine, or can be had."""

from pathlib import Path

import timm
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from xaibook.models.hub import DINO, GOOGLE_VIT, downloading
from xaibook.models.loading import check_name
from xaibook.papers.fact import bcos_zoo

_FILES = ("model.safetensors", "pytorch_model.bin")
_SECONDS = 10


def on_hand(name: str) -> bool:
    if name in bcos_zoo.PUBLISHED:
        return bcos_zoo.weights_file(name).is_file()
    if (repository := _repository(name)) is None:
        return True
    return any(isinstance(try_to_load_from_cache(repository, file), str) for file in _FILES)


def check_reachable(name: str) -> None:
    """Raise WeightsUnavailable at once, where the hub's client would first retry for a minute."""
    if name in bcos_zoo.PUBLISHED:
        bcos_zoo.fetched(name)
    elif repository := _repository(name):
        with downloading(name):
            get_hf_file_metadata(hf_hub_url(repository, "config.json"), timeout=_SECONDS)


def _repository(name: str) -> str | None:
    """Find a network on the model hub. None for a checkpoint, or a network that timm keeps elsewhere."""
    if Path(name).expanduser().exists():
        return None
    if name in (GOOGLE_VIT, DINO) or ("/" in name and "clip" in name.lower()):
        return name
    check_name(name)
    config = timm.get_pretrained_cfg(name.removeprefix("timm/"))
    return config.hf_hub_id if config else None
