"""Reductions and scans that are made of functions which the caller gives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from torchcubed.lazy.blockwise import blockwise, reduce
from torchcubed.lazy.build import (
    Block,
    Chunk,
    Lazy,
    Spans,
    chunk_shape,
    cuts_of,
    grid_of,
    operation,
)
from torchcubed.lazy.chunking import recut
from torchcubed.lazy.shapes.axes import expand_dims
from torchcubed.plan.declared import USERS
from torchcubed.plan.reduction import Reduction

Function = Callable[..., Any]


def reduction(
    arr: Lazy,
    func: Function,
    combine_func: Function | None = None,
    aggregate_func: Function | None = None,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
) -> Lazy:
    """Each function takes `axis` and `keepdims`, and gives an array of `dtype`, as in Dask."""
    axes = normalize_axis_tuple(range(arr.ndim) if axis is None else axis, arr.ndim)
    dtype = arr.dtype if dtype is None else dtype
    last = aggregate_func or combine_func or func
    steps = Reduction(
        partial(_reduced, func, axes),
        partial(_merged, combine_func or last, axes),
        partial(_merged, last, axes),
    )
    kept = [index for index in range(arr.ndim) if index not in axes]
    operand = (arr, range(arr.ndim))
    result = reduce("reduction", steps, kept, operand, state_dtype=dtype, dtype=dtype, traits=USERS)
    return expand_dims(result, axes) if keepdims else result


def _reduced(function: Function, axes: tuple[int, ...], chunk: Any) -> Any:
    return np.squeeze(function(chunk, axis=axes, keepdims=True), axes)


def _merged(function: Function, axes: tuple[int, ...], *states: Any) -> Any:
    joined = np.concatenate([np.expand_dims(state, axes) for state in states], axes[0])
    return _reduced(function, axes, joined)


def scan(
    func: Function,
    binop: Function,
    ident: Any,
    arr: Lazy,
    axis: int | None = None,
    dtype: Any = None,
    **dasks_options: Any,
) -> Lazy:
    """`func` scans each chunk, and `binop` joins on the last value of all the chunks before it."""
    if axis is None:
        arr, axis = arr.reshape(-1), 0
    axis, names = normalize_axis_index(axis, arr.ndim), range(arr.ndim)
    dtype = arr.dtype if dtype is None else dtype
    within = partial(func, axis=axis)
    scanned = blockwise("scan", within, names, (arr, names), dtype=dtype, traits=USERS)
    stops = grid_of(scanned).edges_along(axis)[1:]
    if len(stops) == 1:
        return scanned
    ends = np.take(scanned, stops - 1, axis=axis)
    carry = partial(_carries, binop, ident, axis)
    chunks = dict(enumerate(chunk_shape(arr))) | {axis: len(stops)}
    carries = blockwise(
        "scan", carry, names, (ends, names), dtype=dtype, chunks=chunks, traits=USERS
    )
    cuts = cuts_of(scanned)
    own = Spans(axis, np.arange(len(stops)), np.arange(len(stops)) + 1)
    return operation(
        "scan",
        binop,
        Block(
            recut(carries, [*cuts[:axis], len(stops), *cuts[axis + 1 :]]),
            [own if name == axis else name for name in names],
        ),
        Chunk(scanned, names),
        shape=arr.shape,
        chunks=cuts,
        by_edges=True,
        dtype=dtype,
        traits=USERS,
    )


def _carries(binop: Function, identity: Any, axis: int, ends: Any) -> Any:
    rows = np.split(ends, ends.shape[axis], axis)
    carries = [np.full_like(rows[0], identity)]
    for row in rows[:-1]:
        carries.append(binop(carries[-1], row))
    return np.concatenate(carries, axis)


def valid_end(end: str, x: Lazy, axis: Any, is_missing: Function) -> Lazy:
    """The "first" or the "last" value along an axis for which `is_missing` is false."""
    (axis,) = normalize_axis_tuple(axis, x.ndim)
    steps = Reduction(
        partial(_end_of_chunk, end, axis, is_missing), partial(_preferring, end, is_missing)
    )
    kept = [index for index in range(x.ndim) if index != axis]
    extra = 3 * int(np.prod(chunk_shape(x)))
    return reduce(end, steps, kept, (x, range(x.ndim)), state_dtype=x.dtype, extra_bytes=extra)


def _end_of_chunk(end: str, axis: int, is_missing: Function, chunk: Any) -> Any:
    is_valid = ~is_missing(chunk)
    index = np.argmax(is_valid if end == "first" else np.flip(is_valid, axis), axis, keepdims=True)
    index = index if end == "first" else chunk.shape[axis] - 1 - index
    return np.squeeze(np.take_along_axis(chunk, index, axis), axis)


def _preferring(end: str, is_missing: Function, earlier: Any, later: Any) -> Any:
    preferred, other = (earlier, later) if end == "first" else (later, earlier)
    return np.where(is_missing(preferred), other, preferred)
