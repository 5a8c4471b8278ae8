"""What one model's long table says: who beats the controls, and whether that can be relied on."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from xaibook.explainers.catalog import CONTROLS
from xaibook.report.names import method_title
from xaibook.report.ranks import rank_agreement
from xaibook.report.scores import Scores
from xaibook.report.statistics import Estimate, extreme
from xaibook.store.table import decode_settings

LEAST_IMAGES = 10
LIKENESS = 0.5  # a map that correlates above this with its twin at random weights has failed that check
AGREEMENT = 0.5  # Kendall's tau: three pairs of maps in four keep their order
_JUDGED = ("faithfulness", "localisation", "own")  # a control would win any other kind, by being plain
_MOST_RESAMPLED = 500  # images: the bootstrap's memory grows with them
_EXAMPLES = 3


def listing(words: Iterable[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


@dataclass(frozen=True, eq=False)
class Measure:
    """One metric at one set of settings, under each of its fills. The first fill decides."""

    title: str
    settings: dict[str, Any]
    by_fill: dict[str, Scores]

    @property
    def scores(self) -> Scores:
        return next(iter(self.by_fill.values()))


def lead(scores: Scores, first: str, second: str, level: float = 0.95) -> Estimate:
    """The paired difference, signed so that above 0 `first` is better."""
    (model,) = scores.backbones
    gap = scores.gap((model, first), (model, second), level)
    return gap if scores.entry.better == "higher" else -gap


class Findings:
    """The table must hold one model, and the `random` control."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table
        self.images = table.loc[table["status"] == "ok", "sample"].nunique()
        self.measures = _measures(table)
        present = dict.fromkeys(name for each in self.measures for name in each.scores.methods)
        self.methods = [name for name in present if name not in CONTROLS]
        self.judged = [each for each in self.measures if each.scores.entry.family in _JUDGED]
        # Beating every control needs no correction for their number. Choosing among the methods does.
        self.level = 1 - 0.05 / max(1, len(self.methods) * len(self.judged))
        self.leads = {
            (each, name): self.over_controls(each.scores, name)
            for each in self.judged
            for name in self.methods
        }
        self.sanity = next(
            (each.scores for each in self.measures if each.scores.metric == "randomisation"), None
        )

    def over_controls(self, scores: Scores, method: str) -> Estimate:
        """A method's lead over whichever control comes closest to it."""
        leads = [lead(scores, method, each, self.level) for each in scores.methods if each in CONTROLS]
        return extreme([each for each in leads if each.n], np.min)

    def wins(self, method: str) -> list[Measure]:
        return [each for each in self.judged if is_win(self.leads[each, method])]

    def ranked(self) -> list[str]:
        """The methods that have a lead, by their wins and then by their mean rank."""
        means = pd.DataFrame(
            [[self.leads[each, name].mean for name in self.methods] for each in self.judged],
            columns=self.methods,
        )
        ranks = means.rank(axis=1, ascending=False).mean().dropna()
        return sorted(ranks.index, key=lambda name: (-len(self.wins(name)), ranks[name]))

    def likeness(self, method: str) -> Estimate:
        return self.sanity.mean(self.sanity.backbones[0], method) if self.sanity else Estimate()

    def at_random_weights(self, method: str) -> str:
        found = self.likeness(method)
        if found.n >= LEAST_IMAGES and found.high < LIKENESS:
            return "changes"
        return "stays alike" if found.n >= LEAST_IMAGES and found.low > LIKENESS else "cannot tell"

    def fill_check(self, measure: Measure) -> str:
        """Whether the ranking of all the maps survives the metric's second fill, in words."""
        (_, first), (fill, second), *_ = measure.by_fill.items()
        blocks = [each.block(each.backbones[0]).iloc[:_MOST_RESAMPLED] for each in (first, second)]
        tau, subject = rank_agreement([(blocks[0], blocks[1])]), f"{measure.title}: "
        if tau.n < LEAST_IMAGES:
            return f"{subject}there are too few images to tell whether the ranking survives a change of fill."
        figure = f"Kendall's τ is {tau.brief()}"
        for pair in combinations(blocks[0].columns, 2):
            before, after = lead(first, *pair), lead(second, *pair)
            if (before.low > 0 > after.high) or (before.high < 0 < after.low):
                ahead, behind = map(method_title, pair if before.low > 0 else pair[::-1])
                return (
                    f"{subject}the ranking does not survive a change of fill. {ahead} clearly beats "
                    f"{behind}, and with {fill} it is the other way round ({figure})."
                )
        if tau.high < AGREEMENT:
            return f"{subject}the ranking does not survive a change of fill to {fill} ({figure})."
        if tau.low >= AGREEMENT:
            return f"{subject}the ranking survives a change of fill to {fill} ({figure})."
        return f"{subject}these images cannot tell whether the ranking survives a change of fill ({figure})."

    def summary(self) -> list[str]:
        """The finding, then a sentence for each method and each check."""
        most = max((each.n for each in self.leads.values()), default=self.images)
        if not self.ranked():
            return [
                "No method was scored on a metric of faithfulness or localisation, so none can be judged."
            ]
        if most < LEAST_IMAGES:
            return [
                f"There are too few images to tell: {most} could be scored, and it takes at least "
                f"{LEAST_IMAGES} different ones. The scores below are only a first look."
            ]
        winners = [name for name in self.ranked() if self.wins(name)]
        lines = self._winners(winners) if winners else self._no_winner()
        if unscored := [method_title(name) for name in self.methods if name not in self.ranked()]:
            lines.append(f"Not scored at all: {listing(unscored)}.")
        lines += [self.fill_check(each) for each in self.judged if len(each.by_fill) > 1]
        return lines + [self.sanity_check()] * bool(self.sanity)

    def sanity_check(self) -> str:
        verdicts = {name: self.at_random_weights(name) for name in self.methods if self.likeness(name).n}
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
            if (names := [method_title(name) for name, each in verdicts.items() if each == verdict])
        ]
        return f"When the weights are randomised, {'; '.join(parts) or 'no map could be scored'}."

    def featured(self) -> tuple[str, Measure] | None:
        """The leading method, and the metric by which its examples are chosen."""
        for name in self.ranked():
            usable = [each for each in self.wins(name) or self.judged if self.leads[each, name].n]
            return name, min(usable, key=lambda each: each.scores.entry.is_hit_rate)
        return None

    def examples(self) -> list[tuple[str, str, int, float]]:
        """("Best" or "Worst", image, target, lead over the best control there) for the featured method."""
        if not (featured := self.featured()):
            return []
        name, scores = featured[0], featured[1].scores
        block = _against_controls(scores, name)
        leads = (block[name] - block.drop(columns=name).max(axis=1)).dropna().sort_values(ascending=False)
        count, targets = min(_EXAMPLES, len(leads) // 2), scores.rows.groupby("sample")["target"].first()
        chosen = {"Best": leads.head(count or 1), "Worst": leads.tail(count)[::-1]}
        return [
            (kind, str(at), int(targets[at]), x) for kind, part in chosen.items() for at, x in part.items()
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
        for name in winners:
            gains = [f"{each.title} by {self.leads[each, name].brief()}" for each in self.wins(name)]
            lines.append(
                f"{method_title(name)} beats the controls on {len(gains)} of {len(self.judged)} "
                f"metric{'s' * (len(self.judged) > 1)}: {'; '.join(gains)}."
            )
        if rest := [method_title(name) for name in self.ranked() if name not in winners]:
            lines.append(f"Not shown to beat them on any metric: {listing(rest)}.")
        return lines

    def _no_winner(self) -> list[str]:
        lines = [f"On these {self.images:,} images, no method beats the controls on any metric."]
        needs = {
            key: found.n * ((found.mean - found.low) / found.mean) ** 2
            for key, found in self.leads.items()
            if found.mean > 0 and found.n >= LEAST_IMAGES
        }
        if needs:
            measure, name = key = min(needs, key=needs.__getitem__)
            lines.append(
                f"{method_title(name)} comes closest, with a lead in {measure.title} of "
                f"{self.leads[key].brief()}. If that lead is real, it would take "
                f"{10 * math.ceil(needs[key] / 10):,} images or more to show it."
            )
        return lines


def is_win(found: Estimate) -> bool:
    return found.n >= LEAST_IMAGES and found.low > 0


def _against_controls(scores: Scores, method: str) -> pd.DataFrame:
    names = [method, *(each for each in scores.methods if each in CONTROLS)]
    block = pd.DataFrame({name: scores.values(scores.backbones[0], name) for name in names})
    return block if scores.entry.better == "higher" else -block


def _measures(table: pd.DataFrame) -> list[Measure]:
    groups: dict[tuple[str, str], dict[str, Scores]] = {}
    for metric, text in (
        table.loc[table["method"] == "random", ["metric", "settings"]].drop_duplicates().to_numpy()
    ):
        own = decode_settings(text, "metric")
        scores = Scores(table, metric, **own)
        # Where chance itself has no score, a degenerate map would have none to take.
        lacking = scores.rows.query("method == 'random' and status != 'ok'")["sample"]
        stranded = scores.rows["sample"].isin(lacking) & (scores.rows["status"] == "degenerate")
        scores.rows.loc[stranded, "status"] = "not_applicable"
        fill = own.pop("fill", "mean")
        groups.setdefault((metric, json.dumps(own)), {})[fill] = scores
    metrics, measures = [metric for metric, _ in groups], []
    for (metric, text), by_fill in groups.items():
        title = next(iter(by_fill.values())).entry.title
        measures.append(
            Measure(f"{title} {text}" if metrics.count(metric) > 1 else title, json.loads(text), by_fill)
        )
    return measures
