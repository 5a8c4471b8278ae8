"""From a pretrained ResNet-18 to a B-cos network in minutes on a CPU, with no labels.

This is the book's own recipe. It stands in for the published networks, which took days to train.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from sklearn.linear_model import Ridge
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval
from torch.nn.utils.parametrize import register_parametrization, remove_parametrizations
from torchvision.models import ResNet, resnet18

from xaibook.errors import InputError, NotApplicable
from xaibook.models import fitting
from xaibook.models.devices import fast_in_bf16
from xaibook.models.kernels import fast_kernels
from xaibook.models.model import Model, in_batches
from xaibook.papers.fact.bcos import BcosConv, BcosNetwork, Gain, six_channels, unit_rows

Rules = Mapping[type[nn.Module], Callable[[Any], nn.Module]]  # what replaces each type of layer
TO_BCOS: Rules = {
    nn.Conv2d: lambda conv: BcosConv(*_conv_shape(conv)),
    nn.BatchNorm2d: lambda norm: Gain(norm.num_features),
}
_TO_BIAS_FREE: Rules = {
    nn.Conv2d: lambda conv: nn.Conv2d(*_conv_shape(conv), conv.padding, bias=False),
    nn.BatchNorm2d: nn.Identity,
}
# For each stage: the kernels' learning rate, the steps at an effort of 1, and the batch.
_RECIPES = {
    "stem": (1e-2, 120, 4),
    "layer1": (3e-3, 150, 4),
    "layer2": (2e-3, 150, 6),
    "layer3": (1e-3, 150, 8),
    "layer4": (4e-4, 100, 16),
}
_GAIN_LR = 0.02
_END_TO_END_SHARE = 0.15  # of those learning rates
_END_TO_END_BATCH = 32
_REMEDY = "Give it more varied images."


def resnet_stages(resnet: ResNet) -> dict[str, nn.Module]:
    stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool)
    return {"stem": stem} | {f"layer{i}": getattr(resnet, f"layer{i}") for i in range(1, 5)}


def replace_layers(network: nn.Module, rules: Rules) -> None:
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if type(layer) in rules:
                setattr(parent, name, rules[type(layer)](layer))


def conv_norm_pairs(stage: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Yield each convolution with the norm after it, in forward order."""
    for parent in stage.modules():
        yield from (pair for pair in pairwise(parent.children()) if isinstance(pair[0], nn.Conv2d | BcosConv))


def fused_stages(model: Model) -> nn.Sequential:
    """Copy a timm ResNet up to layer4, frozen, with its batch norms fused into the convolutions."""
    names = ["conv1", "bn1", "act1", "maxpool", "layer1", "layer2", "layer3", "layer4"]
    if not all(hasattr(model.network, name) for name in names):
        raise NotApplicable(f"CRP and CRAFT need a ResNet from timm, not {model.name}. Name one.")
    stages = nn.Sequential(*(copy.deepcopy(getattr(model.network, name)) for name in names)).eval()
    paths = {layer: path for path, layer in stages.named_modules()}
    for conv, norm in list(conv_norm_pairs(stages)):
        stages.set_submodule(paths[conv], fuse_conv_bn_eval(conv, norm))
        stages.set_submodule(paths[norm], nn.Identity())
    return stages.requires_grad_(False)


def converted_resnet(rules: Rules = TO_BCOS) -> BcosNetwork:
    """Build the network that `distil` returns, at random weights. Its head only pools, with no classifier."""
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network = BcosNetwork(resnet_stages(resnet18()) | {"head": head})
    replace_layers(network, rules)
    return network.eval().requires_grad_(False)


def _conv_shape(conv: nn.Conv2d) -> tuple[int, int, int, int]:
    """Return the inputs, outputs, side and stride of the layer that replaces `conv`."""
    inputs = 6 if conv.in_channels == 3 else conv.in_channels
    return inputs, conv.out_channels, conv.kernel_size[0], conv.stride[0]


