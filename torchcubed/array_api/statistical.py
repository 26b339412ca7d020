"""Statistical functions. All but the cumulative ones are recorded, so they fuse."""

import builtins
import math
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.array_api.array import Array, wrap
from torchcubed.array_api.elementwise import imag, real
from torchcubed.array_api.manipulation import reshape
from torchcubed.array_api.operands import (
    Axis,
    DType,
    axes_of,
    cast,
    computed,
    held_dtype,
    numpy_fallback,
    operand,
    scalar,
)
from torchcubed.array_api.reduce import finished, reduce, reduced_axes, total_dtype, working_dtype
from torchcubed.array_api.running import accumulated, goes_by_rows
from torchcubed.array_api.ufuncs import select, ufunc
from torchcubed.kernels import record
from torchcubed.kernels.node import Node
from torchcubed.kernels.operations import counting_operation


def _total(name: str, node: Node, axis: Axis, dtype: Any, keepdims: bool) -> Array:
    axes = reduced_axes(axis, node)
    return finished(reduce(name, cast(node, total_dtype(node.dtype, dtype)), axes), axes, keepdims)


@numpy_fallback
def sum(x: Any, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Array:
    return _total("add", operand(x), axis, dtype, keepdims)


@numpy_fallback
def prod(x: Any, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Array:
    return _total("multiply", operand(x), axis, dtype, keepdims)


@numpy_fallback
def max(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    node = operand(x)
    return _total("maximum", node, axis, node.dtype, keepdims)


@numpy_fallback
def min(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    node = operand(x)
    return _total("minimum", node, axis, node.dtype, keepdims)


@numpy_fallback
def mean(x: Any, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Array:
    node = operand(x)
    axes, dtype = axes_of(axis, len(node.shape)), _mean_dtype(node, dtype)
    return finished(cast(_average(cast(node, working_dtype(dtype)), axes), dtype), axes, keepdims)


@numpy_fallback
def var(
    x: Any,
    /,
    *,
    axis: Axis = None,
    correction: float = 0.0,
    dtype: Any = None,
    keepdims: bool = False,
) -> Array:
    node = operand(x)
    axes, asked = axes_of(axis, len(node.shape)), _mean_dtype(node, dtype)
    work = working_dtype(asked)
    deviation = wrap(ufunc("subtract", node, cast(_average(cast(node, work), axes), work)))
    squares = ufunc("square", real(deviation))
    if deviation.dtype.kind == "c":
        squares = ufunc("add", squares, ufunc("square", imag(deviation)))
        if dtype is None:
            work = asked = squares.dtype
    return finished(cast(_average(cast(squares, work), axes, correction), asked), axes, keepdims)


@numpy_fallback
def std(
    x: Any,
    /,
    *,
    axis: Axis = None,
    correction: float = 0.0,
    dtype: Any = None,
    keepdims: bool = False,
) -> Array:
    variance = var(x, axis=axis, correction=correction, dtype=dtype, keepdims=keepdims)
    return wrap(cast(ufunc("sqrt", variance), variance.dtype))


def _mean_dtype(node: Node, asked: Any) -> DType:
    if asked is not None:
        return held_dtype(asked)
    return np.dtype("float64") if node.dtype.kind in "biu" else node.dtype


def _average(node: Node, axes: tuple[int, ...], correction: float = 0) -> Node:
    count = builtins.max(math.prod(node.shape[axis] for axis in axes) - float(correction), 0.0)
    return ufunc("divide", reduce("add", node, axes), count)


@numpy_fallback
def nansum(x: Any, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Array:
    """Not in the standard. Cubed calls it, like the other reductions here that skip NaN."""
    return _total("add", _without_nan(operand(x), 0), axis, dtype, keepdims)


@numpy_fallback
def nanprod(x: Any, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Array:
    return _total("multiply", _without_nan(operand(x), 1), axis, dtype, keepdims)


@numpy_fallback
def nanmax(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return _nan_extreme("maximum", -math.inf, operand(x), axis, keepdims)


@numpy_fallback
def nanmin(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return _nan_extreme("minimum", math.inf, operand(x), axis, keepdims)


def count_numbers(node: Node, axes: tuple[int, ...]) -> Node:
    """How many values along `axes` are not NaN, as int64 and with those axes kept."""
    length = math.prod(node.shape[axis] for axis in axes)
    is_number = ufunc("equal", node, node)
    is_exact = node.dtype in ("float32", "float64") and length <= 2 ** np.finfo(node.dtype).nmant
    if is_exact and 0 not in node.shape:
        total = record.reduce(counting_operation(node.dtype), cast(is_number, node.dtype), axes)
    else:
        total = reduce(
            "add", cast(is_number, np.dtype("int32" if length < 1 << 31 else "int64")), axes
        )
    return cast(total, np.dtype("int64"))


def _without_nan(node: Node, value: complex) -> Node:
    if node.dtype.kind in "biu":
        return node
    return select(ufunc("isnan", node), scalar(value, node.dtype, node.device), node)


def _nan_extreme(name: str, loser: float, node: Node, axis: Axis, keepdims: bool) -> Array:
    axes = reduced_axes(axis, node)
    filler = complex(loser, loser) if node.dtype.kind == "c" else loser
    result = reduce(name, _without_nan(node, filler), axes)
    if node.dtype.kind not in "biu":
        all_nan = ufunc("equal", count_numbers(node, axes), 0)
        result = select(all_nan, scalar(math.nan, node.dtype, node.device), result)
    return finished(result, axes, keepdims)


@numpy_fallback
def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return _cumulative("cumsum", 0, operand(x), axis, dtype, include_initial)


@numpy_fallback
def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return _cumulative("cumprod", 1, operand(x), axis, dtype, include_initial)


def _cumulative(
    name: str, initial: int, node: Node, axis: int | None, dtype: Any, include_initial: bool
) -> Array:
    if not node.shape:
        node = operand(reshape(wrap(node), (1,)))
    if axis is None and len(node.shape) > 1:
        raise ValueError("For arrays which have more than one dimension `axis` is required.")
    axis, dtype = normalize_axis_index(axis or 0, len(node.shape)), total_dtype(node.dtype, dtype)
    work = np.dtype("int64") if dtype.kind == "b" else working_dtype(dtype)
    function = getattr(torch, name)
    node = cast(cast(node, dtype), work)
    if goes_by_rows(terms := wrap(node), axis):
        node = operand(accumulated(np.add if name == "cumsum" else np.multiply, terms, axis))
    else:
        node = computed(name, lambda t: function(t, axis, dtype=t.dtype), [node], work)
    node = cast(node, dtype)
    if include_initial:
        shape = (*node.shape[:axis], 1, *node.shape[axis + 1 :])
        first = record.broadcast(scalar(initial, dtype, node.device), shape)
        node = record.concat([first, node], axis)
    return wrap(node)
