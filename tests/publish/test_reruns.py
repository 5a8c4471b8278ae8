"""A reader's runs: where they are kept, their page, and their claims beside the recorded ones."""

import json
import shutil

import pytest
from bs4 import BeautifulSoup
from helpers import ROOT, small_notebook
from nbformat.v4 import new_markdown_cell, new_notebook
from typer.testing import CliRunner

import xaibook as xb
from xaibook import paths
from xaibook.cli import app
from xaibook.publish.pages import without_links
from xaibook.publish.reruns import find_runs
from xaibook.report.claims import as_ledger
from xaibook.report.ledger import beside_recorded
from xaibook.store.recording import read_ledger, read_manifest

# It judges every claim by the parameter `count`, and needs no model.
SOURCE = """
from xaibook.report import Estimate, judge
from xaibook.report.claims import as_records, read_claims
from xaibook.store.recording import Recording
from pathlib import Path
count = globals().get("count", 3)
measured = Estimate(count, count - 1, count + 1, 9)
ledger = judge("transfer", dict.fromkeys(read_claims("transfer"), measured), [])
about = {"chapter": "transfer", "command": f"xaibook run transfer -p count {count} <b>"}
Recording(about, {}, as_records(ledger)).write(Path(results_dir))
"""


def invoke(*words):
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.fixture
def project(tmp_path, monkeypatch):
    for folder in ("book", "data/published", "data/results/transfer"):
        shutil.copytree(ROOT / folder, tmp_path / "project" / folder)
    text = "## Text\n\nBy {cite:t}`selvaraju2017`, and see [the primer](primer.ipynb#top)."
    small_notebook(tmp_path / "project/notebooks/transfer.ipynb", text, SOURCE)
    monkeypatch.setattr(paths, "project_dir", lambda: tmp_path / "project")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def printed(output, label):
    return next(line.split(maxsplit=1)[1] for line in output.splitlines() if line.startswith(label))


@pytest.mark.slow
def test_runs_with_other_parameters_are_all_kept_and_the_released_name_has_the_latest(project):
    def measured(folder):
        return json.loads(invoke("claims", folder, "--json"))[0]["measured"]

    first = printed(invoke("run", "transfer", "-p", "count=5", "--no-page"), "Results")
    shutil.rmtree(first)  # which leaves the folder as version 0.1.0 wrote it
    (project / f"{first}.ipynb").unlink()
    assert [run.results.name for run in find_runs([project / "runs"])] == ["transfer-book"]
    second = printed(invoke("run", "transfer", "-p", "count=7", "--no-page"), "Results")
    assert [measured(folder) for folder in (first, second, "runs/transfer-book")] == [5, 7, 7]
    assert (
        printed(invoke("run", "transfer", "-p", "count=7", "--device", "cpu", "--no-page"), "Results")
        == second
    )
    with pytest.raises(xb.XaibookError, match="2 runs of transfer"):
        find_runs([project / "runs"])
    assert find_runs([project / "runs"], ["wafer"]) == []
    invoke("run", "transfer", "-p", "results_dir=runs/transfer-book", "--no-page")
    assert [measured(folder) for folder in (second, "runs/transfer-book")] == [7, 3]
    (project / f"{first}.ipynb").unlink()
    with pytest.raises(xb.XaibookError, match="keep the two together"):
        find_runs([project / first])


@pytest.mark.slow
def test_a_run_is_a_page_with_its_references_and_ends_with_its_claims(project):
    output = invoke("run", "transfer", "-p", "count=5")
    assert "This run" in output.rpartition("Page:")[2] and "5.00 [4.00, 6.00]" in output
    page = (project / printed(output, "Page")).with_name("transfer.html")
    article = BeautifulSoup(page.read_text(), "html.parser").article
    text = article.get_text()
    assert read_manifest(project / printed(output, "Results"))["command"] in text
    assert "Selvaraju" in article.select_one("a[href^='bibliography.html']").parent.get_text()
    assert "see the primer." in text and not article.select("a[href*=primer]")
    recorded = read_ledger(ROOT / "data/results/transfer")[0]
    assert all(words in article.select("tbody tr")[0].get_text() for words in ("5.00", recorded["reading"]))


def test_the_table_names_the_claims_whose_outcome_differs():
    recorded = as_ledger(read_ledger(paths.results_dir() / "wafer")[:3])
    ours = recorded[:2].assign(outcome=[recorded["outcome"][0], "opposite"], measured=[1.0, 2.0])
    table = beside_recorded(ours, recorded)
    assert table.caption.endswith(f"for 1 of 2 claims. It differs for {recorded['id'][1]}.")
    frame = table.to_frame()
    assert list(frame["This run mean"].fillna(0)) == [1, 2, 0]
    assert list(frame["Recorded mean"]) == list(recorded["measured"])


def test_claims_takes_a_chapter():
    ids = [row["id"] for row in json.loads(invoke("claims", "wafer_controls", "--json"))]
    assert ids == [row["id"] for row in read_ledger(paths.results_dir() / "wafer_controls")]


def test_only_links_to_absent_pages_become_text():
    kept = "[a](wafer.ipynb#x) [b](#here) [c](https://example.org/d.html) f[i](x)"
    notebook = new_notebook(cells=[new_markdown_cell(f"{kept} [d](manual/data.md#duts) [e](fact.ipynb)")])
    assert without_links(notebook, ["wafer"]).cells[0].source == f"{kept} d e"
