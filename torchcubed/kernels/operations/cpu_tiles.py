"""Quicker forms of a few eager operations, for the CPU's tiles.

torch makes and reads booleans one element at a time, at a seventh of the speed of its arithmetic.
NumPy's comparisons and complex magnitudes are vectorised, so they run on the tensors' own memory.
So do the exact operations for which torch needs several calls to give NumPy's answers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_ON_REALS = (*COMPARISONS, "floor_divide", "fmod", "remainder", "left_shift", "right_shift")
_ON_FLOATS = ("isnan", "isinf", "isfinite", "fmax", "fmin", "heaviside")
# NumPy copies under a mask by whole stretches, which pays if a sample's are this long on average.
_SAMPLE, _LONG_STRETCH = 4096, 32
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def quicker_form(name: str, dtype: np.dtype[Any]) -> Callable[..., object] | None:
    """The operation with `out=`, where torch's own is slow."""
    if name == "where" and dtype.kind != "c":
        return _where
    is_float = dtype in (np.float32, np.float64)
    is_quicker = (
        (name in _ON_REALS and (is_float or dtype.kind in "iu"))
        or (name in _ON_FLOATS and is_float)
        or (name == "absolute" and dtype.kind == "c")
    )
    return partial(_by_numpy, getattr(np, name), dtype) if is_quicker else None


def is_quicker_form(function: object) -> bool:
    return getattr(function, "func", function) in (_by_numpy, _where)


def _by_numpy(ufunc: np.ufunc, dtype: np.dtype[Any], *operands: Tensor, out: Tensor) -> None:
    target = out.numpy()
    target = target.view(dtype) if target.dtype.kind == "i" else target  # it may hold unsigned ones
    with np.errstate(all="ignore"):
        ufunc(*[each.numpy().view(dtype) for each in operands], out=target)


def _where(condition: Tensor, a: Tensor, b: Tensor, out: Tensor) -> None:
    """torch branches at each element, which is slow, and five times so if the mask is irregular."""
    # A mask of missing values is often the same throughout a tile.
    count = np.count_nonzero(mask := condition.numpy())
    if not 0 < count < mask.size:
        if (chosen := a if count else b) is not out:
            out.copy_(chosen)
        return
    a, b, out = (each.view(_BITS[out.itemsize]) for each in (a, b, out))
    sample, address = mask.reshape(-1)[:_SAMPLE], out.data_ptr()
    is_regular = np.count_nonzero(sample[1:] != sample[:-1]) * _LONG_STRETCH < sample.size
    if not is_regular or condition.data_ptr() == address:
        changes = np.bitwise_xor(a.numpy(), b.numpy(), np.empty_like(target := out.numpy()))
        np.bitwise_xor(np.multiply(changes, mask, changes), b.numpy(), target)
        return
    if a.data_ptr() == address:
        a, mask = b, ~mask
    elif b.data_ptr() != address:
        out.copy_(b)
    np.copyto(out.numpy(), a.numpy(), where=mask)
