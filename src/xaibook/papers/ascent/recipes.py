"""What the two ASCENT-ViT chapters share: the settings that their parameters stand for, and one training."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from xaibook.experiments.studies import Outcome

if TYPE_CHECKING:
    from xaibook.publish.chapter import Chapter


def shared_settings(chapter: "Chapter") -> dict[str, Any]:
    """Turn a chapter's parameters into settings of the study `concept_model`: data, backbone and recipe."""
    p = chapter.parameters
    birds = {"size": p.side, "crop": True, "classes": [int(number) for number in p.classes] or None}
    birds |= {} if p.attributes == "available" else {"attributes": p.attributes}
    options = chapter.choose("data", {"cub": birds, "planted": {"concepts": True, "copies": 1}})
    backbone = p.backbone
    if backbone == "small_vit":
        short: dict[str, Any] = {"steps": 30, "optimiser": "muon", "rate": 0.01, "val_per_class": 5}
        network = "small", {"family": "vit"}
        backbone = chapter.train("ViT", network, ("planted", {"copies": 1}), p.seed, augment="none", **short)
    return {
        "data": p.data,
        "options": options,
        **dict.fromkeys(["n_train", "n_val", "n_test"], p.n_images or None),
        "augment": "none" if p.data != "cub" else "flip" if p.frozen else "flip_and_turn",
        "backbone": backbone,
        "frozen": p.frozen,
        "stem": p.stem,
        "heads": None if p.heads == 16 else p.heads,
        "epochs": p.epochs,
        "warm_up": p.warm_up or None,
    }


def train_seeds(
    chapter: "Chapter", settings: Mapping[str, Any], seeds: Iterable[int], *, keep: bool = False
) -> list[Outcome]:
    """Train a concept model once for each seed. With `keep`, the first one's weights are recorded."""
    return [
        chapter.study("concept_model", seed=seed, keep=keep and not place, **settings)
        for place, seed in enumerate(seeds)
    ]
