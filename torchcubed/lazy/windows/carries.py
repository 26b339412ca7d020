"""The scan: each chunk runs a fold along its own length, from the state of the chunks before it.

Those states form a tree. Level zero holds, for each chunk, the total from the first of its run of
`_RUN` chunks up to it. The next level does the same with whole runs, and so on. So a chunk's carry
is one row from each level, and no task holds more of the axis than its own chunk.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.compat.functions import unchanged
from torchcubed.lazy.blockwise import aligned
from torchcubed.lazy.build import Along, Chunk, Lazy, Picks, Stream, operation, task_memory
from torchcubed.lazy.operands import shrunk
from torchcubed.lazy.windows.folds import Fold, State, joined, part_of, shape_of
from torchcubed.plan.reads import Table
from torchcubed.plan.reduction import Reduction

_RUN = 8
# Rows of at least this many elements are merged one after another, in a single pass.
_WIDE_ROW = 1 << 14


def scan(
    label: str, fold: Fold, *arrays: Any, axis: int, dtype: Any, backward: bool = False
) -> Lazy:
    """The fold of every prefix along `axis`, or of every suffix, of arrays that broadcast."""
    ndim = max(x.ndim for x in arrays)
    named = [(x, range(ndim - x.ndim, ndim)) for x in arrays]
    ((first, _), *_), lengths, steps = aligned(named)
    state_bytes = fold.dtype.itemsize
    work_bytes = (1 if fold.ufunc in (np.add, np.multiply) else 3) * state_bytes
    cost = work_bytes + 3 * sum(
        np.dtype(each).itemsize for each in (dtype, *(x.dtype for x in arrays))
    )
    # A carry and its reading take a few rows of states, which count when chunks are short.
    cost += -(-8 * state_bytes // steps[axis])
    room = task_memory(first) // cost
    chunks = shrunk(shrunk([steps[a] for a in range(ndim)], room, keep=[axis]), room)
    lazies: list[Any] = aligned(named, dict(enumerate(chunks)))[0]
    shape = tuple(lengths[a] for a in range(ndim))
    count = -(-shape[axis] // chunks[axis]) if math.prod(shape) else 1
    order = np.arange(count)[:: -1 if backward else 1]
    elements, row_bytes = math.prod(chunks), math.prod(chunks) // chunks[axis] * state_bytes

    def axes(chosen: Along) -> list[Along]:
        return _with(range(ndim), axis, chosen)

    def rows(function: Any, length: int, *operands: Chunk, **options: Any) -> Lazy:
        like: Any = {
            "shape": tuple(_with(shape, axis, length)),
            "chunks": tuple(_with(chunks, axis, 1)),
        }
        return operation(label, function, *operands, dtype=fold.dtype, **like, **options)

    carries: list[Stream] = []
    if count > 1:
        picks = Picks(axis, order[:-1, None]) if backward else axis
        operands = [
            Chunk(
                x,
                [picks if a == axis and n > 1 else a for a, n in zip(names, x.shape, strict=True)],
            )
            for x, names in lazies
        ]
        total = partial(_chunk_total, fold, axis, backward)
        level = rows(total, count - 1, *operands, extra_bytes=elements * work_bytes)
        members, before = np.arange(count - 1), order
        while len(members):
            ends = np.arange(len(members))
            loop = Picks(axis, Table(ends - ends % _RUN, ends + 1, members))
            running = Reduction(unchanged, fold.merge)
            level = rows(
                running, len(ends), Chunk(level, axes(-1)), loops=[loop], extra_bytes=row_bytes
            )
            used = before % _RUN > 0
            carry = Picks(axis, Table.of_ranges((before - 1) * used, before * used))
            carries.insert(0, Stream(level, axes(carry)))
            members, before = ends[_RUN - 1 :: _RUN], before // _RUN
    return operation(
        label,
        partial(_scan_chunk, fold, axis, backward, len(arrays)),
        *(Chunk(x, list(names)) for x, names in lazies),
        *carries,
        shape=shape,
        chunks=chunks,
        dtype=dtype,
        extra_bytes=elements * work_bytes,
    )


def _with(items: Sequence[Any], axis: int, item: Any) -> list[Any]:
    return [item if each == axis else old for each, old in enumerate(items)]


def _lifted(fold: Fold, axis: int, backward: bool, chunks: Sequence[Any]) -> State:
    if len(chunks) > 1:
        chunks = np.broadcast_arrays(*chunks)
    return fold.lift(*(np.flip(x, axis) if backward else x for x in chunks))


def _chunk_total(fold: Fold, axis: int, backward: bool, *chunks: Any) -> State:
    state = _lifted(fold, axis, backward, chunks)
    if fold.ufunc is not None and all(each.dtype.kind in "biufc" for each in state.values()):
        return {
            name: fold.ufunc.reduce(each, axis, keepdims=True).astype(each.dtype, copy=False)
            for name, each in state.items()
        }
    leftovers: list[State] = []
    while (length := shape_of(state)[axis]) > 1:
        if length % 2:
            leftovers.insert(0, part_of(state, axis, -1, None))
        state = fold.merge(part_of(state, axis, 0, length - 1, 2), part_of(state, axis, 1, None, 2))
    return functools.reduce(fold.merge, leftovers, state)


def _scan_chunk(fold: Fold, axis: int, backward: bool, count: int, *operands: Any) -> Any:
    state = _lifted(fold, axis, backward, operands[:count])
    carry = None
    for level in operands[count:]:
        for row in level:
            carry = row if carry is None else fold.merge(carry, row)
    shape = shape_of(state)
    if math.prod(shape[axis + 1 :]) >= _WIDE_ROW and shape[axis]:
        state = joined(list(_row_by_row(fold, state, axis, carry)), axis)
    elif math.prod(shape):
        state = _running(fold, state, axis)
        state = state if carry is None else fold.merge(carry, state)
    if fold.finish is None:
        return {name: np.flip(each, axis) for name, each in state.items()} if backward else state
    return np.flip(fold.finish(state), axis) if backward else fold.finish(state)


def _row_by_row(fold: Fold, state: State, axis: int, carry: State | None) -> Iterator[State]:
    for index in range(shape_of(state)[axis]):
        row = part_of(state, axis, index, index + 1)
        carry = row if carry is None else fold.merge(carry, row)
        yield carry


def _running(fold: Fold, state: State, axis: int) -> State:
    if fold.ufunc in (np.add, np.multiply):
        running: Any = np.cumsum if fold.ufunc is np.add else np.cumprod
        return {
            name: running(each, axis, None if each.dtype.kind == "m" else each.dtype)
            for name, each in state.items()
        }
    distance = 1
    while distance < shape_of(state)[axis]:
        later = fold.merge(part_of(state, axis, 0, -distance), part_of(state, axis, distance, None))
        state = joined([part_of(state, axis, 0, distance), later], axis)
        distance *= 2
    return state
