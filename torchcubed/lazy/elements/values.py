"""The elementwise functions that are not ufuncs."""

import builtins
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed import lazy
from torchcubed.compat.internals import CoreArray
from torchcubed.devices.dtypes import bfloat16
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.elements.applying import elementwise
from torchcubed.lazy.elements.dtypes import astype, result_type

_UNSET: Any = object()


def where(condition: Any, x: Any = _UNSET, y: Any = _UNSET, /) -> Lazy:
    """`x` where the condition holds and `y` elsewhere. With neither, it is `nonzero`.

    >>> x = cubed.arange(4, chunks=2, spec=spec)
    >>> torchcubed.lazy.where(x > 1, x, 0.5).tolist()
    [0.5, 0.5, 2.0, 3.0]
    """
    if x is _UNSET and y is _UNSET:
        return lazy.nonzero(condition)  # type: ignore[return-value]
    if x is _UNSET or y is _UNSET:
        raise ValueError("either both or neither of x and y should be given")
    return elementwise("where", np.where, condition, x, y)


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Lazy:
    """For each element, the choice of the first condition that holds.

    >>> x = cubed.arange(4, chunks=2, spec=spec)
    >>> torchcubed.lazy.select([x < 1, x < 3], [10, x], -1).tolist()
    [10, 1, 2, -1]
    """
    if len(condlist) != len(choicelist):
        raise ValueError("list of cases must be same length as list of conditions")
    if not len(condlist):
        raise ValueError("select with an empty condition list is not possible")
    for index, condition in enumerate(condlist):
        if result_type(_typed(condition)) != np.bool:
            raise TypeError(f"invalid entry {index} in condlist: should be boolean ndarray")
    dtype = result_type(*map(_typed, (*choicelist, default)))
    result = astype(default, dtype)
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = where(condition, astype(choice, dtype), result)
    return result


def _typed(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, list | tuple | str) else value


def clip(
    x: Any, /, min: Any = None, max: Any = None, *, a_min: Any = None, a_max: Any = None
) -> Lazy:
    """The values, limited to a range. The bounds take part in promotion, as in NumPy.

    >>> torchcubed.lazy.clip(cubed.arange(3, spec=spec), 0.5, 1.5).tolist()
    [0.5, 1.0, 1.5]
    """
    bounds = {"min": a_min if min is None else min, "max": a_max if max is None else max}
    bounds = {name: bound for name, bound in bounds.items() if bound is not None}
    return elementwise("clip", partial(_clipped, tuple(bounds)), x, *bounds.values())


def _clipped(names: tuple[str, ...], x: Any, *bounds: Any) -> Any:
    given = dict(zip(names, bounds, strict=True))
    if x.dtype == bfloat16:  # NumPy's clip would give float32
        return np.minimum(np.maximum(x, given.get("min", x)), given.get("max", x))
    return np.clip(x, given.get("min"), given.get("max"))


def round(x: Any, /, decimals: int = 0) -> Lazy:
    """The values, rounded to so many decimals, with halves going to the even neighbour.

    >>> torchcubed.lazy.round(cubed.asarray([0.26, 1.5], spec=spec), 1).tolist()
    [0.3, 1.5]
    """
    return elementwise("round", np.round, x, decimals=decimals)


around = round


def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Lazy:
    """The values, with NaN and the infinities replaced by finite numbers.

    >>> torchcubed.lazy.nan_to_num(cubed.asarray([np.nan, np.inf], spec=spec), posinf=9).tolist()
    [0.0, 9.0]
    """
    fills = {"nan": nan, "posinf": posinf, "neginf": neginf}
    fills = {name: fill for name, fill in fills.items() if fill is not None}
    return elementwise("nan_to_num", partial(_finite, tuple(fills)), x, *fills.values())


def _finite(names: tuple[str, ...], x: Any, *fills: Any) -> Any:
    return np.nan_to_num(x, **dict(zip(names, fills, strict=True)))


def isclose(
    a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: builtins.bool = False
) -> Lazy:
    """Where `a` is within `atol + rtol * abs(b)` of `b`.

    >>> torchcubed.lazy.isclose(cubed.asarray([1.0, 1.1], spec=spec), 1).tolist()
    [True, False]
    """
    return elementwise("isclose", np.isclose, a, b, rtol, atol, equal_nan=equal_nan)


def angle(z: Any, deg: builtins.bool = False) -> Lazy:
    """The angles of complex numbers, in radians or in degrees.

    >>> torchcubed.lazy.angle(cubed.asarray([1j], spec=spec), deg=True).tolist()
    [90.0]
    """
    return elementwise("angle", np.angle, z, deg=deg)


def real(x: Any, /) -> Lazy:
    """The real parts.

    >>> torchcubed.lazy.real(cubed.asarray([1 + 2j], spec=spec)).tolist()
    [1.0]
    """
    if isinstance(x, CoreArray) and x.dtype.kind != "c":
        return astype(x, x.dtype)
    return elementwise("real", np.real, x)


def _unary(function: Callable[..., Any], given: str, result: str) -> Callable[[Any], Lazy]:
    def apply(x: Any, /) -> Lazy:
        return elementwise(function.__name__, function, x)

    apply.__name__ = apply.__qualname__ = function.__name__
    apply.__doc__ = f"""`numpy.{function.__name__}` of a lazy array.

    >>> torchcubed.lazy.{function.__name__}(cubed.asarray({given}, spec=spec)).tolist()
    {result}
    """
    return apply


imag = _unary(np.imag, "[1, 2j]", "[0.0, 2.0]")
iscomplex = _unary(np.iscomplex, "[1, 2j]", "[False, True]")
isneginf = _unary(np.isneginf, "[-np.inf, np.inf]", "[True, False]")
isposinf = _unary(np.isposinf, "[-np.inf, np.inf]", "[False, True]")
isreal = _unary(np.isreal, "[1, 2j]", "[True, False]")
sinc = _unary(np.sinc, "[0.0]", "[1.0]")


def fix(x: Any, /) -> Lazy:
    """The values, rounded towards zero.

    >>> torchcubed.lazy.fix(cubed.asarray([-1.5, 1.5], spec=spec)).tolist()
    [-1.0, 1.0]
    """
    return elementwise("fix", np.trunc, x)
