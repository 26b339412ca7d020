"""Sorting functions, and the order that searching and the set functions share with them.

On the CPU, NumPy sorts the tensor's memory: its vectorised sort is many times quicker than torch's.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.array_api.array import Array, node_of, wrap
from torchcubed.array_api.keys import INDEX
from torchcubed.array_api.manipulation import reshape
from torchcubed.array_api.operands import DType, computed, numpy_fallback, operand
from torchcubed.array_api.order_keys import order_keys
from torchcubed.devices.buffers import host_array
from torchcubed.devices.driver import CPU
from torchcubed.devices.dtypes import from_numpy, to_numpy
from torchcubed.kernels import record
from torchcubed.kernels.node import Node
from torchcubed.kernels.operations.families import families
from torchcubed.kernels.operations.integers import flip_order

# Lanes are copied and sorted this many bytes at a time, so that they stay in the cache in between.
_CACHED_BYTES = 1 << 18
# NumPy's sort spends most of its time on a lane of up to this length in being called for it.
_LONGEST_NETWORK, _NETWORK_BYTES = 32, 4 << 20
_CACHE_LINE = 64
_DOUBLE = np.dtype("float64")


def comparable(tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
    """A tensor that torch orders as NumPy orders these real values."""
    if "unsigned" in families(dtype):
        return flip_order(tensor)
    return tensor.to(torch.uint8) if dtype.kind == "b" else tensor


def sort_order(
    tensor: torch.Tensor, dtype: DType, axis: int, descending: bool = False
) -> torch.Tensor:
    """A stable `argsort` of a storage tensor. NaN is larger than any number."""
    if _numpy_sorts(tensor, dtype):
        return torch.from_numpy(host_order(to_numpy(tensor, dtype), axis, descending))
    if dtype.kind != "c":
        return _torch_order(comparable(tensor, dtype), axis, descending)
    order = _torch_order(tensor.imag, axis, descending)
    for key in (tensor.real, 2 * tensor.real.isnan() + tensor.imag.isnan()):
        order = order.gather(axis, _torch_order(key.gather(axis, order), axis, descending))
    return order


def sorted_tensor(
    tensor: torch.Tensor, dtype: DType, axis: int, descending: bool = False
) -> torch.Tensor:
    if not _numpy_sorts(tensor, dtype):
        return tensor.gather(axis, sort_order(tensor, dtype, axis, descending))
    ordered = from_numpy(_host_sorted(to_numpy(tensor, dtype), axis))
    return ordered.flip(axis) if descending else ordered


def host_order(values: np.ndarray, axis: int, descending: bool) -> np.ndarray:
    """A stable `argsort` of a NumPy array, in either direction."""
    length = values.shape[axis]
    if values.dtype.kind in "iuf" and values.itemsize == 4 and length <= 1 << 32:
        # NumPy's stable sort is not vectorised. A key with its position below it has no equals.
        with np.errstate(invalid="ignore"):
            keys = order_keys(values + 0)  # -0.0 becomes 0.0
        packed = (~keys if descending else keys).astype(np.int64, order="C")
        packed <<= 32
        packed |= np.arange(length).reshape(-1, *[1] * (values.ndim - 1 - axis))
        packed.sort(axis)
        packed &= (1 << 32) - 1
        return packed
    if not descending:
        return np.argsort(values, axis, kind="stable")
    return length - 1 - np.flip(np.argsort(np.flip(values, axis), axis, kind="stable"), axis)


def _numpy_sorts(tensor: torch.Tensor, dtype: DType) -> bool:
    return tensor.device == CPU and tensor.numel() > 0 and "half" not in families(dtype)


def _host_sorted(values: np.ndarray, axis: int) -> np.ndarray:
    ordered = host_array(values.shape, values.dtype)
    length, outer = values.shape[axis], values.shape[:axis]
    is_short = length * values.itemsize <= _CACHED_BYTES
    has_wide_rows = values.flags.c_contiguous and values.nbytes >= _CACHED_BYTES * math.prod(outer)
    if is_short and axis == values.ndim - 1:
        sources, targets = (x.reshape(-1, length) for x in (values, ordered))
    elif is_short and has_wide_rows:
        sources, targets = (x.reshape(*outer, length, -1).mT for x in (values, ordered))
    else:
        ordered[...] = values
        ordered.sort(axis, _kind_of_sort(values))
        return ordered
    for index in np.ndindex(sources.shape[:-2]):
        for start, part, staged in _sorted_parts(sources[index]):
            if staged is not None:
                staged[...] = part
            targets[index][start : start + len(part)] = part if staged is None else staged
    return ordered


def _kind_of_sort(values: np.ndarray) -> Any:
    return "stable" if values.itemsize == 1 else None  # a counting sort


def _sorted_parts(lanes: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
    """A few sorted lanes at a time, after their first's index. Each takes the last one's memory.

    Lanes that lie side by side are transposed through a copy, which is given too.
    """
    length, step = lanes.shape[1], min(len(lanes), max(1, _CACHED_BYTES // lanes[0].nbytes))
    scratch = np.empty((step, length), lanes.dtype)
    copies = _spread_rows(length, step, lanes.dtype).T if _lie_side_by_side(lanes) else None
    for start in range(0, len(lanes), step):
        part, source = scratch[: len(lanes) - start], lanes[start : start + step]
        if (staged := None if copies is None else copies[: len(part)]) is not None:
            staged[...] = source
        part[...] = source if staged is None else staged
        part.sort(-1, _kind_of_sort(part))
        yield start, part, staged


def values_at_ranks(rows: Array, table: np.ndarray, skips_nan: bool) -> tuple[Array, Array]:
    """Of each lane along the last axis on the CPU: its values at the ranks `table[n]`, and `n`.

    `n` counts the values that are not NaN. Unless NaN is skipped, a lane that has one counts none.
    A few lanes are sorted at a time and read while they are in the cache, so none is written out.
    """
    *outer, length = rows.shape

    def pick(tensor: torch.Tensor) -> list[torch.Tensor]:
        lanes = to_numpy(tensor, rows.dtype).reshape(-1, length)
        is_short = length <= _LONGEST_NETWORK and _lie_side_by_side(lanes)
        # NumPy is slow along a short last axis, so the ranks come first.
        ranks, values = table.T.copy(), np.empty((table.shape[1], len(lanes)), rows.dtype)
        numbers, start = np.empty(len(lanes), INDEX), 0
        for each in (_sorted_side_by_side if is_short else _sorted_in_turn)(lanes):
            part = slice(start, start := start + len(each.starts))
            numbers[part] = each.numbers if skips_nan else length * (each.numbers == length)
            values[:, part] = each.values.take(
                each.places[ranks].take(numbers[part], 1) + each.starts
            )
        return [from_numpy(each.reshape(*outer, -1)) for each in (values.T, numbers)]

    values, numbers = record.run_now("sort", pick, [node_of(rows)])
    return wrap(record.leaf(values, rows.dtype)), wrap(record.leaf(numbers, INDEX))


def mean_ranks(rows: Array) -> Array:
    """Each value's rank along the last axis on the CPU, from one up. NaN has none.

    Equal values share the mean of their ranks. A few lanes are ranked at a time, in the cache.
    """

    def rank(tensor: torch.Tensor) -> torch.Tensor:
        lanes = to_numpy(tensor, rows.dtype).reshape(-1, length := rows.shape[-1])
        ranks = host_array(lanes.shape, _DOUBLE)
        step = min(len(lanes), max(1, _CACHED_BYTES // (_DOUBLE.itemsize * length)))
        plain = np.tile(np.arange(1.0, length + 1), step)
        for start in range(0, len(lanes), step):
            part = np.ascontiguousarray(lanes[start : start + step])
            order = host_order(part, 1, False) if part.itemsize == 4 else part.argsort(1)
            order += np.arange(0, part.size, length)[:, None]
            places = order.ravel()
            found = _shared_among_equals(part.take(places), plain[: part.size], length)
            ranks[start : start + step].ravel()[places] = found
        return from_numpy(ranks.reshape(rows.shape))

    return wrap(computed("rank", rank, [node_of(rows)], _DOUBLE))


def _shared_among_equals(values: np.ndarray, ranks: np.ndarray, length: int) -> np.ndarray:
    """`values` are sorted lanes of this length, laid end to end."""
    is_first = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_first[1:])
    is_first[::length] = True
    ranks, tied = ranks.copy(), np.flatnonzero(~is_first)
    if len(tied):  # each stretch of these follows the first of its equals
        starts = np.flatnonzero(np.diff(tied, prepend=-1) > 1)
        firsts, counts = tied[starts] - 1, np.diff(starts, append=len(tied))
        ranks[firsts] += counts / 2
        ranks[tied] = ranks[firsts].repeat(counts)
    ranks[values != values] = np.nan
    return ranks


class _Sorted(NamedTuple):
    """Some lanes with NaN last. Lane `i` has its rank `r` at `values[starts[i] + places[r]]`."""

    values: np.ndarray
    starts: np.ndarray
    places: np.ndarray
    numbers: Any  # how many of each lane's values are not NaN


def _sorted_in_turn(lanes: np.ndarray) -> Iterator[_Sorted]:
    length = lanes.shape[1]
    for _, part, staged in _sorted_parts(lanes):
        if not (has_nan := part[:, -1] != part[:, -1]).any():
            numbers: Any = length
        elif staged is not None and length < 256:  # which a byte can count
            numbers = _count_numbers(staged.T)
        else:
            numbers = np.where(has_nan, np.isnan(part).argmax(-1), length)
        yield _Sorted(part, np.arange(0, part.size, length), np.arange(length), numbers)


def _sorted_side_by_side(lanes: np.ndarray) -> Iterator[_Sorted]:
    """By a sorting network, whose every exchange is two vectorised calls on many lanes."""
    length, step = lanes.shape[1], min(len(lanes), _NETWORK_BYTES // lanes[0].nbytes)
    scratch, starts = host_array((length + 1, step), lanes.dtype), np.arange(step)
    for start in range(0, len(lanes), step):
        part = scratch[:, : len(lanes) - start]
        part[:length] = lanes[start : start + step].T
        numbers = _count_numbers(part[:length])
        rows, (*held_in, spare) = list(part), range(length + 1)
        for low, high in _exchanges(length):
            a, b = rows[held_in[low]], rows[held_in[high]]
            np.fmin(a, b, out=rows[spare])  # which passes over NaN, where `maximum` keeps it
            np.maximum(a, b, out=b)
            held_in[low], spare = spare, held_in[low]
        yield _Sorted(scratch, starts[: part.shape[1]], np.array(held_in) * step, numbers)


def _lie_side_by_side(lanes: np.ndarray) -> bool:
    """A lane that fills the cache alone gains nothing from its neighbours."""
    return lanes.strides[0] == lanes.itemsize and lanes.shape[1] * _CACHE_LINE <= _CACHED_BYTES


def _spread_rows(count: int, length: int, dtype: DType) -> np.ndarray:
    """Rows that begin an odd number of cache lines apart, so that a column stays in the cache.

    A column of maps of 256 by 256 falls into one set of it, and is five times as slow to copy.
    """
    lines = -(-length * dtype.itemsize // _CACHE_LINE) | 1
    return np.empty((count, lines * _CACHE_LINE // dtype.itemsize), dtype)[:, :length]


def _count_numbers(rows: np.ndarray) -> np.ndarray:
    return np.add.reduce((rows == rows).view(np.uint8), 0, np.uint8)


@cache
def _exchanges(length: int) -> list[tuple[int, int]]:
    """The pairs that Batcher's odd-even merge sort compares, in order."""
    pairs = []
    for merged in (1 << power for power in range((length - 1).bit_length())):
        for gap in (merged >> shift for shift in range(merged.bit_length())):
            pairs += [
                (low, low + gap)
                for low in range(gap % merged, length - gap)
                if (low - gap % merged) // gap % 2 == 0
                and low // (2 * merged) == (low + gap) // (2 * merged)
            ]
    return pairs


def _torch_order(keys: torch.Tensor, axis: int, descending: bool) -> torch.Tensor:
    if keys.is_floating_point():
        # CUDA's radix sort goes by the bits, and so puts a NaN whose sign bit is set first.
        keys = torch.where(keys.isnan(), math.nan, keys.masked_fill(keys == 0, 0))
    return keys.argsort(dim=axis, descending=descending, stable=True)


def _along(x: Any, axis: int | None) -> tuple[Node, int]:
    node = operand(x if axis is not None else reshape(x, (-1,)))
    return node, normalize_axis_index(axis or 0, len(node.shape))


@numpy_fallback
def argsort(
    x: Any, /, *, axis: int | None = -1, descending: bool = False, stable: bool = True
) -> Array:
    node, dim = _along(x, axis)
    return wrap(
        computed("argsort", lambda t: sort_order(t, node.dtype, dim, descending), [node], INDEX)
    )


@numpy_fallback
def sort(
    x: Any, /, *, axis: int | None = -1, descending: bool = False, stable: bool = True
) -> Array:
    node, dim = _along(x, axis)
    return wrap(
        computed(
            "sort", lambda t: sorted_tensor(t, node.dtype, dim, descending), [node], node.dtype
        )
    )
