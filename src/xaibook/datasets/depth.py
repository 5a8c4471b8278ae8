"""A user's images at any depth and with any bands: which stored value is white, decided once for the set."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from xaibook.datasets.images import (
    Size,
    check_pixels,
    image_tensor,
    open_header,
    open_image,
    spread,
    width_height,
)
from xaibook.errors import InputError, describe

SURVEYED = 200  # images: any other that contradicts them is refused when it is read
_FULL_RANGE = {"8-bit": 255, "16-bit": 65535}
_DARK = 1 / 16  # of white: 12 bits among 16
_OVERSHOOT = 0.05  # of white, which bicubic resizing leaves in floats
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PILLOWS_GREYS = ("bool", "uint8", "uint16", "int16", "int32", "float32")


@dataclass(frozen=True)
class Stored:
    """What a file's header says of its pixels."""

    kind: str  # "8-bit", "16-bit", "floating-point", or "integer" for those with no customary range
    has_alpha: bool = False
    reader: str = "pillow"  # which reduces deep colours to 8 bits, and knows no band but colours and alpha


def _kind(dtype: np.dtype) -> str:
    customary = {"bool": "8-bit", "uint8": "8-bit", "uint16": "16-bit"}
    return customary.get(dtype.name, "floating-point" if dtype.kind == "f" else "integer")


def _stored(path: Path) -> Stored:
    with suppress(Exception):  # `open_image` says what is wrong with the file
        if not path.is_file():
            return Stored("8-bit")
        with path.open("rb") as file:
            start = file.read(26)
        if start.startswith(_TIFF):
            with tifffile.TiffFile(path) as tiff:
                return _stored_tiff(tiff.pages.first)
        with open_header(path) as image:
            if image.format == "PNG" and start[24] == 16:
                return Stored("16-bit", "A" in image.mode, "opencv" if start[25] else "pillow")
            kind = {"I": "16-bit", "F": "floating-point"}.get(image.mode, "8-bit")  # as a PGM file has them
            return Stored(kind, image.has_transparency_data)
    return Stored("8-bit")


def _stored_tiff(page: tifffile.TiffPage) -> Stored:
    dtype = np.dtype(page.dtype)
    has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] != tifffile.EXTRASAMPLE.UNSPECIFIED
    if page.samplesperpixel == 1:
        is_plain = dtype.name in _PILLOWS_GREYS
    else:
        is_cmyk = page.photometric == tifffile.PHOTOMETRIC.SEPARATED
        is_plain = is_cmyk or (dtype == np.uint8 and (has_alpha or not page.extrasamples))
    return Stored(_kind(dtype), has_alpha, "pillow" if is_plain else "tifffile")


def _decode(path: Path, stored: Stored) -> list[Image.Image]:
    """Return the upright image, or if Pillow has no mode for it, each of its bands as floats."""
    if stored.reader == "pillow":
        return [open_image(path, upright=True)]
    try:
        pixels, orientation = _read_tiff(path) if stored.reader == "tifffile" else _read_png(path)
    except InputError:
        raise
    except Exception as error:  # each decoder has its own errors for a damaged file
        raise InputError(f"Cannot read {path.name} ({describe(error)}). Replace or remove it.") from error
    bands = [Image.fromarray(band.astype(np.float32)) for band in np.moveaxis(np.atleast_3d(pixels), 2, 0)]
    for band in bands:
        band.getexif()[ExifTags.Base.Orientation] = band.info["orientation"] = orientation
        ImageOps.exif_transpose(band, in_place=True)
    return bands


def _read_png(path: Path) -> tuple[np.ndarray, int]:
    image = open_image(path)  # first, for its limit on pixels and its errors
    return _read_with_opencv(path), image.getexif().get(ExifTags.Base.Orientation, 1)


def _read_with_opencv(path: Path) -> np.ndarray:
    import cv2  # slow to import

    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("it is damaged")
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


