"""What a student gets: the reader's copies, JupyterLab and the homework."""

import ast
import os
import re
import socket
import subprocess
import sys
from types import ModuleType

import nbformat
import pytest
import urllib3
from helpers import ROOT, run
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

import xaibook as xb
from xaibook.publish import teaching
from xaibook.publish.copies import readers_copy
from xaibook.publish.notebooks import chapters, has_tag
from xaibook.publish.repository import Repository
from xaibook.publish.site import INVENTORY

REPOSITORY = Repository("Some", "where", "trunk")


def copied(text, repository=None, **given):
    notebook = new_notebook(cells=[new_markdown_cell(text), new_markdown_cell("## Is C² fair?")])
    return [cell.source for cell in readers_copy(notebook, repository, **given).cells]


@pytest.mark.parametrize("repository", [None, REPOSITORY])
@pytest.mark.parametrize("name", chapters())
def test_a_copy_has_no_role_or_dead_link_and_runs_the_same_code(name, repository):
    original, copy = chapters()[name].read(), readers_copy(chapters()[name].read(), repository)
    nbformat.validate(copy)
    text = "\n".join(cell.source for cell in copy.cells)
    assert not re.findall(r"\{[a-z:]+\}`|```\{|\]\((?!https://|#)[\w/]+\.", text)
    headings = {title.replace(" ", "-") for title in re.findall(r"^#+ (.+)", text, re.MULTILINE)}
    assert set(re.findall(r"\]\(#([^)]+)\)", text)) <= headings
    cells = {cell.id: cell for cell in copy.cells}
    for cell in (cell for cell in original.cells if cell.cell_type == "code"):
        collapsed = cells[cell.id].metadata.get("jupyter", {}).get("source_hidden", False)
        assert collapsed == has_tag(cell, "hide-cell", "hide-input", "summary", "solution")
        assert cells[cell.id].metadata.get("tags") == cell.metadata.get("tags")  # papermill reads them
        if not re.search(r"\]\((#|[\w/]+\.(ipynb|md))", cell.source):
            assert ast.dump(ast.parse(cells[cell.id].source)) == ast.dump(ast.parse(cell.source))


def test_citations_become_authors_and_years_with_a_list_of_references():
    text, _, references = copied("{cite:t}`nishankar2026` use it {cite:p}`simonyan2014, lundberg2017`.")
    assert text == (
        "[Nishankar et al. (2026)](https://arxiv.org/abs/2608.02396) use it "
        "([Simonyan et al., 2014](#References); [Lundberg and Lee, 2017](#References))."
    )
    assert "Attribution Methods on Vision Transformers and CNNs*" in references
    assert (
        "- Lundberg and Lee (2017). *A Unified Approach to Interpreting Model Predictions*. NeurIPS"
        in references
    )
    with pytest.raises(xb.XaibookError, match="cites 'nobody'"):
        copied("{cite:p}`nobody`")


def test_a_link_leads_to_the_copy_beside_it_or_to_the_site_or_becomes_text():
    text = "[a](primer.ipynb#is-it-on-the-object) [b](manual/data.md#wafer-maps) [c](#is-c2-fair)"
    assert copied(text)[0] == "a b [c](#Is-C²-fair?)"
    assert copied(text, REPOSITORY)[0].startswith(
        "[a](https://some.github.io/where/primer.html#is-it-on-the-object) "
        "[b](https://some.github.io/where/manual/data.html#wafer-maps)"
    )
    assert copied(text, site="pages/", beside={"primer": chapters()["primer"].headings()})[0].startswith(
        "[a](primer.ipynb#Is-it-on-the-object?) [b](pages/manual/data.html#wafer-maps)"
    )


@pytest.mark.parametrize(
    ("in_colab", "installed", "installs"), [(True, False, 1), (True, True, 0), (False, False, 0)]
)
def test_a_copy_installs_the_package_only_in_a_colab_that_lacks_it(
    monkeypatch, in_colab, installed, installs
):
    notebook = new_notebook(cells=[new_markdown_cell("# Title"), new_code_cell("1")])
    install, commands = readers_copy(notebook, REPOSITORY).cells[1].source, []
    if in_colab:
        monkeypatch.setitem(sys.modules, "google.colab", ModuleType("colab"))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: installed)
    monkeypatch.setattr("subprocess.run", lambda command, check: commands.append(command))
    exec(install, {})
    wanted = [sys.executable, "-m", "pip", "install", "--quiet", "git+https://github.com/Some/where@trunk"]
    assert commands == [wanted] * installs


