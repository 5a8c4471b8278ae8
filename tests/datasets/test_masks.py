"""Sets of mask images, each drawn from shapes whose pixels are known."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from skimage import data as photos

import xaibook as xb
from xaibook.datasets.images import mask_tensor, mask_with_details

SIDE = 96
Y, X = np.mgrid[:SIDE, :SIDE]
RADIUS = np.hypot(Y - 35, X - 30)
DISC = RADIUS < 16
RING = ~DISC & (RADIUS < 19)
OTHER = np.hypot(Y - 70, X - 70) < 14
CRACK = (Y == 80) & (X < 50)
NOTHING = np.zeros_like(DISC)


def grey(levels):
    return np.asarray(levels, np.uint8)


def painted(background, *regions):
    canvas = np.full((SIDE, SIDE, len(background)), background, np.uint8)
    for region, colour in regions:
        canvas[region] = colour
    return canvas


def paletted(indices, colours):
    image = Image.fromarray(grey(indices))
    image.putpalette([level for index in range(256) for level in colours.get(index, (1, 2, index))])
    return image


def blurred(pixels, sigma=1.0):
    return grey(ndimage.gaussian_filter(np.asarray(pixels, float), sigma, axes=(0, 1)).round())


@pytest.fixture
def read(tmp_path):
    def load(*masks, suffix="png", images=None, **options):
        for folder in ("in", "masks"):
            (tmp_path / folder).mkdir(exist_ok=True)
        for index, mask in enumerate(masks):
            image = np.full((SIDE, SIDE), 200, np.uint8) if images is None else images[index]
            Image.fromarray(image).save(tmp_path / f"in/{index}.png")
            mask = mask if isinstance(mask, Image.Image) else Image.fromarray(mask)
            mask.save(tmp_path / f"masks/{index}.{suffix}")
        data = xb.load_dataset(tmp_path / "in", size=SIDE, masks=tmp_path / "masks", **options)
        return data.only(sorted(data.ids))

    return load


def iou(sample, truth):
    return (sample.mask.numpy() & truth).sum() / (sample.mask.numpy() | truth).sum()


HARD = {
    "black on white": grey(~DISC * 255),
    "black on white in one bit": ~DISC,
    "black on white in 16 bits": ~DISC * np.uint16(65535),
    "red on white": painted((255, 255, 255), (DISC, (255, 0, 0))),
    "black on green": painted((0, 255, 0), (DISC, 0)),
    "viridis": painted((68, 1, 84), (DISC, (253, 231, 37))),
    "a palette that starts with the object": paletted(~DISC, {0: (255, 255, 255), 1: (0, 0, 0)}),
    "a blank palette": paletted(DISC, {0: (0, 0, 0), 1: (0, 0, 0)}),
    "a palette's last entry alone": paletted(DISC * 255, {0: (0, 0, 0), 255: (200, 0, 0)}),
    "black on transparent white": painted((255, 255, 255, 0), (DISC, (0, 0, 0, 255))),
    "half transparent": painted((0, 0, 0, 0), (DISC, (255, 0, 0, 100))),
    "ids from 1": grey(DISC + 1),
    "instances in 16 bits": (DISC * (1 + Y // 3 * 40 + X // 3)).astype(np.uint16),
    "instances in 8 bits": grey(DISC * np.random.default_rng(0).integers(1, 200, (24, 24))[Y // 4, X // 4]),
    "classes spread up to white": grey(DISC * (1 + X % 12 // 4) * 85),
}


@pytest.mark.parametrize("name", HARD)
def test_the_object_is_exact_on_any_background(read, name):
    data = read(HARD[name])
    assert iou(data[0], DISC) == 1
    assert data[0].ignore is None
    assert "the background is" in data.notes[0]


def test_a_blank_mask_on_white_is_empty_and_one_on_black_is_full(read):
    white = np.full((SIDE, SIDE), 255, np.uint8)
    assert not read(grey(~DISC * 255), white)[1].mask.any()
    assert read(grey(DISC * 255), white)[1].mask.all()


TWO = grey(DISC * 85 + OTHER * 255)
SMOOTH = {
    "JPEG": (grey(DISC * 255), "jpg", DISC),
    "JPEG on white": (grey(~DISC * 255), "jpg", DISC),
    "dark JPEG": (painted((0, 0, 0), (DISC, (128, 0, 0))), "jpg", DISC),
    "JPEG of two classes": (TWO, "jpg", DISC | OTHER),
    "JPEG in colours": (painted((255,) * 3, (DISC, (255, 0, 0)), (OTHER, (0, 0, 255))), "jpg", DISC | OTHER),
    "lossy WebP": (grey(DISC * 255), "webp", DISC),
    "smoothed": (blurred(DISC * 255), "png", DISC),
    "smoothed and dark": (blurred(DISC * 128), "png", DISC),
    "smoothed on white": (blurred(painted((255,) * 3, (DISC, (255, 0, 0)))), "png", DISC),
    "smoothed alpha": (blurred(painted((9, 9, 9, 0), (DISC, (9, 9, 9, 255)))), "png", DISC),
    "smoothed classes": (blurred(TWO, 0.6), "png", DISC | OTHER),
    "smoothed in 16 bits": (blurred(DISC * 255) * np.uint16(257), "png", DISC),
    "soft": (grey(255.9 * 0.5 ** (RADIUS / 16) ** 2), "png", DISC),
    "probabilities": ((1 / (1 + np.exp((RADIUS - 16) / 3))).astype(np.float32), "tif", DISC),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smoothed_edge_is_cut_half_way(read, name):
    mask, suffix, truth = SMOOTH[name]
    data = read(mask, suffix=suffix)
    assert iou(data[0], truth) > 0.92
    assert "smoothed or lossy" in data.notes[0]


def test_noise_in_an_empty_soft_mask_is_no_object(read):
    assert not read(blurred(DISC * 255, 2), blurred(OTHER * 9, 3), blurred(OTHER * 255))[1].mask.any()


VOC = {0: (0, 0, 0), 1: (128, 0, 0), 255: (224, 224, 192)}


@pytest.mark.parametrize(
    "store",
    [
        grey,
        lambda ids: paletted(ids, VOC),
        lambda ids: paletted(ids, VOC).convert("RGB"),
        lambda ids: paletted(ids, VOC | {255: (255, 255, 255)}),
        lambda ids: np.where(ids == 255, 65535, ids).astype(np.uint16),
    ],
)
def test_void_is_void_in_every_mask_of_a_set_of_ids(read, store):
    ringed, cracked, bare = read(store(DISC + RING * 255), store(CRACK + OTHER * 255), store(OTHER * 255))
    for sample, mask, ignore in [(ringed, DISC, RING), (cracked, CRACK, OTHER), (bare, NOTHING, OTHER)]:
        assert (sample.mask.numpy() == mask).all()
        assert (sample.ignore.numpy() == ignore).all()


@pytest.mark.parametrize(
    ("masks", "option", "value", "truth"),
    [
        ([TWO], "mask_void", "none", DISC | OTHER),
        ([grey(DISC * 120 + RING * 255)], "mask_void", 255, DISC),
        ([grey(DISC * 255), grey(DISC)], "mask_void", "none", DISC),
        ([grey((X > 20) * 255)], "mask_background", "black", X > 20),
        ([grey((X > 20) * 255)], "mask_background", "255", X <= 20),
        ([painted((0, 0, 0, 255), (DISC, 255), (X > 90, 0))], "mask_background", "black", DISC),
        ([painted((0, 0, 0, 255), (DISC, 255), (X > 90, 0))], "mask_background", "transparent", X <= 90),
        ([painted((9, 9, 200), (X > 47, (200, 0, 0)))], "mask_background", "#c80000", X <= 47),
    ],
)
def test_two_readings_are_refused_until_an_option_settles_them(read, masks, option, value, truth):
    with pytest.raises(xb.XaibookError, match=f"--{option.replace('_', '-')}"):
        read(*masks)
    assert iou(read(*masks, **{option: value})[0], truth) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_background": "blak"}, "must be a grey level"),
        ({"mask_background": "red"}, "hold only 0 and 255"),
        ({"mask_void": 0}, "is the masks' background"),
    ],
)
def test_an_option_that_cannot_hold_is_refused(read, options, message):
    with pytest.raises(xb.XaibookError, match=message):
        read(grey(DISC * 255), **options)


def test_class_ids_do_not_survive_jpeg(read):
    with pytest.raises(xb.XaibookError, match="Save them as PNG"):
        read(grey(DISC * 2), suffix="jpg")


def small(photo):
    return np.asarray(Image.fromarray(photo).resize((SIDE, SIDE)))


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("photo", [photos.astronaut, photos.camera, photos.coffee, photos.coins])
def test_a_photo_is_no_mask(read, photo, suffix):
    with pytest.raises(xb.XaibookError, match="not masks"):
        read(small(photo()), suffix=suffix)


def test_an_image_that_looks_like_a_soft_mask_is_not_its_own(read):
    glow = blurred(DISC * 255, 4)
    with pytest.raises(xb.XaibookError, match="not masks"):
        read(glow, images=[glow])


def test_one_odd_file_among_masks_is_refused_alone(read, monkeypatch):
    data = read(*[grey(DISC * 255)] * 4, small(photos.astronaut()))
    assert iou(data[0], DISC) == 1
    with pytest.raises(xb.XaibookError, match=r"4\.png looks like a photo"):
        data[4]
    monkeypatch.setattr("xaibook.datasets.masks.SURVEYED", 1)
    data = read(*[grey(DISC * 255)] * 2, grey(DISC + RING * 255), *[grey(DISC * 255)] * 2)
    assert "judged from 1 of them" in data.notes[0]
    with pytest.raises(xb.XaibookError, match=r"2\.png holds 1 and 255, unlike most"):
        data[2]


def test_the_mask_is_found_beside_its_photo(read, tmp_path):
    (tmp_path / "masks").mkdir()
    Image.fromarray(DISC).save(tmp_path / "masks/0_mask.gif")
    data = read(small(photos.astronaut()))
    assert iou(data[0], DISC) == 1
    assert "share a mask's name: 1, such as '0.png'" in data.notes[0]


@settings(derandomize=True, max_examples=40)
@given(st.tuples(*[st.integers(40, 300)] * 2), st.tuples(*[st.integers(4, 19)] * 2), st.integers(0, 99))
def test_specks_keep_the_pixels_that_max_pooling_keeps(shape, size, seed):
    specks = np.random.default_rng(seed).random(shape) < 0.002
    pooled = torch.nn.functional.adaptive_max_pool2d(torch.from_numpy(specks)[None].float(), size)[0]
    assert torch.equal(mask_with_details(specks, size), pooled.bool())


def test_a_large_object_does_not_grow_when_it_is_reduced():
    assert torch.equal(mask_with_details(DISC, 20), mask_tensor(DISC, 20))
