"""Images with something drawn on them: heatmaps, a concept model's attention, or the pixels removed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.patheffects import withStroke
from numpy.typing import ArrayLike
from PIL import Image
from scipy.ndimage import binary_erosion

from xaibook.errors import InputError
from xaibook.explainers.catalog import CONTROLS
from xaibook.report.charts import line_plot
from xaibook.report.display import render
from xaibook.report.figures import WIDTH, Panel, Plot, data_address, plot, themed
from xaibook.report.names import marked_title, method_colour, method_title
from xaibook.report.statistics import Estimate

_Strip = tuple[str, list[tuple[str, str, Image.Image]]]  # a heading, and (label, alt text, image) tiles
_SIDE = 256
_MASK_GREEN = (0.0, 0.85, 0.45)
_PLAIN = "from black (0) to pale yellow"
_SIGNED = "from blue (against the class) through white (0) to red (for it)"
_MOST_CONCEPTS = 7
_YELLOW = "#FFDD00"
_EDGED = [withStroke(linewidth=2.6, foreground="black")]
MOST_STEPS = 255  # a pixel's step is stored in one byte


def gallery(
    rows: Iterable[tuple[str, ArrayLike, ArrayLike | None, Mapping[str, ArrayLike]]],
    caption: str = "",
    noun: str = "Photo",
) -> Plot:
    """Show each image, and then each of its heatmaps laid on it, as a strip of tiles.

    Args:
        rows: (heading, image, mask or None, maps by method) for each image. The image is (C, H, W) in [0, 1],
            and the mask is drawn as a green outline. A map is (H, W); one of (3, H, W) is shown as it is.
        caption: The text under the figure, to which a key to the colours is added.
        noun: The label of the image's own tile.
    """
    strips: list[_Strip] = []
    scales = set()
    channel_notes = set()
    for heading, image, mask, maps in rows:
        channel_notes.add(_channel_note(image))
        tiles = [(noun, noun, _tile(_rgb(image), mask))]
        for method, heatmap in maps.items():
            label = method_title(method)
            values = np.asarray(heatmap, dtype=float)
            if values.ndim == 3:
                tiles.append((label, label, _tile(_rgb(values), mask)))
                continue
            if not np.isfinite(values).all() or values.min() == values.max():
                label = f"{label} (degenerate)"
            scales.add(_SIGNED if values.min() < 0 else _PLAIN)
            tiles.append((label, f"{label} map", overlay(image, np.nan_to_num(values), mask)))
        strips.append((heading, tiles))
    caption += "".join(sorted(channel_notes))
    if scales:
        colours = f"{_PLAIN} or, if it is signed, {_SIGNED}" if len(scales) > 1 else min(scales)
        caption += f" Each heatmap has its own scale, {colours}, cut at its 99.5th percentile."
    body = render("gallery.html", strips=strips, address=data_address)
    return Plot(body, caption.strip(), partial(_figure, strips) if strips else None)


def overlay(image: ArrayLike, heatmap: np.ndarray, mask: ArrayLike | None = None) -> Image.Image:
    """Lay an (H, W) heatmap, in the gallery's colours, on its (C, H, W) image in grey."""
    grey = Image.fromarray(_rgb(image).mean(2).astype(np.float32)).resize(heatmap.shape[::-1])
    return _tile(0.3 * np.asarray(grey)[..., None] + 0.7 * _coloured(heatmap), mask)


def _rgb(image: ArrayLike) -> np.ndarray:
    """Turn (C, H, W) into (H, W, 3): the first three channels, or the first in grey if there are fewer."""
    values = np.asarray(image, dtype=float)
    return values[[0, 1, 2] if len(values) >= 3 else [0, 0, 0]].transpose(1, 2, 0).clip(0, 1)


def _channel_note(image: ArrayLike) -> str:
    count = np.shape(image)[0]
    shown = "first is shown, in grey" if count < 3 else "first three are shown, as red, green and blue"
    return "" if count in (1, 3) else f" Of an image's {count} channels, the {shown}."


def _coloured(values: np.ndarray) -> np.ndarray:
    top = np.percentile(np.abs(values), 99.5) or np.abs(values).max() or 1.0
    if values.min() < 0:
        return colormaps["RdBu_r"](np.clip(values / top, -1, 1) / 2 + 0.5)[..., :3]
    return colormaps["inferno"](np.clip(values / top, 0, 1))[..., :3]


