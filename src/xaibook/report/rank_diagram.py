"""Critical-difference diagrams."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from xaibook.report.charts import panel_tag
from xaibook.report.display import Shown, figure, wrapping_row
from xaibook.report.names import method_colour, method_title
from xaibook.report.ranks import LEAST_BLOCK, critical_difference, testable


def rank_plot(blocks: Mapping[str, pd.DataFrame], caption: str = "") -> Shown:
    """A critical-difference diagram of each block of at least 30 samples."""
    tags = []
    for title, block in blocks.items():
        if testable(block):
            ranks = block.rank(axis=1, ascending=False).mean().sort_values(kind="stable")
            listed = ", ".join(f"{method_title(name)} {rank:.1f}" for name, rank in ranks.items())
            panel = _diagram(f"{title} (n = {len(block)})", ranks, critical_difference(block))
            tags.append(
                panel_tag(panel, f"Critical-difference diagram of {title}. Mean ranks: {listed}.", 340)
            )
    key = "A black bar joins methods that Nemenyi's test cannot tell apart at the 5% level."
    if not tags:
        key = f"No diagram is drawn: it needs {LEAST_BLOCK} images that every method has."
    return figure(wrapping_row(tags), f"{caption} {key}".strip())


def _groups(ranks: np.ndarray, difference: float) -> list[tuple[int, int]]:
    """The first and last place of each longest run of sorted ranks that lie within `difference`."""
    ends = np.searchsorted(ranks, ranks + difference, "right") - 1
    return [(i, int(end)) for i, end in enumerate(ends) if end > i and (i == 0 or end > ends[i - 1])]


def _diagram(title: str, ranks: pd.Series, difference: float) -> Figure:
    """Upright, unlike Demšar's, so that many names fit a narrow page."""
    panel = Figure((4.1, 1.2 + 0.22 * len(ranks)), layout="constrained")
    axes, bars = panel.subplots(1, 2, sharey=True, width_ratios=[4, 1])
    for place, (name, rank) in enumerate(ranks.items()):
        axes.plot(rank, place, "o", color=method_colour(name), markersize=6)
    axes.plot([1, 1 + difference], [-1, -1], "k|-", linewidth=1)
    axes.set_yticks(
        range(-1, len(ranks)),
        [f"Critical difference, {difference:.1f}", *map(method_title, ranks.index)],
        parse_math=False,
    )
    axes.get_yticklabels()[0].set_style("italic")
    axes.set(xlim=(0.5, len(ranks) + 0.5), ylim=(len(ranks) - 0.5, -1.6), xticks=range(1, len(ranks) + 1, 2))
    axes.set_xlabel("Mean rank (1 is best)", size=9)
    axes.tick_params(labelsize=9, left=False)
    axes.grid(axis="y", color="#EEEEEE")
    axes.spines[["top", "right", "left"]].set_visible(False)
    groups = _groups(ranks.to_numpy(), difference)
    for column, (first, last) in enumerate(groups):
        bars.plot([column] * 2, [first, last], color="black", linewidth=2.5)
    bars.set_xlim(-0.5, max(len(groups), 5))
    bars.set_axis_off()
    panel.suptitle(title, size=11, weight="bold", parse_math=False)
    return panel
