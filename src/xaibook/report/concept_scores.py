"""The C²-scores of a set of concepts: their mean with its confidence interval, and their distribution."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd
from matplotlib.axes import Axes

from xaibook.report.figures import WIDTH, Panel, Plot, plot
from xaibook.report.names import CONCEPT_COLOURS
from xaibook.report.statistics import Estimate, satterthwaite, t_interval

if TYPE_CHECKING:
    from xaibook.experiments.studies import Outcome

Variance = tuple[float, float]  # and its degrees of freedom


@dataclass(frozen=True)
class ConceptScores:
    """A score for each concept, and the mean with each tenth of the images left out.

    The concepts are a sample, an autoencoder has a seed, and the images are a sample too. The variance of the
    mean is that among the concepts, plus any excess among the seeds, plus a jackknife's over the images.
    The first already holds a part of the last, so the interval is cautious.

    Attributes:
        values: By `seed`, `group` and `concept`.
        folds: By fold. Only their spread is used.
    """

    values: pd.Series
    folds: pd.Series

    @classmethod
    def of(
        cls, runs: Sequence["Outcome"], variant: str = "plain", encoder: str = "", column: str = "c2"
    ) -> "ConceptScores":
        """Read "consistency" studies, one for each seed, by default under their first encoder."""
        encoder = encoder or runs[0].study.encoders[0]

        def rows(title: str) -> pd.DataFrame:
            table = pd.concat(run.tables[title].assign(seed=seed) for seed, run in enumerate(runs))
            return table[(table["encoder"] == encoder) & (table["variant"] == variant)]

        values = rows("scores").set_index(["seed", "group", "concept"])[column]
        return cls(values, rows("folds").groupby("fold")["consistency"].mean())

    def estimate(self) -> Estimate:
        """Return the mean over the concepts."""
        return _interval(self._mean(), [*self._variances(), _jackknife(self.folds)])

    def minus(self, other: "ConceptScores") -> Estimate:
        """Subtract another score of the same concepts, concept by concept."""
        return ConceptScores(self.values - other.values, self.folds - other.folds).estimate()

    def lead(self, other: "ConceptScores") -> Estimate:
        """Subtract the mean of other concepts, which were scored on the same images."""
        first = self._mean()
        second = other._mean()
        gap = Estimate(first.mean - second.mean, n=first.n + second.n, not_ok=first.not_ok + second.not_ok)
        return _interval(gap, [*self._variances(), *other._variances(), _jackknife(self.folds - other.folds)])

    def _mean(self) -> Estimate:
        return Estimate(self.values.mean(), n=int(self.values.count()), not_ok=int(self.values.isna().sum()))

    def _variances(self) -> list[Variance]:
        means = self.values.groupby("seed").mean()
        dof = self.values.count() - len(means)
        if dof < 1:
            return [(math.nan, 1)]
        residuals = self.values - self.values.groupby("seed").transform("mean")
        of_concepts = (residuals**2).sum() / dof / self.values.count()
        if len(means) == 1:
            return [(of_concepts, dof)]
        return [(of_concepts, dof), (max(means.var() / len(means) - of_concepts, 0), len(means) - 1)]


def _jackknife(folds: pd.Series) -> Variance:
    return (folds.count() - 1) * folds.var(ddof=0), folds.count() - 1


def _interval(mean: Estimate, parts: Sequence[Variance]) -> Estimate:
    variances, dofs = zip(*parts, strict=True)
    total = sum(variances)
    return t_interval(mean, math.sqrt(total), satterthwaite(variances, dofs)) if total > 0 else mean


def distribution_plot(sets: Mapping[str, pd.Series], label: str, caption: str) -> Plot:
    """Draw the scores of each set of concepts as a violin, with its median and quartiles."""
    frame = pd.DataFrame({name: scores.reset_index(drop=True) for name, scores in sets.items()})

    def draw(axes: Axes) -> None:
        import seaborn as sns

        colours = [CONCEPT_COLOURS[name] for name in sets]
        sns.violinplot(frame, orient="h", palette=colours, cut=0, linecolor="black", alpha=0.55, ax=axes)
        axes.axvline(0, color="black", linewidth=0.6, zorder=0)

    medians = ", ".join(f"{name} {median:.2f}" for name, median in frame.median().items())
    size = WIDTH, 0.9 + 0.55 * len(sets)
    return plot([Panel(draw, size, f"Violin plot. The medians are {medians}.", {"xlabel": label})], caption)
