"""Class activation maps. One pass gives a layer's features A and gradients; grad-cam's classes weigh them."""

from collections.abc import Callable

import numpy as np
import torch
from pytorch_grad_cam import GradCAM, GradCAMPlusPlus
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import Tensor, nn

from xaibook.errors import InputError
from xaibook.explainers.method import Batch
from xaibook.models.anatomy import LayerLike, Layout, TargetLayer, find_target_layer
from xaibook.models.model import Model
from xaibook.models.probes import check_gradient, once


def grad_cam(
    batch: Batch, *, layer: LayerLike = None, layout: Layout | None = None, pool: int | None = None
) -> Tensor:
    r"""Return :math:`\mathrm{ReLU} \sum_c w_c A^c`, with :math:`w_c` the mean of
    :math:`\partial f / \partial A^c` over positions (Selvaraju et al., 2017).

    Args:
        layer: The target layer, whose output is A, by name or as a module; by default, as tabled below.
        layout: How that output is laid out, where it cannot be inferred: "NCHW", "NHWC" or "tokens".
        pool: Average the map down to this many cells a side before it is resized.
    """
    return weighted_cam(GradCAM, batch, layer=layer, layout=layout, pool=pool)


def grad_cam_pp(
    batch: Batch, *, layer: LayerLike = None, layout: Layout | None = None, clamp: float = 0.0
) -> Tensor:
    r"""Return Grad-CAM with :math:`w_c = \sum_i \mathrm{ReLU}(g_i) / (2 + g_i \sum_j A^c_j)`, where
    :math:`g_i = \partial f / \partial A^c_i` (Chattopadhay et al., 2018). It always runs in fp32.

    Args:
        layer, layout: As in `grad_cam`.
        clamp: Keep the divisor at least this far from 0, where the weight has a pole.
    """

    def weights(*inputs: np.ndarray) -> np.ndarray:
        *_, features, gradients = inputs
        divisor = 2 + features.sum((2, 3), keepdims=True) * gradients
        divisor = np.copysign(np.maximum(abs(divisor), clamp), divisor)
        return (gradients.clip(0) ** 3 / (gradients**2 * divisor + 1e-6)).sum((2, 3))  # grad-cam's epsilon

    return weighted_cam(GradCAMPlusPlus, batch, weights if clamp else None, layer=layer, layout=layout)


def weighted_cam(
    variant: type,
    batch: Batch,
    weights: Callable[..., np.ndarray] | None = None,
    /,
    *,
    layer: LayerLike = None,
    layout: Layout | None = None,
    pool: int | None = None,
) -> Tensor:
    """Compute the map of any of grad-cam's classes, with its ReLU but not that library's rescaling."""
    # Fusing keeps the output of the usual layer, but not of every other, and some variants rerun the model.
    # Grad-CAM++ divides by sums that can be near zero, so it keeps full precision.
    fused = {GradCAM: batch.model, GradCAMPlusPlus: batch.engine.precise} if layer is None else {}
    model = fused.get(variant, batch.engine.original)
    target_layer = once(batch.engine, find_target_layer, model, batch.images, layer, layout)
    once(batch.engine, check_gradient, model, batch.images, target_layer.module)
    features, gradients = batch.shared(
        (target_layer, model), lambda: _features_and_gradients(batch, model, target_layer)
    )
    cam = variant(model, [target_layer.module], reshape_transform=target_layer.as_grid)
    cam.activations_and_grads.release()  # its own hooks, which the shared pass makes needless
    cam.get_cam_weights = weights or cam.get_cam_weights
    grids = []
    for index, target in enumerate(batch.targets):
        one = slice(index, index + 1)
        inputs = batch.images[one], target_layer.module, [ClassifierOutputTarget(target)]
        grids.append(cam.get_cam_image(*inputs, features[one].copy(), gradients[one].copy(), False))
    return batch.upsampled(torch.from_numpy(np.concatenate(grids)).relu(), pool)


def _features_and_gradients(batch: Batch, model: Model, layer: TargetLayer) -> tuple[np.ndarray, np.ndarray]:
    outputs: list[Tensor] = []

    def start_graph(module: nn.Module, inputs: object, output: object) -> Tensor:
        if not isinstance(output, Tensor):
            raise InputError(f"Layer {layer.name!r} returns a {type(output).__name__}. Choose another.")
        # The graph starts here, so the backward pass stops here. The copy survives an in-place activation.
        outputs.append(output.detach().requires_grad_())
        return outputs[-1].clone()

    with layer.module.register_forward_hook(start_graph):
        logits = model(batch.images)
        # A checkpointed layer runs again in the backward pass, and must meet the same hook.
        last = outputs[-1:]
        score = batch.target_logit_sum(logits, model)
        reached = last and score.requires_grad
        gradient = torch.autograd.grad(score, last, allow_unused=True)[0] if reached else None
    if gradient is None or (gradient.any() and not layer.as_grid(gradient).any()):
        raise InputError(
            f"No gradient reaches the image positions of layer {layer.name!r}: they are cut off from the "
            f"output. Use layer={find_target_layer(model, batch.images).name!r}."
        )
    features, gradients = (layer.as_grid(tensor.detach()) for tensor in (*last, gradient))
    return features.float().cpu().numpy(), gradients.float().cpu().numpy()
