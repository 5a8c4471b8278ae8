"""A Sphinx extension that links each glossary term where a page's prose first uses it."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.nodes import make_refnode

_NOT_PROSE = (
    nodes.reference, nodes.literal, nodes.math, nodes.raw, nodes.citation, nodes.thead, nodes.definition_list,
)  # fmt: skip


def setup(app: Sphinx) -> None:
    app.connect("doctree-resolved", _link_terms)


def term_pattern(terms: Iterable[str]) -> re.Pattern[str]:
    """Match any of `terms` as a whole word, the longest first. A match's group is named for its index."""
    choices = []
    for index, term in enumerate(terms):
        # Only an ordinary word may change its capital, so that "RISE" is not found in "rise".
        first = f"[{term[0]}{term[0].lower()}]" if term.split()[0][1:].islower() else re.escape(term[0])
        rest = r"\s+".join(map(re.escape, term[1:].split(" "))).replace("'", "['\u2019]")  # typeset or not
        choices.append((len(term), f"(?P<term{index}>{first}{rest}s?)"))
    return re.compile(
        rf"(?<![\w-])(?:{'|'.join(text for _, text in sorted(choices, reverse=True))})(?![\w+-])"
    )


def _link_terms(app: Sphinx, doctree: nodes.document, page: str) -> None:
    objects = app.env.domaindata["std"]["objects"]
    targets = {name: place for (kind, name), place in objects.items() if kind == "term" and place[0] != page}
    if not targets:
        return
    terms = list(targets)
    pattern, linked = term_pattern(terms), set()
    for paragraph in list(doctree.findall(nodes.paragraph)):
        _join_lines(paragraph)
    for text in list(_prose(doctree)):
        words, start = text.astext(), 0
        parts: list[nodes.Node] = []
        for match in pattern.finditer(words):
            if (term := terms[int(str(match.lastgroup).removeprefix("term"))]) not in linked:
                linked.add(term)
                glossary, anchor = targets[term]
                link = make_refnode(app.builder, page, glossary, anchor, nodes.Text(match[0]))
                link["classes"].append("xb-term")
                parts += [nodes.Text(words[start : match.start()]), link]
                start = match.end()
        if parts:
            # By identity, since `replace` would take the first node with an equal text.
            at = [child is text for child in text.parent].index(True)
            text.parent[at : at + 1] = [*parts, nodes.Text(words[start:])]


def _join_lines(paragraph: nodes.paragraph) -> None:
    """Make one text of each run of lines, since a term of two words may break between them."""
    children: list[nodes.Node] = []
    for is_text, run in groupby(paragraph.children, lambda child: isinstance(child, nodes.Text)):
        alike = list(run)
        children += [nodes.Text("".join(child.astext() for child in alike))] if is_text else alike
    paragraph[:] = children


def _prose(doctree: nodes.document) -> Iterator[nodes.Text]:
    for text in doctree.findall(nodes.Text):
        around = [text.parent]
        while around[-1].parent is not None:
            around.append(around[-1].parent)
        in_paragraph = any(isinstance(node, nodes.paragraph) for node in around)
        if in_paragraph and not any(isinstance(node, _NOT_PROSE) for node in around) and not _in_tag(text):
            yield text


def _in_tag(text: nodes.Text) -> bool:
    """Say whether inline HTML, such as a badge's link, opens just before `text`."""
    before = next((left for left, right in pairwise(text.parent.children) if right is text), None)
    return isinstance(before, nodes.raw) and not before.astext().startswith("</")
