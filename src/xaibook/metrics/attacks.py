"""What does an adversarial attack do to the model and to the map? The attacks are foolbox's."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from xaibook.errors import InputError, NotApplicable
from xaibook.explainers.gradients import require_gradient
from xaibook.explainers.method import Batch
from xaibook.metrics.balance import pnr
from xaibook.metrics.metric import Case
from xaibook.metrics.removal import generator

Attack = Literal["pgd", "mi_fgsm", "cw", "none"]
EPSILON = 8 / 255  # the most that PGD and MI-FGSM may change a value
STEP_SIZE = 2 / 255


def under_attack(
    case: Case,
    *,
    attack: Attack = "pgd",
    read: Literal["pnr", "original_pnr", "confidence", "fooled", "size"] = "pnr",
    steps: int | None = None,
    scrambled: bool = False,
) -> float:
    r"""Return one reading of :math:`x + \delta`, where an attack chose :math:`\delta` to move the model off
    the target.

    Args:
        attack: PGD (Madry et al., 2018) and MI-FGSM (Dong et al., 2018) take steps of 2/255, within 8/255.
            C&W (Carlini and Wagner, 2017) runs Adam at a learning rate of 0.01, with c = 1, and leaves an
            image that it fails on as it was. "none" reads the clean image.
        read: The `pnr` of the map of the class now predicted; that class's probability (`confidence`); 1 if
            it is not the target, else 0 (`fooled`); the root mean square of :math:`255\, \delta` (`size`);
            or the PNR of the target's map (`original_pnr`).
        steps: The attack's iterations; by default 10, or 50 for C&W.
        scrambled: Give each value of :math:`\delta` a random sign, which makes noise of the same size.
    """
    sample = case.sample

    def altered() -> Batch:
        images = sample.shared(("attack", attack, steps), lambda: attacked(sample, attack, steps))
        if scrambled:
            signs = generator(sample, "scrambled").choice([-1, 1], images.shape)
            images = (sample.images + (images - sample.images) * images.new_tensor(signs)).clamp(0, 1)
        return replace(sample, images=images, candidates=[None])

    after = sample.shared(("attacked", attack, steps, scrambled), altered)
    if read == "original_pnr" and after.targets != sample.targets:
        after = sample.copies(after.images, after.ids)
    if read in ("pnr", "original_pnr"):
        assert case.method is not None
        return pnr(replace(case, map=case.method(after)[0].double()))
    if read == "size":
        return 255 * (after.images - sample.images).square().mean().sqrt().item()
    confidence, predicted = sample.model.probabilities(after.logits[0].cpu().double()).max(0)
    return confidence.item() if read == "confidence" else float(predicted != sample.targets[0])


def attacked(sample: Batch, attack: Attack, steps: int | None = None) -> Tensor:
    """Attack the batch's images, each on its own and under its own seed."""
    if attack == "none":
        return sample.images
    if sample.model.multilabel:
        raise NotApplicable(
            "An attack moves a model to another class, and this one's labels are independent."
        )
    if sample.images.min() < 0 or sample.images.max() > 1:
        raise InputError("An attack needs images in [0, 1]. Put the normalisation inside the model.")
    require_gradient(sample)
    import foolbox  # takes seconds

    attacks = foolbox.attacks
    model = foolbox.PyTorchModel(sample.engine.precise, (0, 1), sample.images.device)

    def run(image: Tensor, target: int) -> Tensor:
        labels = torch.tensor([target], device=image.device)
        if attack == "pgd":
            pgd = attacks.LinfPGD(abs_stepsize=STEP_SIZE, steps=steps or 10, random_start=True)
            return pgd.run(model, image, labels, epsilon=EPSILON)
        if attack == "mi_fgsm":
            fgsm: Any = attacks.LinfMomentumIterativeFastGradientMethod(
                momentum=1.0, abs_stepsize=STEP_SIZE, steps=steps or 10
            )
            # foolbox's momentum sums the gradients' signs. Dong et al. divide each by its mean magnitude.
            fgsm.normalize = lambda gradients, **_: gradients / gradients.abs().mean().maximum(1e-30)
            return fgsm.run(model, image, labels, epsilon=EPSILON)
        adversarial = attacks.L2CarliniWagnerAttack(
            binary_search_steps=1, steps=steps or 50, stepsize=0.01, initial_const=1.0, abort_early=False
        ).run(model, image, labels)
        return adversarial if adversarial.any() else image  # foolbox answers a failure with a black image

    return sample.per_image("attack", run).detach()
