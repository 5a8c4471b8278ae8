"""`xaibook build`: run every notebook, and bind the results and the manual into a site."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd
import yaml

from xaibook import paths
from xaibook.errors import InputError, XaibookError
from xaibook.experiments.recording import read_recording
from xaibook.publish.notebooks import chapters
from xaibook.publish.pages import as_page
from xaibook.report.claims import COLUMNS
from xaibook.report.speed import speed_html
from xaibook.report.tables import folded_ledger

# Lists the files of the last build, so that the next one removes those and no others.
INVENTORY = ".xaibook-files"


def build_site(profile: str, out: Path) -> Path:
    """Build in a temporary folder, and touch `out` only once that has succeeded. Returns the front page."""
    if out.is_file() or (any(out.glob("[!.]*")) and not (out / INVENTORY).is_file()):
        raise InputError(f"{out} holds files that are not a built book. Give --out a new or empty folder.")
    with tempfile.TemporaryDirectory(prefix="xaibook-") as temporary:
        work = Path(temporary)
        book = _copy_sources(work)
        repository = yaml.safe_load((book / "_config.yml").read_bytes())["repository"]
        claims: dict[str, list[dict[str, Any]]] = {}
        for name, notebook in chapters().items():
            parameters = notebook.resolve({"profile": profile, "results_dir": work / "results" / name})
            print(f"Running {name} ({profile}, {parameters.mode})", file=sys.stderr)
            page = book / f"{name}.ipynb"
            notebook.execute(parameters, page)
            nbformat.write(as_page(nbformat.read(page, as_version=4), name, repository), page)
            if not notebook.is_live():
                paper = name.removesuffix("_controls")
                claims[paper] = claims.get(paper, []) + read_recording(work / "results" / name).claims
        for paper, rows in claims.items():
            (work / f"ledger-{paper}.html").write_text(
                folded_ledger(pd.DataFrame(rows, columns=COLUMNS)), "utf-8"
            )
        speed = json.loads((paths.results_dir() / "bench.json").read_bytes())
        (work / "speed.html").write_text(speed_html(speed), "utf-8")
        print("Binding the book", file=sys.stderr)
        _install(_bind(book), out)
    return out / "index.html"


def _copy_sources(work: Path) -> Path:
    clutter = shutil.ignore_patterns("_build", ".*", "results")
    for folder in ("book", "notebooks", "data"):
        shutil.copytree(
            paths.project_dir() / folder, work / folder, ignore=clutter, copy_function=shutil.copyfile
        )
        (work / folder).chmod(0o700)  # an installed copy may be read-only
    return work / "book"


def _bind(book: Path) -> Path:
    jupyter_book = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
    done = subprocess.run(
        [*jupyter_book, "build", "--warningiserror", "--keep-going", "--quiet", str(book)],
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        warnings = done.stderr.split("Traceback (most recent call last)")[0].strip() or done.stderr.strip()
        raise XaibookError(f"Jupyter Book failed, and its warnings count as errors. Mend these:\n{warnings}")
    return book / "_build" / "html"


def _install(built: Path, out: Path) -> None:
    files = {path.relative_to(built).as_posix() for path in built.rglob("*") if path.is_file()}
    inventory = out / INVENTORY
    former = set(inventory.read_text("utf-8").splitlines()) if inventory.is_file() else set()
    out.mkdir(parents=True, exist_ok=True)
    inventory.write_text("\n".join(sorted(files | former)), "utf-8")
    shutil.copytree(built, out, dirs_exist_ok=True)
    for path in list(out.rglob("*")):
        if path.relative_to(out).as_posix() in former - files:
            path.unlink()
    inventory.write_text("\n".join(sorted(files)), "utf-8")
