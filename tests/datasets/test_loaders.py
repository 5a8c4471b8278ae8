"""Each loader on a few files in its official layout."""

import json
from collections import Counter
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import xaibook as xb
from xaibook.datasets.annotations import read_solution_csv
from xaibook.datasets.coco_voc import class_map
from xaibook.datasets.images import box_mask, mask_tensor, tight_box
from xaibook.report import class_name

TENCH, GOLDFISH = "n01440764", "n01443537"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def photo(width=8, height=8, mode="RGB"):
    return Image.new("RGB", (width, height), (255, 255, 255)).convert(mode)


def box_xml(name, box, inside=""):
    corners = "".join(f"<{k}>{v}</{k}>" for k, v in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    return f"<name>{name}</name>{inside}<bndbox>{corners}</bndbox>"


def annotation(*objects, size=""):
    return f"<annotation>{size}{''.join(f'<object>{each}</object>' for each in objects)}</annotation>"


@pytest.mark.parametrize("boxes_in", ["ILSVRC/Annotations/CLS-LOC/val", "val", "csv"])
@pytest.mark.parametrize("place", ["ILSVRC/Data/CLS-LOC/val", f"val/{GOLDFISH}", "."])
def test_imagenet(tmp_path, place, boxes_in):
    write(tmp_path / place / "val_1.JPEG", photo(16, 8, "CMYK"))
    write(tmp_path / place / "._val_1.JPEG", "clutter")
    if boxes_in == "csv":
        rows = f"ImageId,PredictionString\nval_1,{GOLDFISH} 0 0 7 3 {GOLDFISH} 8 4 15 7 \n"
        write(tmp_path / "LOC_val_solution.csv", rows)
    else:
        objects = box_xml(GOLDFISH, (0, 0, 7, 3)), box_xml(GOLDFISH, (8, 4, 15, 7))
        write(tmp_path / boxes_in / "val_1.xml", annotation(*objects))
    (sample,) = xb.load_dataset("imagenet", root=tmp_path, size=4)
    assert (sample.id, sample.label, sample.mask) == ("val_1", 1, None)
    assert sample.boxes.tolist() == [[0, 0, 2, 2], [2, 2, 4, 4]]
    assert torch.equal(sample.image, torch.ones(3, 4, 4))


def test_boxes_follow_a_resized_copy(tmp_path):
    write(tmp_path / "val" / "a.JPEG", photo())
    size = "<size><width>80</width><height>40</height></size>"
    write(tmp_path / "val" / "a.xml", annotation(box_xml(TENCH, (0, 0, 39, 39)), size=size))
    assert xb.load_dataset("imagenet", root=tmp_path, size=8)[0].boxes.tolist() == [[0, 0, 4, 8]]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffImageId,PredictionString\r\na,n1 1 2 3 4\r\n".encode(),
        b'Boxes\n\n"imageid";"prediction string"\n;\n"a";"n1 1 2 3 4"\n',
        "PredictionString\tImageId\nn1 1 2 3 4\ta\n".encode("utf-16"),
    ],
)
def test_the_solution_file_as_spreadsheets_save_it(tmp_path, content):
    found = read_solution_csv(write(tmp_path / "solution.csv", content))
    assert {name: each.boxes for name, each in found.items()} == {"a": [[1, 2, 4, 5]]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("LOC_val_solution.csv", "ImageId,PredictionString\na,n1 1 2 3\n", "line 2"),
        ("LOC_val_solution.csv", "ImageId,PredictionString\n,n1 1 2 3 4\n", "line 2"),
        ("LOC_val_solution.csv", "a,b\n", "no header"),
        ("val/a.xml", "<annotation><object>", "Cannot read a.xml"),
        ("val/a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>', "Cannot read a.xml"),
        ("val/a.xml", annotation(box_xml("dog", (0, 0, 1, 1))), "not an ImageNet-1k class"),
        ("val/a.JPEG", "no image", "Cannot read a.JPEG"),
    ],
)
def test_damaged_files_are_named(tmp_path, name, content, message):
    write(tmp_path / "val" / "a.JPEG", photo())
    write(tmp_path / name, content)
    with pytest.raises(xb.XaibookError, match=message):
        xb.load_dataset("imagenet", root=tmp_path)[0]


@pytest.mark.parametrize("photos_in", [f"imagenet_s/ImageNetS919/validation/{GOLDFISH}", "imagenet/val"])
def test_imagenet_s_id_1000_is_no_part_of_the_object_or_its_box(tmp_path, photos_in):
    colours = np.zeros((8, 8, 3), np.uint8)
    colours[1:3, 2:5] = (0, 1, 0)  # id 256, which is 0 in eight bits
    colours[6:, 6:] = (232, 3, 0)
    masks = tmp_path / "data/imagenet_s/ImageNetS919/validation-segmentation"
    write(masks / GOLDFISH / "a.png", Image.fromarray(colours))
    write(tmp_path / "data" / photos_in / "a.JPEG", photo(16, 16))
    (sample,) = xb.load_dataset("imagenet_s", size=8)
    assert (sample.label, sample.mask.sum(), sample.ignore.sum()) == (1, 6, 4)
    assert sample.boxes.tolist() == [[2, 1, 5, 3]]


