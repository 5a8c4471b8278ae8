"""FaCT's bias-free TopK sparse autoencoder (Parchami-Araghi et al., 2025), and its training."""

import copy
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import trange

from xaibook.errors import InputError, XaibookError
from xaibook.models.fitting import next_snapshot_time
from xaibook.papers.fact.bcos import BcosNetwork, explanation_mode, six_channels
from xaibook.store.snapshots import Snapshots

VALUES_PER_IMAGE = 36864  # positions times channels that an image gives to the training set


class Dictionary(nn.Module):
    r""":math:`u = \mathrm{TopK}(\mathrm{ReLU}(E f))` and :math:`\hat f = V u`, at each position of a map.

    Row j of `encoder` detects concept j, and row j of `decoder` is its direction, of unit length.
    """

    def __init__(self, channels: int, size: int, k: int) -> None:
        super().__init__()
        if not 1 <= k <= size:
            raise InputError(f"A dictionary of {size} concepts cannot keep {k}. Choose k from 1 to {size}.")
        self.k = k
        self.decoder = nn.Parameter(functional.normalize(torch.randn(size, channels)))
        self.encoder = nn.Parameter(self.decoder.detach().clone())

    def encode(self, features: Tensor) -> Tensor:
        """From (N, C, H, W) to codes of (N, K, H, W)."""
        if features.shape[1] != self.encoder.shape[1]:
            raise InputError(
                f"The dictionary reads {self.encoder.shape[1]} channels, and the layer has "
                f"{features.shape[1]}. Put it at the layer where it was trained."
            )
        scores = functional.linear(features.movedim(1, -1), self.encoder)
        values, chosen = scores.topk(self.k, sorted=False)
        return torch.zeros_like(scores).scatter(-1, chosen, values.relu()).movedim(-1, 1)

    def decode(self, codes: Tensor) -> Tensor:
        return (codes.movedim(1, -1) @ self.decoder).movedim(-1, 1)


def training_vectors(network: BcosNetwork, layer: str, images: Tensor) -> Tensor:
    """Feature vectors as rows. Where a map has too many, each is drawn in proportion to the size of its
    contribution to the predicted logit.
    """
    front, back = network.split(layer)
    with explanation_mode(network):
        features = front(six_channels(images))
        vectors, wanted = features.flatten(2).mT, max(VALUES_PER_IMAGE // features.shape[1], 1)
        if wanted >= vectors.shape[1]:
            return vectors.flatten(0, 1)
        features = features.detach().requires_grad_()
        (weights,) = torch.autograd.grad(back(features).amax(1).sum(), features)
    sizes = (features.detach() * weights).sum(1).flatten(1).abs().cpu()
    chosen = torch.multinomial(sizes + torch.finfo(sizes.dtype).tiny, wanted).to(vectors.device)
    return vectors.take_along_dim(chosen[..., None], 1).flatten(0, 1)


def dictionary_loss(dictionary: Dictionary, vectors: Tensor, dead: Tensor) -> tuple[Tensor, Tensor]:
    r""":math:`\|f - \hat f\|^2`, plus 1/32 of the share of that error which the `dead` concepts fail to
    explain (Gao et al., 2025). Also the concepts that fired.
    """
    scores = functional.linear(vectors, dictionary.encoder)
    values, chosen = scores.topk(dictionary.k, sorted=False)
    rebuilt = functional.embedding_bag(
        chosen, dictionary.decoder, mode="sum", per_sample_weights=values.relu()
    )
    error = vectors - rebuilt
    loss = error.square().sum(1).mean()
    if dead.any():
        error, spare = error.detach(), scores[:, dead].relu()
        if spare.shape[1] > 256:
            spare = spare * (spare >= spare.topk(256).values[:, -1:])
        missed = (error - spare @ dictionary.decoder[dead]).square().sum()
        loss = loss + missed / (error - error.mean(0)).square().sum().clamp_min(1e-12) / 32
    return loss, chosen[values > 0]


@torch.enable_grad()
def train_dictionary(
    dictionary: Dictionary,
    vectors: Tensor,
    steps: int,
    batch: int,
    rate: float,
    accuracy: Callable[[], float] | None = None,
    snapshots: Snapshots | None = None,
) -> None:
    """Adam, in sixteen equal parts that stand for the paper's epochs: one of warm-up, one flat, then a
    cosine. With `accuracy`, the best of every second part is kept. With `snapshots`, an interrupted
    training goes on with the same draws.
    """
    part, device = steps / 16, dictionary.encoder.device
    scale = float(torch.linalg.vector_norm(vectors, dim=1).square().mean().sqrt())
    if not 0 < scale < math.inf:
        raise InputError("The features are all zero or not finite. Check the network and its photos.")

    def pace(step: int) -> float:
        return min((step + 1) / part, 1, (1 + math.cos(math.pi * max(step / part - 2, 0) / 14)) / 2)

    optimiser = torch.optim.Adam(dictionary.requires_grad_().parameters(), rate, fused=True)
    last_fired = torch.zeros(len(dictionary.encoder), device=device)
    order, best, done = torch.empty(0, dtype=torch.long), (-math.inf, dict[str, Tensor]()), 0
    if snapshots and (latest := snapshots.latest()):
        done, state = latest
        dictionary.load_state_dict(state["dictionary"])
        optimiser.load_state_dict(state["optimiser"])
        torch.set_rng_state(state["draws"])
        order, best, last_fired = state["order"], state["best"], state["last_fired"].to(device)
    due = next_snapshot_time()
    for step in trange(done, steps, initial=done, total=steps, desc="Training a dictionary", unit="step"):
        if len(order) < batch:
            order = torch.randperm(len(vectors))
        drawn, order = vectors[order[:batch]].to(device) / scale, order[batch:]
        loss, fired = dictionary_loss(dictionary, drawn, step - last_fired > part / 2)
        last_fired[fired] = step + 1
        optimiser.zero_grad()
        loss.backward()
        optimiser.param_groups[0]["lr"] = rate * pace(step)
        _step_on_the_sphere(dictionary, optimiser)
        if accuracy and (step + 1) * 8 // steps > step * 8 // steps and (found := accuracy()) >= best[0]:
            best = found, copy.deepcopy(dictionary.state_dict())
        if snapshots and (began := time.monotonic()) > due:
            state = {"dictionary": dictionary.state_dict(), "optimiser": optimiser.state_dict()}
            state |= {"draws": torch.get_rng_state(), "order": order, "best": best, "last_fired": last_fired}
            snapshots.save(step + 1, state)
            due = next_snapshot_time(time.monotonic() - began)
    optimiser.zero_grad()
    dictionary.requires_grad_(False)
    if accuracy and steps:
        dictionary.load_state_dict(best[1])


@torch.no_grad()
def _step_on_the_sphere(dictionary: Dictionary, optimiser: torch.optim.Optimizer) -> None:
    directions, gradient = dictionary.decoder, dictionary.decoder.grad
    assert gradient is not None
    gradient -= (gradient * directions).sum(1, keepdim=True) * directions
    if not math.isfinite(nn.utils.clip_grad_norm_(dictionary.parameters(), 1.0)):
        raise XaibookError("Training the dictionary diverged. Lower its rate.")
    optimiser.step()
    directions.copy_(functional.normalize(directions))
