"""Boxes and outlines as annotation tools export them, and the images that each belongs to."""

import base64
import io
import json
import math

import globox
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import xaibook as xb

BOX = [[10, 20, 30, 60]]  # (20, 20, 60, 60) on 200 x 100 pixels, squashed to 100 x 100
CORNERS = "file,xmin,ymin,xmax,ymax\n"


def image(path, size=(200, 100), orientation=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.new("L", size, 128).save(path, exif=exif)
    return path.parent


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def load(folder, **options):
    return xb.load_dataset(folder, size=100, **options)


def boxes(data, name="a.png"):
    return data.read(name).boxes.double().round(decimals=3).tolist()


def labelme(*shapes, size=(200, 100)):
    listed = [
        {"label": "thing", "shape_type": kind, "points": points, **dict(*more)}
        for kind, points, *more in shapes
    ]
    return json.dumps({"shapes": listed, "imagePath": "a.png", "imageWidth": size[0], "imageHeight": size[1]})


def cvat(shapes, size=(200, 100)):
    start = f'<image name="a.png" width="{size[0]}" height="{size[1]}">'
    return f"<annotations>{start}{shapes}</image></annotations>"


def voc(*corners, root="<annotation>"):
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*corners)
    return f"{root}<object><name>thing</name><bndbox>{box}</bndbox></object></annotation>"


def coco(images=({"id": 1},), **instance):
    listed = [{"file_name": "a.png", "width": 200, "height": 100} | entry for entry in images]
    return json.dumps({"images": listed, "annotations": [{"image_id": 1} | instance]})


@pytest.fixture
def photos(tmp_path):
    return image(tmp_path / "photos/a.png")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeff\n3 0.2 0.4 0.2 0.4\r\n\r\n"),
        ("a.txt", "3 0,2 0,4 0,2 0,4"),
        ("a.txt", "3 0.2 0.4 0.2 0.4 0.93"),
        ("a.txt", "3 0.1 0.2 0.3 0.2 0.2 0.6"),
        ("a.txt", "3 0.2 0.4 0.2 0.4 0.15 0.3 2 0 0 0"),
        ("a.json", labelme(("rectangle", [[60, 60], [20, 20]]), ("point", [[5, 5]]))),
        ("a.json", labelme(("circle", [[40, 40], [52, 56]]))),
        ("a.json", labelme((None, [[40, 40], [120, 40], [80, 120]]), size=(400, 200))),
        ("a.xml", voc(21, 21, 60, 60, root='<annotation xmlns="urn:voc">')),
        ("a.xml", voc(0.1, 0.2, 0.3, 0.6)),
        ("annotations.xml", cvat('<box label="x" xtl="20" ytl="20" xbr="60" ybr="60"/><tag label="y"/>')),
        ("_annotations.coco.json", coco([{"id": "1"}], bbox=["20", "20", "40", "40"])),
        ("index.json", coco(bbox=[0.1, 0.2, 0.2, 0.4])),
        ("index.json", coco(segmentation=[[20, 20, 60, 20, 40, 60]])),
    ],
    ids=lambda value: value[:24],
)
def test_a_tools_file_beside_the_image_gives_the_box(photos, name, text):
    write(photos / name, text)
    write(photos / "classes.txt", "cat\ndog\n")
    data = load(photos, boxes=photos)
    assert boxes(data) == BOX
    assert not data.skipped
    assert not any("no image" in note for note in data.notes)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(
    xs=st.lists(st.integers(2, 200), min_size=2, max_size=2, unique=True).map(sorted),
    ys=st.lists(st.integers(2, 100), min_size=2, max_size=2, unique=True).map(sorted),
)
def test_what_globox_writes_is_read_back(photos, tmp_path, xs, ys):
    box = globox.BoundingBox(label="0", xmin=xs[0], ymin=ys[0], xmax=xs[1], ymax=ys[1])
    drawn = globox.AnnotationSet([globox.Annotation("a.png", (200, 100), [box])])
    drawn.save_yolo_v5(tmp_path / "yolo")
    drawn.save_labelme(tmp_path / "labelme")
    drawn.save_cvat(tmp_path / "cvat.xml")
    drawn.save_coco(tmp_path / "coco.json", auto_ids=True)
    for name in ("yolo", "labelme", "cvat.xml", "coco.json"):
        assert boxes(load(photos, boxes=tmp_path / name)) == [[xs[0] / 2, ys[0], xs[1] / 2, ys[1]]]


