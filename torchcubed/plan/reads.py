"""Read maps: exactly which chunks of an input an operation reads for each chunk of its output.

A map goes axis by axis, so that its size and the cost of a question about it grow with the sum of
the axes' chunk counts and not with their product.
"""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchcubed.plan.grid import Coords, Grid, Region


@dataclass(frozen=True, eq=False)
class Table:
    """Rows of integers: `values[start:stop]` for each row, or with no values that range itself."""

    starts: np.ndarray
    stops: np.ndarray
    values: np.ndarray | None = None

    @classmethod
    def of_ranges(cls, starts: Iterable[int], stops: Iterable[int]) -> "Table":
        first, last = np.asarray(starts, np.int64), np.asarray(stops, np.int64)
        return cls(first, np.maximum(first, last))

    @classmethod
    def of_rows(cls, rows: Sequence[Sequence[int]] | np.ndarray) -> "Table":
        lengths = np.array(list(map(len, rows)), np.int64)
        values = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
        stops = np.cumsum(lengths)
        return cls(stops - lengths, stops, values)

    def row(self, index: int) -> Sequence[int]:
        start, stop = int(self.starts[index]), int(self.stops[index])
        return range(start, stop) if self.values is None else self.values[start:stop].tolist()

    @cached_property
    def longest(self) -> int:
        return int((self.stops - self.starts).max(initial=0))

    @cached_property
    def shortest(self) -> int:
        return int((self.stops - self.starts).min(initial=self.longest))

    @cached_property
    def is_identity(self) -> bool:
        if not self.shortest == self.longest == 1:
            return False
        only = self.starts if self.values is None else self.values[self.starts]
        return bool((only == np.arange(len(only))).all())

    def tally(self, rows: range, weights: np.ndarray | None = None) -> np.ndarray:
        """How often each integer from zero up occurs in these rows, each row `weights` times."""
        starts, stops = self.starts[rows.start : rows.stop], self.stops[rows.start : rows.stop]
        size = int(stops.max(initial=0)) + 1
        steps = np.bincount(starts, weights, size) - np.bincount(stops, weights, size)
        counts = np.cumsum(steps)[:-1]
        return counts if self.values is None else np.bincount(self.values[: size - 1], counts)

    @cached_property
    def _digest(self) -> bytes:
        parts = (self.starts, self.stops, *(() if self.values is None else (self.values,)))
        return b"".join(hashlib.sha256(np.ascontiguousarray(each).data).digest() for each in parts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)


class Axis(NamedTuple):
    """The chunks that are read along one axis of an input.

    `follows` is an axis of the position: the output chunk's coordinates, and then a reduction's
    loops, which count from the end. The position there picks a row of `table`, or with no table
    it is the chunk's own index. Following nothing is the same as a position of zero.
    """

    follows: int | None = None
    table: Table | None = None

    @classmethod
    def of(cls, follows: int | None, table: Table) -> "Axis":
        """In its simplest spelling, so that maps that read alike are equal."""
        follows = None if len(table.starts) == 1 else follows
        return cls(follows, None if table.is_identity else table)

    def at(self, position: Coords) -> Sequence[int]:
        index = 0 if self.follows is None else position[self.follows]
        return (index,) if self.table is None else self.table.row(index)

    def first_at_each(self, positions: Sequence[Coords]) -> list[int]:
        if (follows := self.follows) is None:
            return [self.at(())[0]] * len(positions)
        indices = [position[follows] for position in positions]
        return indices if self.table is None else [self.table.row(each)[0] for each in indices]

    @property
    def longest(self) -> int:
        return 1 if self.table is None else self.table.longest

    @property
    def shortest(self) -> int:
        return 1 if self.table is None else self.table.shortest


class Form(Enum):
    """What the function gets."""

    CHUNK = "chunk"  # the one chunk that is read
    STREAM = "stream"  # an iterator over the chunks in C order
    BLOCK = "block"  # one array of chosen elements, put together from the chunks that hold them


class Lane(NamedTuple):
    """An operand's element at `i + offset` serves only the result's at `i` along `axis`."""

    axis: int
    offset: int


@dataclass(frozen=True)
class Read:
    """One operand of an operation."""

    name: str  # of its array
    axes: tuple[Axis, ...]
    form: Form = Form.CHUNK
    # For a block: the range of elements along each axis, or None for just the chunk that is read.
    spans: tuple[Axis | None, ...] = ()
    # For each axis, how a selection from the result passes to this operand, if it does.
    lanes: tuple[Lane | None, ...] = field(default=(), compare=False)

    @cached_property
    def fan_in(self) -> int:
        """The most chunks that it reads at one position."""
        return math.prod(axis.longest for axis in self.axes)

    @cached_property
    def is_streamed(self) -> bool:
        """Whether its chunks are made one at a time, and share nothing with the rest of a task."""
        return any(not axis.shortest == axis.longest == 1 for axis in self.axes)

    def chunks(self, position: Coords) -> Iterator[Coords]:
        return itertools.product(*[axis.at(position) for axis in self.axes])

    def first_chunks(self, positions: Sequence[Coords]) -> tuple[Coords, ...]:
        """The first of the `chunks` at each position, found axis by axis, which is quicker."""
        columns = [axis.first_at_each(positions) for axis in self.axes]
        return tuple(zip(*columns, strict=True)) or ((),) * len(positions)

    def spanning(self, name: str, spans: Sequence[Axis | None], grid: Grid) -> "Read":
        """A like read of another array, whose chunks differ only along the axes of the spans."""
        axes = list(self.axes)
        for axis, span in enumerate(spans):
            axes[axis] = chunks_of_spans(span, grid.edges_along(axis)) if span else axes[axis]
        return replace(self, name=name, axes=tuple(axes), spans=tuple(spans))

    def region(self, position: Coords, grid: Grid) -> Region:
        """The elements of a block."""
        parts = []
        for axis, span, edges in zip(self.axes, self.spans, grid.edges, strict=True):
            if span is None or span.table is None:
                (index,) = axis.at(position)
                parts.append(slice(edges[index], edges[index + 1]))
            else:
                row = 0 if span.follows is None else position[span.follows]
                parts.append(slice(int(span.table.starts[row]), int(span.table.stops[row])))
        return tuple(parts)


def chunks_of_spans(span: Axis, edges: np.ndarray) -> Axis:
    """The chunks that hold ranges of elements."""
    assert span.table is not None
    starts, stops = span.table.starts, span.table.stops
    first = np.searchsorted(edges, starts, "right") - 1
    last = np.searchsorted(edges, stops, "left")
    used = starts < stops
    return Axis.of(span.follows, Table.of_ranges(first * used, last * used))
