import shutil
import subprocess
from collections import Counter

import nbformat
import pandas as pd
import pytest
import yaml
from bs4 import BeautifulSoup
from helpers import ROOT, small_notebook
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from PIL import Image

import xaibook as xb
from xaibook import paths
from xaibook.publish import digest, readme, site
from xaibook.publish.notebooks import chapters
from xaibook.publish.pages import as_page
from xaibook.publish.repository import COLAB_BRANCH, Repository, find_repository
from xaibook.publish.terms import term_pattern
from xaibook.report.published import read_published
from xaibook.store.recording import paper_of

WORKFLOW = ROOT / ".github/workflows/pages.yml"
PAPERS = {
    paper_of(path.stem.removesuffix("_claims")) for path in (ROOT / "data/published").glob("*_claims.csv")
}
REPOSITORY = Repository("some", "where", "trunk")


@pytest.mark.skipif(not shutil.which("actionlint"), reason="install actionlint")
def test_the_workflow_passes_actionlint():
    done = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_workflow_gets_what_may_be_shown_and_fills_the_branch_that_the_links_open():
    text = WORKFLOW.read_text()
    assert "xaibook build --public --get-data" in text
    assert f"git push --force origin {COLAB_BRANCH}\n" in text
    assert REPOSITORY.colab("wafer").endswith(f"/github/some/where/blob/{COLAB_BRANCH}/wafer.ipynb")


@pytest.mark.parametrize(
    ("stated", "workflow", "remote", "expected"),
    [
        ("", "", "", None),
        ("", "", "/home/me/mirror.git", None),
        ("", "", "https://gitlab.com/me/book.git", None),
        ("", "", "https://notgithub.com/me/book.git", None),
        ("", "", "git@github.com:me/my.book.git", "me/my.book"),
        ("", "", "ssh://git@github.com/me/book", "me/book"),
        ("", "", "https://me:secret@github.com/me/book.git", "me/book"),
        ("", "us/book", "git@github.com:me/book.git", "us/book"),
        ("https://github.com/set/here/", "us/book", "git@github.com:me/book.git", "set/here"),
    ],
)
def test_the_address_comes_from_the_config_the_workflow_or_the_remote(
    tmp_path, monkeypatch, stated, workflow, remote, expected
):
    (tmp_path / "book").mkdir()
    (tmp_path / "book/_config.yml").write_text(yaml.safe_dump({"repository": {"url": stated, "branch": "b"}}))
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    if remote:
        subprocess.run(["git", "-C", tmp_path, "remote", "add", "origin", remote], check=True)
    monkeypatch.setattr(paths, "project_dir", lambda: tmp_path)
    monkeypatch.setenv("GITHUB_REPOSITORY", workflow)
    monkeypatch.delenv("GITHUB_SERVER_URL", raising=False)
    repository = find_repository()
    assert (repository and repository.url) == (expected and f"https://github.com/{expected}")
    page = as_page(new_notebook(cells=[new_markdown_cell("# Title")]), "small", repository)
    assert ("Open in Colab" in page.cells[0].source) == bool(expected)


@pytest.mark.parametrize(
    ("given", "fetched"),
    [
        ({}, []),
        ({"get_data": True}, ["wm811k", "cub", "duts"]),
        ({"get_data": True, "public": True}, ["wm811k", "coco"]),
        ({"get_data": True, "only": ["primer", "fact"]}, ["duts"]),
    ],
)
def test_a_build_fetches_the_galleries_data_only_when_asked(tmp_path, monkeypatch, recwarn, given, fetched):
    asked = []

    def offline(archives, root):
        asked.append(root.name)
        raise xb.XaibookError("No connection.")

    def stop(*_):
        raise xb.XaibookError("That is enough.")

    monkeypatch.setattr("xaibook.datasets.download.download", offline)
    monkeypatch.setattr(site, "_run_chapters", stop)
    with pytest.raises(xb.XaibookError, match="enough"):
        site.build_site("book", tmp_path / "site", **given)
    assert asked == fetched
    assert len([each for each in recwarn if "will do without" in str(each.message)]) == len(fetched)


def test_a_term_is_found_as_a_whole_word_and_an_acronym_only_in_capitals():
    terms = ["CAM", "Grad-CAM", "Concept", "Concept bottleneck", "RISE", "C²", "Kendall's τ"]
    text = "Grad-CAM++ and AG-CAM rise; Grad-CAM, concept\nbottlenecks, conceptual Concepts, RISE and C²."
    text += " Kendall\u2019s τ."
    found = [terms[int(match.lastgroup.removeprefix("term"))] for match in term_pattern(terms).finditer(text)]
    assert found == ["Grad-CAM", "Concept bottleneck", "Concept", "RISE", "C²", "Kendall's τ"]


def test_a_public_build_shows_its_notebooks_only_the_data_that_may_be_published(tmp_path, monkeypatch):
    for name in ("coco", "cub", "imagenet", "imagenette", "voc", "wm811k"):
        (paths.data_dir() / name).mkdir(parents=True)
    seen = []

    def look(profile, work, data, names):
        seen.append(sorted(path.name for path in data.iterdir()))
        raise xb.XaibookError("That is enough.")

    monkeypatch.setattr(site, "_run_chapters", look)
    for public in (True, False):
        with pytest.raises(xb.XaibookError, match="enough"):
            site.build_site("book", tmp_path / "site", public=public)
    assert (seen[0], len(seen[1])) == (["coco_open", "wm811k"], 6)


