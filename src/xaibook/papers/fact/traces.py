"""FaCT (Parchami-Araghi et al., 2025): a B-cos network that continues from its concepts alone."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from xaibook.errors import InputError
from xaibook.papers.fact.autoencoder import Dictionary
from xaibook.papers.fact.bcos import BcosNetwork, explanation_mode, six_channels

Classes = Tensor | Sequence[int]  # one class index for each image


class Fact(nn.Module):
    """A classifier of images in [0, 1] that decides through the K concepts of a sparse autoencoder (SAE).

    Args:
        network: A B-cos network, such as a "bcos" study's model.
        layer: The stage after which the SAE goes.
        dictionary: The SAE, such as a "dictionary" study's model. With none, the layer's own channels are
            the concepts, and the network is unchanged.
    """

    def __init__(self, network: BcosNetwork, layer: str, dictionary: Dictionary | None = None) -> None:
        super().__init__()
        if not isinstance(network, BcosNetwork):
            raise InputError(
                f'FaCT needs a B-cos network, not a {type(network).__name__}. Use a "bcos" study.'
            )
        self.front, self.back = network.split(layer)
        self.dictionary = dictionary

    def forward(self, images: Tensor, factors: Tensor | None = None) -> Tensor:
        """Return the (N, classes) logits.

        Args:
            images: (N, 3, H, W).
            factors: (K,) or (N, K) factors that edit the concepts: 0 removes one, and 1 leaves it.
        """
        return self.logits(self.codes(images), factors)

    def codes(self, images: Tensor) -> Tensor:
        """Return U, each concept's strength at each position of (N, 3, H, W) `images`, as (N, K, h, w)."""
        return self._encode(six_channels(images))

    def logits(self, codes: Tensor, factors: Tensor | None = None) -> Tensor:
        """Return the logits of (N, K, h, w) `codes`, after `forward`'s `factors`, with no new TopK."""
        if factors is not None:
            if factors.shape[-1:] != codes.shape[1:2] or not (factors >= 0).all():
                raise InputError(f"Give a factor of 0 or more for each of the {codes.shape[1]} concepts.")
            codes = codes * factors[..., None, None]
        return self.back(codes if self.dictionary is None else self.dictionary.decode(codes))

    @torch.no_grad()
    def activations(self, images: Tensor) -> Tensor:
        r"""Return :math:`S_j = \sum_p U_{pj}` for (N, 3, H, W) `images`, as (N, K)."""
        return self.codes(images).sum((2, 3))

    def contributions(self, codes: Tensor, targets: Classes) -> Tensor:
        r"""Return :math:`R_j = \sum_p U_{pj}\, \partial L / \partial U_{pj}` in explanation mode, as (N, K).

        Args:
            codes: U, as (N, K, h, w).
            targets: One class for each image. The contributions add up to its logit L.
        """
        return (codes.detach() * self._code_weights(codes, targets)).sum((2, 3))

    def pixel_weights(self, image: Tensor, concepts: Sequence[int], target: int | None = None) -> Tensor:
        """Return the (J, 6, H, W) weights of the six channels, which `maps` multiplies with them."""
        with explanation_mode(self):
            pixels = six_channels(image.detach()[None]).requires_grad_()
            codes = self._encode(pixels)
            if not all(0 <= concept < codes.shape[1] for concept in concepts):
                raise InputError(f"The concepts are numbered from 0 to {codes.shape[1] - 1}.")
            sums = (codes if target is None else codes * self._code_weights(codes, [target])).sum((0, 2, 3))
            weights = [torch.autograd.grad(sums[j], pixels, retain_graph=True)[0] for j in concepts]
        return torch.cat([pixels.detach()[:0], *weights])

    def maps(self, image: Tensor, concepts: Sequence[int], target: int | None = None) -> Tensor:
        r"""Return the maps :math:`A_j = \sum_\text{colours} x\, \partial S_j / \partial x`, as (J, H, W).

        Each adds up to its concept's activation, minus what a ViT's position code supplies.

        Args:
            image: (3, H, W).
            concepts: The indices of J concepts.
            target: A class. Each map then adds up to its concept's contribution to that logit instead.
        """
        return (self.pixel_weights(image, concepts, target) * six_channels(image.detach()[None])).sum(1)

    def batch_maps(self, images: Tensor, concepts: Sequence[Sequence[int]]) -> list[Tensor]:
        """Return a list of each image's `maps`, from backward passes that the images share.

        Args:
            images: (N, 3, H, W).
            concepts: For each image, the indices of the concepts to map.
        """
        with explanation_mode(self):
            pixels = six_channels(images.detach()).requires_grad_()
            return input_times_gradients(self._encode(pixels).sum((2, 3)), pixels, concepts)

    def towards(self, later: "Fact") -> "Fact":
        """Return this model with the activations of a later layer's concepts in place of its logits.

        The result's `contributions` then say how much each concept here gives to one of those.

        Args:
            later: The same network, with an SAE at a later layer.
        """
        if later.dictionary is None or len(later.front) <= len(self.front):
            raise InputError("Give a model of the same network whose SAE is at a later layer.")
        joined = copy.deepcopy(self)
        joined.back = nn.Sequential(later.front[len(self.front) :], _Activations(later.dictionary))
        return joined

    def picture(self, image: Tensor, concept: int) -> Tensor:
        """Return the colours that one `concept` looks for in a (3, H, W) `image`, on white, as (3, H, W)."""
        return colour_picture(image, self.pixel_weights(image, [concept])[0])

    def _encode(self, pixels: Tensor) -> Tensor:
        features = self.front(pixels.contiguous(memory_format=torch.channels_last))
        return features if self.dictionary is None else self.dictionary.encode(features)

    def _code_weights(self, codes: Tensor, targets: Classes) -> Tensor:
        with explanation_mode(self):
            codes = codes.detach().requires_grad_()
            return torch.autograd.grad(target_logits(self.logits(codes), targets).sum(), codes)[0]


