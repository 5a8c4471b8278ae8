"""Whether a model has anything to explain: it must beat chance, and its output must move."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import binomtest

from xaibook.own.leads import MIN_IMAGES
from xaibook.report.comparisons import rate
from xaibook.report.statistics import Estimate

MIN_MOVEMENT = 0.05  # of a probability
MAX_WATCHED = 200  # images whose probabilities are kept


@dataclass
class ModelChecks:
    """The model's answers, gathered while the images are scored."""

    multilabel: bool = False
    classes: int = 0
    labels: list[int] = field(default_factory=list)
    answers: list[list[int]] = field(default_factory=list)  # the classes that it names in each labelled image
    # For each image, (inputs, classes): first on the image itself, then with all of it removed by each fill.
    probabilities: list[np.ndarray] = field(default_factory=list)

    def add(self, probabilities: np.ndarray, label: int | None) -> None:
        """Record one image's probabilities, as (inputs, classes)."""
        self.classes = probabilities.shape[1]
        if label is not None:
            self.labels.append(int(label))
            intact = probabilities[0]
            named = np.flatnonzero(intact > 0.5).tolist() if self.multilabel else []
            self.answers.append(named or [int(intact.argmax())])
        if len(probabilities) > 1 and np.isfinite(probabilities).all():
            self.probabilities.append(probabilities)

    def accuracy(self) -> Estimate:
        hits = [label in answer for label, answer in zip(self.labels, self.answers, strict=True)]
        return rate(hits) if hits else Estimate()

    def chance(self) -> float:
        """Return the accuracy of always naming the commonest label or, if all are the same, of guessing."""
        counts = Counter(self.labels)
        if len(counts) > 1:
            return max(counts.values()) / len(self.labels)
        return 1 / (2 if self.multilabel else self.classes) if counts else np.nan

    def is_at_chance(self) -> bool:
        """Tell whether the model fails to beat `chance`, or to agree with the labels more than by luck."""
        accuracy = self.accuracy()
        if accuracy.n < MIN_IMAGES:
            return False
        labels = Counter(self.labels)
        # How often its answers would be right if they were shuffled among the images.
        shuffled = sum(labels[index] for answer in self.answers for index in answer) / accuracy.n**2
        luck = shuffled if len(labels) > 1 else self.chance()
        if accuracy.mean == 1:
            return luck == 1
        test = binomtest(round(accuracy.mean * accuracy.n), accuracy.n, luck, alternative="greater")
        return bool(accuracy.mean <= self.chance() + 1e-9 or test.pvalue > 0.05)

    def movement(self) -> tuple[float, float]:
        """Return how far a probability moves between images, and when an image is removed.

        Each is the mean, over the images, of the largest change of any class's probability.
        """
        if not self.probabilities:
            return np.nan, np.nan
        outputs = np.stack(self.probabilities)
        intact = outputs[:, :1]
        between, removed = (
            float(np.abs(intact - other).max((1, 2)).mean()) for other in (intact.mean(0), outputs[:, 1:])
        )
        return between, removed

    def fault(self) -> str:
        """Say why no map of this model can be recommended, or return "" if there is no such reason."""
        faults = []
        if self.is_at_chance():
            accuracy = self.accuracy()
            rival = "always naming the commonest label" if len(set(self.labels)) > 1 else "guessing"
            faults.append(
                f"the model is not shown to beat chance (its accuracy on {accuracy.n:,} labelled images is "
                f"{accuracy.brief()}, and {rival} gives {self.chance():.2f})"
            )
        between, removed = self.movement()
        if between < MIN_MOVEMENT and removed < MIN_MOVEMENT:
            faults.append(
                f"the model's output hardly moves (a probability's largest change averages {between:.3f} "
                f"between images, and {removed:.3f} when the whole image is removed)"
            )
        return ", and ".join(faults)
