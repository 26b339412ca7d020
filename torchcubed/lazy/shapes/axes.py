"""Moving, reversing, adding and removing axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from torchcubed.array_api.rules.axes import expanded_axes, moved_axes, permuted_axes, squeezed_axes
from torchcubed.lazy.build import Lazy, Shape
from torchcubed.lazy.shapes.moves import array_of, lazy, stand_in
from torchcubed.lazy.shapes.views import rearranged, viewed

Axes = int | Sequence[int]


def shape(a: Any) -> Shape:
    """The length of each axis.

    >>> np.shape(cubed.ones((2, 3), spec=spec))
    (2, 3)
    """
    return tuple(array_of(a).shape)


def ndim(a: Any) -> int:
    """The number of axes.

    >>> np.ndim(cubed.ones((2, 3), spec=spec))
    2
    """
    return len(shape(a))


def size(a: Any, axis: Any = None) -> int:
    """The number of elements, in all or along an axis.

    >>> np.size(cubed.ones((2, 3), spec=spec))
    6
    """
    return int(np.size(stand_in(shape(a)), axis))


def transpose(a: Any, axes: Axes | None = None) -> Lazy:
    """Permute the axes, by default into reverse order.

    >>> np.transpose(cubed.ones((2, 3), spec=spec)).shape
    (3, 2)
    """
    a = lazy(a)
    return rearranged("transpose", a, permuted_axes(a.ndim, axes))


permute_dims = transpose


def matrix_transpose(x: Any, /) -> Lazy:
    """Swap the last two axes.

    >>> np.matrix_transpose(cubed.ones((4, 2, 3), spec=spec)).shape
    (4, 3, 2)
    """
    if ndim(x) < 2:
        raise ValueError(f"Input array must be at least 2-dimensional, but it is {ndim(x)}")
    return swapaxes(x, -1, -2)


def moveaxis(a: Any, source: Axes, destination: Axes) -> Lazy:
    """Move axes to new places, and keep the others in their order.

    >>> np.moveaxis(cubed.ones((4, 2, 3), spec=spec), 0, -1).shape
    (2, 3, 4)
    """
    return transpose(a, moved_axes(ndim(a), source, destination))


def swapaxes(a: Any, axis1: int, axis2: int) -> Lazy:
    """Swap two axes.

    >>> np.swapaxes(cubed.ones((4, 2, 3), spec=spec), 0, 2).shape
    (3, 2, 4)
    """
    return transpose(a, np.swapaxes(_numbered(a), axis1, axis2).shape)


def rollaxis(a: Any, axis: int, start: int = 0) -> Lazy:
    """Move an axis to just before the one that is now at `start`.

    >>> np.rollaxis(cubed.ones((4, 2, 3), spec=spec), 2).shape
    (3, 4, 2)
    """
    return transpose(a, np.rollaxis(_numbered(a), axis, start).shape)


def _numbered(a: Any) -> np.ndarray:
    """An array in which each axis is as long as its number, which shows where NumPy moves it."""
    return stand_in(range(ndim(a)))


def expand_dims(a: Any, axis: Axes = 0) -> Lazy:
    """Insert axes of length one.

    >>> np.expand_dims(cubed.ones(3, spec=spec), (0, 2)).shape
    (1, 3, 1)
    """
    a = lazy(a)
    return rearranged("expand_dims", a, expanded_axes(a.ndim, axis))


def squeeze(a: Any, axis: Axes | None = None) -> Lazy:
    """Remove axes of length one, by default all of them.

    >>> np.squeeze(cubed.ones((1, 3, 1), spec=spec)).shape
    (3,)
    """
    a = lazy(a)
    return rearranged("squeeze", a, squeezed_axes(a.shape, axis))


def with_ndim(x: Lazy, count: int) -> Lazy:
    """`x` with leading axes of length one, until it has at least `count`."""
    return expand_dims(x, tuple(range(count - x.ndim)))


def atleast_1d(*arys: Any) -> Any:
    """Each array with at least one axis.

    >>> np.atleast_1d(cubed.asarray(1, spec=spec)).shape
    (1,)
    """
    return _one_or_all([with_ndim(lazy(x, *arys), 1) for x in arys])


def atleast_2d(*arys: Any) -> Any:
    """Each array with at least two axes.

    >>> np.atleast_2d(cubed.ones(3, spec=spec)).shape
    (1, 3)
    """
    return _one_or_all([with_ndim(lazy(x, *arys), 2) for x in arys])


def atleast_3d(*arys: Any) -> Any:
    """Each array with at least three axes.

    >>> np.atleast_3d(cubed.ones(3, spec=spec)).shape
    (1, 3, 1)
    """
    added = {0: (0, 1, 2), 1: (0, 2), 2: (2,)}
    return _one_or_all([expand_dims(lazy(x, *arys), added.get(ndim(x), ())) for x in arys])


def _one_or_all(arrays: list[Lazy]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def flip(m: Any, axis: Axes | None = None) -> Lazy:
    """Reverse the order along some axes, by default all.

    >>> np.flip(cubed.arange(3, spec=spec)).tolist()
    [2, 1, 0]
    """
    m = lazy(m)
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return viewed("flip", m, [range(n)[:: -1 if a in axes else 1] for a, n in enumerate(m.shape)])


def flipud(m: Any) -> Lazy:
    """Reverse the first axis.

    >>> np.flipud(cubed.asarray([[1, 2], [3, 4]], spec=spec)).tolist()
    [[3, 4], [1, 2]]
    """
    return flip(m, 0)


def fliplr(m: Any) -> Lazy:
    """Reverse the second axis.

    >>> np.fliplr(cubed.asarray([[1, 2], [3, 4]], spec=spec)).tolist()
    [[2, 1], [4, 3]]
    """
    return flip(m, 1)


def rot90(m: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Lazy:
    """Turn by `k` quarters, from the first of `axes` towards the second.

    >>> np.rot90(cubed.asarray([[1, 2], [3, 4]], spec=spec)).tolist()
    [[2, 4], [1, 3]]
    """
    np.rot90(stand_in(shape(m)), k, axes)  # type: ignore[arg-type, call-overload]
    first, second = (normalize_axis_index(axis, ndim(m)) for axis in axes)
    m, flipped = lazy(m), [(), (second,), (first, second), (first,)][k % 4]
    ranges = [range(n)[:: -1 if a in flipped else 1] for a, n in enumerate(m.shape)]
    swapped = {first: second, second: first} if k % 2 else {}
    return viewed("rot90", m, ranges, [swapped.get(a, a) for a in range(m.ndim)])
