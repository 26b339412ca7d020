"""Leaving out the chunks of an intermediate array that nothing reads.

Take `np.exp(x)[25:45]`, where x has ten chunks of ten. Operations are visited from the last:

    slice  was asked for, so it keeps all its tasks, which read chunks 2 to 4 of exp
    exp    keeps the tasks for chunks 2 to 4, so seven chunks of x are never read

What is kept is one box. If another reader wanted chunk 9, exp would keep chunks 2 to 9.
"""

from dataclasses import replace

from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.read_counts import ReadCounts, count_reads
from torchcubed.plan.steps import Op, Role, Variable

Box = list[tuple[int, int]]  # a range of elements along each axis


def cull(flow: Dataflow) -> Dataflow:
    """Each operation keeps the smallest box of tasks that holds all that is read of it."""
    wanted: dict[str, list[Box]] = {}
    ops = []
    for op in reversed(flow.ops):
        if all(flow.variables[name].role is Role.INTERMEDIATE for name in op.outputs):
            op = _within(op, wanted)
        ops.append(op)
        for name, usage in zip(op.inputs, count_reads(op), strict=True):
            if usage.most:
                wanted.setdefault(name, []).append(_box(flow.variables[name], usage))
    return replace(flow, ops=ops[::-1])


def _box(variable: Variable, usage: ReadCounts) -> Box:
    if usage.bounds is None:
        return [(0, length) for length in variable.shape]
    pairs = zip(variable.grid.edges, usage.bounds, strict=True)
    return [(edges[chunks.start], edges[chunks.stop]) for edges, chunks in pairs]


def _within(op: Op, wanted: dict[str, list[Box]]) -> Op:
    tasks = []
    for axis, every in enumerate(op.tasks):
        parts = [
            grid.covering(axis, *box[axis]) or every
            for name, grid in zip(op.outputs, op.grids, strict=True)
            for box in wanted.get(name, ())
        ] or [every[:1]]
        tasks.append(range(min(part.start for part in parts), max(part.stop for part in parts)))
    return op if tuple(tasks) == op.tasks else replace(op, tasks=tuple(tasks))
