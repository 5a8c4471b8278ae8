"""How much of a signed map speaks for the class, and how much against it?"""

from xaibook.metrics.case import Case, Unscored


def pnr(case: Case) -> float:
    r""":math:`\sum_i \max(m_i, 0) \,/\, \sum_i \max(-m_i, 0)`: the positive-to-negative ratio
    (Su and Luo, 2026), over the map's pixels.

    The paper adds a small constant below the line. A map with no negative value would then score its own
    scale, so here it has no score.
    """
    against = -case.map.clamp(max=0).sum()
    if not against:
        raise Unscored("not_applicable", "the map has no negative value")
    return (case.map.clamp(min=0).sum() / against).item()
