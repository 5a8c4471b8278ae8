import os
import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import xaibook as xb
from xaibook.datasets import wm811k_pickle
from xaibook.datasets.wafers import split_by_lot, wafer_image
from xaibook.datasets.wm811k_pickle import CLASSES, read_columns

PICKLES = Path(__file__).with_name("pickles")
PARTS = ("train", "val", "test")


def plain_table(**columns):
    """With objects in place of Arrow's strings, which the official files predate."""
    table = pd.DataFrame({name: pd.Series(values, dtype=object) for name, values in columns.items()})
    return table.set_axis(pd.Index(list(columns), dtype=object), axis=1)


def write_table(folder, lots=150, **changes):
    """Lots of nine maps, one of each class. The last map of every lot is the same."""
    draws, rows = np.random.default_rng(0), []
    for lot in range(lots):
        for label in CLASSES:
            content = draws.integers(0, 3, 30, np.uint8).tobytes()
            rows.append({"label": label, "height": 5, "width": 6, "map": content, "group": lot})
        rows.append(rows[-1] | {"map": bytes([2] * 30)})
    folder.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).assign(**changes).to_parquet(folder / "maps.parquet")
    return rows


@pytest.mark.parametrize(
    ("source", "place"),
    [("python2-pandas0.19.pkl", "LSWMD.pkl"), ("python3-pandas1.5.pkl", "MIR-WM811K/Python/WM811K.pkl")],
)
def test_both_official_forms_load_and_are_converted_once(tmp_path, monkeypatch, source, place):
    (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(PICKLES / source, tmp_path / place)
    data = xb.load_dataset("wm811k", root=tmp_path, states="three", size=15)
    assert sorted(CLASSES[each.label] for each in data) == ["Edge-Loc", "Near-full", "none", "none"]
    first, twin = (each for each in data if each.label == 0)
    assert twin.id == f"{first.id}-2"
    assert first.image[0, 0, [0, 7, 14]].tolist() == [0, 0.5, 1]

    (copy,) = (tmp_path / "cache").rglob("*.parquet")
    assert list(pd.read_parquet(copy)["group"]) == ["lot1", "lot2", "lot2", "lot3"]
    with monkeypatch.context() as patched:
        patched.delattr(wm811k_pickle, "read_columns")
        assert xb.load_dataset("wm811k", root=tmp_path).ids == data.ids
    copy.write_bytes(copy.read_bytes()[:100])
    assert xb.load_dataset("wm811k", root=tmp_path).ids == data.ids


def test_a_converted_copy_with_any_bit_flipped_is_converted_again(tmp_path):
    expected = (copy := wm811k_pickle.converted(PICKLES / "python3-pandas1.5.pkl")).read_bytes()
    for at in range(0, len(expected), 97):
        copy.write_bytes(expected[:at] + bytes([expected[at] ^ 16]) + expected[at + 1 :])
        assert wm811k_pickle.converted(PICKLES / "python3-pandas1.5.pkl").read_bytes() == expected


@pytest.mark.parametrize("name", ["a[b]*?{c}", 'it\'s "é" 日本 50%20', "label=Loc/group=7", ".hidden/_x"])
def test_any_folder_name_can_hold_the_data(tmp_path, monkeypatch, name):
    for variable in ("XAIBOOK_DATA", "XAIBOOK_CACHE"):
        monkeypatch.setenv(variable, str(tmp_path / name))
    (root := tmp_path / name / "wm811k").mkdir(parents=True)
    shutil.copy(PICKLES / "python3-pandas1.5.pkl", root / "LSWMD.pkl")
    labels = xb.load_dataset("wm811k").labels
    assert sorted(CLASSES[each] for each in labels.values()) == ["Edge-Loc", "Near-full", "none", "none"]
    shutil.copy(wm811k_pickle.converted(root / "LSWMD.pkl"), root / "maps.parquet")
    (root / "LSWMD.pkl").unlink()
    assert xb.load_dataset("wm811k").labels == labels


def test_the_old_pickle_names_a_module_that_pandas_no_longer_has():
    assert b"pandas.indexes.base" in (PICKLES / "python2-pandas0.19.pkl").read_bytes()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_table_of_plain_columns_loads_in_each_protocol(tmp_path, protocol):
    table = plain_table(lot=["a", "b"], map=[np.eye(2), np.eye(3)], size=[1.0, 2.0])
    table.to_pickle(tmp_path / "a.pkl", protocol=protocol)
    columns = read_columns(tmp_path / "a.pkl")
    assert (list(columns["lot"]), list(columns["size"])) == (["a", "b"], [1, 2])
    assert np.array_equal(columns["map"][1], np.eye(3))


def test_a_pickle_cannot_run_code_and_the_refusal_names_the_class(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "LSWMD.pkl").write_bytes(pickle.dumps(plain_table(waferMap=[MakesAFolder()])))
    with pytest.raises(xb.XaibookError, match=rf"{os.name}\.mkdir"):
        xb.load_dataset("wm811k", root=tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ((PICKLES / "python2-pandas0.19.pkl").read_bytes()[:900], "official file"),
        (b"<html>Sign in</html>", "official file"),
        (pickle.dumps([1, 2]), "official file"),
        (pickle.dumps(plain_table(waferMap=[np.eye(2), np.eye(3)])), "no column failureType"),
    ],
    ids=["cut short", "a web page", "a list", "another table"],
)
def test_a_wrong_pickle_is_refused_and_leaves_nothing(tmp_path, content, message):
    (tmp_path / "LSWMD.pkl").write_bytes(content)
    with pytest.raises(xb.XaibookError, match=message):
        xb.load_dataset("wm811k", root=tmp_path)
    assert not list(tmp_path.rglob("*.parquet"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": "Near-Full"}, "'Near-Full' is none of"),
        ({"map": bytes([255] * 30)}, "holds 255"),
        ({"height": 4}, "reshape"),
        ({"group": None}, "no group"),
    ],
)
def test_a_wrong_table_is_refused(tmp_path, change, message):
    write_table(tmp_path, 2, **change)
    with pytest.raises(xb.XaibookError, match=message):
        xb.load_dataset("wm811k", root=tmp_path)


