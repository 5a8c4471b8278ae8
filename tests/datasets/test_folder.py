"""A reader's files as they really come: each gives what the clean one gives, or says why it cannot."""

import json
import struct
import subprocess
import sys
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as rle

import xaibook as xb

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)
GREY = PIXELS[..., 0]
OBJECT = np.zeros((16, 32), bool)
OBJECT[4:12, 8:16] = True
BOX = [[4.0, 4.0, 8.0, 12.0]]  # the object, once the image is squashed to 16 pixels
XML = (
    "<annotation><size><width>32</width><height>16</height></size><object><name>thing</name><bndbox>"
    "<xmin>9</xmin><ymin>5</ymin><xmax>16</xmax><ymax>12</ymax></bndbox></object></annotation>"
)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load(folder, **options):
    return xb.load_dataset(folder, size=16, **options)


def orientation(number):
    exif = Image.Exif()
    exif[0x112] = number
    return exif


def paletted(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(colours)
    return image


@pytest.fixture
def photos(tmp_path):
    return save(tmp_path / "photos/a.png", PIXELS).parent


def is_the_object(mask):
    return torch.equal(mask, torch.from_numpy(OBJECT[:, ::2].copy()))


@pytest.mark.parametrize(
    ("name", "image", "options", "clean"),
    [
        ("grey.png", GREY, {}, GREY),
        ("deep.png", GREY.astype(np.uint16) * 257, {}, GREY),
        ("deep.tif", GREY.astype(np.uint16) * 257, {}, GREY),
        ("ink.TIFF", Image.fromarray(PIXELS).convert("CMYK"), {}, PIXELS),
        ("palette.png", paletted(255 - GREY, np.arange(256)[::-1].repeat(3).tolist()), {}, GREY),
        ("alpha.png", np.dstack([PIXELS, np.full_like(GREY, 255)]), {}, PIXELS),
        ("my photo é 猫.BMP", PIXELS, {}, PIXELS),
        ("a.webp", PIXELS, {"lossless": True}, PIXELS),
        ("misnamed.jpg", PIXELS, {"format": "PNG"}, PIXELS),
        ("turned.png", np.rot90(PIXELS), {"exif": orientation(6)}, PIXELS),
        ("turned.tif", np.rot90(PIXELS), {"exif": orientation(6)}, PIXELS),
        ("turned.webp", np.rot90(PIXELS, 3), {"exif": orientation(8), "lossless": True}, PIXELS),
        ("mirrored.png", PIXELS[:, ::-1], {"exif": orientation(2)}, PIXELS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_image_reads_as_its_clean_twin(tmp_path, name, image, options, clean):
    save(tmp_path / "clean/a.png", np.dstack([clean] * 3) if clean.ndim == 2 else clean)
    (sample,) = load(save(tmp_path / "real" / name, image, **options).parent)
    assert sample.id == name
    assert torch.equal(sample.image, load(tmp_path / "clean")[0].image)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_turned_jpeg_is_upright(tmp_path, mode):
    stored = Image.fromarray(np.rot90(OBJECT)).convert("RGB").convert(mode)
    (sample,) = load(save(tmp_path / "in/a.JPG", stored, exif=orientation(6), quality=95).parent)
    assert is_the_object(sample.image[0] > 0.5)


def test_clutter_is_listed_and_makes_no_class(tmp_path):
    for name in ("cat/a.png", "dog/b.png", "dog/more/c.png", ".ipynb_checkpoints/a.png"):
        save(tmp_path / "in" / name, PIXELS)
    clutter = [".DS_Store", "cat/._a.png", "cat/Thumbs.db", "notes.txt"]
    for name in [*clutter, "__MACOSX/._cat.png"]:
        write(tmp_path / "in" / name, "x")
    data = load(tmp_path / "in")
    assert {each.id: each.label for each in data} == {"cat/a.png": 0, "dog/b.png": 1}
    assert set(data.skipped) == {*clutter, "__MACOSX", ".ipynb_checkpoints", "dog/more/"}


def test_what_is_skipped_is_counted(photos):
    for name in ("b.gif", "c.GIF", "d.heic", ".hidden", "a.jfif", "cat/old/1.png", "cat/old/2.png"):
        write(photos / name, "x")
    notes = " ".join(load(photos).notes)
    for count in ("(2 .gif, 1 .heic): 3", "images in them: 2", "system files: 1", "2 of the images share"):
        assert count in notes


def test_annotations_fit_a_size_that_is_not_square(photos, tmp_path):
    masks = save(tmp_path / "masks/a.png", OBJECT).parent
    (sample,) = xb.load_dataset(photos, size=(8, 32), masks=masks, boxes=write(tmp_path / "xml/a.xml", XML))
    assert sample.image.shape == (3, 8, 32)
    assert (sample.mask.numpy() == OBJECT[::2]).all()
    assert sample.boxes.tolist() == [[8, 2, 16, 6]]


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("a.png", OBJECT),
        ("a.png", OBJECT.astype(np.uint8)),
        ("A.PNG", OBJECT.astype(np.uint8) * 255),
        ("a_mask.png", OBJECT.astype(np.uint16) * 300),
        ("a.png", paletted(OBJECT, [0, 0, 0, 128, 0, 0])),
        ("a.png", paletted(OBJECT, [68, 1, 84, 253, 231, 37])),
        ("a.png", (OBJECT[..., None] * [0, 0, 90]).astype(np.uint8)),
        ("a.png", np.dstack([OBJECT * 255] * 3 + [np.full_like(GREY, 255)]).astype(np.uint8)),
        ("a.png", np.dstack([PIXELS, OBJECT * 255]).astype(np.uint8)),
        ("a.png", OBJECT.repeat(3, 0).repeat(3, 1)),
        ("a.png", OBJECT[::2, ::2]),
        ("a.jpg", OBJECT.astype(np.uint8) * 255),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mask_marks_the_same_object_in_any_form(photos, tmp_path, name, mask):
    assert is_the_object(load(photos, masks=save(tmp_path / "masks" / name, mask).parent)[0].mask)


def test_vocs_border_is_neither_object_nor_background(photos, tmp_path):
    ids = OBJECT.astype(np.uint8) * 15
    ids[:, 16:18] = 255
    (sample,) = load(photos, masks=save(tmp_path / "masks/a.png", ids).parent)
    assert is_the_object(sample.mask)
    assert sample.ignore.nonzero()[:, 1].unique().tolist() == [8]


def test_a_mask_of_another_shape_is_refused(photos, tmp_path):
    with pytest.raises(xb.XaibookError, match="not the shape of its image"):
        load(photos, masks=save(tmp_path / "masks/a.png", OBJECT.T).parent)[0]


def test_masks_may_be_missing_but_not_all_of_them(photos, tmp_path):
    save(photos / "b.png", PIXELS)
    data = load(photos, masks=save(photos / "masks/b.png", OBJECT).parent)
    assert {each.id: each.mask is None for each in data} == {"a.png": True, "b.png": False}
    assert "leave out 1 of the images, such as 'a.png'" in data.notes[0]
    with pytest.raises(xb.XaibookError, match="None of the masks"):
        load(photos, masks=save(tmp_path / "other/c.png", OBJECT).parent)


@pytest.mark.parametrize(
    ("number", "store"),
    [(5, np.transpose), (6, np.rot90), (7, lambda x: np.rot90(x, 2).T), (8, lambda x: np.rot90(x, 3))],
)
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_what_was_drawn_on_the_stored_pixels_turns_with_the_photo(tmp_path, number, store, suffix):
    upright = np.roll(OBJECT, -2, 0)
    stored = store(upright).astype(np.uint8) * 255
    save(tmp_path / f"in/a.{suffix}", stored, exif=orientation(number))
    rows, columns = stored.nonzero()
    box = [int(x) for x in (columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1)]
    photo = {"id": 1, "file_name": "a", "width": 16, "height": 32}
    index = json.dumps({"images": [photo], "annotations": [{"image_id": 1, "bbox": box}]})
    masks = save(tmp_path / "masks/a.png", stored).parent
    (sample,) = load(tmp_path / "in", masks=masks, boxes=write(tmp_path / "boxes.json", index))
    assert torch.equal(sample.mask, sample.image[0] > 0.5)
    assert sample.boxes.tolist() == [[4, 2, 8, 10]]


def coco(path, segmentation, **photo):
    photo = {"id": 7, "file_name": "images/a.png", "width": 32, "height": 16} | photo
    objects = [{"image_id": 7, "bbox": [8, 4, 8, 8], "segmentation": segmentation}]
    return write(path, json.dumps({"images": [photo], "annotations": objects}))


def test_cocos_outlines_and_runs(photos, tmp_path):
    runs = rle.encode(np.asfortranarray(OBJECT, np.uint8))
    for segmentation in ([[8, 4, 16, 4, 16, 12, 8, 12]], runs | {"counts": runs["counts"].decode()}):
        (sample,) = load(photos, masks=coco(tmp_path / "index.json", segmentation))
        assert is_the_object(sample.mask)
        assert sample.boxes.tolist() == BOX


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("xml/a.xml", XML),
        ("b.csv", "file,xmin,ymin,xmax,ymax\na.png,8,4,16,12\n"),
        ("b.csv", "\ufeffMy boxes\r\n\r\nFileName;X Min;Y Min;X Max;Y Max\r\n;;;;\r\nA.PNG;8,0;4;16;12\r\n"),
        ("b.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\nC:\\photos\\a.png,32,16,cat,8,4,16,12"),
        ("b.tsv", "image\tleft\ttop\tw\th\na\t8\t4\t8\t8\n".encode("utf-16")),
        ("b.csv", "file|x1|y1|x2|y2\na.png|0.25|0.25|0.5|0.75\n"),
    ],
)
def test_a_box_is_the_same_in_any_file(photos, tmp_path, name, content):
    write(tmp_path / name, content)
    assert load(photos, boxes=tmp_path / name.partition("/")[0])[0].boxes.tolist() == BOX


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("boxes", "file,xmin,ymin,xmax,ymax\n\na.png,16,4,8,12", "line 3: .* is not a box"),
        ("boxes", "file,xmin,ymin,xmax,ymax\na.png,8,4,nan,12", "is not a box"),
        ("boxes", "file,xmin,ymin,xmax,ymax\na.png,80,40,160,120", "No box in t.csv lies on this image"),
        ("boxes", "file;xmin;ymin;xmax;ymax\na.png;1,200;4;1,600;12", "thousands or decimals"),
        ("boxes", "a.png,8,4,16,12", "no header"),
        ("labels", "file,label\na.png,1\na.png,2", "line 3: .* Keep one label"),
        ("labels", "file,label\na.png,1\nA,2", "both 'a.png' and 'A'"),
        ("labels", "file,label\na.png,cat", "cannot be matched to the model's 5 classes"),
        ("labels", "file,label\na.png,5", "cannot be matched"),
        ("labels", "file,label\nb.png,1", "None of the labels"),
        ("labels", "", "no header"),
    ],
)
def test_a_table_that_cannot_be_followed_names_the_cause(photos, tmp_path, kind, content, message):
    with pytest.raises(xb.XaibookError, match=message):
        load(photos, classes=5, **{kind: write(tmp_path / "t.csv", content)})[0]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    labels=st.lists(st.integers(0, 9), min_size=3, max_size=3),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    title=st.sampled_from(["", "Labels, March; final"]),
    case=st.sampled_from([str, str.upper, str.title]),
    order=st.sampled_from([1, -1]),
)
def test_labels_survive_how_a_table_was_saved(
    tmp_path, labels, separator, encoding, ending, title, case, order
):
    names = ["a, b.png", "café.png", "c.1.png"]
    stored = [unicodedata.normalize("NFD", name) for name in names]  # as macOS has them
    for name in stored:
        save(tmp_path / "in" / name, PIXELS)
    rows = [("file", "label"), *((f'"{name}"', str(x)) for name, x in zip(names, labels, strict=True))]
    text = ending.join([title, *(case(separator.join(row[::order])) for row in rows)])
    data = load(tmp_path / "in", labels=write(tmp_path / "labels.csv", text.encode(encoding)), classes=10)
    assert [data.read(name).label for name in stored] == labels


