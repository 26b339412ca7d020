"""NumPy's ufuncs that the table of operations has no entry for."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import torchcubed.array_api as api
from torchcubed.array_api.array import Array, node_of, wrap
from torchcubed.array_api.operands import WEAK_TYPES, NeedsNumpy, as_array
from torchcubed.kernels import record
from torchcubed.kernels.node import Operation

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
