"""Image and mask files as tensors. Both are squashed to a square, so no annotation is cropped away."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from xaibook.errors import InputError, describe

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
MOST_PIXELS = 250_000_000  # above a phone's 200 megapixels
# Pillow goes by a file's content, and for some formats would start another program.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")


def find_files(folder: Path, suffixes: Iterable[str] = IMAGE_SUFFIXES) -> list[Path]:
    """The files in `folder` and in its class folders, in any letter case, without hidden clutter."""
    return sorted(
        path
        for path in [*folder.glob("*"), *folder.glob("*/*")]
        if path.suffix.lower() in suffixes
        and not path.is_dir()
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
    """Decode a file. Official annotations refer to the stored pixels, so EXIF rotation is opt-in.

    An `upright` image has the orientation that was undone as `info["orientation"]`.
    """
    if not path.is_file():
        raise InputError(f"{path.name} is missing, or a link to nothing. Replace or remove it.")
    try:
        with no_pillow_limit(), path.open("rb") as file:
            image = Image.open(file, formats=_FORMATS)
            check_pixels(path.name, *image.size)
            orientation = image.getexif().get(ExifTags.Base.Orientation) if upright else None
            image.load()
            if upright:
                ImageOps.exif_transpose(image, in_place=True)
                image.info["orientation"] = orientation
            return image
    except InputError:
        raise
    except Exception as error:  # each decoder has its own errors for a damaged file
        known = not isinstance(error, Image.UnidentifiedImageError)
        cause = describe(error) if known else "it is empty, damaged or no image"
        raise InputError(f"Cannot read {path.name} ({cause}). Replace or remove it.") from error


def common_side(folder: Path) -> int | None:
    """The side of most of a folder's images, if they are squares of one size. Only some headers are read."""
    files, sizes = find_files(folder), Counter[tuple[int, int]]()
    for path in filter(Path.is_file, files[:: 1 + len(files) // 100]):
        with suppress(Exception), no_pillow_limit(), Image.open(path, formats=_FORMATS) as image:
            sizes[image.size] += 1
    return next(
        (size[0] for size, count in sizes.items() if size[0] == size[1] and 2 * count > sizes.total()), None
    )


def check_pixels(name: str, width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise InputError(
            f"{name} has {width:,} x {height:,} pixels, and the limit is {MOST_PIXELS // 10**6} million. "
            "Reduce it, or cut it into tiles."
        )


@contextmanager
def no_pillow_limit() -> Iterator[None]:
    """Pillow's own is below a phone's largest photos, and can be set only for the whole process."""
    former, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = former


def image_tensor(image: Image.Image, size: int, channels: int = 3) -> Tensor:
    """Alpha is dropped, as it is by the usual training code."""
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips 16-bit values at 255.
        image = Image.fromarray((np.arange(2**16) / 257).round().astype(np.uint8)[np.asarray(image)])
    elif image.mode in ("I", "F"):
        raise InputError("An image of 32-bit values has no known range. Save it with 8 or 16 bits.")
    elif image.mode == "P":
        image = image.convert("RGBA")  # Pillow warns if a palette's transparency is dropped in one step
    mode = "L" if channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    pixels = np.atleast_3d(np.array(image.resize((size, size), Image.Resampling.BILINEAR)))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous().float() / 255


def mask_tensor(mask: np.ndarray, size: int) -> Tensor:
    resized = Image.fromarray(np.ascontiguousarray(mask, np.uint8)).resize(
        (size, size), Image.Resampling.NEAREST
    )
    return torch.from_numpy(np.array(resized)).bool()
