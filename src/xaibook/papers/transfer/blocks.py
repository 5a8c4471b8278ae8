"""Grad-CAM at every block of a ViT, beside the norms of the tokens that it reads."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from xaibook.datasets.images import box_mask, tight_box
from xaibook.datasets.sample import Dataset, Sample
from xaibook.errors import InputError
from xaibook.experiments.context import Context, Recheck, in_parts, joined, split
from xaibook.experiments.studies import Outcome, Study, Tables
from xaibook.metrics.catalog import METRICS
from xaibook.metrics.metric import score
from xaibook.models.anatomy import token_grid
from xaibook.models.attention import plain_vit
from xaibook.models.kernels import fast_kernels
from xaibook.models.loading import load_model
from xaibook.models.model import Model, frozen_eval
from xaibook.store.snapshots import PartResult

OUTLIER = 3.0  # a token whose norm is this many times its photo's median
PHOTOS_A_PART = 25


@dataclass(frozen=True, kw_only=True)
class BlockStudy(Study):
    """Grad-CAM at the first norm of each block, on the first `n` photos, which need masks.

    The table `blocks` has a row for each `sample` and `block` (from 1). Three columns hold the pointing game
    on the mask's box: `grad_cam` itself; Grad-CAM `without_outliers`, which leaves the tokens of high norm
    out of its weights and its map; and `unpooled`, in which each token keeps its own gradient. A map that is
    all zero scores the box's share of the image, as a random one would. The other columns are the
    `largest_norm` of a patch token over the median, the share of `outliers` among the tokens, and the share
    of the gradient's norm that they get, `outlier_gradient`.
    """

    kind = "vit_blocks"

    backbone: str
    data: str
    targets: Literal["predicted", "label", "present"] = "label"
    n: int | None = None

    def datasets(self, context: Context) -> Sequence[Dataset]:
        return [context.dataset(self.data)[: self.n]]

    def builds_on(self) -> dict[str, int]:
        return {"metric pointing_game": METRICS["pointing_game"].version}

    def run(self, context: Context) -> Outcome:
        return Outcome(self._measure(self.datasets(context)[0], context))

    def recheck(self, context: Recheck) -> Tables:
        recorded = context.outcome(self).tables["blocks"]["sample"]
        return self._measure(context.sample(self.datasets(context)[0], recorded), context)

    def _measure(self, photos: Dataset, context: Context) -> Tables:
        parts = [(part,) for part in split(photos, PHOTOS_A_PART)]
        results = in_parts("Blocks", self._measure_part, load_model(self.backbone), parts, context)
        return {"blocks": joined(results, "blocks")}

    def _measure_part(self, model: Any, photos: Dataset, context: Context) -> PartResult:
        rows = []
        kernels = fast_kernels(model)
        with frozen_eval(model):
            for photo in photos:
                rules: dict[str, Sequence[Any]] = {"label": [photo.label], "present": photo.present_classes()}
                with kernels:
                    target, blocks = read_blocks(model, photo.image, rules.get(self.targets))
                rows.append(_measured(photo.about(target) if self.targets == "present" else photo, blocks))
        return {"blocks": pd.concat(rows)}


class Blocks(NamedTuple):
    """The patch tokens at each block's first norm, as (blocks, channels, rows, columns)."""

    inputs: Tensor
    features: Tensor
    gradients: Tensor

    def grad_cam(self, kept: Tensor | bool = True) -> Tensor:
        """Return each block's Grad-CAM, up to its scale, from the `kept` tokens alone."""
        weights = (self.gradients * kept).sum((2, 3), keepdim=True)
        return (weights * self.features * kept).sum(1).relu()


def read_blocks(model: Model, image: Tensor, classes: Sequence[Any] | None) -> tuple[int, Blocks]:
    """Return the strongest of `classes`, and every block's tokens and their gradients, from one pass."""
    vit = plain_vit(model)
    images = model.place(image[None]).requires_grad_()
    seen: list[tuple[Tensor, Tensor]] = []

    def record(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        seen.append((inputs[0], output))

    with ExitStack() as hooks:
        for block in vit.blocks:
            hooks.enter_context(block.norm1.register_forward_hook(record))
        logits = model(images)[0]
    target = max(classes or range(len(logits)), key=logits.tolist().__getitem__)
    tokens, features = zip(*seen, strict=True)
    gradients = torch.autograd.grad(logits[target], features)
    patches = (torch.cat(x).detach().cpu()[:, vit.num_prefix_tokens :] for x in (tokens, features, gradients))
    return target, Blocks(*(x.mT.unflatten(2, token_grid(vit, images)) for x in patches))


def _measured(photo: Sample, blocks: Blocks) -> pd.DataFrame:
    norms = blocks.inputs.norm(dim=1)
    norms /= norms.flatten(1).median(1).values[:, None, None]
    outliers = norms > OUTLIER
    gradients = blocks.gradients.norm(dim=1)
    measures = {
        "grad_cam": _pointing(photo, blocks.grad_cam()),
        "without_outliers": _pointing(photo, blocks.grad_cam(~outliers[:, None])),
        "unpooled": _pointing(photo, (blocks.gradients * blocks.features).sum(1).relu()),
        "largest_norm": norms.amax((1, 2)),
        "outliers": outliers.float().mean((1, 2)),
        "outlier_gradient": (gradients * outliers).sum((1, 2)) / gradients.sum((1, 2)),
    }
    names = {"sample": photo.id, "block": range(1, len(norms) + 1)}
    return pd.DataFrame(names | {name: values.double().numpy() for name, values in measures.items()})


def _pointing(photo: Sample, cams: Tensor) -> Tensor:
    if photo.mask is None:
        raise InputError(f"The photo {photo.id} has no mask. Choose a data set in which all have one.")
    maps = interpolate(cams[:, None].double(), photo.mask.shape, mode="bilinear")[:, 0]
    box = box_mask(tight_box(photo.mask), *photo.mask.shape)
    hits = score("pointing_game", maps, masks=[box] * len(maps))
    return hits.nan_to_num(box.double().mean().item())
