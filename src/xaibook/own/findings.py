"""What one model's long table says: which methods beat the controls, and whether that can be relied on."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from xaibook.explainers.catalog import CONTROLS
from xaibook.report.names import method_title
from xaibook.report.scores import Scores
from xaibook.report.significance import rank_agreement
from xaibook.report.statistics import Estimate, extreme, rounded
from xaibook.store.table import decode_settings

MIN_IMAGES = 10
MAX_SIMILARITY = 0.5  # a map that correlates above this with the map at random weights fails the sanity check
MIN_AGREEMENT = 0.5  # Kendall's tau: three pairs of maps in four keep their order
_JUDGED = ("faithfulness", "localisation", "own")  # a control would win any other kind, by being plain
_MAX_RESAMPLED = 500  # images: the bootstrap's memory grows with them
_EXAMPLES = 3


def listing(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def position(estimate: Estimate, line: float = 0) -> int:
    """Return 1 if the interval lies above `line`, -1 if below, and 0 if across it or from too few images."""
    return int(estimate.low > line) - int(estimate.high < line) if estimate.n >= MIN_IMAGES else 0


def is_win(lead: Estimate) -> bool:
    return position(lead) > 0


@dataclass(frozen=True, eq=False)
class MetricScores:
    """One metric at one set of settings, under each of its fills."""

    title: str
    settings: dict[str, object]
    by_fill: dict[str, Scores]
    scores: Scores  # under the first fill, which decides


class Findings:
    """The table must hold one model, and the `random` control."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table
        self.model = table["model"].iloc[0]
        self.images = table.loc[table["status"] == "ok", "sample"].nunique()
        self.metrics = _by_metric(table)
        present = dict.fromkeys(name for metric in self.metrics for name in metric.scores.methods)
        self.methods = [name for name in present if name not in CONTROLS]
        self.judged = [metric for metric in self.metrics if metric.scores.entry.family in _JUDGED]
        pairs = [(metric, name) for metric in self.judged for name in self.methods]
        # Beating every control needs no correction for their number. Choosing among the methods does.
        self.level = 1 - 0.05 / max(1, len(pairs))
        self.leads = {(metric, name): self.over_controls(metric.scores, name) for metric, name in pairs}
        self.sanity = next((m.scores for m in self.metrics if m.scores.metric == "randomisation"), None)
        self.similarity = {
            name: self.sanity.mean(self.model, name) if self.sanity else Estimate() for name in self.methods
        }

    def advantage(self, scores: Scores, first: str, second: str, level: float = 0.95) -> Estimate:
        """Estimate the paired difference of two methods, signed so that above 0 `first` is better."""
        gap = scores.gap((self.model, first), (self.model, second), level)
        return gap if scores.entry.better == "higher" else -gap

    def over_controls(self, scores: Scores, method: str) -> Estimate:
        """Estimate a method's lead over whichever control comes closest to it."""
        leads = [
            self.advantage(scores, method, name, self.level) for name in scores.methods if name in CONTROLS
        ]
        return extreme([lead for lead in leads if lead.n], np.min)

    def wins(self, method: str) -> list[MetricScores]:
        return [metric for metric in self.judged if is_win(self.leads[metric, method])]

    def ranked(self) -> list[str]:
        """List the methods that have a lead, by their wins and then by their mean rank."""
        means = [[self.leads[metric, name].mean for name in self.methods] for metric in self.judged]
        ranks = pd.DataFrame(means, columns=self.methods).rank(axis=1, ascending=False).mean().dropna()
        return sorted(ranks.index, key=lambda name: (-len(self.wins(name)), ranks[name]))

    def at_random_weights(self, method: str) -> str:
        words = {-1: "changes", 1: "stays alike", 0: "cannot tell"}
        return words[position(self.similarity[method], MAX_SIMILARITY)]

    def fill_check(self, metric: MetricScores) -> str:
        """Say whether the ranking of all the maps survives the metric's second fill."""
        (_, first), (fill, second), *_ = metric.by_fill.items()
        blocks = [scores.block(self.model).iloc[:_MAX_RESAMPLED] for scores in (first, second)]
        tau = rank_agreement([(blocks[0], blocks[1])])
        subject = f"{metric.title}: "
        if tau.n < MIN_IMAGES:
            return f"{subject}there are too few images to tell whether the ranking survives a change of fill."
        figure = f"Kendall's τ is {tau.brief()}"
        for pair in combinations(blocks[0].columns, 2):
            before, after = (self.advantage(scores, *pair) for scores in (first, second))
            if (before.low > 0 > after.high) or (before.high < 0 < after.low):
                ahead, behind = map(method_title, pair if before.low > 0 else pair[::-1])
                return (
                    f"{subject}the ranking does not survive a change of fill. {ahead} clearly beats "
                    f"{behind}, and with {fill} it is the other way round ({figure})."
                )
        if tau.high < MIN_AGREEMENT:
            return f"{subject}the ranking does not survive a change of fill to {fill} ({figure})."
        if tau.low >= MIN_AGREEMENT:
            return f"{subject}the ranking survives a change of fill to {fill} ({figure})."
        return f"{subject}these images cannot tell whether the ranking survives a change of fill ({figure})."

    def summary(self) -> list[str]:
        """State the finding, then a sentence for each method and each check."""
        if not (ranked := self.ranked()):
            return [
                "No method was scored on a metric of faithfulness or localisation, so none can be judged."
            ]
        if (most := max(lead.n for lead in self.leads.values())) < MIN_IMAGES:
            return [
                f"There are too few images to tell: {most} could be scored, and it takes at least "
                f"{MIN_IMAGES} different ones. The scores below are only a first look."
            ]
        winners = [name for name in ranked if self.wins(name)]
        lines = self._winners(winners) if winners else self._no_winner()
        if unscored := [method_title(name) for name in self.methods if name not in ranked]:
            lines.append(f"Not scored at all: {listing(unscored)}.")
        lines += [self.fill_check(metric) for metric in self.judged if len(metric.by_fill) > 1]
        return [*lines, self.sanity_check()] if self.sanity else lines

    def sanity_check(self) -> str:
        verdicts = {name: self.at_random_weights(name) for name in self.methods if self.similarity[name].n}
        if set(verdicts.values()) == {"changes"}:
            return "Every method's map changes when the weights are randomised, as it should."
        wording = {
            "stays alike": "the maps of {} stay alike, so they show the image more than the model",
            "changes": "the maps of {} change, as they should",
            "cannot tell": "these images cannot tell whether the maps of {} change enough",
        }
        parts = [
            text.format(listing(names))
            for verdict, text in wording.items()
            if (names := [method_title(name) for name in verdicts if verdicts[name] == verdict])
        ]
        return f"When the weights are randomised, {'; '.join(parts) or 'no map could be scored'}."

    def featured(self) -> tuple[str, MetricScores] | None:
        """Pick the leading method, and the metric by which its examples are chosen."""
        for name in self.ranked():
            usable = [metric for metric in self.wins(name) or self.judged if self.leads[metric, name].n]
            return name, min(usable, key=lambda metric: metric.scores.entry.is_hit_rate)
        return None

    def examples(self) -> list[tuple[str, str, int]]:
        """Pick where the featured method leads the best control most and least: (heading, image, target)."""
        if not (featured := self.featured()):
            return []
        method, metric = featured
        names = [method, *(name for name in metric.scores.methods if name in CONTROLS)]
        values = pd.DataFrame({name: metric.scores.values(self.model, name) for name in names})
        values = values if metric.scores.entry.better == "higher" else -values
        leads = (values[method] - values[names[1:]].max(axis=1)).dropna().sort_values(ascending=False)
        count = min(_EXAMPLES, len(leads) // 2)
        targets = metric.scores.rows.groupby("sample")["target"].first()
        return [
            (f"{kind} (lead {rounded(lead)})", str(image), int(targets[image]))
            for kind, chosen in {"Best": leads.head(count or 1), "Worst": leads.tail(count)[::-1]}.items()
            for image, lead in chosen.items()
        ]

    def _winners(self, winners: list[str]) -> list[str]:
        sound = [name for name in winners if self.at_random_weights(name) != "stays alike"]
        best = [name for name in sound if len(self.wins(name)) == len(self.wins(sound[0]))]
        lines = [
            f"On these {self.images:,} images, the best supported "
            f"{'methods are' if best[1:] else 'method is'} {listing(map(method_title, best))}."
            if best
            else "No method can be recommended: those that beat the controls hardly depend on the weights."
        ]
        total = f"{len(self.judged)} metrics" if len(self.judged) > 1 else "1 metric"
        for name in winners:
            gains = [f"{metric.title} by {self.leads[metric, name].brief()}" for metric in self.wins(name)]
            lines.append(
                f"{method_title(name)} beats the controls on {len(gains)} of {total}: {'; '.join(gains)}."
            )
        if rest := [method_title(name) for name in self.ranked() if name not in winners]:
            lines.append(f"Not shown to beat them on any metric: {listing(rest)}.")
        return lines

    def _no_winner(self) -> list[str]:
        lines = [f"On these {self.images:,} images, no method beats the controls on any metric."]
        images_needed = {
            key: lead.n * ((lead.mean - lead.low) / lead.mean) ** 2
            for key, lead in self.leads.items()
            if lead.mean > 0 and lead.n >= MIN_IMAGES
        }
        if images_needed:
            metric, name = key = min(images_needed, key=images_needed.__getitem__)
            lines.append(
                f"{method_title(name)} comes closest, with a lead in {metric.title} of "
                f"{self.leads[key].brief()}. If that lead is real, it would take "
                f"{10 * math.ceil(images_needed[key] / 10):,} images or more to show it."
            )
        return lines


def _by_metric(table: pd.DataFrame) -> list[MetricScores]:
    groups: dict[tuple[str, str], dict[str, Scores]] = {}
    variants = table.loc[table["method"] == "random", ["metric", "settings"]].drop_duplicates()
    for name, text in variants.to_numpy():
        settings = decode_settings(text, "metric")
        scores = Scores(table, name, **settings)
        # Where the random control has no score, a degenerate map would have none to take.
        unscored = scores.rows.query("method == 'random' and status != 'ok'")["sample"]
        stranded = scores.rows["sample"].isin(unscored) & (scores.rows["status"] == "degenerate")
        scores.rows.loc[stranded, "status"] = "not_applicable"
        fill = settings.pop("fill", "mean")
        groups.setdefault((name, json.dumps(settings)), {})[fill] = scores
    names = [name for name, _ in groups]
    metrics = []
    for (name, text), by_fill in groups.items():
        scores = next(iter(by_fill.values()))
        title = f"{scores.entry.title} {text}" if names.count(name) > 1 else scores.entry.title
        metrics.append(MetricScores(title, json.loads(text), by_fill, scores))
    return metrics
