"""Does the map depend on what the network has learnt?"""

import copy

import torch
from scipy.stats import spearmanr

from xaibook.metrics.metric import Case, Unscored
from xaibook.models.model import Model, make_engine
from xaibook.models.probes import check_eager
from xaibook.seeding import derive_seed, global_seed


def randomisation(case: Case) -> float:
    r"""Return :math:`\rho\big(|m|, |\tilde m|\big)`: Spearman's correlation with the map of the same class on
    a copy of the network in which every weight is drawn afresh (Adebayo et al., 2018).

    The method makes the same random draws both times, so a map that ignores the weights scores 1. If the
    second map is constant, nothing of the first is left, and it scores 0. Black pixels at which both maps
    are 0 are left out: a method that multiplies by the image is 0 there at any weights, and on a wafer map
    those ties alone would give it nearly 1.
    """
    sample = case.sample
    assert case.method is not None
    engines = sample.engine.randomised
    if sample.seed not in engines:
        fresh = randomised(sample.engine.original, sample.seed).to(sample.images.device)
        engines[sample.seed] = make_engine(fresh, sample.images, "bf16" if sample.model.autocast else "fp32")
    engine = engines[sample.seed]
    copied = sample.shared("randomised", lambda: sample.copies(sample.images, sample.ids, engine))
    first = case.map.abs()
    second = case.method(copied)[0].abs()
    if not second.isfinite().all():
        raise Unscored("not_applicable", "at random weights the map has a value that is not finite")
    if first.min() == first.max():
        raise Unscored("degenerate", "the map's magnitude is constant")
    counted = sample.images[0].cpu().any(0) | (first > 0) | (second > 0)
    first = first[counted]
    second = second[counted]
    if first.min() == first.max() or second.min() == second.max():
        return float(first.min() == first.max() and second.min() == second.max() > 0)
    return float(spearmanr(first, second).statistic)


@torch.no_grad()
def randomised(model: Model, seed: int) -> Model:
    """Copy a model to the CPU, and reinitialise each layer in its own way.

    Weights that no layer resets, such as a class token, are drawn from a normal with their own mean and sd.
    """
    if not any(True for _ in model.parameters()):
        raise Unscored("not_applicable", "the model has no weights to randomise")
    check_eager(model)  # whose layers cannot reset themselves, and whose weights may be constants
    fresh = copy.deepcopy(model).cpu()
    with global_seed(derive_seed(seed, "", "randomisation")):
        for weight in fresh.parameters():
            if weight.is_floating_point():
                weight.copy_(weight.mean() + weight.std(correction=0) * torch.randn(weight.shape))
        for module in fresh.modules():
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
    return fresh
