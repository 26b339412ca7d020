"""From an index, as NumPy reads it, to what it selects along each axis."""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from torchcubed.array_api.keys import check_bounds
from torchcubed.lazy.build import Shape
from torchcubed.lazy.shapes.moves import INDEX, array_of, is_lazy

_INVALID = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or boolean "
    "arrays are valid indices"
)


class Dim(NamedTuple):
    """The name of an axis of the shape that the index arrays broadcast to."""

    number: int


class Key(NamedTuple):
    ranges: list[range]  # for each axis; all of one that an array indexes
    arrays: dict[int, Any]  # integers and masks, lazy or NumPy's, by the first axis that they index
    # The result's axes: an axis of the source, None for a new one, and ... for the broadcast ones.
    layout: list[Any]
    # True and False index no axis, but are broadcast with the arrays as shapes (1,) and (0,).
    flags: list[Shape]

    @property
    def sole_mask(self) -> tuple[int, Any] | None:
        if len(self.arrays) != 1 or self.flags:
            return None
        ((axis, array),) = self.arrays.items()
        return (axis, array) if array.dtype == bool else None

    def names(self, dims: int) -> list[Hashable]:
        """The layout, with a name for each broadcast axis."""
        broadcast = list(map(Dim, range(dims)))
        return [name for item in self.layout for name in (broadcast if item is ... else [item])]

    def result_shape(self, index_shape: Shape) -> Shape:
        lengths: dict[Hashable, int] = {None: 1} | {Dim(d): n for d, n in enumerate(index_shape)}
        lengths |= dict(enumerate(map(len, self.ranges)))
        return tuple(lengths[name] for name in self.names(len(index_shape)))


def parse(index: Any, shape: Shape) -> Key:
    items = [_item(each) for each in (index if isinstance(index, tuple) else (index,))]
    ellipses, used = sum(item is ... for item in items), sum(map(_axes_used, items))
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > len(shape):
        raise IndexError(
            f"too many indices for array: array is {len(shape)}-dimensional, "
            f"but {used} were indexed"
        )
    key, axis = Key([range(n) for n in shape], {}, [], []), 0
    advanced = []  # for each integer or array, its place in the index and in the layout
    for place, item in enumerate(items if ellipses else [*items, ...]):
        count = len(shape) - used if item is ... else _axes_used(item)
        if item is None:
            key.layout.append(None)
        elif item is ...:
            key.layout.extend(range(axis, axis + count))
        elif isinstance(item, slice):
            key.ranges[axis] = key.ranges[axis][item]
            key.layout.append(axis)
        else:
            advanced.append((place, len(key.layout)))
            _add(key, item, axis, shape[axis : axis + count])
        axis += count
    if key.arrays or key.flags:
        are_adjacent = advanced[-1][0] - advanced[0][0] < len(advanced)
        key.layout.insert(advanced[0][1] if are_adjacent else 0, ...)
    return key


def _add(key: Key, item: Any, axis: int, lengths: Shape) -> None:
    if isinstance(item, int):
        check_bounds(item, item, axis, lengths[0])
        key.ranges[axis] = range(item % lengths[0], item % lengths[0] + 1)
    elif not lengths:
        key.flags.append((int(bool(item)),))
    else:
        for offset, length in enumerate(lengths if item.dtype == bool else ()):
            if item.shape[offset] not in (length, 0):
                raise IndexError(
                    f"boolean index did not match indexed array along axis {axis + offset}; size "
                    f"of axis is {length} but size of corresponding boolean axis is "
                    f"{item.shape[offset]}"
                )
        key.arrays[axis] = item


def _item(item: Any) -> Any:
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if not isinstance(item, bool) and not hasattr(item, "shape") and hasattr(item, "__index__"):
        return operator.index(item)
    array = array_of(item)
    if not array.size and not hasattr(item, "dtype"):
        return array.astype(INDEX)
    if array.dtype.kind not in "biu":
        raise IndexError(_INVALID)
    is_integer = not array.ndim and array.dtype != bool and not is_lazy(array)
    return int(array) if is_integer else array


def _axes_used(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return 1 if isinstance(item, int | slice) or item.dtype != bool else int(item.ndim)


def from_zero(index: Any, axis: int, length: int) -> Any:
    """A checked copy of an index array, in which none counts from the end."""
    index = index.astype(INDEX)
    check_bounds(int(index.min()), int(index.max()), axis, length)
    return np.where(index < 0, index + length, index)


def index_shape(key: Key) -> Shape:
    """The shape that the key's arrays broadcast to. None of them is a mask."""
    shapes = [*(array.shape for array in key.arrays.values()), *key.flags]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(
            "shape mismatch: indexing arrays could not be broadcast together with shapes "
            + " ".join(map(str, shapes))
        ) from None


def dims_of(array: Any, count: int) -> list[Dim]:
    """The names of an index array's axes, among `count` broadcast ones."""
    return list(map(Dim, range(count - array.ndim, count)))


class Points(NamedTuple):
    """Index arrays that vary together, flattened. Those of `np.ix_` are each alone."""

    axes: list[int]
    dims: list[Dim]
    positions: list[np.ndarray]


def independent_points(arrays: dict[int, np.ndarray], shape: Shape, lengths: Shape) -> list[Points]:
    """Arrays that broadcast to `shape`, in sets that share no broadcast axis."""
    sets: list[tuple[set[int], set[Dim]]] = []
    for axis, array in arrays.items():
        named = zip(dims_of(array, len(shape)), array.shape, strict=True)
        axes, dims = {axis}, {dim for dim, n in named if n > 1}
        for other in [each for each in sets if each[1] & dims]:
            sets.remove(other)
            axes, dims = axes | other[0], dims | other[1]
        sets.append((axes, dims))
    found = []
    for axes, dims in sets:
        own = [n if Dim(d) in dims else 1 for d, n in enumerate(shape)]
        checked = (from_zero(arrays[axis], axis, lengths[axis]) for axis in sorted(axes))
        positions = [np.broadcast_to(each, own).ravel() for each in checked]
        found.append(Points(sorted(axes), sorted(dims), positions))
    return found


def counting_axes(arrays: dict[int, Any], shape: Shape, lengths: Shape) -> dict[int, Dim]:
    """The axes whose index just counts through them, as in `x[np.arange(len(x)), columns]`."""
    found: dict[int, Dim] = {}
    for axis, array in arrays.items():
        length = lengths[axis]
        if not is_lazy(array) and array.size == length > 1 and length in array.shape:
            dim = dims_of(array, len(shape))[array.shape.index(length)]
            if dim not in found.values() and np.array_equal(array.ravel(), np.arange(length)):
                found[axis] = dim
    return found
