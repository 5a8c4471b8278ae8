"""Plots of how two things relate: estimates against another quantity, and ranks from column to column."""

from collections.abc import Iterable
from functools import partial

import pandas as pd
from matplotlib.axes import Axes

from xaibook.errors import InputError
from xaibook.report.charts import Point, draw_legend, legend_keys, styled_frame
from xaibook.report.figures import WIDTH, Panel, Plot, plot
from xaibook.report.names import method_colour, method_title
from xaibook.report.scores import Scores


def scatter_plot(
    points: Iterable[Point], x: str, y: str, caption: str = "", *, diagonal: bool = False, log: bool = False
) -> Plot:
    """Draw estimates, with their intervals, against another quantity, such as a published value or a cost.

    Args:
        points: (name, series, x, estimate) for each point. A series that is a method has its colour, and
            the name goes into the alt text.
        x, y: The labels of the axes.
        caption: The text under the figure.
        diagonal: Draw the line on which y equals x.
        log: Make x a log axis.
    """
    frame = styled_frame(points, ["label", "series", "x", "estimate"])
    listed = "; ".join(
        f"{dot.label}, {dot.title} {dot.mean:.2f} at {dot.x:.3g}" for dot in frame.itertuples()
    )
    settings = {"xlabel": x, "ylabel": y, "xscale": "log" if log else "linear"}
    size = (WIDTH, 3.3 + 0.09 * frame["series"].nunique())
    return plot(
        [Panel(partial(_draw_points, frame, diagonal), size, f"Scatter plot: {listed}.", settings)], caption
    )


def _draw_points(dots: pd.DataFrame, diagonal: bool, axes: Axes) -> None:
    import seaborn as sns

    axes.vlines(dots["x"], dots["low"], dots["high"], list(dots["colour"]), linewidth=1.2)
    markers = {marker: marker for marker in dots["marker"]}
    looks = {"hue": "colour", "palette": list(dots["colour"].unique()), "style": "marker", "markers": markers}
    sns.scatterplot(dots, x="x", y="mean", **looks, s=40, linewidth=0, zorder=3, legend=False, ax=axes)
    if diagonal:
        axes.axline((dots["x"].mean(),) * 2, slope=1, color="black", linewidth=0.6)
    draw_legend(axes, legend_keys(dots.assign(dashes="")), columns=2)


def rank_flow(scores: Scores, caption: str = "") -> Plot:
    """Join each method's rank from backbone to backbone, so that a change of order shows as a crossing.

    It ranks the means in `scores` of the methods and controls that every backbone has, on the samples that
    they share there. Tied methods share a rank. `caption` is the text under the figure.
    """
    means = pd.DataFrame({name: scores.block(name).mean() for name in scores.backbones}).dropna()
    if means.empty:
        raise InputError("There is nothing to rank: no method has a score on every backbone.")
    ranks = means.round(12).rank(ascending=False)
    listed = "; ".join(
        f"{method_title(str(name))} " + ", ".join(f"{rank:g}" for rank in row)
        for name, row in ranks.iterrows()
    )
    alt = f"Ranks by {scores.entry.title} on {', '.join(ranks)}: {listed}."
    size = (max(WIDTH, 1.9 + 0.55 * ranks.shape[1]), 1.5 + 0.27 * len(ranks))
    settings = {"title": f"Rank by {scores.entry.title} (1 is best)"}
    return plot([Panel(partial(_draw_ranks, ranks), size, alt, settings)], caption, 600)


def _draw_ranks(ranks: pd.DataFrame, axes: Axes) -> None:
    import seaborn as sns

    ranks = ranks.sort_values(ranks.columns[0], kind="stable")
    places = range(ranks.shape[1])
    for name, row in ranks.iterrows():
        sns.lineplot(x=places, y=row.to_numpy(), color=method_colour(str(name)), marker="o", mew=0, ax=axes)
    labels = axes.set_yticks(range(1, len(ranks) + 1), map(method_title, ranks.index))
    for tick, name in zip(labels, ranks.index, strict=True):
        tick.label1.set_color(method_colour(name))
    axes.set_xticks(places, ranks.columns, rotation=35, ha="right")
    axes.set_ylim(len(ranks) + 0.5, 0.5)
