"""Covariances, and polynomials."""

import operator
from typing import Any

import numpy as np

import torchcubed.lazy as lazy
from torchcubed.lazy.algebra import linalg
from torchcubed.lazy.algebra.contraction import contract
from torchcubed.lazy.algebra.products import conjugated
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import as_operand, lazy_of


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Lazy:
    """The covariance of each pair of variables, which are the rows unless `rowvar` is false.

    >>> x = cubed.from_array(np.array([[0, 1, 2], [2, 1, 0]]), chunks=2, spec=spec)
    >>> np.cov(x).compute().tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """
    return lazy.squeeze(
        _covariances(
            m, y, rowvar, dtype, int(not bias) if ddof is None else ddof, fweights, aweights
        )
    )


def _covariances(
    m: Any, y: Any, rowvar: bool, dtype: Any, ddof: int, fweights: Any = None, aweights: Any = None
) -> Lazy:
    given = [lazy_of(each, m, y, fweights, aweights) for each in (m, y) if each is not None]
    if any(each.ndim > 2 for each in given) or ddof != int(ddof):
        raise ValueError("a covariance takes at most 2 dimensions, and an integer for ddof")
    if dtype is None:
        dtype = np.result_type(*(each.dtype for each in given), np.float64)
    is_upright = [not rowvar and given[0].ndim == 2, not rowvar and given[-1].shape[:1] != (1,)]
    rows = [
        lazy.matrix_transpose(each) if each.ndim == 2 and turned else lazy.atleast_2d(each)
        for each, turned in zip(given, is_upright, strict=False)
    ]
    x = lazy.astype(lazy.concat(rows) if len(rows) > 1 else rows[0], dtype)
    weights: Any = None
    for each in (as_operand(each) for each in (fweights, aweights) if each is not None):
        if each.shape != x.shape[1:] or (isinstance(each, np.ndarray) and (each < 0).any()):
            raise ValueError("weights are one number for each observation, and not negative")
        weights = each.astype(np.float64) if weights is None else weights * each
    if weights is None:
        centred = weighted = x - lazy.mean(x, axis=1, keepdims=True)
        freedom = max(x.shape[1] - ddof, 0)
    else:
        total = weights.sum()
        centred = x - lazy.sum(x * weights, axis=1, keepdims=True) / total
        weighted = centred * weights
        spent = ddof if aweights is None else ddof * (weights * as_operand(aweights)).sum() / total
        freedom = np.maximum(total - spent, 0)
    return contract("cov", "ij", (centred, "ik"), (conjugated(weighted), "jk")) / freedom


def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Lazy:
    """Pearson's correlation of each pair of variables, which are the rows unless `rowvar` is false.

    >>> x = cubed.from_array(np.array([[0, 1, 2], [2, 1, 0]]), chunks=2, spec=spec)
    >>> np.corrcoef(x).compute().tolist()
    [[1.0, -1.0], [-1.0, 1.0]]
    """
    covariances = _covariances(x, y, rowvar, dtype, 1)
    spreads = lazy.sqrt(lazy.real(linalg.diagonal(covariances)))
    ratios = lazy.squeeze(covariances / spreads[:, None] / spreads)
    return ratios if ratios.dtype.kind == "c" else lazy.clip(ratios, -1, 1)


def polyfit(
    x: Any, y: Any, deg: int, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    """The coefficients, highest power first, of the polynomial that best fits each column of `y`.

    >>> y = cubed.from_array(np.array([1, 3, 5, 7, 9]), chunks=2, spec=spec)
    >>> np.polyfit(np.arange(5), y, 1).compute().round(6).tolist()
    [2.0, 1.0]
    """
    x, y, order = lazy_of(x, y, w) + 0.0, lazy_of(y, x, w) + 0.0, operator.index(deg) + 1
    if order < 1:
        raise ValueError("expected deg >= 0")
    if x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(x) != len(y):
        raise TypeError(f"x is a vector as long as the vector or matrix y: {x.shape}, {y.shape}")
    if rcond is None:
        rcond = len(x) * np.finfo(x.dtype).eps
    down = (slice(None), *[None] * (y.ndim - 1))
    powers = x[:, None] ** np.arange(order - 1.0, -1, -1)
    if w is not None:
        powers, y = powers * as_operand(w)[:, None], y * as_operand(w)[down]
    scale = linalg.vector_norm(powers, axis=0)
    powers = powers / scale
    solution, residuals, rank, values = linalg.lstsq(powers, y, rcond)
    solution = solution / scale[down]
    if full:
        return solution, residuals, rank, values, rcond
    if not cov:
        return solution
    spread = linalg.inv(lazy.matmul(powers.T, powers)) / lazy.outer(scale, scale)
    if cov != "unscaled" and len(x) <= order:
        raise ValueError("the number of data points must exceed order to scale the covariance")
    factor = 1 if cov == "unscaled" else residuals / (len(x) - order)
    return solution, spread[(slice(None), *down)] * factor


def polyval(p: Any, x: Any) -> Lazy:
    """The value of a polynomial whose coefficients begin with that of the highest power.

    >>> x = cubed.from_array(np.arange(3), chunks=2, spec=spec)
    >>> np.polyval([1, 0, 2], x).compute().tolist()
    [2, 3, 6]
    """
    x = lazy_of(x, p)
    result = lazy.zeros_like(x)
    for coefficient in as_operand(p):
        result = result * x + coefficient
    return result
