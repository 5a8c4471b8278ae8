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

    def __init__(self, network: nn.Module, rate: float, decay: float) -> None:
        layers = [each for each in network.modules() if isinstance(each, nn.Linear | nn.Conv2d)]
        # The last layer is the classifier, whose rows have no reason to move at right angles.
        matrices = [each.weight for each in layers[:-1] if getattr(each, "groups", 1) == 1]
        rest = [each for each in network.parameters() if not any(each is other for other in matrices)]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": rest}]
        super().__init__(groups, rate, weight_decay=decay, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        rate, (kept, _) = group["lr"], group["betas"]
        for weight in (each for each in group["params"] if each.grad is not None):
            # AdamW's loader looks for a step in every state.
            self.state[weight] = self.state[weight] or {"step": torch.zeros(()), "mean": weight * 0}
            mean = self.state[weight]["mean"].lerp_(weight.grad, 1 - kept)
            matrix = weight.grad.lerp(mean, kept).flatten(1)
            move = zeropower_via_newtonschulz(matrix, 5, _QUINTIC, dtype=torch.float32)
            weight.mul_(1 - rate * group["weight_decay"])
            weight.sub_(move.reshape(weight.shape), alpha=0.2 * rate * max(matrix.shape) ** 0.5)
            weight.grad = None  # so that AdamW passes over it
        super().step()
