"""Letting several tasks share the axis of a scan, each from a carry that a first pass has stored.

Take the running sum of twelve chunks for two workers, with a checkpoint every three chunks:

    totals       the sums of chunks 0-2, 3-5 and 6-8, in a task each
    checkpoints  the running sum of those three rows
    the scan     a task may now begin at chunk 3, 6 or 9 as well as at 0

The input is read twice, so a scan gets checkpoints only where its other axes give too few tasks,
or where one walk along the whole axis would be too much to lose.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.grid import Grid, replaced
from torchcubed.plan.reads import Axis, Form, Read, Table
from torchcubed.plan.reduction import Reduction
from torchcubed.plan.scan import Carry, Scan
from torchcubed.plan.steps import Op

# A worker gets through this much input in a minute or two.
_LONGEST_WALK_BYTES = 32 << 30
# The rows between two checkpoints, for each byte of a carry's element. Checkpoints of float32
# data then take a few thousandths of its size.
_ROWS_FOR_A_BYTE = 256
_FEWEST_ROWS = 16
# A carry of more bytes than this for each lane, such as a row for each month, is stored sparingly:
# each worker gets one task where it would get two, and no total is split among tasks.
_LARGE_CARRY = 32


def add_checkpoints(flow: Dataflow, workers: int) -> Dataflow:
    flow = replace(flow, variables=dict(flow.variables))
    ops = []
    for op in flow.ops:
        spacing = _spacing(op, op.scan, flow, workers) if op.scan else None
        ops += _checkpointed(op, op.scan, spacing, flow) if op.scan and spacing else [op]
    return replace(flow, ops=ops)


def _spacing(op: Op, scan: Scan, flow: Dataflow, workers: int) -> int | None:
    """How many chunks lie between two checkpoints, or None if the scan needs no checkpoints.

    It is a power of two, so that the checkpoints of chained scans fall on the same chunks.
    """
    length = len(op.visited[scan.axis])
    if scan.carry_dtype is None or not all(op.tasks):
        return None
    lanes = math.prod(map(len, op.visited)) // length
    chunk_bytes = max(flow.variables[name].chunk_bytes for name in (*op.inputs, *op.outputs))
    if 2 * lanes >= workers and length * chunk_bytes <= _LONGEST_WALK_BYTES:
        return None
    rows = max(op.grids[0].largest[scan.axis], 1)
    sparse = max(_ROWS_FOR_A_BYTE * scan.carry_dtype.itemsize // rows, 16)
    spacing = max(min(sparse, length * lanes // (2 * workers)), math.ceil(_FEWEST_ROWS / rows))
    if scan.carry_dtype.itemsize > _LARGE_CARRY:
        spacing = max(spacing, min(sparse, length * lanes // workers))
    spacing = 1 << (spacing.bit_length() - 1)
    return spacing if 2 * spacing < length else None


def _checkpointed(op: Op, scan: Scan, spacing: int, flow: Dataflow) -> list[Op]:
    assert scan.totals is not None and scan.carry_dtype is not None
    axis, grid, runs = scan.axis, op.grids[0], math.ceil(scan.count / spacing)
    rows = Grid(replaced(grid.edges, axis, Grid.of([1], [runs]).edges[0]))
    # Named by the spacing, so that a resumed computation never takes other checkpoints for these.
    suffix = f"-every-{spacing}"
    totals, checkpoints = (
        flow.temporary(f"{op.outputs[0]}-{kind}{suffix}", scan.carry_dtype, rows)
        for kind in ("totals", "checkpoints")
    )
    wanted = op.tasks[axis]
    needed = range(0, wanted[-1] // spacing)
    if scan.backward:
        needed = range(wanted[0] // spacing + 1, runs)
    if not needed:
        return [op]

    starts = np.arange(runs) * spacing
    # Totals add chunks in increasing order, which suits any forward scan that feeds this one.
    merge = partial(_swapped, scan.totals.merge) if scan.backward else scan.totals.merge
    first_pass = replace(
        op,
        name=f"{op.name}-totals{suffix}",
        function=Reduction(partial(_at_loop, scan.totals.start, axis), merge)
        if op.takes_block_id
        else Reduction(scan.totals.start, merge),
        reads=tuple(_following_loop(read, axis) for read in op.reads),
        loops=(Axis(axis, Table.of_ranges(starts, np.minimum(starts + spacing, scan.count))),),
        outputs=(totals.name,),
        grids=(rows,),
        tasks=replaced(op.tasks, axis, needed),
        task_bytes=op.task_bytes + scan.carry_bytes,
        fuses_with_readers=False,
        split_every=spacing if scan.carry_dtype.itemsize > _LARGE_CARRY else None,
        returns_stores=False,
    )
    own = tuple(Axis(each if count > 1 else None) for each, count in enumerate(rows.counts))
    running = Scan(
        partial(_running, scan.totals.merge), axis, runs, totals.chunk_bytes, scan.backward
    )
    accumulating = replace(
        first_pass,
        name=f"{op.name}-checkpoints{suffix}",
        function=running,
        reads=(Read(totals.name, own),),
        loops=(),
        outputs=(checkpoints.name,),
        task_bytes=min(op.task_bytes, 4 * totals.chunk_bytes),
        takes_block_id=False,
    )

    scan = replace(scan, advance=partial(_from_checkpoint, scan.advance), spacing=spacing)
    index = np.arange(scan.count)
    before = index // spacing - scan.direction
    used = (scan.warm_up(index) == 0) & (before >= 0) & (before < runs)
    table = Table.of_ranges(before * used, (before + 1) * used)
    checkpoint = Read(checkpoints.name, replaced(own, axis, Axis(axis, table)), Form.STREAM)
    resumed = replace(
        op,
        function=scan,
        reads=(*op.reads, checkpoint),
        task_bytes=op.task_bytes + totals.chunk_bytes,
    )
    return [first_pass, accumulating, resumed]


def _following_loop(read: Read, axis: int) -> Read:
    def moved(each: Any) -> Any:
        return each._replace(follows=-1) if each and each.follows == axis else each

    return replace(read, axes=tuple(map(moved, read.axes)), spans=tuple(map(moved, read.spans)))


def _at_loop(start: Any, axis: int, *chunks: Any, block_id: tuple[int, ...]) -> Carry:
    return start(*chunks, block_id=replaced(block_id[:-1], axis, block_id[-1]))


def _swapped(merge: Any, a: Carry, b: Carry) -> Carry:
    return merge(b, a)


def _running(merge: Any, carry: Carry, total: Carry) -> tuple[Carry, Carry]:
    carry = total if carry is None else merge(carry, total)
    return carry, carry


def _from_checkpoint(advance: Any, carry: Carry, *operands: Any, **where: Any) -> tuple[Any, Carry]:
    """Advance from the checkpoint even if there is a carry, so that tasks all round alike."""
    *chunks, checkpoint = operands
    return advance(next(checkpoint, carry), *chunks, **where)
