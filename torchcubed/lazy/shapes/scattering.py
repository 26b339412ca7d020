"""Assigning by index arrays whose values are not known until a task has them.

The task of each chunk goes through all the indices that might fall in it.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.lazy.build import Chunk, Lazy, Shape, Stream, chunk_shape
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.operands import as_lazy
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.shapes.broadcasting import broadcast_to
from torchcubed.lazy.shapes.keys import Dim, dims_of, from_zero
from torchcubed.lazy.shapes.lookups import LOOKUP_BYTES, Indexed, chunked_for_lookup, within
from torchcubed.lazy.shapes.moves import moved
from torchcubed.lazy.shapes.reshaping import reshape
from torchcubed.lazy.shapes.views import in_order
from torchcubed.plan.declared import PURE


def scattered(
    x: Lazy,
    arrays: dict[int, Any],
    counting: dict[int, Dim],
    shape: Shape,
    value: Lazy,
    names: Sequence[Hashable],
) -> Lazy:
    """`x` with a value, whose axes have these names, written where `lookups.looked_up` reads."""
    x, steps = chunked_for_lookup(x, arrays, counting, shape)
    own, shared = chunk_shape(x), list(counting.values())
    free = [Dim(d) for d in range(len(shape)) if Dim(d) not in shared]
    rest = [axis for axis in range(x.ndim) if axis not in arrays and axis not in counting]
    lengths, step = [shape[d.number] for d in free], math.prod(steps[d.number] for d in free)

    def streamed(array: Lazy, its: Sequence[Hashable], others: list[int]) -> Stream:
        # With the free axes as one, the order of its chunks is the order of NumPy's writes.
        array = in_order(array, its, [*free, *shared, *others])
        tail, axes = array.shape[len(free) :], [*counting, *others]
        array = reshape(broadcast_to(array, (*lengths, *tail)), (math.prod(lengths), *tail))
        return Stream(rechunked(array, [step, *(own[axis] for axis in axes)]), [None, *axes])

    points = step * math.prod(own[axis] for axis in counting)
    return moved(
        "setitem",
        partial(_scatter, tuple(Indexed(a, x.shape[a], own[a]) for a in arrays), tuple(counting)),
        Chunk(x, range(x.ndim)),
        streamed(value, names, rest),
        *(streamed(as_lazy(i, x.spec), dims_of(i, len(shape)), []) for i in arrays.values()),
        shape=x.shape,
        chunks=own,
        traits=PURE,
        block_id=True,
        extra_bytes=points
        * (LOOKUP_BYTES * len(arrays) + 2 * math.prod(own[a] for a in rest) * x.dtype.itemsize),
    )


def _scatter(
    indexed: Sequence[Indexed],
    counting: Shape,
    chunk: ChunkArray,
    *streams: Iterator[Any],
    block_id: Shape,
) -> Any:
    result, axes = chunk.copy(), [*(each.axis for each in indexed), *counting]
    target = np.moveaxis(result, axes, range(len(axes)))
    coords = tuple(block_id[each.axis] for each in indexed)
    for value, *given in zip(*streams, strict=True):
        pairs = zip(given, indexed, strict=True)
        indices = [from_zero(index, each.axis, each.length) for index, each in pairs]
        offsets, inside = within(indexed, indices, coords, chunk.shape)
        shape = (value.shape[0], *(chunk.shape[axis] for axis in counting))
        found = np.nonzero(np.broadcast_to(inside, shape))
        key = (*(np.broadcast_to(each, shape)[found] for each in offsets), *found[1:])
        target[key] = np.broadcast_to(value, shape + value.shape[len(shape) :])[found]
    return result
