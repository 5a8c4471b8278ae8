"""Methods' scores side by side, and one's lead over its rivals."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from xaibook.errors import InputError
from xaibook.report.comparisons import estimate
from xaibook.report.names import method_title
from xaibook.report.rows import select
from xaibook.report.scores import Scores
from xaibook.report.statistics import Estimate, seed_estimate

MethodChoice = str | tuple[str, Mapping[str, Any]]


def by_method(
    table: pd.DataFrame, metric: str, methods: Iterable[str] | Mapping[str, MethodChoice], **settings: Any
) -> pd.DataFrame:
    """Set methods' scores side by side. A degenerate map scores as the random control does.

    Args:
        table: A long table of one backbone, or of its seeds by `with_seeds`.
        metric: The metric's name.
        methods: Their names; or, under a title for each, a name or a pair (name, settings).
        settings: The metric's settings.

    Returns:
        A row for each sample, and a column for each method.
    """
    if table["model"].nunique() > 1:
        raise InputError("The table has several models. Keep one, or gather its seeds by with_seeds.")
    control = ["random"] if "random" in set(table["method"]) else []
    columns = {}
    for title, method in methods.items() if isinstance(methods, Mapping) else ((m, m) for m in methods):
        scores = Scores(select(table, [method, *control]), metric, **settings)
        columns[title] = scores.values(scores.backbones[0], method if isinstance(method, str) else method[0])
    return pd.DataFrame(columns)


def leads(
    values: pd.DataFrame | Mapping[str, pd.Series | pd.DataFrame],
    leader: str,
    rivals: Iterable[str],
    where: str = "",
) -> dict[str, Estimate]:
    """Estimate one method's or model's lead over each rival, paired by sample, as `Chapter.claim` takes it.

    Args:
        values: Each one's scores by sample, as from `by_method`, or its table of images by seeds, as from
            `by_seed`. Negate scores of which lower is better. For a hit rate, use `Scores.gap`.
        leader: The one whose lead it is.
        rivals: The others.
        where: Words that end each name, such as "on VOC".

    Returns:
        The mean of leader minus rival with its 95% interval, under names such as "Over AG-CAM on VOC".
    """
    gaps = {f"Over {method_title(rival)} {where}".strip(): values[leader] - values[rival] for rival in rivals}
    return {name: seed_estimate(gap) if gap.ndim == 2 else estimate(gap) for name, gap in gaps.items()}
