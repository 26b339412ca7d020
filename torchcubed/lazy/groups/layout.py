"""Choosing how many groups a task holds, and which chunks it reads for them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torchcubed.compat.internals import memory_repr
from torchcubed.lazy.build import Lazy, Shape, chunk_shape, task_memory
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.operands import shrunk
from torchcubed.plan.reads import Table

# Chunks of groups grow until the input is read about once.
_ABOUT_ONCE = 1.2
# Reading the input more often than this costs more than cutting its lanes by a rechunk.
_MOST_READS = 4
_FEWEST_ELEMENTS = 1 << 16
# The share of a task's memory for the chunk that it reads and for the work on that.
_CHUNKS_SHARE = 0.6


@dataclass(frozen=True, eq=False)
class HostLabels:
    """A label for each position along the reduced axes. They broadcast to `shape`."""

    labels: np.ndarray
    shape: Shape

    def of_chunk(self, coords: Shape, chunks: Shape) -> np.ndarray:
        return np.broadcast_to(self.labels, self.shape)[region_of(coords, chunks)]

    def lengths(self, size: int) -> np.ndarray:
        repeats = math.prod(self.shape) // max(self.labels.size, 1)
        return np.bincount(self.labels[self.labels >= 0], minlength=size) * repeats

    def meetings(self, axis: int, chunk: int, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Every group, paired with each index along an axis of a chunk in which it has members."""
        count = -(-self.shape[axis] // chunk)
        labels = np.moveaxis(self.labels, axis, -1).astype(np.int64)
        if labels.shape[-1] == 1:
            keys = np.unique(labels)[:, None] * count + np.arange(count)
        else:
            keys = labels * count + np.arange(labels.shape[-1]) // chunk
        return np.divmod(np.unique(keys[keys >= 0]), count)


def region_of(coords: Shape, chunks: Shape) -> tuple[slice, ...]:
    return tuple(slice(i * n, (i + 1) * n) for i, n in zip(coords, chunks, strict=True))


class Layout(NamedTuple):
    x: Lazy
    step: int  # the groups in a chunk of the result
    # For each reduced axis, the chunks that each chunk of groups reads. One row serves them all.
    reads: list[Table]


def lay_out(
    label: str, x: Lazy, count: int, labels: Any, size: int, work: float, held: float
) -> Layout:
    """For a reduction of the last `count` axes of `x` into `size` groups.

    Args:
        work: The bytes that a task needs for each element of the chunk that it reads.
        held: The bytes that it needs for each of its groups, in each lane.
    """
    room = task_memory(x)
    chunks = shrunk(chunk_shape(x), int(_CHUNKS_SHARE * room // work))
    lanes, reduced = chunks[:-count], chunks[-count:]
    counts = [max(1, -(-n // step)) for n, step in zip(x.shape[-count:], reduced, strict=True)]
    room -= int(work * math.prod(chunks))
    if held > room:
        raise ValueError(
            f"{label} needs all of a group at once. That takes {memory_repr(int(held))}, which "
            f"exceeds what allowed_mem leaves. A group of {memory_repr(room)} would fit: make "
            "smaller groups, or allow more memory"
        )
    everything = [Table.of_ranges([0], [n]) for n in counts]
    is_known = isinstance(labels, HostLabels)
    meetings = [labels.meetings(i, n, size) for i, n in enumerate(reduced)] if is_known else []

    def reads_for(step: int) -> list[Table]:
        if step >= size or not is_known:
            return everything
        return [_table(a, b, step, size, n) for (a, b), n in zip(meetings, counts, strict=True)]

    def passes(step: int) -> float:
        rows = math.prod(each.stops - each.starts for each in reads_for(step))
        return float(np.broadcast_to(rows, -(-size // step)).sum()) / math.prod(counts)

    fitting = min(int(room // (held * math.prod(lanes))), size)
    step = fitting
    is_small = size * held <= work * max(math.prod(reduced), _FEWEST_ELEMENTS // math.prod(lanes))
    if is_known and len(meetings[0][0]) and not (is_small and fitting == size):
        # Starting from the groups in one chunk keeps a regular resampling aligned with the chunks.
        step = int(np.median([n for n in np.bincount(meetings[0][1]) if n]))
        while step < fitting and (
            step * held * math.prod(lanes) < _FEWEST_ELEMENTS or passes(step) > _ABOUT_ONCE
        ):
            step *= 2
        step = min(step, fitting)
    if not step or (step < size and math.prod(lanes) > 1 and passes(step) > _MOST_READS):
        lanes = shrunk(lanes, int(room // (held * size)))
        step = min(int(room // (held * math.prod(lanes))), size)
    return Layout(rechunked(x, (*lanes, *reduced)), step, reads_for(step))


def _table(groups: np.ndarray, chunks: np.ndarray, step: int, size: int, count: int) -> Table:
    rows = np.arange(-(-size // step))
    # Groups with no members read the first chunk, because a reduction starts from one.
    idle = np.setdiff1d(rows, groups // step)
    owners, values = np.divmod(np.union1d(groups // step * count + chunks, idle * count), count)
    return Table(np.searchsorted(owners, rows), np.searchsorted(owners, rows, "right"), values)
