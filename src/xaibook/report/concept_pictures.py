"""A concept model's attention and sampling points, drawn on the image."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from numpy.typing import ArrayLike

from xaibook.report.figures import WIDTH, Panel, Plot, plot

_MOST_CONCEPTS = 7
_YELLOW = "#FFDD00"
_EDGED = [withStroke(linewidth=2.6, foreground="black")]


def concept_picture(
    pictures: Iterable[tuple[str, ArrayLike, ArrayLike, ArrayLike | None]],
    names: Sequence[str],
    caption: str = "",
) -> Plot:
    """Mark each of an image's strongest concepts at the patch where its attention peaks.

    Args:
        pictures: (title, image, attention, parts or None) for each image. The attention is
            (patches, concepts), and the ground-truth parts are (P, 2) in pixels.
        names: The concepts, such as "wing_color::black". Only one of a group (before the "::") is drawn.
        caption: The text under the figure.

    Returns:
        The plot, with a panel for each image.
    """
    panels = []
    for title, image, attention, parts in pictures:
        weights = np.asarray(attention)
        strongest: dict[str, int] = {}
        for concept in np.argsort(-weights.max(0), kind="stable"):
            strongest.setdefault(names[concept].partition("::")[0], concept)
        peaks = {}
        concepts = list(strongest.values())[:_MOST_CONCEPTS]
        for patch, concept in sorted(zip(weights.argmax(0)[concepts], concepts, strict=True)):
            name = names[concept].replace("::", ": ").replace("_", " ")
            peaks[f"{name} ({weights[patch, concept]:.2f})"] = patch
        draw = partial(_draw_concepts, np.asarray(image), peaks, math.isqrt(len(weights)), parts)
        settings = {"title": title, "xlim": (0, 1.8), "ylim": (1, 0)}
        panels.append(Panel(draw, (WIDTH, 2.6), f"Concepts on {title}: {'; '.join(peaks)}.", settings))
    return plot(panels, caption, 340)


def sampling_picture(
    image: ArrayLike, patch: int, levels: Mapping[str, Sequence[ArrayLike]], caption: str = ""
) -> Plot:
    """Show where one patch samples each level of a feature pyramid, before and after training.

    Args:
        image: (C, H, W) in [0, 1].
        patch: The patch's index, counted along the rows.
        levels: By title, (places, weights, places before training). Places are (patches, ..., 2) in shares
            of the image's side, and weights are (patches, ...).
        caption: The text under the figure.

    Returns:
        The plot, with a panel for each level.
    """
    panels = []
    for title, level in levels.items():
        places, weights, initial = map(np.asarray, level)
        inside = np.average(((places[patch] >= 0) & (places[patch] <= 1)).all(-1), weights=weights[patch])
        alt = f"Sampling points, {title}: {inside:.0%} of the weight is in the image."
        settings = {"title": title, "xlim": (-0.3, 1.3), "ylim": (1.3, -0.3)}
        draw = partial(_draw_points, np.asarray(image), patch, (places, weights, initial))
        panels.append(Panel(draw, (2.4, 2.6), alt, settings))
    return plot(panels, caption, 220)


def _draw_concepts(
    image: np.ndarray, peaks: Mapping[str, int], grid: int, parts: ArrayLike | None, axes: Axes
) -> None:
    _draw_image(image, axes)
    line = {"arrowstyle": "-", "color": _YELLOW, "path_effects": _EDGED, "relpos": (0, 0.5)}
    for place, (label, patch) in enumerate(peaks.items()):
        beside = (1.06, (place + 0.5) / len(peaks))
        text = label.replace(": ", ":\n")
        axes.annotate(text, _outline(patch, grid, axes), beside, arrowprops=line, size=8, va="center")
    if parts is not None:
        x, y = (np.asarray(parts) / image.shape[-1]).T
        axes.scatter(x, y, 12, "white", edgecolors="black")


def _draw_points(image: np.ndarray, patch: int, level: Sequence[np.ndarray], axes: Axes) -> None:
    places, weights, initial = (values[patch] for values in level)
    _draw_image(image, axes)
    axes.scatter(initial[..., 0], initial[..., 1], 7, "#888888", marker="+", linewidths=0.6)
    axes.scatter(places[..., 0], places[..., 1], 90 * weights, "#33BBEE", edgecolors="black", linewidths=0.4)
    _outline(patch, math.isqrt(len(level[0])), axes)


def _draw_image(image: np.ndarray, axes: Axes) -> None:
    axes.imshow(image.transpose(1, 2, 0).clip(0, 1), "gray", extent=(0, 1, 1, 0))
    axes.set_axis_off()


def _outline(patch: int, grid: int, axes: Axes) -> tuple[float, float]:
    """Outline a patch, and return the middle of its right edge."""
    top, left = (index / grid for index in divmod(int(patch), grid))
    axes.add_patch(Rectangle((left, top), 1 / grid, 1 / grid, fill=False, color=_YELLOW, path_effects=_EDGED))
    return left + 1 / grid, top + 0.5 / grid
