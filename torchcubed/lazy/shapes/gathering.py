"""Selecting by index arrays that are in memory, so that what each task reads is known.

A task copies from just the chunks that hold its elements. Where that would read each chunk many
times, the elements are first collected from each chunk, or shuffled in stages.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torchcubed.array_api.rules.keys import along
from torchcubed.lazy.build import (
    Along,
    Chunk,
    Lazy,
    Picks,
    Shape,
    Stream,
    chunk_shape,
    grid_of,
    task_memory,
)
from torchcubed.lazy.chunking import chunk_room, grown_room, rechunked
from torchcubed.lazy.recipes import snapshot, with_recipe
from torchcubed.lazy.shapes.moves import ALL, across, moved
from torchcubed.plan.grid import replaced
from torchcubed.plan.picking import Picking
from torchcubed.plan.reads import Read, Table

# A stage of a shuffle reads its input twice and writes it, so this many reads are no worse.
_MOST_REREADS = 5
# A task that picks a few elements from each chunk reads about this many, so that cores can share.
_CHUNKS_FOR_A_TASK = 16
# Between stages a block is stored in pieces of no fewer bytes, unless it would be under four.
_SMALLEST_PIECE = 64 << 10
# What a task holds for each position while it sorts them by chunk.
INDEX_BYTES = 48


def gathered(x: Lazy, axes: Sequence[int], positions: Sequence[np.ndarray], row: int = 1) -> Lazy:
    """The points at `positions` along `axes`, on one axis in place of the first of those.

    Chunks along it are a multiple of `row` if one fits.
    """
    x, axis, count = snapshot(x), axes[0], len(positions[0])
    step = math.prod(chunk_shape(x)[each] for each in axes)
    if count > math.prod(x.shape[each] for each in axes):
        step = max(step, grown_room(x) // across(x, *axes))
    step = min(step, most_positions(x))
    if len(axes) > 1:
        x, index = _collected(x, axes, positions, step)
    else:
        (index,) = positions
        touched = len(np.unique(index // chunk_shape(x)[axis]))
        step = min(step, -(-_CHUNKS_FOR_A_TASK * count // touched))
    if row <= min(chunk_room(x) // across(x, axis), most_positions(x)):
        step = max(row, step // row * row)

    def rebuild(chunks: Shape) -> Lazy | None:
        source = replaced(chunks, axis, chunk_shape(x)[axis])
        agree = source == chunk_shape(x)
        is_small = 2 * x.shape[axis] <= count and math.prod(source) <= chunk_room(x)
        if not (agree or is_small) or chunks[axis] > most_positions(x):
            return None
        return _taken(rechunked(x, source), axis, index, chunks[axis])

    result = _taken(x, axis, index, min(step, count))
    return result if result is x else with_recipe(result, rebuild, x)


def most_positions(x: Lazy) -> int:
    """How many positions a task may work with."""
    return max(1, task_memory(x) // (4 * INDEX_BYTES))


def _taken(x: Lazy, axis: int, index: np.ndarray, step: int, may_collect: bool = True) -> Lazy:
    own, count = chunk_shape(x)[axis], len(index)
    if step == own and count == x.shape[axis] and np.array_equal(index, np.arange(count)):
        return x
    reads = _reads(index, own, step)
    assert reads.values is not None
    needed = len(np.unique(reads.values)) * own
    read = len(reads.values) * own
    if may_collect and 4 * count <= needed and read > 1.5 * needed:
        x, index = _collected(x, [axis], [index], own)
        return _taken(x, axis, index, step, may_collect=False)
    if read <= _MOST_REREADS * max(needed, count):
        return _stage(x, axis, index, step, step, reads)
    return _shuffled(x, axis, index, step)


def _reads(index: np.ndarray, own: int, step: int) -> Table:
    """For each `step` positions, the chunks of length `own` that hold them."""
    count = int(index.max()) // own + 1
    tasks, homes = np.divmod(np.unique(np.arange(len(index)) // step * count + index // own), count)
    edges = np.searchsorted(tasks, np.arange(tasks[-1] + 2))
    return Table(edges[:-1], edges[1:], homes)


def _shuffled(x: Lazy, axis: int, index: np.ndarray, step: int) -> Lazy:
    """A radix sort of the elements by where they belong, the most significant digit first.

    A task sorts its block and stores it in pieces. The elements that a task of the next stage
    wants from that block are then consecutive, so it reads only a piece or two.
    """
    count, others = len(index), across(x, axis)
    block = max(1, min(chunk_room(x) // others, most_positions(x)) // step) * step
    block = max(block, -(-min(chunk_shape(x)[axis], most_positions(x)) // step) * step)
    blocks = -(-count // block)
    most = max(4, min(block, block * others * x.dtype.itemsize // _SMALLEST_PIECE))
    stages = math.ceil(math.log(blocks, most))
    radix = math.ceil(blocks ** (1 / max(stages, 1)))
    piece = max(1, block // radix)
    width = block // piece * piece
    order = np.argsort(index, kind="stable")  # where each element belongs, in their present order
    for digit in range(stages, 0, -1):
        order = order[np.argsort(order // (block * radix**digit), kind="stable")]
        for start in range(0, count, width):
            order[start : start + width].sort()
        x = _stage(x, axis, index[order], width, piece)
        index = np.empty_like(order)
        index[order] = np.arange(count)
    return _stage(x, axis, index, block, step)


def _stage(
    x: Lazy, axis: int, index: np.ndarray, block: int, stored: int, reads: Table | None = None
) -> Lazy:
    """Each task takes `block` positions, and stores them in chunks of `stored`."""
    chunks, block = chunk_shape(x), min(block, len(index))
    picks = Picks(axis, reads or _reads(index, chunks[axis], block))
    in_pieces = {"target_chunks_": replaced(chunks, axis, stored), "fusable_with_successors": False}
    return moved(
        "take",
        _Listed(_take_from_chunks, (axis,), (_compact(index),), (chunks[axis],), block),
        Stream(x, replaced(range(x.ndim), axis, picks)),
        shape=replaced(x.shape, axis, len(index)),
        chunks=replaced(chunks, axis, block),
        block_id=True,
        lanes=() if stored < block else replaced(range(x.ndim), axis),
        fixed_bytes=block * INDEX_BYTES,
        extra_bytes=block * across(x, axis) * x.dtype.itemsize,
        **(in_pieces if stored < block else {}),
    )


def _compact(index: np.ndarray) -> np.ndarray:
    return index.astype(np.min_scalar_type(index.max()))


@dataclass(frozen=True, eq=False)
class _Listed(Picking):
    """Calls `take` with a task's points: for each axis, their chunks and their places in those."""

    take: Callable[..., Any]
    axes: Shape
    positions: tuple[np.ndarray, ...]  # along each of the axes
    lengths: Shape  # of the operand's chunks along them
    step: int  # how many points a task takes

    def __call__(self, operand: Any, *, block_id: Shape) -> Any:
        first = block_id[self.axes[0]] * self.step
        own = [each[first : first + self.step].astype(np.int64) for each in self.positions]
        return self.take(self.axes, list(map(np.divmod, own, self.lengths)), operand)

    def used(self, read: Read, axis: int, most: int) -> np.ndarray | None:
        if axis not in self.axes or len(self.positions[0]) > most:
            return None
        return np.unique(self.positions[self.axes.index(axis)]).astype(np.int64)

    def narrowed(self, axis: int, kept: np.ndarray) -> "_Listed":
        row = self.axes.index(axis)
        old = self.positions[row].astype(np.int64)
        starts = old - old % self.lengths[row]
        new = starts + np.searchsorted(kept, old) - np.searchsorted(kept, starts)
        return replace(self, positions=replaced(self.positions, row, _compact(new)))


