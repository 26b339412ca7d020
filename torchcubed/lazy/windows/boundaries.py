"""Which elements a block reads along one axis, and what stands beyond the array's ends."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchcubed.lazy.build import Along, Spans, chunk_ranges


class Fill(NamedTuple):
    before: Any
    after: Any


# From positions, which may lie outside an axis of some length, to the elements that stand there.
Rule = Callable[[np.ndarray, int], np.ndarray]
# Constants, a rule, or the name that `np.pad` has for a rule.
Boundary = Fill | Rule | str


def _reflect(positions: np.ndarray, size: int) -> np.ndarray:
    period = max(2 * size - 2, 1)
    return np.minimum(positions % period, -positions % period)


RULES: dict[str, Rule] = {
    "edge": lambda positions, size: np.clip(positions, 0, size - 1),
    "reflect": _reflect,
    "symmetric": lambda at, size: np.minimum(at % (2 * size), (-1 - at) % (2 * size)),
    "wrap": lambda positions, size: positions % size,
}


def part(x: Any, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Any:
    """A slice of one axis."""
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


def along(values: Any, axis: int, ndim: int) -> Any:
    """A vector, shaped to broadcast along one axis."""
    return values.reshape([-1 if each == axis else 1 for each in range(ndim)])


class Extent(NamedTuple):
    """A `Reach` into an axis of this `size`, for a result in chunks of length `step`."""

    size: int
    step: int
    length: int
    before: int
    after: int
    boundary: Boundary
    stride: int
    edges: tuple[int, ...] = ()  # of the result's chunks, if they are uneven

    @property
    def longest(self) -> int:
        return self.step * self.stride + self.before + self.after

    def place(self, index: int) -> range:
        if self.edges:
            return range(*self.edges[index : index + 2])
        return range(index * self.step, min((index + 1) * self.step, self.length))

    def reads(self, axis: int, chunk: int) -> list[Along]:
        """What each block reads: one range, or two to be joined where it wraps around."""
        edges = np.array(self.edges)
        places = (edges[:-1], edges[1:]) if self.edges else chunk_ranges(self.length, self.step)
        starts, stops = self._reached(*places)
        spans = np.zeros((2, 2, len(starts)), np.int64)
        spans[0] = starts, stops
        for index in np.flatnonzero((starts < 0) | (stops > self.size)):
            spans[..., index] = self._sources(int(starts[index]), int(stops[index]))
        if spans[1].any():
            return [Spans(axis, *each) for each in spans]
        is_own_chunk = not self.edges and np.array_equal(spans[0], chunk_ranges(self.size, chunk))
        return [axis if is_own_chunk else Spans(axis, *spans[0])]

    def completed(self, block: Any, axis: int, index: int) -> Any:
        """The block that was read, with what it lacks beyond the ends."""
        place = self.place(index)
        start, stop = self._reached(place.start, place.stop)
        is_joined = self.boundary == "wrap" and stop - start < self.size
        if (start >= 0 and stop <= self.size) or is_joined:
            return block
        (first, _), _ = self._sources(start, stop)
        low, high = np.clip([start, stop], 0, self.size).tolist()
        sides: list[list[Any]] = []
        for side, outside in enumerate(
            (range(start, min(stop, 0)), range(max(start, self.size), stop))
        ):
            if not outside:
                sides.append([])
            elif isinstance(self.boundary, Fill):
                shape = (*block.shape[:axis], len(outside), *block.shape[axis + 1 :])
                sides.append([np.full_like(block, self.boundary[side], shape=shape)])
            else:
                sources = self._found(outside.start, outside.stop) - first
                is_one = len(sources) == 1
                at = int(sources[0])
                sides.append(
                    [part(block, axis, at, at + 1) if is_one else np.take(block, sources, axis)]
                )
        inside = part(block, axis, low - first, high - first)
        return np.concatenate([*sides[0], inside, *sides[1]], axis)

    def _reached(self, starts: Any, stops: Any) -> tuple[Any, Any]:
        return starts * self.stride - self.before, stops * self.stride + self.after

    def _found(self, start: int, stop: int) -> np.ndarray:
        rule: Any = RULES[self.boundary] if isinstance(self.boundary, str) else self.boundary
        return rule(np.arange(start, stop), self.size)

    def _sources(self, start: int, stop: int) -> tuple[tuple[int, int], tuple[int, int]]:
        if isinstance(self.boundary, Fill) or start == stop:
            return tuple(np.clip([start, stop], 0, self.size).tolist()), (0, 0)
        if self.boundary == "wrap" and stop - start < self.size:
            first = start % self.size
            last = first + stop - start
            return (first, min(last, self.size)), (0, max(last - self.size, 0))
        found = self._found(start, stop)
        return (int(found.min()), int(found.max()) + 1), (0, 0)
