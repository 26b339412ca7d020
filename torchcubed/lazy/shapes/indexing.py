"""`x[key]`, for every key that NumPy takes."""

import math
import operator
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.rules.keys import check_bounds
from torchcubed.chunks.packed_records import is_split
from torchcubed.lazy.blockwise import blockwise, pointwise
from torchcubed.lazy.build import Lazy, Shape
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.lazy.shapes.finer_forms import form_for
from torchcubed.lazy.shapes.gathering import gathered
from torchcubed.lazy.shapes.keys import (
    Dim,
    Key,
    counting_axes,
    independent_points,
    index_shape,
    parse,
)
from torchcubed.lazy.shapes.lookups import looked_up
from torchcubed.lazy.shapes.masks import masked, true_positions
from torchcubed.lazy.shapes.moves import INDEX, is_lazy, lazy, without_elements
from torchcubed.lazy.shapes.reshaping import reshape
from torchcubed.lazy.shapes.views import in_order, viewed
from torchcubed.plan.grid import replaced

# The positions of a mask take many times its own memory, so a larger one is used as it is.
_LARGEST_LISTED_MASK = 1 << 20


def get_item(x: Any, key: Any) -> Lazy:
    """`x[key]`. A lazy mask is counted now, since that gives the shape; all else stays lazy.

    >>> x = cubed.arange(6, chunks=4, spec=spec)
    >>> x[::-2].tolist(), x[[4, 0, 4]].tolist(), x[x > 3].tolist()
    ([5, 3, 1], [4, 0, 4], [4, 5])
    """
    x = lazy(x, *(key if isinstance(key, tuple) else (key,)))
    if isinstance(key, str) and x.dtype.names:
        return _field_of(x, key)
    key = parse(key, x.shape)
    x = form_for(x, key.ranges)
    if ... not in key.layout:
        return viewed("index", x, key.ranges, key.layout)
    names: list[Hashable]
    if found := unlisted_mask(key):
        axis, mask = found
        x = masked(viewed("index", x, key.ranges), axis, mask)
        names = list(replaced(range(len(key.ranges)), axis, Dim(0), count=mask.ndim))
        shape: tuple[int, ...] = (x.shape[axis],)
    else:
        key = without_masks(key)
        shape = index_shape(key)
        if 0 in shape:
            return without_elements(x, key.result_shape(shape))
        x, names = _selected(viewed("index", x, key.ranges), key.arrays, shape)
    return in_order(x, names, key.names(len(shape)))


def _field_of(x: Lazy, name: str) -> Lazy:
    """The axes of a field that has a shape come after those of the array."""
    field, take = x.dtype[name], partial(_field, name)
    if not field.shape:
        return pointwise("index", take, x, dtype=field)
    axes, own = range(x.ndim), dict(enumerate(field.shape, x.ndim))
    return blockwise("index", take, [*axes, *own], (x, axes), dtype=field.base, new_axes=own)


def _field(name: str, chunk: ChunkArray) -> Any:
    field = chunk[name]
    if not is_split(field.dtype):
        return field
    return {each: field[each] for each in field.dtype.names or ()}


def unlisted_mask(key: Key) -> tuple[int, Any] | None:
    """The key's only array and its first axis, if that is a mask whose positions are not listed."""
    found = key.sole_mask
    return found if found and (is_lazy(found[1]) or found[1].size > _LARGEST_LISTED_MASK) else None


def without_masks(key: Key) -> Key:
    arrays: dict[int, Any] = {}
    for axis, array in key.arrays.items():
        arrays |= enumerate(positions_of(array) if array.dtype == bool else [array], axis)
    return key._replace(arrays=arrays)


def positions_of(mask: Any) -> tuple[Any, ...]:
    """Where a mask is true, along each of its axes."""
    if not is_lazy(mask):
        return np.nonzero(mask)
    flat, positions = true_positions(mask), []
    for length in mask.shape[:0:-1]:
        positions.append(pointwise("nonzero", operator.mod, flat, length or 1, dtype=INDEX))
        flat = pointwise("nonzero", operator.floordiv, flat, length or 1, dtype=INDEX)
    return (flat, *positions[::-1])


def split_for_lookup(
    arrays: dict[int, Any], shape: Shape, lengths: Shape
) -> tuple[dict[int, Any], dict[int, Dim]] | None:
    """If tasks must look at the indices: the arrays that they get, and the axes that just count."""
    counting = counting_axes(arrays, shape, lengths)
    others = {axis: array for axis, array in arrays.items() if axis not in counting}
    for axis, array in others.items():
        ends = (0, 0) if is_lazy(array) else (int(array.min()), int(array.max()))
        check_bounds(*ends, axis, lengths[axis])
    # As in `take_along_axis`, where listing each point's coordinates would take too much memory.
    lines_up = len(shape) > 1 and counting and any(a.shape == shape for a in others.values())
    return (others, counting) if lines_up or any(map(is_lazy, others.values())) else None


def _selected(x: Lazy, arrays: dict[int, Any], shape: Shape) -> tuple[Lazy, list[Hashable]]:
    """What the integer arrays select, and the names of its axes."""
    lookup = split_for_lookup(arrays, shape, x.shape)
    if not x.size:
        rest = [axis for axis in range(x.ndim) if axis not in arrays]
        empty = without_elements(x, (*shape, *(x.shape[axis] for axis in rest)))
        return empty, [*map(Dim, range(len(shape))), *rest]
    if lookup:
        return looked_up(x, *lookup, shape)
    found = independent_points(arrays, shape, x.shape)
    names: list[Hashable] = list(range(x.ndim))
    # What shrinks the array most goes first.
    found.sort(key=lambda each: len(each.positions[0]) / math.prod(x.shape[a] for a in each.axes))
    for axes, dims, positions in found:
        places, lengths = list(map(names.index, axes)), [shape[dim.number] for dim in dims]
        x = gathered(x, places, positions, row=math.prod(lengths[1:]))
        x = reshape(x, replaced(x.shape, places[0], *lengths))
        names = list(replaced([n for n in names if n not in axes[1:]], places[0], *dims))
    return x, names
