"""`x[key] = value`, as a new array in the chunks of `x`."""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed.array_api.rules.keys import along
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.build import (
    Along,
    Block,
    Chunk,
    Lazy,
    Shape,
    Spans,
    Stream,
    chunk_ranges,
    chunk_shape,
    cuts_of,
)
from torchcubed.lazy.chunking import can_read_in, chunk_room, rechunked, recut
from torchcubed.lazy.operands import as_lazy
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.recipes import snapshot
from torchcubed.lazy.shapes.broadcasting import broadcast_to
from torchcubed.lazy.shapes.gathering import INDEX_BYTES, gathered, most_positions
from torchcubed.lazy.shapes.indexing import split_for_lookup, unlisted_mask, without_masks
from torchcubed.lazy.shapes.keys import (
    Dim,
    Key,
    Points,
    dims_of,
    from_zero,
    independent_points,
    index_shape,
    parse,
)
from torchcubed.lazy.shapes.lookups import LOOKUP_BYTES, Indexed, chunked_for_lookup, within
from torchcubed.lazy.shapes.masks import MASK_BYTES, flattened, recounted
from torchcubed.lazy.shapes.moves import across, array_of, cast, lazy, moved
from torchcubed.lazy.shapes.reshaping import reshape
from torchcubed.lazy.shapes.views import in_order, rearranged, viewed
from torchcubed.plan.declared import PURE
from torchcubed.plan.grid import replaced


def set_item(x: Any, key: Any, value: Any) -> Lazy:
    """What `x` would be after `x[key] = value`. Of several writes to an element the last holds.

    >>> x = cubed.arange(5, chunks=2, spec=spec)
    >>> x[x > 2] = 0
    >>> x[[0, 1]] = [8, 9]
    >>> x.tolist()
    [8, 9, 2, 0, 0]
    """
    x = snapshot(lazy(x, value, *(key if isinstance(key, tuple) else (key,))))
    key = parse(key, x.shape)
    value = as_lazy(cast(value, x.dtype), x.spec)
    if found := unlisted_mask(key):
        return _in_ranges(x, key, _masked(viewed("index", x, key.ranges), key, *found, value))
    key = without_masks(key)
    shape = index_shape(key)
    names, selected = key.names(len(shape)), key.result_shape(shape)
    value = _fitted(value, selected)
    if 0 in selected:
        return x
    if lookup := split_for_lookup(key.arrays, shape, x.shape):
        part = viewed("index", x, key.ranges)
        return _in_ranges(x, key, scattered(part, *lookup, shape, value, names))

    # The value gets an axis for each of those of x. Points lie along the first of theirs.
    sets = independent_points(key.arrays, shape, x.shape)
    dims = {points.axes[0]: points.dims for points in sets}
    bundles: list[Any] = [dims.get(axis, [axis]) for axis in range(x.ndim)]
    value = in_order(value, names, [name for bundle in bundles for name in bundle])
    lengths, stretched, flat = iter(value.shape), [], []
    for axis, bundle in enumerate(bundles):
        own = [next(lengths) for _ in bundle]
        if axis in dims and math.prod(own) > 1:
            own = [shape[dim.number] for dim in bundle]
        stretched += own
        flat.append(math.prod(own))
    return placed(x, key.ranges, sets, reshape(broadcast_to(value, stretched), flat))


def _fitted(value: Lazy, shape: Shape) -> Lazy:
    """`value` with as many axes as `shape`, to which it must broadcast."""
    extra = value.ndim - len(shape)
    pairs = zip(value.shape[::-1], (*shape[::-1], *[1] * extra), strict=False)
    if any(own not in (1, wanted) for own, wanted in pairs):
        raise ValueError(
            f"could not broadcast input array from shape {value.shape} into shape {shape}"
        )
    return rearranged("index", value, [a if a >= 0 else None for a in range(extra, value.ndim)])


def _in_ranges(x: Lazy, key: Key, part: Lazy) -> Lazy:
    if key.ranges == [range(n) for n in x.shape]:
        return rechunked(part, chunk_shape(x))
    return placed(x, key.ranges, [], part) if part.size else x


def _masked(x: Lazy, key: Key, axis: int, mask: Any, value: Lazy) -> Lazy:
    """The mask is counted only if there is a value for each of its true elements."""
    names: list[Hashable] = key.names(1)
    from_end = names.index(Dim(0)) - len(names)
    count = value.shape[from_end] if value.ndim >= -from_end else 1
    order = replaced(range(x.ndim), axis, Dim(0), count=mask.ndim)
    if count == 1:
        value = in_order(_fitted(value, key.result_shape((1,))), names, range(x.ndim))
        if not (x.size and mask.size):
            return x
        mask = array_of(mask)[(..., *[None] * (x.ndim - axis - mask.ndim))]
        by_axis = dict(zip(range(-x.ndim, 0), chunk_shape(x), strict=True))
        return pointwise("setitem", _where, x, mask, value, dtype=x.dtype, chunks=by_axis)
    if not mask.size:
        _fitted(value, key.result_shape((0,)))
        return x
    flat, counted = flattened(x, axis, mask)
    value = in_order(_fitted(value, key.result_shape((counted.total,))), names, order)
    if not (x.size and count):
        return x
    chunks = chunk_shape(flat)
    pairs = zip(replaced(cuts_of(flat), axis, chunks[axis]), value.shape, strict=True)
    wanted = [cut if length > 1 else 1 for cut, length in pairs]
    spans = Spans(axis, counted.edges[:-1], counted.edges[1:])
    result = moved(
        "setitem",
        partial(_spread, axis),
        Chunk(flat, range(flat.ndim)),
        Chunk(counted.mask, [axis]),
        Block(recut(value, wanted), replaced(range(flat.ndim), axis, spans)),
        shape=flat.shape,
        chunks=cuts_of(flat),
        by_edges=True,
        traits=PURE,
        extra_bytes=chunks[axis] * MASK_BYTES,
    )
    return reshape(result, x.shape)


