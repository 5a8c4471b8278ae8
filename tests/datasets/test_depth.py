"""Images of any depth and bands come out as the values that were stored, over white."""

import cv2
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, features

import xaibook as xb

BANDS = np.random.default_rng(0).integers(0, 256, (12, 20, 4), np.uint8)
RGB = BANDS[..., :3]
GREY = BANDS[..., 0]


def with_opencv(path, pixels):  # its TIFF files are compressed by LZW
    cv2.imwrite(str(path), pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if pixels.ndim == 3 else pixels)


def as_tiff(path, pixels, **options):
    tifffile.imwrite(path, pixels, photometric="rgb" if pixels.ndim == 3 else None, **options)


def as_gdal_does(path, pixels):
    tifffile.imwrite(path, np.moveaxis(pixels, 2, 0), photometric="minisblack", planarconfig="separate")


def with_near_infrared(path, pixels):
    as_tiff(path, pixels, extrasamples=["unspecified"])


def turned(path, pixels):
    as_tiff(path, np.rot90(pixels), extratags=[(274, "H", 1, 6)])


def load(folder, **options):
    return xb.load_dataset(folder, size=(12, 20), **options)


def assert_shows(sample, levels):
    expected = torch.from_numpy(np.atleast_3d(levels) / 255).permute(2, 0, 1).float()
    torch.testing.assert_close(sample.image, expected.expand_as(sample.image), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("name", "write", "pixels"),
    [
        ("a.png", with_opencv, RGB * np.uint16(257)),
        ("a.tif", with_opencv, RGB * np.uint16(257)),
        ("a.pgm", with_opencv, GREY * np.uint16(257)),
        ("a.tif", as_tiff, RGB / np.float32(255)),
        ("a.tif", as_tiff, RGB.astype(np.float32)),
        ("a.tif", as_tiff, GREY / 255),
        ("a.tif", as_tiff, GREY.astype(np.float32)),
        ("a.tif", as_tiff, GREY.astype(np.int32)),
        ("a.tif", as_gdal_does, RGB),
        ("a.tif", turned, RGB / np.float32(255)),
    ],
)
def test_a_customary_range_needs_no_option(tmp_path, name, write, pixels):
    write(tmp_path / name, pixels)
    data = load(tmp_path)
    assert_shows(data[0], RGB if pixels.ndim == 3 else GREY)
    assert bool(data.notes) == (pixels.dtype.kind != "u")


@pytest.mark.parametrize(
    ("name", "write", "levels", "step"),
    [
        ("a.png", with_opencv, GREY, np.uint16(16)),
        ("a.png", with_opencv, RGB, np.uint16(16)),
        ("a.tif", as_tiff, RGB, np.uint16(1)),
        ("a.tif", as_tiff, GREY, np.int16(100)),
        ("a.tif", as_tiff, GREY, np.float32(0.125)),
    ],
)
def test_an_unknown_range_is_refused_until_white_is_given(tmp_path, name, write, levels, step):
    write(tmp_path / name, levels * step)
    with pytest.raises(xb.XaibookError, match="--white"):
        load(tmp_path)
    assert_shows(load(tmp_path, white=255 * float(step))[0], levels)


def test_a_wafer_map_is_scaled_as_the_user_says(tmp_path):
    with_opencv(tmp_path / "a.png", GREY % 3)
    with pytest.raises(xb.XaibookError, match=r"nearly black.*perhaps 2, or 255"):
        load(tmp_path)
    assert_shows(load(tmp_path, white=2, channels=1)[0], GREY % 3 * 127.5)
    assert_shows(load(tmp_path, white=255)[0], GREY % 3)
    with pytest.raises(xb.XaibookError, match="values up to 2, and white is 1"):
        load(tmp_path, white=1)[0]


def test_white_is_decided_for_the_set(tmp_path):
    as_tiff(tmp_path / "night.tif", (GREY // 8).astype(np.float32))
    as_tiff(tmp_path / "day.tif", GREY.astype(np.float32))
    assert_shows(load(tmp_path).read("night.tif"), GREY // 8)
    as_tiff(tmp_path / "shares.tif", GREY / np.float32(255))
    with pytest.raises(xb.XaibookError, match="others from 0 to 255"):
        load(tmp_path)


def test_fourteen_bits_are_remarked_on(tmp_path):
    with_opencv(tmp_path / "a.png", GREY * np.uint16(64))
    assert "16-bit images are dark" in load(tmp_path).notes[0]


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-2, "down to -2")])
def test_values_that_are_no_brightness_are_refused(tmp_path, value, message):
    as_tiff(tmp_path / "a.tif", np.where(GREY < 9, value, GREY / 255))
    with pytest.raises(xb.XaibookError, match=message):
        load(tmp_path)[0]


@settings(derandomize=True, max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    form=st.sampled_from(
        [("png", with_opencv), ("tif", as_tiff), ("tif", as_gdal_does), ("tif", with_near_infrared)]
    ),
    step=st.sampled_from([np.uint8(1), np.uint16(257)]),
    size=st.tuples(st.integers(2, 30), st.integers(2, 30)),
)
def test_each_of_four_bands_is_resized_by_itself(tmp_path_factory, form, step, size):
    folder = tmp_path_factory.mktemp("bands")
    form[1](folder / f"a.{form[0]}", BANDS * step)
    stored = torch.from_numpy(BANDS).permute(2, 0, 1)[None] / 255
    expected = torch.nn.functional.interpolate(stored, size, mode="bilinear", antialias=True)[0]
    image = xb.load_dataset(folder, size=size, channels=4)[0].image
    torch.testing.assert_close(image, expected, atol=1.01 / 255, rtol=0)


def test_no_channel_is_invented_or_dropped_in_silence(tmp_path):
    with_opencv(tmp_path / "rgb.png", RGB)
    with_opencv(tmp_path / "rgba.png", BANDS)
    with_near_infrared(tmp_path / "four.tif", BANDS)
    with pytest.raises(xb.XaibookError, match="has no fourth"):
        load(tmp_path, channels=4).read("rgb.png")
    with pytest.raises(xb.XaibookError, match="4 bands, none of them alpha"):
        load(tmp_path).read("four.tif")
    assert "Alpha is dropped" in load(tmp_path).notes[0]


def test_a_misnamed_file_is_read_or_its_format_is_named(tmp_path):
    (tmp_path / "scan.png").write_bytes(bytes(128) + b"DICM")
    (tmp_path / "phone.jpg").write_bytes(b"\0\0\0\x18ftypheic" + bytes(99))
    for name, kind in {"scan.png": "DICOM", "phone.jpg": "HEIC"}.items():
        with pytest.raises(xb.XaibookError, match=f"in {kind} format"):
            load(tmp_path).read(name)
    if "avif" in features.get_supported_modules():
        Image.new("RGB", (20, 12), "white").save(tmp_path / "web.jpg", "AVIF")
        assert load(tmp_path).read("web.jpg").image.min() > 0.98


@pytest.mark.parametrize("size", [0, 10**5, (8,), (8, -1), "8", (8.5, 8)])
def test_a_size_that_is_none_is_refused(tmp_path, size):
    with_opencv(tmp_path / "a.png", RGB)
    with pytest.raises(xb.XaibookError, match="size"):
        xb.load_dataset(tmp_path, size=size)
