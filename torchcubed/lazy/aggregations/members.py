"""The values of one chunk that go into each result, however they are laid out."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchcubed import array_api
from torchcubed.array_api.counting import chunk_total, numbers_along
from torchcubed.array_api.interop.reductions import count_true
from torchcubed.lazy.aggregations.statistics import Statistic
from torchcubed.lazy.aggregations.values import DType, cast

Shape = tuple[int, ...]


class Members(ABC):
    """A reduction's members are `Along` some axes. Those of groups are in `groups/members.py`."""

    values: Any
    mask: Any = None  # from `where=`

    @abstractmethod
    def reduce(self, ufunc: np.ufunc, terms: Any, identity: Any, dtype: DType) -> Any:
        """From a term for each member to a value for each result."""

    @abstractmethod
    def spread(self, each: Any) -> Any:
        """From a value for each result to one for each of its members."""

    @abstractmethod
    def lengths(self, dtype: DType) -> Any:
        """How many members each result has."""

    @abstractmethod
    def count(self, statistic: Statistic) -> Any:
        """How many of them the statistic counts."""

    @abstractmethod
    def positions(self, dtype: DType) -> Any:
        """Where each member is in the whole array's reduced axes, laid flat."""

    def end(self, kept: Any, *, last: bool) -> tuple[Any, Any]:
        """The first or last member that is kept, and its position, which is -1 if there is none."""
        raise NotImplementedError("only groups have a first and a last member")


@dataclass
class Along(Members):
    """Whole axes of a chunk. Results keep those axes, with a length of one."""

    values: Any
    axes: Shape
    mask: Any = None
    # For positions: where the chunk starts along each of the axes, and the whole array's lengths.
    starts: Shape = ()
    whole: Shape = ()
    is_single: bool = False  # whether the result will be rounded to float32

    def reduce(self, ufunc: np.ufunc, terms: Any, identity: Any, dtype: DType) -> Any:
        if ufunc is np.add and dtype.kind == "f":
            return chunk_total(terms, self.axes, dtype, as_single=self.is_single)
        if ufunc in (np.add, np.multiply):
            total: Any = np.sum if ufunc is np.add else np.prod
            return total(terms, self.axes, dtype if dtype.kind in "biufc" else None, keepdims=True)
        if terms.dtype.kind in "SU":  # NumPy finds the greatest string, but has no `max` of them
            for axis in self.axes:
                at = (np.argmax if ufunc is np.maximum else np.argmin)(terms, axis, keepdims=True)
                terms = np.take_along_axis(terms, at, axis)
            return terms
        initial = {} if self._length or ufunc.identity is not None else {"initial": identity}
        return ufunc.reduce(terms, axis=self.axes, keepdims=True, **initial)

    def spread(self, each: Any) -> Any:
        return each

    @property
    def _length(self) -> int:
        return math.prod(self.values.shape[axis] for axis in self.axes)

    def lengths(self, dtype: DType) -> Any:
        return array_api.asarray(self._length, dtype=dtype)

    def count(self, statistic: Statistic) -> Any:
        x, tally = self.values, statistic.tally
        if self.mask is None and not statistic.counts_present:
            return self.lengths(tally)
        if self.mask is None and type(x) is array_api.Array:
            return cast(numbers_along(x, self.axes, True), tally)
        counted = statistic.present(x)
        if self.mask is not None:
            mask = np.broadcast_to(self.mask, x.shape)
            counted = mask if counted is None else mask & counted
        if type(counted) is not array_api.Array:
            return np.sum(counted, self.axes, tally, keepdims=True)
        return cast(count_true(counted, self.axes, True), tally)

    def positions(self, dtype: DType) -> Any:
        shape, flat = self.values.shape, array_api.asarray(0, dtype=dtype)
        for index, (axis, first) in enumerate(zip(self.axes, self.starts, strict=True)):
            places = array_api.arange(first, first + shape[axis], dtype=dtype)
            places = places * math.prod(self.whole[index + 1 :])
            flat = flat + places.reshape(shape[axis], *[1] * (len(shape) - 1 - axis))
        return flat
