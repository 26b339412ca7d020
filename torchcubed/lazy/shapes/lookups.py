"""Selecting by index arrays whose values are not known until a task has them.

A task goes through every chunk along the indexed axes. So if many tasks would, those axes are
first put into as few chunks as fit.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed import array_api
from torchcubed._task import note_fallback
from torchcubed.array_api.array import Array, device_of, is_numpy, node_of
from torchcubed.array_api.interop.fallback import on_host
from torchcubed.devices.driver import CPU
from torchcubed.kernels.evaluate import evaluate
from torchcubed.lazy.blockwise import aligned
from torchcubed.lazy.build import Chunk, Lazy, Shape, Stream, chunk_shape, task_memory
from torchcubed.lazy.chunking import chunk_room, consolidated, grown_room, rechunked
from torchcubed.lazy.operands import shrunk
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.shapes.keys import Dim, dims_of, from_zero
from torchcubed.lazy.shapes.moves import is_lazy, moved
from torchcubed.plan.declared import PURE

# What a task holds for each element of each index array, with its offsets and masks.
LOOKUP_BYTES = 40


class Indexed(NamedTuple):
    """An axis that an array indexes."""

    axis: int
    length: int
    step: int  # the length of its chunks


def looked_up(
    x: Lazy, arrays: dict[int, Any], counting: dict[int, Dim], shape: Shape
) -> tuple[Lazy, list[Hashable]]:
    """The selection and the names of its axes: the broadcast ones, and then the rest of `x`.

    `arrays` broadcast to `shape`, and each axis in `counting` lines up with a broadcast one.
    """
    dims = list(map(Dim, range(len(shape))))
    names: list[Hashable] = [counting.get(axis, axis) for axis in range(x.ndim)]
    rest = [axis for axis in range(x.ndim) if axis not in arrays and axis not in counting]
    x, steps = chunked_for_lookup(x, arrays, counting, shape)
    own = chunk_shape(x)
    wanted: dict[Hashable, int] = dict([*enumerate(own), *zip(dims, steps, strict=True)])
    named = [(array, dims_of(array, len(dims))) for array in arrays.values()]
    ((x, _), *indices), _, _ = aligned([(x, names), *named], wanted)
    out = [*dims, *rest]
    chunks = (*steps, *(own[axis] for axis in rest))
    indexed = tuple(Indexed(axis, x.shape[axis], own[axis]) for axis in arrays)
    result = moved(
        "take",
        partial(_look_up, indexed, tuple(counting.items()), len(dims)),
        Stream(x, [out.index(name) if name in out else None for name in names]),
        *(Chunk(array, [out.index(name) for name in its]) for array, its in indices),
        shape=(*shape, *(x.shape[axis] for axis in rest)),
        chunks=chunks,
        traits=PURE,
        extra_bytes=math.prod(steps) * LOOKUP_BYTES * len(arrays)
        + 2 * math.prod(chunks) * x.dtype.itemsize,
    )
    return result, out


def chunked_for_lookup(
    x: Lazy, arrays: dict[int, Any], counting: dict[int, Dim], shape: Shape
) -> tuple[Lazy, Shape]:
    """`x` in the chunks that the tasks read, and the chunks of the broadcast axes."""
    rest = [axis for axis in range(x.ndim) if axis not in arrays and axis not in counting]
    free = [d for d in range(len(shape)) if Dim(d) not in counting.values()]
    steps = _index_chunks(x, arrays, counting, shape, rest)
    rereads = math.prod(-(-shape[d] // steps[d]) for d in free)
    if rereads > 2 and any(chunk_shape(x)[axis] < x.shape[axis] for axis in arrays):
        x = rechunked(x, _fewest_chunks(x, list(arrays)))
        steps = _index_chunks(x, arrays, counting, shape, rest)
    shared = {axis: steps[dim.number] for axis, dim in counting.items()}
    return rechunked(x, [shared.get(a, n) for a, n in enumerate(chunk_shape(x))]), steps


def _index_chunks(
    x: Lazy, arrays: dict[int, Any], counting: dict[int, Dim], shape: Shape, rest: list[int]
) -> Shape:
    """Chunks for the broadcast axes: those of `x` or of an index, as large as is worth while."""
    own = chunk_shape(x)
    steps = dict(enumerate(shape))
    for array in filter(is_lazy, arrays.values()):
        named = zip(dims_of(array, len(shape)), array.shape, chunk_shape(array), strict=True)
        steps |= {dim.number: step for dim, length, step in named if length > 1}
    shared = {dim.number: own[axis] for axis, dim in counting.items()}
    room = min(
        grown_room(x) // math.prod(own[axis] for axis in rest),
        task_memory(x) // (3 * LOOKUP_BYTES * len(arrays)),
    )
    lengths = shrunk(shrunk(list((steps | shared).values()), room, keep=list(shared)), room)
    return consolidated(lengths, shape, room, [d for d in steps if d not in shared])


def _fewest_chunks(x: Lazy, axes: list[int]) -> Shape:
    whole = [x.shape[axis] if axis in axes else n for axis, n in enumerate(chunk_shape(x))]
    return shrunk(shrunk(whole, chunk_room(x), keep=axes), chunk_room(x))


def counted(length: int, dim: Dim, dims: int) -> np.ndarray:
    """An index that counts along one broadcast axis."""
    return np.arange(length).reshape([-1 if d == dim.number else 1 for d in range(dims)])


def within(
    indexed: Sequence[Indexed], indices: Sequence[Any], coords: Shape, shape: Shape
) -> tuple[list[Any], Any]:
    """Indices from the start of the chunk of this `shape` at `coords`, and which lie in it."""
    offsets, inside = [], True
    for (axis, _, step), index, coord in zip(indexed, indices, coords, strict=True):
        offset = index - coord * step
        inside = (offset >= 0) & (offset < shape[axis]) & inside
        offsets.append(np.clip(offset, 0, shape[axis] - 1))
    return offsets, inside


def _look_up(
    indexed: Sequence[Indexed],
    counting: Sequence[tuple[int, Dim]],
    dims: int,
    chunks: Iterator[Any],
    *given: Any,
) -> Any:
    indices = [from_zero(i, each.axis, each.length) for i, each in zip(given, indexed, strict=True)]
    axes = [*(each.axis for each in indexed), *(axis for axis, _ in counting)]
    counts = [-(-length // step) for _, length, step in indexed]
    chunk = np.moveaxis(next(chunks), axes, range(len(axes)))
    lengths = chunk.shape[len(indexed) : len(axes)]
    keys = [*indices, *(counted(n, d, dims) for n, (_, d) in zip(lengths, counting, strict=True))]
    shape = np.broadcast_shapes((1,) * dims, *(key.shape for key in keys))
    rest = chunk.shape[len(axes) :]
    if math.prod(counts) <= 1:
        return chunk[(*keys, ...)].reshape(shape + rest)

    # The points are sorted by their chunk, so that each chunk costs only as much as its own.
    namespace: Any = np if is_numpy(chunk) else array_api
    keys = [np.broadcast_to(namespace.asarray(key), shape).reshape(-1) for key in keys]
    order, sizes = _by_chunk(indexed, counts, keys)
    result, start = namespace.empty((len(order), *rest), dtype=chunk.dtype), 0
    for number, coords in enumerate(itertools.product(*map(range, counts))):
        if number:
            chunk = np.moveaxis(next(chunks), axes, range(len(axes)))
        if sizes[number]:
            members = order[start : (start := start + sizes[number])]
            corner = [coord * each.step for coord, each in zip(coords, indexed, strict=True)]
            pairs = itertools.zip_longest(keys, corner, fillvalue=0)
            result[members] = chunk[(*(key[members] - first for key, first in pairs), ...)]  # type: ignore[index]
        del chunk
    return result.reshape(shape + rest)


def _by_chunk(
    indexed: Sequence[Indexed], counts: Sequence[int], keys: Sequence[Any]
) -> tuple[Any, list[int]]:
    """The order that sorts points by the chunks that hold them, and how many each chunk holds."""
    owners: Any = 0
    for each, count, key in zip(indexed, counts, keys, strict=False):
        owners = owners * count + key // each.step
    total = math.prod(counts)
    owners = owners.astype(np.int16 if total < 2**15 else np.int64)
    sizes = np.bincount(owners, minlength=total)
    if isinstance(sizes, Array) and device_of(sizes) != CPU:
        note_fallback("take", "lazy indices decide shapes here, so counts were read on the CPU")
    return np.argsort(owners, kind="stable"), on_host(sizes).tolist()


def evaluated(chunk: ChunkArray) -> Any:
    """The chunk with what was recorded for it run, which lets go of the operands."""
    if isinstance(chunk, Array):
        evaluate([node_of(chunk)])
    return chunk
