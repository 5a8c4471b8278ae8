"""What the two ASCENT-ViT chapters share: the settings that their parameters stand for, and the training."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from xaibook.errors import InputError
from xaibook.experiments.studies import Outcome

if TYPE_CHECKING:
    from xaibook.publish.chapter import Chapter

MOST_WIDENINGS = 8  # of a search's grid
_WITH_OFFSETS = ("paper", "code")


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
        "heads": None if p.heads == 0 or (p.heads, getattr(p, "fusion", "")) == (16, "paper") else p.heads,
        "epochs": p.epochs,
        "warm_up": p.warm_up or None,
        "monitor": p.monitor,
    }


def train_seeds(
    chapter: "Chapter", settings: Mapping[str, Any], seeds: Iterable[int], *, keep: bool = False
) -> list[Outcome]:
    """Train a concept model once for each seed. With `keep`, the first one's weights are recorded."""
    return [
        chapter.study("concept_model", seed=seed, keep=keep and not place, **settings)
        for place, seed in enumerate(seeds)
    ]


class Tuned(NamedTuple):
    """A model's `runs`, one a seed, at the learning `rate` that did best in the first seed.

    `tried` has the validation scores of each rate's best epoch.
    """

    runs: list[Outcome]
    rate: float
    tried: dict[float, dict[str, float]]


def _best_epoch(run: Outcome) -> dict[str, float]:
    """Return the validation scores of the epoch whose weights a run kept."""
    return max(run.facts["history"], key=lambda epoch: epoch[run.study.monitor])


def tune(
    chapter: "Chapter",
    settings: Mapping[str, Any],
    rates: Sequence[float],
    seeds: Sequence[int],
    *,
    keep: bool = False,
) -> Tuned:
    """Choose a learning rate on the validation images with the first seed, and then train every seed at it.

    While the best of several `rates` is at an edge of the grid, the grid grows there by a factor of two.
    Any sampling offsets learn at the chapter's `offset_share` of the rate.
    """

    def at(rate: float) -> dict[str, Any]:
        share = chapter.parameters.offset_share
        own = settings.get("fusion", "paper") in _WITH_OFFSETS and share != 1
        return {**settings, "rate": rate, "offset_rate": round(share * rate, 12) if own else None}

    if not rates:
        raise InputError("Give at least one learning rate to try.")
    tried: dict[float, dict[str, float]] = {}
    untried = list(rates)
    while untried:
        tried |= {rate: _best_epoch(train_seeds(chapter, at(rate), seeds[:1])[0]) for rate in untried}
        best = max(tried, key=lambda rate: tried[rate][settings.get("monitor", "likelihood")])
        beyond = {min(tried): best / 2, max(tried): best * 2}
        may_grow = 1 < len(tried) < len(rates) + MOST_WIDENINGS
        untried = [beyond[best]] if best in beyond and may_grow else []
    return Tuned(train_seeds(chapter, at(best), seeds, keep=keep), best, dict(sorted(tried.items())))
