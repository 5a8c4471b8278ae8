"""Does the model's output move as the map says it should? P is the target's probability and f its logit."""

import math
from functools import partial
from typing import Literal

import numpy as np

from xaibook.errors import InputError
from xaibook.explainers.fills import Fill
from xaibook.metrics.metric import Case, Score, Unscored
from xaibook.metrics.removal import Remainder, Transform, Unit, Units, generator, masked_outputs, units_of
from xaibook.seeding import derive_seed

Order = Literal["most_first", "least_first"]


def deletion(
    case: Case,
    *,
    steps: int = 20,
    fill: Fill = "mean",
    unit: Unit = "pixel",
    transform: Transform = "signed",
    order: Order = "most_first",
    remainder: Remainder = "spread",
) -> Score:
    r"""Return the deletion AUC :math:`\int_0^1 P(x \text{ without its top share } t)\, dt`
    (Petsiuk et al., 2018).

    Args:
        steps: The integral is a trapezoid sum over `steps` + 1 points, from the intact image to the fill.
        fill: What replaces a removed unit.
        unit: What is removed at once: a pixel, one colour value, or a patch of this side.
        transform: Whether the map is taken as it is or by magnitude.
        order: "least_first" removes the least relevant units first, and then higher is better.
        remainder: With "leave" every step removes the same number of units, and the curve stops just short.
    """
    return _curve(case, units_of(case, unit, transform), steps, fill, order, remainder, inserting=False)


def insertion(
    case: Case,
    *,
    steps: int = 20,
    fill: Fill = "mean",
    unit: Unit = "pixel",
    transform: Transform = "signed",
    remainder: Remainder = "spread",
) -> Score:
    r"""Return the insertion AUC :math:`\int_0^1 P(\text{only the top share } t \text{ of } x)\, dt`
    (Petsiuk et al., 2018), with the settings as in `deletion`.
    """
    units = units_of(case, unit, transform)
    return _curve(case, units, steps, fill, "most_first", remainder, inserting=True)


def confidence_drop(case: Case, *, share: float = 0.1, fill: Fill = "mean") -> float:
    r"""Return :math:`P(x) - P(x \text{ without its top share})`, as in the wafer-map audit.

    Args:
        share: The share of pixels removed. Ties at the threshold all go, so a coarse map may remove far more.
        fill: What replaces them.
    """
    if not 0 < share <= 1:
        raise InputError(f"confidence_drop's share must be above 0 and at most 1, not {share}.")
    values = case.map.numpy()[None]
    top = values >= np.quantile(values, 1 - share)
    removed = [np.zeros_like(top), top]
    intact, after = masked_outputs(case.sample, case.sample.model, fill, removed).probabilities
    return float(intact - after)


def logit_drop(
    case: Case,
    *,
    part: Literal["positive", "negative"] = "positive",
    share: float = 1.0,
    at_random: bool = False,
    fill: Fill = "mean",
    unit: Unit = "pixel",
) -> float:
    r"""Return :math:`f(x) - f(x \setminus S)`, with S the strongest of the units whose sum has one sign.

    Args:
        part: That sign. A faithful map scores above 0 for "positive", and below 0 for "negative".
        share: The share of those units that is in S.
        at_random: Remove as many units, drawn from anywhere, as a control.
        fill, unit: As in `deletion`.
    """
    if not 0 < share <= 1:
        raise InputError(f"logit_drop's share must be above 0 and at most 1, not {share}.")
    sample = case.sample
    units = units_of(case, unit, "signed")
    sign = 1 if part == "positive" else -1
    count = math.ceil(share * (sign * units.sums > 0).sum())
    if not count:
        raise Unscored("degenerate", f"the map has no {part} unit")
    order = generator(sample, "logit_drop").permutation(len(units)) if at_random else units.ranked(sample)
    removed = [units.mask(order[:0]), units.mask(order[::sign][:count])]
    intact, after = masked_outputs(sample, sample.engine.precise, fill, removed).logits
    return float(intact - after)


