"""A rolling statistic over chunks that are much shorter than its window, such as one map each.

The axis is cut into segments as long as the window, so every window is the end of one segment and
the start of the next. A task carries the state of each end of the last segment, and that of the
present segment so far. This is the method of van Herk, Gil and Werman: three merges for each row
whatever the window, and no subtraction, so that a value affects only the windows that hold it.

A window that is far too long to hold has shorter segments. It is then the end of one, the totals
of some whole ones, and the start of the present one. The task reads its input a second time, some
way behind, for the ends. So a window of 8,760 rows holds about 190, not 8,760.
"""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from torchcubed.lazy.aggregations.folds import Fold, State
from torchcubed.lazy.build import (
    Block,
    Chunk,
    Lazy,
    Shape,
    Spans,
    chunk_ranges,
    chunk_shape,
    cuts_of,
    task_memory,
)
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.fitting import fitted
from torchcubed.lazy.lineage import warm_up_of
from torchcubed.lazy.separable import separable
from torchcubed.lazy.windows.boundaries import part
from torchcubed.lazy.windows.carries import WIDE_ROW
from torchcubed.lazy.windows.halos import Reach
from torchcubed.lazy.windows.padding import pad
from torchcubed.lazy.windows.states import settled
from torchcubed.plan.scan import Scan

# The rows that a task works on, beside those of the window.
_WORKING_ROWS = 6
# A second read also repeats the operations before it, so it must divide the pieces by this.
_LEAST_SAVING = 3


def suits(x: Lazy, axis: int, reach: Reach) -> bool:
    """Narrower rows are joined into chunks as long as the window, which take fewer calls."""
    chunks = chunk_shape(x)
    is_wide = math.prod(chunks) >= WIDE_ROW * chunks[axis] > 0
    return is_wide and reach.before + reach.after > 2 * chunks[axis]


def slid(label: str, fold: Fold, x: Lazy, axis: int, reach: Reach, dtype: Any, full: bool) -> Lazy:
    """With `full`, the fold counts nothing, and a window that is not full gives NaN."""
    length, state_bytes = reach.before + 1 + reach.after, max(fold.dtype.itemsize, x.dtype.itemsize)
    short = 2 * math.isqrt(length) + 2 * chunk_shape(x)[axis]
    reads = 1 + _is_worth_two_reads(x, axis, length / short, short * state_bytes)
    held = (length if reads == 1 else short) * state_bytes
    x = fitted(label, x, _WORKING_ROWS * state_bytes, held, along=[axis], reads=reads)
    step = chunk_shape(x)[axis]
    lag = 0 if reads == 1 else (length - math.isqrt(length)) // step * step
    segment = length - lag
    # A centred window is the one that ends a little later. Whole chunks are dropped at the start.
    dropped = math.ceil(reach.after / step) * step
    if dropped:
        widths = [
            (dropped - reach.after, reach.after) if a == axis else (0, 0) for a in range(x.ndim)
        ]
        x = rechunked(pad(x, widths, constant_values=np.nan), chunk_shape(x))
    row_bytes = math.prod(chunk_shape(x)) // step * state_bytes
    result = separable(
        label,
        Scan(
            partial(_advance, fold, axis, length, lag, step, full),
            axis,
            math.ceil(x.shape[axis] / step),
            (segment + lag // segment + step + 1 + 2 * bool(lag)) * row_bytes,
            reach=math.ceil((length - 1) / step),
        ),
        Chunk(x, range(x.ndim)),
        *([_behind(x, axis, lag)] if lag else []),
        shape=x.shape,
        chunks=tuple(step if a == axis else each for a, each in enumerate(cuts_of(x))),
        dtype=dtype,
        block_id=True,
        lanes=[each for each in range(x.ndim) if each != axis],
        extra_bytes=2 * step * row_bytes,
    )
    return part(result, axis, dropped, None) if dropped else result


def _is_worth_two_reads(x: Lazy, axis: int, saving: float, lane_bytes: int) -> bool:
    """Whether short segments, which hold `saving` times less than a window, need far fewer cuts."""
    pieces = lane_bytes * math.prod(chunk_shape(x)) / chunk_shape(x)[axis] / task_memory(x)
    # A scan or a window that makes `x` would have to be carried twice.
    return saving * pieces > _LEAST_SAVING * max(1, pieces) and not warm_up_of(x, axis)


def _behind(x: Lazy, axis: int, lag: int) -> Block:
    """For each chunk, the one that is `lag` rows earlier. The first few get no rows."""
    starts, _ = chunk_ranges(x.shape[axis], step := chunk_shape(x)[axis])
    spans = Spans(axis, np.maximum(starts - lag, 0), np.maximum(starts - lag + step, 0))
    return Block(x, [spans if each == axis else each for each in range(x.ndim)])


class _Segments:
    """What a task has seen of the segments before the present one."""

    def __init__(self, fold: Fold, length: int) -> None:
        self._fold, self._length = fold, length
        self._rows: list[Any] = []  # of the segment in which windows will start next
        self._ends: list[State] = []  # of the one in which they start: its last row, its last two…
        self._totals: dict[int, State] = {}  # of the whole ones after that, by their first rows
        self._middle: list[State] = []  # those totals merged, or nothing if there are none

    def add_row(self, index: int, row: Any) -> None:
        if index % self._length == 0:
            self._ends = []
            while self._rows:
                last = [self._fold.lift(self._rows.pop()), *self._ends[-1:]]
                self._ends.append(settled(reduce(self._fold.merge, last)))
        self._rows.append(row)
        del self._ends[self._length - 1 - index % self._length :]

    def update_totals(self, first: int, ended: dict[int, State]) -> None:
        """Add the total of a segment that has ended, and drop those that begin before `first`."""
        if not ended and next(iter(self._totals), first) >= first:
            return
        self._totals = {i: each for i, each in (self._totals | ended).items() if i >= first}
        self._middle = []
        for each in self._totals.values():
            self._middle = [settled(reduce(self._fold.merge, [*self._middle, each]))]

    def before(self, start: State) -> State:
        """The state of the window whose part in the present segment is `start`."""
        return reduce(self._fold.merge, [*self._ends[-1:], *self._middle, start])


def _advance(
    fold: Fold,
    axis: int,
    length: int,
    lag: int,
    step: int,
    full: bool,
    carry: Any,
    *chunks: Any,
    block_id: Shape,
) -> tuple[Any, Any]:
    assert fold.finish is not None
    segment = length - lag
    segments = carry["segments"] if carry else _Segments(fold, segment)
    start, results = carry["start"] if carry else None, []
    for offset in range(chunks[0].shape[axis]):
        index = block_id[axis] * step + offset
        rows = [part(x, axis, offset, offset + 1) if x.shape[axis] > 1 else x for x in chunks]
        ended = {}
        if index % segment == 0 and start is not None:
            ended, start = {index - segment: start}, None
        segments.update_totals(index - length + 1, ended)
        if index >= lag:
            segments.add_row(index - lag, rows[-1])
        start = fold.lift(rows[0]) if start is None else fold.merge(start, fold.lift(rows[0]))
        result = fold.finish(segments.before(start))
        results.append(np.full_like(result, np.nan) if full and index < length - 1 else result)
    # The chunks are named so that they are evaluated with the state, and let go of their sources.
    carry = {"segments": segments, "start": start, "chunks": dict(enumerate(chunks))}
    return np.concatenate(results, axis) if len(results) > 1 else results[0], carry
