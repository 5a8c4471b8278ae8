"""`xaibook lab` and `xaibook homework`: notebooks for a student to work in."""

import os
from collections.abc import Sequence
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from xaibook import paths
from xaibook.errors import InputError, unknown
from xaibook.files import check_writable, replacing
from xaibook.publish.copies import readers_copy
from xaibook.publish.notebooks import Notebook, chapters, has_tag
from xaibook.publish.repository import find_repository
from xaibook.publish.site import INVENTORY

SERVED_SITE = "/static/"  # where Jupyter serves a further folder; its own viewer would drop a page's styles


def write_lab(out: Path, *, site_is_served: bool) -> list[str]:
    """Write each chapter's copy that `out` lacks, and return the chapters whose copy there differs."""
    check_writable(out / "primer.ipynb")
    repository = find_repository()
    pages = SERVED_SITE if site_is_served else None
    kept = []
    for name, notebook in chapters().items():
        copy = readers_copy(notebook.read(), repository, site=pages, beside=chapters())
        if not _write_if_absent(copy, out / f"{name}.ipynb"):
            kept.append(name)
    return kept


def start_lab(out: Path, site: Path, options: Sequence[str]) -> None:
    """Run JupyterLab in the folder `out` until it is stopped. It also serves the built book in `site`."""
    from jupyterlab.labapp import LabApp

    served = [f"--ServerApp.extra_static_paths={site.resolve()}"] if is_built(site) else []
    os.chdir(out)
    LabApp.launch_instance(["--LabApp.default_url=/lab/tree/primer.ipynb", *served, *options])


def is_built(site: Path) -> bool:
    return (site / INVENTORY).is_file() and (site / "ledger.html").is_file()


def lessons() -> dict[str, Notebook]:
    sheets = sorted((paths.project_dir() / "book" / "homework").glob("lesson_*.ipynb"))
    return {path.stem.removeprefix("lesson_"): Notebook(path) for path in sheets}


def write_homework(lesson: str, out: Path, *, solutions: bool = False) -> Path:
    """Write a lesson's sheet with its starter cells, or with its solutions in their place."""
    if lesson not in lessons():
        raise unknown("lesson", lesson, lessons())
    file = out / f"lesson_{lesson}{'_solutions' if solutions else ''}.ipynb"
    check_writable(file)
    sheet = lessons()[lesson].read()
    sheet.cells = [cell for cell in sheet.cells if not has_tag(cell, "starter" if solutions else "answer")]
    if not _write_if_absent(readers_copy(sheet, find_repository()), file):
        raise InputError(f"{file} exists, and may hold someone's work. Move it, or give another --out.")
    return file


def _write_if_absent(notebook: NotebookNode, file: Path) -> bool:
    """Say whether `file` now holds `notebook`. A reader's own changes are never replaced."""
    content = nbformat.writes(notebook).encode()
    if not os.path.lexists(file):
        with replacing(file) as draft:
            draft.write_bytes(content)
    return file.read_bytes() == content
