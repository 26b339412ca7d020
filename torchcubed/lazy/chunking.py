"""Giving an operation the chunks that it needs, so that no user is told to rechunk."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torchcubed.compat.functions import rechunk_stages, unchanged
from torchcubed.compat.internals import VirtualArray, get_buffer_copies, storage_of
from torchcubed.lazy.build import (
    Block,
    Cuts,
    Lazy,
    Shape,
    Spans,
    chunk_bytes,
    chunk_shape,
    cuts_of,
    fitted_chunks,
    fitted_grid,
    grid_of,
    is_uneven,
    reblocked,
    task_memory,
)
from torchcubed.lazy.grids import keeping
from torchcubed.lazy.lineage import lineage_of, share_of
from torchcubed.lazy.operands import as_lazy, default_chunk_bytes, likely_itemsize, shrunk
from torchcubed.lazy.recipes import rebuilt, snapshot, source_in_chunks, with_recipe
from torchcubed.lazy.separable import is_large, load_of, separable
from torchcubed.plan.declared import COPY
from torchcubed.plan.grid import Cut, Grid

Stages = list[tuple[Shape, Shape]]

# New chunks are read straight from the old while that reads each at most this often on average.
_MOST_REREADS = 2.5
# Chunks that are cut for an operation's sake are no smaller than this, if memory allows.
_SMALLEST_CUT = 4 << 20
# A copy holds a chunk and a block, each with the buffers in which it is read or written.
_COPIES_IN_A_TASK = 5
# Handling a piece takes about as long as copying this many bytes.
_SMALLEST_PIECE = 256 << 10
# An array is stored in at most about this many pieces for each chunk that it had or will have.
PIECES_FOR_A_CHUNK, _MORE_PIECES_IN_MEMORY = 16, 4
# Storing a copy and reading it back takes about as long as this many reads.
_READS_FOR_A_COPY = 8
# A chunk whose decoding takes more than this share of the memory leaves no room to work on a piece.
MOST_FOR_DECODING = 0.75
# How many copies to store and how often to read each, cheapest first. Over two is a last resort.
_TRANSPOSITIONS = [
    *((1, 1), (1, 2), (2, 1), (1, 4), (2, 2), (2, 3), (2, 4), (2, 6), (2, 8), (2, 12), (2, 16)),
    *((stores, 2) for stores in range(3, 12)),
]


def rechunked(x: Lazy, chunks: Sequence[int], min_mem: int | None = None) -> Lazy:
    """The same values in chunks of at most these lengths: regular ones, if any must change."""
    chunks = fitted_chunks(chunks, x.shape)
    if chunks == fitted_chunks(chunk_shape(x), x.shape):
        return x
    if not x.size:
        return as_lazy(np.empty(x.shape, x.dtype), x.spec, chunks)
    # A file behind a wrapper may have chunks of its own, which the old ones are taken to follow.
    is_too_large = _COPIES_IN_A_TASK * chunk_bytes(x) > task_memory(x)
    if (again := source_in_chunks(x, chunks, is_too_large or can_read_in(x, chunks))) is not None:
        return again
    if (again := rebuilt(x, chunks)) is not None:
        return again
    # A task can walk along one axis, and take piece after piece from the chunk that it has decoded.
    changed = [old / new for old, new in zip(chunk_shape(x), chunks, strict=True) if old != new]
    if len(changed) == 1 and 1 < changed[0] <= x.nbytes / task_memory(x) and not is_too_large:
        return copied(x, chunks, chunks)
    result = source = snapshot(x)
    for block, stored in _stages(x, chunks, min_mem):
        result = copied(result, fitted_chunks(block, x.shape), fitted_chunks(stored, x.shape))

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
    # Only `copied` lets a later cut reach the operations that make `x`.
    is_made = lineage_of(x) and grid != grid_of(x)
    return copied(x, grid.cuts, grid.cuts) if is_made else reblocked(x, grid.cuts)


def copies_before(x: Lazy, chunks: Shape) -> float:
    """How many copies of `x` are stored before an operation can read it in these chunks.

    Reading `x` more than once counts as a part of a copy.
    """
    stages = _stages(x, chunks, None)
    rereads = 1 / share_of(stages[0][0], chunk_shape(x)) - 1
    return sum(block != stored for block, stored in stages) + rereads / _READS_FOR_A_COPY


def _stages(x: Lazy, new: Shape, min_mem: int | None) -> Stages:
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
        part = shrunk(old, min(beside, default_chunk_bytes(x.spec) // itemsize))
        if all(map(operator.le, new, old)) and math.prod(new) <= beside:
            return [
                (
                    _whole_multiples(
                        consolidated(new, old, math.prod(part), range(x.ndim)), new, x.shape
                    ),
                    new,
                )
            ]
        return [(part, part), *_stages(copied(x, part, part), new, min_mem)]
    cut = [axis for axis in range(x.ndim) if new[axis] < old[axis]]
    grown = [axis for axis in range(x.ndim) if new[axis] > old[axis]]
    if not grown:
        return [(_whole_multiples(old, new, x.shape), new)]
    largest = block_room(x)
    count = PIECES_FOR_A_CHUNK * (grid_of(x).size + Grid.of(new, x.shape).size)
    if x.nbytes <= task_memory(x):  # its pieces stay in memory, where their number matters less
        count *= _MORE_PIECES_IN_MEMORY
    smallest = min(min_mem, x.nbytes) if min_mem else least_piece(x, count)
    some, more = grown_room(x), chunk_room(x)

    def in_two(reading: int, writing: int) -> Stages | None:
        read = consolidated(old, _whole_multiples(new, old, x.shape), reading, grown)
        write = consolidated(new, _whole_multiples(old, new, x.shape), writing, cut)
        piece = tuple(map(_piece, read, write, x.shape))
        stages = [(_whole_multiples(read, piece, x.shape), piece), (write, new)]
        return stages if math.prod(piece) * itemsize >= smallest else None

    def walked(stores: int, rereads: int) -> Stages | None:
        stages = _transposition(x, new, min(largest, beside), stores, rereads)
        is_few = stores > 2 or sum(Grid.of(piece, x.shape).size for _, piece in stages) <= count
        are_large = all(math.prod(piece) * itemsize >= smallest for _, piece in stages)
        return [*stages, (new, new)] if is_few and are_large and min_mem is None else None

    ways = [
        # A task that makes a single new chunk can pass it on to its reader, which saves a copy.
        *(partial(in_two, reading, 0) for reading in (0, more, largest)),
        *[partial(walked, 1, 1)] * (x.nbytes > task_memory(x)),
        *(
            partial(in_two, *rooms)
            for rooms in [(0, some), (0, more), (more, more), (largest,) * 2]
        ),
        # Memory keeps the pieces small. Reading more often mends that, and so does another stage.
        *(partial(walked, *each) for each in _TRANSPOSITIONS),
    ]
    return next(filter(None, (way() for way in ways)), None) or rechunk_stages(x, new, min_mem)


def _transposition(x: Lazy, new: Shape, room: int, stores: int, rereads: int) -> Stages:
    """The stages that store pieces, when every task wants only one part in `rereads` of each.

    Take maps that are to be time series. Each stage's block of `room` elements is longer in time
    than the last and has fewer places, by the same factor. Its pieces are as long as the block.
    """
    old, shape = chunk_shape(x), x.shape
    narrow = tuple(map(min, old, new))
    widest = tuple(map(max, narrow, map(min, old, _whole_multiples(old, new, shape))))
    # The last task walks along the innermost axis that is cut, and keeps a row of pieces meanwhile.
    inner = max((axis for axis in range(x.ndim) if new[axis] < old[axis]), default=0)
    one_axis = tuple(widest[a] if a == inner else n for a, n in enumerate(narrow))
    block = widened(narrow, room / (rereads * math.prod(new)), one_axis, shape)
    backwards = []
    for left in range(stores, 0, -1):
        piece = widened(block, rereads, widest, shape)
        fan = (math.prod(widest) / math.prod(piece) / rereads**left) ** (1 / left)
        block = widened(piece, min(math.ceil(fan), room / math.prod(piece)), widest, shape)
        backwards.append((block, piece))
    stages, rows = [], narrow
    for block, piece in reversed(backwards):
        block = tuple(r if a < b else n for n, r, a, b in zip(block, rows, old, new, strict=True))
        longest = tuple(
            max(n, w) if a < b else n for n, w, a, b in zip(block, new, old, new, strict=True)
        )
        rows = block = widened(block, room / math.prod(block), longest, shape)
        piece = tuple(r if a < b else n for n, r, a, b in zip(piece, rows, old, new, strict=True))
        stages.append((block, piece))
    return stages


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


def can_cut(x: Lazy, rereads: float) -> bool:
    """Whether to read the stored chunks behind `x` so often, rather than store a copy of it.

    A copy takes as long as several reads. It also takes room on a disk, so the more an array
    outgrows the memory, the more reads are accepted in its place.
    """
    decoding = (1 + get_buffer_copies(x.spec).read) * load_of(x).largest_source
    most = max(_READS_FOR_A_COPY, x.nbytes / task_memory(x))
    return is_large(x) and rereads <= most and decoding <= MOST_FOR_DECODING * task_memory(x)


def in_blocks(x: Lazy, chunks: Shape) -> Lazy:
    """`x` in these chunks, each read straight from those that hold it, however often that is."""
    if chunks == chunk_shape(x):
        return x
    if not (is_uneven(x) or lineage_of(x)):
        for again in (partial(source_in_chunks, any_source=True), rebuilt):
            if (found := again(x, chunks)) is not None:
                return found
    cuts = keeping(cuts_of(x), chunks)
    return copied(x, cuts, cuts, load_of(x).rereads / share_of(chunks, chunk_shape(x)))


def least_piece(x: Lazy, count: float = math.inf) -> float:
    """The bytes of the least piece of `x` that is worth storing, if `count` would be many."""
    return min(max(min(_SMALLEST_PIECE, task_memory(x) // 200), x.nbytes / count), x.nbytes)


def block_room(x: Lazy) -> int:
    """How many elements a task can put together from the chunks of `x`, and store."""
    return task_memory(x) // (_COPIES_IN_A_TASK * likely_itemsize(x.dtype))


def widened(chunks: Shape, times: float, limits: Shape, shape: Shape) -> Shape:
    """Chunks grown up to so many times, by whole multiples along the axes that `limits` allows."""
    grown = consolidated(chunks, limits, int(times * math.prod(chunks)), range(len(shape)))
    return _whole_multiples(grown, chunks, shape)


def can_read_in(x: Lazy, chunks: Sequence[int]) -> bool:
    """Whether blocks of these lengths can be read from `x` without decoding its chunks often."""
    pairs = zip(chunk_shape(x), chunks, strict=True)
    rereads = math.prod(old / new for old, new in pairs if new < old)
    return isinstance(storage_of(x), VirtualArray) or rereads <= _MOST_REREADS


def chunk_room(x: Lazy) -> int:
    """How many elements a chunk that is made from those of `x` may hold."""
    return max(math.prod(chunk_shape(x)), default_chunk_bytes(x.spec) // likely_itemsize(x.dtype))


def grown_room(x: Lazy) -> int:
    """How many elements to put in a chunk of a result that is larger than `x`."""
    worthwhile = _SMALLEST_CUT // likely_itemsize(x.dtype)
    return max(math.prod(chunk_shape(x)), min(chunk_room(x), worthwhile))


def copied(x: Lazy, block: Cuts, stored: Cuts, rereads: float = 1) -> Lazy:
    """Each task copies one block of shape `block`, which is whole chunks of shape `stored`."""
    old, new = grid_of(x), fitted_grid(block, x.shape)
    axes = [
        axis if ours == theirs else Spans(axis, *sliding_window_view(new.edges_along(axis), 2).T)
        for axis, (ours, theirs) in enumerate(zip(old.edges, new.edges, strict=True))
    ]
    in_pieces: dict[str, Any] = {"target_chunks_": stored, "fusable_with_successors": False}
    return separable(
        "rechunk",
        unchanged,
        Block(x, axes),
        shape=x.shape,
        chunks=block,
        lanes=range(x.ndim if block == stored else 0),
        rereads=rereads,
        dtype=x.dtype,
        traits=COPY,
        # The block is the result.
        operand_bytes=(1 + get_buffer_copies(x.spec).read) * chunk_bytes(x),
        by_edges=True,
        op_name="rechunk",
        **(in_pieces if block != stored else {}),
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
