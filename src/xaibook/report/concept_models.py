"""What the ASCENT-ViT chapters say of a concept model's training: its setting, its search and its curves."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from xaibook.report.charts import line_plot
from xaibook.report.comparisons import estimate
from xaibook.report.figures import Plot
from xaibook.report.names import checkpoint_title, dataset_title
from xaibook.report.tables import Table, table

if TYPE_CHECKING:
    from xaibook.experiments.studies import Outcome
    from xaibook.papers.ascent.recipes import Tuned

_NO_TPR = {"tpr": math.nan}  # which a study cached by the first release lacks


def described(run: "Outcome") -> dict[str, str]:
    """Say in words what a run on spatial concepts had: its `data`, `labels` and `backbone`."""
    study = run.study
    backbone = checkpoint_title(study.backbone) if isinstance(study.backbone, str) else "small ViT"
    return {
        "data": f"{dataset_title(study.data)}, {len(run.facts['classes'])} classes",
        "labels": f"{'per-image' if run.facts['per_image'] else 'class-level'} concepts",
        "backbone": f"{'frozen' if study.frozen else 'fine-tuned'} {backbone}",
    }


def search_table(searches: Mapping[str, "Tuned"], caption: str) -> Table:
    """Tabulate each model's validation TPR and accuracy at the rates that it tried, and tick its choice."""

    def cell(search: "Tuned", rate: float) -> str | None:
        if rate not in search.tried:
            return None
        epoch = _NO_TPR | search.tried[rate]
        return f"{100 * epoch['tpr']:.1f} ({100 * epoch['accuracy']:.0f})" + " ✓" * (rate == search.rate)

    rates = sorted({rate for search in searches.values() for rate in search.tried})
    rows = [[f"{rate:g}", *(cell(search, rate) for search in searches.values())] for rate in rates]
    key = (
        "Each cell is the validation TPR in percent, with the accuracy in brackets. A tick marks the choice."
    )
    return table(rows, ["Learning rate", *searches], f"{caption} {key}")


def training_curves(runs: Mapping[str, Sequence["Outcome"]], caption: str) -> Plot:
    """Plot each model's validation TPR by epoch, with its interval over the seeds."""
    points = [
        ("Training", name, number, estimate([100 * (_NO_TPR | epoch)["tpr"] for epoch in epochs]))
        for name, seeds in runs.items()
        for number, epochs in enumerate(zip(*(run.facts["history"] for run in seeds), strict=True), 1)
    ]
    return line_plot(points, "Epoch", "Validation TPR, % (higher is better)", caption)