class _Activations(nn.Module):
    def __init__(self, dictionary: Dictionary) -> None:
        super().__init__()
        self.dictionary = dictionary

    def forward(self, features: Tensor) -> Tensor:
        return self.dictionary.encode(features).sum((2, 3))


def input_times_gradients(sums: Tensor, inputs: Tensor, concepts: Sequence[Sequence[int]]) -> list[Tensor]:
    """Attribute each image's `concepts` in (N, K) `sums` to its positions in `inputs`, as (J, H, W).

    Images do not affect each other, so one backward pass serves one concept of every image.
    """
    maps: list[list[Tensor]] = [[] for _ in concepts]
    for turn in range(max(map(len, concepts))):
        rows = [row for row, indices in enumerate(concepts) if turn < len(indices)]
        seeds = torch.zeros(sums.shape)
        seeds[rows, [concepts[row][turn] for row in rows]] = 1
        (gradient,) = torch.autograd.grad(sums, inputs, seeds.to(sums), retain_graph=True)
        shares = (gradient * inputs.detach()).sum(1)
        for row in rows:
            maps[row].append(shares[row])
    return [torch.stack(image_maps) for image_maps in maps]


def target_logits(logits: Tensor, targets: Classes) -> Tensor:
    targets = torch.as_tensor(targets, device=logits.device).reshape(-1, 1)
    if len(targets) != len(logits) or not ((targets >= 0) & (targets < logits.shape[1])).all():
        raise InputError(f"Give one target for each image, from 0 to {logits.shape[1] - 1}.")
    return logits.gather(1, targets)[:, 0]


def colour_picture(image: Tensor, weights: Tensor) -> Tensor:
    """Return the colours that (6, H, W) `weights` look for, on white, as (3, H, W) (Böhle et al., 2022).

    A pixel is opaque where its weights are large, and clear where it contributes negatively.
    """
    positive = weights.clamp_min(0)
    colour = positive[:3] / (positive[:3] + positive[3:]).clamp_min(1e-30)
    helps = (weights * six_channels(image[None])[0]).sum(0) >= 0
    opacity = functional.avg_pool2d((weights.norm(dim=0) * helps)[None], 3, 1, 1)
    top = opacity.quantile(0.995) or opacity.max().clamp_min(1e-30)
    opacity = (opacity / top).clamp_max(1)
    return colour * opacity + 1 - opacity
