"""Laying arrays end to end."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed.array_api.rules.axes import joined_axis
from torchcubed.lazy.build import (
    Block,
    Lazy,
    Shape,
    Spans,
    chunk_bytes,
    chunk_ranges,
    chunk_shape,
    fitted_chunks,
)
from torchcubed.lazy.chunking import can_read_in, chunk_room, rechunked
from torchcubed.lazy.operands import as_lazy, default_chunks, shrunk, spec_of
from torchcubed.lazy.recipes import snapshot, with_recipe
from torchcubed.lazy.shapes.moves import (
    array_of,
    is_lazy,
    moved,
    replaced,
)
from torchcubed.lazy.shapes.rechunking import chunk_lengths

# Each operand has a table with a row for each chunk of the result, and each task looks at every
# operand. So more parts than this are joined in a tree, whose upper levels only pass chunks on.
_MOST_PARTS = 32


class Part(NamedTuple):
    array: Lazy
    start: int  # where in the result its first element belongs, which may be before the beginning


def concatenated(
    label: str,
    arrays: Sequence[Any],
    axis: int,
    dtype: Any = None,
    casting: Any = "same_kind",
    chunks: Any = None,
) -> Lazy:
    """Arrays with any dtypes and chunks, lazy or not, joined along an axis that they have."""
    spec, arrays = spec_of(*arrays), list(map(array_of, arrays))
    axis = joined_axis([x.shape for x in arrays], axis)
    kinds = [np.empty(0, each) for each in dict.fromkeys(x.dtype for x in arrays)]
    dtype = np.concatenate(kinds, dtype=dtype, casting=casting).dtype
    shape = replaced(arrays[0].shape, axis, sum(x.shape[axis] for x in arrays))
    if 0 in shape:
        return as_lazy(np.empty(shape, dtype), spec)
    arrays = [x for x in arrays if x.size]
    model = max(arrays, key=lambda x: (is_lazy(x), x.size))
    lengths = default_chunks(shape, dtype, spec)
    if is_lazy(model):
        own = chunk_shape(model)
        # A sliver of a lazy array says nothing about good chunks for a long one in memory.
        if any(x.size > model.size for x in arrays):
            own = replaced(own, axis, max(own[axis], lengths[axis]))
        widening = max(1, dtype.itemsize // max(model.dtype.itemsize, 1))
        lengths = shrunk(own, max(chunk_room(model) // widening, math.prod(lengths)))
    if chunks is not None:
        lengths = chunk_lengths(chunks, shape, lengths, dtype, spec)
    lazies = [_readable(as_lazy(x, spec, lengths), axis, lengths) for x in arrays]
    starts = itertools.accumulate((x.shape[axis] for x in lazies), initial=0)
    return joined(label, list(map(Part, lazies, starts)), axis, shape, lengths, dtype)


def _readable(x: Lazy, axis: int, chunks: Shape) -> Lazy:
    """`x` with the result's chunks on the other axes, and with any that serve along `axis`."""
    own = chunk_shape(x)
    agree = replaced(own, axis) == replaced(fitted_chunks(chunks, x.shape), axis)
    return snapshot(x if agree and can_read_in(x, chunks) else rechunked(x, chunks))


def joined(
    label: str, parts: list[Part], axis: int, shape: Shape, chunks: Shape, dtype: Any
) -> Lazy:
    """Parts that cover the result in order, and have its chunks on the other axes."""

    def rebuild(wanted: Shape) -> Lazy | None:
        agree = replaced(wanted, axis) == replaced(chunks, axis)
        if agree and all(can_read_in(part.array, wanted) for part in parts):
            return _tree(label, parts, axis, shape, wanted, dtype)
        return None

    chunks = fitted_chunks(chunks, shape)
    return with_recipe(_tree(label, parts, axis, shape, chunks, dtype), rebuild)


def _tree(
    label: str, parts: list[Part], axis: int, shape: Shape, chunks: Shape, dtype: Any
) -> Lazy:
    length, step = shape[axis], chunks[axis]
    if len(parts) > _MOST_PARTS and length > step:
        branches = min(_MOST_PARTS, -(-len(parts) // (_MOST_PARTS // 2)))
        width = -(-length // (step * branches)) * step
        starts = [part.start for part in parts]
        runs = []
        for start in range(0, length, width):
            stop = min(start + width, length)
            first, last = np.searchsorted(starts, [start + 1, stop])
            inside = [Part(x, at - start) for x, at in parts[first - 1 : last]]
            run = _tree(label, inside, axis, replaced(shape, axis, stop - start), chunks, dtype)
            runs.append(Part(run, start))
        parts = runs
    edges = np.stack(chunk_ranges(length, step))
    return moved(
        label,
        partial(_end_to_end, axis, np.dtype(dtype)),
        *(
            Block(
                x, replaced(range(x.ndim), axis, Spans(axis, *(edges - at).clip(0, x.shape[axis])))
            )
            for x, at in parts
        ),
        shape=shape,
        chunks=chunks,
        dtype=dtype,
        operand_bytes=2 * max(chunk_bytes(x) for x, _ in parts)
        + math.prod(chunks) * max(x.dtype.itemsize for x, _ in parts),
    )


def _end_to_end(axis: int, dtype: np.dtype[Any], *blocks: Any) -> Any:
    used = [x if x.dtype == dtype else x.astype(dtype) for x in blocks if x.shape[axis]]
    return used[0] if len(used) == 1 else np.concatenate(used, axis)
