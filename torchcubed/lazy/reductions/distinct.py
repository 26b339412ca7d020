"""The distinct values of an array. How many there are is computed at once, within the bound.

One pass collects them if they are few. If not, the array is sorted and they stay in storage.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchcubed import array_api
from torchcubed.lazy import shapes, windows
from torchcubed.lazy.aggregations.values import is_nan
from torchcubed.lazy.blockwise import pointwise, reduce
from torchcubed.lazy.build import Lazy, task_memory
from torchcubed.lazy.fitting import fitted
from torchcubed.lazy.operands import as_lazy, lazy_of
from torchcubed.lazy.reductions import functions
from torchcubed.lazy.reductions.along import ReducedAxes
from torchcubed.lazy.reductions.axes import chunk_size, computed_now
from torchcubed.lazy.reductions.lanes import order_along, sort_bytes, sorted_along
from torchcubed.lazy.reductions.searching import searchsorted
from torchcubed.lazy.reductions.sorting import argsort, sort
from torchcubed.lazy.storing.persisting import persist
from torchcubed.plan.reduction import Reduction

Fields = dict[str, Any]

_MOST_COLLECTED = 1 << 16
# Merging holds several copies of two states, which get about half of a task's memory.
_STATES_IN_A_TASK = 48


class UniqueAllResult(NamedTuple):
    values: Lazy
    indices: Lazy
    inverse_indices: Lazy
    counts: Lazy


class UniqueCountsResult(NamedTuple):
    values: Lazy
    counts: Lazy


class UniqueInverseResult(NamedTuple):
    values: Lazy
    inverse_indices: Lazy


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct values in order. On request: where each first is, which each is, how many.

    >>> torchcubed.lazy.unique(cubed.asarray([3, 1, 3], chunks=2, spec=spec)).compute().tolist()
    [1, 3]
    """
    x = lazy_of(ar)
    values, indices, counts = _collected(x, equal_nan, return_index) or _from_sorted(
        x, equal_nan, return_index
    )
    extras = [indices] if return_index else []
    extras += [_inverse(x, values, equal_nan)] if return_inverse else []
    extras += [counts] if return_counts else []
    return (values, *extras) if extras else values


def unique_all(x: Any, /) -> UniqueAllResult:
    """All that `unique` can give. Here and in the other `unique_*`, no NaN equals another.

    >>> torchcubed.lazy.unique_all(cubed.asarray([3, 1, 3], spec=spec)).indices.compute().tolist()
    [1, 0]
    """
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


def unique_counts(x: Any, /) -> UniqueCountsResult:
    """The distinct values, and how often each occurs.

    >>> torchcubed.lazy.unique_counts(cubed.asarray([3, 1, 3], spec=spec)).counts.compute().tolist()
    [1, 2]
    """
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: Any, /) -> UniqueInverseResult:
    """The distinct values, and which of them each element is.

    >>> torchcubed.lazy.unique_inverse(cubed.asarray([3, 1, 3], spec=spec))[1].compute().tolist()
    [1, 0, 1]
    """
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


def unique_values(x: Any, /) -> Lazy:
    """The distinct values, in order.

    >>> torchcubed.lazy.unique_values(cubed.asarray([3, 1, 3], spec=spec)).compute().tolist()
    [1, 3]
    """
    return unique(x, equal_nan=False)


def _differs(equal_nan: bool, a: Any, b: Any) -> Any:
    return (a != b) & ~(is_nan(a) & is_nan(b)) if equal_nan else a != b


class _Collecting(NamedTuple):
    """The state has the least `capacity` distinct values. Its unused places have a count of 0."""

    along: ReducedAxes
    capacity: int
    equal_nan: bool
    with_index: bool


