import json
import re
from collections import Counter

import nbformat
import pytest
from helpers import PROFILES, ROOT, run, small_notebook, small_vit

import xaibook as xb
from xaibook import paths
from xaibook.publish.notebooks import chapters
from xaibook.publish.parameters import HOW_TO_RUN, resolve
from xaibook.publish.reruns import run_chapter
from xaibook.store.recording import read_recording


def test_text_becomes_the_parameters_own_type():
    found = resolve(PROFILES, {"flag": "false", "count": "7", "names": "b, c", "share": "0.5"})
    assert found.values == {"flag": False, "count": 7, "names": ["b", "c"], "share": 0.5}
    assert (
        found.command("x", names=["a b"])
        == "xaibook run x -p flag False -p count 7 -p names 'a b' -p share 0.5"
    )


@pytest.mark.parametrize(
    ("given", "mode"),
    [
        ({}, "replay"),
        ({"count": "3", "device": "cpu", "batch_size": 9}, "replay"),
        ({"count": 4}, "compute"),
        ({"profile": "quick"}, "compute"),
        ({"precision": "bf16"}, "compute"),
        ({"mode": "compute"}, "compute"),
    ],
)
def test_only_unchanged_book_parameters_replay(given, mode):
    assert resolve(PROFILES, given).mode == mode


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cuont": 1}, "Did you mean 'count'"),
        ({"profile": "quik"}, "Did you mean 'quick'"),
        ({"mode": "reply"}, "Did you mean 'replay'"),
        ({"flag": "maybe"}, "True or False"),
        ({"precision": "fp16"}, "Unknown precision"),
        ({"batch_size": "many"}, "batch_size must be a whole number"),
        ({"share": "nan"}, "share must be a number"),
        ({"count": True}, "whole number"),
        ({"count": 1.5}, "whole number"),
        ({"count": -1}, "at least 0"),
    ],
)
def test_bad_parameters_are_refused(given, message):
    with pytest.raises(xb.XaibookError, match=message):
        resolve(PROFILES, given)


def test_a_notebook_without_a_parameters_cell_is_refused(tmp_path):
    with pytest.raises(xb.XaibookError, match="no cell tagged 'parameters'"):
        small_notebook(tmp_path / "a.ipynb", tags=()).resolve({})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "message"), [("import sys; sys.exit(0)", "exited before"), ("1 / 0", "by zero")]
)
def test_a_notebook_that_stops_midway_is_a_failure(tmp_path, source, message):
    notebook = small_notebook(tmp_path / "a.ipynb", source, "print('the end')")
    with pytest.raises(xb.XaibookError, match=message):
        notebook.execute(notebook.resolve({}), tmp_path / "out.ipynb")


@pytest.mark.slow
def test_plain_papermill_gets_the_same_checks(tmp_path):
    notebook, out = ROOT / "notebooks/transfer.ipynb", tmp_path / "out.ipynb"
    misspelt = run(notebook, out, "-p", "n_boxd", 3, module="papermill")
    assert misspelt.returncode
    assert "Did you mean 'n_boxed'" in misspelt.stderr
    forced = run(
        notebook, out, "-p", "mode", "replay", "-p", "seed", 1, "-p", "gallery", "false", module="papermill"
    )
    assert forced.returncode
    assert "run `xaibook run transfer -p gallery False -p seed 1`" in forced.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", chapters())
def test_each_chapter_computes_at_quick_with_no_data_and_gives_no_verdicts(tmp_path, tmp_path_factory, name):
    shared = tmp_path_factory.getbasetemp() / "quick-cache"  # a paper's two chapters train the same networks
    changes = "-p", "seed", 2, "-p", "gallery", "false", "--no-page"
    done = run("run", name, "--profile", "quick", *changes, cwd=tmp_path, XAIBOOK_CACHE=shared)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr and "KeyboardInterrupt" not in done.stderr
    assert f"Computing {name} at quick on " in done.stderr
    assert nbformat.read(tmp_path / "runs" / f"{name}-quick.ipynb", 4).cells[-1].outputs
    if chapters()[name].is_live():
        return
    recording = read_recording(tmp_path / "runs" / f"{name}-quick")
    statuses = set(recording.tables["scores"]["status"]) - {"not_applicable", "degenerate", "no_annotation"}
    assert statuses == {"ok"} or (not statuses and len(recording.tables["studies"]))
    assert (recording.claims, recording.manifest["seeds"]) == ([], [2])


