"""FaCT's bias-free TopK sparse autoencoder, or SAE (Parchami-Araghi et al., 2025), and its training."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from xaibook.errors import InputError
from xaibook.models.devices import fast_in_bf16
from xaibook.models.fitting import GLOBAL_RNG, Checkpoints, State, training_loop, warm_up_cosine
from xaibook.papers.fact.bcos import BcosNetwork, explanation_mode, six_channels

VALUES_PER_IMAGE = 36864  # positions times channels that an image gives to the training set


class Dictionary(nn.Module):
    r"""The SAE: :math:`u = \mathrm{TopK}(\mathrm{ReLU}(E f))` and :math:`\hat f = V u`, at each position.

    Row j of `encoder` detects concept j, and row j of `decoder` is its direction, of unit length.
    """

    def __init__(self, channels: int, size: int, k: int) -> None:
        super().__init__()
        if not 1 <= k <= size:
            raise InputError(f"An SAE of {size} concepts cannot keep {k}. Choose k from 1 to {size}.")
        self.k = k
        self.decoder = nn.Parameter(functional.normalize(torch.randn(size, channels)))
        self.encoder = nn.Parameter(self.decoder.detach().clone())

    def encode(self, features: Tensor) -> Tensor:
        """Turn (N, C, H, W) features into (N, K, H, W) codes."""
        if features.shape[1] != self.encoder.shape[1]:
            raise InputError(
                f"The SAE reads {self.encoder.shape[1]} channels, and the layer has "
                f"{features.shape[1]}. Put it at the layer where it was trained."
            )
        scores = functional.linear(features.movedim(1, -1), self.encoder)
        values, chosen = scores.topk(self.k, sorted=False)
        return torch.zeros_like(scores).scatter(-1, chosen, values.relu()).movedim(-1, 1)

    def decode(self, codes: Tensor) -> Tensor:
        return (codes.movedim(1, -1) @ self.decoder).movedim(-1, 1)


def training_vectors(network: BcosNetwork, layer: str, images: Tensor) -> Tensor:
    """Return feature vectors as rows. Where a map has too many, draw each in proportion to the size of its
    contribution to the predicted logit.
    """
    front, back = network.split(layer)
    with explanation_mode(network):
        features = front(six_channels(images))
        vectors = features.flatten(2).mT
        per_image = max(VALUES_PER_IMAGE // features.shape[1], 1)
        if per_image >= vectors.shape[1]:
            return vectors.flatten(0, 1)
        features = features.detach().requires_grad_()
        (weights,) = torch.autograd.grad(back(features).amax(1).sum(), features)
    sizes = (features.detach() * weights).sum(1).flatten(1).abs().cpu()
    chosen = torch.multinomial(sizes + torch.finfo(sizes.dtype).tiny, per_image).to(vectors.device)
    return vectors.take_along_dim(chosen[..., None], 1).flatten(0, 1)


def sae_loss(sae: Dictionary, vectors: Tensor, dead: Tensor) -> tuple[Tensor, Tensor]:
    r"""Return the loss and the concepts that fired. The loss is :math:`\|f - \hat f\|^2`, plus 1/32 of the
    share of that error which the `dead` concepts fail to explain (Gao et al., 2025).
    """
    device = vectors.device
    fast = torch.autocast(device.type, torch.bfloat16) if fast_in_bf16(device) else nullcontext()
    with torch.no_grad(), fast:
        chosen = functional.linear(vectors, sae.encoder).float().topk(sae.k, sorted=False).indices
    # Only the chosen scores get a gradient, so only they are computed in full precision.
    values = (functional.embedding(chosen, sae.encoder) * vectors[:, None]).sum(2)
    rebuilt = functional.embedding_bag(chosen, sae.decoder, mode="sum", per_sample_weights=values.relu())
    error = vectors - rebuilt
    loss = error.square().sum(1).mean()
    if dead.any():
        error = error.detach()
        places = dead.nonzero()[:, 0]
        with fast:
            dead_codes = functional.linear(vectors, sae.encoder.index_select(0, places)).relu()
            if len(places) > 256:
                dead_codes = dead_codes * (dead_codes >= dead_codes.detach().topk(256).values[:, -1:])
            explained = dead_codes @ sae.decoder.index_select(0, places)
        missed = (error - explained).square().sum()
        loss = loss + missed / (error - error.mean(0)).square().sum().clamp_min(1e-12) / 32
    return loss, chosen[values > 0]


def train_sae(
    sae: Dictionary,
    vectors: Tensor,
    steps: int,
    batch: int,
    lr: float,
    accuracy: Callable[[], float] | None = None,
    checkpoints: Checkpoints | None = None,
) -> None:
    """Train with Adam for 16 epochs, as the paper does: one of warm-up, one flat, then a cosine.

    With `accuracy`, keep the best of every second epoch's weights, and otherwise the last.
    """
    epoch_steps = steps / 16
    device = sae.encoder.device
    scale = float(torch.linalg.vector_norm(vectors, dim=1).square().mean().sqrt())
    if not 0 < scale < math.inf:
        raise InputError("The features are all zero or not finite. Check the network and its images.")
    optimiser = torch.optim.Adam(sae.requires_grad_().parameters(), lr, fused=True)
    state: State = {"dictionary": sae, "optimiser": optimiser, "draws": GLOBAL_RNG, "best": (-math.inf, None)}
    state |= {"order": torch.empty(0, dtype=torch.long), "last_fired": torch.zeros(len(sae.encoder))}

    def lr_factor(step: int) -> float:
        return warm_up_cosine((step + 1) / epoch_steps, step / epoch_steps - 2, 14)

    def loss(step: int) -> Tensor:
        order = state["order"] if len(state["order"]) >= batch else torch.randperm(len(vectors))
        state["order"] = order[batch:]
        state["last_fired"] = state["last_fired"].to(device)
        dead = step - state["last_fired"] > epoch_steps / 2
        value, fired = sae_loss(sae, vectors[order[:batch]].to(device) / scale, dead)
        state["last_fired"][fired] = step + 1
        return value

    def after_step(done: int) -> None:
        sae.decoder.copy_(functional.normalize(sae.decoder))
        second_epoch_ends = done * 8 // steps > (done - 1) * 8 // steps
        if accuracy and second_epoch_ends and (score := accuracy()) >= state["best"][0]:
            state["best"] = score, copy.deepcopy(sae.state_dict())

    # The directions stay on the unit sphere, so their gradient loses its radial part.
    with sae.decoder.register_hook(lambda grad: grad - (grad * sae.decoder).sum(1, True) * sae.decoder):
        training_loop(
            sae, optimiser, loss, steps, "an SAE", checkpoints, state, after_step, lr_factor=lr_factor
        )
    sae.requires_grad_(False)
    if best_weights := state["best"][1]:
        sae.load_state_dict(best_weights)
