"""The training of ViT-Shapley's surrogate and explainer (Covert, Kim and Lee, 2023)."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import kl_div

from xaibook.datasets.sample import Dataset, keeping_resized
from xaibook.models.fitting import Checkpoints, History, Optimiser, TrainConfig, fit
from xaibook.models.model import Model
from xaibook.models.vit_shapley import shapley_vit
from xaibook.seeding import derive_seed, global_seed

VALIDATED = 256  # the most images to validate on


def fit_shapley(
    model: Model,
    train: Dataset,
    val: Dataset,
    checkpoints: Callable[[str], Checkpoints],
    seed: int,
    progress: bool,
    *,
    epochs: int = 10,
    steps: int = 100,
    batch: int = 32,
    pairs: int = 16,
    optimiser: Optimiser = "adamw",
    rate: float = 1e-4,
) -> dict[str, History]:
    """Train the surrogate and then the explainer, and return each epoch's validation loss by those names.

    Args:
        model: A `ShapleyViT` behind its normalisation, which is trained in place.
        train, val: The training and validation images.
        checkpoints: Gives the place for the checkpoints of "surrogate" and of "explainer".
        seed: It fixes the batches and the subsets of patches.
        progress: Whether to show a progress bar.
        epochs: The epochs of each of the two. An epoch ends with a validation, and the best one is kept.
        steps, batch: The steps of an epoch, and the images of a step.
        pairs: The subsets of patches that the explainer sees of an image, each with its complement.
        optimiser: "adamw" or "muon".
        rate: The peak of the learning rate.
    """
    network = shapley_vit(model.eval())
    train = keeping_resized(train)
    val = keeping_resized(val)

    def surrogate_loss(inputs: Tensor) -> Tensor:
        shown = _subsets(torch.randint(network.patches + 1, (len(inputs), 1)), network.patches).to(inputs)
        with torch.no_grad():
            target = network.classifier(inputs).softmax(1)
        logits = network.masked_logits(inputs, shown)[:, 0]
        return kl_div(logits.log_softmax(1), target, reduction="batchmean")

    def explainer_loss(inputs: Tensor) -> Tensor:
        shown = shapley_subsets(len(inputs), pairs, network.patches).to(inputs)
        values, none = network.attributions(inputs)
        return network.patches * (none + shown @ values - network.values(inputs, shown)).square().mean()

    def stage(name: str, loss: Callable[[Tensor], Tensor]) -> History:
        def loss_on(data: Dataset, indices: Tensor) -> Tensor:
            images = torch.stack([sample.image for sample in data.take(indices.tolist())])
            return loss(model.normalised(model.place(images)))

        def validate() -> dict[str, float]:
            with global_seed(derive_seed(seed, name, "validation")):  # the same subsets at every epoch
                parts = torch.arange(min(len(val), VALIDATED)).split(batch)
                mean = torch.stack([loss_on(val, part) for part in parts]).mean().item()
            return {"loss": mean, "fit": -mean}

        return fit(
            network.get_submodule(name).requires_grad_(),
            TrainConfig(epochs, steps, rate, 1e-5, "one_cycle", "fit", None, optimiser=optimiser),
            lambda _: loss_on(train, torch.randint(len(train), (batch,))),
            validate,
            checkpoints(name),
            seed=derive_seed(seed, name, "shapley"),
            label=f"ViT-Shapley's {name}",
            progress=progress,
        )

    history = {"surrogate": stage("surrogate", surrogate_loss)}
    network.explainer.body.load_state_dict(network.surrogate.state_dict())
    return history | {"explainer": stage("explainer", explainer_loss)}


def shapley_subsets(images: int, pairs: int, patches: int) -> Tensor:
    """Draw (images, 2 x pairs, patches) flags, with k shown in proportion to 1 / (k (patches - k))."""
    sizes = torch.arange(1, patches)
    drawn = sizes[torch.multinomial(1 / (sizes * (patches - sizes)), images * pairs, True)]
    shown = _subsets(drawn.view(images, pairs), patches)
    return torch.cat([shown, ~shown], 1)


def _subsets(sizes: Tensor, patches: int) -> Tensor:
    return torch.rand(*sizes.shape, patches).argsort(-1) < sizes[..., None]
