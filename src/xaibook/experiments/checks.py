"""Compare recorded rows with fresh ones, and keep count of how much that has checked."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd
from scipy import stats

from xaibook.explainers.catalog import CONTROLS

# On one score, or as a share of one above 1. Rounding can flip a ReLU that sits at zero, which moves a
# gradient map far more than itself.
TOLERANCE = 5e-3
# Faithfulness Estimate removes each group of ranks alone, so pixels that swap ranks change its inputs.
# A control's ranks do not move, and its rows still hold the metric to the usual tolerance.
ESTIMATE_TOLERANCE = 0.15
# Its rules divide by sums near zero, which amplifies rounding. So its values are compared as means.
UNSTEADY = ["chefer_lrp"]
MEAN_MARGIN = 0.05  # on a mean, for those and for another copy of the photos
LEAST_TO_DIFFER, LEAST_TO_AGREE = 4, 10  # photos: among fewer, equal gaps come up by chance
CELL = ["dataset", "model", "method", "metric", "settings", "seed"]
_TOO_FEW = " Too few to test."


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
        return (
            "passed"
            if self.sizes and self.tested >= self.sizes.keys()
            else "no difference in the part checked"
        )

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


def _percent(part: int, whole: int) -> str:
    """It says 0% only of none, and 100% only of all."""
    share = round(100 * part / max(whole, 1))
    return f"{min(max(share, 1), 99) if 0 < part < whole else share}%"


def compare_rows(label: str, pairs: pd.DataFrame, checks: Checks) -> None:
    if pairs.empty:
        return
    gap = (pairs["value"] - pairs["value_now"]).abs() / pairs["value"].abs().clip(lower=1)
    unsteady = pairs["method"].isin(UNSTEADY)
    gap = gap.mask(unsteady, 0)
    regrouped = (pairs["metric"] == "faithfulness_estimate") & ~pairs["method"].isin(CONTROLS)
    wrong = gap > np.where(regrouped, ESTIMATE_TOLERANCE, TOLERANCE)
    wrong |= pairs["value"].isna() != pairs["value_now"].isna()
    for column in ("status", "target", "version"):
        wrong |= pairs[column].astype(str).fillna("") != pairs[f"{column}_now"].astype(str).fillna("")
    checks.tested.update(pairs.loc[~unsteady, CELL].itertuples(index=False, name=None))
    checks.notes.append(
        f"{label}: {(~wrong).sum()} of {len(pairs)} rows agree; the largest difference is {gap.max():.1e}."
    )
    for row in pairs[wrong].itertuples():
        checks.problems.append(
            f"{label}, {row.method}, {row.metric} {row.settings}, sample {row.sample}: "
            f"recorded {row.value:.4f} ({row.status}, class {row.target}, version {row.version}), "
            f"now {row.value_now:.4f} ({row.status_now}, class {row.target_now}, version {row.version_now})."
        )


def compare_means(label: str, pairs: pd.DataFrame, checks: Checks) -> None:
    if (pairs["status_now"] == "failed").any():
        checks.problems.append(f"{label}: {pairs.loc[pairs['status_now'] == 'failed', 'detail_now'].iloc[0]}")
    cells = pairs.groupby(CELL)
    for key, cell in cells:
        scored = cell.dropna(subset=["value", "value_now"])
        if scored.empty:  # such as a method that does not apply: only its status can be compared
            (checks.tested if cell["status"].equals(cell["status_now"]) else checks.undecided).add(key)
            continue
        found = _test_mean(scored["value_now"] - scored["value"], len(cells))
        text = (
            f"{label}, {key[2]}, {key[3]} {key[4]}: mean {scored['value'].mean():.3f} recorded, "
            f"{scored['value_now'].mean():.3f} now, n = {len(scored)}."
        )
        (checks.problems if found == "differs" else checks.notes).append(text + _TOO_FEW * (found == "open"))
        (checks.undecided if found == "open" else checks.tested).add(key)


def suspect_methods(pairs: pd.DataFrame) -> list[str]:
    """The methods with a mean that looks different, on too few photos to be sure."""
    cells = pairs.dropna(subset=["value", "value_now"]).groupby(CELL)
    gaps = {key: cell["value_now"] - cell["value"] for key, cell in cells}
    suspects = {
        key[2]
        for key, each in gaps.items()
        if abs(each.mean()) - each.sem() > MEAN_MARGIN and _test_mean(each, len(cells)) == "open"
    }
    return sorted(suspects)


def compare_table(
    label: str, cell: Hashable, recorded: pd.DataFrame, fresh: pd.DataFrame, same_copy: bool, checks: Checks
) -> None:
    """A study's rows are matched by every column that holds no floats."""
    measures = list(fresh.select_dtypes("floating"))
    names = [column for column in fresh if column not in measures]
    pairs = fresh.merge(recorded, how="left", on=names, suffixes=("_now", ""), indicator=True)
    checks.rows += len(pairs)
    known = pairs["_merge"] == "both"
    then, now = pairs[measures], pairs[[f"{each}_now" for each in measures]].set_axis(measures, axis=1)
    gaps = (now - then) / then.abs().clip(lower=1)
    if not same_copy:
        results = []
        for measure, each in gaps[known].dropna(axis=1, how="all").items():
            results.append(found := _test_mean(each.dropna(), len(measures)))
            text = f"{label}, {measure}: the mean differs by {each.mean():.3f}, n = {each.count()}."
            (checks.problems if found == "differs" else checks.notes).append(
                text + _TOO_FEW * (found == "open")
            )
        (checks.tested if results and "open" not in results else checks.undecided).add(cell)
        return
    differs = (gaps.abs() > TOLERANCE) | (then.isna() != now.isna())
    wrong = ~known | differs.any(axis=1)
    (checks.tested if len(pairs) else checks.undecided).add(cell)
    checks.notes.append(
        f"{label}: {(~wrong).sum()} of {len(pairs)} rows agree; "
        f"the largest difference is {gaps.abs().max(axis=None):.1e}."
    )
    for at in pairs.index[wrong]:
        changes = [
            f"{each} recorded {then.at[at, each]:.4f}, now {now.at[at, each]:.4f}"
            for each in measures
            if differs.at[at, each]
        ]
        what = "; ".join(changes) if known[at] else "no such row was recorded"
        checks.problems.append(f"{label}, {pairs.loc[at, names].to_dict()}: {what}.")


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
