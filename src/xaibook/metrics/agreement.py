"""Does the map follow the image, or the Shapley values of its patches?"""

from scipy.stats import pearsonr, spearmanr

from xaibook.explainers.shapley import sampled_values
from xaibook.metrics.metric import Case, Unscored
from xaibook.metrics.removal import units_of
from xaibook.models.vit_shapley import shapley_vit


def alignment(case: Case) -> float:
    r"""Return :math:`\rho\big(m, \sum_k x_k\big)`: Spearman's correlation over all pixels (Jia et al., 2026).

    On a binary wafer map it says how well the map picks out the failed dies. The `input` control scores 1.
    """
    image = case.sample.images[0].sum(0).cpu()
    if image.min() == image.max():
        raise Unscored("not_applicable", "the image is constant, so there is no correlation")
    return float(spearmanr(case.map.flatten(), image.flatten()).statistic)


def shapley_agreement(case: Case, *, permutations: int = 50) -> float:
    r"""Return :math:`\mathrm{corr}_j\big(\sum_{i \in j} m_i,\ \phi_j\big)`: Pearson's correlation over
    patches j, with the sampled Shapley values of `vit_shapley` (Castro et al., 2009).

    The model must come from `train_shapley`. The sampling's own noise keeps it below 1.

    Args:
        permutations: How many orders of the patches are sampled.
    """
    sample = case.sample
    side = shapley_vit(sample.engine.original).surrogate.patch_embed.patch_size[0]
    values = sample.shared(
        ("shapley", permutations), lambda: sampled_values(sample, permutations, "agreement")
    )
    return float(pearsonr(units_of(case, side, "signed").sums, values[0].cpu().double().numpy()).statistic)
