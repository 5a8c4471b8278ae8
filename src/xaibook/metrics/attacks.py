"""What does an adversarial attack do to the model and to the map? The attacks are foolbox's."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from xaibook.errors import InputError
from xaibook.explainers.batch import Batch
from xaibook.metrics.balance import pnr
from xaibook.metrics.case import Case
from xaibook.metrics.removal import generator

Attack = Literal["pgd", "mi_fgsm", "cw", "none"]
BUDGET, STEP = 8 / 255, 2 / 255


def under_attack(
    case: Case,
    *,
    attack: Attack = "pgd",
    read: Literal["pnr", "confidence", "fooled", "size"] = "pnr",
    steps: int | None = None,
    scrambled: bool = False,
) -> float:
    r"""One reading of :math:`x + \delta`, where an attack chose :math:`\delta` to move the model off the
    target: the `pnr` of the map of the class now predicted; that class's probability (`confidence`); 1 if it
    is not the target, else 0 (`fooled`); or the root mean square of :math:`255\, \delta` (`size`).

    PGD (Madry et al., 2018) and MI-FGSM (Dong et al., 2018) take 10 `steps` of 2/255, within 8/255.
    C&W (Carlini and Wagner, 2017) takes 50 of Adam at a rate of 0.01, with c = 1, and leaves an image that it
    fails on as it was. `scrambled` gives each value of :math:`\delta` a random sign: noise of the same size.
    """
    sample = case.sample

    def altered() -> Batch:
        images = sample.shared(("attack", attack, steps), lambda: attacked(sample, attack, steps))
        if scrambled:
            signs = generator(sample, "scrambled").choice([-1, 1], images.shape)
            images = (sample.images + (images - sample.images) * images.new_tensor(signs)).clamp(0, 1)
        return replace(sample, images=images, candidates=[None], _shared={})

    after = sample.shared(("attacked", attack, steps, scrambled), altered)
    if read == "pnr":
        assert case.method is not None
        return pnr(replace(case, map=case.method(after)[0].double()))
    if read == "size":
        return 255 * (after.images - sample.images).square().mean().sqrt().item()
    confidence, predicted = after.logits[0].cpu().double().softmax(0).max(0)
    return confidence.item() if read == "confidence" else float(predicted != sample.targets[0])


def attacked(sample: Batch, attack: Attack, steps: int | None = None) -> Tensor:
    """The batch's images, each attacked on its own and under its own seed."""
    if attack == "none":
        return sample.images
    if sample.images.min() < 0 or sample.images.max() > 1:
        raise InputError("An attack needs images in [0, 1]. Put the normalisation inside the model.")
    import foolbox  # takes seconds

    model = foolbox.PyTorchModel(sample.engine.precise, (0, 1), sample.images.device)

    def run(image: Tensor, target: int) -> Tensor:
        labels = torch.tensor([target], device=image.device)
        if attack != "cw":
            return _within_budget(foolbox.attacks, attack, steps or 10).run(
                model, image, labels, epsilon=BUDGET
            )
        search = foolbox.attacks.L2CarliniWagnerAttack(
            binary_search_steps=1, steps=steps or 50, stepsize=0.01, initial_const=1.0, abort_early=False
        )
        found = search.run(model, image, labels)
        return found if found.any() else image  # foolbox answers a failure with a black image

    return sample.each("attack", run).detach()


def _within_budget(attacks: Any, attack: Attack, steps: int) -> Any:
    if attack == "pgd":
        return attacks.LinfPGD(abs_stepsize=STEP, steps=steps, random_start=True)
    found = attacks.LinfMomentumIterativeFastGradientMethod(momentum=1.0, abs_stepsize=STEP, steps=steps)
    # foolbox's momentum sums the gradients' signs. Dong et al. sum the gradients, each over its mean size.
    found.normalize = lambda gradients, **_: gradients / gradients.abs().mean().maximum(1e-30)
    return found
