"""Critical-difference diagrams. They are upright, unlike Demšar's, so that many names fit a narrow page."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from xaibook.report.figures import WIDTH, Panel, Plot, plot
from xaibook.report.names import method_colour, method_title
from xaibook.report.ranks import LEAST_BLOCK, critical_difference, testable


def rank_plot(blocks: Mapping[str, pd.DataFrame], caption: str = "") -> Plot:
    """Draw methods' mean ranks, and join those that Nemenyi's test cannot tell apart.

    Args:
        blocks: By title, samples by methods with higher as better, as `Scores.block` gives them.
        caption: The text under the figure, to which a key is added.

    Returns:
        The plot, with a panel for each block of at least 30 samples.
    """
    panels = []
    for title, block in blocks.items():
        if testable(block):
            ranks = block.rank(axis=1, ascending=False).mean().sort_values(kind="stable")
            listed = ", ".join(f"{method_title(name)} {rank:.1f}" for name, rank in ranks.items())
            alt = f"Critical-difference diagram of {title}. Mean ranks: {listed}."
            settings = {"title": f"{title} (n = {len(block)})", "xlabel": "Mean rank (1 is best)"}
            draw = partial(_draw_ranks, ranks, critical_difference(block))
            panels.append(Panel(draw, (WIDTH, 1.2 + 0.22 * len(ranks)), alt, settings))
    key = "A black bar joins methods that Nemenyi's test cannot tell apart at the 5% level."
    if not panels:
        key = f"No diagram is drawn: it needs {LEAST_BLOCK} images that every method has."
    return plot(panels, f"{caption} {key}", 340)


def _groups(ranks: np.ndarray, difference: float) -> list[tuple[int, int]]:
    """Find the first and last place of each longest run of sorted ranks that lie within `difference`."""
    ends = np.searchsorted(ranks, ranks + difference, "right") - 1
    return [(i, int(end)) for i, end in enumerate(ends) if end > i and (i == 0 or end > ends[i - 1])]


def _draw_ranks(ranks: pd.Series, difference: float, axes: Axes) -> None:
    import seaborn as sns

    count = len(ranks)
    colours = list(map(method_colour, ranks.index))
    sns.scatterplot(x=ranks.to_numpy(), y=range(count), color=colours, s=42, linewidth=0, zorder=3, ax=axes)
    axes.plot([1, 1 + difference], [-1, -1], "k|-", linewidth=1)
    for column, ends in enumerate(_groups(ranks.to_numpy(), difference)):
        axes.plot([0.5 + count * (1.05 + 0.04 * column)] * 2, ends, color="black", linewidth=2.5)
    labels = [f"Critical difference, {difference:.1f}", *map(method_title, ranks.index)]
    axes.set_yticks(range(-1, count), labels)[0].label1.set_fontstyle("italic")
    axes.set(xlim=(0.5, None), ylim=(count - 0.5, -1.6), xticks=range(1, count + 1, 2))
    axes.tick_params(left=False)
    axes.grid(axis="y", color="#EEEEEE")
    axes.spines["left"].set_visible(False)
    axes.spines["bottom"].set_bounds(0.5, count + 0.5)
