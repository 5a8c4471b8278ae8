"""`xaibook lab` and `xaibook homework`: notebooks for a student to work in."""

import os
from collections.abc import Sequence
from hashlib import sha256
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
WRITTEN = ".xaibook-copies"  # the checksum of each copy as it was written


def write_lab(out: Path, *, site_is_served: bool) -> list[str]:
    """Write each chapter's copy in `out`, but for those that the reader has changed, which are returned."""
    _check_folder(out)
    repository = find_repository()
    pages = SERVED_SITE if site_is_served else None
    record = out / WRITTEN
    untouched = set(record.read_text("utf-8").split()) if record.is_file() else set()
    beside = {name: notebook.headings() for name, notebook in chapters().items()}
    kept = []
    for name, notebook in chapters().items():
        content = _encoded(readers_copy(notebook.read(), repository, site=pages, beside=beside))
        file = out / f"{name}.ipynb"
        if os.path.lexists(file) and sha256(file.read_bytes()).hexdigest() not in untouched:
            kept.append(name)
        else:
            untouched.add(sha256(content).hexdigest())
            _write(record, "\n".join(sorted(untouched)).encode())
            _write(file, content)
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
    _check_folder(out)
    sheet = lessons()[lesson].read()
    sheet.cells = [cell for cell in sheet.cells if not has_tag(cell, "starter" if solutions else "answer")]
    content = _encoded(readers_copy(sheet, find_repository()))
    if os.path.lexists(file) and file.read_bytes() != content:
        raise InputError(f"{file} exists, and may hold someone's work. Move it, or give another --out.")
    _write(file, content)
    return file


def _check_folder(out: Path) -> None:
    if out.is_file():
        raise InputError(f"{out} is a file. Give --out a folder.")
    check_writable(out / WRITTEN)


def _encoded(notebook: NotebookNode) -> bytes:
    return str(nbformat.writes(notebook)).encode()


def _write(file: Path, content: bytes) -> None:
    with replacing(file) as draft:
        draft.write_bytes(content)
