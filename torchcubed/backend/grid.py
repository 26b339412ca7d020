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

    def within(self, region: Region) -> dict[Coords, Region]:
        """The chunks that make up `region`, and where in it each one lies."""
        ranges = [
            range(bisect_left(axis, part.start), bisect_left(axis, part.stop))
            for axis, part in zip(self.edges, region, strict=True)
        ]
        return {
            coords: tuple(
                slice(inner.start - outer.start, inner.stop - outer.start)
                for inner, outer in zip(self.region(coords), region, strict=True)
            )
            for coords in itertools.product(*ranges)
        }
