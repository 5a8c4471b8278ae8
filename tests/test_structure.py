"""The package keeps the shape that the manual's page on its structure describes."""

import ast
import inspect
import pkgutil
import re
from collections import defaultdict

import pytest
from helpers import ROOT

import xaibook as xb
from xaibook import report

PACKAGE = ROOT / "src/xaibook"


def test_the_shared_core_stays_small():
    files = [path for name in ("models", "explainers", "metrics") for path in (PACKAGE / name).rglob("*.py")]
    assert 0 < sum(len(path.read_text().splitlines()) for path in files) <= 5000


def test_a_types_name_has_one_meaning():
    homes = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            target = node.targets[0] if isinstance(node, ast.Assign) else None
            name = node.name if isinstance(node, ast.ClassDef) else getattr(target, "id", "")
            if re.fullmatch("[A-Z][a-z].*", name):
                homes[name].append(path.name)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_the_page_on_the_structure_names_files_that_exist():
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "book/manual/structure.md").read_text()))
    files = [*PACKAGE.rglob("*"), *ROOT.glob("[!.]*/*"), *ROOT.iterdir()]
    paths = [f"{path}/" if path.is_dir() else str(path) for path in files]
    assert len(named) > 30
    assert {name for name in named if not any(path.endswith(f"/{name}") for path in paths)} == set()


@pytest.mark.parametrize("name", [*xb.__all__, *(f"report.{name}" for name in report.__all__)])
def test_a_public_function_documents_each_argument(name):
    public = pkgutil.resolve_name(f"xaibook.{name}")
    assert inspect.getdoc(public)
    if inspect.isfunction(public):
        words = set(re.findall(r"\w+", public.__doc__))
        assert inspect.signature(public).parameters.keys() - words == set()
