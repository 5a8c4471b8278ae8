"""A deletion curve that a reader can drag. It carries all that it needs, so it works in a static page."""

import io
import json
from collections.abc import Mapping
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image

from xaibook.errors import InputError
from xaibook.explainers.catalog import CONTROLS
from xaibook.report.display import Shown, data_address, figure
from xaibook.report.names import marked_title, method_colour

MOST_STEPS = 255  # a pixel's step is stored in one byte


def deletion_explorer(
    image: Any,
    ranks: Mapping[str, Any],
    fills: Mapping[str, Any],
    curves: Mapping[tuple[str, str], Any],
    caption: str = "",
) -> Shown:
    """An image and its deletion curve, with a choice of the map, the fill and the share removed.

    Args:
        image: (3, H, W) in [0, 1].
        ranks: By method, each pixel's place in the order of removal, as (H, W) shares from 0 to below 1.
        fills: By name, what stands in for the whole image.
        curves: By (method, fill), the probability at evenly spaced shares from 0 to 1.
        caption: What it ran on.
    """
    steps = len(next(iter(curves.values()))) - 1
    if not 1 <= steps <= MOST_STEPS:
        raise InputError(f"A curve to drag has from 1 to {MOST_STEPS} steps, not {steps}.")
    content = {
        "photo": _colours(image),
        "fills": [_colours(each) for each in fills.values()],
        "methods": [
            {
                "colour": method_colour(name),
                "control": name in CONTROLS,
                "steps": _png((np.asarray(order, float) * steps).astype(np.uint8)),
                "curves": [np.asarray(curves[name, fill], float).round(4).tolist() for fill in fills],
            }
            for name, order in ranks.items()
        ],
    }
    choices = {
        "method": list(map(marked_title, ranks)),
        "fill": [name.capitalize() for name in fills],
    }
    options = {key: "".join(f"<option>{escape(x)}</option>" for x in each) for key, each in choices.items()}
    page, script = (
        (files("xaibook") / "templates" / f"explorer.{kind}").read_text("utf-8") for kind in ("html", "js")
    )
    body = page.format(content=escape(json.dumps(content)), steps=steps, start=-(-steps // 5), **options)
    return figure(f"{body}<script>{script}</script>", caption)


def _colours(image: Any) -> str:
    return _png((np.asarray(image).transpose(1, 2, 0).clip(0, 1) * 255).round().astype(np.uint8))


def _png(values: np.ndarray) -> str:
    Image.fromarray(values).save(encoded := io.BytesIO(), "PNG")
    return data_address(encoded.getvalue(), "png")
