"""The manual's page on adding a paper, followed to the letter in a copy of the project."""

import re
import shutil
import sys
from dataclasses import dataclass

import nbformat
import pytest
from helpers import ROOT, run
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

import xaibook as xb
from xaibook.datasets.catalog import DATASETS
from xaibook.experiments.studies import STUDIES
from xaibook.experiments.training import NETWORKS

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "book/manual/paper.md").read_text(), re.DOTALL)
MODULE, CELLS = "\n".join(BLOCKS[:3]), BLOCKS[3:]


@pytest.fixture(autouse=True)
def registries():
    before = [(registry, dict(registry)) for registry in (DATASETS, NETWORKS, STUDIES)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


@pytest.mark.slow
def test_a_folder_and_a_notebook_are_recorded_replayed_and_verified(tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "src", project / "src")
    (folder := project / "src/xaibook/papers/bars").mkdir()
    (folder / "__init__.py").touch()
    (folder / "study.py").write_text(MODULE)
    tags = [["parameters"], ["profiles"], []]
    cells = [new_code_cell(code, metadata={"tags": tag}) for code, tag in zip(CELLS, tags, strict=True)]
    (project / "notebooks").mkdir()
    nbformat.write(
        new_notebook(cells=[new_markdown_cell("# Bars"), *cells]), project / "notebooks/bars.ipynb"
    )

    def succeeds(*words, module="xaibook", cache="cache"):
        done = run(
            *words, module=module, cwd=project, PYTHONPATH=project / "src", XAIBOOK_CACHE=tmp_path / cache
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def printed(notebook):
        outputs = nbformat.read(project / notebook, 4).cells[-1].outputs
        return next(output.text for output in outputs if output.get("name") == "stdout")

    succeeds("run", "bars", "--record")
    assert "bars: passed" in succeeds("verify", "bars")
    succeeds(
        "-k",
        "python3",
        "-l",
        "python",
        "notebooks/bars.ipynb",
        "replay.ipynb",
        module="papermill",
        cache="empty",
    )
    assert printed("replay.ipynb") == printed("runs/bars-book.ipynb")
    assert float(printed("replay.ipynb").split()[-1].rstrip(".")) > 0.2
    assert not (tmp_path / "empty").exists()


def test_classes_and_functions_are_passed_in_and_an_edit_is_never_served_from_the_cache(monkeypatch):
    chapter = xb.Chapter("mine", {"book": {}}, {"mode": "compute"})

    def results(source):
        monkeypatch.setitem(sys.modules, "mine", mine := type(sys)("mine"))
        exec(source.replace("@xb.register_network", "").replace("xb.register_dataset", "print"), vars(mine))
        net = chapter.train("Net", (mine.bar_net, {"width": 2}), mine.bars, 0, steps=3)
        return net, chapter.study(mine.Erasure, classifier=net).tables["drops"]["drop"].tolist()

    net, drops = results(MODULE)
    assert results(MODULE)[1] == drops
    assert results(MODULE.replace("intact - erased", "erased - intact"))[1] == [-drop for drop in drops]
    other, other_drops = results(MODULE.replace("nn.ReLU()", "nn.Tanh()"))
    assert other.weights != net.weights
    assert other_drops != drops
    assert results(MODULE.replace("/ 2,", "/ 3,"))[0].weights != net.weights


def test_a_study_that_could_be_mistaken_for_another_is_refused():
    chapter = xb.Chapter("mine", {"book": {}}, {"mode": "compute"})
    with pytest.raises(xb.XaibookError, match="belongs to BcosStudy"):
        type("Mine", (xb.Study,), {"kind": "bcos"})
    with pytest.raises(xb.XaibookError, match="sets its own `kind`"):
        chapter.study(dataclass(frozen=True, kw_only=True)(type("Mine", (STUDIES["bcos"],), {})))
    with pytest.raises(xb.XaibookError, match="must define datasets and run"):
        chapter.study(type("Empty", (xb.Study,), {"kind": "empty"}))
    with pytest.raises(xb.XaibookError, match="Put `@dataclass"):
        chapter.study(type("Plain", (STUDIES["bcos"],), {"kind": "plain"}))
    with pytest.raises(xb.XaibookError, match="already has a network called swin"):

        @xb.register_network
        def swin(channels, classes, side): ...
