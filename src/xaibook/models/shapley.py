"""ViT-Shapley's two networks, and their training (Covert, Kim and Lee, 2023)."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div, pad

from xaibook.datasets.sample import Dataset, keeping_resized
from xaibook.errors import InputError, NotApplicable
from xaibook.models.attention import plain_vit
from xaibook.models.fitting import Checkpoints, History, Optimiser, TrainConfig, fit
from xaibook.models.model import Model
from xaibook.seeding import derive_seed, global_seed

VALIDATED = 256  # the most images to validate on


class ShapleyViT(nn.Module):
    """A classifier that carries a surrogate and an explainer. Its logits are the classifier's own."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        if plain_vit(Model(classifier)) is not classifier:
            raise InputError("ViT-Shapley needs a bare timm ViT. Name it, or load it with load_model.")
        self.classifier = classifier  # first, so that every other method finds this ViT
        self.surrogate: Any = copy.deepcopy(classifier)
        self.explainer = _Explainer(classifier)
        self.patches: int = self.surrogate.patch_embed.num_patches

    def forward(self, inputs: Tensor) -> Tensor:
        return self.classifier(inputs)

    def masked_logits(self, inputs: Tensor, shown: Tensor) -> Tensor:
        """Return the surrogate's (N, S, classes) logits when it attends only to (N, S, patches) `shown`."""
        hidden = pad(shown.flatten(0, 1), (self.surrogate.num_prefix_tokens, 0), value=1) == 0
        bias = inputs.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)[:, None, None]
        logits = self.surrogate(inputs.repeat_interleave(shown.shape[1], 0), attn_mask=bias)
        return logits.unflatten(0, shown.shape[:2])

    @torch.no_grad()
    def values(self, inputs: Tensor, shown: Tensor) -> Tensor:
        return self.masked_logits(inputs, shown).softmax(2)

    def attributions(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return (N, patches, classes) Shapley values, which sum to v(all) - v(none), and v(none)."""
        ends = torch.arange(2).to(inputs)[None, :, None].expand(len(inputs), 2, self.patches)
        none, full = self.values(inputs, ends).chunk(2, 1)
        estimates = self.explainer(inputs)
        return estimates + (full - none - estimates.sum(1, keepdim=True)) / self.patches, none


class _Explainer(nn.Module):
    def __init__(self, vit: Any) -> None:
        super().__init__()
        self.body = copy.deepcopy(vit)
        self.block = copy.deepcopy(vit.blocks[-1])
        width = vit.embed_dim
        last = nn.Linear(4 * width, vit.num_classes)
        hidden = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, 4 * width), nn.GELU()
        self.head = nn.Sequential(*hidden, last, nn.Tanh())
        # A patch's value is about one over their number, far below what a fresh layer would give.
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.block(self.body.forward_features(inputs))[:, self.body.num_prefix_tokens :])


def shapley_vit(model: Model) -> ShapleyViT:
    if not isinstance(model.network, ShapleyViT):
        raise NotApplicable(
            "ViT-Shapley needs an explainer trained for this ViT. Make one with train_shapley."
        )
    return model.network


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