def png(mask):
    Image.fromarray(mask).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    ("name", "text", "area", "centre"),
    [
        ("a.json", labelme(("rectangle", [[20, 10], [60, 30]]), size=(100, 100)), 800, (40, 20)),
        ("a.json", labelme(("circle", [[40, 50], [40, 20]]), size=(100, 100)), math.pi * 900, (40, 50)),
        (
            "a.json",
            labelme(("mask", [[8, 4], [17, 9]], {"mask": png(np.ones((6, 10), bool))}), size=(100, 100)),
            60,
            (13, 7),
        ),
        ("a.txt", "0 0 0 0.9 0 0 0.6", 2700, (30, 20)),
        ("c.xml", cvat('<polygon label="x" points="0,0;90,0;0,60"/>', (100, 100)), 2700, (30, 20)),
        (
            "c.xml",
            cvat('<ellipse label="x" cx="50" cy="40" rx="30" ry="20"/>', (100, 100)),
            math.pi * 600,
            (50, 40),
        ),
        (
            "c.xml",
            cvat('<mask label="x" rle="0,2,2,2,2" left="6" top="2" width="4" height="2"/>', (100, 100)),
            4,
            (7, 3),
        ),
    ],
    ids=lambda value: str(value)[:8],
)
def test_a_shape_has_its_area_and_centre(tmp_path, name, text, area, centre):
    photos = image(tmp_path / "photos/a.png", (100, 100))
    write(photos / name, text)
    mask = load(photos, masks=photos)[0].mask
    assert mask.sum().item() == pytest.approx(area, rel=0.02)
    assert (mask.nonzero().double().mean(0) + 0.5).flip(0).tolist() == pytest.approx(centre, abs=0.3)


def test_cvat_turns_a_box_clockwise(tmp_path):
    text = cvat('<box label="x" xtl="10" ytl="45" xbr="90" ybr="55" rotation="45"/>', (100, 100))
    (sample,) = load(image(tmp_path / "in/a.png", (100, 100)), masks=write(tmp_path / "c.xml", text))
    assert sample.mask[70, 70]
    assert not sample.mask[30, 70]
    assert sample.boxes[0, 2].item() == pytest.approx(50 + 45 / math.sqrt(2))


def test_labelmes_background_is_a_hole_and_lines_are_counted(photos):
    shapes = [
        ("rectangle", [[0, 0], [100, 50]]),
        ("rectangle", [[20, 10], [40, 20]], {"label": "_background_"}),
        ("rectangle", [[180, 0], [200, 10]], {"label": "__ignore__"}),
        ("linestrip", [[0, 0], [190, 90], [0, 90]]),
    ]
    write(photos / "a.json", labelme(*shapes))
    data = load(photos, masks=photos)
    assert (data[0].mask.sum(), data[0].ignore.sum(), boxes(data)) == (2400, 100, [[0, 0, 50, 50]])
    assert any("points, lines" in note for note in data.notes)