@torch.no_grad()
def absorb_biases(model: Model, images: Tensor) -> BcosNetwork:
    r"""Return a ResNet-18 with no bias (B = 1) and no classifier, whose features imitate those of `model`.

    Each batch norm is merged into its convolution, which leaves a shift b. A pixel's six channels sum to 3,
    so the stem takes b exactly. Elsewhere ridge regression finds the direction a with
    :math:`a \cdot p \approx 1` on the patches p of `images`, and the kernel gains :math:`b\,a^T`.

    Args:
        model: A ResNet-18 from `load_model`.
        images: Typical images in [0, 1], as (N, 3, H, W).
    """
    source = resnet18()
    shapes = {key: value.shape for key, value in source.state_dict().items() if not key.startswith("fc.")}
    weights = {key: value for key, value in model.network.state_dict().items() if not key.startswith("fc.")}
    if shapes != {key: value.shape for key, value in weights.items()}:
        raise InputError(f"Only a ResNet-18 can be converted, not {model.name}. Use resnet18.a1_in1k.")
    source.load_state_dict(weights, strict=False)
    stages = nn.Sequential(*resnet_stages(source.to(images)).values())
    network = converted_resnet(_TO_BIAS_FREE).to(images)

    shifts: dict[nn.Module, Tensor] = {}
    for (old, norm), (conv, _) in zip(conv_norm_pairs(stages), conv_norm_pairs(network), strict=True):
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        kernel = old.weight * scale[:, None, None, None]
        shift = norm.bias - scale * norm.running_mean
        if conv.in_channels == 6:
            mean = model.mean.to(images)
            std = model.std.to(images)
            kernel = torch.cat([kernel * (1 - mean) / std, -kernel * mean / std], 1)
            kernel[:, :, 3, 3] += shift[:, None] / 3
        elif conv.kernel_size == (1, 1):  # a shortcut feeds the same ReLU as the convolution before it
            shifts[next(reversed(shifts))] += shift
        else:
            shifts[conv] = shift
        conv.weight.copy_(kernel)

    def absorb(conv: Any, inputs: tuple[Tensor]) -> None:
        patches = _some_patches(inputs[0], conv.stride[0], 6000).cpu().double().numpy()
        ridge = Ridge(0.1 * (patches**2).sum(0).mean() + 1e-12, fit_intercept=False)
        direction = torch.from_numpy(ridge.fit(patches, [1.0] * len(patches)).coef_)
        conv.weight += torch.outer(shifts[conv], direction.to(images)).view_as(conv.weight)

    with ExitStack() as hooks:  # in one pass, so that each sees the layers before it already converted
        for conv in shifts:
            hooks.enter_context(conv.register_forward_pre_hook(absorb))
        network(images)
    return network


def _some_patches(features: Tensor, stride: int, count: int) -> Tensor:
    windows = functional.pad(features, (1, 1, 1, 1)).unfold(2, 3, stride).unfold(3, 3, stride)
    windows = windows.permute(0, 2, 3, 1, 4, 5)
    grid = windows.shape[:3]
    return windows[torch.unravel_index(torch.randperm(grid.numel())[:count], grid)].flatten(1)


def distil(
    teacher: BcosNetwork, images: Tensor, effort: float = 1.0, snapshots: fitting.Checkpoints | None = None
) -> BcosNetwork:
    """Return a B-cos network (B = 2) that imitates `teacher`.

    It learns one stage at a time, from the outputs of its own finished stages to the teacher's.

    Args:
        teacher: The result of `absorb_biases`.
        images: Training images in [0, 1], as (N, 3, H, W). They need no labels.
        effort: It multiplies the number of steps.
        snapshots: Where checkpoints are kept, so that an interrupted run resumes after its last full stage.
    """
    student = converted_resnet().to(images)
    inputs = targets = six_channels(images).contiguous(memory_format=torch.channels_last)
    state = {"student": student, "draws": fitting.GLOBAL_RNG}
    done = fitting.restore_state(snapshots, state)
    for number, (name, (lr, steps, batch)) in enumerate(_RECIPES.items(), 1):
        teacher_stage = teacher.stages.get_submodule(name)
        stage = student.stages.get_submodule(name)
        targets = in_batches(teacher_stage, targets)
        if number > done:
            _start(stage, teacher_stage, inputs[:32])
            _imitate(f"the B-cos {name}", stage, inputs, targets, lr, round(steps * effort), batch)
            if snapshots:
                fitting.save_state(snapshots, number, state)
        if name != "layer4":
            inputs = in_batches(stage, inputs)
    return student


@torch.no_grad()
def _start(stage: nn.Module, teacher: nn.Module, inputs: Tensor) -> None:
    """Take the teacher's directions, and the gains that bring each unit nearest to the teacher's."""

    def match(gain: Gain, lengths: Tensor, conv: BcosConv, inputs: tuple[Tensor], output: Tensor) -> None:
        ratio = (output * conv.linear(inputs[0])).sum((0, 2, 3)) / output.square().sum((0, 2, 3))
        gain.weight.copy_((lengths * ratio.nan_to_num(1, 1, 1)).clamp_min(1e-6))

    with ExitStack() as hooks:
        for (conv, gain), (source, _) in zip(conv_norm_pairs(stage), conv_norm_pairs(teacher), strict=True):
            conv.weight.copy_(unit_rows(source.weight))
            lengths = source.weight.flatten(1).norm(dim=1)
            hooks.enter_context(conv.register_forward_hook(partial(match, gain, lengths)))
        stage(inputs)


