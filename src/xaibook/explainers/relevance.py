"""AttnLRP's rules, applied to torch's operations and not to modules, so that they fit any attention type.

Each rule keeps an operation's output and changes only its gradient g. The relevance of a value x is x g.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from xaibook.errors import NotApplicable
from xaibook.explainers.gradients import require_gradient
from xaibook.explainers.method import Batch
from xaibook.models.kernels import is_checkpointing

Variant = Literal["attn", "cp"]

_WEIGHTED = {"linear", "conv1d", "conv2d"}
_NORMS = {"layer_norm", "group_norm", "rms_norm"}
_SIGMOIDS = {"sigmoid", "hardsigmoid"}
_GATES = _SIGMOIDS | {"softmax"}
_ACTIVATIONS = _SIGMOIDS | {"gelu", "silu", "hardswish", "relu6", "hardtanh", "mish", "elu", "tanh"}
_MATRIX_PRODUCTS = {"matmul", "bmm", "mm"}
# Linear, or linear piece by piece through 0, so that the ordinary gradient is the rule. Softmax keeps it too.
_UNCHANGED = {
    "__get__", "__getitem__", "__rsub__", "adaptive_avg_pool2d", "adaptive_max_pool2d", "add", "amax",
    "avg_pool2d", "batch_norm", "cat", "chunk", "clone", "concat", "contiguous", "dropout", "dropout2d",
    "expand", "expand_as", "flatten", "flip", "float", "fold", "gather", "interpolate", "leaky_relu",
    "max_pool2d", "mean", "movedim", "narrow", "neg", "pad", "permute", "relu", "repeat", "reshape", "roll",
    "select", "softmax", "split", "squeeze", "stack", "sub", "sum", "t", "to", "transpose", "type_as",
    "unbind", "unflatten", "unfold", "unsqueeze", "view", "view_as",
}  # fmt: skip


def attn_lrp(batch: Batch, *, gamma: float = 0.25, variant: Variant = "attn") -> Tensor:
    r"""Return :math:`\sum_k \hat x_k\, \tilde\partial f / \tilde\partial \hat x_k`: the normalised image
    times a gradient that follows relevance rules (Achtibat et al., 2024).

    An activation passes :math:`f(x)/x`. A norm's deviation and any divisor are constants. Each factor of a
    product of two activations gets half. Biases and batch norms' shifts keep the relevance that they earn.

    Args:
        gamma: A weighted layer counts :math:`1 + \gamma` times the contributions that have its output's sign.
        variant: "cp" is CP-LRP (Ali et al., 2022), in which attention weights and gates are constants.
    """
    require_gradient(batch)
    # The gamma rule would read a folded batch norm as part of the weights.
    model = batch.engine.original
    images = batch.images.detach().requires_grad_()
    with RelevanceRules(gamma, variant):
        logits = model(images).clone()  # one more operation, so that the rules see where the logits came from
    (gradients,) = torch.autograd.grad(batch.target_logit_sum(logits, model), images)
    return ((batch.images - model.mean.to(images)) * gradients).sum(1)


class RelevanceRules(TorchFunctionMode):
    """A context in which this thread's forward passes record the rules. The weights must be frozen:
    whatever requires a gradient is taken to depend on the image.
    """

    def __init__(self, gamma: float = 0.25, variant: Variant = "attn") -> None:
        super().__init__()
        self.gamma = gamma
        self.conservative = variant == "cp"
        self._ruled = WeakIdKeyDictionary()  # the tensors that came from a rule

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tracked = list(filter(_needs_grad, tree_leaves([args, kwargs])))
        if not torch.is_grad_enabled() or not tracked:
            return func(*args, **kwargs)
        output = self._dispatch(func, args, kwargs)
        results = list(filter(_needs_grad, tree_leaves(output)))
        if results and (is_checkpointing() or any(not x.is_leaf and x not in self._ruled for x in tracked)):
            raise NotApplicable(
                "AttnLRP's rules cannot see into TorchScript, gradient checkpointing or a custom "
                "autograd.Function. Pass the plain module, or use another method."
            )
        self._ruled.update((tensor, True) for tensor in results)
        return output

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.__name__
        in_place = kwargs.get("inplace") or (name.endswith("_") and not name.endswith("__"))
        name = name if name.endswith("__") else name.removesuffix("_")
        if not in_place or name in _UNCHANGED:
            return self._apply(name, func, args, kwargs)
        plain = func if "inplace" in kwargs else getattr(torch, name, None)
        if plain is None:
            raise _no_rule(name)
        options = {key: value for key, value in kwargs.items() if key != "inplace"}
        return args[0].copy_(self._apply(name, plain, (args[0].clone(), *args[1:]), options))

    def _apply(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "scaled_dot_product_attention":
            shares = (0, 0, 1) if self.conservative else (0.25, 0.25, 0.5)
            given = [*args, *(kwargs.pop(key) for key in ("query", "key", "value") if key in kwargs)]
            return func(*map(_scaled, given, shares), *given[3:], **kwargs)
        if name == "div" and _needs_grad(args[1]):
            return func(args[0], args[1].detach(), **kwargs)
        output = func(*args, **kwargs)
        if name in _GATES and self.conservative:
            return output.detach()
        if name in _ACTIVATIONS:
            return rerouted(output, args[0] * constant_ratio(output, args[0]))
        if name in _NORMS:
            return rerouted(output, _linear_norm(name, *args, **kwargs))
        if name in _WEIGHTED and not any(map(_needs_grad, [*args[1:], *kwargs.values()])):
            options = {key: _magnitude(value) for key, value in kwargs.items()}
            return self._gamma_rule(output, func(*map(_magnitude, args), **options))
        if name in {"mul", "div", *_MATRIX_PRODUCTS}:
            if not (_needs_grad(args[0]) and _needs_grad(args[1])):
                return output
            if self.conservative and name != "mul":  # attention stands on the left: A V, or Q (K^T V)
                return func(args[0].detach(), args[1])
            return _scaled(output, 0.5)
        if name not in _UNCHANGED and _needs_grad(output):
            raise _no_rule(name)
        return output

    def _gamma_rule(self, output: Tensor, magnitudes: Tensor) -> Tensor:
        """Favour the contributions c that have the output's sign s. They sum to (sum c + s sum |c|) / 2."""
        favoured = output + self.gamma * (output + output.detach().sign() * magnitudes) / 2
        return rerouted(output, favoured * constant_ratio(output, favoured)) if self.gamma else output


