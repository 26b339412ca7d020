"""Integers that sort as real values do, with NaN and NaT last. For our arrays and NumPy's."""

from typing import Any

import numpy as np

DType = np.dtype[Any]


def key_dtype(dtype: DType) -> DType:
    return np.dtype("int64" if dtype.itemsize > 4 else "int32")


def key_range(dtype: DType) -> tuple[int, int]:
    """The lowest key of a dtype, and how many bits above it the others take."""
    if dtype.kind in "biu" and dtype.itemsize < 4:
        return (int(np.iinfo(dtype).min) if dtype.kind == "i" else 0), 8 * dtype.itemsize
    limits = np.iinfo(key_dtype(dtype))
    return int(limits.min), limits.bits


def order_keys(values: Any) -> Any:
    dtype = values.dtype
    keys, limits = key_dtype(dtype), np.iinfo(key_dtype(dtype))
    if dtype.kind in "mM":
        return np.subtract(values.view(keys), 1)  # NaT is the lowest integer, and wraps around
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return values.view(keys) ^ limits.min
    if dtype.kind in "biu":
        return values.astype(keys)
    wide = values.astype(f"float{limits.bits}", copy=False)
    return np.where(np.isnan(wide), limits.max, _mirrored(wide.view(keys)))


def values_of_keys(keys: Any, dtype: DType) -> Any:
    limits = np.iinfo(keys.dtype)
    if dtype.kind in "mM":
        return np.asarray(keys + 1).view(dtype)
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return (keys ^ limits.min).view(dtype)
    if dtype.kind in "biu":
        return keys.astype(dtype)
    return _mirrored(keys).view(f"float{limits.bits}").astype(dtype)


def _mirrored(bits: Any) -> Any:
    """The bits of negative floats grow with their magnitude, so those are turned around."""
    limits = np.iinfo(bits.dtype)
    return bits ^ ((bits >> (limits.bits - 1)) & limits.max)
