"""A papermill engine that shows a run's progress on the terminal, and keeps it out of the notebook."""

import re
import sys
import time
from typing import Any

from jupyter_client.manager import AsyncKernelManager
from nbformat import NotebookNode
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import NBClientEngine, NotebookExecutionManager, papermill_engines

ENGINE = "xaibook"
_BAR = re.compile(r"\r[^\r\n]*\n?|\x1b\[A")  # what tqdm writes
_LOG_SECONDS = 30  # between two bars, in a log that cannot redraw a line


class _Manager(AsyncKernelManager):
    async def shutdown_kernel(self, now: bool = False, restart: bool = False) -> None:  # type: ignore[override]
        """Ask an idle kernel to stop. The usual interrupt would make it print a KeyboardInterrupt."""
        await self._async_request_shutdown(restart)
        await self._async_finish_shutdown(restart=restart)
        await self._async_cleanup_resources(restart)


class _Client(PapermillNotebookClient):
    def __init__(self, manager: NotebookExecutionManager, *, show_steps: bool, **options: Any) -> None:
        super().__init__(manager, kernel_manager_class=_Manager, on_cell_start=self._announce, **options)
        headings = {
            index: titles[-1]
            for index, cell in enumerate(self.nb.cells)
            if cell.cell_type == "markdown" and (titles := re.findall(r"^## (.+)", cell.source, re.MULTILINE))
        }
        self.steps = {
            index: f"[{n}/{len(headings)}] {headings[index]}" for n, index in enumerate(headings, 1)
        }
        self.show_steps = show_steps
        self.started = time.monotonic()
        self.logged = -float("inf")

    def _announce(self, cell: NotebookNode, cell_index: int) -> None:
        if self.show_steps and cell_index in self.steps:
            minutes, seconds = divmod(round(time.monotonic() - self.started), 60)
            print(f"{self.steps[cell_index]} (after {minutes}:{seconds:02})", file=sys.stderr)

    def output(
        self, outs: list[NotebookNode], msg: dict[str, Any], display_id: str | None, cell_index: int
    ) -> Any:
        content = msg["content"]
        if msg["msg_type"] == "stream" and content["name"] == "stderr":
            self._show(content["text"])
            content["text"] = _BAR.sub("", content["text"]).strip("\n")
            if not content["text"].strip():
                return None
            content["text"] += "\n"
        return super().output(outs, msg, display_id, cell_index)

    def _show(self, text: str) -> None:
        if not sys.stderr.isatty():
            bars = [bar.strip() for bar in _BAR.findall(text) if "|" in bar]
            lines = _BAR.sub("", text).splitlines()
            if bars and time.monotonic() > self.logged + _LOG_SECONDS:
                self.logged = time.monotonic()
                lines.append(bars[-1])
            text = "".join(f"{line}\n" for line in lines if line.strip())
        print(text, end="", file=sys.stderr, flush=True)


class _Engine(NBClientEngine):
    @classmethod
    def execute_managed_notebook(cls, nb_man: Any, kernel_name: str, **options: Any) -> Any:
        wanted = {name: options[name] for name in ("config", "show_steps")}
        return _Client(nb_man, kernel_name=kernel_name, startup_timeout=120, **wanted).execute()


papermill_engines.register(ENGINE, _Engine)
