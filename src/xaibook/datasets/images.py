"""Image and mask files as tensors. Both are squashed to a square, so no annotation is cropped away."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from xaibook.errors import InputError, describe

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")


def find_files(folder: Path, suffixes: Iterable[str] = IMAGE_SUFFIXES) -> list[Path]:
    """The files in `folder` and in its class folders, in any letter case, without hidden clutter."""
    return sorted(
        path
        for path in [*folder.glob("*"), *folder.glob("*/*")]
        if path.suffix.lower() in suffixes
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    )


def files_by_stem(
    root: Path, places: Iterable[str], suffixes: Iterable[str] = IMAGE_SUFFIXES
) -> dict[str, Path]:
    """The files of the first of `places` under `root` that has any."""
    for place in places:
        if found := find_files(root / place, suffixes):
            return {path.stem: path for path in found}
    return {}


def open_image(path: Path, *, upright: bool = False) -> Image.Image:
    """Decode a file. Official annotations refer to the stored pixels, so EXIF rotation is opt-in."""
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image) if upright else image.copy()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {path.name} ({describe(error)}). Replace or remove it.") from error


def image_tensor(image: Image.Image, size: int) -> Tensor:
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips 16-bit values at 255.
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise InputError("An image of 32-bit values has no known range. Save it with 8 or 16 bits.")
    pixels = np.array(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous().float() / 255


def mask_tensor(mask: np.ndarray, size: int) -> Tensor:
    resized = Image.fromarray(mask.astype(np.uint8)).resize((size, size), Image.Resampling.NEAREST)
    return torch.from_numpy(np.array(resized)).bool()
