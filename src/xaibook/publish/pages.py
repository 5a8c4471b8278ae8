"""From an executed notebook to a page of the book.

Notebooks stay plain, so that they read well in Jupyter. Cell tags ask for what only the book can do:
`summary` moves a cell's output to the top, and `exercise` and `solution` get their boxes.
"""

import re
from collections.abc import Collection

from nbformat import NotebookNode
from nbformat.v4 import new_markdown_cell

from xaibook.publish.copies import LINK
from xaibook.publish.notebooks import has_tag
from xaibook.publish.repository import Repository

_HIDDEN = ("hide-input", "hide-cell")
_SETUP_PROMPTS = {
    "code_prompt_show": "Show the parameters and imports",
    "code_prompt_hide": "Hide the parameters and imports",
}


def as_page(notebook: NotebookNode, name: str, repository: Repository | None) -> NotebookNode:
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
    body = _with_exercises(_folded([cell for cell in cells if not has_tag(cell, "summary", "banner")]), name)
    notebook.cells = [title, *(cell for cell in cells if has_tag(cell, "banner")), *summary, *body]
    return notebook


def summary_figure(notebook: NotebookNode) -> str:
    """Return the HTML of a chapter's figure for the front page: that tagged `cover`, or else its first."""
    tag = "cover" if any(has_tag(cell, "cover") for cell in notebook.cells) else "summary"
    outputs = [output for cell in notebook.cells if has_tag(cell, tag) for output in cell.outputs]
    return "".join(output.get("data", {}).get("text/html", "") for output in outputs)


def _links(name: str, repository: Repository | None) -> str:
    colab = f"[Open in Colab]({repository.colab(name)}) · " if repository else ""
    return (
        "```{container} xb-links\n"
        f"{{download}}`Download the notebook <../notebooks/{name}.ipynb>` · {colab}"
        "[How to run it](manual/running.md)\n```"
    )


def _folded(cells: list[NotebookNode]) -> list[NotebookNode]:
    """Put hidden code that shows nothing behind the same toggle as the hidden code after it."""
    result: list[NotebookNode] = []
    for cell in cells:
        alike = result and any(has_tag(cell, tag) and has_tag(result[-1], tag) for tag in _HIDDEN)
        if alike and cell.cell_type == result[-1].cell_type == "code" and not result[-1].outputs:
            if "mystnb" in cell.metadata:
                cell.metadata["mystnb"] = _SETUP_PROMPTS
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


def without_links(notebook: NotebookNode, pages: Collection[str]) -> NotebookNode:
    """Turn each link to another page than `pages` into its text."""

    def unlinked(text: str) -> str:
        return LINK.sub(lambda link: link[0] if link[2] in pages else link[1], text)

    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = unlinked(cell.source)
        for output in cell.get("outputs", []):
            if text := output.get("data", {}).get("text/markdown"):
                output.data["text/markdown"] = unlinked(text)
    return notebook
