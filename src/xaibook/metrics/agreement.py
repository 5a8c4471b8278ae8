"""Does the map follow the image?"""

from scipy.stats import spearmanr

from xaibook.metrics.case import Case, Unscored


def alignment(case: Case) -> float:
    r""":math:`\rho\big(m, \sum_k x_k\big)`: Spearman's correlation over all pixels (Jia et al., 2026).

    On a binary wafer map it says how well the map picks out the failed dies. The `input` control scores 1.
    """
    image = case.sample.images[0].sum(0).cpu()
    if image.min() == image.max():
        raise Unscored("not_applicable", "the image is constant, so there is no correlation")
    return float(spearmanr(case.map.flatten(), image.flatten()).statistic)
