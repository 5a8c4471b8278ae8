"""A concept model's reading, drawn on the image."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke

from xaibook.report.charts import WIDTH, panel_tag
from xaibook.report.display import Shown, figure, wrapping_row

SHOWN = 7
_MARK, _EDGED = "#FFDD00", [withStroke(linewidth=2.6, foreground="black")]


def concept_title(name: str) -> str:
    """A concept's printed name, such as "wing color: black"."""
    return name.replace("::", ": ").replace("_", " ")


def concept_picture(
    pictures: Iterable[tuple[str, Any, Any, Any]], names: Sequence[str], caption: str = ""
) -> Shown:
    """For each (title, image, attention, parts): the strongest concepts, each at the patch where it peaks.

    The attention is (patches, concepts), and only one concept of a group is drawn. The true parts, (P, 2) in
    pixels, may be None.
    """
    tags = []
    for title, image, attention, parts in pictures:
        weights, panel = np.asarray(attention), Figure((WIDTH, 2.5))
        grid, axes = math.isqrt(len(weights)), _photo(panel.add_axes((0, 0, 0.55, 0.9)), image, title)
        strongest: dict[str, int] = {}
        for concept in np.argsort(-weights.max(0), kind="stable"):
            strongest.setdefault(names[concept].partition("::")[0], concept)
        peaks = sorted((weights[:, at].argmax(), at) for at in list(strongest.values())[:SHOWN])
        labels = [f"{concept_title(names[at])} ({weights[patch, at]:.2f})" for patch, at in peaks]
        for place, ((patch, _), label) in enumerate(zip(peaks, labels, strict=True)):
            x, y = _outlined(axes, int(patch), grid)
            line = {"arrowstyle": "-", "color": _MARK, "path_effects": _EDGED, "relpos": (0, 0.5)}
            beside, text = (1.06, (place + 0.5) / len(peaks)), label.replace(": ", ":\n")
            axes.annotate(text, (x, y), beside, arrowprops=line, size=8, va="center", parse_math=False)
        if parts is not None:
            across, down = (np.asarray(parts) / image.shape[-1]).T
            axes.scatter(across, down, 12, "white", edgecolors="black")
        axes.set(xlim=(0, 1), ylim=(1, 0))
        tags.append(panel_tag(panel, f"Concepts on {title}: {'; '.join(labels)}.", 340))
    return figure(wrapping_row(tags), caption)


def sampling_picture(image: Any, patch: int, levels: Mapping[str, Sequence[Any]], caption: str = "") -> Shown:
    """Where one patch reads each level, given as (places, weights, places before training).

    Places are (patches, ..., 2) in shares of the image's side, and weights (patches, ...).
    """
    tags = []
    for title, given in levels.items():
        places, weights, first = (np.asarray(each[patch]) for each in given)
        panel = Figure((2.4, 2.6), layout="constrained")
        axes = _photo(panel.subplots(), image, title)
        axes.scatter(first[..., 0], first[..., 1], 7, "#888888", marker="+", linewidths=0.6)
        axes.scatter(places[..., 0], places[..., 1], 90 * weights, "#33BBEE", edgecolors="black", lw=0.4)
        _outlined(axes, patch, math.isqrt(len(given[0])))
        axes.set(xlim=(-0.3, 1.3), ylim=(1.3, -0.3))
        inside = np.average(((places >= 0) & (places <= 1)).all(-1), weights=weights)
        tags.append(
            panel_tag(panel, f"Sampling points, {title}: {inside:.0%} of the weight is in the image.", 220)
        )
    return figure(wrapping_row(tags), caption)


def _photo(axes: Axes, image: Any, title: str) -> Axes:
    axes.imshow(np.asarray(image).transpose(1, 2, 0).clip(0, 1), "gray", extent=(0, 1, 1, 0))
    axes.set_title(title, size=9.5, weight="bold", loc="left", parse_math=False)
    axes.set_axis_off()
    return axes


def _outlined(axes: Axes, patch: int, grid: int) -> tuple[float, float]:
    """Outline a patch, and return the middle of its right edge."""
    top, left = (each / grid for each in divmod(int(patch), grid))
    axes.add_patch(Rectangle((left, top), 1 / grid, 1 / grid, fill=False, color=_MARK, path_effects=_EDGED))
    return left + 1 / grid, top + 0.5 / grid
