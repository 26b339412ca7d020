"""NumPy's functions that are other spellings of indexing."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.array_api.rules.axes import lane_axis
from torchcubed.array_api.rules.keys import along
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.build import Lazy, Shape
from torchcubed.lazy.shapes.assignment import set_item
from torchcubed.lazy.shapes.axes import with_ndim
from torchcubed.lazy.shapes.indexing import get_item, positions_of
from torchcubed.lazy.shapes.keys import Dim
from torchcubed.lazy.shapes.lookups import counted
from torchcubed.lazy.shapes.masks import true_positions
from torchcubed.lazy.shapes.moves import INDEX, array_of, cast, is_lazy, lazy
from torchcubed.lazy.shapes.reshaping import ravel, reshape
from torchcubed.lazy.shapes.stacking import stack
from torchcubed.plan.declared import PURE


def with_axis(x: Lazy, axis: int | None) -> tuple[Lazy, int]:
    """The array and its non-negative axis, or for None the flattened array and its only one."""
    x = ravel(x) if axis is None else with_ndim(x, 1)
    return x, normalize_axis_index(axis or 0, x.ndim)


def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Lazy:
    """The elements at `indices` along an axis. With "wrap" or "clip" none is out of bounds.

    >>> np.take(cubed.arange(5, spec=spec), [7, 0], mode="wrap").tolist()
    [2, 0]
    """
    x, axis = with_axis(lazy(a, indices), axis)
    indices, length = _integers(indices, mode), x.shape[axis]
    if not length and indices.size and mode != "raise":
        raise IndexError("cannot do a non-empty take from an empty axes.")
    return get_item(x, along(axis, _brought_within(indices, length, mode)))


def _integers(indices: Any, mode: str) -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    array = array_of(indices)
    if array.dtype.kind not in "biu" and (array.size or hasattr(indices, "dtype")):
        raise TypeError(f"indices must be integers, not {array.dtype}")
    return cast(array, INDEX)


def _brought_within(indices: Any, length: int, mode: str) -> Any:
    if mode == "raise" or not length:
        return indices
    return indices % length if mode == "wrap" else indices.clip(0, length - 1)


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Lazy:
    """From each lane along an axis, the elements that the same lane of `indices` names.

    >>> x = cubed.asarray([[1, 5], [7, 2]], spec=spec)
    >>> np.take_along_axis(x, np.argmax(x, axis=1, keepdims=True), axis=1).tolist()
    [[5], [7]]
    """
    x = lazy(arr, indices)
    x = ravel(x) if axis is None else x
    return get_item(x, _key_along(x.shape, array_of(indices), axis or 0))


def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    """Assign to the elements of `arr` that `take_along_axis` would select.

    >>> x = cubed.asarray([[1, 5], [7, 2]], spec=spec)
    >>> np.put_along_axis(x, np.array([[1], [0]]), 0, axis=1)
    >>> x.tolist()
    [[1, 0], [0, 2]]
    """
    x = lazy(arr, indices, values)
    x = ravel(x) if axis is None else x
    result = set_item(x, _key_along(x.shape, array_of(indices), axis or 0), values)
    arr[...] = reshape(result, arr.shape)


def _key_along(shape: Shape, indices: Any, axis: int) -> tuple[Any, ...]:
    axis = lane_axis(len(shape), indices, axis)
    return tuple(
        indices if each == axis else counted(n, Dim(each), len(shape))
        for each, n in enumerate(shape)
    )


def compress(condition: Any, a: Any, axis: int | None = None) -> Lazy:
    """The slices along an axis for which `condition` is true. It may be shorter than the axis.

    >>> np.compress([False, True], cubed.arange(5, spec=spec)).tolist()
    [1]
    """
    (x, axis), mask = with_axis(lazy(a, condition), axis), _truth(condition)
    if mask.ndim != 1:
        raise ValueError("condition must be a 1-d array")
    length = x.shape[axis]
    if len(mask) > length and mask[length:].any():
        raise IndexError(f"condition is true beyond the end of axis {axis} with size {length}")
    return get_item(get_item(x, along(axis, slice(len(mask)))), along(axis, mask[:length]))


def extract(condition: Any, arr: Any) -> Lazy:
    """The elements for which `condition` is true, both flattened.

    >>> x = cubed.arange(5, spec=spec)
    >>> np.extract(x % 2, x).tolist()
    [1, 3]
    """
    return compress(_truth(condition).ravel(), arr)


def _truth(x: Any) -> Any:
    return cast(array_of(x), np.dtype(bool))


def nonzero(a: Any) -> tuple[Lazy, ...]:
    """Where the elements that are not zero are, along each axis. They are counted now.

    >>> [x.tolist() for x in np.nonzero(cubed.asarray([[0, 3], [4, 0]], spec=spec))]
    [[0, 1], [1, 0]]
    """
    x = lazy(a)
    if not x.ndim:
        raise ValueError("Calling nonzero on 0d arrays is not allowed. Use atleast_1d first")
    return positions_of(_truth(x))


def flatnonzero(a: Any) -> Lazy:
    """Where in the flattened array the elements that are not zero are.

    >>> np.flatnonzero(cubed.asarray([[0, 3], [4, 0]], spec=spec)).tolist()
    [1, 2]
    """
    return true_positions(_truth(lazy(a)))


def argwhere(a: Any) -> Lazy:
    """A row of coordinates for each element that is not zero.

    >>> np.argwhere(cubed.asarray([[0, 3], [0, 0]], spec=spec)).tolist()
    [[0, 1]]
    """
    x = lazy(a)
    return get_item(stack(nonzero(with_ndim(x, 1)), axis=1), along(1, slice(x.ndim)))


def choose(a: Any, choices: Any, *, mode: str = "raise") -> Lazy:
    """At each place, the element of the choice that `a` names there.

    >>> np.choose(cubed.asarray([1, 0], spec=spec), [[1, 2], [30, 40]]).tolist()
    [30, 2]
    """
    given = [x if isinstance(x, int | float | complex) else array_of(x) for x in choices]
    if not given:
        raise ValueError("choose needs at least one choice")
    dtype = np.result_type(*(getattr(x, "dtype", x) for x in given))
    index = _brought_within(_integers(a, mode), len(given), mode)
    index = index if any(map(is_lazy, given)) else lazy(index)
    arrays = [cast(x, dtype) for x in given]
    return pointwise("choose", partial(_chosen, mode), index, *arrays, dtype=dtype, traits=PURE)


def _chosen(mode: str, index: Any, *choices: Any) -> Any:
    if mode == "raise" and ((index < 0) | (index >= len(choices))).any():
        raise ValueError("invalid entry in choice array")
    result = choices[0]
    for number, choice in enumerate(choices):
        result = np.where(index == number, choice, result)
    return result
