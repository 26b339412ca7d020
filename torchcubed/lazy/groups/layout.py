"""Choosing how many groups a task holds, and which chunks it reads for them."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchcubed.compat.internals import memory_repr
from torchcubed.lazy.build import (
    Cuts,
    Lazy,
    Shape,
    chunk_bytes,
    chunk_shape,
    cuts_of,
    grid_of,
    is_uneven,
    task_memory,
)
from torchcubed.lazy.chunking import (
    PIECES_FOR_A_CHUNK,
    block_room,
    copied,
    in_blocks,
    least_piece,
    widened,
)
from torchcubed.lazy.cutting import cut
from torchcubed.lazy.fitting import fit, fixes_chunks
from torchcubed.lazy.lineage import share_of, warm_up_of
from torchcubed.lazy.separable import is_large
from torchcubed.plan.grid import Grid, Region
from torchcubed.plan.reads import Table

# Chunks of groups grow until the input is read about once.
_ABOUT_ONCE = 1.2
# Reading the input more often than this costs more than cutting its lanes by a rechunk.
_MOST_READS = 4
_FEWEST_ELEMENTS = 1 << 16
# Whole groups are transposed through the work directory if that saves this many reads.
_READS_WORTH_A_COPY = 32
# Small chunks are joined up to this size, if at least so many go into each.
_JOINED_BYTES, _LEAST_JOIN = 16 << 20, 4
# So many chunks are left for the workers. But a short row is joined whole, unless tiny or uneven.
_FEWEST_JOINED, _SHORT_ROW, _TINY_ARRAY = 32, 64, 256 << 10


@dataclass(frozen=True, eq=False)
class HostLabels:
    """A label for each position along the reduced axes. They broadcast to `shape`."""

    labels: np.ndarray
    shape: Shape

    def within(self, region: Region) -> np.ndarray:
        return np.broadcast_to(self.labels, self.shape)[region]

    def lengths(self, size: int) -> np.ndarray:
        repeats = math.prod(self.shape) // max(self.labels.size, 1)
        return np.bincount(self.labels[self.labels >= 0], minlength=size) * repeats

    def meetings(self, axis: int, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """Every group, paired with each index along an axis of a chunk in which it has members."""
        count = grid.counts[axis]
        labels = np.moveaxis(self.labels, axis, -1).astype(np.int64)
        if labels.shape[-1] == 1:
            keys = np.unique(labels)[:, None] * count + np.arange(count)
        else:
            keys = labels * count + np.arange(count).repeat(np.diff(grid.edges_along(axis)))
        return np.divmod(np.unique(keys[keys >= 0]), count)


class Layout(NamedTuple):
    x: Lazy
    step: int  # the groups in a chunk of the result
    # For each reduced axis, the chunks that each chunk of groups reads. One row serves them all.
    reads: list[Table]


def lay_out(
    label: str,
    x: Lazy,
    count: int,
    labels: Any,
    size: int,
    work: float,
    held: float,
    may_store: bool = False,
) -> Layout:
    """For a reduction of the last `count` axes of `x` into `size` groups.

    Args:
        work: The bytes that a task needs for each element of the chunk that it reads.
        held: The bytes that it needs for each of its groups, in each lane.
        may_store: Whether `held` grows with the groups, so that a transposition may be cheaper.
    """
    if held + work > task_memory(x):
        raise ValueError(
            f"{label} needs all of a group at once. That takes {memory_repr(int(held))}, which "
            f"exceeds allowed_mem. A group of {memory_repr(task_memory(x))} would fit: make "
            "smaller groups, or allow more memory"
        )
    axes, first = range(x.ndim), x.ndim - count

    def chunks_for(groups: int, chunks: Shape) -> Shape:
        steps = fit(
            label,
            [(x, axes)],
            work=[(axes, work - 2 * x.dtype.itemsize)],
            held=[(axes[:first], groups * held)],
            along=axes[first:],
            chunks=dict(enumerate(chunks)),
        )
        return tuple(steps[axis] for axis in axes)

    def groups_that_fit(chunks: Shape) -> int:
        """How many groups a task can hold with no further cut."""
        most = min(size, int(task_memory(x) // (held * math.prod(chunks[:first]))))
        if most < 2 or chunks_for(most, chunks) == chunks:
            return max(most, 1)
        return 1 + bisect_left(range(2, most), True, key=lambda n: chunks_for(n, chunks) != chunks)

    chunks = chunks_for(1, chunk_shape(x))
    calendar, lanes = None, math.prod(chunks[:first])
    if chunks == chunk_shape(x) != (longer := _joined(x)) and longer == chunks_for(1, longer):
        coarse, fitting = _Calendar(x, labels, size, longer[first:]), groups_that_fit(longer)
        if coarse.meetings and coarse.passes(fitting) <= _ABOUT_ONCE:
            chunks, calendar = longer, coarse
    if calendar is None:
        calendar, fitting = _Calendar(x, labels, size, chunks[first:]), groups_that_fit(chunks)
    is_small = size * held <= work * max(math.prod(chunks[first:]), _FEWEST_ELEMENTS // lanes)
    step = size
    if calendar.meetings and len(calendar.meetings[0][0]) and not (is_small and fitting == size):
        # Starting from the groups in one chunk keeps a regular resampling aligned with the chunks.
        step = int(np.median([n for n in np.bincount(calendar.meetings[0][1]) if n]))
        while step < size and (
            (step < fitting and step * held * lanes < _FEWEST_ELEMENTS)
            or calendar.passes(step) > _ABOUT_ONCE
        ):
            step *= 2
    step = max(1, min(step, size))
    if step > fitting and (lanes == 1 or calendar.passes(fitting) <= _MOST_READS):
        step = fitting
    elif step > fitting:
        step = min(step, max(fitting, int(task_memory(x) // (2 * held))))
        chunks = chunks_for(step, chunks)
        calendar = _Calendar(x, labels, size, chunks[first:])
    reads = calendar.passes(step) / share_of(chunks, chunk_shape(x))
    if may_store and is_large(x) and reads > _READS_WORTH_A_COPY:
        steps = [n for n in (1, size) if n * held <= task_memory(x) / 2]
        ways = _transpositions(x, labels, size, count, steps, chunks_for)
        if (best := min(ways, default=None)) and best.reads + _READS_WORTH_A_COPY < reads:
            x = cut(x, tuple(map(min, best.block, chunk_shape(x))))
            x = in_blocks(copied(x, best.block, best.piece), best.chunks)
            return Layout(
                x, best.step, _Calendar(x, labels, size, best.chunks[first:]).reads(best.step)
            )
    return Layout(cut(x, chunks), step, calendar.reads(step))


def _joined(x: Lazy) -> Shape:
    """Chunks that each hold several of those of `x`, if it has a row of small ones.

    Sorting a chunk into its groups takes as long as decoding a few MB. With one map to a
    chunk, the totals would also be read and written for each map.
    """
    chunks, count = chunk_shape(x), grid_of(x).counts[-1]
    times = min(_JOINED_BYTES, task_memory(x) // 64) // max(chunk_bytes(x), 1)
    may_be_whole = x.nbytes > _TINY_ARRAY and not is_uneven(x)
    times = min(times, max(count // _FEWEST_JOINED, _SHORT_ROW * may_be_whole))
    if times < _LEAST_JOIN or fixes_chunks(x) or x.dtype.hasobject:
        return chunks
    return (*chunks[:-1], min(chunks[-1] * times, x.shape[-1]))


def reads_by_edges(x: Lazy, labels: HostLabels, size: int, step: int) -> list[Table]:
    """`Layout.reads`, for an operation that takes the chunks of `x` as they are, however uneven."""
    return _Calendar(x, labels, size, cuts_of(x)[-len(labels.shape) :]).reads(step)


class _Calendar:
    """Which groups have members in which chunks of the last axes of `x`."""

    def __init__(self, x: Lazy, labels: Any, size: int, cuts: Cuts) -> None:
        axes = range(x.ndim - len(cuts), x.ndim)
        grid = Grid.of(cuts, x.shape[axes.start :])
        self.size, self.counts, chunks = size, grid.counts, grid.largest
        self.warm_ups = [warm_up_of(x, a) / n for a, n in zip(axes, chunks, strict=True)]
        is_known = isinstance(labels, HostLabels)
        self.meetings = [labels.meetings(i, grid) for i in range(len(cuts)) if is_known]

    def reads(self, step: int) -> list[Table]:
        """For each reduced axis, the chunks that each `step` groups have members in."""
        if step >= self.size or not self.meetings:
            return [Table.of_ranges([0], [n]) for n in self.counts]
        pairs = zip(self.meetings, self.counts, strict=True)
        return [_table(a, b, step, self.size, n) for (a, b), n in pairs]

    def passes(self, step: int) -> float:
        """How often each chunk is made. After a gap, a window or a scan must warm up again."""
        rows: Any = 1
        for table, warm_up in zip(self.reads(step), self.warm_ups, strict=True):
            made = table.stops - table.starts
            if warm_up and table.values is not None:
                gaps = np.minimum(np.diff(table.values).clip(1) - 1, np.ceil(warm_up))
                before = np.concatenate([[0], np.cumsum(gaps)])
                made = made + before[table.stops - 1] - before[table.starts]
            rows = rows * made
        return float(np.broadcast_to(rows, -(-self.size // step)).sum()) / math.prod(self.counts)


class _Transposition(NamedTuple):
    reads: float  # of the input and of its copy, together
    block: Shape  # that a task copies
    piece: Shape  # in which it stores that
    chunks: Shape  # in which the groups are read from the pieces
    step: int


def _transpositions(
    x: Lazy,
    labels: HostLabels,
    size: int,
    count: int,
    steps: list[int],
    chunks_for: Callable[[int, Shape], Shape],
) -> Iterator[_Transposition]:
    """Ways to store `x` once, in narrow pieces that are large enough by being long or shared."""
    own, first = chunk_shape(x), x.ndim - count
    least = least_piece(x, PIECES_FOR_A_CHUNK * grid_of(x).size) / x.dtype.itemsize
    for times in (1, 2, 3, 4, 6, 8, 12, 24, 48, 96, 192, 384, 768):
        longer = (*own[:-1], min(own[-1] * times, x.shape[-1]))
        calendar = _Calendar(x, labels, size, longer[first:])
        for step in steps:
            chunks = chunks_for(step, longer)
            if chunks[first:] != longer[first:] or (passes := calendar.passes(step)) > _MOST_READS:
                continue
            piece = widened(chunks, math.ceil(least / math.prod(chunks)), longer, x.shape)
            block = widened(piece, block_room(x) / math.prod(piece), longer, x.shape)
            reads = 1 / share_of(block, own) + passes / share_of(chunks, piece)
            if math.prod(block) <= block_room(x):
                yield _Transposition(reads, block, piece, chunks, step)


def _table(groups: np.ndarray, chunks: np.ndarray, step: int, size: int, count: int) -> Table:
    rows = np.arange(-(-size // step))
    # Groups with no members read the first chunk, because a reduction starts from one.
    idle = np.setdiff1d(rows, groups // step)
    owners, values = np.divmod(np.union1d(groups // step * count + chunks, idle * count), count)
    return Table(np.searchsorted(owners, rows), np.searchsorted(owners, rows, "right"), values)
