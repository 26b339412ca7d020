"""Running sums and fills within each group."""

import math
from functools import partial
from typing import Any

import numpy as np

import torchcubed.lazy as lazy
from torchcubed import array_api
from torchcubed.array_api.grouping import gathered, members_by_length, running_maximum
from torchcubed.lazy.blockwise import blockwise
from torchcubed.lazy.build import (
    Block,
    Chunk,
    Lazy,
    Shape,
    Spans,
    chunk_ranges,
    chunk_shape,
    operation,
    task_memory,
)
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.fitting import with_whole_axes
from torchcubed.lazy.groups.members import indices_along
from torchcubed.lazy.operands import shrunk

SCANS = ("cumsum", "nancumsum", "ffill", "bfill")
# The bytes that a scan needs for each element, and for each label.
_SCRATCH, _LABEL = 48, 32


def scan_groups(name: str, x: Lazy, labels: np.ndarray, axis: int, dtype: np.dtype[Any]) -> Lazy:
    """One of `SCANS`, with a label from zero up for each position along the axis."""
    if name == "bfill":
        filled = scan_groups("ffill", lazy.flip(x, axis=axis), labels[::-1], axis, dtype)
        return lazy.flip(filled, axis=axis)
    if not x.size:
        return lazy.astype(x, dtype)
    cost = _SCRATCH + 4 * dtype.itemsize
    is_in_stretches = np.count_nonzero(np.diff(labels)) + 1 == len(np.unique(labels))
    if is_in_stretches:
        return _with_carries(name, x, labels, axis, dtype, cost)
    if len(labels) * (cost + _LABEL) <= task_memory(x):
        return _along_whole_axis(name, x, labels, axis, dtype, cost)
    order = np.argsort(labels, kind="stable")
    ordered = _with_carries(name, lazy.take(x, order, axis=axis), labels[order], axis, dtype, cost)
    return lazy.take(ordered, np.argsort(order), axis=axis)


def _along_whole_axis(
    name: str, x: Lazy, labels: np.ndarray, axis: int, dtype: np.dtype[Any], cost: int
) -> Lazy:
    label, names = f"groupby {name}", range(x.ndim)
    x = with_whole_axes(label, x, [axis], cost + _LABEL)
    scratch = _SCRATCH * math.prod(chunk_shape(x)) + _LABEL * len(labels)
    function = partial(_scanned, name, labels, axis, dtype)
    return blockwise(label, function, names, (x, names), dtype=dtype, extra_bytes=scratch)


def _with_carries(
    name: str, x: Lazy, labels: np.ndarray, axis: int, dtype: np.dtype[Any], cost: int
) -> Lazy:
    """Where each group is one stretch, only one of a chunk's groups can have begun before it."""
    x = rechunked(x, shrunk(chunk_shape(x), task_memory(x) // (cost + _LABEL)))
    chunks, axes = chunk_shape(x), list(range(x.ndim))
    starts, stops = chunk_ranges(len(labels), chunks[axis])
    if len(starts) == 1:
        return _along_whole_axis(name, x, labels, axis, dtype, cost)
    wide = dtype if name == "ffill" else _wide(dtype)
    options: dict[str, Any] = {
        "block_id": True,
        "extra_bytes": _SCRATCH * math.prod(chunks) + _LABEL * chunks[axis],
    }
    ends = operation(
        f"groupby {name}",
        partial(_end, name, labels, axis, chunks[axis], wide),
        Chunk(x, axes),
        shape=(*x.shape[:axis], len(starts), *x.shape[axis + 1 :]),
        chunks=(*chunks[:axis], 1, *chunks[axis + 1 :]),
        dtype=wide,
        **options,
    )
    carries = _along_whole_axis(name.removeprefix("nan"), ends, labels[stops - 1], axis, wide, cost)
    index = np.arange(len(starts))
    previous = Spans(axis, np.maximum(index - 1, 0), np.maximum(index, 1))
    return operation(
        f"groupby {name}",
        partial(_continued, name, labels, axis, chunks[axis], wide),
        Chunk(x, axes),
        Block(rechunked(carries, chunk_shape(ends)), [*axes[:axis], previous, *axes[axis + 1 :]]),
        shape=x.shape,
        chunks=chunks,
        dtype=dtype,
        **options,
    )


def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.promote_types(dtype, "float64") if dtype.kind in "fc" else dtype


def _end(
    name: str, labels: np.ndarray, axis: int, step: int, dtype: Any, chunk: Any, block_id: Shape
) -> Any:
    own = labels[block_id[axis] * step :][:step]
    stretch = np.moveaxis(chunk, axis, 0)[int(np.argmax(own == own[-1])) :]
    return np.moveaxis(_of_stack(name, dtype, stretch[None])[0, -1:], 0, axis).copy()


def _continued(
    name: str,
    labels: np.ndarray,
    axis: int,
    step: int,
    dtype: Any,
    chunk: Any,
    carry: Any,
    block_id: Shape,
) -> Any:
    start = block_id[axis] * step
    own = labels[start:][:step]
    result = _scanned(name, own, axis, dtype, chunk)
    if not start or labels[start - 1] != own[0]:
        return result
    goes_on = indices_along(axis, result) < np.count_nonzero(own == own[0])
    if name == "ffill":
        return np.where(goes_on & (result != result), carry, result)
    return np.where(goes_on, result + carry, result)


def _scanned(name: str, labels: np.ndarray, axis: int, dtype: np.dtype[Any], chunk: Any) -> Any:
    rows = np.moveaxis(chunk, axis, 0)
    result: Any = array_api.empty(rows.shape, dtype=dtype)
    for _, members in members_by_length(labels):
        result[members] = _of_stack(name, dtype, gathered(rows, members))
    return np.moveaxis(result, 0, axis)


def _of_stack(name: str, dtype: np.dtype[Any], stack: Any) -> Any:
    if name == "ffill":
        latest = running_maximum(np.where(stack == stack, indices_along(1, stack), 0), 1)
        return np.take_along_axis(stack, latest, 1)
    return getattr(np, name)(stack, axis=1, dtype=_wide(dtype)).astype(dtype)
