"""Selecting by a mask that may be larger than memory.

One pass counts the true elements of each chunk. That gives the result's shape, and the chunks that
each of its tasks reads.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed.array_api.rules.keys import along
from torchcubed.lazy.build import (
    Chunk,
    Lazy,
    Picks,
    Shape,
    Stream,
    chunk_shape,
    cuts_of,
    fitted_grid,
    grid_of,
    operation,
    task_memory,
)
from torchcubed.lazy.chunking import recut
from torchcubed.lazy.grids import cut_at, keeping
from torchcubed.lazy.operands import as_lazy
from torchcubed.lazy.shapes.moves import INDEX, across, in_memory, is_lazy, moved, without_elements
from torchcubed.lazy.shapes.reshaping import ravel, reshape
from torchcubed.plan.declared import PURE
from torchcubed.plan.grid import Cut, Grid, replaced
from torchcubed.plan.options import options_of
from torchcubed.plan.reads import Table

# What a task holds for each element of a mask, with the positions of the true ones.
MASK_BYTES = 24
# A chunk of a sparse selection is made from about this many, so that cores can share the work.
_CHUNKS_FOR_A_TASK = 8


class Counted(NamedTuple):
    mask: Lazy  # with one axis
    edges: np.ndarray  # how many elements are true before each chunk, and in all

    @property
    def total(self) -> int:
        return int(self.edges[-1])


def flattened(x: Lazy, axis: int, mask: Any) -> tuple[Lazy, Counted]:
    """`x` with the axes that the mask covers as one, and the mask in the same chunks."""
    x = reshape(x, replaced(x.shape, axis, mask.size, count=mask.ndim))
    step = _cut(x, chunk_shape(x)[axis])
    cuts = keeping(cuts_of(x), replaced(chunk_shape(x), axis, step))
    return recut(x, cuts), _counted(mask, cuts[axis], x)


def _cut(x: Lazy, step: int) -> int:
    return -(-step // -(-step * 4 * MASK_BYTES // task_memory(x)))


def _counted(mask: Any, cut: Cut, like: Lazy) -> Counted:
    grid = fitted_grid([cut], [mask.size])
    if is_lazy(mask):
        flat = recut(ravel(mask), [cut])
        each = Chunk(flat, [0])
        counts = in_memory(
            operation(
                "count_nonzero",
                _count,
                each,
                shape=grid.counts,
                chunks=(1,),
                dtype=INDEX,
                by_edges=True,
            )
        )
    else:
        values = mask.ravel()
        flat = recut(as_lazy(values, like.spec, grid.largest), [cut])
        counts = np.array([np.count_nonzero(values[grid.region((i,))]) for i in range(grid.size)])
    return Counted(flat, np.concatenate([[0], np.cumsum(counts)]))


def _count(mask: Any) -> Any:
    return mask.sum(dtype=INDEX, keepdims=True)


def masked(x: Lazy, axis: int, mask: Any) -> Lazy:
    """The elements where a mask is true, on one axis in place of those that it covers."""
    if not mask.size:
        return without_elements(x, replaced(x.shape, axis, 0, count=mask.ndim))
    x, counted = flattened(x, axis, mask)
    return _selected("mask", counted, axis, x, by_chunk=mask.ndim == 1 and bool(options_of(x.spec)))


def true_positions(mask: Lazy) -> Lazy:
    """Where the flattened mask is true."""
    if not mask.size:
        return without_elements(mask, (0,), INDEX)
    flat = ravel(mask)
    return _selected("nonzero", _counted(flat, _cut(flat, chunk_shape(flat)[0]), flat), 0, None)


def _selected(
    label: str, counted: Counted, axis: int, x: Lazy | None, by_chunk: bool = False
) -> Lazy:
    """The elements of `x`, or with None their positions.

    `by_chunk` makes a chunk of the true elements of each chunk that has any, as Dask does.
    """
    (mask, edges), like = counted, counted.mask if x is None else x
    dtype, shape = INDEX if x is None else x.dtype, replaced(like.shape, axis, counted.total)
    if not counted.total:
        return without_elements(like, shape, dtype)
    (own,), counts = chunk_shape(mask), np.diff(edges)
    step = min(own, _CHUNKS_FOR_A_TASK * int(counts.max()))
    used = np.flatnonzero(counts)
    made = fitted_grid([cut_at(edges) if by_chunk else step], [counted.total])
    starts, stops = made.edges_along(0)[:-1], made.edges_along(0)[1:]
    rows = Table(
        np.searchsorted(edges[used + 1], starts, "right"), np.searchsorted(edges[used], stops), used
    )
    picks = Picks(axis, rows)
    return moved(
        label,
        partial(_select, axis, edges, grid_of(mask), made),
        Stream(mask, [picks]),
        *([] if x is None else [Stream(x, replaced(range(x.ndim), axis, picks))]),
        shape=shape,
        chunks=replaced(cuts_of(like), axis, *made.cuts),
        by_edges=True,
        dtype=dtype,
        traits=PURE,
        block_id=True,
        extra_bytes=own * MASK_BYTES + step * across(like, axis) * dtype.itemsize,
    )


def _select(
    axis: int,
    edges: np.ndarray,
    own: Grid,
    made: Grid,
    masks: Iterator[Any],
    chunks: Iterator[Any] | None = None,
    *,
    block_id: Shape,
) -> Any:
    (wanted,), parts = made.region((block_id[axis],)), []
    start = wanted.start
    while start < wanted.stop:
        home = int(np.searchsorted(edges, start, "right")) - 1
        first, last = map(int, edges[home : home + 2])
        found = recounted(next(masks), last - first)[start - first : wanted.stop - first]
        parts.append(
            found + own.edges[0][home] if chunks is None else next(chunks)[along(axis, found)]
        )
        start = last
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def recounted(mask: Any, count: int) -> Any:
    """Where a chunk of a mask is true, which must be as often as when it was counted."""
    (found,) = np.nonzero(mask)
    if math.prod(found.shape) != count:
        raise ValueError(
            "a lazy mask has changed since its true elements were counted. If it is random, or "
            "its source is being written to, persist it before indexing with it"
        )
    return found
