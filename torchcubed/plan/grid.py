"""How an array is cut into chunks."""

import itertools
import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

Coords = tuple[int, ...]
Region = tuple[slice, ...]
# The chunks along one axis: one length if they are regular, and otherwise the length of each.
Cut = int | tuple[int, ...]


# Up to this many chunks along an axis, its edges are listed, which is quicker to look up.
_MOST_LISTED = 4096


def replaced(items: Sequence[Any], axis: int, *new: Any, count: int = 1) -> tuple[Any, ...]:
    """`items` with `new` in place of `count` of them, from `axis` on."""
    return (*items[:axis], *new, *items[axis + count :])


@dataclass(frozen=True)
class _EvenEdges(Sequence[int]):
    """The edges of an axis of very many equal chunks, which would take too much memory to list."""

    step: int
    length: int

    def __len__(self) -> int:
        return -(-self.length // self.step) + 1

    def __getitem__(self, index: Any) -> Any:
        return min(range(0, self.length + self.step, self.step)[index], self.length)


def _even_edges(length: int, step: int) -> Sequence[int]:
    if length > _MOST_LISTED * max(step, 1):
        return _EvenEdges(step, length)
    return (*range(0, length or 1, max(step, 1)), length)


def _edges(lengths: Sequence[int]) -> Sequence[int]:
    first, last = lengths[0], lengths[-1]
    if 0 < last <= first and lengths.count(first) >= len(lengths) - (last < first):
        return _even_edges(first * (len(lengths) - 1) + last, first)
    return tuple(itertools.accumulate(lengths, initial=0))


@dataclass(frozen=True)
class Grid:
    edges: tuple[Sequence[int], ...]  # for each axis, where each chunk starts and the last ends

    @classmethod
    def of(cls, chunks: Sequence[int | Sequence[int]], shape: Sequence[int] = ()) -> "Grid":
        """From each axis's chunk lengths, or from one length for all of them and the `shape`."""
        if all(type(each) is int for each in chunks):
            return _regular(tuple(chunks), tuple(shape))  # type: ignore[arg-type]
        return cls(
            tuple(
                _edges(each) if isinstance(each, Sequence) else _even_edges(shape[axis], int(each))
                for axis, each in enumerate(chunks)
            )
        )

    def edges_along(self, axis: int) -> np.ndarray:
        edges = self.edges[axis]
        if isinstance(edges, _EvenEdges):
            return np.minimum(np.arange(len(edges)) * edges.step, edges.length)
        return np.array(edges, np.int64)

    def covering(self, axis: int, start: int, stop: int) -> range:
        """The chunks along an axis that hold the elements from `start` to `stop`."""
        edges = self.edges[axis]
        return range(bisect_right(edges, start) - 1, bisect_left(edges, stop) * (start < stop))

    @cached_property
    def counts(self) -> tuple[int, ...]:
        return tuple(len(axis) - 1 for axis in self.edges)

    @cached_property
    def largest(self) -> tuple[int, ...]:
        return tuple(
            axis.step if isinstance(axis, _EvenEdges) else max(map(operator.sub, axis[1:], axis))
            for axis in self.edges
        )

    @cached_property
    def cuts(self) -> tuple[Cut, ...]:
        """The shortest spelling that `of` turns into this grid, such as `((31, 28, 31), 100)`."""
        return tuple(
            step if edges == _even_edges(edges[-1], step) else self.lengths_along(axis)
            for axis, (edges, step) in enumerate(zip(self.edges, self.largest, strict=True))
        )

    @property
    def is_regular(self) -> bool:
        """Whether along each axis all chunks have one length, but for a shorter last one."""
        return self.cuts == self.largest

    def lengths_along(self, axis: int) -> tuple[int, ...]:
        return tuple(np.diff(self.edges_along(axis)).tolist())

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    def region(self, coords: Coords) -> Region:
        pairs = zip(self.edges, coords, strict=False)
        return tuple([slice(axis[index], axis[index + 1]) for axis, index in pairs])

    def spanned(self, first: Coords, last: Coords) -> Region:
        """From the start of one chunk to the end of another."""
        triples = zip(self.edges, first, last, strict=True)
        return tuple([slice(axis[low], axis[high + 1]) for axis, low, high in triples])

    def shapes(self, places: Sequence[Coords]) -> list[tuple[int, ...]]:
        """The `shape` of each, in a third of the time."""
        pairs = zip(self.edges, zip(*places, strict=True), strict=False)
        lengths = [[axis[index + 1] - axis[index] for index in indices] for axis, indices in pairs]
        return list(zip(*lengths, strict=True)) or [()] * len(places)

    def shape(self, coords: Coords) -> tuple[int, ...]:
        pairs = zip(self.edges, coords, strict=False)
        return tuple([axis[index + 1] - axis[index] for axis, index in pairs])

    def refines(self, coarse: "Grid") -> bool:
        """Whether each chunk of `coarse` is made of whole chunks of this grid."""
        return len(self.edges) == len(coarse.edges) and all(
            ours == theirs
            or (
                ours[-1] == theirs[-1]
                and np.isin(coarse.edges_along(axis), self.edges_along(axis)).all()
            )
            for axis, (ours, theirs) in enumerate(zip(self.edges, coarse.edges, strict=True))
        )

    def slabs(self, region: Region, count: int) -> list[Region]:
        """Cut a region into at most `count` parts that have no chunk in common."""
        inner = [
            [self.edges[axis][index] for index in self.covering(axis, part.start, part.stop)[1:]]
            for axis, part in enumerate(region)
        ]
        if not any(inner):
            return [region]
        axis = inner.index(cuts := max(inner, key=len))
        step = math.ceil((len(cuts) + 1) / count)
        edges = [region[axis].start, *cuts[step - 1 :: step], region[axis].stop]
        return [
            (*region[:axis], slice(*pair), *region[axis + 1 :])
            for pair in itertools.pairwise(edges)
        ]

    def within(self, region: Region) -> dict[Coords, Region]:
        """The chunks that make up `region`, and where in it each one lies."""
        ranges = [
            range(bisect_left(axis, part.start), bisect_left(axis, part.stop))
            for axis, part in zip(self.edges, region, strict=True)
        ]
        return {
            coords: relative_to(region, self.region(coords))
            for coords in itertools.product(*ranges)
        }


@lru_cache(maxsize=128)
def _regular(chunks: tuple[int, ...], shape: tuple[int, ...]) -> Grid:
    """Arrays of one layout share a grid, and so all that it works out on demand."""
    return Grid(tuple(_even_edges(int(shape[axis]), step) for axis, step in enumerate(chunks)))


def relative_to(outer: Region, inner: Region) -> Region:
    pairs = zip(outer, inner, strict=True)
    return tuple(slice(part.start - whole.start, part.stop - whole.start) for whole, part in pairs)
