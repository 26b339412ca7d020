"""NumPy's ufuncs and their methods on an Array. As with functions, the rest go to NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index

import torchcubed.array_api as api
from torchcubed.array_api.array import Array, extend_array, is_plain_numpy, node_of, overwrite, wrap
from torchcubed.array_api.data_types import casts_within_kind
from torchcubed.array_api.interop.fallback import (
    NOT_IMPLEMENTED,
    OTHER_LIBRARY,
    REFUSALS,
    fall_back,
    on_host,
    reason_for,
)
from torchcubed.array_api.interop.functions import IMPLEMENTATIONS
from torchcubed.array_api.operands import (
    WEAK_TYPES,
    Axis,
    NeedsNumpy,
    as_array,
    axes_of,
    cast,
    check_broadcast,
    held_dtype,
    operand,
)
from torchcubed.array_api.rules.keys import along
from torchcubed.array_api.ufuncs import ufunc
from torchcubed.kernels import record
from torchcubed.kernels.node import Operation
from torchcubed.kernels.operations import POINTWISE_NAMES

# Ufuncs are looked up by identity, because SciPy has others with some of the same names.
_NAMES = {
    function: name
    for name in POINTWISE_NAMES
    if isinstance(function := getattr(np, name, None), np.ufunc)
}
_REDUCTIONS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logical_and: np.all,
    np.logical_or: np.any,
}
_RUNNING: dict[np.ufunc, Callable[..., Any]] = {np.add: np.cumsum, np.multiply: np.cumprod}
# These may be applied in any grouping, so a logarithmic number of steps reduces or scans an axis.
_ASSOCIATIVE = {
    *_REDUCTIONS,
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.logical_xor),
    *(np.hypot, np.logaddexp, np.logaddexp2),
}
# `reduceat` records one reduction for each segment.
_MOST_SEGMENTS = 1024
_PLAIN = {Array, int, float, complex, bool, np.ndarray, type(None)}


def _call(function: np.ufunc, *args: Any, dtype: Any = None, **options: Any) -> Any:
    if name := _NAMES.get(function):
        if options:
            raise NeedsNumpy(f"torchcubed lacks the argument {min(options)}=")
        return wrap(ufunc(name, *args, dtype=None if dtype is None else held_dtype(dtype)))
    if dtype is not None:
        args = tuple(as_array(x).astype(dtype, casting="same_kind") for x in args)
    result = COMPOSITES[function](*args, **options)
    if dtype is not None and getattr(result, "dtype", None) != held_dtype(dtype):
        raise NeedsNumpy("torchcubed lacks this dtype= for the function")
    return result


def _outer(function: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = as_array(a), as_array(b)
    return _call(function, api.reshape(a, (*a.shape, *[1] * b.ndim)), b, **options)


def _as_merged(function: np.ufunc, a: Any) -> Array:
    """`a` in the dtype that a reduction or a scan by an associative ufunc works in."""
    a = as_array(a)
    if function not in _ASSOCIATIVE or not a.ndim or not a.size:
        raise NeedsNumpy("torchcubed lacks this method for the ufunc, or for so small an array")
    return api.astype(a, held_dtype(function.reduce(np.ones(2, a.dtype)).dtype))


def _reduce(function: np.ufunc, a: Any, axis: Axis = 0, dtype: Any = None, **options: Any) -> Array:
    if function in _REDUCTIONS:
        typed = {} if dtype is None else {"dtype": dtype}
        return IMPLEMENTATIONS[_REDUCTIONS[function]](a, axis, **typed, **options)
    a, keepdims = _as_merged(function, a), options.pop("keepdims", False)
    if options or dtype is not None:
        raise NeedsNumpy("torchcubed lacks these arguments for the ufunc")
    axes = axes_of(axis, a.ndim)
    for each in axes:
        while half := a.shape[each] // 2:
            first, second, rest = np.split(a, [half, 2 * half], each)
            a = api.concat([function(first, second), rest], axis=each)
    return _call(function, a if keepdims else api.squeeze(a, axes), _identity(function, a))


def _identity(function: np.ufunc, a: Array) -> Any:
    return np.array(function.identity).astype(a.dtype)[()]


def _accumulate(function: np.ufunc, a: Any, axis: int = 0, dtype: Any = None) -> Array:
    if function in _RUNNING and np.ndim(a) and axis is not None:
        return IMPLEMENTATIONS[_RUNNING[function]](a, axis, dtype)
    if dtype is not None:
        raise NeedsNumpy("torchcubed lacks dtype= for the ufunc")
    a, distance = _as_merged(function, a), 1
    axis = normalize_axis_index(axis, a.ndim)
    while distance < a.shape[axis]:
        done, rest = np.split(a, [distance], axis)
        a = api.concat([done, function(a[along(axis, slice(-distance))], rest)], axis=axis)
        distance *= 2
    return a


def _reduceat(function: np.ufunc, a: Any, indices: Any, axis: int = 0, dtype: Any = None) -> Array:
    a, starts = as_array(a), np.asarray(on_host(indices))
    axis = normalize_axis_index(axis, a.ndim)
    usual = starts.ndim == 1 and starts.dtype.kind == "i" and 0 < len(starts) <= _MOST_SEGMENTS
    if not usual or function not in _REDUCTIONS or not 0 <= starts.min() <= starts.max():
        raise NeedsNumpy("torchcubed lacks reduceat for this ufunc, or for these segments")
    if starts.max() >= a.shape[axis]:
        raise IndexError(f"index {starts.max()} out-of-bounds in reduceat [0, {a.shape[axis]})")
    stops = np.maximum(np.append(starts[1:], a.shape[axis]), starts + 1)
    segments = (a[along(axis, slice(*ends))] for ends in zip(starts, stops, strict=True))
    totals = [_reduce(function, each, axis, dtype, keepdims=True) for each in segments]
    return api.concat(totals, axis=axis)


_METHODS: dict[str, Callable[..., Any]] = {
    "__call__": _call,
    "accumulate": _accumulate,
    "outer": _outer,
    "reduce": _reduce,
    "reduceat": _reduceat,
}


def _with_options(function: np.ufunc, method: str, args: Any, options: dict[str, Any]) -> Any:
    outs = options.pop("out", (None,) * function.nout)
    pointwise = method in ("__call__", "outer") and function.signature is None
    where = options.pop("where", True) if pointwise else True
    mask = where if where is True else wrap(operand(where))
    casting = options.pop("casting", "same_kind")
    if options.get("order") in ("K", "C"):
        del options["order"]
    if options.get("subok"):
        del options["subok"]
    if any(out is not None and type(out) is not Array for out in outs):
        raise NeedsNumpy("out= is not a torchcubed array")
    if casting not in ("same_kind", "unsafe") or (mask is not True and mask.dtype != bool):
        raise NeedsNumpy("torchcubed lacks this casting= or where=")
    found = _METHODS[method](function, *args, **options)
    pairs = list(zip(found if function.nout > 1 else [found], outs, strict=True))
    for result, out in pairs:
        if out is None:
            continue
        if not pointwise and (result.shape, result.dtype) != (out.shape, out.dtype):
            raise NeedsNumpy("out= differs from the result in its shape or dtype")
        if casting == "same_kind" and not casts_within_kind(result.dtype, out.dtype):
            raise NeedsNumpy("the result cannot be cast to out=")
        check_broadcast(np.broadcast_shapes(result.shape, np.shape(mask)), out.shape)
    results = tuple(_delivered(result, out, mask) for result, out in pairs)
    return results if function.nout > 1 else results[0]


def _delivered(result: Array, out: Array | None, where: Any) -> Array:
    if out is None:
        return result if where is True else api.where(where, result, api.zeros_like(result))
    node = cast(node_of(result), out.dtype)
    overwrite(out, node if where is True else node_of(api.where(where, wrap(node), out)))
    return out


def _is_foreign(value: Any) -> bool:
    if type(value) in _PLAIN or isinstance(value, int):
        return False
    return hasattr(value, "__array_ufunc__") and not is_plain_numpy(type(value))


@extend_array
class _Protocol:
    def __array_ufunc__(self, function: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        reason = NOT_IMPLEMENTED
        if any(map(_is_foreign, args)):
            reason = OTHER_LIBRARY
        elif method in _METHODS and (function in _NAMES or function in COMPOSITES):
            try:
                if kwargs:
                    return _with_options(function, method, args, dict(kwargs))
                return _METHODS[method](function, *args)
            except REFUSALS as error:
                reason = reason_for(error)
        name = function.__name__
        name = f"numpy.{name}" if getattr(np, name, None) is function else name
        name += "" if method == "__call__" else f".{method}"
        return fall_back(name, reason, getattr(function, method), args, kwargs)


# NumPy's ufuncs that the table of operations has no entry for.


# Recorded, so that their wide operands are made a tile at a time. The compiler is not given them.
_GCD = Operation("gcd[int64]", torch.gcd, None)
_FRACTION = Operation("frexp_fraction[float64]", lambda x: torch.frexp(x).mantissa, None)
_EXPONENT = Operation("frexp_exponent[float64]", lambda x: torch.frexp(x).exponent, None)


def _as_loop_takes(function: np.ufunc, *values: Any) -> list[Array]:
    items: list[Any] = [x if type(x) in WEAK_TYPES else as_array(x) for x in values]
    kinds = [x.dtype if type(x) is Array else type(x) for x in items]
    dtypes = function.resolve_dtypes((*kinds, *[None] * function.nout))
    return [api.asarray(x, dtype=dtype) for x, dtype in zip(items, dtypes, strict=False)]


def _modf(x: Array) -> tuple[Array, Array]:
    whole = api.trunc(x)
    return api.copysign(api.where(api.isinf(x), 0, x - whole), x), whole


def _frexp(x: Array) -> tuple[Array, Array]:
    wide = api.astype(x, "float64")
    fraction = wrap(record.pointwise(_FRACTION, [node_of(wide)], wide.dtype))
    exponent = wrap(record.pointwise(_EXPONENT, [node_of(wide)], np.dtype("int32")))
    return api.astype(fraction, x.dtype), api.where(api.isfinite(x), exponent, 0)


def _ldexp(x: Array, power: Array) -> Array:
    fraction, exponent = _frexp(api.astype(x, "float64"))
    total = api.clip(exponent + api.astype(power, "float64"), -1100, 1100)
    # In two halves, of which only the second can round or overflow.
    return api.astype(fraction * np.exp2(total // 2) * np.exp2(total - total // 2), x.dtype)


def _spacing(x: Array) -> Array:
    if x.dtype.itemsize == 2:
        return api.where(api.isinf(x), math.nan, api.nextafter(x, math.inf) - x)
    outwards = api.astype(api.where(x < 0, -math.inf, math.inf), x.dtype)
    return api.nextafter(x, outwards) - x


def _gcd(a: Array, b: Array) -> Array:
    if a.dtype == "uint64":
        raise NeedsNumpy("torch has no gcd of uint64")
    nodes = [node_of(api.astype(x, "int64")) for x in (a, b)]
    return api.astype(abs(wrap(record.pointwise(_GCD, nodes, nodes[0].dtype))), a.dtype)


def _lcm(a: Array, b: Array) -> Array:
    unsigned = f"uint{8 * a.dtype.itemsize}"
    first, second, divisor = (api.astype(x, unsigned) for x in (abs(a), abs(b), _gcd(a, b)))
    return api.astype(first // divisor * second, a.dtype)


def _bitwise_count(x: Array) -> Array:
    bits = api.astype(api.astype(abs(x), f"uint{8 * x.dtype.itemsize}"), "uint64")
    bits -= (bits >> 1) & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F
    return api.astype((bits * 0x0101010101010101) >> 56, "uint8")


def _matmul(a: Any, b: Any) -> Array:
    return api.matmul(as_array(a), as_array(b))


def _vecdot(a: Any, b: Any, *, axis: int = -1) -> Array:
    return api.vecdot(as_array(a), as_array(b), axis=axis)


def _typed(function: np.ufunc, implementation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *values: implementation(*_as_loop_takes(function, *values))


_POINTWISE: dict[np.ufunc, Callable[..., Any]] = {
    np.bitwise_count: _bitwise_count,
    np.degrees: np.rad2deg,
    np.divmod: lambda a, b: (a // b, a % b),
    np.float_power: np.power,
    np.frexp: _frexp,
    np.gcd: _gcd,
    np.lcm: _lcm,
    np.ldexp: _ldexp,
    np.modf: _modf,
    np.radians: np.deg2rad,
    np.spacing: _spacing,
}
COMPOSITES: dict[np.ufunc, Callable[..., Any]] = {
    **{function: _typed(function, each) for function, each in _POINTWISE.items()},
    np.matmul: _matmul,
    np.vecdot: _vecdot,
}
