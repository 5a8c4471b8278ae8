"""Reading a file of weights. No code that it may hold is run."""

import argparse
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from xaibook.errors import InputError, describe

# Plain values that training scripts save beside the weights: their arguments, and a score from NumPy.
_HARMLESS: list[Any] = [argparse.Namespace, np.dtype, np.float64().__reduce__()[0]]
_HARMLESS += [np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType]


class _Inert:
    """Stands in for any class or function that a checkpoint names, and drops what it is given."""

    def __init__(self, *_: object) -> None: ...
    def __setstate__(self, _: object) -> None: ...


class _InertDict:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()  # torch fills no other kind


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read safetensors or a state dict, also under "state_dict" or "model", or saved by DataParallel."""
    if not path.is_file():
        raise InputError(f"There is no checkpoint at {path}. Check the path.")
    try:
        if path.suffix.lower() == ".safetensors":
            state: Any = load_file(path)
        else:
            kinds = _HARMLESS  # torch cannot list the names in its format from before version 1.6
            if zipfile.is_zipfile(path):
                names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
                kinds = [(_InertDict if name.lower().endswith("dict") else _Inert, name) for name in names]
            allowed = torch.serialization.get_safe_globals()  # the caller's must stay so afterwards
            with torch.serialization.safe_globals([kind for kind in kinds if kind not in allowed]):
                state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        state = None
    except Exception as error:  # each reader has its own errors for a damaged file
        raise InputError(f"Cannot read {path} ({describe(error)}). Copy or save it again.") from error
    for wrapper in ("model", "net", "state_dict", "model_state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
            state = state[wrapper]
    if not isinstance(state, Mapping) or not state or not all(isinstance(v, Tensor) for v in state.values()):
        raise InputError(
            f"{path} is not a plain state dict, and unpickling anything else could run code. "
            "Save it again with torch.save(model.state_dict(), path) or as safetensors."
        )
    return {str(key).removeprefix("module."): value for key, value in state.items()}
