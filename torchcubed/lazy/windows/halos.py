"""The window: each chunk of a result is made from a block of the input, with a halo of any depth.

Where a block reaches past an end of the array, a boundary rule supplies the elements.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed.compat.functions import unchanged
from torchcubed.compat.internals import get_buffer_copies, memory_repr
from torchcubed.lazy.build import (
    Block,
    Chunk,
    Lazy,
    Shape,
    chunk_shape,
    cuts_of,
    task_memory,
)
from torchcubed.lazy.cutting import cut
from torchcubed.lazy.fitting import Steps, fit
from torchcubed.lazy.grids import uneven_edges
from torchcubed.lazy.operands import as_lazy, shrunk
from torchcubed.lazy.separable import is_large, separable
from torchcubed.lazy.windows.boundaries import Boundary, Extent, Fill
from torchcubed.plan.declared import COPY, PURE

# Chunks that are made longer for a deep halo may grow to this many elements.
_ROOMY_CHUNK = 1 << 20
# A row of this many elements is worth a call of its own.
_WIDE_ROW = 1 << 14


class Reach(NamedTuple):
    """Element `i` of a result of this `length` reads the input along one axis.

    It reads from `i * stride - before` up to `(i + 1) * stride + after`.
    """

    length: int
    before: int = 0
    after: int = 0
    boundary: Boundary = "edge"
    stride: int = 1


def windowed(
    label: str,
    function: Callable[..., Any],
    x: Lazy,
    reaches: Mapping[int, Reach],
    *,
    dtype: Any,
    beside: Sequence[Any] = (),
    new_axes: Shape = (),
    placed: bool = False,
    work_bytes: int = 0,
    by_windows: bool = False,
) -> Lazy:
    """Apply a pure function to the block that each chunk of the result reads.

    Args:
        beside: More operands: arrays that broadcast against the result, or `Chunk`s as they are.
        new_axes: The lengths of the axes that the function adds at the end.
        placed: Whether the function takes `places=`: for each axis in `reaches`, the range of the
            result that it makes.
        work_bytes: What the function holds for each element of its block.
        by_windows: Whether it takes as long for each element of its result as a window is long.
    """
    result_bytes = np.dtype(dtype).itemsize * math.prod(new_axes)
    # Chunks as long as the halo save work, unless the function goes through every window anyway.
    is_wide = math.prod(n for a, n in enumerate(chunk_shape(x)) if a not in reaches) >= _WIDE_ROW
    by_rows = (by_windows or bool(new_axes)) and is_wide and is_large(x)
    shorter = math.prod(new_axes) if is_large(x) else 1
    x = _with_room(label, x, reaches, work_bytes, result_bytes, by_rows, shorter)
    extents = _extents(x, chunk_shape(x), reaches, shorter)
    shape = tuple(extents[a].length if a in extents else n for a, n in enumerate(x.shape))
    chunks = tuple(extents[a].step if a in extents else n for a, n in enumerate(chunk_shape(x)))
    others = [
        each
        if isinstance(each, Chunk)
        else Chunk(cut(as_lazy(each, x.spec, chunks), chunks), range(x.ndim))
        for each in beside
    ]
    cuts = [chunks[a] if a in extents or beside else each for a, each in enumerate(cuts_of(x))]
    options = {"shape": shape + new_axes, "chunks": (*cuts, *new_axes), "dtype": dtype}
    return _over_blocks(label, function, x, extents, others, placed, work_bytes, **options)


def haloed(
    label: str, x: Lazy, depths: Mapping[int, tuple[int, int]], boundaries: Mapping[int, Boundary]
) -> Lazy:
    """An array whose chunks are those of `x`, each with its own halo."""
    extents = {}
    for axis, depth in sorted(depths.items()):
        if any(depth):
            size, step = x.shape[axis], max(chunk_shape(x)[axis], 1)
            extents[axis] = Extent(
                size, step, size, *depth, boundaries[axis], 1, uneven_edges(x, axis)
            )
    return blocks_of(label, x, extents)


def blocks_of(label: str, x: Lazy, extents: dict[int, Extent]) -> Lazy:
    """An array whose chunks are the blocks that these extents, of stride one, reach."""
    if not extents:
        return x
    shape, chunks = list(x.shape), list(cuts_of(x))
    for axis, extent in extents.items():
        depth = extent.before + extent.after
        count = len(extent.edges[1:]) or max(1, -(-extent.length // extent.step))
        shape[axis] = extent.length + count * depth
        chunks[axis] = tuple((np.diff(extent.edges) + depth).tolist()) or extent.longest
    options = {"shape": tuple(shape), "chunks": tuple(chunks), "dtype": x.dtype}
    return _over_blocks(label, unchanged, x, extents, [], False, 0, **options)


def _extents(
    x: Lazy, chunks: Sequence[int], reaches: Mapping[int, Reach], shorter: int
) -> dict[int, Extent]:
    """For a result whose chunks are so many times `shorter` than the input's."""
    extents = {}
    for axis, reach in sorted(reaches.items()):
        size, step = x.shape[axis], chunks[axis] // reach.stride
        if chunks[axis] >= size:  # an axis in one chunk stays so, unless it grows by much
            across = math.prod(max(n, 1) for n in chunks) // max(chunks[axis], 1)
            step = max(2 * size, min(_ROOMY_CHUNK, task_memory(x) >> 10) // across)
        extents[axis] = Extent(size, max(1, min(step // shorter, reach.length)), *reach)
    return extents


def _with_room(
    label: str,
    x: Lazy,
    reaches: Mapping[int, Reach],
    work_bytes: int,
    result_bytes: int,
    by_rows: bool,
    shorter: int,
) -> Lazy:
    """The input in chunks that are long beside the halo, and small enough for a task."""
    old, axes = [max(n, 1) for n in chunk_shape(x)], range(x.ndim)
    chunks, itemsize, copies = list(old), x.dtype.itemsize, get_buffer_copies(x.spec)
    for axis, reach in reaches.items():
        if (halo := reach.before + reach.after) > 2 * old[axis] and not by_rows:
            chunks[axis] = min(-(-halo // old[axis]) * old[axis], max(x.shape[axis], 1))
    if not is_large(x):  # so that the cores have enough chunks to share
        chunks = list(shrunk(chunks, max(math.prod(old), _ROOMY_CHUNK), keep=list(reaches)))

    def sizes(steps: Steps) -> tuple[int, int]:
        """The elements of a block, and of a chunk of the result."""
        extents = _extents(x, [steps[a] for a in axes], reaches, shorter)
        lanes = math.prod(steps[a] for a in axes if a not in extents)
        block = math.prod(each.longest for each in extents.values())
        return lanes * block, lanes * math.prod(each.step for each in extents.values())

    def needed(steps: Steps) -> float:
        block, made = sizes(steps)
        nbytes = block * (2 * itemsize + work_bytes) + (1 + copies.write) * made * result_bytes
        # The planner keeps the chunks of the halo if they take under a third of the memory.
        kept = by_rows * (block + math.prod(steps.values())) * itemsize
        beside = (nbytes + 2 * math.prod(steps.values()) * itemsize) / 9  # for the other operands
        return max(nbytes + beside + kept, 3 * kept)

    wanted = dict(enumerate(chunks))
    steps = fit(label, [(x, axes)], held=[needed], along=reaches, direction=0, chunks=wanted)
    if (nbytes := needed(steps)) > task_memory(x):
        block = sizes(steps)[0]
        raise ValueError(
            f"{label} needs a window of {block:,} elements at once. That takes "
            f"{memory_repr(int(nbytes))}, which exceeds allowed_mem "
            f"({memory_repr(task_memory(x))}). About {int(block * task_memory(x) / nbytes):,} "
            "would fit: use a smaller window, or allow more memory"
        )
    return cut(x, [steps[a] for a in axes])


def _over_blocks(
    label: str,
    function: Callable[..., Any],
    x: Lazy,
    extents: dict[int, Extent],
    others: Sequence[Chunk],
    placed: bool,
    work_bytes: int,
    **result: Any,
) -> Lazy:
    own = chunk_shape(x)
    choices = [extents[a].reads(a, n) if a in extents else [a] for a, n in enumerate(own)]
    blocks = [Block(x, axes) for axes in itertools.product(*choices)]
    elements = math.prod(extents[a].longest if a in extents else n for a, n in enumerate(own))
    itemsize, reading = np.dtype(x.dtype).itemsize, 1 + get_buffer_copies(x.spec).read
    held = (reading * math.prod(own) + elements) * itemsize
    held += sum(reading * each.array.chunkmem for each in others)
    pieces = tuple(len(choices[axis]) for axis in extents)
    return separable(
        label,
        partial(_on_block, function, tuple(extents.items()), pieces, placed),
        *blocks,
        *others,
        traits=COPY if function is unchanged else PURE,
        block_id=any(each.step < each.length for each in extents.values()),
        operand_bytes=held,
        lanes=[axis for axis in range(x.ndim) if axis not in extents],
        # Completing a block at a boundary copies it, and a plain copy is then the result itself.
        extra_bytes=elements * (work_bytes + itemsize * (function is not unchanged)),
        **result,
    )


def _on_block(
    function: Callable[..., Any],
    extents: tuple[tuple[int, Extent], ...],
    pieces: tuple[int, ...],
    placed: bool,
    *operands: Any,
    block_id: Shape | None = None,
) -> Any:
    parts, others = list(operands[: math.prod(pieces)]), operands[math.prod(pieces) :]
    for (axis, _), count in zip(reversed(extents), reversed(pieces), strict=True):
        if count > 1:
            parts = [
                np.concatenate(parts[i : i + count], axis) for i in range(0, len(parts), count)
            ]
    block, places = parts.pop(), {}
    for axis, extent in extents:
        index = block_id[axis] if block_id else 0
        block, places[axis] = extent.completed(block, axis, index), extent.place(index)
    return function(block, *others, **({"places": places} if placed else {}))


def filled_with(before: Any, after: Any, dtype: Any) -> Fill:
    """The boundary of two constants, cast as assignment to an array casts them."""
    values = np.empty(2, dtype)
    values[0], values[1] = before, after
    return Fill(*values)
