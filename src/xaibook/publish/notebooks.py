"""Find the chapters' notebooks, read their parameters without running them, and run them by papermill."""

import ast
import logging
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import nbformat
from traitlets.config import Config

from xaibook import papers, paths
from xaibook.errors import InputError, XaibookError, unknown
from xaibook.publish.parameters import HOW_TO_RUN, Parameters, Profiles, resolve

if TYPE_CHECKING:
    from xaibook.publish.needs import Needs


@dataclass(frozen=True)
class Notebook:
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    def read(self) -> nbformat.NotebookNode:
        return nbformat.read(self.path, as_version=4)

    def title(self) -> str:
        return str(self.read().cells[0].source.splitlines()[0].lstrip("# "))

    def about(self) -> dict[str, Any]:
        """Read from the metadata the `paper`'s short title, and the claims that the `readme` quotes."""
        return {"paper": self.name, "readme": [], **self.read().metadata.get("xaibook", {})}

    def headings(self) -> list[str]:
        return headings(self.read())

    def is_live(self) -> bool:
        """Say whether it computes all that it shows each time it runs, and so has no rows and no claims."""
        return bool(self._sources("live"))

    def profiles(self) -> Profiles:
        """Read the literal that the cell tagged `profiles` assigns."""
        statement: Any = ast.parse(self._required("profiles")).body[0]
        return ast.literal_eval(statement.value)

    def resolve(self, given: Mapping[str, Any]) -> Parameters:
        self._required("parameters")
        return resolve(self.profiles(), {**given, "mode": "compute"} if self.is_live() else given)

    def resolve_computing(self, given: Mapping[str, Any]) -> Parameters:
        parameters = self.resolve({"mode": "compute", **given})
        if parameters.mode == "replay":
            raise InputError("`xaibook run` always computes. To replay recorded rows, use `xaibook build`.")
        return parameters

    def needs(self, parameters: Parameters) -> "Needs":
        """Run the cell tagged `needs`, which reads nothing but the parameters."""
        from xaibook.publish.needs import Needs  # imports torch

        papers.load()  # a paper may register the data set that it needs
        declared: dict[str, Any] = {}
        names = {"p": SimpleNamespace(**parameters.values), "chapter": SimpleNamespace(needs=declared.update)}
        exec("\n".join(self._sources("needs")), names)
        return Needs(**declared).for_run(parameters)

    def execute(self, parameters: Parameters, output: Path, *, show_steps: bool = False) -> None:
        """Run every cell, in the current folder. `output` is replaced only if all of them succeed."""
        import papermill  # slow to import, and `xaibook list` has no need of it

        from xaibook.publish.progress import ENGINE

        partial = output.with_suffix(".partial.ipynb")
        how = {name: getattr(parameters, name) for name in HOW_TO_RUN}
        output.parent.mkdir(parents=True, exist_ok=True)
        logging.getLogger("papermill").setLevel(logging.ERROR)
        failure = f"The chapter {self.name} stopped"
        try:
            with tempfile.TemporaryDirectory() as sockets:
                executed = papermill.execute_notebook(
                    _literal(self.path),
                    _literal(partial),
                    how | parameters.changes,
                    kernel_name="python3",
                    language="python",
                    progress_bar=False,
                    request_save_on_cell_execute=False,
                    engine_name=ENGINE,
                    show_steps=show_steps,
                    config=_kernel_config(Path(sockets)),
                )
        except papermill.PapermillExecutionError as error:
            raise XaibookError(
                f"{failure}: {error.evalue} ({error.ename} in cell {error.exec_count})"
            ) from error
        except RuntimeError as error:  # a dead kernel
            raise XaibookError(f"{failure}: {error}. If memory ran out, lower batch_size.") from error
        for number, cell in enumerate(executed.cells, 1):
            # papermill takes sys.exit(0) for success.
            if cell.cell_type == "code" and any(shown.output_type == "error" for shown in cell.outputs):
                raise XaibookError(f"{failure}: cell {number} exited before the end. Remove its exit call.")
        partial.replace(output)

    def _sources(self, tag: str) -> list[str]:
        return [cell.source for cell in self.read().cells if has_tag(cell, tag)]

    def _required(self, tag: str) -> str:
        if sources := self._sources(tag):
            return sources[0]
        raise InputError(
            f"{self.path.name} has no cell tagged {tag!r}, so its parameters would have no effect."
        )


def headings(notebook: nbformat.NotebookNode) -> list[str]:
    texts = (cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    return [line.lstrip("# ") for text in texts for line in text.splitlines() if line.startswith("#")]


def has_tag(cell: nbformat.NotebookNode, *tags: str) -> bool:
    return any(tag in cell.metadata.get("tags", []) for tag in tags)


def _literal(path: Path) -> str:
    """Escape a path: papermill reads its braces as a template, and some prefixes as addresses."""
    return str(path.absolute()).replace("{", "{{").replace("}", "}}")


def _kernel_config(sockets: Path) -> Config:
    """Reach the kernel through private socket files where the system has them: ipykernel warns about TCP."""
    private = {"KernelManager": {"transport": "ipc", "ip": str(sockets / "k")}}
    # A socket's path may be only about 100 bytes long.
    return Config(private if sys.platform != "win32" and len(str(sockets).encode()) < 90 else {})


def chapters() -> dict[str, Notebook]:
    return {path.stem: Notebook(path) for path in sorted((paths.project_dir() / "notebooks").glob("*.ipynb"))}


def find_chapter(name: str) -> Notebook:
    if name not in chapters():
        raise unknown("chapter", name, chapters())
    return chapters()[name]


def run_for_site(profile: str, work: Path, environment: dict[str, str], name: str) -> None:
    """Run a chapter in one of `xaibook build`'s processes, which import this module and so no torch."""
    os.environ.update(environment)  # the kernel inherits them
    notebook = find_chapter(name)
    parameters = notebook.resolve({"profile": profile, "results_dir": work / "results" / name})
    print(f"Running {name} ({profile}, {parameters.mode})", file=sys.stderr)
    notebook.execute(parameters, work / "book" / f"{name}.ipynb")
