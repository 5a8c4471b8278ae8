"""Faster copies of a frozen model: batch norms folded into their convolutions, and channels last."""

import copy
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from timm.layers import BatchNormAct2d, Conv2dSame
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from xaibook.models.model import Model

Precision = Literal["fp32", "bf16"]

# How far a tuned copy's logits may be from the original's, as a share of the largest.
AGREEMENT = 1e-4


@dataclass
class Engine:
    """One model in three forms, any of which may be the same object."""

    original: Model  # for code that looks inside it, such as a plug-in or a CAM at a layer of the caller's
    precise: Model  # tuned, for what measures small changes of a logit
    fast: Model  # tuned, in the precision that the caller chose
    classes: int = 0  # until a pass has shown how many there are
    randomised: dict[int, "Engine"] = field(default_factory=dict)  # by seed, made when first asked for


def make_engine(model: Model, image: Tensor, precision: Precision = "fp32", *, tune: bool = True) -> Engine:
    """`model` must be borrowed. Of `image` only the shape counts, so no sample decides for another."""
    precise = fast = tuned(model, image) if tune else model
    if precision == "bf16":
        fast = copy.copy(precise)
        fast.autocast = torch.bfloat16
    return Engine(model, precise, fast)


def tuned(model: Model, image: Tensor) -> Model:
    """A tuned copy, or `model` itself if it has nothing to fold, cannot be copied or would change."""
    if not any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        return model
    probe = model.place(torch.rand(1, *image.shape[-3:], generator=torch.Generator().manual_seed(0)))
    try:
        with torch.no_grad():
            twin = copy.deepcopy(model)
            expected, pairs = _trace(twin, probe)
            for convolution, name in pairs:
                _fold(twin, convolution, name)
            twin.to(memory_format=torch.channels_last)
            twin.channels_last = True
            agrees = (twin(probe) - expected).abs().max() <= AGREEMENT * expected.abs().max()
    except Exception:  # any network may object to being copied or to the layout; it then runs as it is
        return model
    return twin.eval() if agrees else model


def _trace(model: Model, probe: Tensor) -> tuple[Tensor, list[tuple[Any, str]]]:
    """The logits, and each convolution with the name of the batch norm that takes its output untouched."""
    calls: Counter[nn.Module] = Counter()
    last: list[Any] = [None, None, None]
    pairs = []
    names = {module: name for name, module in model.named_modules()}

    def after_convolution(module: nn.Module, inputs: Any, output: Tensor) -> None:
        calls[module] += 1
        last[:] = module, output, output._version

    def before_norm(module: nn.Module, inputs: Any) -> None:
        calls[module] += 1
        if inputs[0] is last[1] and inputs[0]._version == last[2]:
            pairs.append((last[0], module))

    with ExitStack() as hooks:
        for module in names:
            if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
                continue  # the caller's hook must see what it always saw
            if type(module) in (nn.Conv2d, Conv2dSame):
                hooks.enter_context(module.register_forward_hook(after_convolution))
            elif type(module) in (nn.BatchNorm2d, BatchNormAct2d) and module.track_running_stats:
                hooks.enter_context(module.register_forward_pre_hook(before_norm))
        logits = model(probe)
    return logits, [(first, names[norm]) for first, norm in pairs if calls[first] == calls[norm] == 1]


def _fold(model: Model, convolution: Any, name: str) -> None:
    norm: Any = model.get_submodule(name)
    convolution.weight, convolution.bias = fuse_conv_bn_weights(
        convolution.weight,
        convolution.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    convolution.requires_grad_(False)
    model.set_submodule(name, nn.Sequential(norm.act) if isinstance(norm, BatchNormAct2d) else nn.Identity())
