"""Sharing out a reduction's chunks among tasks, whose states later tasks merge.

An operation that reduces many chunks is one task for each chunk of its result, which may be a
single one. Here it becomes a round that adds runs of chunks, and rounds that merge their states.
The mean of 100 chunks for two workers becomes four runs of 25, and one merge of four states.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from torchcubed.chunks.values import map_fields
from torchcubed.compat.functions import unchanged
from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.grid import Coords, Grid
from torchcubed.plan.reads import Axis, Form, Read, Table
from torchcubed.plan.reduction import Reduction
from torchcubed.plan.steps import Op

# A run is at least this many chunks, unless the workers want more tasks. Longer runs would lose
# more work when they fail.
_LONGEST_RUN = 16
# Runs grow until their states have at most this share of the input's elements.
_STORED_STATES = 1 / 1024
# Where a cluster's size is not known, its tasks are no shorter than Cubed's own.
_RUN_ON_A_CLUSTER = 4
WORKERS_OF_A_CLUSTER = 64
# States beyond this share of a large input's elements cost more to merge than short runs save.
_LARGE_STATES, _SMALL_INPUT = 1 / 16, 1 << 18


def split_reductions(flow: Dataflow, workers: int | None, devices: int) -> Dataflow:
    flow = replace(flow, variables=dict(flow.variables))
    ops = []
    walked: set[str] = set()  # the arrays that are best made in order along some axis
    for op in flow.ops:
        follows_walk = not walked.isdisjoint(op.inputs)
        has_halo = any(read.form is Form.BLOCK and read.fan_in > 1 for read in op.reads)
        if op.traits.pure and not op.loops and (follows_walk or op.scan or has_halo):
            walked.update(op.outputs)
        is_first = True
        while op.is_looping:
            wanted = _runs_wanted(op, flow, workers, devices, is_first)
            if is_first and follows_walk and _is_free_to_reorder(op, flow):
                wanted = op.run_length
            if not (rounds := _rounds(op, wanted, flow)):
                break
            adding, op = rounds
            ops.append(adding)
            is_first = False
        ops.append(op)
    return replace(flow, ops=ops)


def _runs_wanted(op: Op, flow: Dataflow, workers: int | None, devices: int, is_first: bool) -> int:
    """Into how many runs to cut the chunks that go into one chunk of the result."""
    if op.split_every:
        return math.ceil(op.run_length / max(op.split_every, 2))
    chunks = max(math.prod(map(len, op.tasks)), 1)
    # In elements, not bytes: reductions that differ only in dtype must share their runs.
    read = max(1, *(math.prod(flow.variables[name].shape) for name in op.inputs))
    members = read / max(math.prod(flow.variables[op.outputs[0]].shape), 1)
    tasks = (workers or WORKERS_OF_A_CLUSTER) if is_first else 1
    # Twice as many tasks as workers, so that a slow one does not leave the others waiting.
    if tasks > 1 and (2 * tasks <= members * _LARGE_STATES * chunks or read < _SMALL_INPUT):
        tasks *= 2
    enough = math.ceil(max(tasks, devices if is_first else 1) / chunks)
    if workers is None:
        enough = min(enough, math.ceil(op.run_length / _RUN_ON_A_CLUSTER))
    longest = _LONGEST_RUN
    if is_first and read >= _SMALL_INPUT:
        longest = max(longest, math.ceil(op.run_length / (members * _STORED_STATES)))
    return enough * math.ceil(op.run_length / (enough * longest))


def _is_free_to_reorder(op: Op, flow: Dataflow) -> bool:
    """Whether to store a state for each chunk, so that tasks can walk along any of the axes.

    The loops of `rolling(time=24).mean().max()` would otherwise visit every tile of a year before
    the next year, and hold a window for each.
    """
    source = max((flow.variables[name] for name in op.inputs), key=lambda each: each.nbytes)
    state = flow.variables[op.outputs[0]]
    moving = sum(len(each) > 1 for each in op.tasks) + sum(loop.longest > 1 for loop in op.loops)
    is_small = math.prod(state.grid.largest) <= _STORED_STATES * math.prod(source.grid.largest)
    return moving > 1 and is_small and source.nbytes > flow.spec.allowed_mem and not op.split_every


def _rounds(op: Op, wanted: int, flow: Dataflow) -> tuple[Op, Op] | None:
    """An operation that adds `wanted` runs and one that merges them, or None if one run will do.

    The outermost loops are cut first, so that states are merged in the order of their chunks.
    """
    first = next(index for index, loop in enumerate(op.loops) if loop.longest != 1)
    if wanted > 1 and op.loops[first].follows is not None:
        return _split_rows(op, first, wanted, flow)
    runs = []
    for loop in op.loops:
        wanted = wanted if loop.follows is None or loop.longest == 1 else 1
        runs.append(min(loop.longest, wanted))
        wanted = math.ceil(wanted / max(runs[-1], 1))
    return _split(op, runs, flow) if math.prod(runs) > 1 else None


def _split(op: Op, runs: list[int], flow: Dataflow) -> tuple[Op, Op]:
    """Cut each loop into its number of `runs`, whose states lie along new last axes."""
    state, ndim = flow.variables[op.outputs[0]], len(op.tasks)
    cut = [count for count in runs if count > 1]
    loops: list[Axis] = []
    new_axes = iter(range(ndim, ndim + len(cut)))
    for loop, count in zip(op.loops, runs, strict=True):
        loops.append(Axis.of(next(new_axes), _cut(loop, count)) if count > 1 else loop)
    grid = Grid((*op.grids[0].edges, *Grid.of([1] * len(cut), cut).edges))
    # Named by the cut, so that a resumed computation never takes another cut's states for these.
    suffix = f"-in-{'x'.join(map(str, cut))}"
    states = flow.temporary(state.name + suffix, state.dtype, grid)
    reduction = _placed(op, partial(_without_axes, range(ndim, ndim + len(cut))))
    adding = replace(
        op,
        name=op.name + suffix,
        function=replace(reduction, finish=partial(_indexed, (..., *[None] * len(cut)))),
        loops=tuple(loops),
        outputs=(states.name,),
        grids=(grid,),
        tasks=(*op.tasks, *map(range, cut)),
        fuses_with_readers=False,
    )
    merging = _merging(
        op,
        partial(_indexed, (..., *[0] * len(cut))),
        Read(states.name, (*_own_axes(op), *map(Axis, range(-len(cut), 0)))),
        tuple(Axis(None, Table.of_ranges([0], [count])) for count in cut),
        state.chunk_bytes,
    )
    return adding, merging


def _split_rows(op: Op, index: int, wanted: int, flow: Dataflow) -> tuple[Op, Op] | None:
    """Cut a loop that goes through other chunks for each chunk of the result, as by season.

    The states of the runs lie along the axis that the loop follows, each beside those of its row.
    """
    axis, table = op.loops[index]
    assert axis is not None and table is not None
    if any(each.follows == axis for read in op.reads for each in read.axes):
        return None
    lengths = table.stops - table.starts
    counts = np.maximum(-(-lengths // math.ceil(table.longest / wanted)), 1)
    firsts = np.concatenate([[0], np.cumsum(counts)])
    rows = np.repeat(np.arange(len(counts)), counts)
    if len(rows) == len(counts):
        return None
    turns = np.arange(len(rows)) - firsts[rows]
    edges = [
        table.starts[rows] + lengths[rows] * each // counts[rows] for each in (turns, turns + 1)
    ]

    def of_runs(loop: Axis) -> Axis:
        if loop.follows != axis:
            return loop
        own = loop.table or Table.of_ranges(range(len(counts)), range(1, len(counts) + 1))
        return Axis(axis, Table(own.starts[rows], own.stops[rows], own.values))

    loops = list(map(of_runs, op.loops))
    loops[index] = Axis(axis, Table(edges[0], edges[1], table.values))
    state, old = flow.variables[op.outputs[0]], op.grids[0]
    along = Grid.of([np.diff(old.edges_along(axis))[rows].tolist()]).edges[0]
    grid = Grid((*old.edges[:axis], along, *old.edges[axis + 1 :]))
    suffix = f"-in-{len(rows)}"
    states = flow.temporary(state.name + suffix, state.dtype, grid)
    tasks = list(op.tasks)
    tasks[axis] = range(firsts[tasks[axis].start], firsts[tasks[axis].stop])
    adding = replace(
        op,
        name=op.name + suffix,
        function=_placed(op, partial(_in_row, axis, rows)),
        loops=tuple(loops),
        outputs=(states.name,),
        grids=(grid,),
        tasks=tuple(tasks),
        fuses_with_readers=False,
    )
    axes = [Axis(-1) if each == axis else own for each, own in enumerate(_own_axes(op))]
    loop = Axis.of(axis, Table.of_ranges(firsts[:-1], firsts[1:]))
    return adding, _merging(
        op, unchanged, Read(states.name, tuple(axes)), (loop,), state.chunk_bytes
    )


def _own_axes(op: Op) -> list[Axis]:
    return [Axis(axis if count > 1 else None) for axis, count in enumerate(op.grids[0].counts)]


def _placed(op: Op, as_before: Any) -> Reduction:
    """The reduction, wrapped by `as_before` so that its `block_id` is as it was before the cut."""
    reduction: Reduction = op.function
    if not op.takes_block_id:
        return reduction
    add = reduction.add and partial(as_before, reduction.add)
    return replace(reduction, start=partial(as_before, reduction.start), add=add)


def _merging(op: Op, start: Any, read: Read, loops: tuple[Axis, ...], state_bytes: int) -> Op:
    return replace(
        op,
        function=Reduction(start, op.function.merge),
        reads=(read,),
        loops=loops,
        takes_block_id=False,
        task_bytes=min(op.task_bytes, 5 * state_bytes),
        weight_bytes=0,
    )


def _cut(loop: Axis, count: int) -> Table:
    assert loop.table is not None
    start, length = loop.table.starts[0], loop.longest
    edges = start - (-np.arange(count + 1) * length // count)
    return Table(edges[:-1], edges[1:], loop.table.values)


def _indexed(key: tuple[Any, ...], state: Any) -> Any:
    return map_fields(lambda part: (part if hasattr(part, "shape") else np.array(part))[key], state)


def _without_axes(axes: range, function: Any, *arguments: Any, block_id: Coords) -> Any:
    return function(*arguments, block_id=block_id[: axes.start] + block_id[axes.stop :])


def _in_row(axis: int, rows: np.ndarray, function: Any, *arguments: Any, block_id: Coords) -> Any:
    row = int(rows[block_id[axis]])
    return function(*arguments, block_id=(*block_id[:axis], row, *block_id[axis + 1 :]))