def _no_rule(name: str) -> NotApplicable:
    return NotApplicable(f"AttnLRP has no rule for this network's operation {name!r}. Use another method.")


def _needs_grad(value: object) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(value))


def _magnitude(value: Any) -> Any:
    return value.abs() if isinstance(value, Tensor) else value


def constant_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, with no gradient. Where the denominator is 0, the ratio is 0."""
    return (numerator.detach() / denominator.detach()).nan_to_num_(0, 0, 0)


def rerouted(value: Tensor, route: Tensor) -> Tensor:
    """Return exactly `value`, with the gradient of `route`."""
    return value.detach() + (route - route.detach())


def _scaled(value: Tensor, share: float) -> Tensor:
    return rerouted(value, value * share)


def _linear_norm(
    name: str, x: Tensor, shape: Any, weight: Tensor | None = None, *rest: Any, **named: Any
) -> Tensor:
    """Apply a norm with no bias and a constant deviation. For a group norm, `shape` counts its groups."""
    eps = named.get("eps", rest[-1] if rest else None) or torch.finfo(x.dtype).eps
    grouped = x.reshape(len(x), shape, -1) if name == "group_norm" else x.flatten(-len(shape))
    centred = grouped if name == "rms_norm" else grouped - grouped.mean(-1, keepdim=True)
    normed = (centred * (centred.detach().square().mean(-1, keepdim=True) + eps).rsqrt()).reshape(x.shape)
    if weight is None:
        return normed
    return normed * (weight.view(-1, *[1] * (x.ndim - 2)) if name == "group_norm" else weight)
