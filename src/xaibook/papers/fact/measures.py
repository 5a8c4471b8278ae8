"""What a set of concepts is like: how large, how shared, how stable, and how much the model needs each."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from xaibook.models.model import in_batches
from xaibook.papers.fact.traces import Fact


def count_for_share(values: Tensor) -> Tensor:
    """Count, for each row, the fewest entries that hold 80% of its positive sum, or give NaN if that is 0.

    Of a map, this is its *spatial extent* in pixels.
    """
    positive = values.detach().flatten(1).cpu().double().clamp_min(0).numpy()
    running = torch.from_numpy(np.sort(positive)).flip(1).cumsum(1)  # torch sorts ten times slower
    counts = (running < 0.8 * running[:, -1:] * (1 - 1e-12)).sum(1) + 1
    return torch.where(running[:, -1] > 0, counts.double(), torch.nan)


def label_entropy(activations: Tensor, labels: ArrayLike) -> Tensor:
    r"""Return :math:`-\sum_c p_c \ln p_c` for each concept of (N, K), where :math:`p_c` is class c's share of
    its activation. It is 0 for a concept of one class, and NaN for one that is never active.
    """
    classes = torch.as_tensor(labels).unique(return_inverse=True)[1]
    totals = functional.one_hot(classes).T.to(activations) @ activations.clamp_min(0)
    return torch.special.entr(totals / totals.sum(0)).sum(0)


def matched_cosines(first: Tensor, second: Tensor) -> Tensor:
    """Return each row's cosine with its partner in `second`, under the best one-to-one matching.

    Their mean is the two SAEs' *stability* (Fel et al., 2025).
    """
    cosines = (functional.normalize(first) @ functional.normalize(second).T).cpu()
    return cosines[linear_sum_assignment(cosines.numpy(), maximize=True)]


def deletion_logits(
    model: Fact, codes: Tensor, importance: Tensor, removable: Tensor, steps: int, batch_size: int = 16
) -> Tensor:
    """Return one image's (steps + 1, classes) logits as its `removable` concepts go, most important first.

    Ties are broken by the global generator.
    """
    candidates = removable.nonzero()[:, 0]
    candidates = candidates[torch.randperm(len(candidates))]
    order = candidates[importance[candidates].argsort(descending=True, stable=True)]
    factors = codes.new_ones(steps + 1, len(codes))
    for step, row in enumerate(factors):
        row[order[: round(step * len(order) / steps)]] = 0
    return in_batches(lambda batch: model.logits(codes[None], batch), factors, batch_size)