def test_boxes_beside_mask_images_leave_them_the_masks(photos, tmp_path):
    write(tmp_path / "masks/a.txt", "0 0.2 0.4 0.2 0.4")
    write(tmp_path / "masks/index.json", coco(bbox=[20, 20, 40, 40]))
    Image.fromarray(np.tri(100, 200, dtype=bool)).save(tmp_path / "masks/a.png")
    assert load(photos, masks=tmp_path / "masks")[0].mask[99, 0]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (CORNERS + "a,.1,.2,.3,.6\na,.5,.5,1.02,.9", {}, [*BOX, [50, 50, 100, 90]]),
        (CORNERS + "a,0,0,1,1\na,0,1,2,2", {}, [[0, 0, 0.5, 1], [0, 1, 1, 2]]),
        (CORNERS + "a,0,0,1,1", {"box_units": "shares"}, [[0, 0, 100, 100]]),
        (CORNERS + "a,10,20,30,60", {"box_units": "percent"}, BOX),
        (CORNERS + "a,20,20,60,60\na,NA,NA,NA,NA\na,0,0,0,0", {}, BOX),
        (CORNERS + "a,20,120,60,160", {"box_format": "yxyx"}, [[60, 20, 80, 60]]),
        ("file,ymin,xmin,ymax,xmax\na,20,120,60,160", {"box_format": "yxyx"}, [[60, 20, 80, 60]]),
        ("file,ymin,xmin,ymax,xmax\na,20,120,60,160", {}, [[60, 20, 80, 60]]),
        ("file,x0,y0,x1,y1\na,20,20,60,60", {}, BOX),
        ("file,x,y,width,height\na,20,20,40,40", {}, BOX),
        ("file,x,y,width,height\n" + "a,180,80,40,40\n" * 3, {}, [[80, 60, 100, 100]] * 3),
        ("file,x,y,w,h\na,0,0,40,40", {}, [[0, 0, 20, 40]]),
        ("file,x,y,w,h\na,180,80,40,40", {}, [[80, 60, 100, 100]]),
        ("file,x,y,w,h\na,40,40,40,40", {"box_format": "cxcywh"}, BOX),
        ("file,x_center,y_center,width,height\na,40,40,40,40", {}, BOX),
        ('image_id,width,height,bbox\na,400,200,"[40, 40, 80, 80]"', {"box_format": "xywh"}, BOX),
        ("file,width,height,xmin,ymin,xmax,ymax\na,400,200,40,40,120,120", {}, BOX),
        ("file,width,height,xmin,ymin,xmax,ymax\na,40,40,20,20,60,60", {}, BOX),
        ("file,width,height,xmin,ymin,xmax,ymax\na,400,300,40,60,120,180", {"box_units": "stretched"}, BOX),
        ("split,file,xmin,ymin,xmax,ymax\ntrain,a,2,2,9,9\nphotos,a,20,20,60,60", {}, BOX),
    ],
)
def test_a_table_is_read_one_way(photos, tmp_path, text, options, expected):
    assert boxes(load(photos, boxes=write(tmp_path / "b.csv", text), **options)) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("b.csv", "file,x,y,w,h\na,40,40,40,40", "--box-format xywh .* --box-format cxcywh"),
        ("b.csv", "file,x,y,width,height\na,180,80,40,40", "--box-format cxcywh"),
        ("b.csv", CORNERS + "a,20,120,60,160", "--box-format yxyx"),
        ("b.csv", CORNERS + "a,0,0,1,1", "--box-units"),
        ("b.csv", CORNERS + "a,.1,.2,.3,.6\na,20,20,60,60", "like shares .* like pixels"),
        ("b.csv", CORNERS + "a,100,50,380,190\n" * 3, "image_width and image_height"),
        ("b.csv", "file,width,height,xmin,ymin,xmax,ymax\na,400,300,40,60,120,180", "--box-units stretched"),
        ("b.csv", CORNERS + "a,1.200,20,1.600,60", "thousands or decimals"),
        ("a.txt", "cat 20 20 40 40", "--box-format"),
        ("a.txt", "0 0.2 0.4 0.2 0.4\n0 0.2 0.4", "a.txt, line 2"),
        ("a.txt", "Car 0 0 -1.5 20 20 60 60 1.8 0.4 1.2 1.8 1.4 8.4 0.01", "is not YOLO"),
        ("a.json", labelme(("rectangle", [[1, 2, 3]])), "LabelMe JSON for a.png .* is malformed"),
        ("a.json", labelme(("rectangle", [[math.inf, 2], [30, 40]])), "infs or NaNs"),
        ("a.xml", '<!DOCTYPE x [<!ENTITY e "thing">]>' + voc(1, 1, 9, 9), "EntitiesForbidden"),
        ("c.xml", '<!DOCTYPE x [<!ENTITY e "thing">]>' + cvat(""), "EntitiesForbidden"),
        ("c.xml", '<annotations><track id="0"/></annotations>', "CVAT for images"),
        ("b.json", coco([{"id": 1}, {"id": 1, "file_name": "b.png"}]), "two images have the id"),
        ("b.json", coco([{"id": 1}, {"id": 2}]), "twice"),
        ("b.json", coco(bbox=["left", 1, 2, 3]), "malformed"),
        ("b.json", coco(bbox=[120, 50, 190, 90]), "--box-format xyxy"),
    ],
    ids=lambda value: value[:24],
)
def test_two_readings_or_none_are_refused(photos, tmp_path, name, text, message):
    with pytest.raises(xb.XaibookError, match=message):
        load(photos, boxes=write(tmp_path / name, text))


def test_percentages_and_keypoints_are_not_taken_for_pixels_and_polygons(tmp_path):
    photos = image(tmp_path / "images/a.png", (640, 480))
    with pytest.raises(xb.XaibookError, match="--box-units percent"):
        load(photos, boxes=write(tmp_path / "b.csv", CORNERS + "a,10.5,20,95,60\n" * 10))
    write(tmp_path / "data.yaml", "kpt_shape: [1, 2]")
    with pytest.raises(xb.XaibookError, match="keypoints"):
        load(photos, boxes=write(tmp_path / "labels/a.txt", "0 .5 .5 .2 .2 .45 .55").parent)


