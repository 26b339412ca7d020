"""Which axes a call works on, with NumPy's errors. None stands for a new axis of length one."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from torchcubed.array_api.operands import Axis
from torchcubed.array_api.views import Shape


def expanded_axes(ndim: int, axis: Any) -> list[int | None]:
    total = ndim + (1 if type(axis) is int else np.size(axis))
    new, old = normalize_axis_tuple(axis, total), iter(range(ndim))
    return [None if each in new else next(old) for each in range(total)]


def squeezed_axes(shape: Shape, axis: Axis) -> list[int]:
    if axis is None or (not shape and axis in (0, -1)):
        axis = [each for each, n in enumerate(shape) if n == 1]
    dropped = normalize_axis_tuple(axis, len(shape))
    if any(shape[each] != 1 for each in dropped):
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return [each for each in range(len(shape)) if each not in dropped]


def permuted_axes(ndim: int, axes: Axis) -> Sequence[int]:
    order = range(ndim)[::-1] if axes is None else normalize_axis_tuple(axes, ndim)
    if len(order) != ndim:
        raise ValueError("axes don't match array")
    return order


def moved_axes(ndim: int, source: Any, destination: Any) -> list[int]:
    sources = normalize_axis_tuple(source, ndim, "source")
    destinations = normalize_axis_tuple(destination, ndim, "destination")
    if len(sources) != len(destinations):
        raise ValueError("`source` and `destination` must have the same number of elements")
    moved = dict(zip(destinations, sources, strict=True))
    rest = (axis for axis in range(ndim) if axis not in sources)
    return [moved[axis] if axis in moved else next(rest) for axis in range(ndim)]


def paired_axes(label: str, a: Shape, b: Shape, axes: Any) -> tuple[Shape, Shape]:
    """The axes of each operand that a product sums over, from `axes` as `tensordot` takes it."""
    of_a, of_b = axes if np.iterable(axes) else (range(-operator.index(axes), 0), range(axes))
    of_a, of_b = normalize_axis_tuple(of_a, len(a)), normalize_axis_tuple(of_b, len(b))
    if [a[axis] for axis in of_a] != [b[axis] for axis in of_b]:
        raise ValueError(f"{label}: shape-mismatch for sum: axes {of_a} of {a} and {of_b} of {b}")
    return of_a, of_b


def joined_axis(shapes: list[Shape], axis: int) -> int:
    if not shapes:
        raise ValueError("need at least one array to concatenate")
    first = shapes[0]
    if not first:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis, len(first))
    for index, shape in enumerate(shapes):
        others_match = shape[:axis] == first[:axis] and shape[axis + 1 :] == first[axis + 1 :]
        if len(shape) != len(first) or not others_match:
            raise ValueError(
                "all the input array dimensions except for the concatenation axis must match "
                f"exactly, but array 0 has shape {first} and array {index} has shape {shape}"
            )
    return axis


def rolled_axes(shape: Shape, shift: Any, axis: Any) -> dict[int, int]:
    """How far `roll` moves each axis that it changes, in order. An axis may be named twice."""
    pairs = np.broadcast(shift, normalize_axis_tuple(axis, len(shape), allow_duplicate=True))
    if pairs.ndim > 1:
        raise ValueError("'shift' and 'axis' should be scalars or 1D sequences")
    distances = [0] * len(shape)
    for distance, each in pairs:
        distances[each] = (distances[each] + int(distance)) % max(shape[each], 1)
    return {each: distance for each, distance in enumerate(distances) if distance}


def grid_axes(count: int, indexing: str) -> list[int]:
    """The axis along which each of `meshgrid`'s results varies."""
    if indexing not in ("xy", "ij"):
        raise ValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = list(range(count))
    return axes if indexing == "ij" else axes[1::-1] + axes[2:]


def lane_axis(ndim: int, indices: Any, axis: int) -> int:
    """The axis of `take_along_axis` or `put_along_axis`, whose indices this checks."""
    axis = normalize_axis_index(axis, ndim)
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if len(indices.shape) != ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    return axis
