"""From an index of a lazy array to the names of its result's axes, and to sets of points."""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from torchcubed.array_api.rules import keys
from torchcubed.lazy.build import Shape
from torchcubed.lazy.shapes.moves import INDEX, array_of, is_lazy


class Dim(NamedTuple):
    """The name of an axis of the shape that the index arrays broadcast to."""

    number: int


class Key(keys.Key):
    """An index of a lazy array. Its arrays are lazy or NumPy's, and its flags are NumPy's."""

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
    return Key(*keys.parse_key(items, shape))


def _item(item: Any) -> Any:
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if not isinstance(item, bool) and not hasattr(item, "shape") and hasattr(item, "__index__"):
        return operator.index(item)
    array = array_of(item)
    if not array.size and not hasattr(item, "dtype"):
        return array.astype(INDEX)
    if array.dtype.kind not in "biu":
        raise IndexError(keys.INVALID_INDEX)
    if not array.ndim and array.dtype == bool:
        return np.asarray(bool(array))
    return array if array.ndim or is_lazy(array) else int(array)


def from_zero(index: Any, axis: int, length: int) -> Any:
    """A checked copy of an index array, in which none counts from the end."""
    index = index.astype(INDEX)
    keys.check_bounds(int(index.min()), int(index.max()), axis, length)
    return np.where(index < 0, index + length, index)


def index_shape(key: Key) -> Shape:
    """The shape that the key's arrays broadcast to. None of them is a mask."""
    flags = ((int(flag),) for flag in key.flags)
    return keys.broadcast_indices([*(array.shape for array in key.arrays.values()), *flags])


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
