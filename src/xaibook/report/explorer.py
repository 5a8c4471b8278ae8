"""A deletion curve that a reader can drag. It carries all that it needs, so it works in a static page."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from xaibook.errors import InputError
from xaibook.explainers.catalog import CONTROLS
from xaibook.report.charts import line_plot
from xaibook.report.figures import Plot, data_address
from xaibook.report.names import marked_title, method_colour
from xaibook.report.statistics import Estimate
from xaibook.report.templating import render

MOST_STEPS = 255  # a pixel's step is stored in one byte


def deletion_explorer(
    image: ArrayLike,
    ranks: Mapping[str, ArrayLike],
    fills: Mapping[str, ArrayLike],
    curves: Mapping[tuple[str, str], ArrayLike],
    caption: str = "",
) -> Plot:
    """Show an image and its deletion curve, with a choice of the map, the fill and the share removed.

    Args:
        image: (3, H, W) in [0, 1].
        ranks: By method, each pixel's place in the order of removal, as (H, W) shares from 0 to below 1.
        fills: By name, the image whose pixels replace the removed ones.
        curves: By (method, fill), the probability at evenly spaced shares from 0 to 1.
        caption: The text under the figure.

    Returns:
        The interactive plot. Its `figure` is a still of all the curves, with a panel for each fill.
    """
    values = {key: np.asarray(curve, float) for key, curve in curves.items()}
    steps = len(next(iter(values.values()))) - 1
    if not 1 <= steps <= MOST_STEPS:
        raise InputError(f"A curve to drag has from 1 to {MOST_STEPS} steps, not {steps}.")
    content = {
        "image": _colours(image),
        "fills": list(map(_colours, fills.values())),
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
    return Plot(body, caption, lambda: line_plot(points, *labels).figure)


def _colours(image: ArrayLike) -> str:
    return _png((np.asarray(image).transpose(1, 2, 0).clip(0, 1) * 255).round())


def _png(values: np.ndarray) -> str:
    return data_address(Image.fromarray(values.astype(np.uint8)).save, "png")
