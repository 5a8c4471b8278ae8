"""Dot plots: one panel a backbone, each its own image so that they stack on a phone."""

import math
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from xaibook.explainers.catalog import CONTROLS
from xaibook.report.charts import WIDTH, panel_tag
from xaibook.report.display import Shown, figure, wrapping_row
from xaibook.report.names import CONTROL_GREY, method_colour, method_title
from xaibook.report.scores import Scores
from xaibook.report.tables import Published, published_value, why_empty

_MARKERS = "osD^"


def dot_plot(
    scores: Scores | Mapping[str, Scores], published: Published | None = None, caption: str = ""
) -> Shown:
    """Each method's mean and 95% interval, with controls as grey lines and published values as hollow marks.

    A dict of `Scores` draws them together, each with its own mark and under its own label.
    """
    series = {"This run": scores} if isinstance(scores, Scores) else dict(scores)
    first = next(iter(series.values()))
    panels = []
    for backbone in first.backbones:
        height = 1.25 + len(first.methods) * (0.16 + 0.08 * len(series))
        panel = Figure(figsize=(WIDTH, height), layout="constrained")
        _draw(panel.subplots(), series, backbone, published or {})
        _legend(panel, series, bool(published))
        panels.append(panel_tag(panel, _alt_text(series, backbone)))
    return figure(wrapping_row(panels), caption)


def _draw(axes: Axes, series: Mapping[str, Scores], backbone: str, published: Published) -> None:
    first = next(iter(series.values()))
    labels = []
    for row, method in enumerate(first.methods):
        colour = method_colour(method)
        for index, scores in enumerate(series.values()):
            found, y = scores.mean(backbone, method), row + 0.27 * (index - (len(series) - 1) / 2)
            axes.plot([found.low, found.high], [y, y], color=colour, linewidth=1.6, clip_on=False)
            axes.plot(found.mean, y, _MARKERS[index], color=colour, markersize=5, clip_on=False)
            if method in CONTROLS and found.n and len(series) == 1:
                axes.plot(
                    [found.mean] * 2, [-0.6, row], color=CONTROL_GREY, linewidth=0.7, alpha=0.6, zorder=0
                )
        if (value := published_value(published, backbone, method)) is not None:
            axes.plot(value, row, "o", color=colour, markerfacecolor="none", markersize=9, clip_on=False)
        count = first.mean(backbone, method).n
        labels.append(f"{method_title(method)} ({count})" if count else method_title(method))
        if not count:
            reason = why_empty(first.cell(backbone, method)["status"])
            place = axes.get_yaxis_transform()
            axes.text(
                0.02, row, reason, transform=place, va="center", size=8, color="#555555", style="italic"
            )
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    for label, method in zip(axes.get_yticklabels(), first.methods, strict=True):
        label.set_color("#666666" if method in CONTROLS else "black")
    axes.set_ylim(len(labels) - 0.4, -0.6)
    if all(map(math.isfinite, first.entry.bounds)):
        axes.set_xlim(first.entry.bounds)
    gap = "\n" if len(first.entry.title) > 16 else " "  # a panel is narrow beside its methods' names
    axes.set_xlabel(f"{first.entry.title}{gap}({first.entry.better} is better)", size=9, parse_math=False)
    axes.set_ylabel("Method (photos scored)", size=9)
    axes.set_title(backbone, size=11, weight="bold", parse_math=False)
    axes.tick_params(labelsize=9, left=False)
    axes.grid(axis="y", color="#EEEEEE")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _legend(panel: Figure, series: Mapping[str, Scores], with_published: bool) -> None:
    marks = [
        Line2D([], [], color="black", marker=marker, markersize=5, label=label)
        for label, marker in zip(series, _MARKERS, strict=False)
    ]
    if with_published:
        marks.append(Line2D([], [], color="black", marker="o", mfc="none", ms=9, linestyle="", label="Paper"))
    if len(series) == 1:
        marks.append(Line2D([], [], color=CONTROL_GREY, marker="|", ms=11, linestyle="", label="Control"))
    panel.legend(
        handles=marks,
        loc="outside lower center",
        ncols=len(marks),
        frameon=False,
        fontsize=9,
        columnspacing=1,
    )


def _alt_text(series: Mapping[str, Scores], backbone: str) -> str:
    parts = []
    for label, scores in series.items():
        means = {method_title(method): scores.mean(backbone, method) for method in scores.methods}
        listed = ", ".join(f"{name} {found.mean:.2f}" for name, found in means.items() if found.n)
        parts.append(f"{label}, {scores.entry.title}: {listed}.")
    return f"Dot plot for {backbone}. {' '.join(parts)}"
