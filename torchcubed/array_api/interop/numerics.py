"""NumPy's pointwise functions that are not ufuncs, and its finite differences."""

# mypy: disable-error-code="has-type"
# The table's lambdas look the namespace up when they are called, which mypy cannot follow.

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import torchcubed.array_api as api
from torchcubed.array_api.array import Array, node_of, overwrite, wrap
from torchcubed.array_api.interop.fallback import on_host
from torchcubed.array_api.interop.reductions import has_nan
from torchcubed.array_api.operands import WEAK_TYPES, Axis, NeedsNumpy, as_array
from torchcubed.array_api.rules.keys import along
from torchcubed.array_api.rules.numerics import same_elements, trapezoid

Function = Callable[..., Any]


def _clip(a: Any, *bounds: Any, **named: Any) -> Array:
    if bounds or "a_min" in named or "a_max" in named:
        return (lambda a_min, a_max: api.clip(a, a_min, a_max))(*bounds, **named)
    return api.clip(a, **named)


def _round(a: Any, decimals: int = 0) -> Array:
    a = as_array(a)
    if decimals == 0 or (decimals > 0 and a.dtype.kind in "iu"):
        return api.round(a)
    if a.dtype.kind in "bc":
        raise NeedsNumpy(f"torchcubed rounds {a.dtype} only to whole numbers")
    scale = 10.0 ** abs(int(decimals))
    if decimals > 0:
        return api.round(a * scale) / scale
    return (api.round(a / scale) * scale).astype(a.dtype, copy=False)


def _real(x: Any) -> Array:
    x = as_array(x)
    if x.dtype.kind == "c":
        raise NeedsNumpy("torchcubed lacks this function for complex numbers")
    return x


def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    result = x = as_array(x)
    if x.dtype.kind == "c":
        result = wrap(node_of(x))
        for part in (result.real, result.imag):
            _nan_to_num(part, False, nan, posinf, neginf)
    elif has_nan(x):
        limits = api.finfo(x.dtype)
        for found, value in (
            (api.isnan(x), nan),
            (x == math.inf, limits.max if posinf is None else posinf),
            (x == -math.inf, limits.min if neginf is None else neginf),
        ):
            result = api.where(found, api.asarray(value, dtype=x.dtype), result)
    if copy:
        return wrap(node_of(result))
    overwrite(x, node_of(result))
    return x


def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    x, y = (each if type(each) in WEAK_TYPES else as_array(each) for each in (a, b))
    y = y if np.iscomplexobj(y) else y * 1.0
    close = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return close | ((x != x) & (y != y)) if equal_nan else close


def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    x, y = as_array(a1), as_array(a2)
    return x.shape == y.shape and bool(api.all(same_elements(x, y, equal_nan)))


def _angle(z: Any, deg: bool = False) -> Array:
    z = as_array(z)
    radians = api.atan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return radians * (180 / math.pi) if deg else radians


def _sinc(x: Any) -> Array:
    angle = math.pi * as_array(x)
    angle = api.where(angle == 0, api.finfo(angle.dtype).eps, angle)
    return api.sin(angle) / angle


def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    return a if n == 0 else api.diff(a, n=n, axis=axis, prepend=prepend, append=append)


def _gradient(f: Any, *spacings: Any, axis: Axis = None, edge_order: int = 1) -> Any:
    f = as_array(f)
    axes = normalize_axis_tuple(range(f.ndim) if axis is None else axis, f.ndim)
    steps = on_host(spacings or (1.0,)) * (len(axes) if len(spacings) < 2 else 1)
    if len(steps) != len(axes) or any(map(np.ndim, steps)) or f.dtype.kind == "b":
        raise NeedsNumpy("the spacing is not one number for each axis")
    if edge_order not in (1, 2) or any(f.shape[each] <= edge_order for each in axes):
        raise NeedsNumpy("the array is too short for its edges")
    f = f if has_nan(f) else api.astype(f, "float64")
    slopes = tuple(_slope(f, *pair, edge_order) for pair in zip(axes, steps, strict=True))
    return slopes[0] if len(slopes) == 1 else slopes


def _slope(f: Array, axis: int, step: Any, edge_order: int) -> Array:
    def part(start: int | None, stop: int | None) -> Array:
        return f[along(axis, slice(start, stop))]

    inner = (part(2, None) - part(None, -2)) / (2.0 * step)
    if edge_order == 1:
        first, last = (part(1, 2) - part(0, 1)) / step, (part(-1, None) - part(-2, -1)) / step
    else:
        first = -1.5 / step * part(0, 1) + 2.0 / step * part(1, 2) - 0.5 / step * part(2, 3)
        last = 0.5 / step * part(-3, -2) - 2.0 / step * part(-2, -1) + 1.5 / step * part(-1, None)
    return api.astype(api.concat([first, inner, last], axis=axis), f.dtype)


def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    return trapezoid(api, as_array(y), None if x is None else as_array(x), dx, axis)


FUNCTIONS: dict[Function, Function] = {
    np.allclose: lambda *args, **options: bool(api.all(_isclose(*args, **options))),
    np.angle: _angle,
    np.around: _round,
    np.array_equal: _array_equal,
    np.clip: _clip,
    np.diff: _diff,
    np.fix: lambda x: api.trunc(x),
    np.gradient: _gradient,
    np.imag: lambda val: api.imag(val),
    np.isclose: _isclose,
    np.iscomplex: lambda x: api.imag(x) != 0,
    np.isneginf: lambda x: _real(x) == -math.inf,
    np.isposinf: lambda x: _real(x) == math.inf,
    np.isreal: lambda x: api.imag(x) == 0,
    np.nan_to_num: _nan_to_num,
    np.real: lambda val: api.real(val),
    np.round: _round,
    np.sinc: _sinc,
    np.trapezoid: _trapezoid,
}
