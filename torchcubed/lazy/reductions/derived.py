"""Reductions that are a little arithmetic around rows of the table."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from torchcubed.array_api.operands import WEAK_TYPES, Axis
from torchcubed.lazy import shapes
from torchcubed.lazy.blockwise import blockwise, pointwise
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import lazy_of
from torchcubed.lazy.reductions import functions
from torchcubed.lazy.reductions.axes import numpys_answer, reduced_axes
from torchcubed.lazy.reductions.request import DType, cast, is_nan, widened
from torchcubed.plan.declared import CHEAP, PURE


def ptp(a: Any, axis: Axis = None, *, keepdims: bool = False, split_every: Any = None) -> Lazy:
    """The greatest value less the least.

    >>> torchcubed.lazy.ptp(cubed.asarray([4, 1, 9], chunks=2, spec=spec)).compute().tolist()
    8
    """
    x, options = lazy_of(a), {"keepdims": keepdims, "split_every": split_every}
    ends = functions.max(x, axis, **options), functions.min(x, axis, **options)
    return _elementwise("ptp", np.subtract, *ends)


def average(
    a: Any,
    axis: Axis = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """The weighted mean, and with `returned` also the sum of the weights.

    >>> x = cubed.asarray([1, 2, 6], chunks=2, spec=spec)
    >>> torchcubed.lazy.average(x, weights=[2, 1, 1]).compute().tolist()
    2.5
    """
    x = lazy_of(a, weights)
    axes = reduced_axes(axis, x.ndim)
    if weights is None:
        mean = functions.mean(x, axes, keepdims=keepdims)
        scale: Any = mean.dtype.type(math.prod(x.shape[each] for each in axes))
    else:
        w = _weights_along(lazy_of(weights, x), x, axis)
        dtype = numpys_answer(np.average, np.ones((1, 1), x.dtype), 1, np.ones(1, w.dtype)).dtype
        wide = widened(dtype)
        terms = pointwise("average", partial(_weighted, wide), x, w, dtype=wide)
        total = functions.sum(terms, axes, keepdims=keepdims)
        scale = functions.sum(w, axes, wide, keepdims=keepdims)
        mean = pointwise("average", _normalised, total, scale, dtype=dtype, traits=PURE)
    if not returned:
        return mean
    return mean, pointwise("average", _spread_over, scale, mean, dtype=mean.dtype)


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Lazy:
    """Whether all elements are equal within the tolerances, as a lazy scalar.

    >>> bool(torchcubed.lazy.allclose(cubed.asarray([1.0, 1 + 1e-9], spec=spec), 1))
    True
    """
    close = partial(np.isclose, equal_nan=equal_nan)
    return functions.all(pointwise("allclose", close, a, b, rtol, atol, dtype=bool))


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Lazy:
    """Whether the shapes and all elements are equal, as a lazy scalar.

    >>> bool(torchcubed.lazy.array_equal(cubed.asarray([1, 2], spec=spec), [1, 2]))
    True
    """
    x, y = lazy_of(a1, a2), lazy_of(a2, a1)
    if x.shape != y.shape:
        return lazy_of(False, x)
    return functions.all(pointwise("array_equal", partial(_same, equal_nan), x, y, dtype=bool))


def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Lazy:
    """The sum along a diagonal.

    >>> torchcubed.lazy.trace(cubed.asarray([[1, 2], [3, 4]], spec=spec)).compute().tolist()
    5
    """
    return functions.sum(shapes.diagonal(lazy_of(a), offset, axis1, axis2), -1, dtype)


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Lazy:
    """The integral along an axis, by the trapezoidal rule.

    >>> torchcubed.lazy.trapezoid(cubed.asarray([1, 2, 3], spec=spec), dx=2).compute().tolist()
    8.0
    """
    y = lazy_of(y, x, dx)
    axis = normalize_axis_index(axis, y.ndim) - y.ndim
    if x is not None:
        x = lazy_of(x, y)
        if x.ndim == 1:
            x = shapes.reshape(x, (x.size, *[1] * (-axis - 1)))
        dx = _elementwise("trapezoid", np.subtract, *_neighbours(x, axis))
    elif type(dx) not in WEAK_TYPES:
        dx = lazy_of(dx, y)
    return functions.sum(_elementwise("trapezoid", _area, dx, *_neighbours(y, axis)), axis)


def _elementwise(label: str, function: Any, *operands: Any) -> Lazy:
    stand_ins = [x if type(x) in WEAK_TYPES else np.ones(1, x.dtype) for x in operands]
    return pointwise(label, function, *operands, dtype=numpys_answer(function, *stand_ins).dtype)


def _weights_along(w: Lazy, x: Lazy, axis: Axis) -> Lazy:
    """With as many axes as `x`."""
    if w.shape == x.shape:
        return w
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    axes = normalize_axis_tuple(axis, x.ndim)
    if w.shape != tuple(x.shape[each] for each in axes):
        raise ValueError(
            "Shape of weights must be consistent with shape of a along specified axis."
        )
    new = tuple(each for each in range(x.ndim) if each not in axes)
    spread = partial(_rearranged, tuple(np.argsort(axes).tolist()), new)
    options: Any = {"dtype": w.dtype, "new_axes": dict.fromkeys(new, 1), "traits": CHEAP}
    return blockwise("average", spread, range(x.ndim), (w, axes), **options)


def _rearranged(order: tuple[int, ...], new: tuple[int, ...], chunk: Any) -> Any:
    return np.expand_dims(np.transpose(chunk, order), new)


def _weighted(dtype: DType, chunk: Any, weights: Any) -> Any:
    return cast(chunk, dtype) * cast(weights, dtype)


def _normalised(total: Any, scale: Any) -> Any:
    if np.any(scale == 0):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return total / scale


def _spread_over(value: Any, like: Any) -> Any:
    return np.zeros_like(like) + value


def _same(equal_nan: bool, a: Any, b: Any) -> Any:
    return (a == b) | (is_nan(a) & is_nan(b)) if equal_nan else a == b


def _neighbours(x: Lazy, axis: int) -> tuple[Lazy, Lazy]:
    """All but the first, and all but the last, along an axis that counts from the end."""
    after = [slice(None)] * (-axis - 1)
    later, earlier = ((..., part, *after) for part in (slice(1, None), slice(-1)))
    return shapes.get_item(x, later), shapes.get_item(x, earlier)


def _area(width: Any, right: Any, left: Any) -> Any:
    return width * (right + left) / 2.0
