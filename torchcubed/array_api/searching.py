"""Searching functions."""

import math
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.array_api import statistical
from torchcubed.array_api.array import Array, wrap
from torchcubed.array_api.counting import PIECE
from torchcubed.array_api.data_types import result_type
from torchcubed.array_api.keys import INDEX, true_positions
from torchcubed.array_api.manipulation import reshape
from torchcubed.array_api.operands import (
    Axis,
    DType,
    cast,
    common,
    computed,
    numpy_fallback,
    operand,
)
from torchcubed.array_api.reduce import finished, reduce
from torchcubed.array_api.running import is_plain
from torchcubed.array_api.sorting import comparable, sort_order
from torchcubed.array_api.ufuncs import select, ufunc
from torchcubed.devices.buffers import host_array
from torchcubed.devices.dtypes import to_numpy
from torchcubed.kernels.node import Node

# Comparing values with each entry of a table beats bisecting it up to about this length.
_LONGEST_COMPARED = 128
_BOOL = np.dtype(bool)


@numpy_fallback
def argmax(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    return _position_of("max", operand(x), axis, keepdims)


@numpy_fallback
def argmin(x: Any, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    return _position_of("min", operand(x), axis, keepdims)


def _position_of(extreme: str, node: Node, axis: int | None, keepdims: bool) -> Array:
    if axis is None or not node.shape:
        flat = _position_of(extreme, operand(reshape(node, (-1,))), axis or 0, False)
        return reshape(flat, (1,) * len(node.shape)) if keepdims else flat
    axis, name = normalize_axis_index(axis, len(node.shape)), f"arg{extreme}"
    if node.shape[axis] == 0:
        raise ValueError(f"attempt to get {name} of an empty sequence")
    if node.dtype.kind == "c":
        best = ufunc("equal", node, reduce(f"{extreme}imum", node, (axis,)))
        node, extreme = ufunc("logical_or", best, ufunc("isnan", node)), "max"
    # `torch.max(x, dim)` gives positions too, several times faster than `argmax` on the CPU.
    function, dtype = getattr(torch, extreme), node.dtype
    found = computed(name, lambda t: function(comparable(t, dtype), axis, True)[1], [node], INDEX)
    return finished(found, (axis,), keepdims)


@numpy_fallback
def count_nonzero(x: Any, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return statistical.sum(cast(operand(x), _BOOL), axis=axis, keepdims=keepdims)


@numpy_fallback
def nonzero(x: Any, /) -> tuple[Array, ...]:
    node = operand(x)
    if not node.shape:
        raise ValueError("Calling nonzero on 0d arrays is not allowed: reshape it to (1,) first")
    return tuple(map(wrap, true_positions(cast(node, _BOOL), computes=True)))


@numpy_fallback
def searchsorted(x1: Any, x2: Any, /, *, side: str = "left", sorter: Any = None) -> Array:
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right' (got {side!r})")
    table = wrap(operand(x1))
    if table.ndim != 1:
        raise ValueError(f"searchsorted needs a 1-D array to search, not shape {table.shape}")
    nodes = common(table if sorter is None else table[sorter], operand(x2))
    dtype, right = nodes[0].dtype, side == "right"
    search = _search_by_sorting if dtype.kind == "c" else _bisect
    is_short = table.size <= _LONGEST_COMPARED and math.prod(nodes[1].shape) >= PIECE
    if is_short and all(is_plain(wrap(node)) for node in nodes):
        search = _compare_with_each
    return wrap(computed("searchsorted", lambda a, v: search(a, v, dtype, right), nodes, INDEX))


def _bisect(table: torch.Tensor, values: torch.Tensor, dtype: DType, right: bool) -> torch.Tensor:
    table, values = (comparable(each, dtype).contiguous() for each in (table, values))
    if not table.is_floating_point():
        return torch.searchsorted(table, values, right=right)
    # torch's search goes astray when it meets a NaN, and those are sorted last.
    numbers = (~table.isnan()).long().sum()
    found = torch.searchsorted(torch.where(table.isnan(), math.inf, table), values, right=right)
    return torch.where(values.isnan(), len(table) if right else numbers, found.minimum(numbers))


def _compare_with_each(
    table: torch.Tensor, values: torch.Tensor, dtype: DType, right: bool
) -> torch.Tensor:
    """On the CPU. Bisection guesses half of its branches wrong, and these are vectorised."""
    entries, flat = to_numpy(table, dtype), to_numpy(values, dtype).reshape(-1)
    numbers, found = entries[entries == entries], host_array(flat.shape, INDEX)
    is_before = np.less if right else np.less_equal
    for start in range(0, len(flat), PIECE):
        piece = flat[start : start + PIECE]
        places, flags = np.full(len(piece), len(numbers), np.uint8), np.empty(len(piece), bool)
        for entry in numbers:
            places -= is_before(piece, entry, out=flags).view(np.uint8)
        if right and len(numbers) < len(entries):
            places[piece != piece] = len(entries)
        found[start : start + PIECE] = places
    return torch.from_numpy(found.reshape(values.shape))


def _search_by_sorting(
    table: torch.Tensor, values: torch.Tensor, dtype: DType, right: bool
) -> torch.Tensor:
    flat = values.reshape(-1)
    order = sort_order(torch.cat([table, flat] if right else [flat, table]), dtype, 0)
    from_table = order < len(table) if right else order >= len(flat)
    passed = from_table.long().cumsum(0)[order.argsort()]
    return (passed[len(table) :] if right else passed[: len(flat)]).reshape(values.shape)


@numpy_fallback
def where(condition: Any, x1: Any, x2: Any, /) -> Array:
    try:
        chosen, otherwise = common(x1, x2)
    except OverflowError:  # NumPy's `where` alone may wrap a Python integer that does not fit
        zero = np.zeros((), result_type(x1, x2))
        chosen, otherwise = common(
            *(np.where(1, x, zero) if type(x) is int else x for x in (x1, x2))
        )
    return wrap(select(operand(condition, chosen.device), chosen, otherwise), scalar=False)