def _take_from_chunks(axes: Shape, points: list[Any], chunks: Iterator[Any]) -> Any:
    (axis,), ((homes, offsets),) = axes, points
    order = np.argsort(homes, kind="stable")
    result = None
    for places in np.split(order, np.flatnonzero(np.diff(homes[order])) + 1):
        part = taken_from(next(chunks), axis, offsets[places])
        if len(places) == len(homes):
            return part
        if result is None:
            result = np.empty_like(part, shape=replaced(part.shape, axis, len(homes)))
        result[along(axis, as_slice(places))] = part
        del part
    return result


def taken_from(chunk: Any, axis: int, offsets: np.ndarray) -> Any:
    if len(offsets) > 1 and (offsets == offsets[0]).all():
        one = chunk[along(axis, as_slice(offsets[:1]))]
        return np.broadcast_to(one, replaced(chunk.shape, axis, len(offsets)))
    return chunk[along(axis, as_slice(offsets))]


def as_slice(positions: np.ndarray) -> Any:
    """A slice if they rise evenly, since that selects with no copy. Otherwise as they are."""
    first, last = int(positions[0]), int(positions[-1])
    step = int(positions[1]) - first if len(positions) > 1 else 1
    is_even = step > 0 and (np.diff(positions) == step).all()
    return slice(first, last + 1, step) if is_even else positions


def _collected(
    x: Lazy, axes: Sequence[int], positions: Sequence[np.ndarray], longest: int
) -> tuple[Lazy, np.ndarray]:
    """The points in the order of their chunks, and where among those each point is.

    A task reads one chunk, and pads its points to the common length. That is the mean for a chunk,
    so neither the padding nor the crowded chunks that take several tasks can double the work.
    """
    chunks, counts = chunk_shape(x), [grid_of(x).counts[axis] for axis in axes]
    homes = np.ravel_multi_index(
        [each // chunks[axis] for axis, each in zip(axes, positions, strict=True)], counts
    )
    order = np.argsort(homes, kind="stable")
    used, sizes = np.unique(homes, return_counts=True)
    step = min(-(-len(homes) // len(used)), longest)
    tasks = -(-sizes // step)
    padding = tasks * step - sizes
    index = np.empty_like(order)
    index[order] = np.arange(len(order)) + np.repeat(np.cumsum(padding) - padding, sizes)
    repeats = np.ones_like(order)
    repeats[np.cumsum(sizes)[:-1] - 1] += padding[:-1]
    padded = tuple(np.repeat(_compact(each)[order], repeats) for each in positions)
    kept = [axis for axis in range(x.ndim) if axis not in axes[1:]]
    reads: list[Along] = [kept.index(axis) if axis in kept else None for axis in range(x.ndim)]
    for row, home in enumerate(np.unravel_index(np.repeat(used, tasks), counts)):
        reads[axes[row]] = Picks(axes[0], Table.of_ranges(home, home + 1))
    points = moved(
        "take",
        _Listed(_points_of_chunk, tuple(axes), padded, tuple(chunks[a] for a in axes), step),
        Chunk(x, reads),
        shape=replaced([x.shape[axis] for axis in kept], axes[0], len(padded[0])),
        chunks=replaced([chunks[axis] for axis in kept], axes[0], step),
        block_id=True,
        selectable=replaced(range(len(kept)), axes[0]),
        fixed_bytes=step * 24 * len(axes),
    )
    return points, index


def _points_of_chunk(axes: Shape, points: list[Any], chunk: Any) -> Any:
    first, own = axes[0], [offsets for _, offsets in points]
    together = np.moveaxis(chunk, axes, range(first, first + len(axes)))
    return together[(*[ALL] * first, *own)]
