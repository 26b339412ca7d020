"""Assigning to ranges and to points that are in memory, so that what each task reads is known."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed.array_api.rules.keys import along
from torchcubed.lazy.build import (
    Along,
    Block,
    Chunk,
    Lazy,
    Shape,
    Spans,
    chunk_ranges,
    chunk_shape,
)
from torchcubed.lazy.chunking import can_read_in, chunk_room, rechunked
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.shapes.gathering import INDEX_BYTES, gathered, most_positions
from torchcubed.lazy.shapes.keys import Points
from torchcubed.lazy.shapes.moves import across, moved, replaced
from torchcubed.lazy.shapes.views import viewed


class _Sorted(NamedTuple):
    """Distinct points in C order, with a row of positions for each of their axes."""

    axes: Shape
    positions: np.ndarray


def placed(x: Lazy, ranges: Sequence[range], sets: Sequence[Points], value: Lazy) -> Lazy:
    """`value` has the axes of `x`, with each set of points along the first of its axes."""
    turned = [
        range(n)[:: 1 if r.step > 0 else -1] for n, r in zip(value.shape, ranges, strict=True)
    ]
    value = viewed("setitem", value, turned)
    return _in_passes(x, [r if r.step > 0 else r[::-1] for r in ranges], sets, [], value)


def _in_passes(
    x: Lazy, ranges: list[range], sets: Sequence[Points], done: list[_Sorted], value: Lazy
) -> Lazy:
    """A task reads the values for its chunk's stretch of the points' first axis.

    Where those are more than it can hold, they are written in several passes.
    """
    if not sets:
        return _written(x, ranges, done, value)
    axes, positions = sets[0].axes, np.stack(sets[0].positions)
    first = axes[0]
    flat = np.ravel_multi_index(tuple(positions), [x.shape[axis] for axis in axes])
    lasts = len(flat) - 1 - np.unique(flat[::-1], return_index=True)[1]
    stretches = positions[0, lasts] // chunk_shape(x)[first]
    most = min(chunk_room(x) // across(x, *axes), most_positions(x))
    passes = (np.arange(len(lasts)) - np.searchsorted(stretches, stretches)) // most
    for number in range(int(passes.max()) + 1):
        chosen = lasts[passes == number]
        part = gathered(value, [first], [chosen]) if value.shape[first] > 1 else value
        points = _Sorted(tuple(axes), positions[:, chosen])
        x = _in_passes(x, ranges, sets[1:], [*done, points], part)
    return x


def _written(x: Lazy, ranges: list[range], sets: list[_Sorted], value: Lazy) -> Lazy:
    chunks, firsts = chunk_shape(x), {each.axes[0]: each.positions[0] for each in sets}
    reads: list[Along] = []
    longest = []
    for axis, chosen in enumerate(ranges):
        edges = np.stack(chunk_ranges(x.shape[axis], chunks[axis]))
        if axis in firsts:
            starts, stops = np.searchsorted(firsts[axis], edges)
        else:
            starts, stops = _count_before(chosen, edges)
        reads.append(Spans(axis, starts, stops) if value.shape[axis] > 1 else None)
        longest.append(int((stops - starts).max()))
    lengths = [min(pair) for pair in zip(longest, value.shape, strict=True)]
    if not can_read_in(value, lengths):
        value = rechunked(value, lengths)
    return moved(
        "setitem",
        partial(_write, tuple(ranges), tuple(sets), chunks),
        Chunk(x, range(x.ndim)),
        Block(value, reads),
        shape=x.shape,
        chunks=chunks,
        block_id=True,
        extra_bytes=sum(longest[axis] for axis in firsts) * INDEX_BYTES
        + (math.prod(lengths) * x.dtype.itemsize if sets else 0),
    )


def _count_before(chosen: range, edges: Any) -> Any:
    return np.clip(-((chosen.start - edges) // chosen.step), 0, len(chosen))


def _write(
    ranges: Sequence[range],
    sets: Sequence[_Sorted],
    chunks: Shape,
    chunk: ChunkArray,
    value: Any,
    *,
    block_id: Shape,
) -> Any:
    starts = np.multiply(block_id, chunks)
    indexed = [axis for each in sets for axis in each.axes]
    key: list[Any] = []
    for number, (axes, positions) in enumerate(sets):
        first, corner = axes[0], starts[list(axes), None]
        lower, upper = np.searchsorted(positions[0], starts[first] + np.array([0, chunks[first]]))
        offsets = positions[:, lower:upper] - corner
        inside = ((offsets >= 0) & (offsets < np.take(chunks, axes)[:, None])).all(0)
        if not inside.any():
            return chunk
        if value.shape[first] > 1 and not inside.all():
            value = value[along(first, np.flatnonzero(inside))]
        key += [row.reshape(replaced([1] * len(sets), number, -1)) for row in offsets[:, inside]]
    for axis, (chosen, start) in enumerate(zip(ranges, starts.tolist(), strict=True)):
        if axis not in indexed:
            own = chosen[slice(*_count_before(chosen, start + np.array([0, chunks[axis]])))]
            if not own:
                return chunk
            key.append(slice(own[0] - start, own[-1] - start + 1, own.step))
    result, front = chunk.copy(), range(len(indexed))
    value = np.moveaxis(value, indexed, front)
    ones = [indexed.index(axis) for each in sets for axis in each.axes[1:]]
    np.moveaxis(result, indexed, front)[(*key, ...)] = value.squeeze(tuple(ones))
    return result
