"""Sharing out a reduction's chunks among tasks, whose states later tasks merge.

An operation that reduces many chunks is one task for each chunk of its result, which may be a
single one. Here it becomes a round that adds runs of chunks, and rounds that merge their states.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from torchcubed.chunks.values import map_fields
from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.grid import Coords, Grid
from torchcubed.plan.reads import Axis, Read, Table
from torchcubed.plan.reduction import Reduction
from torchcubed.plan.steps import Op

# Bounds the work that a failed task loses, and the rounding error of a running total.
_LONGEST_RUN = 16
# Where a cluster's size is not known, its tasks are kept as short as Cubed's own.
_RUN_ON_A_CLUSTER = 4
# States beyond this share of a large input's elements cost more to merge than short runs save.
_LARGE_STATES, _SMALL_INPUT = 1 / 16, 1 << 18


def split_reductions(flow: Dataflow, workers: int | None, devices: int) -> Dataflow:
    flow = replace(flow, variables=dict(flow.variables))
    ops = []
    for op in flow.ops:
        is_first = True
        while math.prod(runs := _runs(op, flow, workers, devices, is_first)) > 1:
            adding, op = _split(op, runs, flow)
            ops.append(adding)
            is_first = False
        ops.append(op)
    return replace(flow, ops=ops)


def _runs(op: Op, flow: Dataflow, workers: int | None, devices: int, is_first: bool) -> list[int]:
    """Into how many runs to cut each loop."""
    if not op.is_looping or any(loop.follows is not None for loop in op.loops):
        return []
    lengths = [loop.longest for loop in op.loops]
    if op.split_every or (workers is None and is_first):
        wanted = math.ceil(op.run_length / max(op.split_every or _RUN_ON_A_CLUSTER, 2))
    else:
        chunks = max(math.prod(map(len, op.tasks)), 1)
        # In elements, not bytes: reductions that differ only in dtype must share their runs.
        read = max(1, *(math.prod(flow.variables[name].shape) for name in op.inputs))
        affordable = read * _LARGE_STATES / max(math.prod(flow.variables[op.outputs[0]].shape), 1)
        tasks = workers if workers and is_first else 1
        # Twice as many tasks as workers, so that a slow one does not leave the others waiting.
        if tasks > 1 and (2 * tasks <= affordable * chunks or read < _SMALL_INPUT):
            tasks *= 2
        enough = math.ceil(max(tasks, devices if is_first else 1) / chunks)
        longest = _LONGEST_RUN
        if is_first and read >= _SMALL_INPUT:
            longest = max(longest, math.ceil(op.run_length / affordable))
        wanted = enough * math.ceil(op.run_length / (enough * longest))
    runs = []
    for length in lengths:
        runs.append(min(length, wanted))
        wanted = math.ceil(wanted / runs[-1])
    return runs


def _split(op: Op, runs: list[int], flow: Dataflow) -> tuple[Op, Op]:
    """The states of the runs lie along new axes, after the state's own."""
    reduction: Reduction = op.function
    state, ndim = flow.variables[op.outputs[0]], len(op.tasks)
    cut = [count for count in runs if count > 1]
    loops: list[Axis] = []
    for loop, count in zip(op.loops, runs, strict=True):
        if count > 1:
            axis = ndim + sum(each.follows is not None for each in loops)
            loop = Axis.of(axis, _cut(loop, count))
        loops.append(loop)
    grid = Grid((*op.grids[0].edges, *Grid.of([1] * len(cut), cut).edges))
    # Named by the cut, so that a resumed computation never takes another cut's states for these.
    suffix = f"-in-{'x'.join(map(str, cut))}"
    states = flow.temporary(state.name + suffix, state.dtype, grid)
    if op.takes_block_id:
        hiding = partial(_without_axes, range(ndim, ndim + len(cut)))
        add = reduction.add and partial(hiding, reduction.add)
        reduction = replace(reduction, start=partial(hiding, reduction.start), add=add)
    adding = replace(
        op,
        name=op.name + suffix,
        function=replace(reduction, finish=partial(_indexed, (..., *[None] * len(cut)))),
        loops=tuple(loops),
        outputs=(states.name,),
        grids=(grid,),
        tasks=(*op.tasks, *map(range, cut)),
        fuses_with_readers=True,
    )
    axes = [Axis(axis if count > 1 else None) for axis, count in enumerate(op.grids[0].counts)]
    merging = replace(
        op,
        function=Reduction(partial(_indexed, (..., *[0] * len(cut))), reduction.merge),
        reads=(Read(states.name, (*axes, *map(Axis, range(-len(cut), 0)))),),
        loops=tuple(Axis(None, Table.of_ranges([0], [count])) for count in cut),
        takes_block_id=False,
        task_bytes=min(op.task_bytes, 5 * state.chunk_bytes),
        weight_bytes=0,
    )
    return adding, merging


def _cut(loop: Axis, count: int) -> Table:
    assert loop.table is not None
    start, length = loop.table.starts[0], loop.longest
    edges = start - (-np.arange(count + 1) * length // count)
    return Table(edges[:-1], edges[1:], loop.table.values)


def _indexed(key: tuple[Any, ...], state: Any) -> Any:
    return map_fields(lambda part: (part if hasattr(part, "shape") else np.array(part))[key], state)


def _without_axes(axes: range, function: Any, *arguments: Any, block_id: Coords) -> Any:
    return function(*arguments, block_id=block_id[: axes.start] + block_id[axes.stop :])
