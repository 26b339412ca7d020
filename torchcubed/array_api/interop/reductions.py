"""NumPy's reductions and running totals. The reductions are recorded, so they fuse and compile."""

# mypy: disable-error-code="has-type"
# The table's lambdas look the namespace up when they are called, which mypy cannot follow.

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import torchcubed.array_api as api
from torchcubed.array_api.array import Array
from torchcubed.array_api.operands import Axis, DType, NeedsNumpy, as_array, held_dtype
from torchcubed.array_api.reduce import working_dtype
from torchcubed.array_api.rules.numerics import normalised, weights_along

Function = Callable[..., Any]


def _mask(where: Any, a: Array) -> Array:
    mask = as_array(where)
    if mask.dtype != bool:
        raise NeedsNumpy("where= is not boolean")
    return api.broadcast_to(mask, a.shape)


def _filled(a: Array, where: Any, value: Any) -> Array:
    if where is True:
        return a
    return api.where(_mask(where, a), a, api.asarray(value, dtype=a.dtype))


def has_nan(a: Array) -> bool:
    """Whether an array's dtype can hold NaN. Its values are not looked at."""
    return a.dtype.kind not in "biu"


def without_nan(a: Any, value: float) -> Array:
    a = as_array(a)
    return api.where(api.isnan(a), value, a) if has_nan(a) else a


