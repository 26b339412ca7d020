"""Lazy arrays whose values follow from their positions. No value depends on the chunks."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchcubed import array_api, lazy
from torchcubed.array_api.creation import clamped_diagonal
from torchcubed.array_api.operands import any_dtype
from torchcubed.array_api.rules.axes import grid_axes
from torchcubed.compat.internals import CoreArray, Spec, empty_virtual_array
from torchcubed.lazy.blockwise import blockwise
from torchcubed.lazy.build import Chunk, Lazy, Shape, chunk_shape, operation
from torchcubed.lazy.elements.creation import asarray, chosen_chunks, lengths_of
from torchcubed.lazy.grids import cut_as_asked
from torchcubed.lazy.operands import on_host, spec_of
from torchcubed.lazy.placement import placed
from torchcubed.lazy.protocol import ChunkArray
from torchcubed.plan.declared import CHEAP


def from_positions(
    label: str, function: Callable[..., Any], shape: Shape, dtype: Any, chunks: Any, spec: Any
) -> Lazy:
    """`function` gets the indices along each axis, shaped to broadcast against each other."""
    spec = spec or spec_of()
    lengths = chosen_chunks(chunks, shape, dtype, spec)
    template = empty_virtual_array(shape, dtype=np.bool, chunks=lengths, spec=spec)
    x = _with_positions(label, partial(_positions_only, function), template, dtype)
    return cut_as_asked(x, chunks)


def _with_positions(label: str, function: Callable[..., Any], x: Lazy, dtype: Any) -> Lazy:
    lengths = chunk_shape(x)
    return operation(
        label,
        partial(_at_positions, function, lengths),
        Chunk(x, range(x.ndim)),
        shape=x.shape,
        chunks=lengths,
        dtype=dtype,
        traits=CHEAP,
        block_id=True,
        extra_bytes=8 * sum(lengths),
    )


def _at_positions(
    function: Callable[..., Any], lengths: Shape, chunk: ChunkArray, block_id: Shape
) -> Any:
    indices = []
    for axis, (index, step, n) in enumerate(zip(block_id, lengths, chunk.shape, strict=True)):
        along = array_api.arange(index * step, index * step + n)
        indices.append(array_api.reshape(along, (n, *[1] * (len(lengths) - axis - 1))))
    return function(chunk, *indices)


def _positions_only(function: Callable[..., Any], template: Any, *indices: Any) -> Any:
    return function(*indices)


def _scalar(value: Any) -> Any:
    is_array = isinstance(value, CoreArray) or on_host(value) is not value
    return np.asarray(on_host(value))[()] if is_array else value


def arange(
    start: Any,
    /,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    device: Any = None,
    chunks: Any = "auto",
    spec: Spec | None = None,
) -> Lazy:
    """Evenly spaced values from `start` up to `stop`, which is left out.

    >>> torchcubed.lazy.arange(1, 0, -0.25, chunks=3, spec=spec).tolist()
    [1.0, 0.75, 0.5, 0.25]
    """
    start, stop, step = map(_scalar, (0, start, step) if stop is None else (start, stop, step))
    dtype = None if dtype is None else any_dtype(dtype)
    kinds = {np.asarray(each).dtype.kind for each in (start, stop, step)}
    if not kinds <= set("biuf") or (dtype is not None and dtype.kind not in "iuf"):
        values = np.arange(start, stop, step, dtype=dtype)
        return asarray(values, device=device, chunks=chunks, spec=spec)
    if dtype is None:
        given = (np.asarray(each).dtype for each in (start, stop, step))
        dtype = np.result_type(np.intp, *given) if "f" not in kinds else np.dtype(float)
    if "f" in kinds:
        length = max(0, math.ceil((stop - start) / step))
    else:
        start, step = int(start), int(step)
        length = len(range(start, int(stop), step))
    # NumPy's step is the difference of the first two values in the result's dtype.
    ends = np.array([start, start + step][:length] or [0], dtype)
    ends = ends.astype(np.promote_types(dtype, "float32") if dtype.kind == "f" else dtype)
    with np.errstate(over="ignore"):
        function = partial(_steps, ends[0], ends[-1] - ends[0], dtype)
    return placed(from_positions("arange", function, (length,), dtype, chunks, spec), device)


def _steps(first: Any, step: Any, dtype: np.dtype[Any], index: Any) -> Any:
    return (index.astype(first.dtype) * step + first).astype(dtype)


def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: Any = None,
    chunks: Any = "auto",
    spec: Spec | None = None,
) -> Lazy:
    """So many evenly spaced values from `start` to `stop`.

    >>> torchcubed.lazy.linspace(0, 1, 3, chunks=2, spec=spec).tolist()
    [0.0, 0.5, 1.0]
    """
    spec = spec or spec_of(start, stop)
    start, stop, num = _scalar(start), _scalar(stop), operator.index(num)
    dtype = None if dtype is None else any_dtype(dtype)
    if num < 2 or np.ndim(start) or np.ndim(stop):
        values = np.linspace(start, stop, num, endpoint, dtype=dtype)
        return asarray(values, device=device, chunks=chunks, spec=spec)
    working = np.linspace(start, stop, 0).dtype
    dtype = working if dtype is None else dtype
    ends = working.type(start), working.type(stop)
    function = partial(_spaced, *ends, num - 1 if endpoint else num, dtype)
    return placed(from_positions("linspace", function, (num,), dtype, chunks, spec), device)


def _spaced(start: Any, stop: Any, intervals: int, dtype: np.dtype[Any], index: Any) -> Any:
    step, counted = (stop - start) / intervals, index.astype(start.dtype)
    values = (counted * step if step else counted / intervals * (stop - start)) + start
    values = array_api.where(index == intervals, stop, values)
    return (array_api.floor(values) if dtype.kind in "iu" else values).astype(dtype)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: Any = None,
    *,
    device: Any = None,
    chunks: Any = "auto",
    spec: Spec | None = None,
) -> Lazy:
    """A matrix with ones on the `k`th diagonal.

    >>> torchcubed.lazy.eye(2, 3, k=1, dtype=int, spec=spec).tolist()
    [[0, 1, 0], [0, 0, 1]]
    """
    shape, dtype = lengths_of((n_rows, n_rows if n_cols is None else n_cols)), any_dtype(dtype)
    function = partial(_on_diagonal, clamped_diagonal(k, shape), dtype)
    return placed(from_positions("eye", function, shape, dtype, chunks, spec), device)


def _on_diagonal(k: int, dtype: np.dtype[Any], rows: Any, columns: Any) -> Any:
    return (rows + k == columns).astype(dtype)


def tril(x: Any, /, k: int = 0) -> Lazy:
    """The matrices with zeros above the `k`th diagonal.

    >>> torchcubed.lazy.tril(cubed.ones((2, 2), spec=spec)).tolist()
    [[1.0, 0.0], [1.0, 1.0]]
    """
    return _triangle("tril", np.greater_equal, x, k)


def triu(x: Any, /, k: int = 0) -> Lazy:
    """The matrices with zeros below the `k`th diagonal.

    >>> torchcubed.lazy.triu(cubed.ones((2, 2), spec=spec)).tolist()
    [[1.0, 1.0], [0.0, 1.0]]
    """
    return _triangle("triu", np.less_equal, x, k)


def _triangle(label: str, keeps: np.ufunc, x: Any, k: int) -> Lazy:
    x = asarray(x)
    if not x.ndim:
        raise ValueError(f"x must be at least 1-dimensional for {label}")
    if x.ndim == 1:
        x = lazy.broadcast_to(x, x.shape * 2)
    return _with_positions(label, partial(_masked, keeps, clamped_diagonal(k, x.shape)), x, x.dtype)


def _masked(keeps: np.ufunc, k: int, chunk: ChunkArray, *indices: Any) -> Any:
    return np.where(keeps(indices[-2] + k, indices[-1]), chunk, np.zeros((), chunk.dtype))


def meshgrid(*arrays: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Lazy, ...]:
    """Grids of coordinates, from the coordinates along each axis.

    >>> x = cubed.arange(2, spec=spec)
    >>> [each.tolist() for each in torchcubed.lazy.meshgrid(x, x)]
    [[[0, 1], [0, 1]], [[0, 0], [1, 1]]]
    """
    names = grid_axes(len(arrays), indexing)
    vectors = [asarray(x, spec=spec_of(*arrays)) for x in arrays]
    vectors = [x if x.ndim == 1 else lazy.reshape(x, (-1,)) for x in vectors]
    grids = tuple(
        blockwise(
            "meshgrid",
            partial(array_api.reshape, shape=tuple(-1 if n == own else 1 for n in names)),
            names,
            (x, [own]),
            dtype=x.dtype,
            new_axes={n: 1 for n in names if n != own},
            traits=CHEAP,
        )
        for own, x in enumerate(vectors)
    )
    return grids if sparse or len(grids) < 2 else tuple(lazy.broadcast_arrays(*grids))