class _Unit(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return unit_rows(weight)


class _Positive(nn.Module):
    def forward(self, logarithm: Tensor) -> Tensor:
        return logarithm.exp()

    def right_inverse(self, gain: Tensor) -> Tensor:
        return gain.log()


@contextmanager
def _learning(network: nn.Module) -> Iterator[None]:
    """Let `network` learn, in such a way that its kernels keep unit length and its gains stay positive."""
    layers = [layer for layer in network.modules() if isinstance(layer, BcosConv | Gain)]
    for layer in layers:
        register_parametrization(layer, "weight", _Positive() if isinstance(layer, Gain) else _Unit())
    network.requires_grad_()
    yield
    for layer in layers:
        remove_parametrizations(layer, "weight")
    network.requires_grad_(False)


def _groups(stage: nn.Module, lr: float, share: float = 1) -> list[dict[str, Any]]:
    """List a stage's kernels and its gains, each with a `share` of its learning rate."""
    kernels, gains = ([weight for weight in stage.parameters() if weight.ndim == ndim] for ndim in (4, 1))
    return [{"params": kernels, "lr": share * lr}, {"params": gains, "lr": share * _GAIN_LR}]


def _imitate(
    label: str, stage: nn.Module, inputs: Tensor, targets: Tensor, lr: float, steps: int, batch: int
) -> None:
    """Train `stage` to turn `inputs` into `targets`."""
    variance = targets.var()

    def lr_factor(step: int) -> float:
        return fitting.warm_up_cosine((step + 1) / 8, step, steps)

    def loss(step: int) -> Tensor:
        chosen = torch.randperm(len(inputs))[:batch]
        return functional.mse_loss(stage(inputs[chosen]), targets[chosen]) / variance

    if steps:
        with _learning(stage):
            optimiser = torch.optim.Adam(_groups(stage, lr), fused=True)
            fitting.training_loop(stage, optimiser, loss, steps, label, lr_factor=lr_factor, remedy=_REMEDY)


def distil_end_to_end(
    student: BcosNetwork,
    teacher: Model,
    images: Tensor,
    steps: int,
    snapshots: fitting.Checkpoints | None = None,
) -> None:
    """Train `student`'s stages after the stem at once, so that each can make up for the others' errors.

    Both networks see the same shifted, flipped and blended images (Beyer et al., 2022). The loss is the
    squared error of the last feature map, as a share of the teacher's variance.

    Args:
        student: The result of `distil`.
        teacher: The original ResNet-18.
        images: Training images in [0, 1], as (N, 3, H, W). They need no labels.
        steps: Each takes 32 images, in bf16 where that is fast.
        snapshots: Where checkpoints are kept, so that an interrupted run resumes.
    """
    original = fused_stages(teacher).to(memory_format=torch.channels_last)
    kernels = fast_kernels(original)
    stem = student.to(memory_format=torch.channels_last).stages[0]
    body = student.stages[1:-1]  # the stem's map is large, and slow to train through

    def lr_factor(step: int) -> float:
        return fitting.warm_up_cosine((step + 1) / 30, step, steps)

    def loss(step: int) -> Tensor:
        batch = _augmented(images[torch.randperm(len(images))[:_END_TO_END_BATCH]])
        with torch.autocast(images.device.type, torch.bfloat16, fast_in_bf16(images.device)):
            with kernels:
                wanted = original(teacher.normalised(batch)).float()
            found = body(stem(six_channels(batch))).float()
        return functional.mse_loss(found, wanted) / wanted.var()

    with _learning(body):
        lrs = {stage: _RECIPES[name][0] for name, stage in body.named_children()}
        groups = [group for stage, lr in lrs.items() for group in _groups(stage, lr, _END_TO_END_SHARE)]
        optimiser = torch.optim.Adam(groups, fused=True)
        state = {"student": body, "optimiser": optimiser, "draws": fitting.GLOBAL_RNG}
        fitting.training_loop(
            body, optimiser, loss, steps, "end to end", snapshots, state, lr_factor=lr_factor, remedy=_REMEDY
        )


def _augmented(images: Tensor) -> Tensor:
    """Shift each image by up to an eighth of its side, flip half of them, and blend every second one."""
    height, width = images.shape[2:]
    margin = min(height, width) // 8
    views = []
    for image in functional.pad(images, [margin] * 4, "reflect"):
        top, left = torch.randint(2 * margin + 1, (2,)).tolist()
        view = image[:, top : top + height, left : left + width]
        views.append(view.flip(2) if torch.rand(()) < 0.5 else view)
    batch = torch.stack(views)
    shares = torch.rand(len(batch)) * (torch.arange(len(batch)) % 2) / 2
    return batch.lerp(batch.roll(2, 0), shares.to(batch)[:, None, None, None]).contiguous(
        memory_format=torch.channels_last
    )
