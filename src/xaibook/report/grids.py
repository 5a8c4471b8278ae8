"""A whole grid of estimates in one view."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from xaibook.explainers.catalog import CONTROLS
from xaibook.report.charts import panel_tag
from xaibook.report.display import Shown, figure, wrapping_row
from xaibook.report.names import method_title
from xaibook.report.scores import Scores
from xaibook.report.statistics import Estimate, rounded


def grid_plot(scores: Scores, caption: str = "") -> Shown:
    """Each method's mean on each backbone as a shaded cell, with its 95% interval. Darker is better."""
    found = [[scores.mean(each, method) for each in scores.backbones] for method in scores.methods]
    means = np.array([[cell.mean for cell in row] for row in found])
    merit = means if scores.entry.better == "higher" else -means
    known = merit[np.isfinite(merit)] if np.isfinite(merit).any() else np.zeros(1)
    shades = (merit - known.min()) / (np.ptp(known) or 1)
    panel = Figure((1.7 + 0.74 * len(scores.backbones), 0.9 + 0.34 * len(found)), layout="constrained")
    axes = panel.subplots()
    axes.imshow(shades, cmap="Blues", vmin=0, vmax=1.1, aspect="auto")
    for (y, x), shade in np.ndenumerate(shades):
        cell = found[y][x]
        style: dict[str, Any] = {
            "ha": "center",
            "va": "center",
            "color": "white" if shade > 0.68 else "black",
        }
        axes.text(x, y - 0.15, rounded(cell.mean) if cell.n else "–", size=9.5, weight="bold", **style)
        axes.text(x, y + 0.26, cell.brief().partition(" ")[2], size=6.8, **style)
    if first_control := next((i for i, name in enumerate(scores.methods) if name in CONTROLS), 0):
        axes.axhline(first_control - 0.5, color="black", linewidth=1)
    axes.set_xticks(range(len(scores.backbones)), scores.backbones, parse_math=False)
    axes.set_yticks(range(len(found)), list(map(method_title, scores.methods)), parse_math=False)
    axes.tick_params(labelsize=9, length=0, labeltop=True, labelbottom=False)
    axes.set_xlabel(f"{scores.entry.title} ({scores.entry.better} is better, and darker)", size=9)
    axes.spines[:].set_visible(False)
    listed = "; ".join(
        f"{method_title(method)} " + ", ".join(rounded(cell.mean) if cell.n else "none" for cell in row)
        for method, row in zip(scores.methods, found, strict=True)
    )
    alt = f"Grid of {scores.entry.title} on {', '.join(scores.backbones)}: {listed}."
    counts = sorted({cell.n for row in found for cell in row if cell.n}) or [0]
    span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    key = f"Means of {span} images with 95% intervals. Controls are below the line; a dash has no score."
    return figure(wrapping_row([panel_tag(panel, alt, 720)]), f"{caption} {key}".strip())


def agreement_plot(pairs: Mapping[tuple[str, str], Estimate], label: str, caption: str = "") -> Shown:
    """A correlation for each pair of names, as a shaded triangle, in bold if its interval excludes 0."""
    names = list(dict.fromkeys(name for pair in pairs for name in pair))
    values = np.full((len(names) - 1,) * 2, np.nan)
    panel = Figure((2.0 + 0.42 * len(values), 1.9 + 0.3 * len(values)), layout="constrained")
    axes = panel.subplots()
    for pair, found in pairs.items():
        x, y = sorted(map(names.index, pair))
        values[y - 1, x] = found.mean
        style: dict[str, Any] = {"weight": "bold" if found.low > 0 or found.high < 0 else "normal"}
        style["color"] = "white" if abs(found.mean) > 0.6 else "black"
        text = f"{found.mean:z.1f}".replace("-", "−") if found.n else "–"
        axes.text(x, y - 1, text, ha="center", va="center", size=9, **style)
    axes.imshow(values, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
    axes.set_xticks(range(len(values)), names[:-1], rotation=40, ha="right", parse_math=False)
    axes.set_yticks(range(len(values)), names[1:], parse_math=False)
    axes.tick_params(labelsize=9, length=0)
    axes.set_title(label, size=11, weight="bold", parse_math=False)
    axes.spines[:].set_visible(False)
    listed = "; ".join(f"{a} and {b} {found.brief()}" for (a, b), found in pairs.items() if found.n)
    key = "Blue pairs agree and red ones disagree. A bold value's 95% interval excludes 0."
    return figure(
        wrapping_row([panel_tag(panel, f"Grid of {label}: {listed}.", 680)]), f"{caption} {key}".strip()
    )
