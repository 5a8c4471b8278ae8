"""HTML that Jupyter, Colab and the book all show. Text is escaped where it enters."""

import base64
from dataclasses import dataclass
from html import escape


@dataclass(frozen=True, repr=False)
class Shown:
    """A table or a figure, as a cell's output."""

    html: str
    caption: str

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


def figure(body: str, caption: str) -> Shown:
    return Shown(f"<figure>{body}<figcaption>{escape(caption)}</figcaption></figure>", caption)
