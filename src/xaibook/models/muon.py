"""Muon (Jordan et al., 2024), with which small transformers learn in far fewer steps than with AdamW."""

from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import nn

_QUINTIC = [(3.4445, -4.7750, 2.0315)]


class Muon(torch.optim.AdamW):
    r"""A dense layer's weight moves by :math:`0.2 \sqrt{\max(m, n)}\, U V^\top`, where :math:`U S V^\top` is
    its Nesterov momentum as an m by n matrix. Every other parameter follows AdamW.

    The optimisers of torch and timm iterate in bf16, which on many CPUs takes as long as the network's pass.
    """

    def __init__(self, network: nn.Module, lr: float, weight_decay: float) -> None:
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        # The last layer is the classifier, whose rows have no reason to move at right angles.
        matrices = [layer.weight for layer in layers[:-1] if getattr(layer, "groups", 1) == 1]
        rest = [weight for weight in network.parameters() if not any(weight is other for other in matrices)]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": rest}]
        super().__init__(groups, lr, weight_decay=weight_decay, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        momentum, _ = group["betas"]
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            # AdamW's loader looks for a step in every state.
            self.state[weight] = self.state[weight] or {"step": torch.zeros(()), "mean": weight * 0}
            mean = self.state[weight]["mean"].lerp_(weight.grad, 1 - momentum)
            matrix = weight.grad.lerp(mean, momentum).flatten(1)
            update = zeropower_via_newtonschulz(matrix, 5, _QUINTIC, dtype=torch.float32)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=0.2 * group["lr"] * max(matrix.shape) ** 0.5)
            weight.grad = None  # so that AdamW passes over it
        super().step()
