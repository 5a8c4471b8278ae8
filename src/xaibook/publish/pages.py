"""An executed notebook as a page of the book.

Notebooks stay plain, so that they read well in Jupyter. Cell tags ask for what only the book can do:
`summary` moves a cell's output to the top, and `exercise` and `solution` get their boxes.
"""

import re
from typing import Any

from nbformat.v4 import new_markdown_cell

from xaibook.publish.colab import colab_address

_HIDDEN = ("hide-input", "hide-cell")


def as_page(notebook: Any, name: str, repository: dict[str, str]) -> Any:
    title, *cells = [
        cell for cell in notebook.cells if not _has(cell, "injected-parameters", "notebook-only")
    ]
    summary = [cell for cell in cells if _has(cell, "summary")]
    for cell in summary:
        cell.metadata["tags"] = ["summary", "remove-input"]
    for output in (each for cell in cells for each in cell.get("outputs", [])):
        if text := output.get("data", {}).get("text/markdown"):
            # Sphinx resolves links between notebooks in Markdown cells, but not in outputs.
            output.data["text/markdown"] = re.sub(r"(\]\([\w/]+)\.(?:ipynb|md)\b", r"\1.html", text)
    heading, _, opening = title.source.partition("\n")
    title.source = f"{heading}\n\n{_links(name, repository)}\n{opening}"
    body = _with_exercises(_folded([cell for cell in cells if not _has(cell, "summary")]), name)
    notebook.cells = [title, *summary, *body]
    return notebook


def summary_figure(notebook: Any) -> str:
    """The HTML of the figure with which an executed chapter opens."""
    outputs = [each for cell in notebook.cells if _has(cell, "summary") for each in cell.outputs]
    return "".join(each.get("data", {}).get("text/html", "") for each in outputs)


def _has(cell: Any, *tags: str) -> bool:
    return any(tag in cell.metadata.get("tags", []) for tag in tags)


def _links(name: str, repository: dict[str, str]) -> str:
    colab = colab_address(name, repository)
    return (
        "```{container} xb-links\n"
        f"{{download}}`Download the notebook <../notebooks/{name}.ipynb>` · [Open in Colab]({colab}) · "
        "[How to run it](manual/running.md)\n```"
    )


def _folded(cells: list[Any]) -> list[Any]:
    """Put hidden code that shows nothing behind the same toggle as the hidden code after it."""
    result: list[Any] = []
    for cell in cells:
        alike = result and any(_has(cell, tag) and _has(result[-1], tag) for tag in _HIDDEN)
        if alike and not result[-1].outputs:
            cell.source = f"{result.pop().source}\n\n\n{cell.source}"
        result.append(cell)
    return result


def _with_exercises(cells: list[Any], name: str) -> list[Any]:
    result, count = [], 0
    for cell in cells:
        if _has(cell, "exercise"):
            count += 1
            cell.source = f"````{{exercise}}\n:label: {name}-{count}\n\n{cell.source}\n````"
        if _has(cell, "solution"):
            start = new_markdown_cell(f"```{{solution-start}} {name}-{count}\n:class: dropdown\n```")
            result += [start, cell, new_markdown_cell("```{solution-end}\n```")]
        else:
            result.append(cell)
    return result
