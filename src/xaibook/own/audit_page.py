"""The report of `xaibook audit`: one page that needs no other file, no script and no connection."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from torch import Tensor

from xaibook.explainers.catalog import CONTROLS
from xaibook.own.findings import MAX_SIMILARITY, Findings, MetricScores, is_win, listing, position
from xaibook.report.charts import interval_plot
from xaibook.report.display import Shown, render
from xaibook.report.gallery import gallery
from xaibook.report.names import marked_title, method_title
from xaibook.report.tables import table
from xaibook.store.table import decode_settings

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
    key = f"The controls are maps made without the model: {controls}. Brackets are 95% intervals over images."
    return [_text(first, style="strong"), _text(*rest, style="bullets"), _text(key, style="key")]


def _against_controls(findings: Findings) -> Iterator[Shown]:
    leads = findings.leads.items()
    if marks := [(metric.title, method_title(name), name, x, None) for (metric, name), x in leads if x.n]:
        caption = (
            "Each method's lead over its closest control, image by image. It beats the controls where its "
            f"whole line is above 0. The intervals are widened for the {len(leads)} comparisons."
        )
        yield interval_plot(marks, "Lead over the controls\n(higher is better)", caption)
    for metric in findings.metrics:
        if metric.scores is not findings.sanity:
            yield from (_text(metric.title, style="heading"), _score_table(findings, metric))


def _score_table(findings: Findings, metric: MetricScores) -> Shown:
    scores = metric.scores
    header = ["Map", "Score", "Lead", "Beats the controls"] if metric in findings.judged else ["Map", "Score"]
    rows = []
    for name in dict.fromkeys([*scores.ranking(findings.model), *scores.methods]):
        lead = findings.leads.get((metric, name))
        verdict = {1: "yes", -1: "no", 0: "not shown"}[position(lead)] if lead and lead.n else None
        rows.append([marked_title(name), scores.mean(findings.model, name), lead, verdict][: len(header)])
    # These settings change the question that a metric asks.
    meaning = "" if metric.settings.keys() & {"order", "part", "region"} else _MEANINGS.get(scores.metric, "")
    return table(rows, header, f"{meaning} {scores.entry.better.capitalize()} is better.".strip())


def _fills(findings: Findings) -> Iterator[Shown]:
    if not (metrics := [metric for metric in findings.judged if len(metric.by_fill) > 1]):
        yield _text("Not checked: no chosen metric removes pixels. Add --metric deletion.")
        return
    yield _text(
        "A removed pixel must be filled with something, and the model may react to the fill more than "
        "to the loss. If the ranking changes with it, do not lean on that metric."
    )
    for metric in metrics:
        columns = []
        for scores in metric.by_fill.values():
            ticks = {name: " ✓" for name in findings.methods if is_win(findings.over_controls(scores, name))}
            ranking = scores.ranking(findings.model).items()
            columns.append([f"{marked_title(name)}: {x.brief()}{ticks.get(name, '')}" for name, x in ranking])
        caption = findings.fill_check(metric)
        if any("✓" in cell for column in columns for cell in column):
            caption += " A tick marks a method that beats the controls."
        rows = [[rank, *row] for rank, row in enumerate(zip(*columns, strict=False), 1)]
        yield table(rows, ["Rank", *(f"{metric.title}, {fill} fill" for fill in metric.by_fill)], caption)
    if any(metric.scores.metric == "deletion" and metric not in metrics for metric in findings.judged):
        yield _text("To save time, deletion had one fill. For two, add --metric default --metric deletion.")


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
        f"{findings.sanity_check()} The line is drawn at a correlation of {MAX_SIMILARITY}; a control has 1. "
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
        caption = "Scores that are missing. In a comparison, a degenerate map scores as noise does."
        yield table(rows, ["Reason", "Maps", "Images"], caption)