def _read_tiff(path: Path) -> tuple[np.ndarray, int]:
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        check_pixels(path.name, page.imagewidth, page.imagelength)
        if page.samplesperpixel > 4:
            raise InputError(
                f"{path.name} has {page.samplesperpixel} bands, and 4 is the most. Pass Samples."
            )
        orientation = int(page.tags.valueof("Orientation", 1))
        if page.compression in tifffile.TIFF.DECOMPRESSORS and page.predictor in tifffile.TIFF.UNPREDICTORS:
            pixels = page.asarray()
            return np.moveaxis(pixels, 0, 2) if page.axes == "SYX" else pixels, orientation
        if page.photometric == tifffile.PHOTOMETRIC.RGB and page.axes == "YXS" and page.bitspersample > 8:
            return _read_with_opencv(path), 1  # OpenCV turns a TIFF itself
    raise InputError(f"The compression of {path.name} needs another package: pip install imagecodecs.")


def _values(bands: Sequence[Image.Image], stored: Stored) -> list[np.ndarray]:
    """List the stored values of each band, with any alpha last."""
    if stored.reader == "pillow" and stored.kind == "8-bit":
        bands = bands[0].convert("RGBA" if stored.has_alpha or bands[0].mode == "P" else "RGB").split()
        bands = bands[: 3 + stored.has_alpha]
    return [np.asarray(band) for band in bands]


@dataclass(frozen=True)
class Depth:
    """The stored value that is white, by kind of file, and what to tell the user of it."""

    whites: dict[str, float]
    notes: list[str]

    def read(self, path: Path, size: Size, channels: int) -> tuple[Tensor, Image.Image]:
        """Return the model's input, and an upright image of the file's size, to place annotations by."""
        stored = _stored(path)
        bands = _decode(path, stored)
        image = bands[0]
        white = self.whites.get(stored.kind, _FULL_RANGE.get(stored.kind))
        if white is None:
            raise InputError(
                f"{path.name} holds {stored.kind} values, unlike most images. Save it as they are."
            )
        is_customary = white == _FULL_RANGE.get(stored.kind)
        if is_customary and stored.reader == "pillow" and channels != 4 and image.mode != "I":
            return image_tensor(image, size, channels), image
        values = _chosen(_values(bands, stored), stored, channels, path)
        whites = [white] * len(values)
        if channels == 4 and stored.has_alpha and stored.kind in _FULL_RANGE and values[3].max() > white:
            whites[3] = _FULL_RANGE[stored.kind]  # a mask or true alpha, beside colours of fewer bits
        resized = []
        for band, top in zip(values, whites, strict=True):
            _check_range(band, top, stored, path)
            # One band at a time, since Pillow would multiply the colours by a fourth.
            plain = Image.fromarray(
                band if top == 255 and band.dtype == np.uint8 else band.astype(np.float32)
            )
            resized.append(np.asarray(plain.resize(width_height(size), Image.Resampling.BILINEAR), "f") / top)
        pixels = torch.from_numpy(np.stack(resized)).clamp(0, 1)
        if channels == 1 and len(pixels) == 3:
            pixels = torch.tensordot(torch.tensor([[0.299, 0.587, 0.114]]), pixels, 1).clamp(
                0, 1
            )  # as Pillow
        return pixels.expand(channels, -1, -1).contiguous(), image


def _chosen(values: list[np.ndarray], stored: Stored, channels: int, path: Path) -> list[np.ndarray]:
    if channels == 4:
        if len(values) != 4:
            raise InputError(
                f"The model takes 4 channels, and {path.name} has no fourth. Give RGBA or four-band files."
            )
        return values
    values = values[: len(values) - stored.has_alpha]
    if len(values) not in (1, 3):
        raise InputError(
            f"{path.name} has {len(values)} bands, none of them alpha, and the model takes {channels}. Save "
            "only the bands that it was trained on."
        )
    return values


