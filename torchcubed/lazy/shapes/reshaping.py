"""`reshape`, on any chunks.

The axes fall into bundles that hold the same elements before and after, and each is reshaped alone.
A row is what one index along a bundle's first axis selects. If rows fit in a chunk, a task reads
the rows that hold its elements. Longer ones are merged and split two axes at a time.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.rules.keys import along
from torchcubed.lazy.build import Block, Lazy, Shape, Spans, chunk_ranges, chunk_shape
from torchcubed.lazy.chunking import chunk_room, rechunked
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.shapes.axes import expand_dims, transpose
from torchcubed.lazy.shapes.joining import concatenated
from torchcubed.lazy.shapes.moves import across, extent, lazy, moved, stand_in, without_elements
from torchcubed.lazy.shapes.views import rearranged, viewed
from torchcubed.plan.grid import replaced


def reshape(a: Any, /, shape: Any, order: str | None = "C", *, copy: bool | None = None) -> Lazy:
    """The same elements in another shape. A lazy array counts as laid out in C order.

    >>> cubed.arange(6, chunks=4, spec=spec).reshape(2, -1).tolist()
    [[0, 1, 2], [3, 4, 5]]
    """
    x = lazy(a)
    shape = stand_in(x.shape).reshape(shape, order=order).shape  # type: ignore[arg-type, call-overload]
    if not x.size:
        return without_elements(x, shape)
    long = [n for n in shape if n != 1]
    kept = [axis for axis, n in enumerate(x.shape) if n != 1]
    if long != [x.shape[axis] for axis in kept]:
        if order in ("F", "f"):
            return transpose(reshape(transpose(x), shape[::-1]))
        x = rearranged("reshape", x, kept)
        for axis, count, lengths in list(_bundles(x.shape, tuple(long)))[::-1]:
            x = _reshaped(x, axis, count, lengths)
        kept = list(range(x.ndim))
    axes = iter(kept)
    layout = range(x.ndim) if shape == x.shape else [None if n == 1 else next(axes) for n in shape]
    return rearranged("reshape", x, layout)


def ravel(a: Any, order: str | None = "C") -> Lazy:
    """The elements along one axis.

    >>> np.ravel(cubed.asarray([[1, 2], [3, 4]], spec=spec), "F").tolist()
    [1, 3, 2, 4]
    """
    return reshape(a, -1, "C" if order in ("K", "k") else order)


def _bundles(old: Shape, new: Shape) -> Iterator[tuple[int, int, Shape]]:
    """The first axis of each bundle, how many it has, and the lengths that take their place."""
    first = start = 0
    while first < len(old):
        last, stop = first + 1, start + 1
        while (have := math.prod(old[first:last])) != (want := math.prod(new[start:stop])):
            last, stop = last + (have < want), stop + (want < have)
        yield first, last - first, new[start:stop]
        first, start = last, stop


def _reshaped(x: Lazy, axis: int, count: int, new: Shape) -> Lazy:
    old, chunks = x.shape[axis : axis + count], chunk_shape(x)[axis : axis + count]
    if old == new:
        return x
    room = chunk_room(x) // across(x, *range(axis, axis + count))
    # Merging chunks that each lie within one row moves nothing if they divide it.
    is_free = count == 2 and len(new) == 1 and chunks[0] == 1 and old[1] % chunks[1] == 0
    if max(math.prod(old[1:]), math.prod(new[1:])) <= room and not is_free:
        return _by_rows(x, axis, count, new, room)
    if count > 1:
        x = _reshaped(x, axis + 1, count - 1, (math.prod(old[1:]),))
        is_pair = count == 2 and len(new) == 1
        x = _merged(x, axis) if is_pair else _reshaped(x, axis, 2, (math.prod(old),))
        return _reshaped(x, axis, 1, new)
    return _reshaped(_split(x, axis, new[0], math.prod(new[1:])), axis + 1, 1, new[1:])


def _by_rows(x: Lazy, axis: int, count: int, new: Shape, room: int) -> Lazy:
    inner, chunks = x.shape[axis + 1 : axis + count], chunk_shape(x)
    old_row, new_row = math.prod(inner), math.prod(new[1:])
    rows = min(chunks[axis], room // old_row)
    if rows < chunks[axis]:
        x = rechunked(x, replaced(chunks, axis, rows, *inner, count=count))
    step = max(1, rows * old_row // new_row)
    starts, stops = (each * new_row for each in chunk_ranges(new[0], step))
    spans = Spans(axis, starts // old_row, -(-stops // old_row))
    after = range(axis + len(new), x.ndim - count + len(new))
    is_aligned = rows * old_row == step * new_row
    result_chunks = replaced(chunks, axis, step, *new[1:], count=count)
    return moved(
        "reshape",
        partial(_from_rows, axis, count, new, step),
        Block(x, [*range(axis), axis if is_aligned else spans, *[None] * len(inner), *after]),
        shape=replaced(x.shape, axis, *new, count=count),
        chunks=result_chunks,
        block_id=not is_aligned,
        selectable=[*range(axis), *after],
        extra_bytes=0 if is_aligned else math.prod(result_chunks) * x.dtype.itemsize,
    )


def _from_rows(
    axis: int, count: int, new: Shape, step: int, block: ChunkArray, block_id: Shape | None = None
) -> Any:
    shape = block.shape
    if block_id is not None:
        rows, new_row = extent(block_id[axis], step, new[0]), math.prod(new[1:])
        start = rows.start * new_row % math.prod(shape[axis + 1 : axis + count])
        flat = block.reshape(replaced(shape, axis, -1, count=count))
        block = flat[along(axis, slice(start, start + len(rows) * new_row))]
    return block.reshape(replaced(shape, axis, -1, *new[1:], count=count))


def _merged(x: Lazy, axis: int) -> Lazy:
    """Two axes as one. A chunk is a stretch of one row, and perhaps the beginning of the next."""
    (rows, row), chunks = x.shape[axis : axis + 2], chunk_shape(x)
    step = min(row, chunks[axis] * chunks[axis + 1])
    x = rechunked(x, replaced(chunks, axis, 1, step, count=2))
    starts, stops = chunk_ranges(rows * row, step)
    first, offset = np.divmod(starts, row)
    ends = offset + stops - starts
    spans = [(first, first + 1, offset, np.minimum(ends, row))]
    if row % step:
        spans.append((first + 1, first + 1 + (ends > row), 0 * ends, np.maximum(ends - row, 0)))
    return moved(
        "reshape",
        partial(_from_stretches, axis),
        *(
            Block(x, replaced(range(x.ndim - 1), axis, Spans(axis, a, b), Spans(axis, c, d)))
            for a, b, c, d in spans
        ),
        shape=replaced(x.shape, axis, rows * row, count=2),
        chunks=replaced(chunks, axis, step, count=2),
        operand_bytes=3 * math.prod(chunk_shape(x)) * x.dtype.itemsize,
    )


def _from_stretches(axis: int, *blocks: Any) -> Any:
    used = [block[along(axis, 0)] for block in blocks if block.shape[axis]]
    return used[0] if len(used) == 1 else np.concatenate(used, axis)


def _split(x: Lazy, axis: int, rows: int, row: int) -> Lazy:
    """Reshape one axis into two, of lengths `rows` and `row`, which are both cut into chunks.

    What is read along an axis can follow only one axis of the result. So there is an operation for
    each row or for each column of chunks, whichever are fewer.
    """
    chunks, whole = chunk_shape(x), [range(n) for n in x.shape]
    step, starts = chunks[axis], np.arange(rows) * row
    if rows * step <= row:
        lines = (viewed("reshape", x, replaced(whole, axis, range(s, s + row))) for s in starts)
        return concatenated("reshape", [expand_dims(line, axis) for line in lines], axis)
    after = range(axis + 2, x.ndim + 1)
    columns = [
        moved(
            "reshape",
            partial(np.expand_dims, axis=axis),
            Block(x, [*range(axis), Spans(axis, starts + start, starts + stop), *after]),
            shape=replaced(x.shape, axis, rows, int(stop - start)),
            chunks=replaced(chunks, axis, 1, step),
        )
        for start, stop in zip(*chunk_ranges(row, step), strict=True)
    ]
    return concatenated("reshape", columns, axis + 1)
