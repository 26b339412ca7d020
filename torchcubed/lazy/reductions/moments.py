"""Means and variances, in one pass over the chunks and with no loss from a large mean."""

import math
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed.array_api.counting import numbers_along
from torchcubed.array_api.interop.reductions import count_true
from torchcubed.lazy.reductions.request import (
    DType,
    Recipe,
    Request,
    bound,
    cast,
    is_inexact,
    is_nan,
    summed,
    widened,
)
from torchcubed.plan.reduction import Reduction

_INT64, _FLOAT32, _FLOAT64 = map(np.dtype, ("int64", "float32", "float64"))
Fields = dict[str, Any]


def mean(request: Request) -> Recipe:
    wide = widened(request.dtype)
    if not request.drops_nan and not request.is_masked:
        start, finish = bound(request, _total, _mean_of_all)
        return Recipe(Reduction(start, np.add, finish, ignores_chunking=True), wide)
    start, finish = bound(request, _total_and_count, _mean_of_counted)
    reduction = Reduction(start, _add_fields, finish, ignores_chunking=True)
    return Recipe(reduction, [("total", wide), ("count", _INT64)])


def variance(request: Request) -> Recipe:
    return _spread(request, _variance)


def deviation(request: Request) -> Recipe:
    return _spread(request, _deviation)


def _spread(request: Request, finish: Any) -> Recipe:
    """The mean is `centre + offset`, which keeps more digits than one number would.

    `squares` is the sum of the squared distances from the mean.
    """
    wide = widened(_deviation_dtype(request))
    start, finish = bound(request, _moments, finish)
    fields = [("count", _INT64), ("centre", wide), ("offset", wide), ("squares", _real(wide))]
    return Recipe(Reduction(start, _merge_moments, finish, ignores_chunking=True), fields)


def _count(request: Request, chunk: Any, mask: Any, keepdims: bool = False) -> Any:
    length = math.prod(chunk.shape[axis] for axis in request.axes)
    if mask is not None:
        mask = np.broadcast_to(mask, chunk.shape)
        counted = mask & ~is_nan(chunk) if request.drops_nan else mask
        return cast(count_true(counted, request.axes, keepdims), _INT64)
    if request.drops_nan and type(chunk) is not array_api.Array:
        return np.sum(~is_nan(chunk), request.axes, keepdims=keepdims)
    if request.drops_nan:
        return numbers_along(chunk, request.axes, keepdims)
    return array_api.asarray(length)


def _total(request: Request, chunk: Any, mask: Any = None) -> Any:
    return summed(chunk, request, widened(request.dtype), mask)


def _total_and_count(request: Request, chunk: Any, mask: Any = None) -> Fields:
    return {"total": _total(request, chunk, mask), "count": _count(request, chunk, mask)}


def _add_fields(a: Fields, b: Fields) -> Fields:
    return {name: a[name] + b[name] for name in a}


def _mean_of_all(request: Request, total: Any) -> Any:
    return cast(total / request.size, request.dtype)


def _mean_of_counted(request: Request, state: Fields) -> Any:
    return cast(state["total"] / state["count"], request.dtype)


def _real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def _deviation_dtype(request: Request) -> DType:
    """Single precision is enough for the distances from a centre that lies among the data."""
    dtypes = (request.source, request.dtype)
    if not all(map(is_inexact, dtypes)):
        return widened(request.source) if is_inexact(request.source) else _FLOAT64
    return np.result_type(*(_FLOAT32 if each.itemsize < 4 else each for each in dtypes))


def _product(a: Any, b: Any) -> Any:
    """The real part of `a * conj(b)`."""
    return a.real * b.real + a.imag * b.imag if a.dtype.kind == "c" else a * b


def _moments(request: Request, chunk: Any, mask: Any = None) -> Fields:
    narrow = _deviation_dtype(request)
    wide = widened(narrow)
    chunk = chunk if is_inexact(chunk.dtype) else cast(chunk, narrow)
    count = _count(request, chunk, mask, keepdims=True)
    divisor = np.maximum(count, 1)
    average = summed(chunk, request, wide, mask, keepdims=True) / divisor
    rounded = cast(average, narrow)
    distances, centre = chunk - rounded, cast(rounded, wide)
    # With an infinite term the offset is NaN either way, as the variance then has to be.
    if narrow == wide:
        residue = summed(distances, request, wide, mask, keepdims=True)
        offset = residue / divisor + (average - centre)
    else:
        offset = average - centre
    squares = summed(_product(distances, distances), request, _real(narrow), mask, keepdims=True)
    squares = squares - count * _product(offset, offset)
    state = {"count": count, "centre": centre, "offset": offset, "squares": squares}
    return {
        name: np.squeeze(each, request.axes) if np.ndim(each) else each
        for name, each in state.items()
    }


def _merge_moments(a: Fields, b: Fields) -> Fields:
    """The pairwise update of Chan, Golub and LeVeque."""
    count = a["count"] + b["count"]
    centre = np.where(a["count"] > 0, a["centre"], b["centre"])
    gap = (b["centre"] - centre) + (b["offset"] - a["offset"])
    shift = gap * (b["count"] / np.maximum(count, 1))
    squares = a["squares"] + b["squares"] + _product(gap, shift * a["count"])
    return {"count": count, "centre": centre, "offset": a["offset"] + shift, "squares": squares}


def _wide_variance(request: Request, state: Fields) -> Any:
    freedom = state["count"] - request.ddof
    freedom = np.where(freedom > 0, freedom, math.nan if request.drops_nan else 0.0)
    return np.maximum(state["squares"], 0.0) / freedom


def _variance(request: Request, state: Fields) -> Any:
    return cast(_wide_variance(request, state), request.dtype)


def _deviation(request: Request, state: Fields) -> Any:
    return cast(np.sqrt(_wide_variance(request, state)), request.dtype)