def _check_range(band: np.ndarray, white: float, stored: Stored, path: Path) -> None:
    low = float(band.min())
    top = float(band.max())
    if not np.isfinite([low, top]).all():
        raise InputError(f"{path.name} holds NaN or infinite values. Fill them in as the training did.")
    slack = white * _OVERSHOOT if stored.kind == "floating-point" else 0
    if low < -slack:
        raise InputError(
            f"{path.name} holds values down to {low:g}, and black is 0. Save it scaled as the model was "
            "trained, from 0 to 1, and give any normalisation with --mean and --std."
        )
    if top > white + slack:
        raise InputError(f"{path.name} holds values up to {top:g}, and white is {white:g}. Give --white.")


def survey(files: Sequence[Path], channels: int, white: float | None) -> Depth:
    """Decide which value is white. A set with a bright 8-bit image needs only that one decoded."""
    tops: dict[str, list[float]] = {}
    highlights: dict[str, float] = {}  # the brightest, but for a few hot pixels
    alpha = None  # a file whose alpha is not flat
    settled: set[Stored] = set()
    for path in spread(files, SURVEYED):
        if (stored := _stored(path)) in settled:
            continue
        try:
            values = _values(_decode(path, stored), stored)
        except InputError:  # it is reported when it is read
            continue
        if stored.has_alpha and np.ptp(values.pop()) and channels != 4:
            alpha = alpha or path
        values = [np.nan_to_num(band, posinf=0, neginf=0) for band in values]
        tops.setdefault(stored.kind, []).append(max(float(band.max()) for band in values))
        highlight = max(np.percentile(band.ravel()[:: 1 + band.size // 10**5], 99.9) for band in values)
        highlights[stored.kind] = max(float(highlight), highlights.get(stored.kind, 0))
        if stored.kind in _FULL_RANGE and highlight > _FULL_RANGE[stored.kind] / 4:
            settled.add(stored)
    depth = Depth({}, [])
    for kind in sorted(tops):
        if white is not None and (kind != "8-bit" or len(tops) == 1):
            depth.whites[kind] = white
            continue
        depth.whites[kind] = _white(kind, tops[kind])
        if kind not in _FULL_RANGE:
            depth.notes.append(
                f"In the {kind} images, white is taken as {depth.whites[kind]:g}. See --white."
            )
        elif highlights[kind] <= _FULL_RANGE[kind] * (_DARK if kind == "8-bit" else 1 / 4):
            depth.notes.append(
                f"The {kind} images are dark: nearly all values are at most {highlights[kind]:.0f}, and "
                f"white is {_FULL_RANGE[kind]}. If the model was trained with another white, give --white."
            )
    if alpha:
        depth.notes.append(f"Alpha is dropped, as most training code drops it, in {alpha.name} for one.")
    return depth


def _white(kind: str, tops: Sequence[float]) -> float:
    top = max(tops)
    if full := _FULL_RANGE.get(kind):
        if 0 < top <= full * _DARK:
            likely = top if top < 15 else 2 ** int(top).bit_length() - 1
            raise InputError(
                f"The {kind} images have no value above {top:g}, and would be read as nearly black. Give "
                f"--white the value that the model was trained to see as 1: perhaps {likely:g}, or {full} if "
                "it saw them this dark."
            )
        return full
    if kind == "floating-point" and (_DARK < top <= 1 + _OVERSHOOT or not top):
        return 1
    if 127 < top <= 255 * (1 + _OVERSHOOT):
        if any(0 < other <= 1 + _OVERSHOOT for other in tops):
            raise InputError(
                f"Some of the {kind} images run from 0 to 1 and others from 0 to 255. Save them on one "
                "scale, or give --white 255 if the first are meant to be nearly black."
            )
        return 255
    raise InputError(
        f"The {kind} images hold values up to {top:g}, which does not show their range. Give --white the "
        "value that the model was trained to see as 1."
    )
