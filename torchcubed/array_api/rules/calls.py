"""Reading the arguments of NumPy's calls, and the methods that only call NumPy's functions."""

import inspect
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

Function = Callable[..., Any]

# NumPy's own code for these reads only attributes, or only slices and calls other functions.
GENERIC_FUNCTIONS = """
    array_split common_type dsplit hsplit iscomplexobj isrealobj ndim rollaxis shape size split
    vsplit
"""
# `x.name(...)` is `np.name(x, ...)`.
METHODS_LIKE_FUNCTIONS = """
    all any argmax argmin argsort cumprod cumsum diagonal dot max mean min nonzero prod ravel
    repeat round searchsorted squeeze std sum swapaxes take trace var
"""


@cache
def signature_of(function: Function) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # before NumPy 2.4, its C functions have none
        return inspect.signature(lambda *args, out=None, **kwargs: None)


@lru_cache(maxsize=4096)
def takes(function: Function, positional: int, keywords: tuple[str, ...]) -> bool:
    """Whether the function has parameters for so many positional arguments, and these keywords."""
    try:
        signature_of(function).bind(*range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def is_default(value: Any, default: Any) -> bool:
    return value is default or (
        type(value) is type(default) and isinstance(value, int | float | str) and value == default
    )


def rearranging_methods(call: Function) -> dict[str, Function]:
    """The methods whose arguments differ from those of NumPy's function of the same name.

    `call(function, args, kwargs)` makes a call of NumPy's on this kind of array.
    """

    def clip(self: Any, min: Any = None, max: Any = None, out: Any = None, **options: Any) -> Any:
        return call(np.clip, (self, min, max), {"out": out, **options})

    def compress(self: Any, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        return call(np.compress, (condition, self, axis), {"out": out})

    def reshape(self: Any, *shape: Any, **options: Any) -> Any:
        return call(np.reshape, (self, shape[0] if len(shape) == 1 else shape), options)

    def transpose(self: Any, *axes: Any) -> Any:
        is_one_sequence = len(axes) == 1 and not isinstance(axes[0], int | np.integer)
        return call(np.transpose, (self, axes[0] if is_one_sequence else axes or None), {})

    return {"clip": clip, "compress": compress, "reshape": reshape, "transpose": transpose}
