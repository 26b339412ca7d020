"""The members of some groups within one chunk, in two layouts that a reduction need not tell apart.

What is known of each group has the groups on one axis, and the lanes (the axes that are not
reduced) on the others.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed.array_api import grouping
from torchcubed.array_api.array import device_of, is_numpy
from torchcubed.devices.driver import CPU
from torchcubed.lazy.aggregations.members import Members
from torchcubed.lazy.aggregations.statistics import EXACT_IN_SINGLE, Statistic
from torchcubed.lazy.aggregations.values import DType, cast

# A group's `any` is the greatest of its booleans, and its `all` the least.
_AS_NUMBERS: dict[np.ufunc, np.ufunc] = {np.logical_or: np.maximum, np.logical_and: np.minimum}
_SINGLE, _INDEX = np.dtype("float32"), np.dtype("int64")
# Each length of group costs a few calls, which only lanes this wide repay.
_FEW_LENGTHS, WIDE = 8, 1 << 14
# A group of this many elements in a chunk repays a graph of its own.
_LARGE_GROUP = 1 << 18


class Grouped(Members):
    places: np.ndarray  # the members' `positions`
    axis: int  # of the members
    is_pending = False  # whether the values are yet to be computed, so that looking costs a pass

    @abstractmethod
    def pick(self, terms: Any, at: Any) -> Any:
        """For each group, the term at an index along the members' axis."""

    @abstractmethod
    def groups_first(self, each: Any) -> Any: ...

    def without_gaps(self, statistic: Statistic) -> "Grouped | None":
        """Members with the same statistic that are likely to have no NaN, if they are at hand."""
        if self.is_pending:
            return None
        # A map with gaps, such as land in an ocean field, shows in a chunk's first slice already.
        first = self.values[(slice(1),) * (max(self.axis, 0) + 1)]
        return self if grouping.is_known_to_lack_nan(first) else None

    def count(self, statistic: Statistic) -> Any:
        if (present := statistic.present(self.values)) is None:
            return self.lengths(statistic.tally)
        within = _SINGLE if present.shape[self.axis] <= EXACT_IN_SINGLE else statistic.tally
        return cast(self.reduce(np.add, present.astype(within), 0, within), statistic.tally)

    def positions(self, dtype: DType) -> Any:
        return array_api.asarray(self.places.astype(dtype))

    def end(self, kept: Any, *, last: bool) -> tuple[Any, Any]:
        length = self.values.shape[self.axis]
        order = indices_along(self.axis, self.values)
        # The wanted member has the highest rank, and a product with a mask is quick on the CPU.
        dtype = np.min_scalar_type(-length - 1)
        ranks = cast(order + 1 if last else length - order, dtype)
        ranks = ranks if kept is None else array_api.asarray(kept) * ranks
        best = cast(self.reduce(np.maximum, ranks, 0, dtype), _INDEX)
        inside = np.clip(best - 1 if last else length - best, 0, length - 1)
        position = self.pick(self.positions(_INDEX), inside)
        return self.pick(self.values, inside), np.where(best == 0, -1, position)


@dataclass
class Stacked(Grouped):
    """Groups of equal length, as (group, member, *lanes). Their reductions are recorded."""

    values: Any
    places: np.ndarray
    is_pending: bool = False
    axis = 1

    def reduce(self, ufunc: np.ufunc, terms: Any, identity: Any, dtype: DType) -> Any:
        if ufunc not in (np.add, np.multiply):
            return cast(ufunc.reduce(terms, axis=1), dtype)
        # A sum within a chunk is accurate enough in single precision.
        is_single = terms.dtype == _SINGLE and ufunc is np.add
        total: Any = np.sum if ufunc is np.add else np.prod
        return cast(total(terms, axis=1, dtype=None if is_single else dtype), dtype)

    def lengths(self, dtype: DType) -> Any:
        shape = (len(self.values), *[1] * (self.values.ndim - 2))
        return array_api.full(shape, self.values.shape[1], dtype=dtype)

    def spread(self, each: Any) -> Any:
        return each[:, None]

    def pick(self, terms: Any, at: Any) -> Any:
        return np.take_along_axis(terms, at[:, None], 1)[:, 0]

    def groups_first(self, each: Any) -> Any:
        return each


