"""HTML that Jupyter, Colab and the book all show. Text is escaped where it enters."""

import base64
from dataclasses import dataclass, field, replace
from html import escape
from typing import ClassVar, Self

from xaibook.report.templating import render


@dataclass(frozen=True, repr=False)
class Shown:
    """A cell's output: HTML, and a caption in plain text.

    A subclass passes its `body` alone, and `html` adds the caption to it. A plain `Shown` is complete
    as given, so its caption only stands in where HTML cannot be shown.
    """

    kind: ClassVar[str] = "Figure"  # or "Table"
    body: str
    caption: str
    label: str = field(default="", kw_only=True)  # the start of the caption that is set in bold

    @property
    def html(self) -> str:
        """The body with its caption."""
        if type(self) is Shown and not self.label:
            return self.body
        return str(render("captioned.html", shown=self))

    def numbered(self, label: str) -> Self:
        """Return a copy whose caption starts with `label`, such as "Figure 3", and a full stop, in bold."""
        label = f"{label.rstrip('.')}."
        words = self.caption.removeprefix(self.label).strip()
        return replace(self, label=label, caption=f"{label} {words}".strip())

    def _repr_html_(self) -> str:
        # Dollar signs in a name must not start maths.
        return f'<div class="xb-output tex2jax_ignore mathjax_ignore">{self.html}</div>'

    def __repr__(self) -> str:
        return self.caption


def data_address(encoded: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(encoded).decode()}"


def image_tag(encoded: bytes, kind: str, alt: str, style: str) -> str:
    return f'<img src="{data_address(encoded, kind)}" alt="{escape(alt)}" style="{style}">'


def wrapping_row(items: list[str]) -> str:
    """Items side by side, or one under another on a narrow screen."""
    return f'<div class="xb-row" style="display:flex;flex-wrap:wrap;gap:6px">{"".join(items)}</div>'


@dataclass(frozen=True, repr=False)
class Plot(Shown):
    """A figure with its caption."""


def figure(body: str, caption: str) -> Plot:
    return Plot(body, caption)
