"""Running a fold along an axis: each chunk goes on from the state of the chunks before it."""

import functools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.rules.keys import along
from torchcubed.array_api.running import goes_by_rows, is_plain
from torchcubed.compat.functions import unchanged
from torchcubed.lazy.aggregations.folds import Fold, State, accumulated_fields
from torchcubed.lazy.blockwise import unified
from torchcubed.lazy.build import Chunk, Lazy, fitted_grid
from torchcubed.lazy.fitting import fit
from torchcubed.lazy.separable import separable
from torchcubed.lazy.windows.states import joined, part_of, settled, shape_of
from torchcubed.plan.reduction import Reduction
from torchcubed.plan.scan import Scan

# Rows of at least this many elements are merged one after another, in a single pass.
WIDE_ROW = 1 << 14
# The rows of states that a carry, the next one and a checkpoint take, as they are read and written.
_CARRIED_ROWS = 8
# Over this many rows, of at least this many elements, pairing takes fewer passes than doubling.
_FEW_ROWS, _SHORTEST_STRETCH = 8, 16


def scan(
    label: str, fold: Fold, *arrays: Any, axis: int, dtype: Any, backward: bool = False
) -> Lazy:
    """The fold of every prefix along `axis`, or of every suffix, of arrays that broadcast."""
    ndim = max(x.ndim for x in arrays)
    named = [(x, range(ndim - x.ndim, ndim)) for x in arrays]
    state_bytes, axes = fold.dtype.itemsize, range(ndim)
    work_bytes = (1 if fold.ufunc in (np.add, np.multiply) else 3) * state_bytes
    steps = fit(
        label,
        named,
        [(axes, np.dtype(dtype).itemsize)],
        work=[(axes, work_bytes)],
        held=[([a for a in axes if a != axis], _CARRIED_ROWS * state_bytes)],
        along=[axis],
        direction=-1 if backward else 1,
    )
    lazies, lengths, cuts = unified(named, steps)
    chunks = tuple(steps[a] for a in axes)
    shape = tuple(lengths[a] for a in range(ndim))
    grid = fitted_grid([cuts[a] for a in range(ndim)], shape)
    count = grid.counts[axis] if math.prod(shape) else 1
    function: Any = partial(_alone, fold, axis, backward)
    if count > 1:
        function = Scan(
            partial(advance, fold, axis, backward),
            axis,
            count,
            2 * math.prod(chunks) // chunks[axis] * state_bytes,
            backward,
            totals=Reduction(partial(chunk_total, fold, axis, backward), fold.merge),
            carry_dtype=fold.dtype,
        )
    return separable(
        label,
        function,
        *(Chunk(x, range(ndim - x.ndim, ndim)) for x, _ in lazies),  # type: ignore[arg-type]
        shape=shape,
        chunks=grid.cuts,
        by_edges=True,
        dtype=dtype,
        extra_bytes=math.prod(chunks) * work_bytes,
        lanes=[a for a in axes if a != axis],
    )


def _lifted(fold: Fold, axis: int, backward: bool, chunks: Sequence[Any]) -> State:
    if len(chunks) > 1:
        chunks = np.broadcast_arrays(*chunks)
    flips = backward and chunks[0].shape[axis] > 1
    return fold.lift(*(np.flip(x, axis) if flips else x for x in chunks))


def chunk_total(fold: Fold, axis: int, backward: bool, *chunks: Any) -> State:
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


def _alone(fold: Fold, axis: int, backward: bool, *chunks: Any) -> Any:
    return advance(fold, axis, backward, None, *chunks)[0]


def advance(
    fold: Fold, axis: int, backward: bool, carry: State | None, *chunks: Any
) -> tuple[Any, State | None]:
    state = _lifted(fold, axis, backward, chunks)
    shape = shape_of(state)
    if shape[axis] == 1:
        state = carry = state if carry is None else fold.merge(carry, state)
    elif _loops_on_cpu(fold, state, axis, carry):
        state = (fold.by_rows or partial(accumulated_fields, fold.ufunc))(state, axis, carry)
        carry = _last_row(state, axis)
    elif math.prod(shape[axis + 1 :]) >= WIDE_ROW and shape[axis]:
        rows = list(_row_by_row(fold, state, axis, carry))
        state, carry = joined(rows, axis), rows[-1]
    elif math.prod(shape):
        state = _running(fold, state, axis)
        last = _last_row(state, axis)
        if carry is not None:
            state, last = fold.merge(carry, state), fold.merge(carry, last)
        carry = last
    if backward and shape[axis] > 1:
        return _finished(fold, state, partial(np.flip, axis=axis)), carry
    return _finished(fold, state, unchanged), carry


def _finished(fold: Fold, state: State, arranged: Any) -> Any:
    if fold.finish is None:
        return {name: arranged(each) for name, each in state.items()}
    return arranged(fold.finish(state))


def _last_row(state: State, axis: int) -> State:
    """A copy, as a view would keep the whole chunk's states."""
    return {name: np.take(each, [each.shape[axis] - 1], axis) for name, each in state.items()}


def _loops_on_cpu(fold: Fold, state: State, axis: int, carry: State | None) -> bool:
    if not (fold.ufunc or fold.by_rows) or not all(map(is_plain, (carry or {}).values())):
        return False
    return _is_plain(state) and goes_by_rows(next(iter(settled(state).values())), axis)


def _is_plain(state: State) -> bool:
    """Whether the fields are numbers on the CPU, and have one shape."""
    return all(map(is_plain, state.values())) and len({x.shape for x in state.values()}) == 1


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
    length = shape_of(state)[axis]
    has_stretches = math.prod(shape_of(state)[axis + 1 :]) >= _SHORTEST_STRETCH
    if length > _FEW_ROWS and has_stretches and _is_plain(state):
        return _by_pairs(fold, state, axis)
    distance = 1
    while distance < length:
        later = fold.merge(part_of(state, axis, 0, -distance), part_of(state, axis, distance, None))
        state = joined([part_of(state, axis, 0, distance), later], axis)
        distance *= 2
    return state


def _by_pairs(fold: Fold, state: State, axis: int) -> State:
    """Scan the merged pairs, which gives every other row. That is two merges for each element."""
    shape = shape_of(state)
    length, half = shape[axis], (shape[axis] - 1) // 2
    pairs = fold.merge(part_of(state, axis, 0, length - 1, 2), part_of(state, axis, 1, None, 2))
    odd = _running(fold, settled(pairs), axis)
    del pairs
    even = settled(fold.merge(part_of(odd, axis, 0, half), part_of(state, axis, 2, None, 2)))
    whole = {name: np.empty_like(each, shape=shape) for name, each in odd.items()}
    for name, each in whole.items():
        each[along(axis, slice(1))] = state[name][along(axis, slice(1))]
        each[along(axis, slice(1, None, 2))] = odd.pop(name)
        each[along(axis, slice(2, None, 2))] = even.pop(name)
    return whole
