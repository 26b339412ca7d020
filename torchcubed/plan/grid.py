"""How an array is cut into chunks."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

Coords = tuple[int, ...]
Region = tuple[slice, ...]


@dataclass(frozen=True)
class Grid:
    edges: tuple[tuple[int, ...], ...]  # for each axis, where each chunk starts and the last ends

    @classmethod
    def of(cls, chunks: Sequence[Sequence[int]]) -> "Grid":
        return cls(tuple(tuple(itertools.accumulate(axis, initial=0)) for axis in chunks))

    @cached_property
    def counts(self) -> tuple[int, ...]:
        return tuple(len(axis) - 1 for axis in self.edges)

    @cached_property
    def largest(self) -> tuple[int, ...]:
        return tuple(max(b - a for a, b in itertools.pairwise(axis)) for axis in self.edges)

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    def region(self, coords: Coords) -> Region:
        pairs = zip(self.edges, coords, strict=False)
        return tuple([slice(axis[index], axis[index + 1]) for axis, index in pairs])

    def shape(self, coords: Coords) -> tuple[int, ...]:
        pairs = zip(self.edges, coords, strict=False)
        return tuple([axis[index + 1] - axis[index] for axis, index in pairs])

    def refines(self, coarse: "Grid") -> bool:
        """Whether each chunk of `coarse` is made of whole chunks of this grid."""
        return len(self.edges) == len(coarse.edges) and all(
            set(theirs) <= set(ours) and theirs[-1] == ours[-1]
            for ours, theirs in zip(self.edges, coarse.edges, strict=True)
        )

    def slabs(self, region: Region, count: int) -> list[Region]:
        """Cut a region into at most `count` parts that have no chunk in common."""
        inner = [
            [edge for edge in axis if part.start < edge < part.stop]
            for axis, part in zip(self.edges, region, strict=True)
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


def relative_to(outer: Region, inner: Region) -> Region:
    pairs = zip(outer, inner, strict=True)
    return tuple(slice(part.start - whole.start, part.stop - whole.start) for whole, part in pairs)
