"""Reshaping Cubed's reduction trees to suit this machine's cores.

Cubed merges two or four chunks in a task, whatever their number. That leaves large machines idle
on few chunks, and on many it stores partial results that one task could have kept adding to.
"""

import copy
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

from cubed.primitive.blockwise import ChunkKey, ChunkKeys, FunctionArgs

from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.grid import Grid
from torchcubed.plan.steps import Op, Role

# Rounding errors grow with the number of partial sums that are added one after another.
_LONGEST_STREAM = 16


@dataclass(frozen=True)
class _Runs:
    """A key function that shares out the chunks along one axis evenly, and in order."""

    source: str
    axis: int
    chunks: int
    tasks: int

    def __call__(self, key: ChunkKey) -> FunctionArgs:
        before, (task, *after) = key.coords[: self.axis], key.coords[self.axis :]
        # Rounded up, so that the first task is one of the largest.
        run = range(*(-(-edge * self.chunks // self.tasks) for edge in (task, task + 1)))
        keys = [ChunkKey(self.source, (*before, index, *after)) for index in run]
        return FunctionArgs(iter(keys), output_name=key.name)


def reshape_trees(flow: Dataflow, least_tasks: int) -> Dataflow:
    flow = replace(flow, variables=dict(flow.variables), primitives=dict(flow.primitives))
    readers = defaultdict(list)
    for op in flow.ops:
        for name in op.sources.values():
            readers[name].append(op)
    rewritten: dict[Op, Op | None] = {}
    for op in flow.ops:
        if op.fold and op not in rewritten:
            tree = [op]
            while following := _next_round(tree[-1], readers[tree[-1].outputs[0]], flow):
                tree.append(following)
            rounds = _reshaped(tree, flow, least_tasks)
            rewritten.update(zip(tree, [*[None] * (len(tree) - len(rounds)), *rounds], strict=True))
    return replace(flow, ops=list(filter(None, (rewritten.get(op, op) for op in flow.ops))))


def _next_round(op: Op, readers: list[Op], flow: Dataflow) -> Op | None:
    if len(readers) != 1 or flow.variables[op.outputs[0]].role is not Role.INTERMEDIATE:
        return None
    ours, theirs = op.fold, readers[0].fold
    if not (ours and theirs and theirs.initial is None and ours.axis == theirs.axis):
        return None
    a, b = ours.combine, theirs.combine
    if isinstance(a, partial) and isinstance(b, partial) and a.func is b.func:
        same = all(value is b.keywords.get(key) for key, value in a.keywords.items())
        return readers[0] if same and op.grids[0].largest == readers[0].grids[0].largest else None
    return None


def _reshaped(tree: list[Op], flow: Dataflow, least_tasks: int) -> list[Op]:
    """The new rounds, which take over the last of the old ones' names and arrays."""
    first, last = tree[0], tree[-1]
    assert first.fold is not None
    source = flow.variables[first.inputs[0][1]]
    axes = [axis for axis in first.fold.axis if source.grid.counts[axis] > 1]
    is_default = first.fan_in == (4 if len(first.fold.axis) == 1 else 2)  # not `split_every=`
    if len(axes) != 1 or not is_default or last.grids[0].counts[axes[0]] != 1:
        return tree
    (axis,) = axes
    counts = [source.grid.counts[axis]]
    enough = math.ceil(least_tasks / last.grids[0].size)
    counts.append(min(counts[0], enough * math.ceil(counts[0] / (enough * _LONGEST_STREAM))))
    while counts[-1] > 1:
        counts.append(math.ceil(counts[-1] / _LONGEST_STREAM))
    if len(counts) - 1 > len(tree):
        return tree

    rounds: list[Op] = []
    reads = source.name
    for op, (chunks, tasks) in zip(
        tree[1 - len(counts) :], itertools.pairwise(counts), strict=True
    ):
        like = op if rounds else first
        lengths = [tuple(b - a for a, b in itertools.pairwise(each)) for each in op.grids[0].edges]
        lengths[axis] = lengths[axis][:1] * tasks
        grid, primitive = Grid.of(lengths), flow.primitives[op.name]
        output = flow.variables[op.outputs[0]]
        if op is not last:
            target = copy.copy(output.target)
            target.shape = tuple(map(sum, lengths))
            # It is not the array that Cubed planned, which another computation may have stored.
            target.path = f"{target.path}-in-{tasks}"
            flow.variables[output.name] = replace(output, target=target, grid=grid)
        flow.primitives[op.name] = replace(
            primitive,
            pipeline=replace(primitive.pipeline, mappable=ChunkKeys(tuple(lengths))),
            projected_mem=flow.primitives[like.name].projected_mem,
            reserved_mem=flow.primitives[like.name].reserved_mem,
            num_tasks=grid.size,
        )
        rounds.append(
            replace(
                like,
                name=op.name,
                key_function=_Runs(reads, axis, chunks, tasks),
                inputs=((reads, reads),),
                outputs=op.outputs,
                grids=(grid,),
                tasks=tuple(map(range, grid.counts)),
            )
        )
        reads = output.name
    return rounds
