import csv
import json
import re
import subprocess
import sys
from pathlib import Path
from string import ascii_lowercase
from unittest.mock import create_autospec

import pytest
from helpers import ROOT, run
from typer.testing import CliRunner

import xaibook as xb
from xaibook import paths
from xaibook.cli import app
from xaibook.errors import XaibookError
from xaibook.experiments.verify import verify
from xaibook.publish import site
from xaibook.publish.notebooks import chapters
from xaibook.store.recording import read_recording, recorded_chapters


@pytest.mark.parametrize("module", ["xaibook", "xaibook.cli", "xaibook.report", "xaibook.store.recording"])
def test_light_modules_import_no_torch(module):
    subprocess.run(
        [sys.executable, "-c", f"import sys, {module}; assert 'torch' not in sys.modules"], check=True
    )


def test_list():
    listed = run("list").stdout
    for line in (
        "transfer: Does",
        "quick: resnet18",
        "grad_cam_pp +CAM",
        "ebpg +localisation, higher is better",
    ):
        assert re.search(line, listed)


def test_audits_options_reach_audit_report_under_its_names(monkeypatch):
    audit_report = create_autospec(xb.audit_report)
    monkeypatch.setattr("xaibook.own.run.audit_report", audit_report)
    command = "audit net folder --out out --method lime --method rise --images 3 --mean 0.5,1 --target label"
    assert CliRunner().invoke(app, command).exit_code == 0
    given = audit_report.call_args.kwargs
    assert audit_report.call_args.args == ("net", Path("folder"), Path("out"))
    assert (given["methods"], given["metrics"]) == (["lime", "rise"], None)
    assert (given["n"], given["mean"], given["std"], given["targets"]) == (3, [0.5, 1], None, "label")


def test_claims_prints_the_recorded_ledger():
    ledger = json.loads(run("claims", "--json").stdout)
    numbers = {(row["paper"], int(row["id"].rstrip(ascii_lowercase))) for row in ledger}
    assert all(number == 1 or (paper, number - 1) in numbers for paper, number in numbers)
    stated = [
        (path.stem.removesuffix("_claims").removesuffix("_controls"), row["id"])
        for path in (ROOT / "data/published").glob("*_claims.csv")
        for row in csv.DictReader(path.read_text("utf-8").splitlines())
    ]
    assert sorted((row["paper"], row["id"]) for row in ledger) == sorted(stated)
    assert all(row["n"] for row in ledger if row["paper"] == "wafer" and row["id"] != "10")
    assert all(row["reason"] and (row["measured"] is None) == (row["verdict"] == "not run") for row in ledger)
    released = ["paper", "id", "claim", "published", "measured", "low", "high", "n", "verdict", "reason"]
    assert all(list(row)[:10] == released for row in ledger)
    text = run("claims").stdout
    assert all(f"[{row['verdict']}]  {row['claim']}" in text for row in ledger)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run tranfser", "Did you mean 'transfer'"),
        ("run transfer -p n_boxd 3", "Did you mean 'n_boxed'"),
        ("run transfer -p seed", "a name and a value"),
        ("run transfer -p gallery perhaps", "True or False"),
        ("run transfer -p mode replay", "always computes"),
        ("run transfer --profile quick --record", "book profile unchanged"),
        ("compare mine.py --out out", "as in mine.py:my_method"),
        ("claims tranfser", "Did you mean 'transfer'"),
        ("build --results .", "holds no results"),
        ("run own_model --record", "nothing to --record"),
        ("audit resnet18 nowhere --out out", "There is no folder at nowhere"),
        ("audit resnet18 . --out out --mean half", "numbers separated by commas"),
        ("build --profile quik", "Did you mean 'quick'"),
        ("build --out .", "not a built book"),
        ("build --profile paper --public", "Leave one of the two out"),
        ("verify wafers", "Unknown recorded chapter"),
        ("verify transfer", "xaibook data get"),
        ("data get cocoa", "Did you mean 'coco'"),
        ("data get imagenet", "needs an account"),
    ],
)
def test_errors_are_one_message_with_no_traceback(tmp_path, command, message):
    if command == "build --out .":
        (tmp_path / "thesis.tex").touch()
    done = run(*command.split(), cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: ")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_every_chapter_is_recorded_or_says_that_it_has_nothing_to_verify():
    assert set(chapters()) - set(recorded_chapters()) == {"own_model", "compare"}
    done = run("verify", "own_model")
    assert (done.returncode, "records no rows" in done.stdout) == (0, True)


@pytest.mark.parametrize("name", recorded_chapters())
def test_recorded_results_are_intact_and_come_from_committed_code(name):
    recording = read_recording(paths.results_dir() / name)
    assert recording.altered() == []
    assert re.fullmatch("[0-9a-f]{40}", recording.manifest["commit"])


# Rows that take minutes a photo, or whose code another data set or network already runs.
LEFT_TO_VERIFY = {
    "transfer": "method in ['occlusion', 'rise', 'lime'] or metric == 'faithfulness_estimate' "
    "or ((dataset == 'voc' or model != 'resnet50.a1_in1k') and (metric == 'max_sensitivity' "
    "or method in ['integrated_gradients', 'smoothgrad', 'vargrad', 'gradient_shap'])) "
    "or (dataset == 'voc' and metric == 'faithfulness_correlation') "
    "or (dataset == 'imagenet' and model != 'resnet50.a1_in1k')",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", recorded_chapters())
def test_recorded_rows_are_what_the_code_computes(real_data, monkeypatch, name):
    paper = name.removesuffix("_controls")
    needed = {"wafer": "wm811k", "ascent": "cub", "fact": "duts"}.get(paper, "coco")
    if not (real_data / needed).is_dir():
        pytest.skip(f"XAIBOOK_DATA does not hold {needed}")
    recording = read_recording(paths.results_dir() / name)
    if name in LEFT_TO_VERIFY:
        recording.tables["scores"] = recording.tables["scores"].query(f"not ({LEFT_TO_VERIFY[name]})")
        monkeypatch.setattr(type(recording), "altered", lambda _: [])
    photos = {"primer": 12, "ascent": 21, "fact": 10, "wafer": 12, "wafer_controls": 2, "bicam_controls": 3}
    found = verify(recording, photos=photos.get(name, photos.get(paper, 1)))
    assert found.problems == []
    assert found.rows > 100


@pytest.mark.slow
def test_a_warning_fails_the_build(tmp_path):
    (tmp_path / "_toc.yml").write_text("format: jb-book\nroot: index\n")
    (tmp_path / "index.md").write_text("# Title\n\n[A link](nowhere.md)\n")
    with pytest.raises(XaibookError, match="nowhere"):
        site._build_html(tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Setting backward hooks")
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"book/manual/{name}.md"
            for name in ("extending", "training", "api", "concept_heads", "dictionaries")
        ),
    ],
)
def test_the_manuals_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec("\n".join(blocks), namespace := {})
    if page.endswith("concept_heads.md"):
        assert namespace["table"]["image_tpr"].count() == 10
        assert namespace["model"].fusion.gate.grad.any()
    elif page.endswith("dictionaries.md"):
        logit = namespace["model"].logits(namespace["codes"])[0, 3]
        assert namespace["shares"].sum().item() == pytest.approx(logit.item(), rel=1e-3)
    else:
        assert set(namespace["table"]["status"]) == {"ok"}
