"""Reading and writing parts of an array, and the indexing functions."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.array_api.array import (
    Array,
    device_of,
    edit,
    node_of,
    overwrite,
    shares_contents,
    view,
    wrap,
)
from torchcubed.array_api.data_types import casts_within_kind
from torchcubed.array_api.keys import INDEX, Selection, index_items, parse
from torchcubed.array_api.manipulation import reshape
from torchcubed.array_api.memory import copied
from torchcubed.array_api.operands import (
    NeedsNumpy,
    as_array,
    cast,
    check_broadcast,
    computed,
    is_lazy,
    numpy_fallback,
    on_numpy,
    operand,
    operand_as,
)
from torchcubed.array_api.rules.axes import lane_axis
from torchcubed.array_api.ufuncs import select
from torchcubed.array_api.views import Rearrange, Shape
from torchcubed.devices.buffers import host_array
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import from_numpy, to_numpy
from torchcubed.devices.transfers import move
from torchcubed.kernels import record
from torchcubed.kernels.node import Node

# NumPy copies a slice before it takes from it. A copy of this size stays in the cache.
_SLAB_BYTES = 1 << 19


def get_item(x: Array, key: Any) -> Array:
    return _selected(x, parse(index_items(key), x.shape))


def _selected(x: Array, selection: Selection) -> Array:
    part = view(x, selection.steps, selection.shape)
    if selection.is_view:
        return part
    if not selection.positions:
        return wrap(copied(node_of(part)))
    if 0 in selection.result_shape:
        return wrap(record.broadcast(_as_dtype(0, x), selection.result_shape))

    def gather(tensor: torch.Tensor, *positions: torch.Tensor) -> torch.Tensor:
        if len(positions) == 1 and _numpy_takes(tensor, selection.first, positions[0].numel()):
            taken = _taken(to_numpy(tensor, x.dtype), positions[0].reshape(-1), selection.first)
            return from_numpy(taken).reshape(selection.result_shape)
        # torch takes a 0-d position for an integer, and would give a view.
        key: Any = (*[slice(None)] * selection.first, *torch.atleast_1d(positions))
        return tensor[key].reshape(selection.result_shape)

    nodes = [node_of(part), *selection.positions]
    return wrap(computed("getitem", gather, nodes, x.dtype, computes=False))


def _numpy_takes(tensor: torch.Tensor, axis: int, count: int) -> bool:
    """Whether it needs no copy, or one of a few rows at a time from which much is then taken."""
    if not tensor.is_cpu or tensor.is_contiguous():
        return tensor.is_cpu
    has_small_rows = tensor.nbytes <= _SLAB_BYTES * len(tensor)
    return axis > 0 and has_small_rows and 4 * count >= tensor.shape[axis]


def _taken(values: np.ndarray, positions: torch.Tensor, axis: int) -> np.ndarray:
    """NumPy copies whole stretches, where torch works out the place of each element.

    The result is in reused memory, as fresh pages cost more than the copy.
    """
    shape = (*values.shape[:axis], len(positions), *values.shape[axis + 1 :])
    result, at = host_array(shape, values.dtype), positions.numpy()
    if values.flags.c_contiguous:
        return values.take(at, axis, result, "wrap")
    step = _SLAB_BYTES // values[0].nbytes
    for start in range(0, len(values), step):
        values[start : start + step].take(at, axis, result[start : start + step], "wrap")
    return result


def set_item(x: Array, key: Any, value: Any) -> None:
    items = index_items(key)
    node = _as_dtype(np.asarray(value) if is_lazy(value) else value, x)
    if _is_mask(items, x.shape) and math.prod(node.shape) == 1 and len(node.shape) <= 1:
        spread = (*range(len(items[0].shape)), *[None] * (x.ndim - len(items[0].shape)))
        mask = record.rearrange(items[0], spread)
        overwrite(x, select(mask, _fitted(node, ()), node_of(x)))
        return
    selection = parse(items, x.shape)
    part = view(x, selection.steps, selection.shape)
    node = _fitted(node, selection.result_shape if selection.positions else selection.shape)
    if shares_contents(x, value):
        node = copied(node)  # or the whole of x would be copied, to protect what the node reads
    if not selection.positions:
        overwrite(part, node)
    elif 0 not in selection.result_shape:
        values, *positions = (
            record.tensor_of(record.to_device(each, device_of(x)))
            for each in (node, *selection.positions)
        )
        last = None
        if values.ndim and selection.may_repeat:
            find = partial(_last_occurrences, selection.shape[selection.first :])
            last = record.run_now("argsort", find, selection.positions, computes=False)
        edit(part, lambda target: _scatter(target, selection, positions, values, last))


def copy_part(x: Array, region: tuple[slice, ...], source: Array, part: tuple[slice, ...]) -> None:
    """`x[region] = source[part]` for ascending slices, without the cost of parsing them."""
    node = node_of(source)
    if node.device != device_of(x) or node.dtype != x.dtype:
        x[region] = source[part]
    else:
        values = record.tensor_of(record.part_of(node, part))
        edit(x, lambda target: target[region].copy_(values))


def store_result(x: Array, result: Any, name: str) -> Array:
    """Write the result of the function `name` to `x`, as an operator in place or `out=` does."""
    if type(result) is not Array or not casts_within_kind(result.dtype, x.dtype):
        raise TypeError(
            f"Cannot cast {name!r} output from {result.dtype} to {x.dtype} "
            "with casting rule 'same_kind'"
        )
    check_broadcast(result.shape, x.shape)
    overwrite(x, cast(node_of(result), x.dtype))
    return x


def _as_dtype(value: Any, x: Array) -> Node:
    try:
        return operand_as(value, x.dtype, device_of(x))
    except NeedsNumpy as error:
        return node_of(on_numpy("setitem", str(error), np.asarray, (value, x.dtype), {}))


def _is_mask(items: list[Any], shape: Shape) -> bool:
    if len(items) != 1 or type(items[0]) is not Node:
        return False
    return items[0].dtype == bool and items[0].shape == shape[: len(items[0].shape)]


def _fitted(node: Node, shape: Shape) -> Node:
    """A value to assign, without the leading axes of length one that `shape` has no room for."""
    extra = len(node.shape) - len(shape)
    if extra > 0 and set(node.shape[:extra]) == {1}:
        node = Rearrange(tuple(range(extra, len(node.shape)))).read(node)
    if node.shape != shape:
        check_broadcast(node.shape, shape)
    return node


def _scatter(
    target: torch.Tensor,
    selection: Selection,
    positions: list[torch.Tensor],
    values: torch.Tensor,
    last: torch.Tensor | None,
) -> None:
    """Write the values to their positions: all of them, or those that `last` lists."""
    first, index_shape = selection.first, selection.index_shape
    before, after = selection.shape[:first], selection.shape[first + len(positions) :]
    positions = [each.expand(index_shape).reshape(-1) for each in positions]
    if values.ndim:
        values = values.expand(selection.result_shape).reshape(*before, -1, *after)
    if last is not None:
        last = move(last, target.device)
        positions, values = [p[last] for p in positions], values.index_select(first, last)
    key: Any = (*[slice(None)] * first, *positions)
    target[key] = values


def _last_occurrences(lengths: Shape, *positions: torch.Tensor) -> torch.Tensor | None:
    """The indices of the last write to each element, or None if no element is written twice.

    In `x[[0, 0]] = [1, 2]` NumPy keeps the last value, and torch may keep either.
    """
    flat = torch.zeros_like(positions[0])
    for each, length in zip(positions, lengths, strict=False):
        flat = flat * length + each % length
    flat = flat.reshape(-1)
    if (flat[:-1] < flat[1:]).all():
        return None
    ordered, order = torch.sort(flat, stable=True)
    differs = ordered[:-1] != ordered[1:]
    return None if differs.all() else torch.cat([order[:-1][differs], order[-1:]])


@numpy_fallback
def take(x: Any, indices: Any, /, *, axis: int | None = None) -> Array:
    x = as_array(x)
    if axis is None or not x.shape:
        x, axis = reshape(x, (-1,)), axis or 0
    axis = normalize_axis_index(axis, x.ndim)
    if isinstance(indices, int | np.integer):
        return wrap(node_of(x[(*[slice(None)] * axis, int(indices), ...)]))
    (node,) = index_items((indices,))
    return x[(*[slice(None)] * axis, cast(node, INDEX))]


@numpy_fallback
def take_along_axis(x: Any, indices: Any, /, *, axis: int | None = -1) -> Array:
    x, node = as_array(x), operand(indices, CPU)
    if axis is None:
        x, axis = reshape(x, (-1,)), 0
    axis = lane_axis(x.ndim, node, axis)
    grid = [torch.arange(n, device=device_of(x)) for n in x.shape]
    key = [
        record.leaf(each.reshape([-1] + [1] * (x.ndim - 1 - a)), INDEX)
        for a, each in enumerate(grid)
    ]
    key[axis] = node
    return _selected(x, parse(key, x.shape, valid_axes=set(range(x.ndim)) - {axis}))