def test_only_hidden_code_is_folded_into_the_hidden_cell_after_it():
    hidden = {"tags": ["hide-cell"]}
    cells = [new_markdown_cell("# Title"), new_markdown_cell("An aside", metadata=hidden)]
    cells += [new_code_cell(source, metadata=hidden) for source in ("a = 1", "b = 2")]
    page = as_page(new_notebook(cells=cells), "small", REPOSITORY)
    assert [cell.source for cell in page.cells[1:]] == ["An aside", "a = 1\n\n\nb = 2"]


def test_a_readers_files_beside_the_notebooks_do_not_reach_the_site(tmp_path, monkeypatch):
    for folder in ("book", "data", "notebooks/audit"):
        (tmp_path / "project" / folder).mkdir(parents=True)
    (tmp_path / "project/notebooks/audit/report.html").touch()
    monkeypatch.setattr(paths, "project_dir", lambda: tmp_path / "project")
    site._copy_sources(tmp_path / "work")
    assert list((tmp_path / "work/notebooks").iterdir()) == []


def test_every_published_claim_has_a_verdict_and_a_section():
    ledger = digest.gathered_ledger(paths.results_dir())
    files = sorted((ROOT / "data/published").glob("*_claims.csv"))
    assert len(ledger) == sum(len(read_published(path.stem)) for path in files)
    assert ledger["verdict"].isin(digest.VERDICTS).all()
    assert ledger["evidence"].str.fullmatch(r"\w+\.html#[\w-]+").all()


def test_the_recorded_ledger_is_fair_and_each_row_reads_alone():
    ledger = digest.gathered_ledger(paths.results_dir())
    contradicted = ledger.query("verdict == 'contradicted'")
    assert len(contradicted.query("baseline == '' or source == 'ours' or fidelity == 'analogue'")) == 0
    headlines = ledger.query("headline")
    assert set(headlines["paper"]) == PAPERS and "ours" not in set(headlines["source"])
    assert headlines.groupby("paper").size().max() <= 8
    assert not ledger["claim"].str.match(r"(Prediction \d: )?(It|Its|They|Their|Both|So)\b", case=False).any()
    assert ledger.query("outcome == 'not run'")["reason"].str.contains("xaibook run|(?i:no command)").all()
    assert ledger.query("outcome == 'underpowered'")["reason"].str.contains("80% power").all()


def test_the_readmes_findings_and_figure_are_the_ledgers():
    ledger, text = digest.gathered_ledger(paths.results_dir()), (ROOT / "README.md").read_text()
    assert readme.with_findings(text, ledger) == text, "run: python -m xaibook.publish.readme"
    assert Image.open(ROOT / readme.FIGURE).info["Description"] == readme.description(ledger)
    assert readme.with_findings(text, ledger.assign(reading="0.12")) != text


def test_a_new_paper_takes_its_title_and_its_readme_line_from_its_notebook(tmp_path, monkeypatch):
    ledger = digest.gathered_ledger(paths.results_dir()).query("paper == 'bicam'").assign(paper="sixth")
    notebook = small_notebook(tmp_path / "notebooks/sixth.ipynb")
    content = notebook.read()
    content.metadata.pop("xaibook", None)
    nbformat.write(content, notebook.path)
    monkeypatch.setattr(paths, "project_dir", lambda: tmp_path)
    empty = "<!-- findings -->\n<!-- end of findings -->"
    assert digest.paper_title("sixth") == "sixth"
    assert "- **" not in readme.with_findings(empty, ledger)

    content.metadata["xaibook"] = {"paper": "A <b>sixth</b>", "readme": ["1a"]}
    nbformat.write(content, notebook.path)
    assert "- **A <b>sixth</b>.** “BiCAM's IoU on ImageNet" in readme.with_findings(empty, ledger)
    page = BeautifulSoup(digest.ledger_html(ledger), "html.parser")
    assert page.select_one("[data-paper=sixth] h3").text == "A <b>sixth</b>"
    assert [option.text for option in page.select("[name=paper] option")] == ["All", "A <b>sixth</b>"]
    assert len(page.select("tr[data-outcome]")) == len(ledger)


def test_a_section_that_a_chapter_lacks_is_refused(monkeypatch):
    monkeypatch.setattr(
        digest, "read_published", lambda name: pd.DataFrame({"id": ["1"], "section": ["Gone"]})
    )
    with pytest.raises(xb.XaibookError, match=r"transfer\.ipynb lacks: \['Gone'\]"):
        digest.gathered_ledger(paths.results_dir())


def test_pages_can_quote_a_run_that_has_no_verdicts():
    quoted = digest.substitutions(digest.gathered_ledger(paths.results_dir()).iloc[:0])
    assert ">no verdict<" in quoted["verdict"]["wafer"]["1a"]
    assert quoted["measured"]["fact"]["3f"] == "(not measured)"
    assert yaml.safe_load(yaml.safe_dump(quoted)) == quoted  # the build passes them on in _config.yml


def test_each_paper_has_four_solved_exercises_from_a_changed_parameter_to_an_open_question():
    questions = {paper: [] for paper in PAPERS}
    for name, notebook in chapters().items():
        cells = notebook.read().cells
        tags = Counter(tag for cell in cells for tag in cell.metadata.get("tags", []))
        assert tags["exercise"] == tags["solution"] > 0
        asked = [cell.source for cell in cells if "exercise" in cell.metadata.get("tags", [])]
        questions.get(name.removesuffix("_controls"), []).extend(asked)
    for asked in questions.values():
        assert len(asked) >= 4
        for opening in ("Change a parameter", "An open question"):
            assert any(each.startswith(opening) for each in asked)
