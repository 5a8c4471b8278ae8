"""A grid of estimates in one view."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from xaibook.explainers.catalog import CONTROLS
from xaibook.report.figures import Panel, Plot, plot
from xaibook.report.names import method_title
from xaibook.report.scores import Scores
from xaibook.report.statistics import Estimate, rounded


def grid_plot(scores: Scores, caption: str = "") -> Plot:
    """Draw each method's mean on each backbone as a shaded cell, with its 95% confidence interval.

    Args:
        scores: One metric's scores.
        caption: The text under the figure, to which a key is added.

    Returns:
        The plot, in which darker is better.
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
    size = (1.7 + 0.74 * len(scores.backbones), 0.9 + 0.34 * len(cells))
    settings = {"xlabel": f"{scores.entry.title} ({scores.entry.better} is better, and darker)"}
    return plot([Panel(partial(_draw_means, cells, scores), size, alt, settings)], f"{caption} {key}", 720)


def agreement_plot(pairs: Mapping[tuple[str, str], Estimate], label: str, caption: str = "") -> Plot:
    """Draw correlations as a shaded triangle.

    Args:
        pairs: The correlation for each pair of names.
        label: The title, which names the correlation.
        caption: The text under the figure, to which a key is added.

    Returns:
        The plot, in which a value is bold if its interval excludes 0.
    """
    names = list(dict.fromkeys(name for pair in pairs for name in pair))
    listed = "; ".join(f"{a} and {b} {estimate.brief()}" for (a, b), estimate in pairs.items() if estimate.n)
    key = "Blue pairs agree and red ones disagree. A bold value's 95% interval excludes 0."
    size = (1.6 + 0.42 * len(names), 1.6 + 0.3 * len(names))
    draw = partial(_draw_pairs, dict(pairs), names)
    return plot([Panel(draw, size, f"Grid of {label}: {listed}.", {"title": label})], f"{caption} {key}", 680)


def _draw_means(cells: Mapping[str, Sequence[Estimate]], scores: Scores, axes: Axes) -> None:
    means = np.array([[cell.mean for cell in row] for row in cells.values()])
    merit = means if scores.entry.better == "higher" else -means
    known = merit[np.isfinite(merit)] if np.isfinite(merit).any() else np.zeros(1)
    shades = (merit - known.min()) / (np.ptp(known) or 1)
    _heatmap(shades / 1.1, "Blues", list(map(method_title, cells)), scores.backbones, axes)
    for (y, x), shade in np.ndenumerate(shades):
        cell = cells[scores.methods[y]][x]
        mean, _, interval = cell.brief().partition(" ") if cell.n else ("–", "", "")
        write = partial(axes.text, ha="center", va="center", color="white" if shade > 0.68 else "black")
        write(x + 0.5, y + 0.35, mean, size=9.5, weight="bold")
        write(x + 0.5, y + 0.76, interval, size=6.8)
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
