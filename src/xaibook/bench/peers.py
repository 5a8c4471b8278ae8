"""The benchmark's work, done by the other libraries as their documentation shows.

Each function takes the network as timm gives it, normalised images, their classes and a batch size. `passes`
caps the passes for an image, for the short runs that find the best batch size. The draws are made equal to
ours, so that the results can be compared.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import quantus
import torch
from captum import attr
from pytorch_grad_cam import GradCAM, GradCAMPlusPlus
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import Tensor, nn

from xaibook.metrics.faithfulness import random_subsets
from xaibook.models.anatomy import TargetLayer
from xaibook.models.model import Model
from xaibook.seeding import derive_seed, global_seed

Results = dict[str, Tensor]


@dataclass(frozen=True)
class Inputs:
    name: str
    model: Model
    network: nn.Module  # the model without its normalisation
    readout: TargetLayer
    photo: Tensor  # the first, before it is normalised
    images: Tensor
    targets: Tensor
    ids: list[str]

    def parts(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self.images.split(size), self.targets.split(size), strict=True)

    def first(self, count: int) -> "Inputs":
        return replace(self, images=self.images[:count], targets=self.targets[:count], ids=self.ids[:count])


def gradients(inputs: Inputs, size: int) -> Results:
    methods = {
        "saliency": attr.Saliency(inputs.network),
        "input_x_gradient": attr.InputXGradient(inputs.network),
    }
    return {
        name: _maps([method.attribute(x.clone().requires_grad_(), target=y) for x, y in inputs.parts(size)])
        for name, method in methods.items()
    }


def integrated_gradients(inputs: Inputs, size: int, passes: int = 50) -> Results:
    method = attr.IntegratedGradients(inputs.network)
    parts = [
        method.attribute(x, target=y, n_steps=passes, internal_batch_size=size) for x, y in inputs.parts(1)
    ]
    return {"integrated_gradients": _maps(parts)}


def noise_tunnels(inputs: Inputs, size: int, passes: int = 20) -> Results:
    tunnel = attr.NoiseTunnel(attr.Saliency(inputs.network))

    def attribute(kind: str, name: str, image: Tensor, target: Tensor) -> Tensor:
        def noisy(inputs: Tensor, sd: float, count: int) -> Tensor:
            """Add Captum's own noise, drawn on the CPU as ours is."""
            return inputs.repeat_interleave(count, 0) + sd * torch.randn(count, *inputs.shape[1:]).to(inputs)

        with (
            global_seed(derive_seed(0, name, "noise")),
            mock.patch.object(tunnel, "_add_noise_to_input", noisy),
        ):
            image = image.clone().requires_grad_()
            return tunnel.attribute(image, kind, passes, nt_samples_batch_size=size, target=target, abs=False)

    named = [(name, *part) for name, part in zip(inputs.ids, inputs.parts(1), strict=True)]
    return {kind: _maps([attribute(kind, *part) for part in named]) for kind in ("smoothgrad", "vargrad")}


def cams(inputs: Inputs, size: int) -> Results:
    results = {}
    for name, variant in {"grad_cam": GradCAM, "grad_cam_pp": GradCAMPlusPlus}.items():
        with variant(inputs.network, [inputs.readout.module], inputs.readout.as_grid) as cam:
            parts = [cam(x, list(map(ClassifierOutputTarget, y.tolist()))) for x, y in inputs.parts(size)]
        results[name] = torch.from_numpy(np.concatenate(parts))
    return results


def correlation(inputs: Inputs, size: int, maps: Results, passes: int = 20) -> Results:
    metric = quantus.FaithfulnessCorrelation(
        nr_runs=passes, subset_size=224, abs=True, return_aggregate=False, disable_warnings=True
    )
    subsets = np.stack(
        [random_subsets(0, name, inputs.images[0].numel(), passes, 224) for name in inputs.ids]
    )
    results = {}
    for name, its_maps in maps.items():
        # A blank CAM has no correlation, and Quantus may refuse it. It is timed on a stand-in.
        blank = ~its_maps.flatten(1).any(1)
        its_maps = torch.where(blank[:, None, None], torch.rand(its_maps.shape[1:]), its_maps)
        # Quantus draws batch by batch, then run by run, then image by image.
        batches = np.split(subsets, range(size, len(subsets), size))
        ours = (subset for batch in batches for run in batch.swapaxes(0, 1) for subset in run)
        with mock.patch("numpy.random.choice", lambda *_, ours=ours, **__: next(ours)):
            results[name] = _call(metric, inputs, size, its_maps[:, None]).masked_fill(blank, torch.nan)
    return results


def deletion(inputs: Inputs, size: int, maps: Tensor, passes: int = 21) -> Results:
    step = inputs.images[0].numel() // passes
    zero: Any = 0.0  # Quantus takes a number, though its annotation says text
    metric = quantus.PixelFlipping(features_in_step=step, perturb_baseline=zero, disable_warnings=True)
    return {"curves": _call(metric, inputs, size, maps[:, None])}


def _call(metric: Any, inputs: Inputs, size: int, maps: Tensor) -> Tensor:
    arrays = (tensor.cpu().numpy() for tensor in (inputs.images, inputs.targets, maps))
    return torch.tensor(metric(inputs.network, *arrays, batch_size=size, device=str(inputs.images.device)))


def _maps(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts).detach().sum(1).float().cpu()
