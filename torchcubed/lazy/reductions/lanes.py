"""Sorting within one chunk, whether it is one of our arrays or, for other dtypes, NumPy's."""

import math
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed.array_api.sorting import host_order
from torchcubed.devices.driver import CPU
from torchcubed.devices.names import resolve_device
from torchcubed.lazy.aggregations.values import DType, is_inexact
from torchcubed.lazy.build import Lazy


def sorted_along(chunk: Any, axis: int, descending: bool = False) -> Any:
    if type(chunk) is array_api.Array:
        return array_api.sort(chunk, axis=axis, descending=descending)
    return np.flip(np.sort(chunk, axis), axis) if descending else np.sort(chunk, axis)


def order_along(chunk: Any, axis: int, descending: bool = False) -> Any:
    """It is stable."""
    if type(chunk) is array_api.Array:
        return array_api.argsort(chunk, axis=axis, descending=descending)
    return host_order(chunk, axis % chunk.ndim, descending)


def runs_on_cpu(x: Lazy) -> bool:
    return x.spec.device in ("cpu", "auto") and resolve_device(x.spec.device) == CPU


def sort_bytes(x: Lazy, *, with_order: bool = False) -> int:
    """What sorting holds for each element, beside its operand.

    A device sorts a canonical copy with 64-bit positions, and has a second buffer for both.
    """
    if runs_on_cpu(x) and not (is_inexact(x.dtype) and x.dtype.itemsize == 2):
        return 2 * x.dtype.itemsize + (32 if with_order else 0)
    return 4 * x.dtype.itemsize + 24


def last_value(dtype: DType, descending: bool) -> np.ndarray | None:
    """One that nothing sorts after, to pad with. Objects and strings of any length have none."""
    value: Any
    if dtype.kind in "iu":
        value = np.iinfo(dtype).min if descending else np.iinfo(dtype).max
    elif dtype.kind in "mM":
        return np.array(np.iinfo("int64").min + descending).view(dtype)
    elif dtype.kind in "SU":
        highest = b"\xff" * dtype.itemsize if dtype.kind == "S" else "\U0010ffff" * dtype.itemsize
        value = "" if descending else highest
    elif is_inexact(dtype):
        value = -math.inf if descending else math.nan
        value = complex(value, value) if dtype.kind == "c" else value
    elif dtype.kind == "b":
        value = not descending
    else:
        return None
    return np.array(value, dtype)


def padded(chunk: Any, length: int, value: Any, axis: int = 0) -> Any:
    """With `value` after its end, up to this length."""
    if chunk.shape[axis] == length:
        return chunk
    shape = [length - n if each == axis else n for each, n in enumerate(chunk.shape)]
    return np.concatenate([chunk, np.broadcast_to(np.asarray(value, chunk.dtype), shape)], axis)
