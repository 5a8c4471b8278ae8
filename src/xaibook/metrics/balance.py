"""How much of a signed map speaks for the class, and how much against it?"""

from xaibook.metrics.metric import Case, Unscored


def pnr(case: Case) -> float:
    r"""Return :math:`\sum_i \max(m_i, 0) \,/\, \sum_i \max(-m_i, 0)`: the positive-to-negative ratio
    (Su and Luo, 2026), over the map's pixels.

    The paper adds a small constant to the denominator. A map with no negative value would then score its own
    scale, so here it has no score.
    """
    negative = -case.map.clamp(max=0).sum()
    if not negative:
        raise Unscored("not_applicable", "the map has no negative value")
    return (case.map.clamp(min=0).sum() / negative).item()
