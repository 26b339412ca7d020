"""`repeat`, `tile` and `roll`."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.rules.axes import rolled_axes
from torchcubed.array_api.rules.keys import along
from torchcubed.lazy.build import Block, Chunk, Lazy, Shape, Spans, chunk_ranges, chunk_shape
from torchcubed.lazy.chunking import grown_room
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.recipes import snapshot
from torchcubed.lazy.shapes.axes import expand_dims, with_ndim
from torchcubed.lazy.shapes.broadcasting import broadcast_to
from torchcubed.lazy.shapes.gathering import INDEX_BYTES, most_positions, taken_from
from torchcubed.lazy.shapes.indexing import get_item
from torchcubed.lazy.shapes.joining import Part, joined
from torchcubed.lazy.shapes.moves import (
    INDEX,
    across,
    extent,
    in_memory,
    lazy,
    moved,
    without_elements,
)
from torchcubed.lazy.shapes.reshaping import ravel, reshape
from torchcubed.lazy.shapes.selecting import with_axis
from torchcubed.plan.grid import replaced


def repeat(a: Any, repeats: Any, axis: int | None = None) -> Lazy:
    """Repeat each element along an axis: all equally often, or each as `repeats` says.

    >>> np.repeat(cubed.arange(3, spec=spec), [2, 0, 1]).tolist()
    [0, 0, 2]
    """
    x, axis = with_axis(lazy(a, repeats), axis)
    counts, length = in_memory(repeats), x.shape[axis]
    if counts.dtype.kind not in "biu" and hasattr(repeats, "dtype"):
        raise TypeError(f"repeats must be integers, not {counts.dtype}")
    if counts.shape not in ((), (1,), (length,)):
        raise ValueError(f"repeats of shape {counts.shape} do not fit an axis of length {length}")
    if ((counts := counts.astype(INDEX)) < 0).any():
        raise ValueError("repeats may not contain negative values")
    total = counts.item() * length if counts.size == 1 else int(counts.sum())
    shape = replaced(x.shape, axis, total)
    if 0 in shape:
        return without_elements(x, shape)
    if not counts.all():  # or a chunk of the result could span any number of those of x
        x, counts = get_item(x, along(axis, counts > 0)), counts[counts > 0]
    # Where each element's copies end, or just how many there are if that is the same for all.
    ends = int(counts.flat[0]) if counts.min() == counts.max() else np.cumsum(counts)
    if total == x.shape[axis]:
        return snapshot(x)
    own = chunk_shape(x)[axis]
    room = min(grown_room(x) // across(x, axis), most_positions(x))
    step = own * total // x.shape[axis]
    step = step if step <= room else min(own, room) * max(1, room // own)
    starts, stops = chunk_ranges(total, step)
    spans = Spans(axis, _sources(ends, starts), _sources(ends, stops - 1) + 1)
    return moved(
        "repeat",
        partial(_repeated, axis, ends, step, total),
        Block(x, replaced(range(x.ndim), axis, spans)),
        shape=shape,
        chunks=replaced(chunk_shape(x), axis, step),
        block_id=True,
        extra_bytes=step * INDEX_BYTES,
    )


def _sources(ends: int | np.ndarray, positions: np.ndarray) -> np.ndarray:
    return positions // ends if isinstance(ends, int) else np.searchsorted(ends, positions, "right")


def _repeated(
    axis: int, ends: int | np.ndarray, step: int, total: int, block: ChunkArray, *, block_id: Shape
) -> Any:
    wanted = extent(block_id[axis], step, total)
    sources = _sources(ends, np.arange(wanted.start, wanted.stop))
    return taken_from(block, axis, sources - sources[0])


def tile(A: Any, reps: Any) -> Lazy:
    """Repeat the whole array along each axis.

    >>> np.tile(cubed.arange(2, spec=spec), (2, 2)).tolist()
    [[0, 1, 0, 1], [0, 1, 0, 1]]
    """
    times = [operator.index(each) for each in np.atleast_1d(in_memory(reps)).tolist()]
    x = with_ndim(lazy(A), len(times))
    for axis, count in enumerate(times, x.ndim - len(times)):
        if count != 1:
            pair = (count, x.shape[axis])
            copies = broadcast_to(expand_dims(x, axis), replaced(x.shape, axis, *pair))
            x = reshape(copies, replaced(x.shape, axis, math.prod(pair)))
    return x


def roll(a: Any, shift: Any, axis: Any = None) -> Lazy:
    """Shift elements along axes. Those that leave at one end come back at the other.

    >>> np.roll(cubed.arange(4, spec=spec), 1).tolist()
    [3, 0, 1, 2]
    """
    x = snapshot(lazy(a))
    if axis is None:
        return reshape(roll(ravel(x), shift, 0), x.shape)
    chunks, distances = chunk_shape(x), rolled_axes(x.shape, in_memory(shift), axis)
    for each, distance in distances.items() if x.size else ():
        length = x.shape[each]
        if chunks[each] == length:
            rolled = partial(np.roll, shift=distance, axis=each)
            x = moved("roll", rolled, Chunk(x, range(x.ndim)), shape=x.shape, chunks=chunks)
        else:
            parts = [Part(x, distance - length), Part(x, distance)]
            x = joined("roll", parts, each, x.shape, chunks, x.dtype)
    return x
