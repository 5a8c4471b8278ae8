"""Compare recorded numbers with fresh ones, and keep count of how much that has checked.

A table of *pairs* has a row for each number:

- `cell`: what it counts towards in `Checks`;
- `measure` and `row`: the names of the mean that it belongs to, and of its row;
- `recorded` and `fresh`: the two numbers;
- `tolerance`: how far they may differ, or NaN if only their means can be compared;
- `mismatch`: what else differs, in words, or "";
- `same_data`: whether both were computed on the very same pixels.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd
from pandas.api.typing import DataFrameGroupBy
from scipy import stats

# On one score, or as a share of one above 1. Rounding can flip a ReLU that sits at zero, which moves a
# gradient map far more than itself.
TOLERANCE = 5e-3
MEAN_MARGIN = 0.05  # on a mean, likewise
# Images: among fewer, equal gaps come up by chance.
LEAST_TO_DIFFER = 4
LEAST_TO_AGREE = 10


@dataclass
class Checks:
    """What a check found. A cell is the rows of one method and metric on one model, or a study's table.

    Attributes:
        rows: How many were computed afresh.
        sizes: The recorded rows of each cell.
        tested: The cells whose sample was enough to tell whether they agree.
        undecided: Those whose sample was not.
    """

    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    rows: int = 0
    sizes: dict[Hashable, int] = field(default_factory=dict)
    tested: set[Hashable] = field(default_factory=set)
    undecided: set[Hashable] = field(default_factory=set)

    def result(self) -> str:
        if self.problems:
            return "FAILED"
        if self.undecided and not self.tested:
            return "too few to test"
        if self.sizes and self.tested >= self.sizes.keys():
            return "passed"
        return "no difference in the part checked"

    def summary(self) -> str:
        total = sum(self.sizes.values())
        checked = sum(self.sizes[cell] for cell in self.tested)
        too_few = sum(self.sizes[cell] for cell in self.undecided - self.tested)
        text = f"{self.rows:,} rows recomputed"
        if too_few:
            text += f"; too few to test {_percent(too_few, total)} (raise --photos)"
        if not total:  # only retrained
            return text
        return f"{text}; checked by sample: {_percent(checked, total)} of the {total:,} recorded rows"


def compare(label: str, pairs: pd.DataFrame, checks: Checks) -> None:
    """Compare `pairs` row by row where that is possible and otherwise by their means, into `checks`."""
    pairs = pairs.assign(gap=_gaps(pairs))
    checks.rows += pairs["row"].nunique()
    if pairs["same_data"].any():
        _compare_rows(label, pairs[pairs["same_data"]], checks)
    means = _means(pairs)
    undecided = set()
    for (cell, measure), group in means:
        scored = group.dropna(subset="gap")
        if scored.empty:  # such as a method that does not apply, whose status is all that it has
            result = "open" if (group["mismatch"] != "").any() else "agrees"
        else:
            result = _test_mean(scored["gap"], len(means))
            (checks.problems if result == "differs" else checks.notes).append(
                f"{label}, {measure}: mean {scored['recorded'].mean():.3f} recorded, "
                f"{scored['fresh'].mean():.3f} now, n = {len(scored)}."
                + (" Too few to test." if result == "open" else "")
            )
        if result == "open":
            undecided.add(cell)
    checks.undecided |= undecided
    checks.tested |= set(pairs["cell"]) - undecided


def suspect_cells(pairs: pd.DataFrame) -> list[Hashable]:
    """List the cells with a mean that looks different, on too few images to be sure."""
    means = _means(pairs.assign(gap=_gaps(pairs)).dropna(subset="gap"))["gap"]
    return [
        cell
        for (cell, _), gaps in means
        if abs(gaps.mean()) - gaps.sem() > MEAN_MARGIN and _test_mean(gaps, len(means)) == "open"
    ]


def _gaps(pairs: pd.DataFrame) -> pd.Series:
    return (pairs["fresh"] - pairs["recorded"]) / pairs["recorded"].abs().clip(lower=1)


def _means(pairs: pd.DataFrame) -> DataFrameGroupBy:
    return pairs[~pairs["same_data"] | pairs["tolerance"].isna()].groupby(["cell", "measure"], sort=False)


def _compare_rows(label: str, pairs: pd.DataFrame, checks: Checks) -> None:
    gaps = pairs["gap"].abs().where(pairs["tolerance"].notna(), 0)
    differs = (gaps > pairs["tolerance"]) | (pairs["recorded"].isna() != pairs["fresh"].isna())
    wrong = pairs[differs | (pairs["mismatch"] != "")].groupby("row", sort=False)
    count = pairs["row"].nunique()
    checks.notes.append(
        f"{label}: {count - len(wrong)} of {count} rows agree; the largest difference is {gaps.max():.1e}."
    )
    for row, numbers in wrong:
        changes = [
            number.mismatch or f"{number.measure} recorded {number.recorded:.4f}, now {number.fresh:.4f}"
            for number in numbers.itertuples()
        ]
        checks.problems.append(f"{label}, {row}: {'; '.join(dict.fromkeys(changes))}.")


def _test_mean(gaps: pd.Series, means: int) -> Literal["agrees", "differs", "open"]:
    """A mean agrees if its paired interval lies within the margin, and differs if it lies wholly beyond.

    Only the second is corrected for the number of `means`, since any one of them fails the check.
    """
    if len(gaps) < LEAST_TO_DIFFER:
        return "open"
    size = abs(gaps.mean())
    plain, corrected = stats.t.ppf([0.95, 1 - 0.05 / means], len(gaps) - 1)
    if size - corrected * gaps.sem() > MEAN_MARGIN:
        return "differs"
    return "agrees" if len(gaps) >= LEAST_TO_AGREE and size + plain * gaps.sem() < MEAN_MARGIN else "open"


def _percent(part: int, total: int) -> str:
    """Say 0% only of none, and 100% only of all."""
    share = round(100 * part / max(total, 1))
    return f"{min(max(share, 1), 99) if 0 < part < total else share}%"
