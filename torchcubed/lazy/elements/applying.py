"""Applying one of NumPy's elementwise functions to lazy arrays, with NumPy's dtypes and errors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.compat.internals import CoreArray, VirtualInMemoryArray
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.build import Lazy
from torchcubed.lazy.operands import as_lazy, is_unchosen, on_host, spec_of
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
        return x
    if isinstance(x, CoreArray):
        # xarray makes an array of every scalar, and a scalar costs a task no read.
        values = held_values(x)
        if values is None or values.ndim or not is_unchosen(x.spec):
            return x
    else:
        values = np.asarray(on_host(x))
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
