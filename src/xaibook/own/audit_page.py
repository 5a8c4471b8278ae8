"""The report of `xaibook audit`: one page that needs no other file, no script and no connection."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import pandas as pd
from torch import Tensor

from xaibook.explainers.catalog import CONTROLS
from xaibook.own.decision import listing
from xaibook.own.findings import MAX_FAILED, MAX_SIMILARITY, Findings
from xaibook.own.leads import MIN_CLASS_IMAGES, MetricScores, position
from xaibook.report.charts import interval_plot
from xaibook.report.display import Shown, render
from xaibook.report.gallery import gallery
from xaibook.report.names import marked_title, method_title
from xaibook.report.tables import TableCell, table
from xaibook.store.table import decode_settings

_CLASSES = 10  # the largest get a row each
_MEANINGS = {
    "insertion": "The class's probability as the map's top regions are put back first.",
    "deletion": "The class's probability as the map's top regions are removed first.",
    "pointing_game": "How often the map's peak lies on the object. It assumes that the model looks there.",
    "ebpg": "The share of the map's weight that lies on the object. It assumes that the model looks there.",
}
_CONTROLS = {
    "random": "noise",
    "centre": "a blob in the middle",
    "edges": "the image's edges",
    "input": "the image itself",
}

Example = tuple[str, Tensor, Tensor | None, Mapping[str, Tensor]]  # heading, image, mask and maps by method


def sections(
    findings: Findings,
    examples: Sequence[Example],
    facts: Mapping[str, str],
    notes: Sequence[str],
    skipped: Mapping[str, str],
) -> dict[str, Shown]:
    parts = {
        "The finding": _finding(findings),
        "Against the controls": _against_controls(findings),
        "By class": _by_class(findings),
        "A change of fill": _fills(findings),
        "Randomised weights": _randomised(findings),
        "Best and worst examples": _examples(findings, examples),
        "What was run": _settings(findings, facts, notes),
        "Skipped files and missing scores": _missing(findings, skipped),
    }
    return {title: _joined(list(shown)) for title, shown in parts.items()}


def _joined(parts: Sequence[Shown]) -> Shown:
    caption = " ".join(part.caption for part in parts if part.caption)
    return Shown("".join(part.html for part in parts), caption)


def _text(*lines: str, style: Literal["plain", "strong", "bullets", "heading", "key"] = "plain") -> Shown:
    caption = "" if style in ("heading", "key") else " ".join(lines)
    return Shown(render("audit_page.text.html", lines=lines, style=style), caption)


def _finding(findings: Findings) -> list[Shown]:
    first, *rest = findings.summary()
    used = set(findings.table["method"].unique())
    controls = listing(f"{_CONTROLS[name]} ({method_title(name)})" for name in CONTROLS if name in used)
    key = (
        f"The controls are maps made without the model: {controls}. A method beats them if its lead over "
        f"each is shown to exceed the least effect, {findings.least_effect:g} (--least-effect), under both "
        "fills. It qualifies if it does so in faithfulness (the model needs the pixels that the map "
        f"marks), fails on at most {MAX_FAILED:.0%} of the images, and does not stay alike at random "
        "weights. Brackets are 95% intervals over images, widened for a lead."
    )
    return [_text(first, style="strong"), _text(*rest, style="bullets"), _text(key, style="key")]


def _against_controls(findings: Findings) -> Iterator[Shown]:
    leads = findings.leads.items()
    if marks := [(metric.title, method_title(name), name, x, None) for (metric, name), x in leads if x.n]:
        caption = (
            "Each method's lead over its closest control, image by image, under its worse fill. A win needs "
            f"the whole line above {findings.least_effect:g}. The intervals are widened for the {len(leads)} "
            "comparisons."
        )
        yield interval_plot(marks, "Lead over the controls\n(higher is better)", caption)
    for metric in findings.metrics:
        if metric.scores is not findings.sanity:
            yield from (_text(metric.title, style="heading"), _score_table(findings, metric))


def _score_table(findings: Findings, metric: MetricScores) -> Shown:
    scores = metric.scores
    fills = list(metric.by_fill)
    header = ["Map", f"Score, {fills[0]} fill" if fills[1:] else "Score"]
    if metric in findings.judged:
        header += ["Lead, worse fill" if fills[1:] else "Lead", "Beats the controls"]
    rows = []
    for name in dict.fromkeys([*scores.ranking(findings.model), *scores.methods]):
        row: list[object] = [marked_title(name), scores.mean(findings.model, name)]
        if (lead := findings.leads.get((metric, name))) and lead.n:
            verdict = {1: "yes", -1: "no", 0: "not shown"}[position(lead, findings.least_effect)]
            row.append(TableCell(lead, findings.brief(lead)))
            row.append(verdict if findings.is_eligible(name) else "not judged")
        rows.append(row)
    # These settings change the question that a metric asks.
    meaning = "" if metric.settings.keys() & {"order", "part", "region"} else _MEANINGS.get(scores.metric, "")
    return table(rows, header, f"{meaning} {scores.entry.better.capitalize()} is better.".strip())


def _by_class(findings: Findings) -> Iterator[Shown]:
    if not (featured := findings.featured()):
        yield _text("There are no scores to show, because no method could be judged.")
        return
    method = featured[0]
    classes = findings.classes()
    yield _text(
        f"An average can hide a class on which a map fails. These are the scores of {method_title(method)} "
        f"by the class explained, of which there {'are' if len(classes) > 1 else 'is'} {len(classes):,}."
    )
    caption = (
        "Below each score is the lead over the closest control, under the worse fill. The intervals are "
        f"plain 95% ones, and a class needs {MIN_CLASS_IMAGES} images to get one."
    )
    yield _class_table(findings, method, classes, caption)
    for name in findings.ranked:
        if name != method:
            folded = _class_table(findings, name, classes, "").html
            yield Shown(render("audit_page.text.html", lines=[method_title(name), folded], style="fold"), "")


def _class_table(findings: Findings, method: str, classes: Mapping[int, pd.Index], caption: str) -> Shown:
    """Tabulate the classes on which a method loses and the largest ones, and pool the rest."""
    weak = {(target, metric) for target, metric, _ in findings.weak_classes(method)}
    listed = dict.fromkeys([*sorted(target for target, _ in weak), *list(classes)[:_CLASSES]])
    groups = {findings.class_name(target).removeprefix("class "): target for target in listed}
    rest = findings.targets.index[~findings.targets.isin(listed)]

    def row(title: str, images: pd.Index, target: int | None) -> Iterator[TableCell]:
        yield TableCell(title, title, below=f"n = {len(images):,}")
        for metric in findings.judged:
            mean = metric.mean_on(method, images)
            lead = metric.lead_on(method, images)
            below = f"lead {lead.brief()}{': loses' if (target, metric) in weak else ''}" if lead.n else ""
            yield TableCell(mean, mean.brief() if mean.n else "–", below=below)

    rows = [list(row(title, classes[target], target)) for title, target in groups.items()]
    if len(rest):
        rows.append(list(row(f"{len(classes) - len(listed):,} more", rest, None)))
    return table(rows, ["Class", *(metric.title for metric in findings.judged)], caption)


def _fills(findings: Findings) -> Iterator[Shown]:
    if not (metrics := [metric for metric in findings.judged if len(metric.by_fill) > 1]):
        yield _text("Not checked: no chosen metric removes pixels. Add --metric deletion.")
        return
    yield _text(
        "A removed pixel must be filled with something, and the model may react to the fill more than "
        "to the loss. So a win must hold under both fills."
    )
    for metric in metrics:
        columns = []
        for fill, scores in metric.by_fill.items():
            eligible = filter(findings.is_eligible, findings.methods)
            ticks = {m: " ✓" for m in eligible if findings.is_win(metric.lead(m, findings.level, fill))}
            ranking = scores.ranking(findings.model).items()
            columns.append([f"{marked_title(name)}: {x.brief()}{ticks.get(name, '')}" for name, x in ranking])
        caption = metric.fill_check()
        if any("✓" in cell for column in columns for cell in column):
            caption += " A tick marks a method that beats the controls under that fill."
        rows = [[rank, *row] for rank, row in enumerate(zip(*columns, strict=False), 1)]
        yield table(rows, ["Rank", *(f"{metric.title}, {fill} fill" for fill in metric.by_fill)], caption)


def _randomised(findings: Findings) -> list[Shown]:
    if not findings.sanity:
        return [_text("Not checked. Add --metric randomisation.")]
    introduction = _text(
        "Each map is made again on a copy of the model that has learnt nothing. If it looks the same, it "
        "cannot be telling you what the model has learnt."
    )
    rows = [
        [method_title(name), x, findings.at_random_weights(name)] for name, x in findings.similarity.items()
    ]
    caption = (
        f"A map stays alike if its correlation is clearly above {MAX_SIMILARITY}; a control has 1. "
        "Passing is necessary, and proves no more."
    )
    return [introduction, table(rows, ["Method", "Rank correlation", "The map"], caption)]


def _examples(findings: Findings, examples: Sequence[Example]) -> list[Shown]:
    if not (featured := findings.featured()) or not examples:
        return [_text("There are none, because no method could be judged.")]
    name, metric = featured
    introduction = f"Where {method_title(name)} does best and worst against the controls, by {metric.title}."
    key = "Green outlines your masks or boxes." if any(mask is not None for _, _, mask, _ in examples) else ""
    return [_text(introduction), gallery(examples, key, "Image")]


def _settings(findings: Findings, facts: Mapping[str, str], notes: Sequence[str]) -> list[Shown]:
    texts = findings.table.drop_duplicates("method").set_index("method")["settings"]
    steps = [(method_title(name), decode_settings(texts[name], "method")) for name in findings.methods]
    rows = list(facts.items())
    for title, settings in steps + [(metric.title, metric.settings) for metric in findings.metrics]:
        rows.append((title, ", ".join(f"{key} = {x}" for key, x in settings.items()) or "the defaults"))
    caption = "Check the input against the model's training: a wrong size or scale changes every result."
    return [table(rows, ["What", "Setting"], caption), *([_text(*notes, style="bullets")] if notes else [])]


def _missing(findings: Findings, skipped: Mapping[str, str]) -> Iterator[Shown]:
    caption = "An image whose mask or box cannot be read is still scored by the metrics that need neither."
    yield table(skipped.items(), ["File", "Reason"], caption) if skipped else _text("No file was skipped.")
    unscored = findings.table.query("metric != '' and status != 'ok'")
    rows = []
    for (status, detail), group in unscored.groupby(["status", "detail"]):
        methods = listing(map(method_title, group["method"].unique()))
        reason = f"{status.replace('_', ' ').capitalize()}: {detail}"
        rows.append([reason, methods, group["sample"].nunique()])
    if rows:
        caption = "Scores that are missing. In a comparison, a degenerate or failed map scores as noise does."
        yield table(rows, ["Reason", "Maps", "Images"], caption)
