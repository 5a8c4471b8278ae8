"""Labels and class folders become the model's own class numbers, or none."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.datasets import ImageFolder

import xaibook as xb

WHITE = Image.new("L", (2, 2), 255)


def from_table(folder, cells, **options):
    (folder / "in").mkdir(exist_ok=True)
    for index in range(len(cells)):
        WHITE.save(folder / f"in/{index}.png")
    rows = "".join(f"{index}.png;{cell}\n" for index, cell in enumerate(cells))
    (folder / "labels.csv").write_text(f"file;label\n{rows}", "utf-8")
    data = xb.load_dataset(folder / "in", labels=folder / "labels.csv", **options)
    return [data.labels.get(f"{index}.png") for index in range(len(cells))], " ".join(data.notes)


def from_folders(folder, names, **options):
    for name in names:
        (folder / "in" / name).mkdir(parents=True, exist_ok=True)
        WHITE.save(folder / "in" / name / "a.png")
    data = xb.load_dataset(folder / "in", **options)
    return [data.labels.get(f"{name}/a.png") for name in names], " ".join(data.notes)


@settings(derandomize=True, max_examples=30)
@given(
    numbers=st.lists(st.integers(0, 11), min_size=1, max_size=4),
    spelling=st.sampled_from(["{}", "{}.0", "{},00", "{:03}", "{:.18e}", " {} "]),
    gap=st.sampled_from(["-1", "-1.0", "-100", "NA", "#N/A", "nan", "NULL", "None", "?", "<NA>"]),
)
def test_a_gap_never_renumbers_a_class(tmp_path_factory, numbers, spelling, gap):
    cells = [gap, *map(spelling.format, numbers)]
    labels, notes = from_table(tmp_path_factory.mktemp("gap"), cells, classes=12)
    assert labels == [None, *numbers]
    assert "no class to 1 of the images" in notes


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["dog", "NA", "cat", ""], {"classes": 2}, [1, None, 0, None]),
        (["cr\xe8me", "cre\u0300me", "tea"], {"classes": 2}, [0, 0, 1]),
        (["none", "Scratch"], {"classes": 2}, [1, 0]),
        (["EU", "NA"], {"class_names": ["NA", "AS", "EU"]}, [2, 0]),
        (["-1", "1"], {"class_names": ["-1", "1"]}, [0, 1]),
        (["1", "3.0"], {"class_names": [1, 2, 3]}, [0, 2]),
        (["Edge_Ring", "none"], {"class_names": ["none", "edge ring"]}, [1, 0]),
        (["1", "0"], {"class_names": ["dog", "cat"]}, [1, 0]),
        (["tench", "n03888257"], {"class_names": "imagenet"}, [0, 701]),
        (["dog", "cat"], {"class_names": ["LABEL_0", "LABEL_1"]}, [1, 0]),
    ],
)
def test_a_table_of_names(tmp_path, cells, options, expected):
    assert from_table(tmp_path, cells, **options)[0] == expected


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["0", "2", "skip"], {"classes": 3}, "mix class numbers with 'skip'"),
        (["0", "0.5"], {"classes": 2}, "mix class numbers with '0.5'"),
        (["-1", "1"], {"classes": 2}, "-1 may be a class"),
        (["1", "2"], {"classes": 2}, "count from 0 to 1, and one is '2'"),
        (["cat", "Cat", "dog"], {"classes": 3}, "one class or two"),
        (["cat", "dgo"], {"class_names": ["dog", "cat"]}, "such as 'dgo'"),
        (["cat"], {"class_names": ["dog", "cat"], "classes": 3}, "gives 2 classes.* the model has 3"),
        (["cat"], {"class_names": {"dog", "cat"}}, "must be a list"),
        (["cat"], {"class_names": "nowhere.txt"}, "no file"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, cells, options, message):
    with pytest.raises(xb.XaibookError, match=message):
        from_table(tmp_path, cells, **options)


def test_numbered_folders_in_two_orders_need_the_models_names(tmp_path):
    names = list(map(str, range(12)))
    labels, notes = from_folders(tmp_path, names, classes=12)
    assert labels == [None] * 12
    assert "--class-names" in notes
    trained = ImageFolder(tmp_path / "in")
    assert from_folders(tmp_path, names, class_names=trained.classes)[0] == [
        *map(trained.class_to_idx.get, names)
    ]
    for options in ({"class_names": names}, {"class_names": "imagenet"}, {"classes": 13}):
        assert from_folders(tmp_path, names, **options)[0] == list(range(12))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"class_names": "imagenet"}, [701, 0]),
        ({"classes": 1000}, [701, 0]),
        ({"classes": 2}, [0, 1]),
        ({"classes": 10}, [None, None]),
        ({"class_names": ["a", "b", "tench"]}, [None, 2]),
        ({"class_names": [f"kind {index}" for index in range(1000)]}, [None, None]),
    ],
)
def test_imagenets_names_count_only_for_a_model_that_may_be_its(tmp_path, options, expected):
    labels, notes = from_folders(tmp_path, ["parachute", "tench"], **options)
    assert labels == expected
    assert notes


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.txt", "\ufeffdog\r\nbird \r\ncat\r\n\r\n"),
        ("names.csv", '"dog";\n"bird";\n"cat";\n'),
        ("names.json", json.dumps(["dog", "bird", "cat"])),
        ("names.json", json.dumps({"bird": 1, "cat": 2, "dog": 0})),
        ("names.json", json.dumps({"2": "cat", "0": "dog", "1": "bird"})),
    ],
)
def test_class_names_come_from_a_file(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8", newline="")
    assert from_folders(tmp_path, ["cat", "dog"], class_names=tmp_path / name, classes=3)[0] == [2, 0]
