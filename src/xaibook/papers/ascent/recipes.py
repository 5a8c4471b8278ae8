"""What the two ASCENT-ViT chapters share: the settings that their parameters stand for, and the training."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from xaibook.errors import InputError
from xaibook.experiments.studies import Outcome
from xaibook.report.charts import line_plot
from xaibook.report.comparisons import estimate
from xaibook.report.figures import Plot
from xaibook.report.names import checkpoint_title, dataset_title
from xaibook.report.tables import Table, table

if TYPE_CHECKING:
    from xaibook.publish.chapter import Chapter

MOST_WIDENINGS = 8  # of a search's grid
_WITH_OFFSETS = ("paper", "code")
_NO_TPR = {"tpr": math.nan}  # which a study cached by the first release lacks


def needed_data(chapter: "Chapter") -> str | tuple[str, dict[str, Any]]:
    """Name the data set with spatial concepts, as `Chapter.needs` takes it."""
    p = chapter.parameters
    chosen = {"classes": [int(label) for label in p.classes] or None, "attributes": p.attributes}
    return ("cub", chosen) if p.data == "cub" else p.data


def described(run: Outcome) -> dict[str, str]:
    """Say in words what a run on spatial concepts had: its `data`, `labels` and `backbone`."""
    study = run.study
    backbone = checkpoint_title(study.backbone) if isinstance(study.backbone, str) else "small ViT"
    return {
        "data": f"{dataset_title(study.data)}, {len(run.facts['classes'])} classes",
        "labels": f"{'per-image' if run.facts['per_image'] else 'class-level'} concepts",
        "backbone": f"{'frozen' if study.frozen else 'fine-tuned'} {backbone}",
    }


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
        "heads": None if p.heads in (0, 16) else p.heads,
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
    """A model's `runs`, one a seed, at the learning `rate` that did best among the first seed's `tried`."""

    runs: list[Outcome]
    rate: float
    tried: dict[float, Outcome]


def best_epoch(run: Outcome) -> dict[str, float]:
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
    tried: dict[float, Outcome] = {}
    untried = list(rates)
    while untried:
        tried |= {rate: train_seeds(chapter, at(rate), seeds[:1])[0] for rate in untried}
        best = max(tried, key=lambda rate: best_epoch(tried[rate])[tried[rate].study.monitor])
        beyond = {min(tried): best / 2, max(tried): best * 2}
        may_grow = 1 < len(tried) < len(rates) + MOST_WIDENINGS
        untried = [beyond[best]] if best in beyond and may_grow else []
    return Tuned(train_seeds(chapter, at(best), seeds, keep=keep), best, dict(sorted(tried.items())))


def search_table(searches: Mapping[str, Tuned], caption: str) -> Table:
    """Tabulate each model's validation TPR and accuracy at the rates that it tried, and tick its choice."""

    def cell(search: Tuned, rate: float) -> str | None:
        if rate not in search.tried:
            return None
        epoch = _NO_TPR | best_epoch(search.tried[rate])
        return f"{100 * epoch['tpr']:.1f} ({100 * epoch['accuracy']:.0f})" + " ✓" * (rate == search.rate)

    rates = sorted({rate for search in searches.values() for rate in search.tried})
    rows = [[f"{rate:g}", *(cell(search, rate) for search in searches.values())] for rate in rates]
    key = (
        "Each cell is the validation TPR in percent, with the accuracy in brackets. A tick marks the choice."
    )
    return table(rows, ["Learning rate", *searches], f"{caption} {key}")


def training_curves(runs: Mapping[str, Sequence[Outcome]], caption: str) -> Plot:
    """Plot each model's validation TPR by epoch, with its interval over the seeds."""
    points = [
        ("Training", name, number, estimate([100 * (_NO_TPR | epoch)["tpr"] for epoch in epochs]))
        for name, seeds in runs.items()
        for number, epochs in enumerate(zip(*(run.facts["history"] for run in seeds), strict=True), 1)
    ]
    return line_plot(points, "Epoch", "Validation TPR, % (higher is better)", caption)
