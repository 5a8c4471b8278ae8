"""Decoding as little as possible, and the very same samples."""

import threading
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import random_images, small_cnn
from PIL import Image

import xaibook as xb
from xaibook.datasets import imagenet
from xaibook.datasets.sample import Dataset, keeping_resized, shuffled
from xaibook.experiments import classifying
from xaibook.store.snapshots import Snapshots

BOX = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax></bndbox>"


def write_photo(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (20, 24, 3), np.uint8)).save(path)


def write_boxes(path, name):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"<annotation><object><name>{name}</name>{BOX}</object></annotation>")


def counted(images):
    reads, labels = Counter(), {str(at): at % 5 for at in range(len(images))}

    def read(name):
        reads[name] += 1
        return xb.Sample(name, images[int(name)], labels[name])

    return Dataset("", list(labels), read, labels=labels), reads


def eight_bit(count):
    return (random_images(count) * 255).byte().float() / 255


def test_training_decodes_each_image_once_and_learns_the_same_weights(monkeypatch):
    def trained(key):
        (train, reads), (val, val_reads), network = counted(eight_bit(10)), counted(eight_bit(5)), small_cnn()
        classifying.train_classifier(network, train, val, Snapshots(key), 0, "", False, epochs=3, batch=8)
        return network.state_dict(), max((reads | val_reads).values())

    weights, most_reads = trained("kept")
    monkeypatch.setattr(classifying, "keeping_resized", lambda data: data)
    expected, plain_reads = trained("plain")
    assert most_reads == 1 < plain_reads
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)


def test_an_image_is_read_again_if_eight_bits_would_change_it_or_memory_is_full(monkeypatch):
    monkeypatch.setattr("xaibook.datasets.sample.MAX_KEPT_BYTES", 2 * 3 * 16 * 16)
    images = torch.cat([random_images(1), eight_bit(3)])
    data, reads = counted(images)
    data = keeping_resized(data)
    for _ in range(3):
        assert torch.stack([each.image for each in data]).equal(images)
    assert reads == {"0": 3, "1": 1, "2": 1, "3": 3}


def test_threads_read_the_same_samples_in_order_and_pass_on_an_error(tmp_path, monkeypatch):
    for number in range(12):
        write_photo(tmp_path / f"val/n01443537/{number}.png", number)
    data, limit, threads = xb.load_dataset("imagenet", root=tmp_path, size=8), Image.MAX_IMAGE_PIXELS, set()
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    expected, open_image = data.fingerprint(), imagenet.open_image
    monkeypatch.setattr("torch.get_num_threads", lambda: 4)
    monkeypatch.setattr("xaibook.datasets.sample.WORTH_A_THREAD", 0)
    monkeypatch.setattr(
        imagenet, "open_image", lambda path: threads.add(threading.get_ident()) or open_image(path)
    )
    assert data.fingerprint() == expected
    assert len(threads) > 1
    (tmp_path / f"val/n01443537/{data.ids[5]}.png").write_bytes(b"cut")
    with pytest.raises(xb.XaibookError, match="Cannot read"):
        data.loaded()
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    ("name", "split"), [("imagenet", "train"), ("imagenet", "val"), ("imagenette", "val")]
)
def test_a_label_needs_no_photo(tmp_path, monkeypatch, name, split):
    for stem, folder in {"a": "n01443537", "b": "n01440764", "c": "unsorted"}.items():
        write_photo(tmp_path / split / folder / f"{stem}.png")
    write_boxes(tmp_path / ("val" if name == "imagenet" else "val_boxes") / "b.xml", "n01484850")
    data = xb.load_dataset(name, root=tmp_path, split=split)
    expected = {each.id: each.label for each in data}
    monkeypatch.setattr(imagenet, "open_image", None)
    assert {each: data.label(each) for each in data.ids} == expected
    assert expected == {"a": 1, "b": 2 if split == "val" else 0, "c": None}


def test_official_voc_starts_with_its_masks_and_a_partial_copy_keeps_its_order(tmp_path):
    names = [f"2012_{number}" for number in range(12)]
    (tmp_path / "SegmentationClass").mkdir()
    for name in names:
        write_photo(tmp_path / f"JPEGImages/{name}.jpg")
        write_boxes(tmp_path / f"Annotations/{name}.xml", "dog")
    for name in names[:3]:
        Image.new("L", (24, 20), 12).save(tmp_path / f"SegmentationClass/{name}.png")
    data = xb.load_dataset("voc", root=tmp_path, size=8)
    assert [each.mask is not None for each in data] == [True] * 3 + [False] * 9
    assert all(each.boxes is not None for each in data)
    (tmp_path / f"Annotations/{names[0]}.xml").unlink()
    assert xb.load_dataset("voc", root=tmp_path).ids == shuffled(names) != data.ids
