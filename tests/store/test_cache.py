from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import corner_mask, recording, samples, small_cnn, small_vit
from PIL import Image

import xaibook as xb
from xaibook.experiments.audit import compute
from xaibook.experiments.plan import make_plan
from xaibook.explainers.catalog import METHODS
from xaibook.metrics.catalog import METRICS
from xaibook.models.model import Model
from xaibook.seeding import fingerprint
from xaibook.store.row_cache import RowCache
from xaibook.store.snapshots import Snapshots


def counted(network=None, name="net", methods="saliency", metrics="ebpg", data=None, **options):
    """The table, and how many inputs went through the network to make it."""
    network = network or small_vit()
    with recording(network) as seen:
        models = {name: network} if name else network
        return xb.audit(models, methods, metrics, data or samples(2), progress=False, **options), sum(
            map(len, seen)
        )


def test_a_second_run_computes_nothing_and_a_larger_n_only_the_new_samples():
    methods = ["saliency", "rollout"]
    first, passes = counted(methods=methods, data=samples(4), n=2)
    again, none = counted(methods=methods, data=samples(4), n=2)
    pd.testing.assert_frame_equal(again, first)
    assert (none, counted(methods=methods, data=samples(4))[1]) == (0, passes)


@pytest.mark.parametrize(
    "change",
    [
        {"network": small_vit(depth=2)},
        {"seed": 1},
        {"targets": "label"},
        {"metrics": [("ebpg", {"scale": "minmax"})]},
        {"data": [replace(each, image=each.image.flip(2)) for each in samples(2)]},
        {"data": [replace(each, mask=~corner_mask()) for each in samples(2)]},
        {"precision": "bf16"},
        {"cache": False},
    ],
)
def test_whatever_changes_a_result_is_in_the_key(change):
    _, passes = counted()
    assert counted(**change)[1] >= passes > 0


@pytest.mark.parametrize(("catalog", "name"), [(METHODS, "saliency"), (METRICS, "ebpg")])
def test_a_new_version_is_computed_again(monkeypatch, catalog, name):
    counted()
    monkeypatch.setitem(catalog, name, replace(catalog[name], version=99))
    assert counted()[1] > 0


def test_a_default_spelt_out_is_the_same_row():
    counted()
    assert counted(metrics=("ebpg", {"region": "auto"}))[1] == 0


def test_modules_and_functions_are_cached_only_under_a_given_name(tmp_path):
    def red(model, images, targets):
        return images[:, 0]

    def green(model, images, targets):
        return images[:, 1]

    counted(name=None)
    counted(methods=red)
    assert not (tmp_path / "cache").exists()
    assert [counted(methods={"mine": each})[1] > 0 for each in (red, red, green)] == [True, False, True]


def test_one_altered_weight_is_another_model():
    counted(network := small_vit())
    network.head.bias.data[0] += 1e-6
    assert counted(network)[1] > 0


def test_a_time_is_kept_only_for_the_machine_that_took_it(monkeypatch):
    counted(metrics=["seconds", "ebpg"])
    assert counted(metrics="seconds")[1] == 0
    monkeypatch.setattr("xaibook.experiments.worker.hardware", lambda device: "another")
    assert (counted(metrics="ebpg")[1], counted(metrics="seconds")[1]) == (0, 4)


def test_all_of_a_slow_maps_rows_are_kept_before_the_next_begins(monkeypatch, tmp_path):
    kept = []

    def slow(model, images, targets):
        kept.append(
            sum(file.count for file in RowCache(tmp_path / "cache", model.fingerprint()).files.values())
        )
        return images

    monkeypatch.setattr("xaibook.experiments.audit.time", Mock(perf_counter=lambda: 60 * len(kept)))
    counted(methods={"slow": slow}, metrics=["ebpg", "pointing_game", "sparseness"], data=samples(3))
    assert kept == [0, 3, 6]


def test_an_interrupted_audit_keeps_the_rows_that_it_finished():
    def interrupting(maps):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        counted(metrics=["ebpg", interrupting], data=samples(1))
    assert counted(data=samples(1))[1] == 0


def test_rows_go_to_the_cache_folder_that_is_given(tmp_path):
    plan = make_plan({"net": small_vit()}, "saliency", "ebpg", samples(2))
    first, again = (compute(plan, cache=tmp_path / "given", progress=False) for _ in range(2))
    assert [row["source"] for row in first + again] == ["worker", "worker", "cache", "cache"]
    assert [path.name for path in tmp_path.iterdir()] == ["given"]


