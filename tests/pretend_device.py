"""A second device, imitated on the CPU."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

PRETEND = torch.device("meta")


class Elsewhere(torch.Tensor):
    """Real values that claim to be on another device, and so cannot meet CPU tensors or become arrays."""

    __module__ = "torch"  # foolbox knows a tensor by its class's module

    @staticmethod
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=PRETEND
        )
        self.inner = inner
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})

    def tolist(self):
        return self.inner.tolist()


def dispatch(function, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    away = {id(each.inner): each for each in tensors if isinstance(each, Elsewhere)}
    crosses = function.overloadpacket.__name__ in ("copy_", "index", "index_put_")
    if away and not crosses and any(not isinstance(each, Elsewhere) and each.ndim for each in tensors):
        raise RuntimeError(f"{function} got tensors on two devices")
    leaves = kwargs["device"] == PRETEND if kwargs.get("device") else bool(away)
    args, kwargs = tree_map(lambda each: each.inner if isinstance(each, Elsewhere) else each, (args, kwargs))
    result = function(*args, **kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") else {}))

    def wrapped(each):
        if not (leaves and isinstance(each, torch.Tensor)):
            return each
        return away[id(each)] if id(each) in away else Elsewhere(each)

    return tree_map(wrapped, result)


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


class Constructors(TorchFunctionMode):
    """Python data that torch would put straight on the meta device, losing its values, goes by the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == PRETEND:
            return function(*args, **kwargs | {"device": "cpu"}).to(PRETEND)
        if function is torch.Tensor.__getitem__ and isinstance(args[1], list):
            return args[0][torch.tensor(args[1])]
        return function(*args, **kwargs)
