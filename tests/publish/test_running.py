"""What `xaibook run` checks before it computes, what it shows meanwhile, and what it leaves."""

import json
import shutil

import nbformat
import pytest
from helpers import run, small_notebook
from papermill.translators import PythonTranslator

import xaibook as xb
from xaibook import paths
from xaibook.publish import costs, needs, site
from xaibook.publish.needs import Needs
from xaibook.publish.notebooks import chapters
from xaibook.publish.parameters import injected_names
from xaibook.store.recording import read_ledger


@pytest.fixture
def no_hub(monkeypatch):
    """Nothing is downloaded, and nothing can be. It lists what was asked for."""
    asked = []

    def refuse(address, timeout):
        asked.append(address)
        raise ConnectionError("no route to the hub")

    monkeypatch.setattr(needs, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(needs, "get_hf_file_metadata", refuse)
    return asked


def declared(name, **given):
    return chapters()[name].needs(chapters()[name].resolve({"mode": "compute", **given}))


def test_one_error_names_everything_that_a_paper_profile_lacks(no_hub, monkeypatch):
    with pytest.raises(xb.XaibookError) as error:
        declared("ascent", profile="paper").check()
    for words in ("data get cub", "data get mnist", "AwA2-data.zip", "attribute_data", "weights of vit_base"):
        assert words in str(error.value)
    monkeypatch.setattr("xaibook.publish.needs.find_spec", lambda _: None)
    fixes = {item.name: item.fix for item in declared("fact", profile="paper", scheduler="any").items()}
    assert "1,000 archives" in fixes["imagenet (train)"]
    assert fixes["clip"].endswith('"xaibook[clip]"') and fixes["cluster"]


def test_needs_follow_the_parameters():
    names = [item.name for item in declared("ascent", profile="paper", more_data="awa2").items()]
    assert "awa2" in names and "apy" not in names


@pytest.mark.parametrize("name", chapters())
def test_a_replay_needs_no_data_and_quick_only_what_is_installed(name):
    notebook = chapters()[name]
    assert not notebook.needs(notebook.resolve({})).data
    assert [item for item in declared(name, profile="quick").items() if item.fix] == []
    code = [cell.metadata.get("tags", []) for cell in notebook.read().cells if cell.cell_type == "code"]
    assert "needs" in code[3]  # straight after the parameters, the profiles and the imports


@pytest.mark.parametrize("name", sorted(set(chapters()) - {"own_model", "compare"}))
def test_the_book_profile_declares_every_data_set_and_network_that_was_recorded(name):
    manifest = json.loads((paths.results_dir() / name / "manifest.json").read_text())
    wanted = declared(name)
    data = {entry if isinstance(entry, str) else entry[0] for entry in wanted.data}
    assert {title.split()[0] for title in manifest["data"]} <= data | {
        "photos",
        "planted",
        "simulated_wafers",
        "coco_open",  # for a gallery, which a run leaves out if it is missing
    }
    pretrained = {model for model in manifest["weights"] if "(seed" not in model}
    assert pretrained <= {*wanted.weights, *wanted.optional_weights, *wanted.example_weights}


def test_optional_weights_only_warn(no_hub):
    with pytest.warns(UserWarning, match="resnet50.*goes on without it"):
        Needs(optional_weights=["resnet50"]).check()


@pytest.mark.parametrize("blocked", ["hub", "folder"])
def test_a_build_that_cannot_finish_starts_no_chapter(tmp_path, no_hub, monkeypatch, blocked):
    monkeypatch.setattr(site, "_run_chapters", None)
    (tmp_path / "file").touch()
    with pytest.raises(xb.XaibookError, match="Cannot download" if blocked == "hub" else "can write to"):
        site.build_site("book", tmp_path / ("site" if blocked == "hub" else "file/site"))
    assert len(no_hub) == (blocked == "hub")


@pytest.mark.parametrize("name", chapters())
def test_the_estimate_grows_with_the_profile_and_on_a_slower_machine(name):
    notebook = chapters()[name]
    quick, book, paper = (
        notebook.resolve({"profile": p, "mode": "compute"}) for p in ("quick", "book", "paper")
    )
    seconds = [costs.estimate(notebook, each, 1).seconds for each in (quick, book, paper)]
    assert 0 < seconds[0] < seconds[1] < seconds[2]
    assert costs.estimate(notebook, book, 10).seconds > 5 * seconds[1]


@pytest.mark.slow
def test_a_dry_run_says_what_is_missing_and_writes_nothing(tmp_path):
    done = run("run", "wafer", "--dry-run", cwd=tmp_path)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (1, "", [])
    for words in (
        "Device: ",
        "xaibook data get wm811k",
        "xaibook data get mvtec",
        "Time: about",
        "Memory: about",
    ):
        assert words in done.stdout


def test_papermills_cell_gives_away_the_names_that_it_assigns():
    given = {"n_boxd": 3, "words": ["a long word"] * 30, "text": "one\nother = 1"}
    assert injected_names(["x = 1", PythonTranslator.codify(given)]) == list(given)


def test_version():
    assert run("--version").stdout == f"xaibook {xb.__version__}\n"


@pytest.mark.slow
def test_progress_reaches_the_terminal_and_not_the_notebook_in_a_folder_of_any_name(tmp_path, capfd):
    source = """
import sys, tqdm
for _ in tqdm.trange(300, desc="Counting", mininterval=0, miniters=1):
    sys.stderr.flush()
print("A warning", file=sys.stderr)
"""
    notebook = small_notebook(tmp_path / "{in} [a]/a.ipynb", "## First step", source, "## Second step")
    out = tmp_path / "{profile} 'ü' *" / "out.ipynb"
    notebook.execute(notebook.resolve({}), out, show_steps=True)
    outputs = [each.text for cell in nbformat.read(out, 4).cells for each in cell.get("outputs", [])]
    assert outputs == ["A warning\n"]
    assert list(out.parent.iterdir()) == [out]
    shown = capfd.readouterr().err
    assert all(words in shown for words in ("[1/2] First step", "Counting", "A warning", "[2/2] Second step"))
    assert "KeyboardInterrupt" not in shown and shown.count("Counting") < 5


@pytest.mark.slow
def test_a_failed_run_leaves_the_earlier_notebook(tmp_path):
    notebook, out = small_notebook(tmp_path / "a.ipynb", "1 / 0"), tmp_path / "out.ipynb"
    out.write_text("my notes")
    with pytest.raises(xb.XaibookError, match="by zero"):
        notebook.execute(notebook.resolve({}), out)
    assert out.read_text() == "my notes"
    assert "ZeroDivisionError" in (tmp_path / "out.partial.ipynb").read_text()


def test_a_replay_and_the_ledger_refuse_altered_results(tmp_path, monkeypatch):
    folder = shutil.copytree(paths.results_dir() / "primer", tmp_path / "primer")
    monkeypatch.setattr(paths, "results_dir", lambda: tmp_path)
    (folder / "claims.json").write_text('[{"id": "1"}]')
    for read in (lambda: read_ledger(folder), xb.Chapter("primer", {"book": {}}, {}).origin):
        with pytest.raises(xb.XaibookError, match="fail their checksum"):
            read()
