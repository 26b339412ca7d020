"""NumPy's and torch's calls on an Array."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import torchcubed.array_api as api
from torchcubed._task import note_mode
from torchcubed.array_api.array import Array, extend_array, wrap
from torchcubed.array_api.operands import NeedsNumpy, on_numpy
from torchcubed.array_api.ufuncs import ufunc
from torchcubed.kernels.operations import POINTWISE_NAMES

_RENAMED = {"concatenate": "concat", "transpose": "permute_dims", "amax": "max", "amin": "min"}
_UNKNOWN = "torchcubed has no such function, or not with these arguments"


@extend_array
class _Protocols:
    def __array_ufunc__(self, function: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name, reason = function.__name__, _UNKNOWN
        if method == "__call__" and not kwargs:
            if name in ("matmul", "vecdot"):
                return getattr(api, name)(*args)
            if name in POINTWISE_NAMES:
                try:
                    return wrap(ufunc(name, *args))
                except NeedsNumpy as error:
                    reason = str(error)
        return on_numpy(name, reason, getattr(function, method), args, kwargs)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any
    ) -> Any:
        name = _RENAMED.get(function.__name__, function.__name__)
        if function.__module__ == "numpy" and name in api.__all__:
            try:
                inspect.signature(getattr(api, name)).bind(*args, **kwargs)
            except TypeError:
                pass
            else:
                return getattr(api, name)(*args, **kwargs)
        return on_numpy(function.__name__, _UNKNOWN, function, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        note_mode("eager")
        args, kwargs = tree_map_only(Array, lambda x: x.tensor, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, api.asarray, function(*args, **kwargs))
