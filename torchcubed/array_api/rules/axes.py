"""Which axes a call adds, removes, moves or pairs. None stands for a new axis of length one."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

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
