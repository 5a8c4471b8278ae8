"""DUTS on a few files in its official layout, and on the real photos where they are on hand."""

import numpy as np
import pytest
from PIL import Image

import xaibook as xb
from xaibook.datasets.catalog import count_on_hand

DRAKE, DRAKE_LABEL = "ILSVRC2012_val_00000744", 97
OTHERS = ["ILSVRC2012_val_00000810", "ILSVRC2012_val_00001092"]


def write_pair(root, folder, name, mask=None):
    for kind in ("Image", "Mask"):
        (root / folder / f"{folder}-{kind}").mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (16, 8), "white").save(root / folder / f"{folder}-Image" / f"{name}.jpg")
    (mask or Image.new("L", (16, 8), 255)).save(root / folder / f"{folder}-Mask" / f"{name}.png")


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_grey_edge_is_cut_at_half_and_the_mask_is_squashed_with_its_photo(tmp_path, mode):
    levels = np.zeros((8, 16), np.uint8)
    levels[:6, :12] = 127
    levels[1:3, 4:10] = 128
    write_pair(tmp_path, "DUTS-TR", DRAKE, Image.fromarray(levels).convert(mode))
    (sample,) = xb.load_dataset("duts", root=tmp_path, size=8)
    assert (sample.id, sample.label, sample.image.shape) == (DRAKE, DRAKE_LABEL, (3, 8, 8))
    assert sample.mask.sum() == 6
    assert sample.boxes.tolist() == [[2, 1, 5, 3]]


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("val", {DRAKE: DRAKE_LABEL}),
        ("train", {"n01443537_42": 1}),
        ("test", {"ILSVRC2012_test_00000003": None}),
    ],
)
def test_each_split_takes_its_own_photos(tmp_path, split, expected):
    unlabelled = ["ILSVRC2012_val_00000001", "ILSVRC2012_test_00000004", "n00007846_1"]
    for name in [DRAKE, "n01443537_42", *unlabelled]:
        write_pair(tmp_path, "DUTS-TR", name)
    for name in ["ILSVRC2012_test_00000003", "ILSVRC2013_test_00000003", "sun_aaaa"]:
        write_pair(tmp_path, "DUTS-TE", name)
    dataset = xb.load_dataset("duts", root=tmp_path, split=split)
    assert {sample.id: sample.label for sample in dataset} == expected
    assert {name: dataset.label(name) for name in dataset.ids} == expected


def test_a_photo_without_its_mask_is_left_out_and_the_others_keep_their_order(tmp_path):
    for name in [DRAKE, *OTHERS]:
        write_pair(tmp_path, "DUTS-TR", name)
    order = xb.load_dataset("duts", root=tmp_path).ids
    (tmp_path / "DUTS-TR/DUTS-TR-Mask" / f"{order[1]}.png").unlink()
    assert xb.load_dataset("duts", root=tmp_path).ids == [order[0], order[2]]


def test_missing_data_names_the_command():
    with pytest.raises(xb.XaibookError, match="xaibook data get duts"):
        xb.load_dataset("duts")


def test_the_real_validation_photos(real_data):
    if not count_on_hand("duts"):
        pytest.skip("XAIBOOK_DATA does not hold duts")
    samples = list(xb.load_dataset("duts"))
    assert (len(samples), len({sample.label for sample in samples})) == (252, 146)
    assert np.mean([sample.mask.float().mean() for sample in samples]) == pytest.approx(0.21, abs=0.01)
    imagenet = xb.load_dataset("imagenet")
    shared = [sample for sample in samples if sample.id in set(imagenet.ids)]
    assert [sample.label for sample in shared] == [imagenet.label(sample.id) for sample in shared]
