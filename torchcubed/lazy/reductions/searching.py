"""Looking values up in a table, which may itself be larger than memory."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from torchcubed.lazy import shapes
from torchcubed.lazy.blockwise import blockwise, pointwise, reduce
from torchcubed.lazy.build import Chunk, Lazy, Stream, cuts_of, grid_of, operation, task_memory
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.fitting import fitted
from torchcubed.lazy.operands import lazy_of, on_host, shrunk
from torchcubed.lazy.reductions.axes import chunk_size
from torchcubed.plan.reduction import Reduction

# For each element of either operand: a copy in the common dtype, and positions or a sort of both.
_SEARCH_BYTES, _ISIN_BYTES = 40, 64
# The table takes at most this part of a task's memory.
_TABLE_SHARE = 4
# A longer table is beyond the cache, so values are looked up in it in their sorted order.
_LONGEST_CACHED = 1 << 18


def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Lazy:
    """Where each of `v` would go in the sorted `a`.

    >>> a = cubed.asarray([10, 20, 30], chunks=2, spec=spec)
    >>> torchcubed.lazy.searchsorted(a, [25, 10]).compute().tolist()
    [2, 0]
    """
    table, x = lazy_of(a, v, sorter), lazy_of(v, a, sorter)
    if table.ndim != 1:
        raise ValueError(f"searchsorted needs a 1-D array to search, not shape {table.shape}")
    np.searchsorted(np.ones(1, table.dtype), np.ones(1, x.dtype), side)
    if sorter is not None:
        if np.shape(sorter) != table.shape:
            raise ValueError("sorter.size must equal a.size")
        table = shapes.take(table, sorter, axis=0)
    table, x, extra = _fitted("searchsorted", table, x, "int64", _SEARCH_BYTES)
    is_small = grid_of(table).size <= 1 and table.size <= _LONGEST_CACHED
    return operation(
        "searchsorted",
        partial(np.searchsorted if is_small else _merged_with, side=side),
        (Chunk if is_small else Stream)(table, [None]),
        Chunk(x, range(x.ndim)),
        shape=x.shape,
        chunks=cuts_of(x),
        dtype="int64",
        extra_bytes=extra,
        by_edges=True,
        selectable=range(x.ndim),
    )


def _merged_with(table: Iterator[Any], chunk: Any, side: Any) -> Any:
    """`searchsorted` in a table that comes in pieces. Each piece meets only the values in it."""
    order = np.argsort(chunk.reshape(-1))
    values = chunk.reshape(-1)[order]
    found = order.copy()  # of which every element is overwritten
    done = passed = 0  # how many of the values, and of the table's elements
    for piece in table:
        stop = int(np.searchsorted(values, piece[-1:], "right" if side == "left" else "left")[0])
        if stop > done:
            found[order[done:stop]] = passed + np.searchsorted(piece, values[done:stop], side)
        done, passed = max(done, stop), passed + len(piece)
        del piece
    found[order[done:]] = passed
    return found.reshape(chunk.shape)


def digitize(x: Any, bins: Any, right: bool = False) -> Lazy:
    """The bin of each value, among edges that increase or decrease.

    >>> x = cubed.asarray([0.5, 2.5, 1.0], chunks=2, spec=spec)
    >>> torchcubed.lazy.digitize(x, [1, 2]).compute().tolist()
    [0, 2, 1]
    """
    x, edges = lazy_of(x, bins), np.asarray(on_host(bins))
    np.digitize(np.ones(1, x.dtype), edges)
    side = "left" if right else "right"
    if not edges.size or not edges[0] > edges[-1]:
        return searchsorted(edges, x, side)
    from_the_top = searchsorted(edges[::-1], x, side)
    return pointwise("digitize", np.subtract, len(edges), from_the_top, dtype="int64")


def isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Lazy:
    """Whether each element is one of `test_elements`.

    >>> torchcubed.lazy.isin(cubed.asarray([1, 2, 3], spec=spec), [3, 1]).compute().tolist()
    [True, False, True]
    """
    x, table = lazy_of(element, test_elements), lazy_of(test_elements, element)
    table, x, extra = _fitted("isin", table, x, "bool", _ISIN_BYTES)
    function = partial(_is_in, bool(invert))
    operands = (table, [("table", axis) for axis in range(table.ndim)]), (x, range(x.ndim))
    if set(grid_of(table).counts) <= {1}:
        axes = range(x.ndim)
        return blockwise(
            "isin", function, axes, *operands, dtype="bool", extra_bytes=extra, selectable=axes
        )
    reduction = Reduction(function, np.logical_and if invert else np.logical_or)
    return reduce(
        "isin", reduction, range(x.ndim), *operands, state_dtype="bool", extra_bytes=extra
    )


def _is_in(invert: bool, table: Any, chunk: Any) -> Any:
    return np.isin(chunk, table, invert=invert)


def _fitted(label: str, table: Lazy, x: Lazy, dtype: str, scratch: int) -> tuple[Lazy, Lazy, int]:
    """Both operands in chunks that fit a task, and the bytes that it needs beside them.

    Every chunk of `x` meets every chunk of the table, so those are made as large as fits.
    """
    scratch += 2 * max(table.dtype.itemsize, x.dtype.itemsize)
    longest = task_memory(x) // (_TABLE_SHARE * (scratch + 2 * table.dtype.itemsize))
    table = rechunked(table, shrunk(table.shape, longest))
    cost = scratch + 2 * x.dtype.itemsize + 3 * np.dtype(dtype).itemsize
    x = fitted(label, x, cost * _TABLE_SHARE / (_TABLE_SHARE - 1) - 2 * x.dtype.itemsize)
    return table, x, scratch * (chunk_size(x) + chunk_size(table))
