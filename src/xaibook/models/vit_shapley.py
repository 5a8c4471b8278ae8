"""ViT-Shapley's surrogate and explainer (Covert, Kim and Lee, 2023)."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from xaibook.errors import InputError, NotApplicable
from xaibook.models.attention import plain_vit
from xaibook.models.model import Model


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