@pytest.mark.slow
def test_record_stores_the_rows_the_ledger_and_the_manifest(tmp_path, monkeypatch):
    source = """
import xaibook as xb
from xaibook.report.published import read_published
chapter = xb.Chapter("transfer", PROFILES, globals())
chapter.audit("resnet18.a1_in1k", "centre", "ebpg", "scenes")
chapter.conclude(dict.fromkeys(read_published("transfer_claims")["id"], "Not here."), [])
"""
    small_notebook(tmp_path / "project/notebooks/transfer.ipynb", source)
    monkeypatch.setattr(paths, "project_dir", lambda: tmp_path / "project")
    with pytest.raises(xb.XaibookError, match="book profile unchanged"):
        run_chapter("transfer", {"count": 4}, tmp_path / "runs", record=True)
    run_chapter("transfer", {}, tmp_path / "runs", record=True)
    recording = read_recording(tmp_path / "project/data/results/transfer")
    assert (len(recording.tables["scores"]), recording.claims[0]["reason"]) == (2, "Not here.")
    assert recording.manifest["command"] == "xaibook run transfer --record"
    assert recording.manifest["parameters"] == PROFILES["book"]
    assert not recording.altered()


@pytest.mark.parametrize("notebook", chapters().values(), ids=chapters())
def test_notebooks_are_stripped_and_declare_every_parameter(notebook):
    cells = [cell for cell in notebook.read().cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    exec(cells[0].source, {}, declared := {})
    assert declared == HOW_TO_RUN | dict.fromkeys(notebook.profiles()["book"])
    assert all(values.keys() <= declared.keys() for values in notebook.profiles().values())


PAPER = chapters()["transfer"].resolve({"profile": "paper"}).values
MANY_PASS = PAPER["costly_methods"] + PAPER["slow_methods"]


@pytest.mark.slow
@pytest.mark.parametrize("backbone", PAPER["backbones"])
def test_one_step_of_the_paper_profile_at_random_weights(backbone):
    fewest = {
        "integrated_gradients": {"steps": 2},
        "occlusion": {"window": 160, "stride": 64},
        "rise": {"masks": 2},
    }
    # These see a network only from outside, so the largest are spared them.
    outside = [] if re.search("_(base|small)_", backbone) else MANY_PASS
    methods = [(name, fewest.get(name, {"samples": 2})) for name in outside]
    methods += ["saliency", "input_x_gradient", "grad_cam", "grad_cam_pp", "rollout", "attn_lrp"]
    model = xb.load_model(backbone, pretrained=False)
    table = xb.audit(model, methods, "ebpg", "scenes", 1, targets=PAPER["mask_targets"], progress=False)
    statuses = dict(zip(table["method"], table["status"], strict=True))
    assert statuses.pop("rollout") == ("ok" if backbone.startswith("vit_") else "not_applicable")
    assert len(statuses) == 5 + len(outside)
    assert statuses["saliency"] == statuses["attn_lrp"] == "ok"
    assert set(statuses.values()) <= {"ok", "degenerate"}  # random weights can give an empty map


def test_the_manual_states_the_paper_profiles_passes():
    model, counts = small_vit(img_size=224, patch_size=112, depth=1), Counter()
    model.register_forward_pre_hook(
        lambda _, inputs: counts.update({inputs[0].requires_grad: len(inputs[0])})
    )
    one_pass = ["saliency", "input_x_gradient", "grad_cam", "grad_cam_pp", "rollout", "attn_lrp"]
    xb.audit(model, one_pass + MANY_PASS, "ebpg", "scenes", 1, batch_size=32, progress=False)
    stated = f"{counts[False]:,} forward and {counts[True]} gradient passes"
    assert stated in (ROOT / "book/manual/scaling.md").read_text()


BICAM = chapters()["bicam"].resolve({"profile": "paper"}).values


@pytest.mark.slow
@pytest.mark.parametrize("backbone", [BICAM["backbone"], *BICAM["other_backbones"]])
def test_one_step_of_bicams_paper_profile_at_random_weights(backbone):
    model = xb.load_model(backbone, pretrained=False)
    table = xb.audit(model, "bicam", ["pixel_auroc", "pnr"], "scenes", 1, progress=False)
    assert list(table["status"]) == ["ok", "ok"]


def test_ascents_controls_use_the_recipe_and_the_rate_that_its_chapter_chose():
    main, controls = (read_recording(paths.results_dir() / name) for name in ("ascent", "ascent_controls"))
    shared = set(main.tables["studies"]["key"]) & set(controls.tables["studies"]["key"])
    seeds = Counter(json.loads(key)["settings"].get("seed", 0) for key in shared)
    # The head and ASCENT-ViT, and in the first seed all the learning rates that they tried.
    assert {seeds[seed] for seed in range(1, controls.manifest["parameters"]["n_seeds"])} == {2}
    assert seeds[0] >= 6