def test_imagenette_has_imagenet_labels(tmp_path):
    write(tmp_path / "imagenette2-320/train/n03888257/a.JPEG", photo(mode="L"))
    write(tmp_path / "imagenette2-320/val/n02102040/b.JPEG", photo())
    assert [each.label for each in xb.load_dataset("imagenette", root=tmp_path)] == [217]
    assert [each.label for each in xb.load_dataset("imagenette", root=tmp_path, split="train")] == [701]


def test_a_voc_palette_is_read_as_indices(tmp_path):
    indices = np.zeros((8, 8), np.uint8)
    indices[:4, :4], indices[4], indices[7, 7] = 15, 255, 12
    mask = Image.fromarray(indices, "P")
    mask.putpalette([(37 * i) % 256 for i in range(768)])
    root = tmp_path / "VOCdevkit/VOC2012"
    write(root / "SegmentationClass/a.png", mask)
    write(root / "JPEGImages/a.jpg", photo())
    hand = f"<part>{box_xml('hand', (8, 8, 8, 8))}</part>"
    write(root / "Annotations/a.xml", annotation(box_xml("person", (1, 1, 4, 4), hand)))
    (sample,) = xb.load_dataset("voc", root=tmp_path, size=16)

    person = sample.about(982)
    assert torch.equal(person.mask, torch.from_numpy(np.kron(indices == 15, np.ones((2, 2), bool))))
    assert person.boxes.tolist() == [[0, 0, 8, 8]]
    assert (sample.about(162).mask.sum(), sample.mask.sum(), sample.about(0).mask) == (4, 68, None)
    peak_on_void = 9.0 * person.ignore + person.mask
    assert xb.score("ebpg", peak_on_void[None], masks=[person.mask], ignore=[person.ignore]).item() == 1

    write(root / "SegmentationClass/a.png", mask.convert("RGB"))
    with pytest.raises(xb.XaibookError, match="colours, not class indices"):
        xb.load_dataset("voc", root=tmp_path)[0]


def test_imagenet75_takes_12_and_28_photos_of_a_class_from_its_two_sources(tmp_path):
    frog, golf_ball = "n01644373", "n03445777"
    for wnid, count in {frog: 45, golf_ball: 14, GOLDFISH: 14}.items():
        for number in range(count):
            write(tmp_path / f"duts/DUTS-TR/DUTS-TR-Image/{wnid}_{number}.jpg", photo())
            write(tmp_path / f"duts/DUTS-TR/DUTS-TR-Mask/{wnid}_{number}.png", photo(mode="L"))
    with pytest.raises(xb.XaibookError, match="data get imagenet75"):
        xb.load_dataset("imagenet75", root=tmp_path / "imagenet75")
    for split, wnid, number in product(["train", "val"], [TENCH, golf_ball], range(13)):
        write(tmp_path / f"imagenette/{split}/{wnid}/{split}{wnid}{number}.JPEG", photo())
    train, val = (
        xb.load_dataset("imagenet75", root=tmp_path / "imagenet75", split=x) for x in ("train", "val")
    )
    assert Counter(val.all_labels()) == {0: 12, 31: 12, 574: 12}
    assert Counter(sample.label for sample in train) == {0: 13, 31: 28, 574: 2}
    assert not set(train.ids) & set(val.ids)


def test_coco_open_has_only_the_photos_that_may_be_altered_and_sold_and_credits_them(tmp_path):
    shared = {"width": 8, "height": 8, "flickr_url": "http://farm9.staticflickr.com/80/123_9c41_z.jpg"}
    images = [{"id": i, "file_name": f"{i}.jpg", "license": i} | shared for i in range(1, 9)]
    index = {"images": images, "categories": [], "annotations": []}
    write(tmp_path / "coco/annotations/instances_val2017.json", json.dumps(index))
    write(tmp_path / "coco/val2017/4.jpg", photo())
    data = xb.load_dataset("coco_open", root=tmp_path / "coco_open")
    assert sorted(data.ids) == ["4", "5", "7", "8"]
    assert data.credits["5"] == "flickr.com/photo.gne?id=123 (CC BY-SA 2.0)"
    assert data.read("4").image.shape == (3, 224, 224)


