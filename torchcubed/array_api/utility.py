"""Utility functions."""

from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from torchcubed.array_api import statistical
from torchcubed.array_api.array import Array
from torchcubed.array_api.manipulation import broadcast_to, concat
from torchcubed.array_api.operands import Axis, as_array, numpy_fallback


@numpy_fallback
def all(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return statistical.prod(as_array(x), axis=axis, dtype=bool, keepdims=keepdims)


@numpy_fallback
def any(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return statistical.sum(as_array(x), axis=axis, dtype=bool, keepdims=keepdims)


@numpy_fallback
def diff(
    x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None
) -> Array:
    x = as_array(x)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if not x.shape:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = normalize_axis_index(axis, x.ndim)
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = [as_array(part) for part in (prepend, x, append) if part is not None]
    x = concat([part if part.shape else broadcast_to(part, edge) for part in parts], axis=axis)
    before = [slice(None)] * axis
    for _ in range(n):
        later, earlier = x[(*before, slice(1, None))], x[(*before, slice(-1))]
        x = later != earlier if x.dtype == bool else later - earlier
    return x
