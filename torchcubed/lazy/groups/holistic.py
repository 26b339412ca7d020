"""Grouped reductions that need all the members of a group at once, such as the median."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed._task import note_fallback
from torchcubed.array_api.array import Array, device_of
from torchcubed.array_api.grouping import gathered, members_by_length, running_maximum
from torchcubed.array_api.interop.fallback import on_host
from torchcubed.devices.driver import CPU
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.blockwise import blockwise
from torchcubed.lazy.build import Lazy, Picks, Shape, Stream, chunk_shape, operation
from torchcubed.lazy.fitting import ROOMY_RESULT, fit
from torchcubed.lazy.groups.layout import HostLabels, lay_out
from torchcubed.lazy.groups.members import indices_along
from torchcubed.plan.grid import Grid
from torchcubed.plan.reads import Table

# From (member, *lanes), each member's label and the number of groups, to (*extra, group, *lanes).
OfRows = Callable[[Any, np.ndarray, int], Any]

# Bytes for each member while it is sorted: its index, and its value in double precision.
_SORTING = 16


def of_whole_groups(
    label: str,
    x: Lazy,
    count: int,
    labels: Any,
    size: int,
    function: OfRows,
    dtype: np.dtype[Any],
    extra: Shape = (),
) -> Lazy:
    """Reduce the last `count` axes. The result has the axes (*extra, group, *lanes)."""
    itemsize, lanes = x.dtype.itemsize, x.ndim - count
    each_member = 4 * itemsize + _SORTING
    if not isinstance(labels, HostLabels):
        new_axes = {("extra", i): n for i, n in enumerate(extra)} | {"group": size}
        out, operands = [*new_axes, *range(lanes)], [(x, range(x.ndim)), (labels, range(x.ndim))]
        scratch = each_member + 24  # with its label, and its place in the order of labels
        chunks = fit(
            label,
            operands,
            [(out, dtype.itemsize)],
            whole=[*new_axes, *range(lanes, x.ndim)],
            new_axes=new_axes,
            scratch=scratch,
            largest=ROOMY_RESULT,
        )
        return blockwise(
            label,
            partial(_of_block, function, count, size),
            out,
            *operands,
            dtype=dtype,
            new_axes=new_axes,
            chunks=chunks,
            extra_bytes=scratch * math.prod(chunks[axis] for axis in range(x.ndim)),
        )
    each_member += math.ceil(32 / math.prod(chunk_shape(x)[:lanes]))
    members = int(labels.lengths(size).max()) * each_member
    held = members + 4 * math.prod(extra) * dtype.itemsize
    x, step, reads = lay_out(label, x, count, labels, size, 3 * itemsize + 1, held, may_store=True)
    chunks_of_x, first = chunk_shape(x), len(extra)
    axes = [Picks(first if len(each.starts) > 1 else None, each) for each in reads]
    return operation(
        label,
        partial(_of_stream, function, labels, chunks_of_x[lanes:], reads, size, step, first),
        Stream(x, [*range(first + 1, first + 1 + lanes), *axes]),
        shape=(*extra, size, *x.shape[:lanes]),
        chunks=(*extra, step, *chunks_of_x[:lanes]),
        dtype=dtype,
        block_id=True,
        extra_bytes=step * members * math.prod(chunks_of_x[:lanes])
        + itemsize * math.prod(chunks_of_x),
    )


def _rows(chunk: Any, count: int) -> Any:
    """The last `count` axes, laid flat, as the first."""
    lanes = chunk.shape[: chunk.ndim - count]
    return np.moveaxis(np.reshape(chunk, (*lanes, math.prod(chunk.shape[len(lanes) :]))), -1, 0)


def _of_stream(
    function: OfRows,
    labels: HostLabels,
    chunks: Shape,
    reads: list[Table],
    size: int,
    step: int,
    axis: int,
    stream: Iterator[Any],
    *,
    block_id: Shape,
) -> Any:
    index = block_id[axis]
    size = min(step, size - index * step)
    parts, own, grid = [], [], Grid.of(chunks, labels.shape)
    for coords in itertools.product(*(each.row(index % len(each.starts)) for each in reads)):
        local = labels.within(grid.region(coords)).reshape(-1).astype(np.int64) - index * step
        wanted = np.flatnonzero((local >= 0) & (local < size))
        parts.append(_rows(next(stream), len(chunks))[wanted])
        own.append(local[wanted])
    rows = np.concatenate(parts)
    del parts
    return function(rows, np.concatenate(own), size)


def _of_block(function: OfRows, count: int, size: int, block: Any, labels: Any) -> Any:
    """Lanes that have labels of their own join the members, each with groups of its own."""
    lanes = block.ndim - count
    varying = [axis for axis in range(lanes) if labels.shape[axis] > 1]
    own = [block.shape[axis] for axis in varying]
    if isinstance(labels, Array) and device_of(labels) != CPU:
        note_fallback("groupby", "lazy labels decide shapes here, so they were read on the CPU")
    labels = np.asarray(on_host(labels))
    labels = np.broadcast_to(labels, labels.shape[:lanes] + block.shape[lanes:])
    labels = labels.reshape(math.prod(own), -1)
    flat = np.where(labels < 0, -1, labels + size * np.arange(len(labels))[:, None]).reshape(-1)
    block = np.moveaxis(block, varying, list(range(lanes - len(varying), lanes)))
    result = function(_rows(block, count + len(varying)), flat, size * len(labels))
    first = result.ndim - (lanes - len(varying)) - 1
    result = np.reshape(result, (*result.shape[:first], *own, size, *result.shape[first + 1 :]))
    sources = list(range(first, first + len(varying)))
    return np.moveaxis(result, sources, [first + 1 + axis for axis in varying])


def by_stacks(statistic: Statistic, rows: Array, labels: np.ndarray, size: int) -> Array:
    """An `OfRows` for one of `FUNCTIONS`."""
    extra = np.shape(statistic.q)
    empty = statistic.scarce if statistic.min_count else statistic.empty
    result = array_api.full((*extra, size, *rows.shape[1:]), empty, dtype=statistic.dtype)
    for groups, members in members_by_length(labels):
        stack = gathered(rows, members)
        found = FUNCTIONS[statistic.name](statistic, stack).astype(statistic.dtype)
        if statistic.min_count:
            is_scarce = np.sum(stack == stack, axis=1) < statistic.min_count
            found = np.where(is_scarce, statistic.scarce, found)
        result[(*[slice(None)] * len(extra), groups)] = found
    return result


def _median(statistic: Statistic, stack: Any) -> Any:
    return (np.nanmedian if statistic.skips else np.median)(stack, axis=1)


def _quantile(statistic: Statistic, stack: Any) -> Any:
    quantile = np.nanquantile if statistic.skips else np.quantile
    return quantile(stack, np.asarray(statistic.q, np.float64), axis=1)


def _mode(statistic: Statistic, stack: Any) -> Any:
    """The least of the commonest values. NaN is a value like any other unless it is skipped."""
    ordered = np.sort(stack, axis=1)
    before = np.concatenate([ordered[:, :1], ordered[:, :-1]], axis=1)
    index = indices_along(1, ordered)
    repeats = (ordered == before) | (before != before)
    streak = index - running_maximum(np.where(repeats, 0, index), 1)
    if statistic.skips:
        streak = np.where(ordered == ordered, streak, -1)
    return np.take_along_axis(ordered, np.argmax(streak, axis=1, keepdims=True), 1)[:, 0]


FUNCTIONS = {"median": _median, "quantile": _quantile, "mode": _mode}
