"""`xaibook build`: run every notebook, make a page of each, and build a site from those and the manual.

Notebooks stay plain, so that they read well in Jupyter. Cell tags ask for what only the book can do:
`summary` moves a cell's output to the top, and `exercise` and `solution` get their boxes.
"""

import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import nbformat
import yaml
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

from xaibook import paths
from xaibook.errors import InputError, XaibookError
from xaibook.files import check_writable
from xaibook.publish.costs import costs_html
from xaibook.publish.digest import gathered_ledger, ledger_html, substitutions
from xaibook.publish.notebooks import chapters, has_tag, run_for_site
from xaibook.report.speed import speed_html

# Lists the files of the last build, so that the next one removes those and no others.
INVENTORY = ".xaibook-files"
# Their terms let a site show them. Of COCO, a gallery takes only the images that have a credit.
PUBLISHABLE = ("wm811k", "coco")
MOST_WORKERS = 4  # each holds a few gigabytes
_HIDDEN = ("hide-input", "hide-cell")
BRANCH = "colab"  # where the Pages workflow puts the copies: Colab opens notebooks only from GitHub
_INSTALL_CELL = """\
# In Colab, install the book's package. Anywhere else this does nothing.
import subprocess
import sys
from importlib.util import find_spec

if "google.colab" in sys.modules and not find_spec("xaibook"):
    source = {source!r}
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", source], check=True)"""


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
        # The first failure cancels the chapters that have not started.
        list(pool.map(partial(run_for_site, profile, work, environment), chapters()))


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


def self_installing(notebook: NotebookNode, repository: dict[str, str]) -> NotebookNode:
    source = f"git+{repository['url'].rstrip('/')}@{repository['branch']}"
    notebook.cells.insert(1, new_code_cell(_INSTALL_CELL.format(source=source), id="install"))
    return notebook


def colab_address(name: str, repository: dict[str, str]) -> str:
    project = repository["url"].removeprefix("https://github.com/").rstrip("/")
    return f"https://colab.research.google.com/github/{project}/blob/{BRANCH}/{name}.ipynb"


def as_page(notebook: NotebookNode, name: str, repository: dict[str, str]) -> NotebookNode:
    title, *cells = [
        cell for cell in notebook.cells if not has_tag(cell, "injected-parameters", "notebook-only")
    ]
    summary = [cell for cell in cells if has_tag(cell, "summary")]
    for cell in summary:
        cell.metadata["tags"] = ["summary", "hide-input"]
    for output in (output for cell in cells for output in cell.get("outputs", [])):
        if text := output.get("data", {}).get("text/markdown"):
            # Sphinx resolves links between notebooks in Markdown cells, but not in outputs.
            output.data["text/markdown"] = re.sub(r"(\]\([\w/]+)\.(?:ipynb|md)\b", r"\1.html", text)
    heading, _, opening = title.source.partition("\n")
    title.source = f"{heading}\n\n{_links(name, repository)}\n{opening}"
    body = _with_exercises(_folded([cell for cell in cells if not has_tag(cell, "summary")]), name)
    notebook.cells = [title, *summary, *body]
    return notebook


def summary_figure(notebook: NotebookNode) -> str:
    """Return the HTML of the figure with which an executed chapter opens."""
    outputs = [output for cell in notebook.cells if has_tag(cell, "summary") for output in cell.outputs]
    return "".join(output.get("data", {}).get("text/html", "") for output in outputs)


def _links(name: str, repository: dict[str, str]) -> str:
    colab = colab_address(name, repository)
    return (
        "```{container} xb-links\n"
        f"{{download}}`Download the notebook <../notebooks/{name}.ipynb>` · [Open in Colab]({colab}) · "
        "[How to run it](manual/running.md)\n```"
    )


def _folded(cells: list[NotebookNode]) -> list[NotebookNode]:
    """Put hidden code that shows nothing behind the same toggle as the hidden code after it."""
    result: list[NotebookNode] = []
    for cell in cells:
        alike = result and any(has_tag(cell, tag) and has_tag(result[-1], tag) for tag in _HIDDEN)
        if alike and cell.cell_type == result[-1].cell_type == "code" and not result[-1].outputs:
            cell.source = f"{result.pop().source}\n\n\n{cell.source}"
        result.append(cell)
    return result


def _with_exercises(cells: list[NotebookNode], name: str) -> list[NotebookNode]:
    result = []
    count = 0
    for cell in cells:
        if has_tag(cell, "exercise"):
            count += 1
            cell.source = f"````{{exercise}}\n:label: {name}-{count}\n\n{cell.source}\n````"
        if has_tag(cell, "solution"):
            start = new_markdown_cell(f"```{{solution-start}} {name}-{count}\n:class: dropdown\n```")
            result += [start, cell, new_markdown_cell("```{solution-end}\n```")]
        else:
            result.append(cell)
    return result
