"""What a run needs, which is checked before it computes anything."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import timm
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from xaibook import paths
from xaibook.datasets.catalog import DATASETS, load_dataset
from xaibook.errors import DataMissing, WeightsUnavailable, XaibookError
from xaibook.models.hub import DINO, GOOGLE_VIT, downloading
from xaibook.models.loading import check_name
from xaibook.papers.fact import bcos_zoo
from xaibook.papers.fact.measures import is_clip
from xaibook.publish.parameters import Parameters

NamedData = str | tuple[str, Mapping[str, Any]]
_EXTRAS = {"clip": "transformers", "cluster": "distributed"}  # any other is named after its module
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Item(NamedTuple):
    kind: str
    name: str
    state: str
    fix: str = ""  # how to get it, if the run cannot start without that


@dataclass(frozen=True)
class Needs:
    """See `Chapter.needs`."""

    data: Sequence[NamedData] = ()
    weights: Sequence[str] = ()
    optional_weights: Sequence[str] = ()
    example_weights: Sequence[str] = ()
    extras: Sequence[str] = ()
    work: float = 1
    held_gigabytes: float = 0

    def for_run(self, parameters: Parameters) -> "Needs":
        if parameters.mode == "replay":
            return Needs(example_weights=self.example_weights)
        return replace(self, extras=[*self.extras, "cluster"]) if parameters.scheduler else self

    def items(self) -> Iterator[Item]:
        """Yield each need, and whether this machine has it. No host is contacted."""
        yield from {item.name: item for item in map(_data_item, self.data)}.values()
        for name in self._networks():
            yield Item("weights", name, "on hand" if _on_hand(name) else "downloaded on first use")
        for extra in dict.fromkeys(self.extras):
            fix = "" if find_spec(_EXTRAS.get(extra, extra)) else f'Run: pip install "xaibook[{extra}]"'
            yield Item("extra", extra, "missing" if fix else "installed", fix)

    def check(self) -> None:
        """Raise one error that names all that is missing."""
        fixes = [f"{item.name}: {item.fix}" for item in self.items() if item.fix]
        for name in filterfalse(_on_hand, self._networks()):
            try:
                _check_reachable(name)
            except WeightsUnavailable as error:
                if name in (*self.weights, *self.example_weights):
                    fixes.append(str(error))
                    break  # each further try would wait as long
                warnings.warn(f"{error} The run goes on without it.", stacklevel=2)
        if fixes:
            raise XaibookError("\n- ".join(["Nothing was computed, because this run lacks:", *fixes]))

    def _networks(self) -> list[str]:
        named = [*self.example_weights, *self.weights, *self.optional_weights]
        return list(dict.fromkeys(filter(None, named)))


def _data_item(data: NamedData) -> Item:
    name, options = (data, {}) if isinstance(data, str) else data
    title = f"{name} ({options['split']})" if "split" in options else name
    try:
        return Item("data", title, f"{len(load_dataset(name, **options)):,} images")
    except DataMissing as error:
        fix = str(error)
        if name == "imagenet" and options.get("split") == "train":
            fix = (
                "Download ILSVRC2012_img_train.tar from https://image-net.org, which needs an account. "
                "Unpack it, and each of the 1,000 archives in it, to "
                f"{paths.data_dir() / name / 'train'}/<class id>/."
            )
        elif name in DATASETS and not DATASETS[name].archives and DATASETS[name].by_hand:
            fix = DATASETS[name].by_hand.format(root=paths.data_dir() / name)
        return Item("data", title, "missing", fix)
    except XaibookError as error:
        return Item("data", title, "unreadable", str(error))


def _on_hand(name: str) -> bool:
    if name in bcos_zoo.PUBLISHED:
        return bcos_zoo.weights_file(name).is_file()
    if (repository := _repository(name)) is None:
        return True
    return any(isinstance(try_to_load_from_cache(repository, file), str) for file in _WEIGHT_FILES)


def _check_reachable(name: str) -> None:
    """Raise WeightsUnavailable at once, where the hub's client would first retry for a minute."""
    if name in bcos_zoo.PUBLISHED:
        bcos_zoo.fetched(name)
    elif repository := _repository(name):
        with downloading(name):
            get_hf_file_metadata(hf_hub_url(repository, "config.json"), timeout=10)


def _repository(name: str) -> str | None:
    """Find a network on the model hub. None for a checkpoint, or a network that timm keeps elsewhere."""
    if Path(name).expanduser().exists():
        return None
    if name in (GOOGLE_VIT, DINO) or ("/" in name and is_clip(name)):
        return name
    check_name(name)
    config = timm.get_pretrained_cfg(name.removeprefix("timm/"))
    return config.hf_hub_id if config else None