def _where(chunk: ChunkArray, mask: Any, value: Any) -> Any:
    if isinstance(chunk, dict):
        return {field: _where(each, mask, value[field]) for field, each in chunk.items()}
    return np.where(mask, value, chunk)


def _spread(axis: int, chunk: ChunkArray, mask: Any, values: Any) -> Any:
    found, result = recounted(mask, values.shape[axis]), chunk.copy()
    result[along(axis, found)] = values
    return result


# Assigning by index arrays whose values are not known until a task has them.
#
# The task of each chunk goes through all the indices that might fall in it.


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


# Assigning to ranges and to points that are in memory, so that what each task reads is known.


class _Sorted(NamedTuple):
    """Distinct points in C order, with a row of positions for each of their axes."""

    axes: Shape
    positions: np.ndarray


def placed(x: Lazy, ranges: Sequence[range], sets: Sequence[Points], value: Lazy) -> Lazy:
    """`value` has the axes of `x`, with each set of points along the first of its axes."""
    turned = [
        range(n)[:: 1 if r.step > 0 else -1] for n, r in zip(value.shape, ranges, strict=True)
    ]
    value = viewed("setitem", value, turned)
    return _in_passes(x, [r if r.step > 0 else r[::-1] for r in ranges], sets, [], value)


def _in_passes(
    x: Lazy, ranges: list[range], sets: Sequence[Points], done: list[_Sorted], value: Lazy
) -> Lazy:
    """A task reads the values for its chunk's stretch of the points' first axis.

    Where those are more than it can hold, they are written in several passes.
    """
    if not sets:
        return _written(x, ranges, done, value)
    axes, positions = sets[0].axes, np.stack(sets[0].positions)
    first = axes[0]
    flat = np.ravel_multi_index(tuple(positions), [x.shape[axis] for axis in axes])
    lasts = len(flat) - 1 - np.unique(flat[::-1], return_index=True)[1]
    stretches = positions[0, lasts] // chunk_shape(x)[first]
    most = min(chunk_room(x) // across(x, *axes), most_positions(x))
    passes = (np.arange(len(lasts)) - np.searchsorted(stretches, stretches)) // most
    for number in range(int(passes.max()) + 1):
        chosen = lasts[passes == number]
        part = gathered(value, [first], [chosen]) if value.shape[first] > 1 else value
        points = _Sorted(tuple(axes), positions[:, chosen])
        x = _in_passes(x, ranges, sets[1:], [*done, points], part)
    return x


def _written(x: Lazy, ranges: list[range], sets: list[_Sorted], value: Lazy) -> Lazy:
    chunks, firsts = chunk_shape(x), {each.axes[0]: each.positions[0] for each in sets}
    reads: list[Along] = []
    longest = []
    for axis, chosen in enumerate(ranges):
        edges = np.stack(chunk_ranges(x.shape[axis], chunks[axis]))
        if axis in firsts:
            starts, stops = np.searchsorted(firsts[axis], edges)
        else:
            starts, stops = _count_before(chosen, edges)
        reads.append(Spans(axis, starts, stops) if value.shape[axis] > 1 else None)
        longest.append(int((stops - starts).max()))
    lengths = [min(pair) for pair in zip(longest, value.shape, strict=True)]
    if not can_read_in(value, lengths):
        value = rechunked(value, lengths)
    return moved(
        "setitem",
        partial(_write, tuple(ranges), tuple(sets), chunks),
        Chunk(x, range(x.ndim)),
        Block(value, reads),
        shape=x.shape,
        chunks=chunks,
        block_id=True,
        extra_bytes=sum(longest[axis] for axis in firsts) * INDEX_BYTES
        + (math.prod(lengths) * x.dtype.itemsize if sets else 0),
    )


def _count_before(chosen: range, edges: Any) -> Any:
    return np.clip(-((chosen.start - edges) // chosen.step), 0, len(chosen))


def _write(
    ranges: Sequence[range],
    sets: Sequence[_Sorted],
    chunks: Shape,
    chunk: ChunkArray,
    value: Any,
    *,
    block_id: Shape,
) -> Any:
    starts = np.multiply(block_id, chunks)
    indexed = [axis for each in sets for axis in each.axes]
    key: list[Any] = []
    for number, (axes, positions) in enumerate(sets):
        first, corner = axes[0], starts[list(axes), None]
        lower, upper = np.searchsorted(positions[0], starts[first] + np.array([0, chunks[first]]))
        offsets = positions[:, lower:upper] - corner
        inside = ((offsets >= 0) & (offsets < np.take(chunks, axes)[:, None])).all(0)
        if not inside.any():
            return chunk
        if value.shape[first] > 1 and not inside.all():
            value = value[along(first, np.flatnonzero(inside))]
        key += [row.reshape(replaced([1] * len(sets), number, -1)) for row in offsets[:, inside]]
    for axis, (chosen, start) in enumerate(zip(ranges, starts.tolist(), strict=True)):
        if axis not in indexed:
            own = chosen[slice(*_count_before(chosen, start + np.array([0, chunks[axis]])))]
            if not own:
                return chunk
            key.append(slice(own[0] - start, own[-1] - start + 1, own.step))
    result, front = chunk.copy(), range(len(indexed))
    value = np.moveaxis(value, indexed, front)
    ones = [indexed.index(axis) for each in sets for axis in each.axes[1:]]
    np.moveaxis(result, indexed, front)[(*key, ...)] = value.squeeze(tuple(ones))
    return result
