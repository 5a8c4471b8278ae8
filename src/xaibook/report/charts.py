"""Figures of any estimates. Each panel is its own image, so that they stack on a phone."""

import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from xaibook.explainers.catalog import CONTROLS, METHODS
from xaibook.report.display import Shown, figure, image_tag, wrapping_row
from xaibook.report.names import CONCEPT_COLOURS, SERIES_COLOURS, method_colour, method_title
from xaibook.report.statistics import Estimate

WIDTH, SMALL_WIDTH = 4.1, 2.7  # inches
Label = str | Mapping[str, str]
Mark = tuple[str, str, str, Estimate, float | None]
Point = tuple[str, str, float, Estimate]

_CONTROL_STYLES = {"random": ("x", ":"), "input": ("s", "--"), "centre": ("+", "-."), "edges": ("v", "-.")}
_FAMILY_MARKERS = {"CAM": "o", "attention": "^", "perturbation": "D", "gradient": "P"}


def panel_tag(panel: Figure, alt: str, widest: int = 440) -> str:
    panel.savefig(encoded := io.BytesIO(), format="png", dpi=180, metadata={"Software": None})
    basis = "300px" if widest > 300 else "min(45%,200px)"
    style = f"flex:1 1 {basis};min-width:0;max-width:min(100%,{widest}px);align-self:start"
    return image_tag(encoded.getvalue(), "png", alt, style)


def drawing(panel: Figure, caption: str, alt: str) -> Shown:
    """A Matplotlib figure of your own, with its caption and its text for those who cannot see it."""
    return figure(wrapping_row([panel_tag(panel, alt)]), caption)


def interval_plot(marks: Iterable[Mark], axis: Label, caption: str = "") -> Shown:
    """A dot and its interval for each (panel, row, series, estimate, published value or None).

    A series that is a method has its colour, and a control is grey. `axis` is a label, or one for each panel.
    """

    def draw(axes: Axes, title: str, own: Sequence[Mark], styles: Mapping[str, dict[str, Any]]) -> None:
        rows = _distinct(each[1] for each in own)
        for place, row in enumerate(rows):
            beside = [each for each in own if each[1] == row]
            for index, (_, _, series, found, published) in enumerate(beside):
                y, style = place + 0.72 * ((index + 0.5) / len(beside) - 0.5), styles[series]
                axes.plot([found.low, found.high], [y, y], color=style["color"], linewidth=1.6)
                axes.plot(found.mean, y, **style)[0].set_linestyle("")
                if published is not None:
                    axes.plot(published, y, "o", color=style["color"], markerfacecolor="none", markersize=9)
            axes.axhspan(place - 0.5, place + 0.5, color="white" if place % 2 else "#F4F4F4", zorder=-1)
        if any(found.mean < 0 for *_, found, _ in marks):
            axes.axvline(0, color="black", linewidth=0.6)
        axes.set_yticks(range(len(rows)), rows, parse_math=False)
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.tick_params(left=False)
        axes.spines["left"].set_visible(False)
        axes.set_xlabel(_label(axis, title), size=9, parse_math=False)

    def alt(own: Sequence[Mark]) -> str:
        return "; ".join(f"{row}, {method_title(name)} {found.mean:.2f}" for _, row, name, found, _ in own)

    marks = list(marks)
    tallest = max(sum(each[0] == title for each in marks) for title, *_ in marks)
    ends = [x for *_, found, published in marks for x in (found.mean, found.low, found.high, published)]
    limits = {"xlim": _limits(ends)} if isinstance(axis, str) else {}
    return _panels(marks, 2, draw, alt, (WIDTH, 1.7 + 0.16 * tallest), limits, caption)


