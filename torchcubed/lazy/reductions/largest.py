"""The k largest or smallest values along an axis, in one pass."""

import operator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from torchcubed.lazy import shapes
from torchcubed.lazy.blockwise import reduce
from torchcubed.lazy.build import Lazy, chunk_shape, task_memory
from torchcubed.lazy.chunking import rechunked
from torchcubed.lazy.operands import lazy_of, shrunk
from torchcubed.lazy.reductions.axes import chunk_size, fan_in
from torchcubed.lazy.reductions.lanes import (
    last_value,
    order_along,
    padded,
    sort_bytes,
    sorted_along,
)
from torchcubed.lazy.reductions.sorting import argsort, sort
from torchcubed.plan.reduction import Reduction

Fields = dict[str, Any]


class _Top(NamedTuple):
    k: int
    axis: int
    descending: bool
    step: int  # the chunk length along the axis

    def head(self, chunk: Any) -> Any:
        # A copy, so that the state does not keep the whole of a sorted chunk alive.
        return np.copy(chunk[(*[slice(None)] * self.axis, slice(self.k))])

    def filled(self, chunk: Any) -> Any:
        """Only the last chunk can be shorter than k, so its padding loses every tie."""
        length = max(self.k, chunk.shape[self.axis])
        return padded(chunk, length, last_value(chunk.dtype, self.descending), self.axis)


def topk(a: Any, k: int, axis: int = -1, split_every: Any = None) -> Lazy:
    """The `k` largest values from the largest down, or for a negative `k` the smallest going up.

    >>> torchcubed.lazy.topk(cubed.asarray([5, 1, 3, 6], chunks=2, spec=spec), 2).compute().tolist()
    [6, 5]
    """
    return _top("topk", a, k, axis, split_every, with_order=False)


def argtopk(a: Any, k: int, axis: int = -1, split_every: Any = None) -> Lazy:
    """The positions of the values that `topk` gives. Of equal values the first comes first.

    >>> x = cubed.asarray([5, 1, 3, 6], chunks=2, spec=spec)
    >>> torchcubed.lazy.argtopk(x, -2).compute().tolist()
    [1, 2]
    """
    return _top("argtopk", a, k, axis, split_every, with_order=True)


def _top(label: str, a: Any, k: int, axis: int, split_every: Any, with_order: bool) -> Lazy:
    x = lazy_of(a)
    axis, descending = normalize_axis_index(axis, x.ndim), operator.index(k) > 0
    k = min(abs(k), x.shape[axis])
    state = np.dtype([("value", x.dtype), ("index", "int64")]) if with_order else x.dtype
    scratch = sort_bytes(x, with_order=with_order)
    merging = 2 * (scratch + 2 * state.itemsize)  # for each element of the state
    for_states = merging + 4 * state.itemsize
    cost = 2 * x.dtype.itemsize + scratch
    if not k or k * (cost + for_states) > task_memory(x) or last_value(x.dtype, False) is None:
        ordered = (argsort if with_order else sort)(x, axis, descending=descending)
        return shapes.get_item(ordered, (*[slice(None)] * axis, slice(k)))
    chunks = list(chunk_shape(x))
    longest = (task_memory(x) - k * for_states) // cost
    chunks[axis] = step = min(chunks[axis] * -(-k // chunks[axis]), longest, x.shape[axis])
    lanes = task_memory(x) // (step * cost + k * for_states)
    x = rechunked(x, shrunk(chunks, lanes * step, keep=[axis]))
    top = _Top(k, axis, descending, step)
    if with_order:
        reduction = Reduction(partial(_pairs, top), partial(_merge_pairs, top), _index)
    else:
        start, merge = partial(_values, top), partial(_merge_values, top)
        reduction = Reduction(start, merge)
    return reduce(
        label,
        reduction,
        ["k" if each == axis else each for each in range(x.ndim)],
        (x, range(x.ndim)),
        state_dtype=state,
        dtype="int64" if with_order else x.dtype,
        new_axes={"k": k},
        block_id=with_order,
        split_every=fan_in(split_every),
        extra_bytes=chunk_size(x) // step * (step * scratch + k * merging),
    )


def _values(top: _Top, chunk: Any) -> Any:
    return top.head(sorted_along(top.filled(chunk), top.axis, top.descending))


def _merge_values(top: _Top, a: Any, b: Any) -> Any:
    return _values(top, np.concatenate([a, b], top.axis))


def _pairs(top: _Top, chunk: Any, *, block_id: tuple[int, ...]) -> Fields:
    chunk = top.filled(chunk)
    order = top.head(order_along(chunk, top.axis, top.descending))
    values = np.take_along_axis(chunk, order, top.axis)
    return {"value": values, "index": order + block_id[-1] * top.step}


def _merge_pairs(top: _Top, a: Fields, b: Fields) -> Fields:
    both = {name: np.concatenate([a[name], b[name]], top.axis) for name in a}
    order = top.head(order_along(both["value"], top.axis, top.descending))
    return {name: np.take_along_axis(each, order, top.axis) for name, each in both.items()}


def _index(state: Fields) -> Any:
    return state["index"]
