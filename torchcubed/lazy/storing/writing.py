"""The operation that stores an array. Each chunk or shard of the target is written by one task."""

import copy
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr

from torchcubed.chunks.layout import stored_chunks
from torchcubed.chunks.regions import whole
from torchcubed.compat.writes import note_write, set_written_chunks
from torchcubed.devices.dtypes import bfloat16
from torchcubed.lazy.build import (
    Along,
    Block,
    Chunk,
    Lazy,
    Picks,
    Shape,
    Spans,
    chunk_bytes,
    chunk_shape,
    grid_of,
    operation,
)
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.storing.compatibility import range_check
from torchcubed.lazy.storing.targets import Rectilinear, stored_as
from torchcubed.plan.declared import COPY
from torchcubed.plan.grid import Grid, Region
from torchcubed.plan.reads import Table


@dataclass(frozen=True, eq=False)
class Write:
    """The function of a store operation, by which a computation finds what it is to write."""

    target: Any
    region: Region
    replaces: bool = False  # whatever array is at the target's place
    attributes: dict[str, Any] | None = None  # to add, if the target exists
    needs_transaction: bool = True  # False if it runs within one, or its target is scratch

    def __call__(self, block: ChunkArray, *checks: Any) -> Any:
        return block


@dataclass(frozen=True)
class _Tasks:
    """Some of an operation's chunks, as Cubed's executors go through them."""

    ranges: tuple[range, ...]

    def __iter__(self) -> Iterator[list[int]]:
        return map(list, itertools.product(*self.ranges))


def for_zarr(x: Lazy) -> Lazy:
    """Zarr has no bfloat16, and float32 holds every one exactly."""
    return x.astype(np.float32) if x.dtype == bfloat16 else x


def written(x: Lazy, write: Write, **cubeds: Any) -> Lazy:
    """The target, as an array whose computing stores `x` in it.

    Where the region begins or ends inside a stored chunk, the one task that has that part updates
    the chunk. Doing so twice gives the same.
    """
    x, target, region = for_zarr(x), write.target, write.region
    shape = tuple(target.shape)
    if not x.size and x.shape != shape:
        return x
    given = copy.copy(x), dict(cubeds)  # an assignment changes an array in place
    stored = Grid.of(stored_as(target), shape)
    check = range_check(x, target) if x.size else None
    x, cuts = _cut(x, stored, region)
    # Before and after the region the operation has the target's own chunks, and no tasks for them.
    edges = [_extended(each, stored.edges_along(axis)) for axis, each in enumerate(cuts)]
    axes = [_along(x, axis, cuts[axis], edges[axis]) for axis in range(x.ndim)]
    is_one_to_one = check is None and not any(isinstance(each, Spans) for each in axes)
    largest = tuple(max(int(np.diff(each).max()), 1) for each in cuts)

    lengths = [np.diff(each).tolist() for each in edges]

    is_regular = region == whole(shape) and Grid.of(lengths) == Grid.of(largest, shape)
    if not is_regular:
        firsts = [int(np.searchsorted(a, b[0])) for a, b in zip(edges, cuts, strict=True)]
        tasks = tuple(range(n, n + len(each) - 1) for n, each in zip(firsts, cuts, strict=True))
        cubeds |= {"output_blocks": _Tasks(tasks), "num_tasks": math.prod(map(len, tasks))}
        # Cubed accepts only even chunks, so it is shown as many of the largest.
        shape = tuple(len(each) * n for each, n in zip(lengths, largest, strict=True))
    if isinstance(target, zarr.Array) and stored_chunks(target) is None:
        target = Rectilinear(target)
    result = operation(
        "store",
        write,
        Block(x, axes),
        *([] if check is None else [Chunk(check, ())]),
        shape=shape,
        chunks=largest,
        dtype=target.dtype,
        traits=COPY._replace(pointwise=is_one_to_one),
        operand_bytes=None if is_one_to_one else 2 * chunk_bytes(x),  # the block is the result
        by_edges=True,
        target_stores=[target],
        fusable_with_successors=False,
        **cubeds,
    )
    note_write(result, (write, *given))
    if not is_regular:
        set_written_chunks(result, tuple(map(tuple, lengths)))
    return result


def _cut(x: Lazy, stored: Grid, region: Region) -> tuple[Lazy, list[np.ndarray]]:
    """The edges between tasks along each axis of the target, and a source that suits them."""
    own = [grid_of(x).edges_along(axis) + part.start for axis, part in enumerate(region)]
    allowed = [stored.edges_along(axis) for axis in range(x.ndim)]
    if not x.size or all(np.isin(a[1:-1], b).all() for a, b in zip(own, allowed, strict=True)):
        return x, own
    counts = _stored_chunks_per_task(chunk_shape(x), stored.largest)
    cuts = []
    for part, edges, count in zip(region, allowed, counts, strict=True):
        inside = edges[(part.start < edges) & (edges < part.stop)]
        cuts.append(np.array([part.start, *inside[count - 1 :: count], part.stop]))
    unit = tuple(int(np.diff(each).max()) for each in cuts)
    # Many tasks would each read the whole of a much longer chunk.
    is_coarse = any(ours > 2 * theirs for ours, theirs in zip(chunk_shape(x), unit, strict=True))
    return rechunked(x, unit) if is_coarse else x, cuts


def _stored_chunks_per_task(source: Shape, stored: Shape) -> list[int]:
    """Along each axis, so that a task's block is like the source's chunk, and no larger."""
    counts = [max(ours // theirs, 1) for ours, theirs in zip(source, stored, strict=True)]
    while math.prod(counts) > max(math.prod(source) // math.prod(stored), 1):
        counts[counts.index(max(counts))] //= 2
    return counts


def _extended(cuts: np.ndarray, stored: np.ndarray) -> np.ndarray:
    return np.concat([stored[stored < cuts[0]], cuts, stored[stored > cuts[-1]]])


def _along(x: Lazy, axis: int, cuts: np.ndarray, edges: np.ndarray) -> Along:
    """What each chunk of the operation reads. One that has no task repeats its neighbour."""
    rows = np.clip(np.searchsorted(cuts, edges[:-1]), 0, len(cuts) - 2)
    in_source = cuts - cuts[0]
    if not np.array_equal(in_source, grid_of(x).edges_along(axis)):
        return Spans(axis, in_source[rows], in_source[rows + 1])
    return axis if len(edges) == len(cuts) else Picks(axis, Table.of_ranges(rows, rows + 1))
