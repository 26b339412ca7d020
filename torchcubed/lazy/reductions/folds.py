"""Reductions whose state is one array, merged by a ufunc: sums, products, extremes, any and all."""

from functools import partial
from typing import Any

import numpy as np

from torchcubed.lazy.reductions.request import (
    Recipe,
    Request,
    cast,
    constant,
    is_nan,
    summed,
    widened,
)
from torchcubed.plan.reduction import Reduction


def total(merge: np.ufunc, request: Request) -> Recipe:
    """A sum or a product."""
    wide = widened(request.dtype)
    start = partial(_sum if merge is np.add else _product, request)
    is_final = wide == request.dtype and request.initial is None
    finish = None if is_final else partial(_with_initial, merge, request)
    return Recipe(Reduction(start, merge, finish, ignores_chunking=True), wide)


def idempotent(merge: np.ufunc, request: Request) -> Recipe:
    """One that `initial` may enter once for every chunk."""
    start = partial(_fold, merge, request)
    return Recipe(Reduction(start, merge, ignores_chunking=True), request.dtype)


def nonzeros(request: Request) -> Recipe:
    start = partial(_count_nonzero, request.axes)
    return Recipe(Reduction(start, np.add, ignores_chunking=True), request.dtype)


def _terms(request: Request, chunk: Any, identity: int) -> Any:
    """NumPy casts each term to the dtype that was asked for, once NaN is out of the way."""
    if chunk.dtype == request.dtype or np.can_cast(chunk.dtype, request.dtype):
        return chunk
    if request.drops_nan:
        chunk = np.where(is_nan(chunk), constant(identity, chunk), chunk)
    return cast(chunk, request.dtype)


def _sum(request: Request, chunk: Any, mask: Any = None) -> Any:
    return summed(_terms(request, chunk, 0), request, widened(request.dtype), mask)


def _product(request: Request, chunk: Any, mask: Any = None) -> Any:
    factors = _terms(request, chunk, 1)
    if mask is not None:
        factors = np.where(mask, factors, constant(1, factors))
    multiply = np.nanprod if request.drops_nan else np.prod
    return multiply(factors, request.axes, widened(request.dtype))


def _with_initial(merge: np.ufunc, request: Request, state: Any) -> Any:
    if request.initial is not None:
        state = merge(state, np.asarray(request.initial, request.dtype))
    return cast(state, request.dtype)


def _fold(merge: np.ufunc, request: Request, chunk: Any, mask: Any = None) -> Any:
    options = {} if request.initial is None else {"initial": request.initial}
    if mask is not None:
        options["where"] = mask
    return merge.reduce(cast(chunk, request.dtype), axis=request.axes, **options)


def _count_nonzero(axes: tuple[int, ...], chunk: Any) -> Any:
    return np.count_nonzero(chunk, axes)