def test_coco_polygons_crowds_and_empty_photos(tmp_path):
    square = {
        "category_id": 18,
        "segmentation": [[0, 0, 4, 0, 4, 4, 0, 4], [1, 1, 2, 2]],
        "bbox": [0, 0, 4, 4],
    }
    last_column = {
        "category_id": 1,
        "segmentation": {"size": [8, 8], "counts": [56, 8]},
        "bbox": [7, 0, 1, 8],
    }
    index = {
        "images": [{"id": i, "file_name": f"00{i}.jpg", "width": 8, "height": 8} for i in (1, 2)],
        "categories": [{"id": 1, "name": "person"}, {"id": 18, "name": "dog"}],
        "annotations": [each | {"image_id": 1} for each in (square, last_column)],
    }
    write(tmp_path / "annotations/instances_val2017.json", json.dumps(index))
    for i in (1, 2):
        write(tmp_path / f"val2017/00{i}.jpg", photo())
    data = xb.load_dataset("coco", root=tmp_path, size=8)
    dog, crowd = data.read("001").about(162), data.read("001").about(981)
    assert (dog.mask[:4, :4].all(), dog.mask.sum(), dog.boxes.tolist()) == (True, 16, [[0, 0, 4, 4]])
    assert (crowd.mask[:, 7].all(), crowd.mask.sum()) == (True, 8)
    assert (data.read("002").mask, data.read("002").present_classes()) == (None, [])


def test_a_folder_of_images(tmp_path):
    write(tmp_path / "b/deep.PNG", Image.fromarray(np.full((4, 4), 128 * 257, np.uint16)))
    sideways = Image.fromarray(np.uint8([[255, 255], [0, 0]]))
    sideways.getexif()[0x0112] = 3
    (tmp_path / "a é").mkdir()
    sideways.save(tmp_path / "a é/turned.png", exif=sideways.getexif())
    write(tmp_path / ".hidden/x.png", photo())
    data = xb.load_dataset(tmp_path, size=2)
    assert {each.id: each.label for each in data} == {"a é/turned.png": 0, "b/deep.PNG": 1}
    assert data.read("b/deep.PNG").image.mean().item() == pytest.approx(128 / 255)
    assert data.read("a é/turned.png").image[0].tolist() == [[0, 0], [1, 1]]


def test_the_order_mixes_the_classes_and_survives_new_files(tmp_path):
    for i in range(20):
        write(tmp_path / f"{i // 10}/{i}.png", photo())
    data = xb.load_dataset(tmp_path, size=2)
    assert {each.label for each in data[:10]} == {0, 1}
    write(tmp_path / "0/new.png", photo())
    assert [name for name in xb.load_dataset(tmp_path).ids if "new" not in name] == data.ids


def test_packaged_scenes_have_their_masks_inside_their_boxes():
    for scene in xb.load_dataset("scenes"):
        assert scene.present_classes()
        for category in scene.categories:
            assert box_mask(category.boxes, 224, 224)[category.mask].float().mean() > 0.95


def test_missing_and_misspelt_data(tmp_path):
    with pytest.raises(xb.XaibookError, match="xaibook data get coco"):
        xb.load_dataset("coco")
    with pytest.raises(xb.XaibookError, match="Did you mean 'imagenet'"):
        xb.load_dataset("imagnet")
    with pytest.raises(xb.XaibookError, match="No images in"):
        xb.load_dataset(tmp_path)


def test_the_class_map():
    groups = set(class_map().values())
    assert sum(map(len, groups)) == len({index for group in groups for index in group})
    assert [class_name(index) for index in class_map()["zebra"] + class_map()["sofa"]] == [
        "zebra",
        "studio couch",
    ]
    assert [class_name(class_map()["dog"][end]) for end in (0, -1)] == ["Chihuahua", "Mexican hairless"]


@given(arrays(bool, (7, 9)).filter(np.any))
def test_a_tight_box_holds_its_mask_and_touches_it_on_every_side(pixels):
    mask = torch.from_numpy(pixels)
    left, top, right, bottom = map(int, tight_box(mask)[0])
    inside = mask[top:bottom, left:right]
    assert inside.sum() == mask.sum()
    assert all(side.any() for side in (inside[0], inside[-1], inside[:, 0], inside[:, -1]))
    assert box_mask(tight_box(mask), 7, 9).sum() == inside.numel()


@given(arrays(bool, (5, 5)), st.integers(1, 4))
def test_masks_are_resized_by_nearest_neighbour(pixels, factor):
    assert (mask_tensor(pixels, 5 * factor).numpy() == np.kron(pixels, np.ones((factor, factor), bool))).all()


def test_real_imagenet_xml_and_csv_agree(real_data, tmp_path):
    if not (real_data / "imagenet/LOC_val_solution.csv").exists():
        pytest.skip("this copy of ImageNet has no CSV")
    (tmp_path / "val").symlink_to(real_data / "imagenet/ILSVRC/Data/CLS-LOC/val")
    (tmp_path / "LOC_val_solution.csv").symlink_to(real_data / "imagenet/LOC_val_solution.csv")
    for one, other in zip(
        xb.load_dataset("imagenet")[:30], xb.load_dataset("imagenet", root=tmp_path)[:30], strict=True
    ):
        assert (one.label, one.boxes.tolist()) == (other.label, other.boxes.tolist())