def _collected(x: Lazy, equal_nan: bool, with_index: bool) -> list[Lazy] | None:
    """The values, their first positions and their counts, unless a state cannot hold them all."""
    if not x.size:
        return [as_lazy(np.empty(0, each), x.spec) for each in (x.dtype, "int64", "int64")]
    state = np.dtype([("value", x.dtype), ("index", "int64"), ("count", "int64")])
    scratch = sort_bytes(x, with_order=with_index) + 3 * state.itemsize
    x = fitted("unique", x, 2 * (scratch + x.dtype.itemsize))
    room = task_memory(x) // (_STATES_IN_A_TASK * state.itemsize)
    along = ReducedAxes.of(x, tuple(range(x.ndim)))
    how = _Collecting(along, max(1, min(x.size, room, _MOST_COLLECTED)), equal_nan, with_index)
    found = reduce(
        "unique",
        Reduction(partial(_start, how), partial(_merge, how)),
        ["distinct"],
        (x, range(x.ndim)),
        state_dtype=state,
        new_axes={"distinct": how.capacity},
        block_id=True,
        extra_bytes=scratch * (chunk_size(x) + 2 * how.capacity),
    )
    fields = [
        pointwise("unique", partial(_field, n), found, dtype=state[n]) for n in state.names or ()
    ]
    values, indices, counts = computed_now(*fields)
    if counts.sum() < x.size:
        return None
    return [as_lazy(each[counts > 0], x.spec) for each in (values, indices, counts)]


def _field(name: str, state: Fields) -> Any:
    return state[name]


def _start(how: _Collecting, chunk: Any, *, block_id: tuple[int, ...]) -> Fields:
    flat = chunk.reshape(-1)
    if not how.with_index:
        return _combined(how, sorted_along(flat, 0), None, None)
    places = how.along.members(chunk, block_id=block_id).positions(np.dtype("int64"))
    order = order_along(flat, 0)
    return _combined(how, np.take(flat, order), np.take(places.reshape(-1), order), None)


def _merge(how: _Collecting, a: Fields, b: Fields) -> Fields:
    both = {name: np.concatenate([a[name], b[name]]) for name in a}
    order = np.nonzero(both["count"])[0]
    for key in ("index", "value") if how.with_index else ("value",):
        order = np.take(order, order_along(np.take(both[key], order), 0))
    return _combined(how, *(np.take(both[name], order) for name in ("value", "index", "count")))


def _combined(how: _Collecting, values: Any, indices: Any, counts: Any) -> Fields:
    """The state of sorted values, of which each stands for its count of elements, or for one."""
    changes = array_api.asarray(_differs(how.equal_nan, values[1:], values[:-1]))
    bounds = np.concatenate([[0], np.nonzero(changes)[0][: how.capacity] + 1, [len(values)]])
    # Bounds past the last repeat it, which gives the unused places their count of zero.
    bounds = np.take(bounds, np.minimum(array_api.arange(how.capacity + 1), len(bounds) - 1))
    firsts = np.minimum(bounds[:-1], len(values) - 1)
    if counts is not None:
        bounds = np.take(array_api.cumulative_sum(counts, include_initial=True), bounds)
    return {
        "value": np.take(values, firsts),
        "index": firsts if indices is None else np.take(indices, firsts).astype("int64"),
        "count": np.diff(bounds),
    }


def _from_sorted(x: Lazy, equal_nan: bool, with_index: bool) -> list[Any]:
    flat = shapes.reshape(x, (-1,))
    ordered = persist(sort(flat))
    later, earlier = (shapes.get_item(ordered, part) for part in (slice(1, None), slice(-1)))
    changes = pointwise("unique", partial(_differs, equal_nan), later, earlier, dtype=bool)
    edge = as_lazy([True], x.spec)
    # It is true at the start of each stretch of equal values, and after the last.
    is_bound = shapes.concat([edge, changes, edge])
    is_first = shapes.get_item(is_bound, slice(-1))
    return [
        shapes.get_item(ordered, is_first),
        shapes.get_item(argsort(flat), is_first) if with_index else None,
        windows.diff(shapes.nonzero(is_bound)[0]),
    ]


def _inverse(x: Lazy, values: Lazy, equal_nan: bool) -> Lazy:
    places = searchsorted(values, x)
    if x.dtype.kind in "biuSUT" or not x.size:
        return places
    gaps = pointwise("unique", is_nan, x, dtype=bool)
    if equal_nan:
        return pointwise("unique", np.where, gaps, values.size - 1, places, dtype="int64")
    # Each NaN is a value of its own, in the order in which they occur.
    seen = shapes.reshape(windows.cumsum(shapes.reshape(gaps, (-1,))), x.shape)
    first = pointwise("unique", np.subtract, values.size, functions.sum(gaps), dtype="int64")
    return pointwise("unique", _nth_nan, gaps, first, seen, places, dtype="int64")


def _nth_nan(gaps: Any, first: Any, seen: Any, places: Any) -> Any:
    return np.where(gaps, first + seen - 1, places)
