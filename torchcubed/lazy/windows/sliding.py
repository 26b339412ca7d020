"""A rolling statistic over chunks that are much shorter than its window, such as one map each.

The axis is cut into segments as long as the window, so every window is the end of one segment and
the start of the next. A task carries the state of each end of the last segment, and that of the
present segment so far. This is the method of van Herk, Gil and Werman: three merges for each row
whatever the window, and no subtraction, so that a value affects only the windows that hold it.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from torchcubed.lazy.aggregations.folds import Fold, State
from torchcubed.lazy.build import Chunk, Lazy, Shape, chunk_shape, cuts_of
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.fitting import fitted
from torchcubed.lazy.separable import separable
from torchcubed.lazy.windows.boundaries import part
from torchcubed.lazy.windows.carries import WIDE_ROW
from torchcubed.lazy.windows.halos import Reach
from torchcubed.lazy.windows.padding import pad
from torchcubed.lazy.windows.states import settled
from torchcubed.plan.scan import Scan

# The rows that a task works on, beside those of the window.
_WORKING_ROWS = 6


def suits(x: Lazy, axis: int, reach: Reach) -> bool:
    """Narrower rows are joined into chunks as long as the window, which take fewer calls."""
    chunks = chunk_shape(x)
    is_wide = math.prod(chunks) >= WIDE_ROW * chunks[axis] > 0
    return is_wide and reach.before + reach.after > 2 * chunks[axis]


def slid(label: str, fold: Fold, x: Lazy, axis: int, reach: Reach, dtype: Any, full: bool) -> Lazy:
    """With `full`, the fold counts nothing, and a window that is not full gives NaN."""
    length, state_bytes = reach.before + 1 + reach.after, max(fold.dtype.itemsize, x.dtype.itemsize)
    x = fitted(label, x, _WORKING_ROWS * state_bytes, length * state_bytes, along=[axis])
    step = chunk_shape(x)[axis]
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
            partial(_advance, fold, axis, length, step, full),
            axis,
            math.ceil(x.shape[axis] / step),
            (length + step + 1) * row_bytes,
            reach=math.ceil((length - 1) / step),
        ),
        Chunk(x, range(x.ndim)),
        shape=x.shape,
        chunks=tuple(step if a == axis else each for a, each in enumerate(cuts_of(x))),
        dtype=dtype,
        block_id=True,
        lanes=[each for each in range(x.ndim) if each != axis],
        extra_bytes=2 * step * row_bytes,
    )
    return part(result, axis, dropped, None) if dropped else result


class _Segments:
    """What a task has seen of the last two segments."""

    def __init__(self) -> None:
        self.rows: list[Any] = []  # of the present one
        self.ends: list[State] = []  # of the one before: its last row, its last two, and so on

    def close(self, fold: Fold) -> None:
        self.ends = []
        while self.rows:
            row = fold.lift(self.rows.pop())
            self.ends.append(settled(fold.merge(row, self.ends[-1]) if self.ends else row))


def _advance(
    fold: Fold, axis: int, length: int, step: int, full: bool, carry: Any, x: Any, block_id: Shape
) -> tuple[Any, Any]:
    assert fold.finish is not None
    segments, start = (carry["segments"], carry["start"]) if carry else (_Segments(), None)
    results = []
    for offset in range(x.shape[axis]):
        index = block_id[axis] * step + offset
        row = part(x, axis, offset, offset + 1) if x.shape[axis] > 1 else x
        if index % length == 0:
            segments.close(fold)
            start = None
        segments.rows.append(row)
        start = fold.lift(row) if start is None else fold.merge(start, fold.lift(row))
        del segments.ends[length - 1 - index % length :]
        result = fold.finish(fold.merge(segments.ends[-1], start) if segments.ends else start)
        results.append(np.full_like(result, np.nan) if full and index < length - 1 else result)
    # The chunk is named so that it is evaluated with the state, and lets go of its sources.
    carry = {"segments": segments, "start": start, "chunk": x}
    return np.concatenate(results, axis) if len(results) > 1 else results[0], carry
