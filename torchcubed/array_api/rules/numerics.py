"""Weighted averages, integrals and equality."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from torchcubed.array_api.operands import Axis
from torchcubed.array_api.rules.keys import along
from torchcubed.array_api.views import Shape


def weights_along(xp: Any, weights: Any, shape: Shape, axis: Axis) -> Any:
    """The weights of `average`, laid out to broadcast against an array of this shape."""
    if weights.shape == shape:
        return weights
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    axes = normalize_axis_tuple(axis, len(shape))
    if weights.shape != tuple(shape[each] for each in axes):
        raise ValueError(
            "Shape of weights must be consistent with shape of a along specified axis."
        )
    new = tuple(each for each in range(len(shape)) if each not in axes)
    return xp.expand_dims(xp.permute_dims(weights, np.argsort(axes).tolist()), axis=new)


def normalised(total: Any, scale: Any) -> Any:
    """A weighted sum over the sum of its weights. This reads the values, so it takes chunks."""
    if np.any(scale == 0):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return total / scale


def trapezoid(xp: Any, y: Any, x: Any, dx: Any, axis: int) -> Any:
    index = normalize_axis_index(axis, y.ndim)
    if x is not None and x.ndim == 1:
        dx = xp.diff(x)[(..., *[None] * (y.ndim - 1 - index))]
    elif x is not None:
        dx = xp.diff(x, axis=axis)
    heights = y[along(index, slice(1, None))] + y[along(index, slice(-1))]
    return xp.sum(heights * dx / 2.0, axis=axis)


def same_elements(a: Any, b: Any, equal_nan: bool) -> Any:
    return (a == b) | ((a != a) & (b != b)) if equal_nan else a == b
