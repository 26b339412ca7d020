"""`x[key] = value`, as a new array in the chunks of `x`."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.rules.keys import along
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.build import Block, Chunk, Lazy, Shape, Spans, chunk_shape, cuts_of
from torchcubed.lazy.chunking import rechunked, recut
from torchcubed.lazy.operands import as_lazy
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.recipes import snapshot
from torchcubed.lazy.shapes.broadcasting import broadcast_to
from torchcubed.lazy.shapes.indexing import split_for_lookup, unlisted_mask, without_masks
from torchcubed.lazy.shapes.keys import Dim, Key, independent_points, index_shape, parse
from torchcubed.lazy.shapes.masks import MASK_BYTES, flattened, recounted
from torchcubed.lazy.shapes.moves import array_of, cast, lazy, moved, replaced
from torchcubed.lazy.shapes.placing import placed
from torchcubed.lazy.shapes.reshaping import reshape
from torchcubed.lazy.shapes.scattering import scattered
from torchcubed.lazy.shapes.views import in_order, rearranged, viewed
from torchcubed.plan.declared import PURE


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
