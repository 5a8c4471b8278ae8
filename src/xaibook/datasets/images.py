"""Images, masks and boxes as tensors. All are squashed, so no annotation is cropped away."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, features
from torch import Tensor

from xaibook.errors import InputError, describe

Boxes = Sequence[Sequence[float]]  # each as left, top, right, bottom, in pixel edges
Size = int | tuple[int, int]  # a square's side, or (height, width)
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".jfif", ".avif", ".pgm", ".ppm")
MAX_PIXELS = 250_000_000  # above a phone's 200 megapixels
_HAS_AVIF = "avif" in features.get_supported_modules()
# Pillow goes by a file's content, and for some formats would start another program.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", *(["AVIF"] if _HAS_AVIF else []))
# Formats that Pillow cannot read, by where they are marked and how.
_FOREIGN = {"HEIC": (4, b"ftyphei"), "AVIF": (4, b"ftypavi"), "DICOM": (128, b"DICM"), "PDF": (0, b"%PDF")}


def find_files(folder: Path, suffixes: Iterable[str] = IMAGE_SUFFIXES) -> list[Path]:
    """List the files in `folder` and in its class folders, in any letter case, without hidden ones."""
    return sorted(
        path
        for path in [*folder.glob("*"), *folder.glob("*/*")]
        if path.suffix.lower() in suffixes
        and not path.is_dir()
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    )


def files_by_stem(
    root: Path, folders: Iterable[str], suffixes: Iterable[str] = IMAGE_SUFFIXES
) -> dict[str, Path]:
    """Index the files of the first of `folders` under `root` that has any."""
    for folder in folders:
        if files := find_files(root / folder, suffixes):
            return {path.stem: path for path in files}
    return {}


def folder_with(root: Path, folders: Iterable[str], file: str) -> Path | None:
    """Find the first of `folders` under `root` that holds `file`."""
    return next((root / folder for folder in folders if (root / folder / file).is_file()), None)


def unreadable(path: Path, cause: str) -> InputError:
    return InputError(f"Cannot read {path} ({cause}). Restore it from the data set's archive.")


def open_image(path: Path, *, upright: bool = False) -> Image.Image:
    """Decode a file. Official annotations refer to the stored pixels, so EXIF rotation is opt-in.

    An `upright` image has the orientation that was undone as `info["orientation"]`.
    """
    if not path.is_file():
        raise InputError(f"{path.name} is missing, or a link to nothing. Replace or remove it.")
    try:
        with open_header(path) as image:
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
        recognised = not isinstance(error, Image.UnidentifiedImageError)
        cause = describe(error) if recognised else _unrecognised(path)
        raise InputError(f"Cannot read {path.name} ({cause}). Replace or remove it.") from error


@contextmanager
def open_header(path: Path) -> Iterator[Image.Image]:
    with no_pillow_limit(), path.open("rb") as file:
        yield Image.open(file, formats=_FORMATS)


def _unrecognised(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(132)
    for kind, (at, mark) in _FOREIGN.items():
        if start.startswith(mark, at):
            return f"it is in {kind} format, which must be converted to PNG or JPEG"
    if start.startswith(b"version https://git-lfs"):
        return "it only points to an image in Git LFS, which `git lfs pull` fetches"
    if start.startswith((b"II*\0", b"MM\0*")):
        return "it is a TIFF that is damaged, or has an unusual depth or bands"
    return "it is empty, damaged or no image"


def spread(files: Sequence[Path], most: int) -> Sequence[Path]:
    """Take at most `most` files, evenly from first to last."""
    return files if len(files) <= most else [files[at * len(files) // most] for at in range(most)]


def common_side(folder: Path) -> int | None:
    """Find the side of most of a folder's images, if they are squares of one size. It reads a few headers."""
    files = find_files(folder)
    sizes = Counter[tuple[int, int]]()
    for path in filter(Path.is_file, spread(files, 100)):
        with suppress(Exception), open_header(path) as image:
            sizes[image.size] += 1
    majority = (size for size, count in sizes.items() if 2 * count > sizes.total())
    return next((width for width, height in majority if width == height), None)


