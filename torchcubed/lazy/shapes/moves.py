"""What the operations that only move elements have in common."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from torchcubed.chunks.packed_records import is_split
from torchcubed.compat.internals import CoreArray
from torchcubed.lazy.build import Chunk, Lazy, Shape, chunk_shape
from torchcubed.lazy.operands import as_lazy, on_host, spec_of
from torchcubed.lazy.separable import separable
from torchcubed.plan.declared import COPY
from torchcubed.plan.grid import Cut

ALL = slice(None)
INDEX = np.dtype(np.int64)


def is_lazy(x: Any) -> bool:
    return isinstance(x, CoreArray)


def lazy(x: Any, *others: Any) -> Lazy:
    """`x` as a lazy array, with the Spec of the lazy ones among `others`."""
    return x if is_lazy(x) else as_lazy(x, spec_of(*others))


def array_of(x: Any) -> Any:
    """A lazy array as it is, and anything else as NumPy's."""
    return x if is_lazy(x) else np.asarray(on_host(x))


def cast(x: Any, dtype: np.dtype[Any]) -> Any:
    """`x` converted as assignment converts it. What is in memory stays there."""
    if is_lazy(x):
        return x if x.dtype == dtype else x.astype(dtype)
    return np.asarray(on_host(x), dtype)


def in_memory(x: Any) -> np.ndarray:
    """The values of an argument that the shape of a result depends on."""
    return np.asarray(on_host(x.compute() if is_lazy(x) else x))


def stand_in(shape: Sequence[int]) -> np.ndarray:
    """An array that takes no memory, on which NumPy can check arguments and work out shapes."""
    return np.broadcast_to(False, shape)


def without_elements(like: Lazy, shape: Sequence[int], dtype: Any = None) -> Lazy:
    return as_lazy(np.empty(shape, like.dtype if dtype is None else dtype), like.spec)


def across(x: Lazy, *axes: int) -> int:
    """How many elements of a chunk share each position along `axes`."""
    return max(1, math.prod(n for axis, n in enumerate(chunk_shape(x)) if axis not in axes))


def extent(index: int, chunk: int, length: int) -> range:
    """The elements of the chunk with this index, along one axis."""
    return range(index * chunk, min((index + 1) * chunk, length))


def moved(
    label: str,
    function: Callable[..., Any],
    *operands: Chunk,
    shape: Shape,
    chunks: Sequence[Cut],
    dtype: Any = None,
    **options: Any,
) -> Lazy:
    """An operation whose function gets arrays for every dtype, by default the first operand's."""
    dtype = np.dtype(operands[0].array.dtype if dtype is None else dtype)
    if 0 in shape:
        return without_elements(operands[0].array, shape, dtype)
    if is_split(dtype):
        function = partial(_on_records, function, dtype)
    options.setdefault("traits", COPY)
    options.setdefault("lanes", ())
    return separable(
        label, function, *operands, shape=shape, chunks=tuple(chunks), dtype=dtype, **options
    )


def _on_records(
    function: Callable[..., Any], dtype: np.dtype[Any], *operands: Any, **options: Any
) -> Any:
    result = function(*(_as_records(each, dtype) for each in operands), **options)
    return {field: result[field] for field in dtype.names or ()}


def _as_records(operand: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(operand, Iterator):
        return (_as_records(each, dtype) for each in operand)
    if not isinstance(operand, dict):
        return operand
    fields = {field: _as_records(each, dtype[field]) for field, each in operand.items()}
    records = np.empty(next(iter(fields.values())).shape, dtype)
    for field, each in fields.items():
        records[field] = each
    return records