@dataclass
class Scattered(Grouped):
    """Members in any order along the first or the last axis, with a label for each."""

    values: Any
    places: np.ndarray
    labels: Any  # `size` stands for no group
    size: int
    axis: int

    def __post_init__(self) -> None:
        # The labels go to a device once, in as few bytes as they need.
        if is_numpy(self.labels) and device_of(self.values) != CPU:
            narrow = self.labels.astype(np.min_scalar_type(self.size))
            self.labels = array_api.asarray(narrow, device=self.values.device).astype(np.int64)

    def reduce(self, ufunc: np.ufunc, terms: Any, identity: Any, dtype: DType) -> Any:
        name = _AS_NUMBERS.get(ufunc, ufunc).__name__
        terms = array_api.broadcast_to(terms, np.broadcast_shapes(terms.shape, self.labels.shape))
        wide = np.promote_types(dtype, "float64") if dtype.kind in "fc" and name == "add" else dtype
        total = grouping.scattered(name, terms, self.labels, self.axis, self.size, identity, wide)
        return total.astype(dtype)

    def without_gaps(self, statistic: Statistic) -> Grouped | None:
        """A member that is NaN in every lane is put in no group."""
        if not (statistic.skips and is_numpy(self.labels) and self.axis == -1):
            return super().without_gaps(statistic)
        if (gaps := grouping.missing_columns(self.values)) is None:
            return None
        return replace(self, labels=np.where(gaps, self.size, self.labels))

    def count(self, statistic: Statistic) -> Any:
        """Gaps are often the same in every lane, as land is in every map, so one lane tells all."""
        is_shared = is_numpy(self.labels) and self.axis == -1 and statistic.counts_present
        if not (is_shared and grouping.has_equal_rows(statistic.present(self.values))):
            return super().count(statistic)
        first = replace(self, values=self.values[(slice(1),) * (self.values.ndim - 1)])
        return Grouped.count(first, statistic)

    def lengths(self, dtype: DType) -> Any:
        if is_numpy(self.labels):
            lengths = np.bincount(self.labels.reshape(-1), minlength=self.size)[: self.size]
            shape = [1] * self.labels.ndim
            shape[self.axis] = self.size
            return array_api.asarray(lengths.reshape(shape).astype(dtype))
        return self.reduce(np.add, array_api.ones(self.labels.shape, dtype=dtype), 0, dtype)

    def spread(self, each: Any) -> Any:
        return self.pick(each, array_api.asarray(np.minimum(self.labels, self.size - 1)))

    def pick(self, terms: Any, at: Any) -> Any:
        return np.take_along_axis(terms, at, self.axis)

    def groups_first(self, each: Any) -> Any:
        return np.moveaxis(each, self.axis, 0)


def members_of(
    chunk: Any, labels: Any, positions: np.ndarray, size: int
) -> Iterator[tuple[np.ndarray, Grouped]]:
    """Which of the groups below `size` a chunk may hold, and their members, in one or more parts.

    The reduced axes are the last, and have the shape of `positions`. NumPy's labels, of int64, too.
    Labels on the device have all the chunk's axes, and broadcast to it.
    """
    if is_numpy(labels) and (stretches := _pending_stretches(chunk, labels, positions, size)):
        yield from stretches
        return
    lanes = chunk.shape[: chunk.ndim - positions.ndim]
    values: Any = np.reshape(chunk, (*lanes, positions.size))
    axis = -1 if grouping.is_innermost(values, -1) else 0
    values, spare = np.moveaxis(values, -1, axis), [1] * len(lanes)
    if is_numpy(labels):
        labels = np.minimum(labels.view(np.uint64), size).view(np.int64).reshape(-1)  # negative too
        lengths = np.bincount(labels, minlength=size + 1)
        present = np.flatnonzero(lengths[:size])
        if axis == 0 and (math.prod(lanes) >= WIDE or len(set(lengths[present])) <= _FEW_LENGTHS):
            for groups, at in grouping.members_by_length(np.where(labels < size, labels, -1)):
                where = positions.reshape(-1)[at].reshape(*at.shape, *spare)
                yield groups, Stacked(grouping.gathered(values, at), where)
            return
        labels = labels if len(present) == size else (np.cumsum(lengths > 0) - 1)[labels]
        labels = labels.reshape(*spare, -1)
    else:
        present, own = np.arange(size), labels.shape[: len(lanes)]
        labels = np.where((labels >= 0) & (labels < size), labels, size)
        labels = np.reshape(np.broadcast_to(labels, own + positions.shape), (*own, positions.size))
    if len(present):
        where, labels = (np.moveaxis(x, -1, axis) for x in (positions.reshape(*spare, -1), labels))
        yield present, Scattered(values, where, labels, len(present), axis)


def _pending_stretches(
    chunk: Any, labels: np.ndarray, positions: np.ndarray, size: int
) -> list[tuple[np.ndarray, Grouped]]:
    """Each group apart, if a chunk that is yet to be computed holds a few long stretches of rows.

    The monthly means of an expression then take one pass, and its values are never written out.
    """
    if positions.ndim != 1 or not grouping.is_pending(rows := np.moveaxis(chunk, -1, 0)):
        return []
    labels = labels.reshape(-1)
    edges = [0, *(np.flatnonzero(np.diff(labels)) + 1).tolist(), len(labels)]
    if (len(edges) - 1) * _LARGE_GROUP > rows.size or rows.size < WIDE * len(rows):
        return []
    spans = [(start, stop) for start, stop in pairwise(edges) if 0 <= labels[start] < size]
    if len({labels[start] for start, _ in spans}) < len(spans):
        return []
    shape = (1, -1, *[1] * (rows.ndim - 1))
    return [
        (
            labels[start : start + 1],
            Stacked(
                grouping.pending_rows(rows, start, stop)[None],
                positions[start:stop].reshape(shape),
                is_pending=True,
            ),
        )
        for start, stop in spans
    ]


def indices_along(axis: int, like: Any) -> Any:
    shape = [1] * like.ndim
    shape[axis] = like.shape[axis]
    return array_api.reshape(array_api.arange(shape[axis]), shape)