def check_pixels(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(
            f"{name} has {width:,} x {height:,} pixels, and the limit is {MAX_PIXELS // 10**6} million. "
            "Reduce it, or cut it into tiles."
        )


@contextmanager
def no_pillow_limit() -> Iterator[None]:
    """Lift Pillow's limit on pixels, which is below a phone's largest photos and is global to the process."""
    limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit


def width_height(size: Size) -> tuple[int, int]:
    return (size[1], size[0]) if isinstance(size, tuple) else (size, size)


def image_tensor(image: Image.Image, size: Size, channels: int = 3) -> Tensor:
    """Resize to (channels, height, width) in [0, 1]. Alpha is dropped, as the usual training code does."""
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips 16-bit values at 255.
        image = Image.fromarray((np.arange(2**16) / 257).round().astype(np.uint8)[np.asarray(image)])
    elif image.mode in ("I", "F"):
        raise InputError("An image of 32-bit values has no known range. Save it with 8 or 16 bits.")
    elif image.mode == "P":
        image = image.convert("RGBA")  # Pillow warns if a palette's transparency is dropped in one step
    mode = "L" if channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    pixels = np.atleast_3d(np.array(image.resize(width_height(size), Image.Resampling.BILINEAR)))
    return torch.from_numpy(pixels).permute(2, 0, 1).contiguous().float() / 255


def mask_tensor(mask: np.ndarray, size: Size) -> Tensor:
    image = Image.fromarray(np.ascontiguousarray(mask, np.uint8))
    return torch.from_numpy(np.array(image.resize(width_height(size), Image.Resampling.NEAREST))).bool()


def mask_with_details(mask: np.ndarray, size: Size) -> Tensor:
    """Resize as `mask_tensor` does, but keep each pixel that a small or thin part touches."""
    nearest = mask_tensor(mask, size)
    if mask.shape[0] <= nearest.shape[0] and mask.shape[1] <= nearest.shape[1]:
        return nearest
    touched = covered = mask.astype(bool, copy=False)
    for axis, side in enumerate(nearest.shape):
        edges = np.arange(side + 1) * mask.shape[axis]
        first = edges[:-1] // side
        last = (edges[1:] - 1) // side  # which the next pixel may share
        touched = np.logical_or.reduceat(touched, first, axis) | touched.take(last, axis)
        covered = np.logical_and.reduceat(covered, first, axis) & covered.take(last, axis)
    near_a_body = torch.max_pool2d(torch.from_numpy(covered)[None].float(), 5, 1, 2)[0].bool()
    return nearest | (torch.from_numpy(touched) & ~near_a_body)


def box_tensor(boxes: Boxes, drawn_at: tuple[int, int], size: Size) -> Tensor:
    """Move boxes that were drawn on an image of (width, height) to that image squashed to `size`."""
    sides = width_height(size)
    scale = torch.tensor([side / drawn for side, drawn in zip(sides, drawn_at, strict=True)] * 2)
    scaled = torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4) * scale
    return scaled.clamp(min=0).minimum(torch.tensor(sides * 2))


def box_mask(boxes: Tensor, height: int, width: int) -> Tensor:
    """Draw the union of `boxes`, rounded to pixels. A box thinner than a pixel keeps one."""
    mask = torch.zeros(height, width, dtype=torch.bool)
    for left, top, right, bottom in boxes.reshape(-1, 4).clamp(min=0).tolist():
        if right > left and bottom > top:
            x, y = map(round, (left, top))
            mask[y : max(round(bottom), y + 1), x : max(round(right), x + 1)] = True
    return mask


def tight_box(mask: Tensor) -> Tensor:
    """Return the one box around all of `mask`, as (1, 4); (0, 4) for an empty mask."""
    rows, columns = mask.nonzero(as_tuple=True)
    if not len(rows):
        return torch.zeros(0, 4)
    return torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])[None].float()
