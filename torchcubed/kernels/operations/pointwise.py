"""Pointwise operations, under the names of NumPy's ufuncs."""

import math
from functools import cache
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import torch

from torchcubed.devices.dtypes import STORAGE_DTYPES
from torchcubed.kernels.node import Operation
from torchcubed.kernels.operations import complexes, floats, integers
from torchcubed.kernels.operations.complexes import by_parts
from torchcubed.kernels.operations.cpu_tiles import COMPARISONS, quicker_form
from torchcubed.kernels.operations.families import Function, choose, families, unchanged
from torchcubed.kernels.operations.integers import unsigned_choice, unsigned_comparison


def _ordering(compare: Function, on_bool: Function, on_complex: Function) -> dict[str, Function]:
    return dict(
        any=compare, bool=on_bool, unsigned=unsigned_comparison(compare), complex=on_complex
    )


def _choice(pick: Function, on_bool: Function, **others: Function) -> dict[str, Function]:
    return dict(any=pick, bool=on_bool, unsigned=unsigned_choice(pick), **others)


def _swapped(function: Function) -> Function:
    return lambda a, b: function(b, a)


def _bool_less(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.logical_and(torch.logical_not(a), b)


def _bool_less_equal(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.logical_or(torch.logical_not(a), b)


def _square(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.mul(x, x, out=out)


def _is_nan(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.ne(x, x, out=out)


def _nan_to_zero(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.nan_to_num(x, 0, math.inf, -math.inf, out=out)


def _nan_to_lowest(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.nan_to_num(x, -math.inf, math.inf, -math.inf, out=out)


def _nan_to_highest(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    return torch.nan_to_num(x, math.inf, math.inf, -math.inf, out=out)


def _one_if_number(x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    """0 for NaN and otherwise 1, in the dtype of `x`, so that the CPU vectorises the comparison."""
    return torch.eq(x, x).to(x.dtype) if out is None else torch.eq(x, x, out=out)


_TAKE_OUT = (_square, _is_nan, _nan_to_zero, _nan_to_lowest, _nan_to_highest, _one_if_number)
_SAME_NAME = (
    "arccosh arcsin arcsinh arctan arctan2 arctanh copysign cos exp exp2 hypot "
    "log log10 log2 logical_and logical_not logical_or logical_xor "
    "signbit sin tan where"
)

# For each operation, its implementation for each family of dtypes. A function of torch's own that
# stands here bare must take `out=`, which tiles use.
_EAGER: dict[str, dict[str, Function]] = {
    **{name: dict(any=getattr(torch, name)) for name in _SAME_NAME.split()},
    **{
        name: dict(any=unchanged, float=getattr(torch, name)) for name in ("ceil", "floor", "trunc")
    },
    "absolute": dict(any=torch.abs, bool=unchanged, unsigned=unchanged),
    "add": dict(any=torch.add, bool=torch.logical_or, complex=by_parts(torch.add)),
    "arccos": dict(any=torch.acos, complex=complexes.arccos),
    "bitwise_and": dict(any=torch.bitwise_and, bool=torch.logical_and),
    "bitwise_or": dict(any=torch.bitwise_or, bool=torch.logical_or),
    "bitwise_xor": dict(any=torch.bitwise_xor, bool=torch.logical_xor),
    "cbrt": dict(any=floats.cbrt),
    "conjugate": dict(any=unchanged, complex=torch.conj_physical),
    "cosh": dict(any=torch.cosh, float=floats.hyperbolic(torch.cosh, traced=False)),
    "deg2rad": dict(any=lambda x: x * (math.pi / 180)),
    "divide": dict(any=torch.div),
    "equal": dict(any=torch.eq),
    "expm1": dict(any=torch.expm1, complex=complexes.expm1),
    "fabs": dict(any=torch.abs),
    "floor_divide": dict(
        integer=integers.floor_divide,
        unsigned=integers.unsigned_floor_divide,
        float=floats.floor_divide,
    ),
    "fmax": _choice(torch.maximum, torch.logical_or, float=torch.fmax, complex=complexes.fmax),
    "fmin": _choice(torch.minimum, torch.logical_and, float=torch.fmin, complex=complexes.fmin),
    "fmod": dict(integer=integers.fmod, unsigned=integers.unsigned_remainder, float=floats.fmod),
    "greater": _ordering(torch.gt, _swapped(_bool_less), _swapped(complexes.less)),
    "greater_equal": _ordering(
        torch.ge, _swapped(_bool_less_equal), _swapped(complexes.less_equal)
    ),
    "heaviside": dict(any=floats.heaviside),
    "invert": dict(any=torch.bitwise_not, bool=torch.logical_not),
    "isfinite": dict(any=lambda x: torch.isfinite(x)),
    "isinf": dict(any=lambda x: torch.isinf(x)),
    "isnan": dict(any=_is_nan),
    "left_shift": dict(any=integers.left_shift),
    "less": _ordering(torch.lt, _bool_less, complexes.less),
    "less_equal": _ordering(torch.le, _bool_less_equal, complexes.less_equal),
    "log1p": dict(any=torch.log1p, complex=complexes.log1p),
    "logaddexp": dict(any=torch.logaddexp),
    "logaddexp2": dict(any=floats.logaddexp2),
    "maximum": _choice(torch.maximum, torch.logical_or, complex=complexes.maximum),
    "minimum": _choice(torch.minimum, torch.logical_and, complex=complexes.minimum),
    "multiply": dict(any=torch.mul, bool=torch.logical_and),
    "nan_to_highest": dict(any=_nan_to_highest),
    "nan_to_lowest": dict(any=_nan_to_lowest),
    "nan_to_zero": dict(any=_nan_to_zero),
    "negative": dict(any=torch.neg, complex=by_parts(torch.neg)),
    "nextafter": dict(any=torch.nextafter, half=floats.next_half),
    "not_equal": dict(any=torch.ne),
    "one_if_number": dict(any=_one_if_number),
    "positive": dict(any=unchanged),
    "power": dict(any=torch.pow, unsigned=integers.unsigned_power, complex=complexes.power),
    "rad2deg": dict(any=lambda x: x * (180 / math.pi)),
    "reciprocal": dict(
        any=torch.reciprocal, integer=integers.reciprocal, unsigned=integers.unsigned_reciprocal
    ),
    "remainder": dict(
        integer=integers.remainder, unsigned=integers.unsigned_remainder, float=floats.remainder
    ),
    "right_shift": dict(any=integers.right_shift, unsigned=integers.unsigned_right_shift),
    "rint": dict(any=torch.round, complex=by_parts(torch.round)),
    "sign": dict(
        integer=torch.sign,
        unsigned=lambda x: (x != 0).to(x.dtype),
        float=floats.sign,
        complex=complexes.sign,
    ),
    "sinh": dict(any=torch.sinh, float=floats.hyperbolic(torch.sinh, traced=False)),
    "small_power": dict(any=torch.pow),
    "sqrt": dict(any=torch.sqrt, float=floats.sqrt),
    "square": dict(any=_square),
    "subtract": dict(any=torch.sub, complex=by_parts(torch.sub)),
    "tanh": dict(any=torch.tanh, complex=complexes.tanh),
}

# What the compiler traces instead, where it has no kernel of its own or a wrong one.
_TRACED: dict[str, dict[str, Any]] = {
    "absolute": dict(integer=integers.absolute),
    "arccosh": dict(any=floats.arccosh),
    "arcsinh": dict(any=floats.arcsinh),
    "arctanh": dict(any=floats.arctanh),
    "cosh": dict(float=floats.hyperbolic(torch.cosh, traced=True)),
    "expm1": dict(any=floats.expm1),
    "fmax": dict(float=floats.fmax),
    "fmin": dict(float=floats.fmin),
    "isinf": dict(float=floats.isinf),
    "logaddexp": dict(any=floats.logaddexp),
    "nan_to_highest": dict(any=lambda x: torch.where(x != x, math.inf, x)),
    "nan_to_lowest": dict(any=lambda x: torch.where(x != x, -math.inf, x)),
    "nan_to_zero": dict(any=lambda x: torch.where(x != x, 0, x)),
    "negative": dict(float=floats.negative),
    "power": dict(integer=None, unsigned=None),
    "signbit": dict(float=floats.signbit),
    "sinh": dict(float=floats.hyperbolic(torch.sinh, traced=True)),
    "sqrt": dict(float=torch.sqrt),
    "square": dict(any=lambda x: x**2),
    "small_power": dict(any=integers.small_power),
}

# These give one of their operands, or work on bits, so the 16-bit floats need no rounding.
_EXACT = ("nextafter", "positive", "where")

POINTWISE_NAMES = frozenset(_EAGER)


@cache
def pointwise_operation(name: str, *dtypes: np.dtype[Any]) -> Operation:
    """The operation on operands of these dtypes: those of one of the ufunc's loops."""
    dtype = dtypes[-1]
    if name != "where" and dtypes[0] != dtype:
        compare = integers.mixed_comparison(_EAGER[name]["any"], signed_first=dtype.kind == "u")
        return Operation(f"{name}[{dtypes[0]},{dtype}]", compare, compare)
    eager = choose(_EAGER[name], dtype)
    traced = choose(_EAGER[name] | _TRACED.get(name, {}), dtype)
    if "half" in families(dtype) and name not in _EXACT:
        eager = floats.in_float32(eager, STORAGE_DTYPES[dtype], traced=False)
        traced = floats.in_float32(traced, STORAGE_DTYPES[dtype], traced=True)
    if name in COMPARISONS and dtype.kind in "iu" and dtype.itemsize < 4:
        traced = integers.widened_comparison(_EAGER[name]["any"], is_unsigned=dtype.kind == "u")
    takes_out = isinstance(eager, BuiltinFunctionType) or eager in _TAKE_OUT
    into: Any = quicker_form(name, dtype) or (eager if takes_out else None)
    return Operation(f"{name}[{dtype}]", eager, None if dtype.kind == "c" else traced, into=into)
