"""Applying one of NumPy's elementwise functions to lazy arrays, with NumPy's dtypes and errors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.array_api.operands import any_dtype
from torchcubed.array_api.size import as_plain
from torchcubed.compat.internals import CoreArray, VirtualInMemoryArray
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import as_lazy, dense_values, is_unchosen, spec_of
from torchcubed.plan.declared import POINTWISE, Traits

SCALARS = (int, float, complex, np.generic)


def elementwise(label: str, function: Callable[..., Any], *operands: Any, **options: Any) -> Lazy:
    """`function(*operands, **options)`, which must take empty NumPy arrays as well as chunks."""
    if options:
        function = partial(function, **options)
    prepared = prepare(operands)
    return mapped(label, function, prepared, result_dtypes(function, prepared))


def prepare(operands: Sequence[Any]) -> list[Any]:
    """Each operand as a scalar, a NumPy array or a lazy array. At least one is lazy."""
    spec = spec_of(*operands)
    prepared = [_simplest(x) for x in operands]
    if not any(isinstance(x, CoreArray) for x in prepared):
        strong = (i for i, x in enumerate(prepared) if isinstance(x, np.ndarray | np.generic))
        first = next(strong, None)
        if first is None:
            # The first takes the type that all would promote to, as the others are weak.
            first, prepared[0] = 0, np.asarray(prepared[0], np.result_type(*prepared))
        given = operands[first]
        prepared[first] = given if isinstance(given, CoreArray) else as_lazy(prepared[first], spec)
    return prepared


def held_values(x: Any) -> np.ndarray | None:
    """The values of a lazy array that keeps them inside its plan."""
    target = getattr(x, "_zarray", None)
    is_held = isinstance(target, VirtualInMemoryArray) and isinstance(target.array, np.ndarray)
    return target.array if is_held else None  # type: ignore[union-attr]


def _simplest(x: Any) -> Any:
    if isinstance(x, SCALARS):
        return as_plain(x)
    if isinstance(x, CoreArray):
        # xarray makes an array of every scalar, and a scalar costs a task no read.
        values = held_values(x)
        if values is None or values.ndim or not is_unchosen(x.spec):
            return x
    else:
        values = dense_values(x)
    return values if values.ndim or values.dtype.kind in "OT" else values[()]


def result_dtypes(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """The dtype of NumPy's result, or a list of them for a tuple."""
    examples = [x if isinstance(x, SCALARS) else np.empty(0, x.dtype) for x in operands]
    with np.errstate(all="ignore"):
        result = function(*examples)
    return [each.dtype for each in result] if isinstance(result, tuple) else result.dtype


def mapped(
    label: str,
    function: Callable[..., Any],
    operands: Sequence[Any],
    dtype: Any,
    traits: Traits = POINTWISE,
    temporaries: int = 0,
) -> Lazy:
    """`pointwise`, for a function that holds so many further arrays like its result."""
    itemsize = sum(np.dtype(d).itemsize for d in (dtype if isinstance(dtype, list) else [dtype]))
    scratch = temporaries * itemsize
    return pointwise(label, function, *operands, dtype=dtype, traits=traits, scratch=scratch)


# Every elementwise ufunc of NumPy as a lazy function, under its own names and the standard's.


# Another library's ufunc runs on a NumPy copy of each chunk, which is too slow to do twice.
_FOREIGN = Traits(pure=True, pointwise=True)


def is_numpys(ufunc: np.ufunc) -> bool:
    return vars(np).get(ufunc.__name__) is ufunc


def apply_ufunc(ufunc: np.ufunc, *operands: Any, dtype: Any = None, **options: Any) -> Lazy:
    """An elementwise ufunc of any library. With several outputs it gives a tuple."""
    if dtype is not None:
        options["dtype"] = any_dtype(dtype)
    if is_numpys(ufunc):
        return elementwise(ufunc.__name__, ufunc, *operands, **options)
    function, prepared = partial(ufunc, **options), prepare(operands)
    dtypes = result_dtypes(function, prepared)
    return mapped(ufunc.__name__, function, prepared, dtypes, _FOREIGN, temporaries=1)


def _lazy_form(name: str, ufunc: np.ufunc) -> Callable[..., Lazy]:
    def unary(x: Any, /, *, dtype: Any = None) -> Lazy:
        return apply_ufunc(ufunc, x, dtype=dtype)

    def binary(x1: Any, x2: Any, /, *, dtype: Any = None) -> Lazy:
        return apply_ufunc(ufunc, x1, x2, dtype=dtype)

    function = unary if ufunc.nin == 1 else binary
    function.__name__ = function.__qualname__ = name
    function.__module__ = "torchcubed.lazy"
    dtype = "datetime64[s]" if name == "isnat" else "int32"
    function.__doc__ = f"""`numpy.{name}` of lazy arrays, with NumPy's broadcasting and dtypes.

    >>> x = cubed.ones(4, dtype="{dtype}", chunks=2, spec=spec)
    >>> torchcubed.lazy.{name}({", ".join("x" * ufunc.nin)}){"[0]" * (ufunc.nout > 1)}.chunks
    ((2, 2),)
    """
    return function


FUNCTIONS = {
    name: _lazy_form(name, ufunc)
    for name, ufunc in vars(np).items()
    if isinstance(ufunc, np.ufunc) and ufunc.signature is None and not name.startswith("_")
}
