"""A reader's copy of a notebook, for Jupyter and Colab: plain Markdown, with its plumbing collapsed."""

import re
from collections.abc import Mapping, Sequence
from functools import cache

from docutils.nodes import make_id
from myst_parser.mdit_to_docutils.base import default_slugify
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell
from pybtex.database import Entry, parse_file
from pybtex.richtext import Text

from xaibook import paths
from xaibook.errors import InputError
from xaibook.publish.notebooks import has_tag, headings
from xaibook.publish.repository import Repository

LINK = re.compile(r"\[([^][]*)\]\(([\w/]+)\.(?:ipynb|md|html)(?:#([^)]*))?\)")
_OWN_SECTION = re.compile(r"(?<=\]\(#)[\w-]+(?=\))")
_CITATION = re.compile(r"\{cite:([pt])\}`([^`]+)`")
_DOWNLOAD = re.compile(r"\{download\}`([^`<]+) <\.\./([^`>]+)>`")
_INSTALL_CELL = """\
# @title In Colab, install the book's package. Anywhere else this does nothing.
import subprocess
import sys
from importlib.util import find_spec

if "google.colab" in sys.modules and not find_spec("xaibook"):
    source = {source!r}
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", source], check=True)"""


def readers_copy(
    notebook: NotebookNode,
    repository: Repository | None,
    *,
    site: str | None = None,
    beside: Mapping[str, Sequence[str]] | None = None,
) -> NotebookNode:
    """Rewrite `notebook` so that it reads well outside the book, and return it.

    Args:
        notebook: A chapter or a homework sheet.
        repository: Where the book is published, if known. The copy then installs the package in Colab.
        site: The address of the built book, by default the repository's. With neither, a link to one of its
            pages becomes text.
        beside: The headings of each chapter whose copy lies in the same folder.
    """
    site = site or (repository.site if repository else None)
    anchors = _anchors(headings(notebook))
    cited: dict[str, str] = {}
    exercises = 0
    for cell in notebook.cells:
        # Code prints Markdown too, so its links are rewritten as well.
        cell.source = LINK.sub(lambda link: _link(link, site, beside or {}), cell.source)
        cell.source = _OWN_SECTION.sub(lambda anchor: anchors.get(anchor[0], anchor[0]), cell.source)
        if cell.cell_type == "code":
            _collapse(cell)
            continue
        cell.source = _CITATION.sub(lambda role: _citation(role, cited), cell.source)
        cell.source = _DOWNLOAD.sub(lambda role: _download(role, repository), cell.source)
        if has_tag(cell, "exercise"):
            exercises += 1
            cell.source = f"**Exercise {exercises}.** {cell.source}"
    if cited:
        listed = "\n".join(f"- {reference}" for reference in sorted(cited.values()))
        notebook.cells.append(new_markdown_cell(f"## References\n\n{listed}", id="references"))
    if repository:
        code = _INSTALL_CELL.format(source=f"git+{repository.url}@{repository.branch}")
        notebook.cells.insert(1, new_code_cell(code, id="install", metadata=_collapsed()))
    return notebook


def _collapsed() -> dict[str, object]:
    return {"jupyter": {"source_hidden": True}, "cellView": "form"}  # for JupyterLab, and for Colab


def _collapse(cell: NotebookNode) -> None:
    """Hide what a page hides, under a first line that JupyterLab and Colab show in its place."""
    if has_tag(cell, "hide-cell", "hide-input", "summary", "solution"):
        default = "Show the solution" if has_tag(cell, "solution") else "Show the code"
        title = cell.metadata.pop("mystnb", {}).get("code_prompt_show", default)
        cell.source = f"# @title {title}\n{cell.source}"
        cell.metadata.update(_collapsed())


def _anchors(titles: Sequence[str]) -> dict[str, str]:
    """Map each heading's anchor in the book to its anchor in Jupyter."""
    # A link in Markdown names MyST's slug, and one that code prints names the id on the page.
    return {name(title): title.replace(" ", "-") for title in titles for name in (make_id, default_slugify)}


def _link(link: re.Match[str], site: str | None, beside: Mapping[str, Sequence[str]]) -> str:
    text, page, anchor = link.groups()
    if page in beside:
        heading = _anchors(beside[page]).get(anchor)
        return f"[{text}]({page}.ipynb{f'#{heading}' if heading else ''})"
    return f"[{text}]({site}{page}.html{f'#{anchor}' if anchor else ''})" if site else text


def _download(role: re.Match[str], repository: Repository | None) -> str:
    text, file = role.groups()
    if repository:
        return f"[{text}]({repository.url}/blob/{repository.branch}/{file})"
    return f"{text} (`{file}`)"


@cache
def _bibliography() -> Mapping[str, Entry]:
    return parse_file(paths.project_dir() / "book" / "references.bib").entries


def _citation(role: re.Match[str], cited: dict[str, str]) -> str:
    """Write a citation by author and year, and add its full reference to `cited`."""
    labels = []
    for key in map(str.strip, role[2].split(",")):
        if key not in _bibliography():
            raise InputError(f"A notebook cites {key!r}. Add that key to book/references.bib.")
        fields, people = _bibliography()[key].fields, _bibliography()[key].persons["author"]
        names = [_plain(" ".join(person.prelast_names + person.last_names)) for person in people]
        authors = f"{names[0]} et al." if len(names) > 2 else " and ".join(names)
        label = f"{authors} ({fields['year']})" if role[1] == "t" else f"{authors}, {fields['year']}"
        labels.append(f"[{label}]({fields.get('url', '#References')})")
        venue = _plain(fields.get("booktitle") or fields.get("journal") or fields.get("url", ""))
        cited[key] = f"{authors} ({fields['year']}). *{_plain(fields['title'])}*. {venue}".strip()
    return "; ".join(labels) if role[1] == "t" else f"({'; '.join(labels)})"


def _plain(latex: str) -> str:
    return str(Text.from_latex(latex))
