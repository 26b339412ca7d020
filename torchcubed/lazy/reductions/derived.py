"""Reductions that are a little arithmetic around rows of the table."""

import math
from functools import partial
from typing import Any

import numpy as np

import torchcubed.lazy as lazy
from torchcubed.array_api.operands import WEAK_TYPES, Axis
from torchcubed.array_api.rules import numerics as rules
from torchcubed.lazy import shapes
from torchcubed.lazy.aggregations.values import DType, cast, widened
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import lazy_of
from torchcubed.lazy.reductions import functions
from torchcubed.lazy.reductions.axes import numpys_answer, reduced_axes
from torchcubed.plan.declared import PURE


def ptp(a: Any, axis: Axis = None, *, keepdims: bool = False, split_every: Any = None) -> Lazy:
    """The greatest value less the least.

    >>> torchcubed.lazy.ptp(cubed.asarray([4, 1, 9], chunks=2, spec=spec)).compute().tolist()
    8
    """
    x, options = lazy_of(a), {"keepdims": keepdims, "split_every": split_every}
    ends = functions.max(x, axis, **options), functions.min(x, axis, **options)
    return lazy.subtract(*ends)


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
        w = rules.weights_along(lazy, lazy_of(weights, x), x.shape, axis)
        dtype = numpys_answer(np.average, np.ones((1, 1), x.dtype), 1, np.ones(1, w.dtype)).dtype
        wide = widened(dtype)
        terms = pointwise("average", partial(_weighted, wide), x, w, dtype=wide)
        total = functions.sum(terms, axes, keepdims=keepdims)
        scale = functions.sum(w, axes, wide, keepdims=keepdims)
        mean = pointwise("average", rules.normalised, total, scale, dtype=dtype, traits=PURE)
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
    same = partial(rules.same_elements, equal_nan=equal_nan)
    return functions.all(pointwise("array_equal", same, x, y, dtype=bool))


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
    dx = dx if x is not None or type(dx) in WEAK_TYPES else lazy_of(dx, y)
    return rules.trapezoid(lazy, y, None if x is None else lazy_of(x, y), dx, axis)


def _weighted(dtype: DType, chunk: Any, weights: Any) -> Any:
    return cast(chunk, dtype) * cast(weights, dtype)


def _spread_over(value: Any, like: Any) -> Any:
    return np.zeros_like(like) + value
