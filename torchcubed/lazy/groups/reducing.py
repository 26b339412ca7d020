"""From an array and the number of each element's group to a grouped reduction."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import torchcubed.lazy as lazy
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.aggregations.table import TABLE
from torchcubed.lazy.blockwise import pointwise
from torchcubed.lazy.build import Lazy, Shape, chunk_shape
from torchcubed.lazy.groups.holistic import FUNCTIONS, OfRows, by_stacks, of_whole_groups
from torchcubed.lazy.groups.layout import HostLabels
from torchcubed.lazy.groups.streaming import streamed
from torchcubed.lazy.operands import as_lazy

NAT = np.iinfo(np.int64).min
_OF_COMPLEX = ("sum", "mean", "count", "any", "all", "var", "std", "first", "last")


def serves(name: str, dtype: np.dtype[Any]) -> bool:
    if dtype.kind == "c":
        return name in _OF_COMPLEX
    return dtype.kind in "biufmM" and (name in TABLE or name in FUNCTIONS)


def reduce_groups(
    x: Lazy,
    labels: Any,
    axes: Sequence[int],
    groups: Shape,
    statistic: Statistic,
    function: OfRows | None = None,
) -> Lazy:
    """Reduce `axes` by group. The result has the axes (*quantiles, *those that are left, *groups).

    Args:
        labels: The flat index of each element's group, or -1. They broadcast to `x`.
        function: What to do with whole groups, for a statistic that this module does not serve.
    """
    label, size, count = f"groupby {statistic.name}", math.prod(groups), len(axes)
    extra, last = np.shape(statistic.q), tuple(range(x.ndim - count, x.ndim))
    space: Any = np if isinstance(labels, np.ndarray) else lazy
    if labels.ndim < x.ndim:
        labels = space.expand_dims(labels, axis=tuple(range(x.ndim - labels.ndim)))
    if tuple(axes) != last:
        x, labels = lazy.moveaxis(x, axes, last), space.moveaxis(labels, axes, last)
    lanes = x.shape[:-count]
    if not size or not x.size:
        fill = statistic.scarce if statistic.min_count else statistic.empty
        return as_lazy(np.broadcast_to(fill, (*extra, *lanes, *groups)), x.spec)
    if space is np and math.prod(labels.shape[:-count]) == 1:
        narrow = labels.reshape(labels.shape[-count:]).astype(np.min_scalar_type(-size))
        labels = HostLabels(narrow, x.shape[-count:])
    else:
        labels = as_lazy(labels, x.spec, chunk_shape(x))
    if function is None and statistic.name in TABLE:
        result = streamed(label, x, count, labels, size, statistic)
    else:
        function = function or partial(by_stacks, statistic)
        result = of_whole_groups(label, x, count, labels, size, function, statistic.dtype, extra)
    if len(groups) > 1:
        result = lazy.reshape(result, (*extra, *groups, *lanes))
    first = tuple(range(len(extra), len(extra) + len(groups)))
    return lazy.moveaxis(result, first, tuple(range(-len(groups), 0)))


def numbers_of(times: Lazy, dtype: Any) -> Lazy:
    """Dates or durations as counts of their unit. NaT is `NAT`, or NaN among floats."""
    return pointwise("astype", partial(_numbers, np.dtype(dtype)), times, dtype=dtype)


def _numbers(dtype: np.dtype[Any], times: np.ndarray) -> np.ndarray:
    counts = times.astype(np.int64)
    return counts if dtype.kind == "i" else np.where(np.isnat(times), np.nan, counts)


def times_of(numbers: Lazy, dtype: np.dtype[Any]) -> Lazy:
    return pointwise("astype", partial(_times, dtype), numbers, dtype=dtype)


def _times(dtype: np.dtype[Any], numbers: Any) -> Any:
    return np.where(numbers == numbers, numbers, NAT).astype(np.int64).astype(dtype)


def flat_labels(labels: Sequence[Any], groups: Shape) -> Any:
    """One index for several labels of each element, or -1 if it lacks any of them."""
    if len(labels) == 1:
        return labels[0]
    function = partial(_flat_index, groups)
    if all(isinstance(each, np.ndarray) for each in labels):
        return function(*labels)
    return pointwise("groupby", function, *labels, dtype=np.int64)


def _flat_index(groups: Shape, *labels: Any) -> Any:
    flat = labels[0]
    for each, size in zip(labels[1:], groups[1:], strict=True):
        flat = np.where((flat < 0) | (each < 0), -1, flat * size + each)
    return flat


def found_in(values: Lazy, groups: np.ndarray | range) -> Lazy:
    """The index of each value among the groups, or -1."""
    function: Callable[..., Any]
    if isinstance(groups, range) and groups == range(len(groups)):
        function = partial(_below, len(groups))
    else:
        order = np.argsort(groups)
        function = partial(_looked_up, np.asarray(groups)[order], order)
    return pointwise("groupby", function, values, dtype=np.int64)


def _below(size: int, values: Any) -> Any:
    index = values.astype(np.int64)
    return np.where((index == values) & (index >= 0) & (index < size), index, -1)


def _looked_up(ordered: np.ndarray, order: np.ndarray, values: Any) -> Any:
    at = np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)
    return np.where(_taken(ordered, at) == values, _taken(order, at), -1)


def _taken(table: np.ndarray, at: Any) -> Any:
    return at.__array_namespace__().asarray(table)[at]


def binned(values: Lazy, edges: np.ndarray, *, right: bool) -> Lazy:
    """The index of each value's bin, or -1. `right` says which edge belongs to a bin."""
    function = partial(_bin, edges, "left" if right else "right")
    return pointwise("groupby_bins", function, values, dtype=np.int64)


def _bin(edges: np.ndarray, side: Any, values: Any) -> Any:
    index = np.searchsorted(edges, values, side) - 1
    return np.where((index < len(edges) - 1) & (values == values), index, -1)