def test_one_name_in_two_class_folders_needs_its_folder(tmp_path):
    for folder in ("cat", "dog"):
        save(tmp_path / "in" / folder / "1.png", PIXELS)
    data = load(tmp_path / "in", masks=save(tmp_path / "masks/dog/1.png", OBJECT).parents[1])
    assert [each.id for each in data if each.mask is not None] == ["dog/1.png"]
    with pytest.raises(xb.XaibookError, match="Put its class folder before its name"):
        load(tmp_path / "in", masks=save(tmp_path / "flat/1.png", OBJECT).parent)


@pytest.mark.parametrize(
    ("folders", "classes", "expected"),
    [
        (["1", "2"], 2, [0, 1]),  # as ImageFolder numbered them in training
        (["10", "2"], 2, [None, None]),
        (["10", "2"], 11, [10, 2]),
        (["Tench", "n01443537"], 1000, [0, 1]),
        (["bad", "good"], 3, [None, None]),
    ],
)
def test_class_folders_become_the_models_numbers_or_none(tmp_path, folders, classes, expected):
    for folder in folders:
        save(tmp_path / "in" / folder / "a.png", PIXELS)
    data = load(tmp_path / "in", classes=classes)
    assert [data.read(f"{folder}/a.png").label for folder in folders] == expected
    assert ("--class-names" in data.notes[-1]) == (None in expected)


