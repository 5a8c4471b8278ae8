"""The report of `xaibook audit`: one page that needs no other file, no script and no connection."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from xaibook.explainers.catalog import CONTROLS
from xaibook.own.findings import LEAST_IMAGES, LIKENESS, Findings, Measure, is_win, listing
from xaibook.report.charts import interval_plot
from xaibook.report.display import Shown
from xaibook.report.gallery import gallery
from xaibook.report.names import marked_title, method_title
from xaibook.report.statistics import Estimate, rounded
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


class Example(NamedTuple):
    kind: str  # "Best" or "Worst"
    heading: str
    lead: float
    image: Any
    mask: Any
    maps: Mapping[str, Any]


def sections(
    findings: Findings,
    examples: Sequence[Example],
    facts: Mapping[str, str],
    notes: Sequence[str],
    skipped: Mapping[str, str],
) -> dict[str, Shown]:
    parts: dict[str, list[Shown]] = {
        "The finding": _finding(findings),
        "Against the controls": _against_controls(findings),
        "A change of fill": _fills(findings),
        "Randomised weights": _randomised(findings),
        "Best and worst examples": _examples(findings, examples),
        "What was run": [*_settings(findings, facts), *([_bullets(notes)] if notes else [])],
        "Skipped files and missing scores": _gaps(findings, skipped),
    }
    return {
        title: Shown("".join(each.html for each in shown), " ".join(each.caption for each in shown))
        for title, shown in parts.items()
    }


def document(model: str, data: str, parts: Mapping[str, Shown]) -> str:
    title = escape(f"Which heatmaps of {model} can be trusted on {data}?")
    body = "".join(f"<section><h2>{escape(name)}</h2>{each.html}</section>" for name, each in parts.items())
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:; '
        "style-src 'unsafe-inline'\">"
        f'<meta name="generator" content="xaibook {version("xaibook")}"><title>{title}</title>'
        f"<style>{(Path(__file__).parents[1] / 'templates/audit_page.css').read_text('utf-8')}</style></head>"
        f"<body><main><h1>{title}</h1>{body}</main></body></html>"
    )


def _text(words: str) -> Shown:
    return Shown(f"<p>{escape(words)}</p>", words)


def _bullets(lines: Iterable[str]) -> Shown:
    lines = list(lines)
    return Shown(f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>", " ".join(lines))


def _finding(findings: Findings) -> list[Shown]:
    first, *rest = findings.summary()
    used = set(findings.table["method"].unique())
    controls = listing(f"{_CONTROLS[name]} ({method_title(name)})" for name in CONTROLS if name in used)
    key = f"The controls are maps made without the model: {controls}. Brackets are 95% intervals over images."
    return [
        Shown(f"<p><strong>{escape(first)}</strong></p>", first),
        _bullets(rest),
        Shown(f'<p class="xb-caption">{escape(key)}</p>', ""),
    ]


def _against_controls(findings: Findings) -> list[Shown]:
    shown = []
    marks = [
        (measure.title, method_title(name), name, found, None)
        for (measure, name), found in findings.leads.items()
        if found.n
    ]
    if marks:
        caption = (
            "Each method's lead over its closest control, image by image. It beats the controls where its "
            f"whole line is above 0. The intervals are widened for the {len(findings.leads)} comparisons."
        )
        shown.append(interval_plot(marks, "Lead over the controls\n(higher is better)", caption))
    return shown + [
        _scores(findings, each) for each in findings.measures if each.scores is not findings.sanity
    ]


def _beats(found: Estimate) -> str:
    return "yes" if is_win(found) else "no" if found.n >= LEAST_IMAGES and found.high < 0 else "not shown"


def _scores(findings: Findings, measure: Measure) -> Shown:
    scores, judged = measure.scores, measure in findings.judged
    (model,), rows = scores.backbones, []
    for name in dict.fromkeys([*scores.ranking(model), *scores.methods]):
        found = findings.leads.get((measure, name))
        verdict = [found, _beats(found) if found and found.n else None]
        rows.append([marked_title(name), scores.mean(model, name), *verdict * judged])
    header = ["Map", "Score", *["Lead", "Beats the controls"] * judged]
    caption = f"{_MEANINGS.get(scores.metric, '')} {scores.entry.better.capitalize()} is better.".strip()
    return Shown(f"<h3>{escape(measure.title)}</h3>{table(rows, header, caption).html}", caption)


def _fills(findings: Findings) -> list[Shown]:
    measures = [each for each in findings.judged if len(each.by_fill) > 1]
    if not measures:
        return [_text("Not checked: no chosen metric removes pixels. Add --metric deletion.")]
    shown = [
        _text(
            "A removed pixel must be filled with something, and the model may react to the fill more than "
            "to the loss. If the ranking changes with it, do not lean on that metric."
        )
    ]
    for measure in measures:
        columns = []
        for scores in measure.by_fill.values():
            ranking = scores.ranking(scores.backbones[0])
            won = [name for name in findings.methods if is_win(findings.over_controls(scores, name))]
            columns.append([f"{marked_title(n)}: {x.brief()}{' ✓' * (n in won)}" for n, x in ranking.items()])
        ticked = any("✓" in cell for column in columns for cell in column)
        shown.append(
            table(
                [[rank, *row] for rank, row in enumerate(zip(*columns, strict=False), 1)],
                ["Rank", *(f"{measure.title}, {fill} fill" for fill in measure.by_fill)],
                findings.fill_check(measure) + " A tick marks a method that beats the controls." * ticked,
            )
        )
    for measure in findings.judged:
        if measure.scores.metric == "deletion" and measure not in measures:
            shown.append(
                _text("To save time, deletion had one fill. For two, add --metric default --metric deletion.")
            )
    return shown


def _randomised(findings: Findings) -> list[Shown]:
    if not findings.sanity:
        return [_text("Not checked. Add --metric randomisation.")]
    return [
        _text(
            "Each map is made again on a copy of the model that has learnt nothing. If it looks the same, it "
            "cannot be telling you what the model has learnt."
        ),
        table(
            [
                [method_title(n), findings.likeness(n), findings.at_random_weights(n)]
                for n in findings.methods
            ],
            ["Method", "Rank correlation", "The map"],
            f"{findings.sanity_check()} The line is drawn at a correlation of {LIKENESS}; a control has 1. "
            "Passing is necessary, and proves no more.",
        ),
    ]


def _examples(findings: Findings, examples: Sequence[Example]) -> list[Shown]:
    if not (featured := findings.featured()) or not examples:
        return [_text("There are none, because no method could be judged.")]
    name, measure = featured
    strips = [
        (f"{each.kind} (lead {rounded(each.lead)}): {each.heading}", each.image, each.mask, each.maps)
        for each in examples
    ]
    caption = f"Where {method_title(name)} does best and worst against the controls, by {measure.title}."
    outlined = " Green outlines your masks or boxes." * any(each.mask is not None for each in examples)
    return [_text(caption), gallery(strips, outlined.strip(), "Image")]


def _settings(findings: Findings, facts: Mapping[str, str]) -> list[Shown]:
    def spelt(own: Mapping[str, Any]) -> str:
        return ", ".join(f"{key} = {value}" for key, value in own.items()) or "the defaults"

    texts = findings.table.drop_duplicates("method").set_index("method")["settings"]
    rows = [*facts.items()]
    rows += [(method_title(name), spelt(decode_settings(texts[name], "method"))) for name in findings.methods]
    rows += [(each.title, spelt(each.settings)) for each in findings.measures]
    caption = "Check the input against the model's training: a wrong size or scale changes every result."
    return [table(rows, ["What", "Setting"], caption)]


def _gaps(findings: Findings, skipped: Mapping[str, str]) -> list[Shown]:
    rows = findings.table
    caption = "An image whose mask or box cannot be read is still scored by the metrics that need neither."
    shown = [
        table(skipped.items(), ["File", "Reason"], caption) if skipped else _text("No file was skipped.")
    ]
    unscored = rows[(rows["metric"] != "") & (rows["status"] != "ok")]
    if not unscored.empty:
        counts = unscored.groupby(["status", "detail"])
        listed = [
            [
                f"{status.replace('_', ' ').capitalize()}: {detail}",
                listing(map(method_title, group["method"].unique())),
                group["sample"].nunique(),
            ]
            for (status, detail), group in counts
        ]
        caption = "Scores that are missing. In a comparison, a degenerate map scores as noise does."
        shown.append(table(listed, ["Reason", "Maps", "Images"], caption))
    return shown
