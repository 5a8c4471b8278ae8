"""Photos beside their maps."""

import io
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

import numpy as np
from matplotlib import colormaps
from PIL import Image
from scipy.ndimage import binary_erosion

from xaibook.report.display import Shown, figure, image_tag, wrapping_row
from xaibook.report.names import method_title

_SIDE = 256
_OUTLINE = (0.0, 0.85, 0.45)
_PLAIN = "from black (0) to pale yellow"
_SIGNED = "from blue (against the class) through white (0) to red (for it)"


def gallery(
    rows: Iterable[tuple[str, Any, Any, Mapping[str, Any]]], caption: str = "", noun: str = "Photo"
) -> Shown:
    """A strip of tiles for each (heading, image, mask, maps by method).

    The image is (C, H, W) in [0, 1] and each map (H, W). The mask, drawn as a green outline, may be None.
    `noun` labels the image. In place of a map, a picture of (3, H, W) is shown as it is.
    """
    strips, scales = [], set()
    for heading, image, mask, maps in rows:
        photo = np.asarray(image, dtype=float).transpose(1, 2, 0)
        tiles = [_tile(np.broadcast_to(photo, (*photo.shape[:2], 3)), mask, noun, f"{noun}: {heading}")]
        for method, values in maps.items():
            title, values = method_title(method), np.asarray(values, dtype=float)
            if values.ndim == 3:
                tiles.append(_tile(values.transpose(1, 2, 0), mask, title, f"{title}: {heading}"))
                continue
            empty = not np.isfinite(values).all() or values.min() == values.max()
            scales.add(_SIGNED if values.min() < 0 else _PLAIN)
            label = f"{title} (degenerate)" if empty else title
            tiles.append(_tile(_coloured(np.nan_to_num(values)), mask, label, f"{label} map: {heading}"))
        strips.append(f'<p class="xb-heading">{escape(heading)}</p>{wrapping_row(tiles)}')
    return figure("".join(strips), f"{caption} {_key(scales)}".strip())


def _key(scales: set[str]) -> str:
    if not scales:
        return ""
    colours = f"{_PLAIN} or, if it is signed, {_SIGNED}" if len(scales) > 1 else min(scales)
    return f"Each heatmap has its own scale, {colours}, cut at its 99.5th percentile."


def _coloured(values: np.ndarray) -> np.ndarray:
    top = np.percentile(np.abs(values), 99.5) or np.abs(values).max() or 1.0
    if values.min() < 0:
        return colormaps["RdBu_r"](np.clip(values / top, -1, 1) / 2 + 0.5)[..., :3]
    return colormaps["inferno"](np.clip(values / top, 0, 1))[..., :3]


def _tile(colours: np.ndarray, mask: Any, label: str, alt: str) -> str:
    # A small image is enlarged here, where its pixels can stay sharp.
    blocks = np.ones([max(1, _SIDE // side) for side in colours.shape[:2]])
    colours = np.kron(colours, blocks[..., None])
    if mask is not None:
        inside = np.kron(np.asarray(mask), blocks).astype(bool)
        colours[inside & ~binary_erosion(inside, iterations=2, border_value=1)] = _OUTLINE
    encoded = io.BytesIO()
    Image.fromarray((colours.clip(0, 1) * 255).round().astype(np.uint8)).save(encoded, "JPEG", quality=88)
    picture = image_tag(encoded.getvalue(), "jpeg", alt, "width:100%;display:block;margin:0")
    style = "width:104px;text-align:center"
    return f'<div class="xb-tile" style="{style}">{picture}<small>{escape(label)}</small></div>'
