"""Norms of vectors and of matrices."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import torchcubed.lazy as lazy
from torchcubed.lazy.algebra.factorisations import floating, matrices, svdvals
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import lazy_of


def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Lazy:
    """The norms of the vectors along some axes, or of all the elements.

    >>> x = cubed.from_array(np.array([3, 4]), chunks=1, spec=spec)
    >>> float(torchcubed.lazy.linalg.vector_norm(x).compute())
    5.0
    """
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order {ord!r} for vectors")
    sizes, over = lazy.abs(floating(lazy_of(x))), {"axis": axis, "keepdims": keepdims}
    if ord == math.inf:
        return (lazy.max if sizes.size else lazy.sum)(sizes, **over)
    if ord == -math.inf:
        return lazy.min(sizes, **over)
    if ord == 0:
        return lazy.sum(sizes != 0, dtype=sizes.dtype, **over)
    if ord == 1:
        return lazy.sum(sizes, **over)
    wide = lazy.astype(sizes, np.float64)  # whose powers do not overflow
    if ord in (2, None):
        return lazy.astype(lazy.sqrt(lazy.sum(wide * wide, **over)), sizes.dtype)
    return lazy.astype(lazy.sum(wide ** float(ord), **over) ** (1 / float(ord)), sizes.dtype)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Lazy:
    """The norms of the matrices in the last two axes.

    >>> x = cubed.from_array(np.array([[1, -2], [3, 4]]), chunks=1, spec=spec)
    >>> float(torchcubed.lazy.linalg.matrix_norm(x, ord=1).compute())
    6.0
    """
    x = matrices(x)
    if ord in (None, "fro", "f"):
        result = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        result = lazy.sum(svdvals(x), axis=-1)
    elif isinstance(ord, str) or abs(ord) not in (1, 2, math.inf):
        raise ValueError(f"Invalid norm order {ord!r} for matrices")
    else:
        summed = -2 if abs(ord) == 1 else -1
        sizes = svdvals(x) if abs(ord) == 2 else vector_norm(x, axis=summed, ord=1)
        result = vector_norm(sizes, axis=-1, ord=math.copysign(math.inf, ord))
    return lazy.expand_dims(result, axis=(-2, -1)) if keepdims else result


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Lazy:
    """A vector's norm along one axis, or a matrix's along two.

    >>> x = cubed.from_array(np.array([[3, 4], [0, 1]]), chunks=1, spec=spec)
    >>> np.linalg.norm(x, axis=1).compute().tolist()
    [5.0, 1.0]
    """
    x = lazy_of(x)
    if axis is None and ord is None:
        return vector_norm(x, keepdims=keepdims)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError("Improper number of dimensions to norm.")
    norms = matrix_norm(lazy.moveaxis(x, axes, (-2, -1)), ord=ord)
    return lazy.expand_dims(norms, axis=axes) if keepdims else norms
