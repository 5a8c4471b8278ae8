"""What one model's long table decides: which method to use, or that none qualifies, and why."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pandas as pd

from xaibook.explainers.catalog import CONTROLS, METHODS
from xaibook.own import decision
from xaibook.own.decision import listing
from xaibook.own.leads import MIN_CLASS_IMAGES, MIN_IMAGES, MetricScores, by_metric, position
from xaibook.own.model_checks import ModelChecks
from xaibook.report.statistics import Estimate, decimals_for, rounded
from xaibook.store.table import decode_settings

LEAST_EFFECT = 0.01
MAX_SIMILARITY = 0.5  # a map that correlates above this with the map at random weights fails the sanity check
MAX_FAILED = 0.1  # the share of the images on which a method may fail and still win
_JUDGED = ("faithfulness", "localisation", "own")  # a control would win any other kind, by being plain
_EXAMPLES = 3


def sanity_verdict(similarity: Estimate) -> str:
    """Say what a map does at random weights, from its rank correlation with the map there."""
    return {-1: "changes", 1: "stays alike", 0: "cannot tell"}[position(similarity, MAX_SIMILARITY)]


class Findings:
    """Judge the methods of a long table, which must hold one model and the `random` control.

    Args:
        table: The rows. One with no metric stands for a file that could not be read.
        least_effect: The lead over the controls that a win must exceed, in each metric's units.
        checks: What was seen of the model.
        skipped: The reason for each file that was not taken for an image.
        copies: The images that repeat another, whose rows are left out.
        class_title: Gives a class's name, or None.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        *,
        least_effect: float = LEAST_EFFECT,
        checks: ModelChecks | None = None,
        skipped: Mapping[str, str] | None = None,
        copies: Collection[str] = (),
        class_title: Callable[[int], str | None] = lambda _: None,
    ) -> None:
        self.table = table = table[~table["sample"].isin(copies)] if copies else table
        self.least_effect = least_effect
        self.checks = checks or ModelChecks()
        self.fault = self.checks.fault()
        self.skipped = skipped or {}
        self.class_title = class_title
        self.model = table["model"].iloc[0]
        # The class explained, for each image that has a score.
        self.targets = table[table["status"] == "ok"].groupby("sample")["target"].first()
        self.images = len(self.targets)
        self.counts = self._counts(len(copies))
        self.metrics = by_metric(table)
        present = dict.fromkeys(name for metric in self.metrics for name in metric.scores.methods)
        self.methods = [name for name in present if name not in CONTROLS]
        self.judged = [metric for metric in self.metrics if metric.scores.entry.family in _JUDGED]
        pairs = [(metric, name) for metric in self.judged for name in self.methods]
        self.level = 1 - 0.05 / max(1, len(pairs))  # Bonferroni's correction, for choosing among them
        self.leads = {(metric, name): metric.lead(name, self.level) for metric, name in pairs}
        self.sanity = next((m.scores for m in self.metrics if m.scores.metric == "randomisation"), None)
        self.similarity = {
            name: self.sanity.mean(self.model, name) if self.sanity else Estimate() for name in self.methods
        }
        unscored = pd.concat(metric.unscored for metric in self.judged or self.metrics)
        self.unscored = unscored
        self.failed = _images_by_method(unscored[unscored["status"] != "degenerate"], self.methods)
        self.degenerate = _images_by_method(unscored[unscored["status"] == "degenerate"], self.methods)
        self.ranked = self._ranked()
        self.qualified = [name for name in self.ranked if not self.objections(name)]
        self.recommended = self.qualified[0] if self.qualified else None

    def is_win(self, lead: Estimate) -> bool:
        return position(lead, self.least_effect) > 0

    def is_eligible(self, method: str) -> bool:
        """Tell whether a method's leads can count as wins."""
        return not self.fault and self.failed[method] <= MAX_FAILED * self.images

    def wins(self, method: str) -> list[MetricScores]:
        return [m for m in self.judged if self.is_eligible(method) and self.is_win(self.leads[m, method])]

    def at_random_weights(self, method: str) -> str:
        return sanity_verdict(self.similarity[method]) if self.similarity[method].n else "not checked"

    def settings(self, method: str) -> dict[str, Any]:
        """Return the settings that a method ran at, with its defaults."""
        text = self.table.loc[self.table["method"] == method, "settings"].iloc[0]
        return {**(METHODS[method].defaults if method in METHODS else {}), **decode_settings(text, "method")}

    def brief(self, lead: Estimate) -> str:
        """Format a lead with enough decimals to show on which side of the least effect it lies."""
        return lead.brief(min(4, decimals_for(lead, [self.least_effect])))

    def class_name(self, target: int) -> str:
        title = self.class_title(target)
        return f"class {target} ({title})" if title else f"class {target}"

    def classes(self) -> dict[int, pd.Index]:
        """Return the images of each explained class, from the largest class to the smallest."""
        groups = self.targets.groupby(self.targets).groups
        return {int(target): groups[target] for target in sorted(groups, key=lambda key: -len(groups[key]))}

    def weak_classes(self, method: str) -> list[tuple[int, MetricScores, Estimate]]:
        """List the classes on which a method clearly loses to a control, by a metric that it wins overall."""
        classes = {key: images for key, images in self.classes().items() if len(images) >= MIN_CLASS_IMAGES}
        pairs = [(target, metric) for metric in self.wins(method) for target in classes]
        leads = [(key, m, m.lead_on(method, classes[key], 1 - 0.05 / len(pairs))) for key, m in pairs]
        return [(target, metric, lead) for target, metric, lead in leads if lead.high < 0]

    def objections(self, method: str) -> list[str]:
        """List why a method does not qualify, as clauses about "it" or about the model."""
        if self.fault:
            return [self.fault]
        if not self.is_eligible(method):
            return [f"it has no map or no score for {self.failed[method]:,} of the {self.images:,} images"]
        objections = []
        if not any(metric.is_faithfulness for metric in self.wins(method)):
            objections.append(self._unfaithful(method))
        if self.at_random_weights(method) == "stays alike":
            objections.append("it gives much the same map at random weights")
        return objections

    def caveats(self, method: str) -> Iterator[str]:
        """Yield, as clauses, what to know before relying on a method that qualifies."""
        if weak := self.weak_classes(method):
            places = [f"{self.class_name(key)}, in {m.title} by {(-lead).brief()}" for key, m, lead in weak]
            more = f"; and in {len(places) - 3:,} more cases" if places[3:] else ""
            yield f"it loses to a control on {'; on '.join(places[:3])}{more}"
        for metric in self.judged:
            if fills := [f for f in metric.by_fill if position(metric.lead(method, self.level, f)) < 0]:
                where = f" with the {listing(fills)} fill" if fills[0] else ""
                yield f"it loses to a control in {metric.title}{where}"
        if (check := self.at_random_weights(method)) == "not checked":
            yield "its map was not checked at random weights"
        elif check == "cannot tell":
            yield "these images cannot tell whether its map changes enough at random weights"

    def featured(self) -> tuple[str, MetricScores] | None:
        """Pick the leading method, and the metric by which its examples are chosen."""
        for name in self.qualified or self.ranked:
            usable = [metric for metric in self.wins(name) or self.judged if self.leads[metric, name].n]
            return name, min(usable, key=lambda metric: metric.scores.entry.is_hit_rate)
        return None

    def examples(self) -> list[tuple[str, str, int]]:
        """Pick where the featured method leads the best control most and least: (heading, image, target)."""
        if not (featured := self.featured()):
            return []
        method, metric = featured
        leads = metric.gaps(method).min(axis=1).dropna().sort_values(ascending=False)
        count = min(_EXAMPLES, len(leads) // 2)
        return [
            (f"{kind} (lead {rounded(lead)})", str(image), int(self.targets[image]))
            for kind, chosen in {"Best": leads.head(count or 1), "Worst": leads.tail(count)[::-1]}.items()
            for image, lead in chosen.items()
        ]

    def summary(self) -> list[str]:
        """State the decision, then its grounds, and what was left out."""
        return [decision.reason(self), *decision.grounds(self), *decision.omissions(self)]

    def decision(self) -> dict[str, Any]:
        """Return the decision and its grounds as plain data, for finding.json."""
        return decision.as_data(self)

    def _unfaithful(self, method: str) -> str:
        metrics = [m for m in self.judged if m.is_faithfulness and self.leads[m, method].n]
        if not metrics:
            return "it has no score for faithfulness"
        if all(self.leads[metric, method].n < MIN_IMAGES for metric in metrics):
            return "it was scored for faithfulness on too few images"
        for metric in metrics:
            if fills := [f for f in metric.by_fill if self.is_win(metric.lead(method, self.level, f))]:
                return f"it beats the controls in {metric.title} with the {listing(fills)} fill only"
        if wins := self.wins(method):
            return f"it beats the controls in {listing(m.title for m in wins)}, but not in faithfulness"
        return "it is not shown to beat the controls"

    def _ranked(self) -> list[str]:
        """List the methods that have a lead: by faithfulness, the sanity check, all wins, then mean rank."""
        means = [[self.leads[metric, name].mean for name in self.methods] for metric in self.judged]
        ranks = pd.DataFrame(means, columns=self.methods).rank(axis=1, ascending=False).mean().dropna()

        def merit(name: str) -> tuple[float, ...]:
            wins = self.wins(name)
            faithful = sum(metric.is_faithfulness for metric in wins)
            changes = self.at_random_weights(name) == "changes"
            return self.is_eligible(name), faithful, changes, len(wins), -ranks[name]

        return sorted(ranks.index, key=merit, reverse=True)

    def _counts(self, copies: int) -> dict[str, int]:
        is_unread = self.table["metric"] == ""
        unread = set(self.table.loc[is_unread, "sample"])
        read = set(self.table.loc[~is_unread, "sample"])
        return {
            "scored": self.images,
            "unscored": len(read) - self.images,
            "unreadable": len(unread - read),
            "unreadable_annotations": len(unread & read),
            "copies": copies,
            "skipped_files": len(self.skipped),
        }


def _images_by_method(rows: pd.DataFrame, methods: list[str]) -> dict[str, int]:
    return {name: rows.loc[rows["method"] == name, "sample"].nunique() for name in methods}
