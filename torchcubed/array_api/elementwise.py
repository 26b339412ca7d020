"""Element-wise functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torchcubed.array_api.array import Array, device_of, view, wrap
from torchcubed.array_api.operands import as_array, common, numpy_fallback, operand, scalar
from torchcubed.array_api.ufuncs import ufunc
from torchcubed.array_api.views import ComplexPart
from torchcubed.kernels import record


def _named(function: Callable[..., Array], name: str) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The standard's `{name}`, with the dtypes and values of `numpy.{name}`."
    return numpy_fallback(function)


def _unary(name: str) -> Callable[[Any], Array]:
    operation = getattr(np, name).__name__

    def function(x: Any, /) -> Array:
        return wrap(ufunc(operation, x))

    return _named(function, name)


def _binary(name: str) -> Callable[[Any, Any], Array]:
    operation = getattr(np, name).__name__

    def function(x1: Any, x2: Any, /) -> Array:
        return wrap(ufunc(operation, x1, x2))

    return _named(function, name)


abs = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
bitwise_invert = _unary("bitwise_invert")
ceil = _unary("ceil")
conj = _unary("conj")
cos = _unary("cos")
cosh = _unary("cosh")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
log = _unary("log")
log1p = _unary("log1p")
log2 = _unary("log2")
log10 = _unary("log10")
logical_not = _unary("logical_not")
negative = _unary("negative")
positive = _unary("positive")
reciprocal = _unary("reciprocal")
sign = _unary("sign")
signbit = _unary("signbit")
sin = _unary("sin")
sinh = _unary("sinh")
sqrt = _unary("sqrt")
square = _unary("square")
tan = _unary("tan")
tanh = _unary("tanh")
trunc = _unary("trunc")

add = _binary("add")
atan2 = _binary("atan2")
bitwise_and = _binary("bitwise_and")
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_or = _binary("bitwise_or")
bitwise_right_shift = _binary("bitwise_right_shift")
bitwise_xor = _binary("bitwise_xor")
copysign = _binary("copysign")
divide = _binary("divide")
equal = _binary("equal")
floor_divide = _binary("floor_divide")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
hypot = _binary("hypot")
less = _binary("less")
less_equal = _binary("less_equal")
logaddexp = _binary("logaddexp")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
maximum = _binary("maximum")
minimum = _binary("minimum")
multiply = _binary("multiply")
nextafter = _binary("nextafter")
not_equal = _binary("not_equal")
pow = _binary("pow")
remainder = _binary("remainder")
subtract = _binary("subtract")


@numpy_fallback
def clip(x: Any, /, min: Any = None, max: Any = None) -> Array:
    node = operand(x)
    if node.dtype.kind in "iu":  # a Python integer beyond the dtype's range is no bound at all
        limits = np.iinfo(node.dtype)
        min = None if type(min) is int and min <= limits.min else min
        max = None if type(max) is int and max >= limits.max else max
    bounds = {name: b for name, b in (("maximum", min), ("minimum", max)) if b is not None}
    node, *nodes = common(node, *bounds.values())
    for name, bound in zip(bounds, nodes, strict=True):
        node = ufunc(name, node, bound)
    return wrap(node)


@numpy_fallback
def real(x: Any, /) -> Array:
    x = as_array(x)
    return _part(x, "real") if x.dtype.kind == "c" else view(x, (), x.shape)


@numpy_fallback
def imag(x: Any, /) -> Array:
    x = as_array(x)
    if x.dtype.kind == "c":
        return _part(x, "imag")
    return wrap(record.broadcast(scalar(0, x.dtype, device_of(x)), x.shape))


def _part(x: Array, name: str) -> Array:
    return view(x, (ComplexPart(name),), x.shape, np.finfo(x.dtype).dtype)


@numpy_fallback
def round(x: Any, /) -> Array:
    node = operand(x)
    return wrap(node if node.dtype.kind in "iu" else ufunc("rint", node))