def lif_mif(
    case: Case, *, steps: int = 20, fill: Fill = "mean", unit: Unit = "pixel", transform: Transform = "signed"
) -> float:
    r"""Return :math:`\text{deletion}_\text{least first} - \text{deletion}_\text{most first}`: the area
    between the two curves (Samek et al., 2017).

    The settings are as in `deletion`. A random map's expected score is 0.
    """
    auc = partial(deletion, case, steps=steps, fill=fill, unit=unit, transform=transform)
    return auc(order="least_first").value - auc(order="most_first").value


def faithfulness_correlation(
    case: Case,
    *,
    runs: int = 20,
    subset: int | None = None,
    fill: Fill = "mean",
    unit: Unit = "pixel",
    transform: Transform = "signed",
) -> float:
    r"""Return :math:`\mathrm{corr}_S\big(\sum_{i \in S} m_i,\ f(x) - f(x \setminus S)\big)` over random
    subsets S (Bhatt et al., 2020).

    Args:
        runs: How many subsets are drawn.
        subset: The units in each; by default 224, or a tenth of all units if that is fewer.
        fill, unit, transform: As in `deletion`.
    """
    sample = case.sample
    units = units_of(case, unit, transform)
    size = subset or min(224, max(1, len(units) // 10))
    if size >= len(units):
        raise InputError(f"A subset of {size} leaves none of the {len(units)} units. Make it smaller.")

    def measure() -> tuple[np.ndarray, np.ndarray]:
        subsets = random_subsets(sample.seed, sample.ids[0], len(units), runs, size)
        return subsets, masked_outputs(sample, sample.engine.precise, fill, map(units.mask, subsets)).logits

    # Neither the subsets nor the logits depend on the map, so all of a sample's maps share them.
    subsets, logits = sample.shared(("subsets", runs, size, fill, unit), measure)
    return _correlation(units.sums[subsets].sum(1), logits)


def faithfulness_estimate(
    case: Case, *, steps: int = 28, fill: Fill = "mean", unit: Unit = "pixel", transform: Transform = "signed"
) -> float:
    """Return the same correlation over groups of the map's ranking, each removed on its own
    (Alvarez-Melis and Jaakkola, 2018).

    Args:
        steps: How many groups the ranking is cut into.
        fill, unit, transform: As in `deletion`.
    """
    sample = case.sample
    units = units_of(case, unit, transform)
    groups = np.split(units.ranked(sample), units.cuts(min(steps, len(units)))[1:-1])
    logits = masked_outputs(sample, sample.engine.precise, fill, map(units.mask, groups)).logits
    return _correlation(np.array([units.sums[group].sum() for group in groups]), logits)


def random_subsets(seed: int, sample_id: str, units: int, runs: int, size: int) -> np.ndarray:
    draws = np.random.default_rng(derive_seed(seed, sample_id, "subsets"))
    return np.stack([draws.choice(units, size, replace=False) for _ in range(runs)])


def _curve(
    case: Case, units: Units, steps: int, fill: Fill, order: Order, remainder: Remainder, *, inserting: bool
) -> Score:
    ranked = units.ranked(case.sample)[:: 1 if order == "most_first" else -1]
    cuts = units.cuts(steps, remainder)
    removed = (units.mask(ranked[cut:] if inserting else ranked[:cut]) for cut in cuts)
    curve = masked_outputs(case.sample, case.sample.model, fill, removed).probabilities
    fractions = cuts / len(units)
    return Score(float(np.trapezoid(curve, fractions)), fractions=fractions.tolist(), curve=curve.tolist())


def _correlation(sums: np.ndarray, logits: np.ndarray) -> float:
    if np.ptp(logits) == 0:
        raise Unscored("not_applicable", "every removal gives the same logit, so there is no correlation")
    if np.ptp(sums) <= 1e-12 * np.abs(sums).max():
        raise Unscored("degenerate", "the map has the same sum over every removal")
    # The drop is f(x) minus these logits, and the constant f(x) does not change a correlation.
    return float(np.corrcoef(sums, -logits)[0, 1])
