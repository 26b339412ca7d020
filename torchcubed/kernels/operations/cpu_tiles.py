"""Quicker forms of a few eager operations, for the CPU's tiles.

torch makes and reads booleans one element at a time, at a seventh of the speed of its arithmetic.
NumPy's comparisons are vectorised, so they run here on the tensors' own memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_ON_FLOATS = ("isnan", "isinf", "isfinite", "fmax", "fmin")


def quicker_form(name: str, dtype: np.dtype[Any]) -> Callable[..., object] | None:
    """The operation with `out=`, where torch's own is slow."""
    if name == "where" and dtype.kind != "c":
        return _where
    is_float = dtype in (np.float32, np.float64)
    if name in _COMPARISONS and (is_float or dtype.kind == "i" or dtype == np.uint8):
        return partial(_by_numpy, getattr(np, name))
    return partial(_by_numpy, getattr(np, name)) if is_float and name in _ON_FLOATS else None


def _by_numpy(ufunc: np.ufunc, *operands: Tensor, out: Tensor) -> None:
    ufunc(*[each.numpy() for each in operands], out=out.numpy())


def _where(condition: Tensor, a: Tensor, b: Tensor, out: Tensor) -> None:
    # A mask of missing values is often the same throughout a tile.
    count = np.count_nonzero(condition.numpy())
    if 0 < count < condition.numel():
        torch.where(condition, a, b, out=out)
    elif (chosen := a if count else b) is not out:
        out.copy_(chosen)
