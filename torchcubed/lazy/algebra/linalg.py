"""The standard's linear algebra extension, and the rest of `numpy.linalg`, on lazy arrays."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import torchcubed.lazy as lazy
from torchcubed.array_api.rules import linalg as rules
from torchcubed.lazy.algebra import products
from torchcubed.lazy.algebra.contraction import contract
from torchcubed.lazy.algebra.factorisations import (
    adjoint,
    cholesky,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    floating,
    inv,
    matrices,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
)
from torchcubed.lazy.algebra.products import matmul, tensordot, vecdot
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import as_operand, lazy_of
from torchcubed.lazy.shapes import matrix_transpose

__all__ = [
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Lazy:
    """The cross products of vectors of three elements.

    >>> a = cubed.asarray([1, 0, 0], chunks=1, spec=spec)
    >>> np.linalg.cross(a, [0, 1, 0]).tolist()
    [0, 0, 1]
    """
    if {as_operand(x).shape[axis] for x in (x1, x2)} != {3}:
        raise ValueError("cross takes vectors of length 3")
    return products.cross(x1, x2, axis=axis)


def outer(x1: Any, x2: Any, /) -> Lazy:
    """The outer product of two vectors.

    >>> a = cubed.asarray([1, 2], chunks=1, spec=spec)
    >>> np.linalg.outer(a, a).tolist()
    [[1, 2], [2, 4]]
    """
    if {as_operand(x).ndim for x in (x1, x2)} != {1}:
        raise ValueError("outer takes one-dimensional arrays")
    return products.outer(x1, x2)


def diagonal(x: Any, /, *, offset: int = 0) -> Lazy:
    """A diagonal of each matrix.

    >>> a = cubed.asarray([[1, 2], [3, 4]], chunks=1, spec=spec)
    >>> np.linalg.diagonal(a).tolist()
    [1, 4]
    """
    return lazy.diagonal(matrices(x), offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Lazy:
    """The sum of a diagonal of each matrix.

    >>> a = cubed.asarray([[1, 2], [3, 4]], chunks=1, spec=spec)
    >>> np.linalg.trace(a).tolist()
    5
    """
    return lazy.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def multi_dot(arrays: Sequence[Any]) -> Lazy:
    """The product of several matrices, of which the first and the last may be vectors.

    >>> a = cubed.asarray([[1, 2], [3, 4]], chunks=1, spec=spec)
    >>> np.linalg.multi_dot([a, a, a[0]]).tolist()
    [27, 59]
    """
    operands = list(map(as_operand, arrays))
    if len(operands) < 2:
        raise ValueError("Expecting at least two arrays.")
    names = [[index, index + 1] for index in range(len(operands))]
    out = [0][: operands[0].ndim - 1] + [len(operands)][: operands[-1].ndim - 1]
    names[0], names[-1] = names[0][-operands[0].ndim :], names[-1][: operands[-1].ndim]
    pairs = list(zip(operands, names, strict=True))
    is_chain = all(x.ndim == len(own) for x, own in pairs)
    if not is_chain or any(a.shape[-1] != b.shape[0] for a, b in itertools.pairwise(operands)):
        raise ValueError(f"shapes {[x.shape for x in operands]} are not aligned")
    return contract("multi_dot", out, *pairs)


def matrix_power(a: Any, n: int) -> Lazy:
    """Each matrix multiplied by itself, or its inverse if `n` is negative.

    >>> a = cubed.asarray([[1, 2], [3, 4]], chunks=1, spec=spec)
    >>> np.linalg.matrix_power(a, 2).tolist()
    [[7, 10], [15, 22]]
    """
    x, n = matrices(a, square=True), operator.index(n)
    if n == 0:
        return lazy.broadcast_to(lazy.eye(x.shape[-1], dtype=x.dtype, spec=x.spec), x.shape)
    return rules.matrix_power(lazy, x, n)


def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Lazy:
    """The norms of the vectors along some axes, or of all the elements.

    >>> x = cubed.from_array(np.array([3, 4]), chunks=1, spec=spec)
    >>> float(torchcubed.lazy.linalg.vector_norm(x).compute())
    5.0
    """
    # The squares of large float32 values would overflow in their own dtype.
    return rules.vector_norm(lazy, lazy_of(x), axis, keepdims, ord, wide=np.float64)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Lazy:
    """The norms of the matrices in the last two axes.

    >>> x = cubed.from_array(np.array([[1, -2], [3, 4]]), chunks=1, spec=spec)
    >>> float(torchcubed.lazy.linalg.matrix_norm(x, ord=1).compute())
    6.0
    """
    return rules.matrix_norm(lazy, matrices(x), keepdims, ord)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Lazy:
    """A vector's norm along one axis, or a matrix's along two.

    >>> x = cubed.from_array(np.array([[3, 4], [0, 1]]), chunks=1, spec=spec)
    >>> np.linalg.norm(x, axis=1).compute().tolist()
    [5.0, 1.0]
    """
    return rules.norm(lazy, lazy_of(x), ord, axis, keepdims)


def _significant(x: Lazy, values: Lazy, rtol: Any) -> Lazy:
    return rules.significant(values, as_operand(rules.rank_rtol(x, rtol)))


def matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Lazy:
    """The number of singular values above `tol`, or above `rtol` times the largest.

    >>> a = cubed.asarray([[1, 2], [2, 4]], chunks=1, spec=spec)
    >>> np.linalg.matrix_rank(a).tolist()
    1
    """
    if tol is not None and rtol is not None:
        raise ValueError("`tol` and `rtol` can't be both set.")
    x = lazy_of(A)
    if x.ndim < 2:
        return lazy.astype(lazy.any(x), np.int64)
    values = svdvals(x)
    large = _significant(x, values, rtol) if tol is None else values > as_operand(tol)[..., None]
    return lazy.sum(large, axis=-1)


def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = ...) -> Lazy:
    """The pseudo-inverse of each matrix, or of a tall or a wide one.

    >>> a = cubed.asarray([[1.0], [1.0]], chunks=1, spec=spec)
    >>> np.linalg.pinv(a).round(6).tolist()
    [[0.5, 0.5]]
    """
    x, rtol = matrices(a), rules.pinv_rtol(rcond, rtol)
    return rules.pinv(lazy, x, as_operand(rules.rank_rtol(x, rtol)))


def cond(x: Any, p: Any = None) -> Lazy:
    """The condition number of each matrix, in the norm of order `p`.

    >>> a = cubed.asarray([[4.0, 0.0], [0.0, 1.0]], chunks=1, spec=spec)
    >>> np.linalg.cond(a).tolist()
    4.0
    """
    x = matrices(x)
    if p not in (None, 2, -2):
        return matrix_norm(x, ord=p) * matrix_norm(inv(x), ord=p)
    values = svdvals(x)
    ratio = lazy.where(values[..., -1] == 0, math.inf, values[..., 0] / values[..., -1])
    return 1 / ratio if p == -2 else ratio


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Lazy, Lazy, Lazy, Lazy]:
    """The least-squares solution, the sums of squared residuals, the rank and the singular values.

    >>> a = cubed.from_array(np.ones((9, 1)), chunks=2, spec=spec)
    >>> np.linalg.lstsq(a, np.arange(9))[0].compute().round(6).tolist()
    [4.0]

    Unlike NumPy's, the residuals of a tall matrix are given whatever its rank, which is lazy too.
    """
    a, b = floating(matrices(a, b)), floating(lazy_of(b, a))
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[0] != b.shape[0]:
        raise np.linalg.LinAlgError(f"Incompatible dimensions: {a.shape} and {b.shape}")
    dtype = np.promote_types(a.dtype, b.dtype)
    real, wide = np.finfo(dtype).dtype, lazy.astype(a, np.promote_types(dtype, "float64"))
    columns = b[:, None] if b.ndim == 1 else b
    u, values, vh = svd(wide, full_matrices=False)
    large = _significant(wide, values, np.finfo(float).eps if rcond and rcond < 0 else rcond)
    x = matmul(adjoint(vh) * lazy.where(large, 1 / values, 0), matmul(adjoint(u), columns))
    residuals = lazy.sum(lazy.abs(columns - matmul(wide, x)) ** 2, axis=0)
    return (
        lazy.astype(x[:, 0] if b.ndim == 1 else x, dtype),
        lazy.astype(residuals if a.shape[0] > a.shape[1] else residuals[:0], real),
        lazy.sum(large, dtype=np.int32),
        lazy.astype(values, real),
    )


def tensorinv(a: Any, ind: int = 2) -> Lazy:
    """The inverse of an array under `tensordot` over `ind` axes.

    >>> a = cubed.asarray([[4.0, 0.0], [0.0, 1.0]], chunks=1, spec=spec)
    >>> np.linalg.tensorinv(a.reshape(2, 1, 2), ind=2).ravel()[::3].tolist()
    [0.25, 1.0]
    """
    x = lazy_of(a)
    if ind < 1:
        raise ValueError("Invalid ind argument.")
    inverse = inv(lazy.reshape(x, (math.prod(x.shape[ind:]), -1)))
    return lazy.reshape(inverse, x.shape[ind:] + x.shape[:ind])


def tensorsolve(a: Any, b: Any, axes: Sequence[int] | None = None) -> Lazy:
    """The array whose `tensordot` with `a`, over all its axes, is `b`.

    >>> a = cubed.asarray([[4.0, 0.0], [0.0, 1.0]], chunks=1, spec=spec)
    >>> np.linalg.tensorsolve(a.reshape(2, 1, 2), [8, 3]).tolist()
    [[2.0, 3.0]]
    """
    a, b = lazy_of(a, b), lazy_of(b, a)
    if axes is not None:
        a = lazy.moveaxis(a, tuple(axes), tuple(range(-len(axes), 0)))
    flat = solve(lazy.reshape(a, (b.size, -1)), lazy.reshape(b, (-1,)))
    return lazy.reshape(flat, a.shape[b.ndim :])
