"""Sorting lanes that are larger than memory, by a plan that does not depend on their values.

This is Leighton's columnsort, in three sorts and two rechunks:

1. Cut the lane into blocks, sort each, and deal it out like cards to as many columns.
2. Sort each column. It has an even share of every block, so for any threshold the columns differ
   by at most one value for each block in how many values they have below it.
3. Read across the columns, row by row. By step 2 no value is more rows from its place than there
   are blocks, so sorting some rows with that many more on each side puts those rows in order.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed import array_api
from torchcubed.compat.internals import memory_repr
from torchcubed.lazy.build import Block, Chunk, Lazy, Spans, chunk_ranges, operation, task_memory
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.reductions.axes import other_axes
from torchcubed.lazy.reductions.lanes import (
    last_value,
    order_along,
    padded,
    sort_bytes,
    sorted_along,
)

# "value", and for `argsort` also "index". With values alone, chunks are plain arrays.
Fields = dict[str, Any]


class _Layout(NamedTuple):
    axis: int
    ndim: int
    length: int
    columns: int
    share: int  # how many values a block deals to each column
    descending: bool
    with_order: bool

    @property
    def block(self) -> int:
        return self.columns * self.share

    @property
    def blocks(self) -> int:
        return -(-self.length // self.block)


def columnsort(label: str, x: Lazy, axis: int, descending: bool, with_order: bool) -> Lazy:
    """The sorted values, or with `with_order` their positions, equal values in their old order."""
    held = np.dtype([("value", x.dtype), ("index", "int64")]) if with_order else x.dtype
    scratch = sort_bytes(x, with_order=with_order) + (2 if with_order else 1) * held.itemsize
    layout = _layout(label, x, axis, scratch + 5 * held.itemsize, descending, with_order)
    columns, share, blocks = layout.columns, layout.share, layout.blocks
    kept = other_axes([axis], x.ndim)
    lanes, ones, same = [x.shape[each] for each in kept], [1] * len(kept), range(len(kept))
    chunks = [layout.block if each == axis else 1 for each in range(x.ndim)]
    dealt = operation(
        label,
        partial(_deal, layout),
        Chunk(rechunked(x, chunks), [[*kept, axis].index(each) for each in range(x.ndim)]),
        shape=(*lanes, blocks, columns, share),
        chunks=(*ones, 1, columns, share),
        dtype=held,
        block_id=True,
        extra_bytes=scratch * layout.block,
    )
    rows = blocks * share
    in_columns = operation(
        label,
        partial(_sort_column, layout),
        Chunk(rechunked(dealt, (*ones, blocks, 1, share)), [*same, None, len(kept), None]),
        shape=(*lanes, columns, rows),
        chunks=(*ones, 1, rows),
        dtype=held,
        extra_bytes=scratch * layout.block,
    )
    starts, stops = chunk_ranges(rows, share)
    window = Spans(axis, np.maximum(starts - blocks, 0), np.minimum(stops + blocks, rows))
    return operation(
        label,
        partial(_sort_rows, layout),
        Block(rechunked(in_columns, (*ones, columns, share)), [*kept, None, window]),
        shape=x.shape,
        chunks=tuple(chunks),
        dtype="int64" if with_order else x.dtype,
        block_id=True,
        extra_bytes=scratch * columns * (share + 2 * blocks),
    )


def _layout(label: str, x: Lazy, axis: int, cost: int, descending: bool, order: bool) -> _Layout:
    # The last step holds a block and two margins. The longest lane leaves the margins a third.
    room, length = task_memory(x) // cost, x.shape[axis]
    most_columns = max(math.isqrt(room // 6), 1)
    block = max(2 * room // 3 - most_columns, 1)
    if length > block * most_columns:
        enough = math.ceil(1.1 * cost * (length * 1.5 * math.sqrt(6)) ** (2 / 3))
        raise ValueError(
            f"{label} cannot order {length:,} values within allowed_mem "
            f"({memory_repr(task_memory(x))}). Up to {block * most_columns:,} would fit: "
            f"select fewer, or allow {memory_repr(enough + x.spec.reserved_mem)}"
        )
    columns = -(-length // block)
    return _Layout(axis, x.ndim, length, columns, -(-length // columns**2), descending, order)


def _flat(chunk: Any) -> Fields:
    fields = chunk if isinstance(chunk, dict) else {"value": chunk}
    return {name: each.reshape(-1) for name, each in fields.items()}


def _in_order(layout: _Layout, fields: Fields) -> Fields:
    if not layout.with_order:
        return {"value": sorted_along(fields["value"], 0, layout.descending)}
    return _taken(fields, order_along(fields["value"], 0, layout.descending))


def _taken(fields: Fields, order: Any) -> Fields:
    return {name: np.take(each, order) for name, each in fields.items()}


def _as_chunk(layout: _Layout, fields: Fields, *shape: int) -> Any:
    shape = (*[1] * (layout.ndim - 1), *shape)
    shaped = {name: each.reshape(shape) for name, each in fields.items()}
    return shaped if layout.with_order else shaped["value"]


def _deal(layout: _Layout, chunk: Any, *, block_id: tuple[int, ...]) -> Any:
    last = last_value(chunk.dtype, layout.descending)
    fields = {"value": padded(chunk.reshape(-1), layout.block, last)}
    if layout.with_order:
        first = block_id[-3] * layout.block
        fields["index"] = array_api.arange(first, first + layout.block)
    hands = {
        name: each.reshape(layout.share, layout.columns).T
        for name, each in _in_order(layout, fields).items()
    }
    return _as_chunk(layout, hands, 1, layout.columns, layout.share)


def _sort_column(layout: _Layout, chunk: Any) -> Any:
    return _as_chunk(layout, _in_order(layout, _flat(chunk)), 1, -1)


def _sort_rows(layout: _Layout, rows: Any, *, block_id: tuple[int, ...]) -> Any:
    fields = _flat(rows)
    if layout.with_order:  # equal values come from several columns, in no order
        fields = _taken(fields, order_along(fields["index"], 0))
    ordered = _in_order(layout, fields)["index" if layout.with_order else "value"]
    position = block_id[layout.axis]
    skipped = min(position * layout.share, layout.blocks) * layout.columns
    count = min(layout.block, layout.length - position * layout.block)
    shape = [count if axis == layout.axis else 1 for axis in range(layout.ndim)]
    return ordered[skipped : skipped + count].reshape(shape)