@pytest.mark.slow
def test_jupyterlab_starts_on_the_copies_and_serves_the_pages_that_they_link_to(tmp_path):
    (tmp_path / "site").mkdir()
    for name in (INVENTORY, "ledger.html"):
        (tmp_path / "site" / name).write_text("The ledger")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--allow-root", "--no-browser", "--ip=127.0.0.1", f"--port={port}"]
    private = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "RUNTIME")}
    environment = os.environ | private | {"JUPYTER_TOKEN": "word"}
    command = [sys.executable, "-m", "xaibook", "lab", *options]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert any("/lab/tree/primer.ipynb" in line for line in server.stderr)
            patient = urllib3.Retry(8, backoff_factor=0.1)  # it prints its address before it listens
            client = urllib3.HTTPConnectionPool("127.0.0.1", port, retries=patient)
            copy = client.request("GET", "/api/contents/wafer.ipynb?token=word").data.decode()
            address = re.search(r"\((/[\w/]+/ledger\.html)", copy)[1]
            assert client.request("GET", address).data == b"The ledger"
        finally:
            server.terminate()


def test_the_lab_keeps_a_readers_changes(tmp_path):
    lab = tmp_path / "lab"
    assert teaching.write_lab(lab, site_is_served=False) == []
    assert {path.stem for path in lab.glob("*.ipynb")} == set(chapters())
    assert teaching.write_lab(lab, site_is_served=True) == []  # an untouched copy follows the book
    assert "(/static/ledger.html" in (lab / "wafer.ipynb").read_text("utf-8")
    (lab / "wafer.ipynb").write_text("My own work")
    (lab / "primer.ipynb").unlink()
    done = run("lab", "--no-start", cwd=tmp_path)
    assert done.returncode == 0 and "Kept with your changes: wafer." in done.stdout
    assert (lab / "wafer.ipynb").read_text() == "My own work"
    assert (lab / "primer.ipynb").is_file()


def test_there_is_a_sheet_and_a_quiz_for_each_lesson_of_the_teachers_guide():
    lessons = re.findall(r"^### Lesson (\d): ", (ROOT / "book/teachers.md").read_text("utf-8"), re.MULTILINE)
    assert lessons == list(teaching.lessons()) == list("123456")
    cells = [cell for notebook in chapters().values() for cell in notebook.read().cells]
    quizzes = {
        re.search(r"\[lesson (\d)\]", cell.source)[1]: cell.source for cell in cells if has_tag(cell, "quiz")
    }
    assert sorted(quizzes) == lessons
    assert all(quiz.count("<summary>Answer</summary>") >= 3 for quiz in quizzes.values())


@pytest.mark.parametrize("lesson", [pytest.param("1", marks=pytest.mark.slow), *"23456"])
def test_each_check_passes_on_the_solution_and_fails_on_the_starter(tmp_path, capsys, lesson):
    for solutions in (True, False):
        sheet = nbformat.read(teaching.write_homework(lesson, tmp_path, solutions=solutions), 4)
        tags = [tag for cell in sheet.cells for tag in cell.metadata.get("tags", [])]
        assert tags == ["exercise", "answer" if solutions else "starter", "check"] * 3
        names = {}
        for cell in sheet.cells:
            if has_tag(cell, "exercise"):
                assert "**You may use**" in cell.source and "<summary>Hint</summary>" in cell.source
            elif has_tag(cell, "check") and not solutions:
                with pytest.raises(AssertionError, match=r"\w+ .+\."):  # and says why
                    exec(cell.source, names)
            elif cell.cell_type == "code":
                exec(cell.source, names)
        assert capsys.readouterr().out.count("Correct") == 3 * solutions


def test_homework_never_replaces_a_students_work(tmp_path):
    for _ in range(2):
        assert run("homework", "3", "--out", tmp_path).returncode == 0
    (tmp_path / "lesson_3.ipynb").write_text("My answers")
    for lesson, said in {"3": "may hold someone's work", "7": "1, 2, 3, 4, 5, 6"}.items():
        done = run("homework", lesson, "--out", tmp_path)
        assert done.returncode == 1 and said in done.stderr and "Traceback" not in done.stderr
    assert (tmp_path / "lesson_3.ipynb").read_text() == "My answers"
