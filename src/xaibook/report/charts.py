"""Estimates as dots, lines and grids. seaborn is given our estimates, and computes none of its own."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from xaibook.errors import InputError
from xaibook.explainers.catalog import CONTROLS, METHODS
from xaibook.report.figures import WIDTH, Panel, Plot, plot
from xaibook.report.names import CONCEPT_COLOURS, CONTROL_GREY, SERIES_COLOURS, method_colour, method_title
from xaibook.report.scores import Scores
from xaibook.report.statistics import Estimate, rounded
from xaibook.report.tables import Published, published_value, why_empty

Label = str | Mapping[str, str]
Mark = tuple[str, str, str, Estimate, float | None]
Point = tuple[str, str, float, Estimate]

_MARK_FIELDS = ["panel", "row", "series", "estimate", "published"]
_MARKERS = "osD^v<>PXph"
_CONTROL_STYLES = {"random": ("X", ":"), "input": ("s", "--"), "centre": ("P", "-."), "edges": ("v", "-.")}
_FAMILY_MARKERS = {"CAM": "o", "attention": "^", "perturbation": "D", "gradient": "P"}
_HOLLOW: dict[str, Any] = {"marker": "o", "markerfacecolor": "none", "markersize": 9, "linestyle": ""}


def interval_plot(marks: Iterable[Mark], axis: Label, caption: str = "") -> Plot:
    """Draw any estimates as dots with their intervals, and published values as hollow marks.

    Args:
        marks: (panel, row, series, estimate, published value or None) for each dot. A series that is a
            method has its colour, and a control is grey. Panels, rows and series keep their first order.
        axis: The label of the x axis, whose range all panels then share, or a label for each panel.
        caption: The text under the figure.
    """
    frame = styled_frame(marks, _MARK_FIELDS)
    size = (WIDTH, 1.7 + 0.16 * frame["panel"].value_counts().max())
    panels = []
    for title, dots in frame.groupby("panel", sort=False):
        listed = "; ".join(f"{dot.row}, {dot.title} {dot.mean:.2f}" for dot in dots.itertuples())
        draw = partial(_draw_intervals, dots, zero_line=(frame["mean"] < 0).any())
        panels.append(Panel(draw, size, f"Plot of {title}: {listed}.", _settings("x", axis, title, frame)))
    return plot(panels, caption, 440 if len(panels) == 1 else 340)


def dot_plot(
    scores: Scores | Mapping[str, Scores], published: Published | None = None, caption: str = ""
) -> Plot:
    """Draw each method's mean and 95% confidence interval, in a panel for each backbone. Controls are grey.

    Args:
        scores: One metric's scores, or any number of them by label, each drawn with its own marker.
        published: A paper's values by (backbone, method), drawn as hollow marks beside the first scores.
        caption: The text under the figure.
    """
    series = {"This run": scores} if isinstance(scores, Scores) else scores
    backbones = next(iter(series.values())).backbones
    return plot([_backbone_panel(series, backbone, published or {}) for backbone in backbones], caption)


def line_plot(
    points: Iterable[Point],
    x: str,
    y: Label,
    caption: str = "",
    *,
    doubling: bool = False,
    small: bool = False,
) -> Plot:
    """Draw a line for each series, with its intervals as a band. Panels and series keep their first order.

    Args:
        points: (panel, series, x, estimate) for each point.
        x: The label of the x axis.
        y: The label of the y axis, whose range all panels then share, or a label for each panel.
        caption: The text under the figure.
        doubling: Make x a log axis.
        small: Fit three panels in a row.
    """
    frame = styled_frame(points, ["panel", "series", "x", "estimate"])
    size = (2.7, 2.6) if small else (WIDTH, 3.1)
    panels = []
    for title, rows in frame.groupby("panel", sort=False):
        lines = [line.sort_values("x") for _, line in rows.groupby("series", sort=False)]
        alt = f"Plot of {title}: {'; '.join(map(_line_text, lines))}."
        draw = partial(_draw_lines, lines, doubling=doubling, columns=2 if small else 3)
        panels.append(Panel(draw, size, alt, _settings("y", y, title, frame) | {"xlabel": x}))
    return plot(panels, caption, 440 if len(panels) == 1 else round(340 * size[0] / WIDTH))


def styled_frame(records: Iterable[tuple[Any, ...]], fields: list[str]) -> pd.DataFrame:
    """Tabulate records, with each estimate's numbers and each series' title and style as columns."""
    frame = pd.DataFrame(list(records), columns=fields)
    if frame.empty:
        raise InputError("There is nothing to plot. Give at least one estimate.")
    frame[["mean", "low", "high"]] = np.array([estimate[:3] for estimate in frame["estimate"]], float)
    frame["published"] = np.array(frame.get("published", np.nan), float)
    spare = zip(cycle(SERIES_COLOURS), cycle(_MARKERS))
    styles = {}
    for name in frame["series"].unique():
        if name in CONTROLS:
            style = (method_colour(name), *_CONTROL_STYLES[name])
        elif name in METHODS:
            style = (method_colour(name), _FAMILY_MARKERS[METHODS[name].family], "-")
        else:
            colour, marker = next(spare)
            style = (CONCEPT_COLOURS.get(name, colour), marker, "-")
        styles[name] = (method_title(name), *style)
    frame[["title", "colour", "marker", "dashes"]] = [styles[name] for name in frame["series"]]
    return frame


def _settings(axis: str, label: Label, title: str, frame: pd.DataFrame) -> dict[str, Any]:
    """Title a panel and label an axis. Panels with one label get one range, to be compared by eye."""
    if not isinstance(label, str):
        return {"title": title, f"{axis}label": label[title]}
    limits = _limits(frame[["mean", "low", "high", "published"]].to_numpy())
    return {"title": title, f"{axis}label": label, f"{axis}lim": limits}


def _limits(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    margin = 0.05 * (np.ptp(finite) or 1)
    return finite.min() - margin, finite.max() + margin


def _backbone_panel(series: Mapping[str, Scores], backbone: str, published: Published) -> Panel:
    first = next(iter(series.values()))
    marks = []
    sentences = []
    for label, scores in series.items():
        means = {name: scores.mean(backbone, name) for name in (*first.methods, *scores.methods)}
        listed = [f"{method_title(name)} {means[name].mean:.2f}" for name in scores.methods if means[name].n]
        sentences.append(f"{label}, {scores.entry.title}: {', '.join(listed)}.")
        for name in first.methods:
            value = published_value(published, backbone, name) if scores is first else None
            marks.append((backbone, name, label, means[name], value))
    dots = styled_frame(marks, _MARK_FIELDS)
    dots["colour"] = dots["row"].map(method_colour)
    dots["marker"] = dots["series"].map(dict(zip(series, cycle(_MARKERS))))
    metric = first.entry
    gap = "\n" if len(metric.title) > 16 else " "  # a panel is narrow beside its methods' names
    settings: dict[str, Any] = {"title": backbone, "ylabel": "Method (images)"}
    settings["xlabel"] = f"{metric.title}{gap}({metric.better} is better)"
    if np.isfinite(metric.bounds).all():
        settings["xlim"] = _limits(np.array(metric.bounds))
    size = (WIDTH, 1.25 + len(first.methods) * (0.16 + 0.08 * len(series)))
    alt = f"Dot plot for {backbone}. {' '.join(sentences)}"
    return Panel(partial(_draw_methods, dots, first), size, alt, settings)


def _draw_methods(dots: pd.DataFrame, scores: Scores, axes: Axes) -> None:
    """Draw `dot_plot`'s dots, with each method's count in `scores` or the reason why it has none."""
    _draw_dots(dots, axes)
    keys = legend_keys(dots.assign(title=dots["series"], colour="black", dashes="-"))
    labels = []
    for y, dot in enumerate(dots.drop_duplicates("row").itertuples()):
        labels.append(method_title(dot.row) + (f" ({dot.estimate.n})" if dot.estimate.n else ""))
        if not dot.estimate.n:
            reason = why_empty(scores, dot.panel, dot.row)
            axes.text(0.02, y, reason, transform=axes.get_yaxis_transform(), va="center", style="italic")
        elif dot.row in CONTROLS and dots["series"].nunique() == 1:
            axes.vlines(dot.mean, -0.5, y, CONTROL_GREY, linewidth=0.7, alpha=0.6, zorder=0)
            keys["Control"] = Line2D([], [], color=CONTROL_GREY, marker="|", markersize=11, linestyle="")
    for label, name in zip(axes.set_yticklabels(labels), scores.methods, strict=True):
        label.set_color("#666666" if name in CONTROLS else "black")
    axes.locator_params("x", nbins=6, steps=[1, 2, 5, 10])
    draw_legend(axes, keys)


def _draw_intervals(dots: pd.DataFrame, axes: Axes, zero_line: bool) -> None:
    _draw_dots(dots, axes)
    if zero_line:
        axes.axvline(0, color="black", linewidth=0.6)
    if list(keys := legend_keys(dots)) != list(dots["row"].unique()):
        draw_legend(axes, keys)


def _draw_dots(dots: pd.DataFrame, axes: Axes) -> None:
    """Give each row a stripe, and spread its dots over the stripe's height."""
    import seaborn as sns

    places, rows = pd.factorize(dots["row"])
    by_row = dots.groupby("row")["row"]
    dots = dots.assign(y=places + 0.72 * ((by_row.cumcount() + 0.5) / by_row.transform("size") - 0.5))
    axes.hlines(dots["y"], dots["low"], dots["high"], list(dots["colour"]), linewidth=1.6)
    markers = {marker: marker for marker in dots["marker"]}
    looks = {"hue": "colour", "palette": list(dots["colour"].unique()), "style": "marker", "markers": markers}
    sns.scatterplot(dots, x="mean", y="y", **looks, s=36, linewidth=0, zorder=3, legend=False, ax=axes)
    for dot in dots.dropna(subset="published").itertuples():
        axes.plot(dot.published, dot.y, color=dot.colour, **_HOLLOW)
    for place in range(0, len(rows), 2):
        axes.axhspan(place - 0.5, place + 0.5, color="#F4F4F4", zorder=-1)
    axes.set(yticks=range(len(rows)), yticklabels=rows, ylim=(len(rows) - 0.5, -0.5), ylabel="")
    axes.tick_params(left=False)
    axes.spines["left"].set_visible(False)


