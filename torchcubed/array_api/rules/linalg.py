"""Norms, powers and pseudo-inverses, in terms of a namespace's reductions and factorisations."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.linalg import LinAlgError

from torchcubed.array_api.operands import Axis, DType
from torchcubed.array_api.reduce import working_dtype

_Array = TypeVar("_Array")


class EigResult(NamedTuple, Generic[_Array]):
    eigenvalues: _Array
    eigenvectors: _Array


class QRResult(NamedTuple, Generic[_Array]):
    Q: _Array
    R: _Array


class SlogdetResult(NamedTuple, Generic[_Array]):
    sign: _Array
    logabsdet: _Array


class SVDResult(NamedTuple, Generic[_Array]):
    U: _Array
    S: _Array
    Vh: _Array


def floating_dtype(dtype: DType) -> DType:
    return np.dtype("float64") if dtype.kind in "biu" else dtype


def check_matrices(shape: Sequence[int], square: bool) -> None:
    if len(shape) < 2:
        raise LinAlgError(
            f"{len(shape)}-dimensional array given. Array must be at least two-dimensional"
        )
    if square and shape[-1] != shape[-2]:
        raise LinAlgError("Last 2 dimensions of the array must be square")


def cross_components(a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    return [a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)]


def matrix_power(xp: Any, x: Any, n: int) -> Any:
    """`x` to any power but zero, by squaring once for each binary digit of `n`."""
    base = result = xp.linalg.inv(x) if n < 0 else x
    for digit in f"{abs(operator.index(n)):b}"[1:]:
        result = xp.matmul(result, result)
        result = xp.matmul(result, base) if digit == "1" else result
    return result


def rank_rtol(x: Any, rtol: Any) -> Any:
    """`rtol`, or for None the relative size of a singular value of `x` that is only rounding."""
    if rtol is not None:
        return rtol
    return max(x.shape[-2:]) * float(np.finfo(working_dtype(floating_dtype(x.dtype))).eps)


def pinv_rtol(rcond: Any, rtol: Any) -> Any:
    """The `rtol` that the two arguments of NumPy's `pinv` amount to. An absent `rtol` is `...`."""
    if rcond is not None and rtol is not ...:
        raise ValueError("`rtol` and `rcond` can't be both set.")
    return rtol if rtol is not ... else 1e-15 if rcond is None else rcond


def significant(singular_values: Any, rtol: Any) -> Any:
    """Which of them exceed the largest times `rtol`, which is an array."""
    return singular_values > singular_values[..., :1] * rtol[..., None]


def pinv(xp: Any, x: Any, rtol: Any) -> Any:
    u, values, vh = xp.linalg.svd(x, full_matrices=False)
    inverses = xp.where(significant(values, rtol), 1 / values, 0)
    conjugate = xp.matmul(vh.mT * inverses[..., None, :], u.mT)
    return xp.conj(conjugate) if x.dtype.kind == "c" else conjugate


def vector_norm(xp: Any, x: Any, axis: Axis, keepdims: bool, ord: Any, wide: Any = None) -> Any:
    """Powers are summed in the dtype `wide`, if there is one."""
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order {ord!r} for vectors")
    sizes = xp.abs(x.astype(floating_dtype(x.dtype), copy=False))
    over = {"axis": axis, "keepdims": keepdims}
    if ord == math.inf:
        return (xp.max if x.size else xp.sum)(sizes, **over)
    if ord == -math.inf:
        return xp.min(sizes, **over)
    if ord == 0:
        return xp.sum(sizes != 0, dtype=sizes.dtype, **over)
    if ord == 1:
        return xp.sum(sizes, **over)
    terms = sizes if wide is None else sizes.astype(wide, copy=False)
    if ord in (2, None):
        result = xp.sqrt(xp.sum(terms * terms, **over))
    else:
        result = xp.sum(terms ** float(ord), **over) ** (1 / float(ord))
    return result if wide is None else result.astype(sizes.dtype, copy=False)


def matrix_norm(xp: Any, x: Any, keepdims: bool, ord: Any) -> Any:
    of_vectors, svdvals = xp.linalg.vector_norm, xp.linalg.svdvals
    if ord in (None, "fro", "f"):
        result = of_vectors(x, axis=(-2, -1))
    elif ord == "nuc":
        result = xp.sum(svdvals(x), axis=-1)
    elif isinstance(ord, str) or abs(ord) not in (1, 2, math.inf):
        raise ValueError(f"Invalid norm order {ord!r} for matrices")
    else:
        summed = -2 if abs(ord) == 1 else -1
        sizes = svdvals(x) if abs(ord) == 2 else of_vectors(x, axis=summed, ord=1)
        result = of_vectors(sizes, axis=-1, ord=math.copysign(math.inf, ord))
    return xp.expand_dims(result, axis=(-2, -1)) if keepdims else result


def norm(xp: Any, x: Any, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Any:
    if axis is None and ord is None:
        return xp.linalg.vector_norm(x, keepdims=keepdims)
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    if len(axes) == 1:
        return xp.linalg.vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError("Improper number of dimensions to norm.")
    norms = xp.linalg.matrix_norm(xp.moveaxis(x, axes, (-2, -1)), ord=ord)
    return xp.expand_dims(norms, axis=axes) if keepdims else norms