def _total(name: str, merge: str, identity: int) -> Function:
    def reduction(
        a: Any,
        axis: Axis = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Array:
        terms = _filled(as_array(a), where, identity)
        result = getattr(api, name)(terms, axis=axis, dtype=dtype, keepdims=keepdims)
        if initial is None:
            return result
        return getattr(api, merge)(result, api.asarray(initial, dtype=result.dtype))

    return reduction


def _extreme(name: str, merge: np.ufunc) -> Function:
    def reduction(
        a: Any, axis: Axis = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Array:
        a = as_array(a)
        if initial is None:
            if where is not True:
                raise ValueError(f"to use a where mask with {name} one has to specify 'initial'")
            return getattr(api, name)(a, axis=axis, keepdims=keepdims)
        first = api.asarray(initial, dtype=a.dtype)
        if not a.size:
            return api.full_like(api.any(a, axis=axis, keepdims=keepdims), first, dtype=a.dtype)
        found = getattr(api, name)(_filled(a, where, first), axis=axis, keepdims=keepdims)
        return merge(found, first)

    return reduction


def _logical(name: str, identity: bool) -> Function:
    return lambda a, axis=None, *, keepdims=False, where=True: getattr(api, name)(
        _filled(as_array(a), where, identity), axis=axis, keepdims=keepdims
    )


def _counted(a: Array, where: Any, skip_nan: bool) -> Array | bool:
    """Which elements a mean is taken over."""
    mask = where if where is True else _mask(where, a)
    if skip_nan and has_nan(a):
        return a == a if mask is True else (a == a) & mask
    return mask


def count_true(mask: Array, axis: Axis, keepdims: bool) -> Array:
    narrowest = "int32" if mask.size < 1 << 31 else "int64"
    return api.sum(mask, axis=axis, dtype=narrowest, keepdims=keepdims)


def _average_dtype(a: Array, asked: Any) -> DType:
    if asked is None:
        return a.dtype if has_nan(a) else np.dtype("float64")
    if held_dtype(asked).kind in "biu":
        raise NeedsNumpy("a masked mean cannot have an integer dtype")
    return held_dtype(asked)


def _masked_mean(a: Array, mask: Any, axis: Axis, dtype: DType, keepdims: bool) -> Array:
    total = api.sum(_filled(a, mask, 0), axis=axis, dtype=dtype, keepdims=keepdims)
    return total / api.astype(count_true(mask, axis, keepdims), total.real.dtype)


def _mean(
    skip_nan: bool,
    a: Any,
    axis: Axis = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    where: Any = True,
) -> Array:
    a = as_array(a)
    mask = _counted(a, where, skip_nan)
    if mask is True:
        return api.mean(a, axis=axis, dtype=dtype, keepdims=keepdims)
    dtype = _average_dtype(a, dtype)
    return _masked_mean(a, mask, axis, working_dtype(dtype), keepdims).astype(dtype, copy=False)


def _var(
    skip_nan: bool,
    a: Any,
    axis: Axis = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: float | None = None,
) -> Array:
    if correction is not None and ddof:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    a, ddof = as_array(a), float(ddof if correction is None else correction)
    mask = _counted(a, where, skip_nan)
    if not isinstance(mask, Array):
        return api.var(a, axis=axis, dtype=dtype, correction=ddof, keepdims=keepdims)
    asked = _average_dtype(a, dtype)
    work = working_dtype(asked)
    deviation = _filled(a - _masked_mean(a, mask, axis, work, True), mask, 0)
    squares = deviation.real**2 + deviation.imag**2 if a.dtype.kind == "c" else deviation**2
    if dtype is None and a.dtype.kind == "c":
        asked = work = squares.dtype
    total = api.sum(squares, axis=axis, dtype=work, keepdims=keepdims)
    freedom = api.astype(count_true(mask, axis, keepdims), total.real.dtype) - ddof
    lowest = math.nan if skip_nan and has_nan(a) else 0
    return (total / api.where(freedom > 0, freedom, lowest)).astype(asked, copy=False)


def _std(*args: Any, **kwargs: Any) -> Array:
    variance = _var(*args, **kwargs)
    return api.sqrt(variance).astype(variance.dtype, copy=False)


def _nan_position(
    name: str, loser: float, a: Any, axis: int | None = None, *, keepdims: bool = False
) -> Array:
    a = as_array(a)
    if a.size and has_nan(a) and api.any(api.all(api.isnan(a), axis=axis)):
        raise ValueError("All-NaN slice encountered")
    return getattr(api, name)(without_nan(a, loser), axis=axis, keepdims=keepdims)


def _running(name: str, nan_as: int | None = None) -> Function:
    def function(a: Any, axis: int | None = None, dtype: Any = None) -> Array:
        a = as_array(a) if nan_as is None else without_nan(a, nan_as)
        line = api.reshape(a, (-1,)) if axis is None else a
        return getattr(api, name)(line, axis=axis, dtype=dtype)

    return function


def _average(
    a: Any,
    axis: Axis = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    a = as_array(a)
    if weights is None:
        mean = api.mean(a, axis=axis, keepdims=keepdims)
        return (mean, api.full_like(mean, a.size / mean.size)) if returned else mean
    weights = weights_along(api, as_array(weights), a.shape, axis)
    dtype = api.result_type(a, weights, *([] if has_nan(a) else ["float64"]))
    scale = api.sum(weights, axis=axis, dtype=dtype, keepdims=keepdims)
    mean = normalised(api.sum(api.astype(a, dtype) * weights, axis=axis, keepdims=keepdims), scale)
    return (mean, api.full_like(mean, scale)) if returned else mean


FUNCTIONS: dict[Function, Function] = {
    np.all: _logical("all", True),
    np.amax: _extreme("max", np.maximum),
    np.amin: _extreme("min", np.minimum),
    np.any: _logical("any", False),
    np.argmax: lambda a, axis=None, *, keepdims=False: api.argmax(a, axis=axis, keepdims=keepdims),
    np.argmin: lambda a, axis=None, *, keepdims=False: api.argmin(a, axis=axis, keepdims=keepdims),
    np.average: _average,
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: api.count_nonzero(
        a, axis=axis, keepdims=keepdims
    ),
    np.cumprod: _running("cumulative_prod"),
    np.cumsum: _running("cumulative_sum"),
    np.cumulative_prod: lambda x, /, **options: api.cumulative_prod(x, **options),
    np.cumulative_sum: lambda x, /, **options: api.cumulative_sum(x, **options),
    np.max: _extreme("max", np.maximum),
    np.mean: partial(_mean, False),
    np.min: _extreme("min", np.minimum),
    np.nanargmax: partial(_nan_position, "argmax", -math.inf),
    np.nanargmin: partial(_nan_position, "argmin", math.inf),
    np.nancumprod: _running("cumulative_prod", nan_as=1),
    np.nancumsum: _running("cumulative_sum", nan_as=0),
    np.nanmax: _extreme("nanmax", np.fmax),
    np.nanmean: partial(_mean, True),
    np.nanmin: _extreme("nanmin", np.fmin),
    np.nanprod: _total("nanprod", "multiply", 1),
    np.nanstd: partial(_std, True),
    np.nansum: _total("nansum", "add", 0),
    np.nanvar: partial(_var, True),
    np.prod: _total("prod", "multiply", 1),
    np.ptp: lambda a, axis=None, *, keepdims=False: (
        api.max(a, axis=axis, keepdims=keepdims) - api.min(a, axis=axis, keepdims=keepdims)
    ),
    np.std: partial(_std, False),
    np.sum: _total("sum", "add", 0),
    np.var: partial(_var, False),
}