def _draw_lines(lines: list[pd.DataFrame], axes: Axes, doubling: bool, columns: int) -> None:
    import seaborn as sns

    for line in lines:
        colour, marker, dashes = line.iloc[0][["colour", "marker", "dashes"]]
        looks = {"color": colour, "marker": marker, "linestyle": dashes, "markevery": 1 + len(line) // 8}
        runs = line["mean"].isna().cumsum()  # or seaborn would draw across a missing estimate
        sns.lineplot(line, x="x", y="mean", units=runs, estimator=None, **looks, mew=0, ax=axes)
        axes.fill_between(line["x"], line["low"], line["high"], color=colour, alpha=0.15, linewidth=0)
        if len(line) == 1:
            axes.vlines(line["x"], line["low"], line["high"], colour)
    points = pd.concat(lines)
    ticks = points["x"].unique()
    if doubling:
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
    elif ticks.dtype.kind == "i":
        axes.locator_params("x", integer=True)
    draw_legend(axes, legend_keys(points), columns)


def _line_text(line: pd.DataFrame) -> str:
    points = [f"{point.mean:.2f} at {point.x:.3g}" for point in line[:: 1 + len(line) // 5].itertuples()]
    return f"{line['title'].iloc[0]} is {', '.join(points)}"


def legend_keys(frame: pd.DataFrame) -> dict[str, Line2D]:
    keys = {
        row.title: Line2D([], [], color=row.colour, marker=row.marker, linestyle=row.dashes, mew=0)
        for row in frame.drop_duplicates("series").itertuples()
    }
    if frame["published"].notna().any():
        keys["Paper"] = Line2D([], [], color="black", **_HOLLOW)
    return keys


def draw_legend(axes: Axes, keys: Mapping[str, Line2D], columns: int = 3) -> None:
    if columns == 3 and len(keys) == 4 and max(len(str(title)) for title in keys) < 9:
        columns = 4
    axes.figure.legend(keys.values(), keys, loc="outside lower center", ncols=columns)


def grid_plot(scores: Scores, caption: str = "") -> Plot:
    """Draw each method's mean in `scores` on each backbone as a shaded cell, in which darker is better.

    A cell also gives its 95% confidence interval. `caption` starts the caption.
    """
    cells = {name: [scores.mean(backbone, name) for backbone in scores.backbones] for name in scores.methods}
    listed = "; ".join(
        f"{method_title(name)} " + ", ".join(rounded(cell.mean) if cell.n else "none" for cell in row)
        for name, row in cells.items()
    )
    alt = f"Grid of {scores.entry.title} on {', '.join(scores.backbones)}: {listed}."
    counts = sorted({cell.n for row in cells.values() for cell in row if cell.n}) or [0]
    span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    key = f"Means of {span} images with 95% intervals. Controls are below the line; a dash has no score."
    size = (1.7 + 0.8 * len(scores.backbones), 0.9 + 0.34 * len(cells))
    settings = {"xlabel": f"{scores.entry.title} ({scores.entry.better} is better, and darker)"}
    return plot([Panel(partial(_draw_means, cells, scores), size, alt, settings)], f"{caption} {key}", 720)


def agreement_plot(pairs: Mapping[tuple[str, str], Estimate], label: str, caption: str = "") -> Plot:
    """Draw correlations as a shaded triangle, in which a value is bold if its interval excludes 0.

    Args:
        pairs: The correlation for each pair of names.
        label: The title, which names the correlation.
        caption: The text under the figure, to which a key is added.
    """
    names = list(dict.fromkeys(name for pair in pairs for name in pair))
    listed = "; ".join(f"{a} and {b} {estimate.brief()}" for (a, b), estimate in pairs.items() if estimate.n)
    key = "Blue pairs agree and red ones disagree. A bold value's 95% interval excludes 0."
    size = (1.6 + 0.42 * len(names), 1.6 + 0.3 * len(names))
    draw = partial(_draw_pairs, dict(pairs), names)
    panel = Panel(draw, size, f"Grid of {label}: {listed}.", {"title": label})
    return plot([panel], f"{caption} {key}", min(680, round(105 * size[0])))


def _draw_means(cells: Mapping[str, Sequence[Estimate]], scores: Scores, axes: Axes) -> None:
    means = np.array([[cell.mean for cell in row] for row in cells.values()])
    merit = means if scores.entry.better == "higher" else -means
    known = merit[np.isfinite(merit)] if np.isfinite(merit).any() else np.zeros(1)
    shades = (merit - known.min()) / (np.ptp(known) or 1)
    columns = [name.replace(" (", "\n(") for name in scores.backbones]
    _heatmap(shades / 1.1, "Blues", list(map(method_title, cells)), columns, axes)
    for (y, x), shade in np.ndenumerate(shades):
        cell = cells[scores.methods[y]][x]
        mean, _, interval = cell.brief().partition(" ") if cell.n else ("–", "", "")
        write = partial(axes.text, ha="center", va="center", color="white" if shade > 0.68 else "black")
        write(x + 0.5, y + 0.35, mean, size=9.5, weight="bold")
        write(x + 0.5, y + 0.76, interval, size=7.5)
    if first_control := next((y for y, name in enumerate(cells) if name in CONTROLS), 0):
        axes.axhline(first_control, color="black", linewidth=1)
    axes.xaxis.tick_top()


def _draw_pairs(pairs: Mapping[tuple[str, str], Estimate], names: list[str], axes: Axes) -> None:
    values = np.full((len(names) - 1,) * 2, np.nan)
    for pair, estimate in pairs.items():
        x, y = sorted(map(names.index, pair))
        values[y - 1, x] = estimate.mean
        text = f"{estimate.mean:z.1f}".replace("-", "−") if estimate.n else "–"
        weight = "bold" if estimate.low > 0 or estimate.high < 0 else "normal"
        colour = "white" if abs(estimate.mean) > 0.6 else "black"
        axes.text(x + 0.5, y - 0.5, text, ha="center", va="center", weight=weight, color=colour)
    _heatmap(values / 2 + 0.5, "RdBu", names[1:], names[:-1], axes)
    axes.set_xticklabels(names[:-1], rotation=40, ha="right")


def _heatmap(shades: np.ndarray, cmap: str, rows: list[str], columns: list[str], axes: Axes) -> None:
    import seaborn as sns

    # The names go on afterwards, because seaborn would measure them as maths.
    sns.heatmap(shades, vmin=0, vmax=1, cmap=cmap, cbar=False, xticklabels=False, yticklabels=False, ax=axes)
    axes.set_xticks(np.arange(len(columns)) + 0.5, columns)
    axes.set_yticks(np.arange(len(rows)) + 0.5, rows)
    axes.tick_params(length=0)
