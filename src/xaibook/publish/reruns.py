"""A reader's own runs of a chapter: where each is kept, and how its claims stand beside the recorded ones."""

import hashlib
import json
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from xaibook import paths
from xaibook.errors import InputError, XaibookError, describe
from xaibook.files import check_writable, replacing
from xaibook.publish.notebooks import chapters, find_chapter
from xaibook.publish.parameters import HOW_TO_RUN, Parameters
from xaibook.report.claims import as_ledger
from xaibook.report.display import render
from xaibook.report.ledger import beside_recorded
from xaibook.report.tables import Table
from xaibook.store import recording


@dataclass(frozen=True)
class Run:
    """An executed notebook, and its folder of results unless the chapter is live."""

    chapter: str
    notebook: Path
    results: Path | None
    recorded: list[dict[str, Any]] | None = None  # the book's claims before the run, which --record replaces

    def claims(self) -> Table | None:
        """Tabulate each of its claims beside the recorded one. None if the chapter has no claims."""
        ours = recording.read_ledger(self.results) if self.results else []
        theirs = _recorded_claims(self.chapter) if self.recorded is None else self.recorded
        return beside_recorded(as_ledger(ours), as_ledger(theirs)) if ours or theirs else None

    def annotated(self) -> NotebookNode:
        """Return the notebook with a first line that says whose run it is, and with its claims at the end."""
        notebook = _read(self.notebook)
        command = recording.read_manifest(self.results).get("command") if self.results else None
        banner = _showing(render("own_run.html", command=command))
        notebook.cells.insert(1, banner)
        banner.metadata["tags"].append("banner")
        if claims := self.claims():
            notebook.cells += [new_markdown_cell("## This run beside the recorded one")]
            notebook.cells += [_showing(claims._repr_html_())]
        return notebook


def _recorded_claims(chapter: str) -> list[dict[str, Any]]:
    with suppress(XaibookError):  # it is not recorded, or --record is about to replace a damaged recording
        return recording.read_ledger(paths.results_dir() / chapter)
    return []


def _showing(html: str) -> NotebookNode:
    output = new_output("display_data", {"text/html": str(html)})
    # A page leaves out a cell that has no source.
    return new_code_cell("pass", outputs=[output], metadata={"tags": ["remove-input"]})


def _read(notebook: Path) -> NotebookNode:
    try:
        return nbformat.read(notebook, as_version=4)
    except (OSError, ValueError, nbformat.ValidationError) as error:
        raise InputError(
            f"Cannot read {notebook} ({describe(error)}). A page is made from the notebook that the run "
            "wrote beside the results, so keep the two together."
        ) from error


def _digest(notebook: Path) -> str:
    """Hash the parameters that papermill gave an executed notebook, but for those that change no result."""
    return _hashed(_read(notebook).metadata.get("papermill", {}).get("parameters", {}))


def _hashed(given: Mapping[str, Any]) -> str:
    deciding = {name: value for name, value in given.items() if name not in HOW_TO_RUN}
    deciding |= {name: given.get(name, HOW_TO_RUN[name]) for name in ("profile", "precision")}
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:8]


def find_runs(folders: Sequence[Path], only: Sequence[str] = ()) -> list[Run]:
    """Find one run for each chapter, or each of `only`, in folders of results or folders of runs."""
    runs: dict[str, dict[str, Run]] = {}
    for folder in folders:
        manifests = [*folder.glob(recording.MANIFEST)] or sorted(folder.glob(f"[!.]*/{recording.MANIFEST}"))
        if not manifests:
            raise InputError(f"{folder} holds no results. Give the folder that `xaibook run` wrote.")
        for results in (manifest.parent.resolve() for manifest in manifests):
            name = recording.read_intact(results).manifest.get("chapter")
            if name not in chapters():
                raise InputError(f"{results} holds the results of no chapter of this book.")
            if name in only or not only:
                notebook = _notebook_of(results)
                runs.setdefault(name, {})[_digest(notebook)] = Run(name, notebook, results)
    for name, alike in runs.items():
        if len(alike) > 1:
            listed = ", ".join(str(run.results) for run in alike.values())
            raise InputError(f"There are {len(alike)} runs of {name}. Give --results one of them: {listed}")
    return [run for alike in runs.values() for run in alike.values()]


def run_chapter(name: str, given: Mapping[str, Any], out: Path, *, record: bool) -> Run:
    """Compute a chapter into the folder `out`, under a name that follows its parameters."""
    notebook = find_chapter(name)
    if record and notebook.is_live():
        raise InputError(f"{name} is computed whenever the book is built, so it has nothing to --record.")
    parameters = notebook.resolve_computing(given)
    if record:
        _check_recordable(parameters)
    latest = out / f"{name}-{parameters.profile}.ipynb"
    how = {"profile": parameters.profile, "precision": parameters.precision}
    output = latest.with_stem(f"{latest.stem}-{_hashed(how | parameters.changes)}")
    results = None if notebook.is_live() else Path(parameters.results_dir or output.with_suffix(""))
    for path in (output, latest):
        check_writable(path)
    if results:
        for folder in {results, latest.with_suffix("")}:
            recording.check_replaceable(folder)
        check_writable(beside := _notebook_of(results))
        if parameters.results_dir and beside.exists() and not results.exists():
            raise InputError(f"The run's notebook would replace {beside}. Choose another results_dir.")
    # Version 0.1.0 wrote every run to the name that now holds a copy of the latest.
    with suppress(InputError):  # there is none, or it is no notebook
        if not (home := latest.with_stem(f"{latest.stem}-{_digest(latest)}")).exists():
            _copy(latest, latest.with_suffix(""), home)
    notebook.execute(
        replace(parameters, results_dir=str(results) if results else None), output, show_steps=True
    )
    for target in {latest.resolve(), *([_notebook_of(results)] if results else [])} - {output.resolve()}:
        _copy(output, results, target)
    recorded = _recorded_claims(name)
    if record and results:
        _record(results, name)
    return Run(name, output, results, recorded)


def _notebook_of(results: Path) -> Path:
    return results.resolve().with_name(f"{results.resolve().name}.ipynb")


def _copy(notebook: Path, results: Path | None, target: Path) -> None:
    """Copy an executed notebook to `target`, and its results beside that."""
    if results and results.is_dir() and results.resolve() != target.with_suffix("").resolve():
        with replacing(target.with_suffix("")) as draft:
            shutil.copytree(results, draft)
    with replacing(target) as draft:
        shutil.copyfile(notebook, draft)


def _check_recordable(parameters: Parameters) -> None:
    if not parameters.as_recorded():
        raise InputError(
            "--record stores what the book prints, so it takes the book profile unchanged. Edit the profile "
            "in the notebook, or leave --record out: the results are saved beside the notebook anyway."
        )
    if not paths.in_checkout():
        raise InputError(
            "--record updates data/results/ in a checkout. Clone the repository and run it there."
        )


def _record(results: Path, name: str) -> None:
    run = recording.read_intact(results)
    scores = run.tables["scores"]
    broken = [*recording.failed_rows(run.tables), *scores.loc[scores["status"] == "unavailable", "detail"]]
    if broken:
        raise XaibookError(
            f"Nothing was recorded, because {len(broken)} rows failed or lack weights. The first says: "
            f"{broken[0]} Fix it and rerun; the other rows are in the cache."
        )
    run.manifest["command"] += " --record"
    run.write(paths.results_dir() / name)
