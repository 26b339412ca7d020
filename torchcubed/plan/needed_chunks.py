"""Which chunks of an array each task of a step needs, as the read maps that lead there.

A step for `x * x + x.T` has two needs of x. Task (i, j) wants chunk (i, j) for both operands of the
product, which is one need and so one read, and chunk (j, i) for the transposition.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from torchcubed.plan.grid import Grid
from torchcubed.plan.read_counts import ReadCounts
from torchcubed.plan.reads import Axis, Table
from torchcubed.plan.steps import Op

# How a task finds its chunks along one axis of an array: it starts from its own index along an
# axis (or from zero, for None), and looks that up in the table of each operation on the way.
Chain = tuple[int | None, tuple[Table, ...]]
# The part of a task during which a chunk is held and shared among its readers. `()` is the whole
# task. Each turn of a reduction's loop, and each chunk of a stream, is a scope within that.
Scope = tuple[Hashable, ...]


class Need(NamedTuple):
    """Readers with equal needs want the same chunks at the same time, so one copy serves them."""

    scope: Scope
    axes: tuple[Hashable, ...]
    # Chains that end before they reach the array, but decide whether a task gets this far.
    gates: frozenset[Hashable] = frozenset()

    @classmethod
    def own(cls, grid: Grid) -> "Need":
        """The chunk that has the task's own coordinates."""
        return cls((), tuple((axis if n > 1 else None, ()) for axis, n in enumerate(grid.counts)))


Needs = dict[Need, ReadCounts]
ONCE = ReadCounts(1, 1, 1, 1, None)


class _Loop(NamedTuple):
    """One level of a `Scope`: the loops of the reductions that share a pass."""

    axes: tuple[Hashable, ...]
    gates: frozenset[Hashable]
    loops: tuple[Axis, ...]


def loop_scope(op: Op, need: Need) -> Scope:
    """Equal for reductions that go through the same positions for the same chunks."""
    return (*need.scope, _Loop(need.axes, need.gates, op.loops)) if op.is_looping else need.scope


def loops_around(need: Need) -> Scope:
    """The need's scope, without any streams inside its innermost reduction."""
    ends = [depth + 1 for depth, each in enumerate(need.scope) if isinstance(each, _Loop)]
    return need.scope[: max(ends, default=0)]


def needs_of_inputs(op: Op, need: Need, ndims: list[int]) -> Iterator[Need]:
    """What a task needs of each input, to have `need` of the output. Inputs have `ndims` axes."""
    if op.opaque:
        for index, ndim in enumerate(ndims):
            unique = (op.name, index, need.axes)
            yield Need(need.scope, ((unique, ()),) * ndim, need.gates | {unique})
        return
    position: list[Chain] = list(need.axes)  # type: ignore[arg-type]

    def chain(axis: Axis) -> Chain:
        start, tables = (None, ()) if axis.follows is None else position[axis.follows]
        return start, tables if axis.table is None else (*tables, axis.table)

    # A loop starts chains of its own, as two loops over equal ranges are not in step.
    position += [
        (index, (chain(loop),)) if op.is_looping else chain(loop)  # type: ignore[misc]
        for index, loop in enumerate(op.loops, -len(op.loops))
    ]
    scope = loop_scope(op, need)
    for index, read in enumerate(op.reads):
        followed = {axis.follows for axis in read.axes}
        ended = {each for axis, each in enumerate(need.axes) if axis not in followed and each[1]}  # type: ignore[index]
        inner = (*scope, (op.name, index)) if read.is_streamed else scope
        yield Need(inner, tuple(map(chain, read.axes)), need.gates | ended)


def combined(outer: ReadCounts, inner: ReadCounts) -> ReadCounts:
    """The usage of an input, given that of its reader's output."""
    return ReadCounts(
        outer.most and inner.most and outer.most * inner.most,
        outer.mean * inner.mean,
        outer.for_each * inner.for_each,
        outer.at_once * inner.at_once,
        None,
    )
