"""Applying one of NumPy's elementwise functions to lazy arrays, with NumPy's dtypes and errors."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from cubed.core.array import CoreArray
from cubed.storage.virtual import VirtualInMemoryArray

from torchcubed.lazy.blockwise import aligned, pointwise
from torchcubed.lazy.build import Lazy, chunk_bytes, chunk_shape, task_memory
from torchcubed.lazy.operands import as_lazy, is_unchosen, on_host, shrunk, spec_of
from torchcubed.plan.declared import POINTWISE, Traits

SCALARS = (int, float, complex, np.generic)
# An operation on two arrays holds each of their chunks and its result's twice.
CHUNKS_IN_A_TASK = 6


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
    """`pointwise`, in smaller chunks if broadcasting or a wider dtype would make them too large.

    `temporaries` counts the further arrays like the result that the function holds.
    """
    arrays = [x for x in operands if not isinstance(x, SCALARS)]
    lazies = [x for x in arrays if isinstance(x, CoreArray)]
    itemsize = sum(np.dtype(d).itemsize for d in (dtype if isinstance(dtype, list) else [dtype]))
    room = max(task_memory(lazies[0]) // CHUNKS_IN_A_TASK, *map(chunk_bytes, lazies))
    names = range(-max(x.ndim for x in arrays), 0)
    shapes = [chunk_shape(x) if isinstance(x, CoreArray) else x.shape for x in arrays]
    chunk = [max(shape[n] for shape in shapes if len(shape) >= -n) for n in names]
    chunks = None
    if math.prod(chunk) * itemsize > room:
        steps = aligned([(x, range(-x.ndim, 0)) for x in arrays])[2]
        chunk = list(shrunk([steps[name] for name in names], room // itemsize // 2))
        chunks = dict(zip(names, chunk, strict=True))
    return pointwise(
        label,
        function,
        *operands,
        dtype=dtype,
        chunks=chunks,
        traits=traits,
        extra_bytes=temporaries * math.prod(chunk) * itemsize,
    )