@given(st.integers(3, 212), st.integers(3, 204), st.integers(0, 100))
def test_resizing_takes_the_nearest_die_and_binary_keeps_only_failures(height, width, seed):
    dies = np.random.default_rng(seed).integers(0, 3, (height, width), np.uint8)
    three, binary = (wafer_image(dies, 64, states) for states in ("three", "binary"))
    assert three.shape == (1, 64, 64)
    assert binary.equal((three == 1).float())
    rows, columns = (np.floor(np.arange(63) * ((side - 1) / 63) + 0.5).astype(int) for side in dies.shape)
    assert np.array_equal(2 * three[0, :63, :63], dies[rows][:, columns])


def test_the_fixed_split_shares_no_lot_and_no_twin_with_the_test_part(tmp_path):
    write_table(tmp_path)
    parts = {part: xb.load_dataset("wm811k", root=tmp_path, split=part) for part in PARTS}
    assert min(Counter(parts["test"].all_labels()).values()) >= 22
    # Whole lots: each part has as many of one class as of another, in the published shares.
    assert [Counter(each.all_labels())[0] for each in parts.values()] == [97, 23, 30]
    assert all(
        len({n for k, n in Counter(each.all_labels()).items() if k < 8}) == 1 for each in parts.values()
    )
    contents = {part: {name[:12] for name in each.ids} for part, each in parts.items()}
    assert not contents["test"] & (contents["train"] | contents["val"])


def test_the_authors_split_trains_one_seed_on_anothers_test_maps(tmp_path):
    write_table(tmp_path)
    test = xb.load_dataset("wm811k", root=tmp_path, split="test", split_seed=42).ids
    shared = [
        len(set(test) & set(xb.load_dataset("wm811k", root=tmp_path, split="train", split_seed=seed).ids))
        for seed in (42, 123)
    ]
    assert shared[0] == 0
    assert shared[1] > len(test) / 2


@given(st.lists(st.integers(0, 30), min_size=60, max_size=200), st.integers(0, 1000))
def test_no_lot_is_in_two_parts(lots, seed):
    lots = np.array([*lots, 0, 1, 2, 3])
    parts = split_by_lot(lots, seed)
    assert set(parts) == set(PARTS)
    assert all(len(set(parts[lots == lot])) == 1 for lot in lots)


