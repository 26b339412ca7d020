"""How often an operation reads the chunks of each of its inputs, over all of its tasks.

In `x - row`, where x has 4 by 3 chunks and row has 3, each chunk of x is read once and each chunk
of row four times. So fusing whatever makes row into the subtraction would repeat it four times.
"""

import itertools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from torchcubed.plan.reads import Axis, Form, Read
from torchcubed.plan.steps import Op, Opaque

# Every task of an opaque operation is looked at. With more than this, the worst is assumed.
_MOST_TASKS_LISTED = 1024


class ReadCounts(NamedTuple):
    most: float  # no chunk is read more often than this
    mean: float  # how often a chunk is read on average, if it is read at all
    for_each: int  # the most chunks that are read for one chunk of the output
    at_once: int  # the most of those that are held together
    bounds: tuple[range, ...] | None  # of the chunks that are read, if they are known


class _Tally(NamedTuple):
    """How often each index along an axis comes up: once for each of `within`, or `counts` times."""

    within: range
    counts: np.ndarray | None = None  # from index zero

    @classmethod
    def of(cls, counts: np.ndarray) -> "_Tally":
        used = np.flatnonzero(counts)
        return cls(range(used[0], used[-1] + 1) if len(used) else range(0), counts)

    def through(self, axis: Axis) -> "_Tally":
        if axis.table is None:
            return self
        rows = slice(self.within.start, self.within.stop)
        weights = None if self.counts is None else self.counts[rows]
        return _Tally.of(axis.table.tally(self.within, weights))

    @property
    def most(self) -> float:
        return min(len(self.within), 1) if self.counts is None else self.counts.max(initial=0)

    @property
    def mean(self) -> float:
        if self.counts is None:
            return self.most
        return self.counts.sum() / max(np.count_nonzero(self.counts), 1)


def count_reads(op: Op) -> list[ReadCounts]:
    """How often the operation reads the chunks of each of its inputs."""
    if not all(op.tasks):
        return [ReadCounts(0, 0, 0, 0, (range(0),))] * len(op.inputs)
    return _of_opaque(op, op.opaque) if op.opaque else [_of_read(op, read) for read in op.reads]


def _of_read(op: Op, read: Read) -> ReadCounts:
    position, once = [_Tally(each) for each in op.visited], _Tally(range(1))

    def along(axis: Axis) -> _Tally:
        return (once if axis.follows is None else position[axis.follows]).through(axis)

    position += list(map(along, op.loops))
    tallies = list(map(along, read.axes))
    # The same chunks are read again at each index of an axis that the input does not follow.
    followed, repeats = {axis.follows for axis in read.axes}, 1
    for index, loop in enumerate(op.loops, -len(op.loops)):
        if index in followed:
            followed.add(loop.follows)
        else:
            repeats *= loop.longest
    repeats *= math.prod(len(each) for axis, each in enumerate(op.visited) if axis not in followed)
    most = repeats * math.prod(float(each.most) for each in tallies)
    if op.scan and most:  # a task that begins inside the axis goes through earlier chunks too
        most = math.inf
    return ReadCounts(
        most * _tries(op, read.form is Form.STREAM),
        repeats * math.prod(float(each.mean) for each in tallies),
        read.fan_in * op.run_length,
        1,
        tuple(each.within for each in tallies),
    )


def _of_opaque(op: Op, opaque: Opaque) -> list[ReadCounts]:
    if math.prod(map(len, op.tasks)) > _MOST_TASKS_LISTED:
        return [ReadCounts(math.inf, 2, opaque.most_chunks, opaque.most_chunks, None)] * len(
            op.inputs
        )
    reads: dict[str, Counter[tuple[int, ...]]] = {name: Counter() for name in op.inputs}
    for_each, at_once, streamed = Counter[str](), Counter[str](), set()
    for coords in itertools.product(*op.tasks):
        keys = list(opaque.keys(coords))
        for (name, at), _ in keys:
            reads[name][at] += 1
        streamed |= {name for (name, _), is_streamed in keys if is_streamed}
        for_each |= Counter(name for (name, _), _ in keys)
        at_once |= Counter(name for (name, _), is_streamed in keys if not is_streamed)
    return [
        ReadCounts(
            max(reads[name].values(), default=0) * _tries(op, name in streamed),
            reads[name].total() / max(len(reads[name]), 1),
            for_each[name],
            at_once[name] + (name in streamed),
            None,
        )
        for name in op.inputs
    ]


def _tries(op: Op, is_iterator: bool) -> int:
    """A user's function that refuses our arrays is called again, and iterates again."""
    return 2 if is_iterator and not op.traits.pure else 1