def test_a_failure_is_tried_again():
    outcomes = iter([None, samples(1)[0].image[None]])

    def flaky(model, images, targets):
        return next(outcomes)

    statuses = [counted(methods={"flaky": flaky}, data=samples(1))[0]["status"].item() for _ in range(2)]
    assert statuses == ["failed", "ok"]


def test_a_truncated_file_is_computed_again(tmp_path):
    expected, passes = counted(batch_size=1)
    path, _ = (tmp_path / "cache").rglob("*.parquet")
    path.write_bytes(path.read_bytes()[:200])
    table, redone = counted(batch_size=1)
    pd.testing.assert_frame_equal(table, expected)
    assert redone == passes / 2


def test_a_cache_that_cannot_be_written_loses_no_result(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="XAIBOOK_CACHE"):
        assert counted()[0]["status"].tolist() == ["ok", "ok"]


def test_a_cache_that_cannot_be_written_warns_once(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.warns(UserWarning, match="XAIBOOK_CACHE") as caught:
        counted(data=samples(3), batch_size=1)
    assert len(caught) == 1
    options = {"methods": "saliency", "metrics": "ebpg", "progress": False}
    report = xb.audit_report(Model(small_cnn(), "named"), samples(3), **options)
    assert sum("Cannot write" in note for note in report.notes) == 1


def with_hole(value):
    """Two of these have one repr, which shows only an array's edges."""
    array = np.ones((64, 64), np.uint8)
    array[30, 30] = value
    return array


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        np.asfortranarray,
        Image.fromarray,
        pd.DataFrame,
        lambda array: array.astype(object),
        lambda array: [array],
        lambda array: {"nested": (torch.from_numpy(array),)},
    ],
)
def test_a_fingerprint_covers_every_element_of_an_array(form):
    assert fingerprint(form(with_hole(0))) != fingerprint(form(with_hole(1)))
    assert fingerprint(form(with_hole(0))) == fingerprint(form(with_hole(0)))


def test_a_fingerprint_covers_an_arrays_shape_and_type():
    arrays = [
        np.zeros(4),
        np.zeros((2, 2)),
        np.zeros(4, np.int64),
        np.zeros((0, 4)),
        np.zeros(()),
        np.zeros(1),
    ]
    assert len({fingerprint(each) for each in arrays}) == len(arrays)


def test_another_numpy_mask_is_another_sample():
    def value(hole, **options):
        data = [xb.Sample("a", torch.linspace(0, 1, 3 * 64 * 64).view(3, 64, 64), mask=with_hole(hole))]
        return counted(small_cnn(), data=data, **options)[0]["value"].item()

    assert value(1) != value(0) == value(0, cache=False)


def test_a_named_module_is_cached_under_its_forward_and_its_attributes():
    def scaled(power, factor):
        class Scaled(torch.nn.Module):
            def forward(self, images):
                return self.factor * self.inner(images**power)

        network = Scaled()
        network.inner, network.factor = small_cnn(), factor
        return network

    probed = 2  # the images of noise that show what a module of one's own returns
    computed = [counted(scaled(*each))[1] > probed for each in [(1, 1), (1, 1), (2, 1), (1, 2)]]
    assert computed == [True, False, True, True]


@pytest.mark.parametrize("name", ["a[b]*?{c}", 'it\'s "é" 日本 50%20', "status=failed/value=7", ".hidden/_x"])
def test_any_folder_name_can_hold_the_cache(tmp_path, monkeypatch, name):
    monkeypatch.setenv("XAIBOOK_CACHE", str(tmp_path / name))
    first, again = counted(), counted()
    pd.testing.assert_frame_equal(again[0], first[0])
    assert again[1] == 0 < first[1]
    Snapshots("run").save(3, {"loss": 0.5})
    assert Snapshots("run").latest() == (3, {"loss": 0.5})


def test_a_checkpoint_that_is_damaged_or_holds_more_than_weights_gives_way_to_the_one_before():
    snapshots = Snapshots("run")
    snapshots.save(1, {"loss": 0.5})
    snapshots.save(2, {"loss": np.random.default_rng()})
    assert snapshots.latest() == (1, {"loss": 0.5})
    first = min(snapshots.folder.iterdir())
    first.write_bytes(first.read_bytes().replace(b"loss", b"lose"))
    assert snapshots.latest() is None