def vast_png(path):
    """A small file whose header promises 2.5 billion pixels."""
    data = save(path, PIXELS).read_bytes()
    header = b"IHDR" + struct.pack(">II", 50_000, 50_000) + data[24:29]
    return write(path, data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def sparse(path, megabytes):
    with write(path, "").open("wb") as file:
        file.truncate(megabytes * 10**6)
    return path


CAPPED = """
import json, resource, sys, psutil
import xaibook as xb, xaibook.datasets.folder
cap = psutil.Process().memory_info().vms + 150 * 10**6
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for options in json.loads(sys.argv[1]):
    try:
        print(xb.load_dataset(**options)[0].id)
    except xb.XaibookError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_what_is_past_a_limit_is_refused_in_little_memory(photos, tmp_path):
    cases = [
        ({}, "a.png"),
        ({"name": vast_png(tmp_path / "vast/a.png").parent}, "limit is 250 million"),
        ({"masks": tmp_path / "vast"}, "limit is 250 million"),
        ({"masks": sparse(tmp_path / "large.json", 1001)}, "is 1,000 MB"),
        ({"masks": coco(tmp_path / "wide.json", [[0, 0, 9, 0, 9, 9]], width=10**9)}, "limit is 250 million"),
        ({"masks": coco(tmp_path / "long.json", [[0, 0, 4e8, 0, 9, 9]])}, "outline is longer"),
        ({"masks": coco(tmp_path / "runs.json", {"size": [10**5] * 2, "counts": [1]})}, "mask's size"),
        ({"labels": sparse(tmp_path / "large.csv", 201)}, "is 200 MB"),
        ({"boxes": tmp_path / "large.csv"}, "is 200 MB"),
        ({"boxes": sparse(tmp_path / "xml/a.xml", 11).parent}, "is 10 MB"),
    ]
    listed = json.dumps([{"name": photos} | options for options, _ in cases], default=str)
    done = subprocess.run([sys.executable, "-c", CAPPED, listed], capture_output=True, text=True, check=True)
    for line, (_, message) in zip(done.stdout.splitlines(), cases, strict=True):
        assert message in line
