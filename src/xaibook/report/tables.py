"""Tables for readers: rounded, with titles in place of identifiers, and no index column."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import zip_longest

import pandas as pd

from xaibook.explainers.catalog import CONTROLS, METHODS
from xaibook.report.display import Shown
from xaibook.report.names import backbone_title, dataset_title, method_title, without_seed
from xaibook.report.scores import Scores
from xaibook.report.statistics import Estimate, rounded

Published = Mapping[tuple[str, str], float]


def published_value(published: Published, backbone: str, method: str) -> float | None:
    return published.get((backbone, method), published.get(("all", method)))


def _html_table(header: Sequence[str], rows: Iterable[Sequence[str]], caption: str) -> Shown:
    """`rows` hold HTML; the header and the caption are text."""
    head = "".join(f'<th scope="col">{escape(str(name))}</th>' for name in header)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return Shown(
        '<div class="xb-table" style="overflow-x:auto" tabindex="0">'
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        f'</div><p class="xb-caption">{escape(caption)}</p>',
        caption,
    )


def table(rows: Iterable[Sequence[object]], header: Sequence[str], caption: str) -> Shown:
    """Any rows of text, numbers and estimates. None and NaN show as a dash."""

    def cell(value: object) -> str:
        if isinstance(value, Estimate):
            return _estimate(value)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return "–"
        return escape(rounded(value) if isinstance(value, float) else str(value))

    return _html_table(header, ([cell(value) for value in row] for row in rows), caption)


def _estimate(found: Estimate) -> str:
    if not found.n:
        return "–"
    mean, _, interval = found.brief().partition(" ")
    unscored = f", {found.not_ok} not scored" if found.not_ok else ""
    return (
        f'<span class="xb-number"><b>{mean}</b> {interval}</span><br><small>n = {found.n}{unscored}</small>'
    )


def score_table(scores: Scores, published: Published | None = None, caption: str = "") -> Shown:
    """Methods by backbones: each mean with its interval and counts, and the published value beside it."""
    header = ["Method"]
    for backbone in scores.backbones:
        header += [backbone, "Paper"] if published else [backbone]
    rows = []
    for method in scores.methods:
        row = [_method(method)]
        for backbone in scores.backbones:
            found, statuses = scores.mean(backbone, method), scores.cell(backbone, method)["status"]
            row.append(_estimate(found) if found.n else f"<small>{why_empty(statuses)}</small>")
            if published:
                value = published_value(published, backbone, method)
                row.append("–" if value is None else rounded(value))
        rows.append(row)
    key = f"Means with 95% intervals; {scores.entry.better} is better."
    return _html_table(header, rows, f"{caption} {key}".strip())


def published_table(published: Published, backbones: Sequence[str], caption: str = "") -> Shown:
    """A paper's values for backbones that this run has not scored, each marked as not run."""
    titles = list(map(backbone_title, backbones))
    rows = [
        [_method(method)]
        + [
            f"{rounded(published[title, method])}<br><small>not\xa0run</small>"
            if (title, method) in published
            else "–"
            for title in titles
        ]
        for method in METHODS
        if any((title, method) in published for title in titles)
    ]
    key = "These are the paper's values, not ours. A dash has none that we know of."
    return _html_table(["Method", *titles], rows, f"{caption} {key}".strip())


def ranking_table(scores: Scores, caption: str = "") -> Shown:
    """Each backbone's methods, best first, on the samples that all of them have."""
    header, columns = ["Rank"], []
    for backbone in scores.backbones:
        ranking = scores.ranking(backbone)
        header.append(f"{backbone} (n = {max((found.n for found in ranking.values()), default=0)})")
        columns.append(
            [
                f'{_method(name)} <small class="xb-number">{found.brief()}</small>'
                for name, found in ranking.items()
            ]
        )
    rows = [[str(rank), *row] for rank, row in enumerate(zip_longest(*columns, fillvalue=""), 1)]
    key = "Means with 95% intervals, on the samples that all of a backbone's methods share."
    return _html_table(header, rows, f"{caption} {key}".strip())


def _method(name: str) -> str:
    return escape(method_title(name)) + (" <small>(control)</small>" if name in CONTROLS else "")


def why_empty(statuses: pd.Series) -> str:
    reasons = statuses[statuses != "no_annotation"] if (statuses != "no_annotation").any() else statuses
    return "not run" if reasons.empty else str(reasons.mode().iloc[0]).replace("_", " ")


def status_table(rows: pd.DataFrame) -> Shown:
    """Why rows of a long table have no value, counted in images."""
    unscored = rows.assign(backbone=rows["model"].map(without_seed).map(backbone_title)).query(
        "status != 'ok'"
    )
    listed = []
    for (status, detail, dataset), group in unscored.groupby(["status", "detail", "dataset"]):
        parts = []
        for column, title in (("method", method_title), ("backbone", str)):
            names = list(group[column].unique())
            parts.append(f"{len(names)} {column}s" if len(names) > 2 else " and ".join(map(title, names)))
        reason = f"{status.replace('_', ' ').capitalize()}: {detail}"
        listed.append([reason, dataset_title(dataset), " on ".join(parts), group["sample"].nunique()])
    caption = f"{len(unscored):,} of the {len(rows):,} rows have no value."
    return table(listed, ["Reason", "Data", "Affects", "Images"], caption)
