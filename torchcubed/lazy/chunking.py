"""Giving an operation the chunks that it needs, so that no user is told to rechunk."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchcubed.compat.functions import rechunk_stages, unchanged
from torchcubed.compat.internals import VirtualArray, get_buffer_copies, memory_repr, storage_of
from torchcubed.lazy.build import (
    Block,
    Lazy,
    Shape,
    Spans,
    chunk_bytes,
    chunk_ranges,
    chunk_shape,
    cuts_of,
    fitted_chunks,
    fitted_grid,
    grid_of,
    operation,
    reblocked,
    task_memory,
)
from torchcubed.lazy.grids import keeping
from torchcubed.lazy.operands import as_lazy, shrunk
from torchcubed.lazy.recipes import rebuilt, snapshot, with_recipe
from torchcubed.lazy.rewrapping import rewrapped
from torchcubed.plan.declared import COPY
from torchcubed.plan.grid import Cut, Grid

# New chunks are read straight from the old while that reads each at most this often on average.
_MOST_REREADS = 2.5
# Chunks that are cut for an operation's sake are no smaller than this, if memory allows.
_SMALLEST_CUT = 4 << 20
_CHUNKS_IN_A_TASK, _LARGEST_CHUNK = 16, 32 << 20
# A copy holds a chunk and a block, each with the buffers in which it is read or written.
_COPIES_IN_A_TASK = 5
# Handling a piece takes about as long as copying this many bytes.
_SMALLEST_PIECE = 256 << 10


def rechunked(x: Lazy, chunks: Sequence[int], min_mem: int | None = None) -> Lazy:
    """The same values in chunks of at most these lengths: regular ones, if any must change."""
    chunks = fitted_chunks(chunks, x.shape)
    if chunks == fitted_chunks(chunk_shape(x), x.shape):
        return x
    if not x.size:
        return as_lazy(np.empty(x.shape, x.dtype), x.spec, chunks)
    # A file behind a wrapper may have chunks of its own, which the old ones are taken to follow.
    is_too_large = _COPIES_IN_A_TASK * chunk_bytes(x) > task_memory(x)
    if (again := rewrapped(x, chunks, is_too_large or can_read_in(x, chunks))) is not None:
        return again
    if (again := rebuilt(x, chunks)) is not None:
        return again
    result = source = snapshot(x)
    for copied, stored in _stages(x, chunks, min_mem):
        result = _copied(result, fitted_chunks(copied, x.shape), fitted_chunks(stored, x.shape))

    def rebuild(wanted: Shape) -> Lazy | None:
        return snapshot(rechunked(source, wanted)) if can_read_in(source, wanted) else None

    return with_recipe(result, rebuild, source)


def recut(x: Lazy, cuts: Sequence[Cut], min_mem: int | None = None) -> Lazy:
    """The same values in just these chunks, however uneven."""
    grid = fitted_grid(cuts, x.shape)
    if grid == grid_of(x):
        return x
    fits = _COPIES_IN_A_TASK * chunk_bytes(x) <= task_memory(x)
    if grid.is_regular or not (fits and can_read_in(x, grid.largest)):
        x = rechunked(x, grid.largest, min_mem)
    return reblocked(x, grid.cuts)


def _stages(x: Lazy, new: Shape, min_mem: int | None) -> list[tuple[Shape, Shape]]:
    """For each stage, the block that a task copies and the chunks in which it stores that.

    In the first of two stages a task cuts old chunks into pieces, and in the second it joins pieces
    into new chunks. Blocks are single chunks unless the pieces would then be too small.
    """
    old, itemsize = chunk_shape(x), max(x.dtype.itemsize, 1)
    if can_read_in(x, new):
        return [(new, new)]
    copies = get_buffer_copies(x.spec)
    beside = (task_memory(x) - (1 + copies.read) * chunk_bytes(x)) // (1 + copies.write) // itemsize
    if 0 < beside < math.prod(old):
        # No task can copy a whole chunk, so each decodes one for a part of it.
        part = shrunk(old, min(beside, task_memory(x) // (_CHUNKS_IN_A_TASK * itemsize)))
        if all(map(operator.le, new, old)) and math.prod(new) <= beside:
            return [
                (
                    _whole_multiples(
                        consolidated(new, old, math.prod(part), range(x.ndim)), new, x.shape
                    ),
                    new,
                )
            ]
        return [(part, part), *_stages(_copied(x, part, part), new, min_mem)]
    cut = [axis for axis in range(x.ndim) if new[axis] < old[axis]]
    grown = [axis for axis in range(x.ndim) if new[axis] > old[axis]]
    if not grown:
        return [(_whole_multiples(old, new, x.shape), new)]
    largest = task_memory(x) // (_COPIES_IN_A_TASK * itemsize)
    smallest = min(min_mem or min(_SMALLEST_PIECE, task_memory(x) // 200), x.nbytes)
    some, more = grown_room(x), chunk_room(x)
    for reading, writing in [(0, 0), (0, some), (0, more), (more, more), (largest, largest)]:
        read = consolidated(old, _whole_multiples(new, old, x.shape), reading, grown)
        write = consolidated(new, _whole_multiples(old, new, x.shape), writing, cut)
        piece = tuple(map(_piece, read, write, x.shape))
        if math.prod(piece) * itemsize >= smallest:
            return [(_whole_multiples(read, piece, x.shape), piece), (write, new)]
    # Where it is memory that keeps the pieces small, going half of the way at a time mends them.
    middle = fitted_chunks(list(map(_halfway, old, new)), x.shape)
    if min_mem is None and math.prod(map(max, old, new)) > largest and middle not in (old, new):
        return [*_stages(x, middle, None), *_stages(_copied(x, middle, middle), new, None)]
    return rechunk_stages(x, new, min_mem)


def _halfway(old: int, new: int) -> int:
    """The multiple of the shorter length that is just below their geometric mean."""
    return min(old, new) * math.isqrt(max(old, new) // min(old, new))


def _whole_multiples(lengths: Shape, units: Shape, shape: Shape) -> Shape:
    """Each length rounded down to a multiple of its unit, unless it is the whole axis."""
    triples = zip(lengths, units, shape, strict=True)
    return tuple(n if n == whole else max(1, n // unit) * unit for n, unit, whole in triples)


def _piece(read: int, write: int, length: int) -> int:
    """If it can, a piece divides the block that is read, so that no chunk is decoded twice."""
    if read <= write or read == length:
        return min(read, write)
    fewest = -(-read // write)
    return next((read // n for n in range(fewest, 2 * fewest + 1) if read % n == 0), write)


def whole_axes_chunks(
    label: str, x: Lazy, axes: Sequence[int], bytes_per_element: float | None = None
) -> Shape:
    """Chunks that span `axes`, for a function that needs so many bytes for each of their elements.

    That counts operands and results, and is six times the dtype's size unless it is given.
    """
    itemsize = np.dtype(x.dtype).itemsize
    cost = bytes_per_element or 6 * itemsize
    lane = math.prod(x.shape[axis] for axis in axes)
    if lane * cost > task_memory(x):
        raise ValueError(
            f"{label} needs all of axes {tuple(axes)} of an array of shape {x.shape} at once. That "
            f"takes {memory_repr(int(lane * cost))}, which exceeds allowed_mem "
            f"({memory_repr(task_memory(x))}). Up to {int(task_memory(x) // cost):,} elements "
            "along those axes would fit: select fewer, or allow more memory"
        )
    chunks = [x.shape[axis] if axis in axes else n for axis, n in enumerate(chunk_shape(x))]
    wanted = max(chunk_bytes(x), _SMALLEST_CUT) // max(itemsize, 1)
    return shrunk(chunks, min(wanted, int(task_memory(x) // cost)), keep=axes)


def with_whole_axes(
    label: str, x: Lazy, axes: Sequence[int], bytes_per_element: float | None = None
) -> Lazy:
    return recut(x, keeping(cuts_of(x), whole_axes_chunks(label, x, axes, bytes_per_element)))


def can_read_in(x: Lazy, chunks: Sequence[int]) -> bool:
    """Whether blocks of these lengths can be read from `x` without decoding its chunks often."""
    pairs = zip(chunk_shape(x), chunks, strict=True)
    rereads = math.prod(old / new for old, new in pairs if new < old)
    return isinstance(storage_of(x), VirtualArray) or rereads <= _MOST_REREADS


def chunk_room(x: Lazy) -> int:
    """How many elements a chunk that is made from those of `x` may hold."""
    roomy = min(task_memory(x) // _CHUNKS_IN_A_TASK, _LARGEST_CHUNK)
    return max(math.prod(chunk_shape(x)), roomy // max(x.dtype.itemsize, 1))


def grown_room(x: Lazy) -> int:
    """How many elements to put in a chunk of a result that is larger than `x`."""
    worthwhile = _SMALLEST_CUT // max(x.dtype.itemsize, 1)
    return max(math.prod(chunk_shape(x)), min(chunk_room(x), worthwhile))


def _copied(x: Lazy, copied: Shape, stored: Shape) -> Lazy:
    """Each task copies one block of shape `copied`, which is whole chunks of shape `stored`."""
    old, new = grid_of(x), Grid.of(copied, x.shape)
    axes = [
        axis if old.edges[axis] == new.edges[axis] else Spans(axis, *chunk_ranges(length, step))
        for axis, (length, step) in enumerate(zip(x.shape, copied, strict=True))
    ]
    in_pieces: dict[str, Any] = {"target_chunks_": stored, "fusable_with_successors": False}
    return operation(
        "rechunk",
        unchanged,
        Block(x, axes),
        shape=x.shape,
        chunks=copied,
        dtype=x.dtype,
        traits=COPY,
        # The block is the result.
        operand_bytes=(1 + get_buffer_copies(x.spec).read) * chunk_bytes(x),
        by_edges=True,
        op_name="rechunk",
        **(in_pieces if copied != stored else {}),
    )


def consolidated(
    chunks: Sequence[int], limits: Sequence[int], room: int, axes: Sequence[int]
) -> Shape:
    """Chunks grown by whole multiples along `axes`, inner ones first, up to `room` elements."""
    lengths = list(chunks)
    for axis in sorted(axes, reverse=True):
        times = max(1, room // max(1, math.prod(lengths)))
        lengths[axis] = max(lengths[axis], min(lengths[axis] * times, limits[axis]))
    return tuple(lengths)
