"""What all figures share: one theme, an image for each panel on a page, and one Matplotlib figure to save."""

import base64
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib import rc_context, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from xaibook.errors import InputError
from xaibook.files import check_writable, replacing
from xaibook.report.display import Shown, render

WIDTH = 4.1  # of a panel in inches, at which 9-point text is readable on a phone
_THEME = {
    "font.family": "DejaVu Sans",  # it comes with Matplotlib, so every machine lays a panel out alike
    "font.size": 9,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.markersize": 6,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.columnspacing": 1,
}


@dataclass(frozen=True, repr=False)
class Plot(Shown):
    """A figure with its caption. A page shows an image for each panel, so that they stack on a phone."""

    build: Callable[[], Figure] | None

    @cached_property
    def figure(self) -> Figure:
        """All the panels as one Matplotlib figure, built on first use. `save` writes your changes to it."""
        if self.build is None:
            raise InputError("Nothing was drawn, so this plot has no figure.")
        return self.build()

    def save(self, path: str | Path) -> None:
        """Write `figure` to `path`, a .pdf or .svg with text and marks as vectors, or a .png at 300 dpi."""
        file = Path(path).expanduser()
        if file.suffix.lower() not in (".pdf", ".svg", ".png"):
            raise InputError(f"Cannot save a figure as {file.name!r}. End the name in .pdf, .svg or .png.")
        if not file.parent.is_dir():
            raise InputError(f"Cannot save {file.name}, because there is no folder {file.parent}.")
        check_writable(file)
        with replacing(file) as draft:
            write_figure(self.figure, draft, file.suffix[1:])


def write_figure(figure: Figure, file: Path, kind: str) -> None:
    with rc_context({"pdf.fonttype": 42, "svg.fonttype": "none"}):
        figure.savefig(file, format=kind, dpi=300)


class Panel(NamedTuple):
    """How to draw one axes."""

    draw: Callable[[Axes], None]
    size: tuple[float, float]  # in inches
    alt: str
    settings: Mapping[str, Any]  # for `Axes.set`, such as the title


def plot(panels: Sequence[Panel], caption: str, widest: int = 440) -> Plot:
    """Draw each panel as its own image, which a page shows at most `widest` pixels wide."""
    images = [(_page_image(_assemble([panel])), panel.alt) for panel in panels]
    inches = max((panel.size[0] for panel in panels), default=0)
    least = min(widest, round(inches * 96)) if widest > 440 else 0
    body = render("panels.html", images=images, widest=widest, least=least)
    return Plot(body, caption.strip(), partial(_assemble, panels) if panels else None)


def drawing(panel: Figure, caption: str, alt: str) -> Plot:
    """Show a Matplotlib figure of your own as the book shows its figures. It is the result's `figure`.

    Args:
        panel: The figure. About 4 inches wide is readable on a phone.
        caption: The text under it.
        alt: What it shows, for readers who cannot see it.
    """
    body = render("panels.html", images=[(_page_image(panel), alt)], widest=440, least=0)
    return Plot(body, caption, lambda: panel)


@contextmanager
def themed(size: tuple[float, float]) -> Iterator[Figure]:
    """Yield a figure to draw on under the book's theme, then restore the reader's own settings."""
    import seaborn as sns

    with style.context(["default", sns.axes_style("ticks"), _THEME]):
        yield (figure := Figure(size, layout="constrained"))
        # Dollar signs in a name must not start maths. Labels that a reader adds afterwards still may.
        for text in figure.findobj(Text):
            text.set_parse_math("$" not in text.get_text())


def data_address(save: Callable[..., object], kind: str, **options: object) -> str:
    """Encode what a figure's or an image's `save` method writes as a data URL."""
    save(encoded := io.BytesIO(), format=kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _page_image(figure: Figure) -> str:
    with style.context("default"):
        return data_address(figure.savefig, "png", dpi=180, metadata={"Software": None})


def _assemble(panels: Sequence[Panel]) -> Figure:
    width, height = max(panel.size for panel in panels)
    columns = min(len(panels), 2 if width >= WIDTH else 3)
    rows = math.ceil(len(panels) / columns)
    with themed((width * columns, height * rows)) as figure:
        places = figure.subfigures(rows, columns, squeeze=False).flat if len(panels) > 1 else [figure]
        for panel, place in zip(panels, places, strict=False):
            panel.draw(axes := place.subplots())
            axes.set(**panel.settings)
    return figure
