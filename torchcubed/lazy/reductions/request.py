"""What a row of the table of reductions is asked for, and what it answers with."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed import array_api
from torchcubed.devices.dtypes import bfloat16
from torchcubed.lazy.build import Shape
from torchcubed.plan.reduction import Reduction

DType = np.dtype[Any]


class Request(NamedTuple):
    """One call of a reduction. Its chunk functions take this first."""

    axes: tuple[int, ...]
    lengths: Shape  # of those axes
    steps: Shape  # the chunk lengths along them
    source: DType
    dtype: DType  # of the result
    skips_nan: bool = False
    is_masked: bool = False  # by `where=`, which is then the second operand
    initial: Any = None
    ddof: float = 0.0

    @property
    def size(self) -> int:
        """How many elements go into each element of the result."""
        return math.prod(self.lengths)

    @property
    def drops_nan(self) -> bool:
        """As in NumPy, NaT is skipped only by the least and the greatest."""
        return self.skips_nan and (is_inexact(self.source) or self.source.kind == "O")


class Recipe(NamedTuple):
    reduction: Reduction
    state_dtype: Any
    takes_block_id: bool = False


def bound(request: Request, *functions: Any) -> list[Any]:
    return [partial(function, request) for function in functions]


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
    """Of any dtype: NaT counts, and so does a NaN among objects."""
    return np.isnan(chunk) if type(chunk) is array_api.Array else chunk != chunk


def constant(value: Any, like: Any) -> Any:
    """A scalar in the dtype of a chunk, which `np.where` then does not promote."""
    return np.asarray(value, like.dtype)


def summed(chunk: Any, request: Request, dtype: DType, mask: Any, keepdims: bool = False) -> Any:
    """Every row spells its sums so, and those that share a pass then add each chunk up once."""
    if mask is not None:
        chunk = np.where(mask, chunk, constant(0, chunk))
    if request.drops_nan:
        return np.nansum(chunk, request.axes, dtype, keepdims=keepdims)
    typed = None if dtype.kind not in "biufc" else dtype
    return np.sum(chunk, request.axes, typed, keepdims=keepdims)
