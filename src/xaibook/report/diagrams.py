"""Boxes and arrows, for a method's or a network's parts."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise, product

from matplotlib.axes import Axes

from xaibook.errors import InputError
from xaibook.report.figures import WIDTH, Panel, Plot, plot

_BOX = {"boxstyle": "round,pad=0.45", "facecolor": "#E3EEF7", "edgecolor": "#557799"}
_ARROW = {"arrowstyle": "->", "color": "#557799"}
_LINE_INCHES = 0.16
_GAP_INCHES = 0.42


def diagram(rows: Sequence[str | Sequence[str]], caption: str = "") -> Plot:
    """Draw a flow from top to bottom.

    Args:
        rows: The text of each row's box, or of its boxes from left to right. Between two rows of as many
            boxes an arrow joins each column; otherwise every box feeds every box below it.
        caption: The text under the figure.
    """
    boxes = [[row] if isinstance(row, str) else list(row) for row in rows]
    if not boxes or not all(boxes):
        raise InputError("A diagram needs at least one row, and a box in each.")
    heights = [_GAP_INCHES + _LINE_INCHES * max(text.count("\n") + 1 for text in row) for row in boxes]
    alt = "; then ".join(" and ".join(text.replace("\n", ", ") for text in row) for row in boxes)
    settings = {"xlim": (0, 1), "ylim": (sum(heights), 0)}
    panel = Panel(partial(_draw, boxes, heights), (WIDTH, sum(heights)), f"Diagram: {alt}.", settings)
    return plot([panel], caption)


def _draw(boxes: list[list[str]], heights: list[float], axes: Axes) -> None:
    axes.set_axis_off()
    drawn = []
    for index, row in enumerate(boxes):
        y = sum(heights[:index]) + heights[index] / 2
        places = [(column + 0.5) / len(row) for column in range(len(row))]
        write = partial(axes.text, ha="center", va="center", bbox=_BOX)
        drawn.append([write(x, y, text) for x, text in zip(places, row, strict=True)])
    for above, below in pairwise(drawn):
        pairs = zip(above, below, strict=True) if len(above) == len(below) else product(above, below)
        for source, target in pairs:
            ends = {"patchA": source.get_bbox_patch(), "patchB": target.get_bbox_patch()}
            axes.annotate("", target.get_position(), source.get_position(), arrowprops=_ARROW | ends)
