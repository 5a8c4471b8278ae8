"""ViT-Shapley's two networks, and their training (Covert, Kim and Lee, 2023)."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div, pad

from xaibook.datasets.resized import keeping_resized
from xaibook.datasets.sample import Dataset
from xaibook.errors import InputError, NotApplicable
from xaibook.models.attention import plain_vit
from xaibook.models.fitting import Checkpoints, Optimiser, TrainConfig, fit
from xaibook.models.model import Model
from xaibook.seeding import derive_seed, global_seed

VALIDATED = 256  # images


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
        """The surrogate's, as (N, S, classes), for (N, S, patches) flags. Hidden ones get no attention."""
        hidden = pad(shown.flatten(0, 1), (self.surrogate.num_prefix_tokens, 0), value=1) == 0
        bias = inputs.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)[:, None, None]
        logits = self.surrogate(inputs.repeat_interleave(shown.shape[1], 0), attn_mask=bias)
        return logits.unflatten(0, shown.shape[:2])

    @torch.no_grad()
    def values(self, inputs: Tensor, shown: Tensor) -> Tensor:
        return self.masked_logits(inputs, shown).softmax(2)

    def attributions(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """(N, patches, classes), which add up to v(all) - v(none), and v(none) as (N, 1, classes)."""
        ends = torch.arange(2).to(inputs)[None, :, None].expand(len(inputs), 2, self.patches)
        none, whole = self.values(inputs, ends).chunk(2, 1)
        found = self.explainer(inputs)
        return found + (whole - none - found.sum(1, keepdim=True)) / self.patches, none


class _Explainer(nn.Module):
    def __init__(self, vit: Any) -> None:
        super().__init__()
        self.body, self.block = copy.deepcopy(vit), copy.deepcopy(vit.blocks[-1])
        width = vit.embed_dim
        last = nn.Linear(4 * width, vit.num_classes)
        self.head = nn.Sequential(
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, 4 * width),
            nn.GELU(),
            last,
            nn.Tanh(),
        )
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
) -> dict[str, list[dict[str, float]]]:
    """Train the surrogate and then the explainer of `model`, and return their validation losses.

    Args:
        epochs: Of each of the two. An epoch ends with a validation, and the best one is kept.
        steps: The steps of an epoch.
        batch: The images of a step.
        pairs: The subsets of patches that the explainer sees of an image, each with its complement.
        optimiser: "adamw" or "muon".
        rate: The peak of the learning rate.
    """
    network = shapley_vit(model.eval())
    train, val = keeping_resized(train), keeping_resized(val)

    def surrogate_loss(inputs: Tensor) -> Tensor:
        shown = _subsets(torch.randint(network.patches + 1, (len(inputs), 1)), network.patches).to(inputs)
        with torch.no_grad():
            wanted = network.classifier(inputs).softmax(1)
        return kl_div(
            network.masked_logits(inputs, shown)[:, 0].log_softmax(1), wanted, reduction="batchmean"
        )

    def explainer_loss(inputs: Tensor) -> Tensor:
        shown = shapley_subsets(len(inputs), pairs, network.patches).to(inputs)
        found, none = network.attributions(inputs)
        return network.patches * (none + shown @ found - network.values(inputs, shown)).square().mean()

    def stage(name: str, loss: Callable[[Tensor], Tensor]) -> list[dict[str, float]]:
        def on(data: Dataset, indices: Tensor) -> Tensor:
            images = torch.stack([sample.image for sample in data.take(indices.tolist())])
            return loss(model.normalised(model.place(images)))

        def validate() -> dict[str, float]:
            with global_seed(derive_seed(seed, name, "validation")):  # the same subsets at every epoch
                parts = torch.arange(min(len(val), VALIDATED)).split(batch)
                mean = torch.stack([on(val, part) for part in parts]).mean().item()
            return {"loss": mean, "fit": -mean}

        return fit(
            network.get_submodule(name).requires_grad_(),
            TrainConfig(epochs, steps, rate, 1e-5, "one_cycle", "fit", None, optimiser=optimiser),
            lambda _: on(train, torch.randint(len(train), (batch,))),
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
    """(images, 2 x pairs, patches) flags. A size k is drawn in proportion to 1 / (k (patches - k))."""
    sizes = torch.arange(1, patches)
    drawn = sizes[torch.multinomial(1 / (sizes * (patches - sizes)), images * pairs, True)]
    shown = _subsets(drawn.view(images, pairs), patches)
    return torch.cat([shown, ~shown], 1)


def _subsets(sizes: Tensor, patches: int) -> Tensor:
    return torch.rand(*sizes.shape, patches).argsort(-1) < sizes[..., None]
