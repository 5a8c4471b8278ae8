"""Images beside their heatmaps."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image
from scipy.ndimage import binary_erosion

from xaibook.report.figures import Plot, data_address, themed
from xaibook.report.names import method_title
from xaibook.report.templating import render

_Strip = tuple[str, list[tuple[str, str, Image.Image]]]  # a heading, and (label, alt text, image) tiles
_SIDE = 256
_OUTLINE = (0.0, 0.85, 0.45)
_PLAIN = "from black (0) to pale yellow"
_SIGNED = "from blue (against the class) through white (0) to red (for it)"


def gallery(
    rows: Iterable[tuple[str, ArrayLike, ArrayLike | None, Mapping[str, ArrayLike]]],
    caption: str = "",
    noun: str = "Photo",
) -> Plot:
    """Show each image beside its heatmaps.

    Args:
        rows: (heading, image, mask or None, maps by method) for each image. The image is (C, H, W) in [0, 1],
            and the mask is drawn as a green outline. A map is (H, W); one of (3, H, W) is shown as it is.
        caption: The text under the figure, to which a key to the colours is added.
        noun: The label of the image's own tile.

    Returns:
        The plot, with a strip of tiles for each row.
    """
    strips: list[_Strip] = []
    scales = set()
    for heading, image, mask, maps in rows:
        tiles = [(noun, noun, _tile(np.asarray(image, dtype=float).transpose(1, 2, 0), mask))]
        for method, heatmap in maps.items():
            label = method_title(method)
            values = np.asarray(heatmap, dtype=float)
            if values.ndim == 3:
                tiles.append((label, label, _tile(values.transpose(1, 2, 0), mask)))
                continue
            if not np.isfinite(values).all() or values.min() == values.max():
                label = f"{label} (degenerate)"
            scales.add(_SIGNED if values.min() < 0 else _PLAIN)
            tiles.append((label, f"{label} map", _tile(_coloured(np.nan_to_num(values)), mask)))
        strips.append((heading, tiles))
    if scales:
        colours = f"{_PLAIN} or, if it is signed, {_SIGNED}" if len(scales) > 1 else min(scales)
        caption += f" Each heatmap has its own scale, {colours}, cut at its 99.5th percentile."
    body = render("gallery.html", strips=strips, address=data_address)
    return Plot(body, caption.strip(), partial(_figure, strips) if strips else None)


def _coloured(values: np.ndarray) -> np.ndarray:
    top = np.percentile(np.abs(values), 99.5) or np.abs(values).max() or 1.0
    if values.min() < 0:
        return colormaps["RdBu_r"](np.clip(values / top, -1, 1) / 2 + 0.5)[..., :3]
    return colormaps["inferno"](np.clip(values / top, 0, 1))[..., :3]


def _tile(colours: np.ndarray, mask: ArrayLike | None) -> Image.Image:
    # A small image is enlarged here, where its pixels can stay sharp.
    blocks = np.ones([max(1, _SIDE // side) for side in colours.shape[:2]])
    colours = np.kron(np.broadcast_to(colours, (*colours.shape[:2], 3)), blocks[..., None])
    if mask is not None:
        inside = np.kron(np.asarray(mask), blocks).astype(bool)
        colours[inside & ~binary_erosion(inside, iterations=2, border_value=1)] = _OUTLINE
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
