"""An audit's decision, in words and as plain data."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from xaibook.own.leads import MIN_IMAGES, MetricScores
from xaibook.report.names import method_title
from xaibook.report.statistics import Estimate

if TYPE_CHECKING:
    from xaibook.own.findings import Findings

FORMAT_VERSION = 1
_COUNTS = {
    "skipped_files": "Files skipped",
    "unreadable": "Images that could not be read",
    "unreadable_annotations": "Images whose mask or boxes could not be read",
    "unscored": "Images that were read but got no score",
}


def listing(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def reason(findings: "Findings") -> str:
    """State the decision in one or two sentences."""
    least = f"by more than {findings.least_effect:g}"
    if name := findings.recommended:
        wins = [metric for metric in findings.wins(name) if metric.is_faithfulness]
        fills = ", under both fills" if all(len(metric.by_fill) > 1 for metric in wins) else ""
        but = ", though not on every class" if findings.weak_classes(name) else ""
        return (
            f"Use {method_title(name)}. On these {findings.images:,} images it beats every control {least} "
            f"in {listing(metric.title for metric in wins)}{fills}{but}."
        )
    if 0 < (most := max((lead.n for lead in findings.leads.values()), default=0)) < MIN_IMAGES:
        return (
            f"There are too few images to tell: {most} could be scored, and it takes at least "
            f"{MIN_IMAGES} different ones. No method is recommended, and the scores are only a first look."
        )
    if findings.fault:
        return (
            f"No method can be recommended: {findings.fault}. Check its weights, the input's size and "
            f"normalisation{', and the order of the classes' if findings.checks.is_at_chance() else ''}."
        )
    faithful = [key[1] for key, lead in findings.leads.items() if key[0].is_faithfulness and lead.n]
    if not any(metric.is_faithfulness for metric in findings.judged):
        cause = "no metric of faithfulness was run. Add --metric default"
    elif not faithful:
        cause = "none could be scored for faithfulness"
    elif not any(map(findings.is_eligible, faithful)):
        cause = "each failed on too many images"
    elif any(metric.is_faithfulness for name in faithful for metric in findings.wins(name)):
        cause = "those that beat the controls in faithfulness hardly depend on the model's weights"
    else:
        cause = f"on these {findings.images:,} images, none is shown to beat the controls in faithfulness"
    return f"No method can be recommended: {cause}."


def grounds(findings: "Findings") -> Iterator[str]:
    """Yield a line for each method that qualifies, and one for each reason why others do not."""
    if findings.fault or all(lead.n < MIN_IMAGES for lead in findings.leads.values()):
        return
    for name in findings.qualified:
        role = "is recommended" if name == findings.recommended else "also qualifies"
        caveats = "; ".join(findings.caveats(name))
        line = f"{method_title(name)} {role}: {_gains(findings, name)}."
        yield f"{line} But {caveats}." if caveats else line
    rejected: dict[str, list[str]] = {}
    for name in findings.ranked:
        if objections := findings.objections(name):
            predicate = ", and ".join(objection.removeprefix("it ") for objection in objections)
            rejected.setdefault(predicate, []).append(method_title(name))
    for objection, titles in rejected.items():
        verb = "do not qualify: each" if titles[1:] else "does not qualify: it"
        yield f"{listing(titles)} {verb} {objection}."
    if not findings.qualified:
        yield from _closest(findings)


def omissions(findings: "Findings") -> Iterator[str]:
    """Yield a line for each method that lacks some maps, and for each kind of file that was left out."""
    for name in findings.methods:
        rows = findings.unscored[findings.unscored["method"] == name]
        title = method_title(name)
        total = f"of the {findings.images:,} images"
        if count := findings.failed[name]:
            status, detail = rows[rows["status"] != "degenerate"].value_counts(["status", "detail"]).idxmax()
            verb = "failed on" if status == "failed" else "does not apply to"
            yield f"{title} {verb} {count:,} {total}: {detail.rstrip('.')}."
        if count := findings.degenerate[name]:
            yield f"{title} gave a degenerate map, which scores as noise does, on {count:,} {total}."
    counts = {key: f"{words}: {findings.counts[key]:,}" for key, words in _COUNTS.items()}
    for why, _ in Counter(findings.skipped.values()).most_common(1):
        name = next(name for name in findings.skipped if findings.skipped[name] == why)
        counts["skipped_files"] += f", such as {name} ({why.rstrip('.')})"
    yield from (f"{line}." for key, line in counts.items() if findings.counts[key])


def as_data(findings: "Findings") -> dict[str, Any]:
    """Return what finding.json holds. A number that is missing or not finite is None."""
    between, removed = findings.checks.movement()
    data = {
        "format_version": FORMAT_VERSION,
        "recommended": findings.recommended,
        "qualified": findings.qualified,
        "reason": reason(findings),
        "least_effect": findings.least_effect,
        "lead_confidence": findings.level,
        "images": findings.counts,
        "model_checks": {
            "passed": not findings.fault,
            "reason": findings.fault or None,
            "accuracy": _interval(findings.checks.accuracy()),
            "chance": findings.checks.chance(),
            "change_between_images": between,
            "change_under_removal": removed,
        },
        "methods": {name: _method(findings, name) for name in findings.methods},
    }
    return json.loads(json.dumps(data), parse_constant=lambda _: None)


def _gains(findings: "Findings", method: str) -> str:
    gains = [f"{m.title} by {findings.brief(findings.leads[m, method])}" for m in findings.wins(method)]
    return f"it beats the controls in {listing(gains)}"


def _closest(findings: "Findings") -> Iterator[str]:
    """Say what the most promising lead in faithfulness lacks: more images, or size."""
    least = findings.least_effect
    leads = [
        (lead, metric, name)
        for (metric, name), lead in findings.leads.items()
        if metric.is_faithfulness and lead.n >= MIN_IMAGES and (lead.mean > least or lead.low > 0)
        if findings.is_eligible(name) and findings.at_random_weights(name) != "stays alike"
    ]
    if not leads:
        return
    lead, metric, name = max(leads, key=lambda item: item[0].low)
    if lead.mean > least:
        needed = lead.n * ((lead.mean - lead.low) / (lead.mean - least)) ** 2
        advice = f"If it is real, it would take about {10 * math.ceil(needed / 10):,} images to show it."
    else:
        advice = "It is real but small. If it matters to you, lower --least-effect."
    yield f"The best lead is that of {method_title(name)} in {metric.title}, {findings.brief(lead)}. {advice}"


def _method(findings: "Findings", name: str) -> dict[str, Any]:
    qualifies = name in findings.qualified
    verdict = "qualified" if qualifies else "not_qualified"
    return {
        "verdict": "recommended" if name == findings.recommended else verdict,
        "reasons": [_gains(findings, name)] if qualifies else findings.objections(name),
        "caveats": list(findings.caveats(name)) if qualifies else [],
        "settings": findings.settings(name),
        "failed_images": findings.failed[name],
        "degenerate_images": findings.degenerate[name],
        "at_random_weights": findings.at_random_weights(name),
        "loses_on_classes": sorted({target for target, _, _ in findings.weak_classes(name)}),
        "metrics": [_metric(findings, name, metric) for metric in findings.metrics],
    }


def _metric(findings: "Findings", name: str, metric: MetricScores) -> dict[str, Any]:
    is_judged = metric in findings.judged
    by_fill = {
        fill: {
            "score": _interval(scores.mean(findings.model, name)),
            "lead": _interval(metric.lead(name, findings.level, fill)) if is_judged else None,
        }
        for fill, scores in metric.by_fill.items()
    }
    return {
        "metric": metric.scores.metric,
        "family": metric.scores.entry.family,
        "better": metric.scores.entry.better,
        "settings": metric.settings,
        "score": next(iter(by_fill.values()))["score"],
        "lead": _interval(findings.leads[metric, name]) if is_judged else None,
        "wins": metric in findings.wins(name),
        "by_fill": {fill: values for fill, values in by_fill.items() if fill},
    }


def _interval(value: Estimate) -> dict[str, float] | None:
    return {"mean": value.mean, "low": value.low, "high": value.high, "n": value.n} if value.n else None
