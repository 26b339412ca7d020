"""The members of some groups within one chunk, in two layouts that a reduction need not tell apart.

What is known of each group has the groups on one axis, and the lanes (the axes that are not
reduced) on the others.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed.array_api import grouping
from torchcubed.array_api.array import device_of, is_numpy
from torchcubed.devices.driver import CPU

_REDUCERS: dict[str, Any] = {
    "add": np.sum,
    "multiply": np.prod,
    "maximum": np.max,
    "minimum": np.min,
}
# Each length of group costs a few calls, which only lanes this wide repay.
_FEW_LENGTHS, _WIDE = 8, 1 << 14


@dataclass
class Stacked:
    """Groups of equal length, as (group, member, *lanes). Their reductions are recorded."""

    values: Any
    positions: np.ndarray  # of each member, in the whole array's reduced axes laid flat
    axis = 1

    def reduce(self, name: str, terms: Any, identity: Any, dtype: np.dtype[Any]) -> Any:
        if name in ("maximum", "minimum"):
            return _REDUCERS[name](terms, axis=1).astype(dtype)
        # A sum within a chunk is accurate enough in single precision.
        is_single = terms.dtype == np.float32 and name == "add"
        return _REDUCERS[name](terms, axis=1, dtype=None if is_single else dtype).astype(dtype)

    def lengths(self, dtype: np.dtype[Any]) -> Any:
        shape = (len(self.values), *[1] * (self.values.ndim - 2))
        return array_api.full(shape, self.values.shape[1], dtype=dtype)

    def spread(self, each: Any) -> Any:
        """For each member, the value of its group."""
        return each[:, None]

    def pick(self, terms: Any, at: Any) -> Any:
        """For each group, the term at an index along the members' axis."""
        return np.take_along_axis(terms, at[:, None], 1)[:, 0]

    def groups_first(self, each: Any) -> Any:
        return each


@dataclass
class Scattered:
    """Members in any order along the first or the last axis, with a label for each."""

    values: Any
    positions: np.ndarray
    labels: Any  # `size` stands for no group
    size: int
    axis: int

    def __post_init__(self) -> None:
        # The labels go to a device once, in as few bytes as they need.
        if is_numpy(self.labels) and device_of(self.values) != CPU:
            narrow = self.labels.astype(np.min_scalar_type(self.size))
            self.labels = array_api.asarray(narrow, device=self.values.device).astype(np.int64)

    def reduce(self, name: str, terms: Any, identity: Any, dtype: np.dtype[Any]) -> Any:
        terms = array_api.broadcast_to(terms, np.broadcast_shapes(terms.shape, self.labels.shape))
        wide = np.promote_types(dtype, "float64") if dtype.kind in "fc" and name == "add" else dtype
        total = grouping.scattered(name, terms, self.labels, self.axis, self.size, identity, wide)
        return total.astype(dtype)

    def lengths(self, dtype: np.dtype[Any]) -> Any:
        return self.reduce("add", array_api.ones(self.labels.shape, dtype=dtype), 0, dtype)

    def spread(self, each: Any) -> Any:
        return self.pick(each, array_api.asarray(np.minimum(self.labels, self.size - 1)))

    def pick(self, terms: Any, at: Any) -> Any:
        return np.take_along_axis(terms, at, self.axis)

    def groups_first(self, each: Any) -> Any:
        return np.moveaxis(each, self.axis, 0)


Members = Stacked | Scattered


def members_of(
    chunk: Any, labels: Any, positions: np.ndarray, size: int
) -> Iterator[tuple[np.ndarray, Members]]:
    """Which of the groups below `size` a chunk may hold, and their members, in one or more parts.

    The reduced axes are the last, and have the shape of `positions`. NumPy's labels, of int64, too.
    Labels on the device have all the chunk's axes, and broadcast to it.
    """
    lanes = chunk.shape[: chunk.ndim - positions.ndim]
    values: Any = np.reshape(chunk, (*lanes, positions.size))
    axis = -1 if grouping.is_innermost(values, -1) else 0
    values, spare = np.moveaxis(values, -1, axis), [1] * len(lanes)
    if is_numpy(labels):
        labels = np.minimum(labels.view(np.uint64), size).view(np.int64).reshape(-1)  # negative too
        lengths = np.bincount(labels, minlength=size + 1)
        present = np.flatnonzero(lengths[:size])
        if axis == 0 and (math.prod(lanes) >= _WIDE or len(set(lengths[present])) <= _FEW_LENGTHS):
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


def indices_along(axis: int, like: Any) -> Any:
    shape = [1] * like.ndim
    shape[axis] = like.shape[axis]
    return array_api.reshape(array_api.arange(shape[axis]), shape)
