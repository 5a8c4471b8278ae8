"""Words for concepts, by CLIP-Dissect (Oikarinen and Weng, 2023)."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from xaibook.errors import WeightsUnavailable, XaibookError, describe


def word_scores(activations: Tensor, words_given_image: Tensor, top: int = 100) -> Tensor:
    r"""Score T words for K concepts by soft weighted pointwise mutual information, from (N, K) and (N, T).

    :math:`\ell_j(t) = \sum_i \log(1 + \rho_i (q(t \mid I_i) - 1))` over concept j's `top` images, with
    :math:`\rho` falling from 0.998 to 0.97. The score is :math:`\ell_j(t) - \log \operatorname{mean}_j
    e^{\ell_j(t)}`, which discounts words that fit every concept.
    """
    top = min(top, len(activations))
    rho = torch.linspace(0.998, 0.97, top).to(words_given_image)[:, None]
    top_rows = activations.topk(top, 0).indices.T
    fits = torch.stack([(1 + rho * (words_given_image[rows] - 1) + 1e-7).log().sum(0) for rows in top_rows])
    return fits - fits.logsumexp(0) + math.log(len(fits))


def clip_describer(name: str, words: Sequence[str], device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return a function from images in [0, 1] to q(word | image), the softmax of 10 times CLIP's cosines."""
    try:
        from transformers import AutoTokenizer, CLIPModel
        from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
    except ImportError as error:
        raise XaibookError('Naming by CLIP needs transformers: pip install "xaibook[clip]".') from error
    try:
        clip = CLIPModel.from_pretrained(name)
        tokeniser = AutoTokenizer.from_pretrained(name)
    except OSError as error:
        raise WeightsUnavailable(
            f"Cannot load {name} ({describe(error)}) Check the connection to huggingface.co, or name an "
            "ImageNet classifier as a stand-in."
        ) from error
    clip = clip.eval().requires_grad_(False).to(device)
    mean, std = torch.tensor([OPENAI_CLIP_MEAN, OPENAI_CLIP_STD], device=device)[..., None, None]
    parts = []
    for start in range(0, len(words), 256):
        tokens = tokeniser(list(words[start : start + 256]), padding=True, return_tensors="pt").to(device)
        parts.append(clip.text_projection(clip.text_model(**tokens).pooler_output))
    texts = functional.normalize(torch.cat(parts))

    def describe_images(images: Tensor) -> Tensor:
        side = clip.vision_model.config.image_size
        pixels = (functional.interpolate(images, side, mode="bicubic", antialias=True) - mean) / std
        embeddings = clip.visual_projection(clip.vision_model(pixels).pooler_output)
        return (10 * functional.normalize(embeddings) @ texts.T).softmax(1)

    return describe_images
