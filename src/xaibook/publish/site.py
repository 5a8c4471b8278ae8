"""`xaibook build`: run the notebooks, make a page of each, and build a site from those and the manual."""

import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import nbformat
import yaml

from xaibook import paths
from xaibook.errors import InputError, XaibookError
from xaibook.files import check_writable
from xaibook.publish.copies import readers_copy
from xaibook.publish.digest import gathered_ledger, ledger_html, substitutions
from xaibook.publish.notebooks import chapters, find_chapter, run_for_site
from xaibook.publish.pages import as_page, summary_figure, without_links
from xaibook.publish.repository import find_repository
from xaibook.publish.reruns import Run
from xaibook.report.leaderboard import CHAPTER, leaderboard_html
from xaibook.report.speed import speed_html
from xaibook.store.recording import paper_of, read_intact

# Lists the files of the last build, so that the next one removes those and no others.
INVENTORY = ".xaibook-files"
# By paper. The other galleries draw photos that ship in packages.
GALLERY_DATA = {"wafer": "wm811k", "ascent": "cub", "fact": "imagenet75"}
PUBLIC_GALLERY_DATA = {"wafer": "wm811k", "fact": "coco_open"}
PUBLISHABLE = {"wm811k": "wm811k", "coco_open": "coco"}  # a site may show these; each with its folder
MOST_WORKERS = 4  # each holds a few gigabytes


def build_site(
    profile: str,
    out: Path,
    *,
    public: bool = False,
    only: Sequence[str] = (),
    runs: Sequence[Run] = (),
    get_data: bool = False,
) -> Path:
    """Build in a temporary folder, and touch `out` only once that has succeeded. Returns the front page.

    With `only`, the site has just those chapters and their references. The chapter of each of `runs` shows
    that run, and is not run again. `get_data` first downloads the data sets that the galleries draw on.
    """
    if out.is_file() or (any(out.glob("[!.]*")) and not (out / INVENTORY).is_file()):
        raise InputError(f"{out} holds files that are not a built book. Give --out a new or empty folder.")
    if public and profile == "paper":
        raise InputError("--public hides data sets that the paper profile needs. Leave one of the two out.")
    if public and runs:
        raise InputError("--public cannot tell which images your runs show. Leave it or --results out.")
    check_writable(out / "index.html")
    notebooks = {name: find_chapter(name) for name in only} or chapters()
    own = {run.chapter: run for run in runs if run.chapter in notebooks}
    to_run = [name for name in notebooks if name not in own]
    if get_data:
        _get_gallery_data(to_run, public=public)
    for notebook in map(notebooks.__getitem__, to_run):
        notebook.needs(notebook.resolve({"profile": profile})).check()
    with tempfile.TemporaryDirectory(prefix="xaibook-") as temporary:
        work = Path(temporary)
        book = _copy_sources(work)
        config = yaml.safe_load((book / "_config.yml").read_bytes())
        repository = find_repository()
        originals = {name: notebook.read() for name, notebook in notebooks.items()}
        _run_chapters(profile, work, _publishable_data(work) if public else paths.data_dir(), to_run)
        for name, original in originals.items():
            nbformat.write(readers_copy(original, repository), work / "notebooks" / f"{name}.ipynb")
            executed = own[name].annotated() if name in own else nbformat.read(book / f"{name}.ipynb", 4)
            (work / f"figure-{name}.html").write_text(summary_figure(executed), "utf-8")
            page = as_page(executed, name, repository)
            nbformat.write(without_links(page, only) if only else page, book / f"{name}.ipynb")
        if only:
            first, *others = [*notebooks, "bibliography"]
            contents = {"format": "jb-book", "root": first, "chapters": [{"file": name} for name in others]}
            (book / "_toc.yml").write_text(yaml.safe_dump(contents), "utf-8")
        else:
            for run in own.values():
                if run.results:
                    shutil.copytree(run.results, work / "results" / run.chapter)
            config["sphinx"]["config"]["myst_substitutions"] = _write_digests(work)
            (book / "_config.yml").write_text(yaml.safe_dump(config, sort_keys=False), "utf-8")
        print("Building HTML", file=sys.stderr)
        built = _build_html(book, strict=not own)  # a run of an earlier version may lack a linked section
        shutil.copytree(work / "notebooks", built / "notebooks")
        _install(built, out)
    return out / "index.html"


def _get_gallery_data(names: Sequence[str], *, public: bool) -> None:
    from xaibook.datasets.download import obtain

    wanted = PUBLIC_GALLERY_DATA if public else GALLERY_DATA
    for data in (data for paper, data in wanted.items() if paper in map(paper_of, names)):
        try:
            print(f"{data} is on hand: {obtain(data):,} images.", file=sys.stderr)
        except XaibookError as error:
            warnings.warn(f"The galleries will do without {data}. {error}", stacklevel=1)


def _write_digests(work: Path) -> dict[str, Any]:
    """Write the HTML that the pages beside the chapters include, and return what they can quote."""
    from xaibook.publish.costs import costs_html  # imports torch

    ledger = gathered_ledger(work / "results")
    parts = {
        "ledger": ledger_html(ledger),
        "leaderboard": leaderboard_html(read_intact(paths.results_dir() / CHAPTER)),
        "speed": speed_html(json.loads((paths.results_dir() / "bench.json").read_bytes())),
        "costs": costs_html(),
    }
    for name, html in parts.items():
        (work / f"{name}.html").write_text(html, "utf-8")
    return substitutions(ledger)


def _publishable_data(work: Path) -> Path:
    """Make a data folder from which no notebook can draw an image that may not be published."""
    (folder := work / "publishable").mkdir()
    for name, source in PUBLISHABLE.items():
        if (paths.data_dir() / source).is_dir():
            (folder / name).symlink_to(paths.data_dir() / source, target_is_directory=True)
    return folder


def _run_chapters(profile: str, work: Path, data: Path, names: Sequence[str]) -> None:
    """Run replays side by side, as each keeps about one core busy, and computations in turn."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = max(1, min(cores, MOST_WORKERS, len(names))) if profile == "book" else 1
    environment = {"XAIBOOK_DATA": str(data)}
    if workers > 1:
        environment["OMP_NUM_THREADS"] = str(cores // workers)
    # The longest go first, so that no core waits for one at the end.
    ordered = sorted(names, key=lambda name: -find_chapter(name).path.stat().st_size)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        # The first failure cancels the chapters that have not started.
        list(pool.map(partial(run_for_site, profile, work, environment), ordered))


def _copy_sources(work: Path) -> Path:
    clutter = shutil.ignore_patterns("_build", ".*", "results")
    for folder in ("book", "data"):
        shutil.copytree(
            paths.project_dir() / folder, work / folder, ignore=clutter, copy_function=shutil.copyfile
        )
        (work / folder).chmod(0o700)  # an installed copy may be read-only
    (work / "notebooks").mkdir()  # not copied, since a reader's own files gather in it
    return work / "book"


def _build_html(book: Path, *, strict: bool = True) -> Path:
    jupyter_book = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
    command = [*jupyter_book, "build", *["--warningiserror", "--keep-going"] * strict, "--quiet", str(book)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        said = done.stderr.split("Traceback (most recent call last)")[0].strip() or done.stderr.strip()
        raise XaibookError(f"Jupyter Book failed, and its warnings count as errors. Fix these:\n{said}")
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