def test_too_few_maps_of_a_class_are_refused(tmp_path):
    write_table(tmp_path, 20)
    with pytest.raises(xb.XaibookError, match="22 maps of each class"):
        xb.load_dataset("wm811k", root=tmp_path, split="test")


def test_the_real_maps(real_data):
    if not (real_data / "wm811k").is_dir():
        pytest.skip("XAIBOOK_DATA does not hold wm811k")
    counts = Counter(xb.load_dataset("wm811k").all_labels())
    assert counts[CLASSES.index("Donut")] == 555
    assert min(Counter(xb.load_dataset("wm811k", split="test").all_labels()).values()) >= 22


@given(st.sampled_from(CLASSES), st.integers(0, 499))
def test_a_simulated_defect_is_where_its_mask_says(name, number):
    binary, three = (
        xb.load_dataset("simulated_wafers", states=states).read(f"{name}-{number}")
        for states in ("binary", "three")
    )
    assert binary.image.equal((three.image == 1).float())
    assert (CLASSES[binary.label], binary.mask is None) == (name, name == "none")
    failed, on_wafer = binary.image[0], three.image[0] > 0
    if binary.mask is not None:
        assert on_wafer[binary.mask].all()
        assert failed[binary.mask].mean() > 0.25
        on_wafer &= ~binary.mask
    assert not failed[on_wafer].mean() > 0.2


def test_the_simulated_splits_partition_the_wafers():
    parts = [xb.load_dataset("simulated_wafers", split=part, per_class=20).ids for part in PARTS]
    assert list(map(len, parts)) == [13 * 9, 3 * 9, 4 * 9]
    assert sorted(name for ids in parts for name in ids) == sorted(
        xb.load_dataset("simulated_wafers", per_class=20).ids
    )


def write_mvtec(root, category, mode, masks=True):
    for folder in ("train/good", "test/good", "test/cut", *["ground_truth/cut"] * masks):
        (root / category / folder).mkdir(parents=True)
        for number in range(10):
            if "ground_truth" in folder:
                mask = np.zeros((16, 16), np.uint8)
                mask[:8, :4] = 255
                Image.fromarray(mask).save(root / category / folder / f"{number:03}_mask.png")
            else:
                Image.new(mode, (16, 16), "white").save(root / category / folder / f"{number:03}.png")


@pytest.mark.parametrize("between", ["", "mvtec_anomaly_detection"])
def test_mvtec_pools_its_categories_into_good_and_defective(tmp_path, between):
    write_mvtec(tmp_path / between, "leather", "RGB")
    write_mvtec(tmp_path / between, "screw", "L")
    data = xb.load_dataset("mvtec", root=tmp_path, size=8)
    assert Counter((each.label, each.mask is None) for each in data) == {(0, True): 40, (1, False): 20}
    cut = data.read("screw/test/cut/003")
    assert cut.image.equal(torch.ones(3, 8, 8))
    assert cut.mask.sum() == cut.mask[:4, :2].sum() == 8
    parts = [xb.load_dataset("mvtec", root=tmp_path, split=part) for part in (*PARTS, "defective")]
    assert [(len(each), sum(each.all_labels())) for each in parts] == [(42, 14), (9, 3), (9, 3), (20, 20)]


def test_mvtec_holds_out_the_asked_share_of_its_defects(tmp_path):
    for category in ("leather", "screw"):
        write_mvtec(tmp_path, category, "RGB")
    parts = [xb.load_dataset("mvtec", root=tmp_path, split=part, test_share=0.35) for part in PARTS]
    assert [(len(each), sum(each.all_labels())) for each in parts] == [(30, 10), (9, 3), (21, 7)]
    assert len({name for part in parts for name in part.ids}) == 60
    with pytest.raises(xb.XaibookError, match="leaves a split empty"):
        xb.load_dataset("mvtec", root=tmp_path, split="test", test_share=0.9)


def test_beside_unmasked_images_every_masked_one_is_held_out(tmp_path):
    write_mvtec(tmp_path / "data/mvtec", "leather", "RGB")
    write_mvtec(tmp_path / "data/mvtec-unmasked", "hazelnut", "RGB", masks=False)
    parts = [xb.load_dataset("mvtec", split=part, unmasked=True) for part in PARTS]
    assert [sum(each.mask is not None for each in part) for part in parts] == [0, 0, 10]
    assert sum(map(len, parts)) == 60