@pytest.mark.parametrize(
    ("side", "orientation", "read"), [(64, 1, True), (100, 1, False), (200, 1, False), (64, 6, False)]
)
def test_a_square_file_was_squashed_unless_a_crop_or_a_turn_explains_it(tmp_path, side, orientation, read):
    photos = image(tmp_path / "in/a.png", (side, side), orientation)
    drawn = write(tmp_path / "a.json", labelme(("rectangle", [[20, 20], [60, 60]])))
    if not read:
        with pytest.raises(xb.XaibookError, match="--box-units stretched"):
            load(photos, masks=drawn)
    data = load(photos, masks=drawn, box_units=None if read else "stretched")
    assert boxes(data) == BOX
    assert data[0].mask.sum() == data[0].mask[20:60, 10:30].sum() == 800
    assert any("stretched" in note for note in data.notes)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_one_photo_shows_that_the_set_was_drawn_on_stored_pixels(tmp_path, orientation):
    photos = image(tmp_path / "in/b.jpg", orientation=6)
    stored = Image.new("L", (100, 100))
    stored.paste(255, (10, 20, 40, 30))
    stored.getexif()[0x112] = orientation
    stored.save(photos / "a.png", exif=stored.getexif())
    write(photos / "a.json", labelme(("rectangle", [[10, 20], [40, 30]]), size=(100, 100)))
    write(photos / "b.json", labelme(("rectangle", [[10, 20], [40, 30]])))
    data = load(photos, masks=photos)
    upright = ImageOps.exif_transpose(stored)
    assert boxes(data) == [list(upright.getbbox())]
    assert torch.equal(data.read("a.png").mask, torch.from_numpy(np.array(upright) > 0))


def test_boxes_that_fit_only_the_stored_pixels_turn_with_the_photo(tmp_path):
    photos = image(tmp_path / "in/a.jpg", orientation=6)
    data = load(photos, boxes=write(tmp_path / "b.csv", CORNERS + "a,120,10,180,30"))
    assert boxes(data, "a.jpg") == [[70, 60, 90, 90]]


def test_one_damaged_file_costs_only_its_image(photos):
    image(photos / "b.png")
    write(photos / "a.json", labelme(("rectangle", [[20, 20], [60, 60]])))
    write(photos / "b.json", '{"version": "5')
    data = load(photos, boxes=photos)
    assert boxes(data) == BOX
    with pytest.raises(xb.XaibookError, match=r"b\.png .* is malformed"):
        data.read("b.png")


@pytest.mark.parametrize(
    ("stored", "ours", "others"),
    [
        ("val/a.png", "val/a.png", ["train/a.png"]),
        ("val/a.png", "a.png", ["train/a.png"]),
        ("val/a.png", "images/a.png", ["crack/a.png"]),
        ("val/cat/a.png", "val/cat/a.png", ["train/cat/a.png", "val/dog/a.png"]),
        ("val/cat/a.png", "D:\\old\\val\\cat\\a.png", ["D:\\old\\train\\cat\\a.png"]),
        ("val/images/a.png", "../val/images/a.png", ["train/images/a.png", "test_2/images/a.png"]),
        ("images/val/a.png", "labels/val/a", ["labels/train/a"]),
        ("pets/cat/a.png", "/content/drive/cat/a.png", ["farm/cat/a.png"]),
    ],
)
def test_an_entry_for_another_folder_never_matches(tmp_path, stored, ours, others):
    folder = image(tmp_path / stored)
    image(tmp_path / "farm/cat/a.png")
    root = folder.parent if folder.name == "cat" else folder
    table = CORNERS + "".join(f"{name},1,1,9,9\n" for name in others)
    with pytest.raises(xb.XaibookError, match="is for another folder"):
        load(root, boxes=write(tmp_path / "b.csv", table))
    (sample,) = load(root, boxes=write(tmp_path / "b.csv", f"{table}{ours},20,20,60,60"))
    assert sample.boxes.tolist() == BOX


def test_a_yolo_data_sets_root_serves_each_split(tmp_path):
    for split, x in (("train", 0.7), ("valid", 0.2)):
        image(tmp_path / split / "images/a.png")
        write(tmp_path / split / "labels/a.txt", f"0 {x} 0.4 0.2 0.4")
    assert boxes(load(tmp_path / "valid/images", boxes=tmp_path)) == BOX
    assert boxes(load(tmp_path / "train/images", boxes=tmp_path)) == [[60, 20, 80, 60]]


def test_spaces_around_a_name_are_no_part_of_it(photos, tmp_path):
    images = [{"id": 1, "file_name": " a.png ", "width": 200, "height": 100}]
    listed = {"images": images, "annotations": [{"image_id": 1, "category_id": 1, "bbox": [20, 20, 40, 40]}]}
    assert boxes(load(photos, boxes=write(tmp_path / "coco.json", json.dumps(listed)))) == BOX


def test_a_shape_of_an_unknown_type_is_refused_and_not_left_out(photos):
    write(photos / "a.json", labelme(("Rectangle ", [[20, 20], [60, 60]])))
    with pytest.raises(xb.XaibookError, match="shape_type is 'Rectangle '"):
        load(photos, boxes=photos)