def _tile(colours: np.ndarray, mask: ArrayLike | None) -> Image.Image:
    # A small image is enlarged here, where its pixels can stay sharp.
    blocks = np.ones([max(1, _SIDE // side) for side in colours.shape[:2]])
    colours = np.kron(colours, blocks[..., None])
    if mask is not None:
        inside = np.kron(np.asarray(mask), blocks).astype(bool)
        colours[inside & ~binary_erosion(inside, iterations=2, border_value=1)] = _MASK_GREEN
    return Image.fromarray((colours.clip(0, 1) * 255).round().astype(np.uint8))


def _figure(strips: Sequence[_Strip]) -> Figure:
    columns = max(len(tiles) for _, tiles in strips)
    with themed((1.4 * max(columns, 4), 1.8 * len(strips))) as figure:
        rows = figure.subfigures(len(strips), squeeze=False).flat
        for (heading, tiles), row in zip(strips, rows, strict=True):
            row.suptitle(heading, x=0.01, ha="left", size=9, weight="bold")
            for column, (label, _, image) in enumerate(tiles, 1):
                row.add_subplot(1, columns, column, xlabel=label, xticks=[], yticks=[]).imshow(image)
                row.axes[-1].set_frame_on(False)
    return figure


def concept_picture(
    pictures: Iterable[tuple[str, ArrayLike, ArrayLike, ArrayLike | None]],
    names: Sequence[str],
    caption: str = "",
) -> Plot:
    """Draw a panel for each image, and mark its strongest concepts where their attention peaks.

    Args:
        pictures: (title, image, attention, parts or None) for each image. The attention is
            (patches, concepts), and the ground-truth parts are (P, 2) in pixels.
        names: The concepts, such as "wing_color::black". Only one of a group (before the "::") is drawn.
        caption: The text under the figure.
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
    """Draw where one patch samples a feature pyramid, before and after training, in a panel for each level.

    Args:
        image: (C, H, W) in [0, 1].
        patch: The patch's index, counted along the rows.
        levels: By title, (places, weights, places before training). Places are (patches, ..., 2) in shares
            of the image's side, and weights are (patches, ...).
        caption: The text under the figure.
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
        axes.annotate(text, _outline_patch(patch, grid, axes), beside, arrowprops=line, size=8, va="center")
    if parts is not None:
        x, y = (np.asarray(parts) / image.shape[-1]).T
        axes.scatter(x, y, 12, "white", edgecolors="black")


def _draw_points(image: np.ndarray, patch: int, level: Sequence[np.ndarray], axes: Axes) -> None:
    places, weights, initial = (values[patch] for values in level)
    _draw_image(image, axes)
    axes.scatter(initial[..., 0], initial[..., 1], 7, "#888888", marker="+", linewidths=0.6)
    axes.scatter(places[..., 0], places[..., 1], 90 * weights, "#33BBEE", edgecolors="black", linewidths=0.4)
    _outline_patch(patch, math.isqrt(len(level[0])), axes)


def _draw_image(image: np.ndarray, axes: Axes) -> None:
    axes.imshow(_rgb(image) if len(image) > 1 else image[0].clip(0, 1), "gray", extent=(0, 1, 1, 0))
    axes.set_axis_off()


def _outline_patch(patch: int, grid: int, axes: Axes) -> tuple[float, float]:
    """Outline a patch, and return the middle of its right edge."""
    top, left = (index / grid for index in divmod(int(patch), grid))
    axes.add_patch(Rectangle((left, top), 1 / grid, 1 / grid, fill=False, color=_YELLOW, path_effects=_EDGED))
    return left + 1 / grid, top + 0.5 / grid


def deletion_explorer(
    image: ArrayLike,
    ranks: Mapping[str, ArrayLike],
    fills: Mapping[str, ArrayLike],
    curves: Mapping[tuple[str, str], ArrayLike],
    caption: str = "",
) -> Plot:
    """Show an image and its deletion curve, with a choice of the map, the fill and the share removed.

    It works in a static page. The result's `figure` is a still of all the curves, with a panel for each fill.

    Args:
        image: (C, H, W) in [0, 1].
        ranks: By method, each pixel's place in the order of removal, as (H, W) shares from 0 to below 1.
        fills: By name, the image whose pixels replace the removed ones.
        curves: By (method, fill), the probability at evenly spaced shares from 0 to 1.
        caption: The text under the figure.
    """
    values = {key: np.asarray(curve, float) for key, curve in curves.items()}
    steps = len(next(iter(values.values()))) - 1
    if not 1 <= steps <= MOST_STEPS:
        raise InputError(f"A curve to drag has from 1 to {MOST_STEPS} steps, not {steps}.")
    content = {
        "image": _rgb_png(image),
        "fills": list(map(_rgb_png, fills.values())),
        "methods": [
            {
                "colour": method_colour(name),
                "control": name in CONTROLS,
                "steps": _png(np.asarray(order, float) * steps),
                "curves": [values[name, fill].round(4).tolist() for fill in fills],
            }
            for name, order in ranks.items()
        ],
    }
    titles = list(map(marked_title, ranks))
    body = render("explorer.html", content=content, steps=steps, methods=titles, fills=fills)
    points = [
        (f"{fill.capitalize()} fill", name, step / steps, Estimate(value, n=1))
        for (name, fill), curve in values.items()
        for step, value in enumerate(curve)
    ]
    labels = ("Share of pixels removed", "Probability (lower is better)")
    return Plot(body, (caption + _channel_note(image)).strip(), lambda: line_plot(points, *labels).figure)


def _rgb_png(image: ArrayLike) -> str:
    return _png((_rgb(image) * 255).round())


def _png(values: np.ndarray) -> str:
    return data_address(Image.fromarray(values.astype(np.uint8)).save, "png")
