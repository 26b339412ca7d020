"""Manipulation functions. Those that give views in NumPy give views here."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.array_api.array import Array, node_of, reshapes_as_view, view, wrap
from torchcubed.array_api.operands import (
    Axis,
    as_array,
    axes_of,
    cast,
    check_broadcast,
    computed,
    numpy_fallback,
    operand,
    promoted,
)
from torchcubed.array_api.rules.axes import (
    expanded_axes,
    joined_axis,
    moved_axes,
    permuted_axes,
    rolled_axes,
    squeezed_axes,
)
from torchcubed.array_api.views import Broadcast, Rearrange, Reshape, Shape
from torchcubed.kernels import record


def shape_from(value: Any) -> Shape:
    if isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0:
        return tuple(map(operator.index, value))
    return (operator.index(value),)


def _rearranged(x: Array, axes: Sequence[int | None]) -> Array:
    step = Rearrange(tuple(axes))
    unchanged = step.axes == tuple(range(x.ndim))
    return view(x, () if unchanged else (step,), step.shape_from(x.shape))


def broadcast_shapes(*shapes: Shape) -> Shape:
    return np.broadcast_shapes(*shapes)


@numpy_fallback
def broadcast_to(x: Any, /, shape: Shape) -> Array:
    x, shape = as_array(x), shape_from(shape)
    if any(n < 0 for n in shape):
        raise ValueError("all elements of broadcast shape must be non-negative")
    check_broadcast(x.shape, shape)
    return view(x, () if shape == x.shape else (Broadcast(shape),), shape)


@numpy_fallback
def broadcast_arrays(*arrays: Any) -> tuple[Array, ...]:
    converted = [as_array(x) for x in arrays]
    shape = np.broadcast_shapes(*(x.shape for x in converted))
    return tuple(broadcast_to(x, shape) for x in converted)


@numpy_fallback
def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> Array:
    nodes = [operand(x if axis is not None else reshape(x, (-1,))) for x in arrays]
    axis = joined_axis([node.shape for node in nodes], axis or 0)
    dtype = promoted(*{node.dtype for node in nodes})
    return wrap(record.concat([cast(node, dtype) for node in nodes], axis))


@numpy_fallback
def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> Array:
    converted = [as_array(x) for x in arrays]
    if len({x.shape for x in converted}) != 1:
        raise ValueError("need at least one array to stack, and all must have the same shape")
    return concat([expand_dims(x, axis) for x in converted], axis=axis)


@numpy_fallback
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Array, ...]:
    x = as_array(x)
    if not x.shape:
        raise ValueError("Input array must be at least 1-d.")
    return tuple(moveaxis(x, axis, 0))


@numpy_fallback
def expand_dims(x: Any, /, axis: int | Sequence[int] = 0) -> Array:
    x = as_array(x)
    return _rearranged(x, expanded_axes(x.ndim, axis))


@numpy_fallback
def squeeze(x: Any, /, axis: Axis = None) -> Array:
    x = as_array(x)
    return _rearranged(x, squeezed_axes(x.shape, axis))


@numpy_fallback
def permute_dims(x: Any, /, axes: Sequence[int]) -> Array:
    x = as_array(x)
    return _rearranged(x, permuted_axes(x.ndim, axes))


@numpy_fallback
def moveaxis(x: Any, source: int | Sequence[int], destination: int | Sequence[int], /) -> Array:
    x = as_array(x)
    return _rearranged(x, moved_axes(x.ndim, source, destination))


@numpy_fallback
def flip(x: Any, /, *, axis: Axis = None) -> Array:
    x = as_array(x)
    axes = axes_of(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if each in axes else 1) for each in range(x.ndim))]


@numpy_fallback
def reshape(x: Any, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Array:
    x = as_array(x)
    shape = _completed(shape_from(shape), x.size)
    if copy:
        x = wrap(node_of(x))
    long_axes = [axis for axis, n in enumerate(x.shape) if n != 1]
    if [x.shape[axis] for axis in long_axes] == [n for n in shape if n != 1]:
        old = iter(long_axes)
        return _rearranged(
            x, range(x.ndim) if shape == x.shape else [None if n == 1 else next(old) for n in shape]
        )
    if not reshapes_as_view(x, shape):
        if copy is False:
            raise ValueError("Unable to avoid creating a copy while reshaping.")
        x = wrap(node_of(x))
    return view(x, (Reshape(shape),), shape)


def _completed(shape: Shape, size: int) -> Shape:
    unknown, known = sum(n < 0 for n in shape), math.prod(n for n in shape if n >= 0)
    if unknown > 1:
        raise ValueError("can only specify one unknown dimension")
    if (not known or size % known) if unknown else known != size:
        raise ValueError(f"cannot reshape array of size {size} into shape {shape}")
    return tuple(n if n >= 0 else size // known for n in shape)


@numpy_fallback
def repeat(x: Any, repeats: Any, /, *, axis: int | None = None) -> Array:
    x = as_array(x)
    if axis is None or not x.shape:
        x, axis = reshape(x, (-1,)), axis or 0
    axis = normalize_axis_index(axis, x.ndim)
    counts = operand(repeats)
    if counts.dtype.kind not in "biu" and isinstance(repeats, Array | np.ndarray | torch.Tensor):
        raise TypeError(f"repeats must be integers, not {counts.dtype}")
    counts = cast(counts, np.dtype("int64"))
    check_broadcast(counts.shape, (x.shape[axis],))
    on_host = record.to_host(counts)
    if (on_host < 0).any():
        raise ValueError("repeats may not contain negative values")
    total = int(np.broadcast_to(on_host, x.shape[axis]).sum())

    def repeated(tensor: torch.Tensor, each: torch.Tensor) -> torch.Tensor:
        times = int(on_host.flat[0]) if on_host.size == 1 else each
        return tensor.repeat_interleave(times, axis, output_size=total)  # type: ignore[arg-type]

    return wrap(computed("repeat", repeated, [node_of(x), counts], x.dtype, computes=False))


@numpy_fallback
def roll(x: Any, /, shift: int | Sequence[int], *, axis: Axis = None) -> Array:
    x = as_array(x)
    if axis is None:
        return reshape(roll(reshape(x, (-1,)), shift, axis=0), x.shape)
    node, totals = node_of(x), rolled_axes(x.shape, np.array(shape_from(shift), object), axis)
    if not totals:
        return wrap(node)
    shifts, dims = list(totals.values()), list(totals)
    return wrap(computed("roll", lambda t: t.roll(shifts, dims), [node], x.dtype, computes=False))


@numpy_fallback
def tile(x: Any, repetitions: int | Sequence[int], /) -> Array:
    node, times = operand(x), shape_from(repetitions)
    if any(n < 0 for n in times):
        raise ValueError("negative dimensions are not allowed")
    return wrap(computed("tile", lambda t: t.tile(times), [node], node.dtype, computes=False))