def line_plot(
    points: Iterable[Point],
    x: str,
    y: Label,
    caption: str = "",
    *,
    doubling: bool = False,
    small: bool = False,
) -> Shown:
    """A line and its band for each series of (panel, series, x, estimate).

    `doubling` makes x a log axis, and `small` fits three panels in a row.
    """

    def draw(axes: Axes, title: str, own: Sequence[Point], styles: Mapping[str, dict[str, Any]]) -> None:
        for series in _distinct(each[1] for each in own):
            places, found = zip(*sorted(each[2:] for each in own if each[1] == series), strict=True)
            means, lows, highs, *_ = zip(*found, strict=True)
            colour = styles[series]["color"]
            axes.plot(places, means, **styles[series], markevery=1 + len(places) // 8)
            axes.fill_between(places, lows, highs, color=colour, alpha=0.15, linewidth=0)
            if len(places) == 1:
                axes.vlines(places, lows, highs, color=colour)
        if doubling:
            ticks = sorted({each[2] for each in own})
            axes.set_xscale("log", base=2)
            axes.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
        elif all(isinstance(each[2], int) for each in own):
            axes.locator_params("x", integer=True)
        axes.set_xlabel(x, size=9, parse_math=False)
        axes.set_ylabel(_label(y, title), size=9, parse_math=False)

    def alt(own: Sequence[Point]) -> str:
        lines = {each[1]: sorted(p[2:] for p in own if p[1] == each[1]) for each in own}
        return "; ".join(
            f"{method_title(name)} is "
            + ", ".join(f"{found.mean:.2f} at {at:.3g}" for at, found in line[:: 1 + len(line) // 5])
            for name, line in lines.items()
        )

    points = list(points)
    ends = [value for *_, found in points for value in found[:3]]
    limits = {"ylim": _limits(ends)} if isinstance(y, str) else {}
    return _panels(points, 1, draw, alt, (SMALL_WIDTH, 2.6) if small else (WIDTH, 3.1), limits, caption)


def _panels(
    records: Sequence[Any],
    series_at: int,
    draw: Callable[..., None],
    alt: Callable[..., str],
    size: tuple[float, float],
    limits: Mapping[str, Any],
    caption: str,
) -> Shown:
    styles, tags = _styles(_distinct(each[series_at] for each in records)), []
    titles = _distinct(each[0] for each in records)
    for title in titles:
        own, panel = (
            [each for each in records if each[0] == title],
            Figure(size, layout="constrained"),
        )
        axes = panel.subplots()
        draw(axes, title, own, styles)
        axes.set(**limits)
        axes.set_title(title, size=11, weight="bold", parse_math=False)
        axes.tick_params(labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
        keys = [
            Line2D([], [], label=method_title(name), **styles[name])
            for name in _distinct(each[series_at] for each in own)
        ]
        if any(isinstance(each[-1], float) for each in own):
            keys.append(Line2D([], [], color="black", marker="o", mfc="none", ms=9, ls="", label="Paper"))
        if [key.get_label() for key in keys] != [label.get_text() for label in axes.get_yticklabels()]:
            _legend(panel, keys)
        widest = 440 if len(titles) == 1 else round(340 * size[0] / WIDTH)
        tags.append(panel_tag(panel, f"Plot of {title}: {alt(own)}.", widest))
    return figure(wrapping_row(tags), caption)


def _styles(names: Sequence[str]) -> dict[str, dict[str, Any]]:
    colours, markers, styles = cycle(SERIES_COLOURS), cycle("oD^v"), {}
    for name in names:
        if name in CONTROLS:
            colour, (marker, dashes) = method_colour(name), _CONTROL_STYLES[name]
        elif name in METHODS:
            colour, marker, dashes = method_colour(name), _FAMILY_MARKERS[METHODS[name].family], "-"
        else:
            colour, marker, dashes = CONCEPT_COLOURS.get(name) or next(colours), next(markers), "-"
        styles[name] = {"color": colour, "marker": marker, "markersize": 4.5, "linestyle": dashes}
    return styles


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _label(label: Label, title: str) -> str:
    return label if isinstance(label, str) else label[title]


def _limits(values: Iterable[float | None]) -> tuple[float, float]:
    """One range for all the panels, so that they can be compared by eye."""
    finite = [each for each in values if each is not None and math.isfinite(each)] or [0.0]
    margin = 0.06 * (max(finite) - min(finite)) or 0.05
    return min(finite) - margin, max(finite) + margin


def _legend(panel: Figure, keys: Sequence[Line2D]) -> None:
    columns = 4 if len(keys) == 4 and max(len(str(key.get_label())) for key in keys) < 9 else 3
    columns = 2 if panel.get_figwidth() < WIDTH else columns
    legend = panel.legend(
        handles=keys, loc="outside lower center", ncols=columns, frameon=False, fontsize=8.5, columnspacing=1
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
