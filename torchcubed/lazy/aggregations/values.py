"""Small steps that work alike on torch's chunks and on NumPy's, which hold times and objects."""

import math
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed.devices.dtypes import bfloat16

DType = np.dtype[Any]


def is_inexact(dtype: DType) -> bool:
    return dtype.kind in "fc" or dtype == bfloat16


def widened(dtype: DType) -> DType:
    """Floats are added up in double precision, so that the order of the chunks hardly matters."""
    if not is_inexact(dtype):
        return dtype
    return np.dtype("float64") if dtype == bfloat16 else np.promote_types(dtype, "float64")


def cast(chunk: Any, dtype: DType) -> Any:
    chunk = chunk if hasattr(chunk, "astype") else np.asarray(chunk, object)
    return chunk if chunk.dtype == dtype else chunk.astype(dtype)


def is_nan(chunk: Any) -> Any:
    """NaT counts as NaN, and so does a NaN among objects."""
    return np.isnan(chunk) if type(chunk) is array_api.Array else chunk != chunk


def constant(value: Any, like: Any) -> Any:
    """A scalar in the dtype of a chunk, which `np.where` then does not promote."""
    return np.asarray(value, like.dtype)


def only(mask: Any, chunk: Any, otherwise: Any) -> Any:
    """The chunk where the mask is true. A mask of None is true everywhere."""
    return chunk if mask is None else np.where(mask, chunk, constant(otherwise, chunk))


def loser(ufunc: np.ufunc, dtype: DType) -> Any:
    """The value that never wins `np.maximum` or `np.minimum`. Strings and times have none."""
    least, most = -math.inf, math.inf
    if dtype.kind in "SUTmM":
        return None
    if dtype.kind == "b":
        least, most = False, True
    elif dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return most if ufunc is np.minimum else least
