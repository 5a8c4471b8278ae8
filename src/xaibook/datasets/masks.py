"""A mask file, in whichever way it marks its object."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import binary_erosion

from xaibook.datasets.images import open_image
from xaibook.errors import InputError

_MOST_SIDE = 2048  # a larger mask is reduced first, to spare memory
_VOID, _VOID_COLOUR = 255, (224, 224, 192)  # VOC's border, which is neither object nor background
_MOST_CLASS_ID = 100


def read_mask(path: Path) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
    """The object's pixels, the ignored ones, and the file's (width, height)."""
    image = open_image(path, upright=True)
    drawn_at, lossy = image.size, image.format == "JPEG"
    if max(drawn_at) > _MOST_SIDE:
        reduced = min(image.width, _MOST_SIDE), min(image.height, _MOST_SIDE)
        image = image.resize(reduced, Image.Resampling.NEAREST)
    levels, void = _levels(image)
    top = levels.max()
    dim = (levels > 0) & (levels < top / 2)
    # Smoothing leaves dim pixels only along edges, or in many shades. Class ids fill whole regions.
    if top >= 200 and (lossy or len(np.unique(levels)) > 64 or not binary_erosion(dim).any()):
        return levels >= top / 2, void, drawn_at
    if levels.min() > 0 and levels.min() < top:
        raise InputError(
            f"{path.name} has several values and none is 0, so its background is not known. "
            "Save it with 0 for the background."
        )
    if top == _VOID and image.mode == "L" and levels[levels < top].max() <= _MOST_CLASS_ID:
        void = levels == top
    return (levels > 0) & ~void, void, drawn_at


def _levels(image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """A number for each pixel that is 0 on the background, and where VOC's void is."""
    if image.mode not in ("P", "PA", "LA", "RGB", "RGBA", "CMYK"):
        levels = np.asarray(image) * 1
        return levels, np.zeros(levels.shape, bool)
    colours = np.asarray(image.convert("RGBA"))
    levels, alpha = colours[..., :3].max(2), colours[..., 3]
    void = (colours[..., :3] == _VOID_COLOUR).all(2)
    if alpha.min() < alpha.max():
        return alpha * 1, void
    if image.mode == "P" and not levels.min() == 0 < levels.max():  # no black to tell the background by
        levels = np.asarray(image)
    return levels, void
