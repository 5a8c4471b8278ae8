"""`xaibook build`: run every notebook, and build a site from the results and the manual."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbformat
import yaml

from xaibook import paths
from xaibook.errors import InputError, XaibookError
from xaibook.files import check_writable
from xaibook.publish.costs import costs_html
from xaibook.publish.digest import gathered_ledger, ledger_html, substitutions
from xaibook.publish.notebooks import chapters, find_chapter
from xaibook.publish.pages import as_page, self_installing, summary_figure
from xaibook.report.speed import speed_html

# Lists the files of the last build, so that the next one removes those and no others.
INVENTORY = ".xaibook-files"
# Their terms let a site show them. Of COCO, a gallery takes only the images that have a credit.
PUBLISHABLE = ("wm811k", "coco")
MOST_WORKERS = 4  # each holds a few gigabytes


def build_site(profile: str, out: Path, *, public: bool = False) -> Path:
    """Build in a temporary folder, and touch `out` only once that has succeeded. Returns the front page."""
    if out.is_file() or (any(out.glob("[!.]*")) and not (out / INVENTORY).is_file()):
        raise InputError(f"{out} holds files that are not a built book. Give --out a new or empty folder.")
    if public and profile == "paper":
        raise InputError("--public hides data sets that the paper profile needs. Leave one of the two out.")
    check_writable(out / "index.html")
    for notebook in chapters().values():
        notebook.needs(notebook.resolve({"profile": profile})).check()
    with tempfile.TemporaryDirectory(prefix="xaibook-") as temporary:
        work = Path(temporary)
        book = _copy_sources(work)
        config = yaml.safe_load((book / "_config.yml").read_bytes())
        repository = config["repository"]
        originals = {name: notebook.read() for name, notebook in chapters().items()}
        _run_chapters(profile, work, _publishable_data(work) if public else paths.data_dir())
        for name, original in originals.items():
            nbformat.write(self_installing(original, repository), work / "notebooks" / f"{name}.ipynb")
            executed = nbformat.read(book / f"{name}.ipynb", as_version=4)
            (work / f"figure-{name}.html").write_text(summary_figure(executed), "utf-8")
            nbformat.write(as_page(executed, name, repository), book / f"{name}.ipynb")

        ledger = gathered_ledger(work / "results")
        (work / "ledger.html").write_text(ledger_html(ledger), "utf-8")
        config["sphinx"]["config"]["myst_substitutions"] = substitutions(ledger)
        (book / "_config.yml").write_text(yaml.safe_dump(config, sort_keys=False), "utf-8")
        speed = json.loads((paths.results_dir() / "bench.json").read_bytes())
        (work / "speed.html").write_text(speed_html(speed), "utf-8")
        (work / "costs.html").write_text(costs_html(), "utf-8")
        print("Building HTML", file=sys.stderr)
        built = _build_html(book)
        shutil.copytree(work / "notebooks", built / "notebooks")
        _install(built, out)
    return out / "index.html"


def _publishable_data(work: Path) -> Path:
    """Make a data folder from which no notebook can draw an image that may not be published."""
    (folder := work / "publishable").mkdir()
    for name in PUBLISHABLE:
        if (paths.data_dir() / name).is_dir():
            (folder / name).symlink_to(paths.data_dir() / name, target_is_directory=True)
    return folder


def _run_chapters(profile: str, work: Path, data: Path) -> None:
    """Run replays side by side, as each keeps about one core busy, and computations in turn."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(cores, MOST_WORKERS) if profile == "book" else 1
    environment = {"XAIBOOK_DATA": str(data)}
    if workers > 1:
        environment["OMP_NUM_THREADS"] = str(cores // workers)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        runs = [pool.submit(_run_chapter, name, profile, work, environment) for name in chapters()]
        try:
            for run in runs:
                run.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _run_chapter(name: str, profile: str, work: Path, environment: dict[str, str]) -> None:
    os.environ.update(environment)  # this is a worker, and its kernel inherits them
    notebook = find_chapter(name)
    parameters = notebook.resolve({"profile": profile, "results_dir": work / "results" / name})
    print(f"Running {name} ({profile}, {parameters.mode})", file=sys.stderr)
    notebook.execute(parameters, work / "book" / f"{name}.ipynb")


def _copy_sources(work: Path) -> Path:
    clutter = shutil.ignore_patterns("_build", ".*", "results")
    for folder in ("book", "data"):
        shutil.copytree(
            paths.project_dir() / folder, work / folder, ignore=clutter, copy_function=shutil.copyfile
        )
        (work / folder).chmod(0o700)  # an installed copy may be read-only
    (work / "notebooks").mkdir()  # not copied, since a reader's own files gather in it
    return work / "book"


def _build_html(book: Path) -> Path:
    jupyter_book = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
    command = [*jupyter_book, "build", "--warningiserror", "--keep-going", "--quiet", str(book)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        warnings = done.stderr.split("Traceback (most recent call last)")[0].strip() or done.stderr.strip()
        raise XaibookError(f"Jupyter Book failed, and its warnings count as errors. Fix these:\n{warnings}")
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
