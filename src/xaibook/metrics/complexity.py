"""How few pixels carry the map?"""

import torch

from xaibook.metrics.metric import Case


def sparseness(case: Case) -> float:
    r"""Return the Gini index :math:`\sum_i (2i - n - 1)\, a_i \,/\, (n \sum_i a_i)` of the magnitudes
    :math:`a_1 \le \dots \le a_n` (Chalasani et al., 2020).

    It is 0 when all are equal, and 1 - 1/n when one pixel has everything.
    """
    magnitude = case.map.abs().flatten().sort().values
    count = len(magnitude)
    weights = 2 * torch.arange(1, count + 1) - count - 1
    return ((weights * magnitude).sum() / (count * magnitude.sum())).item()
