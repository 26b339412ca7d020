"""Reading the chunks of a source in parts, and the memory that this saves.

`narrowing` chooses parts for a selection. `split_sources` does so for a cut. If x has chunks of 37
levels and every reader takes 13 at a time, then x is read as if it had chunks of 13, provided that
each of those can be decoded from its own tiles. No task then holds or keeps a whole chunk.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from torchcubed.chunks.regions import enclosing, is_region, select
from torchcubed.chunks.stored import StoredArray
from torchcubed.chunks.tiles import WORKING_BYTES
from torchcubed.compat.internals import get_buffer_copies
from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.grid import Coords, Grid
from torchcubed.plan.picking import Positions
from torchcubed.plan.reads import Axis, Read
from torchcubed.plan.steps import Op, Part, Role, Variable


def is_zarr(variable: Variable) -> bool:
    return variable.role is Role.EXTERNAL and isinstance(variable.target, zarr.Array)


def part_of(source: Variable, positions: Positions, flow: Dataflow) -> Part:
    decoding = reading_bytes(source, flow)
    if is_zarr(source) and StoredArray(source.target).has_tiles:
        decoding = min(decoding, WORKING_BYTES)
    return Part(positions, source.nbytes, decoding)


def load(source: Variable, input_array: Any, block_id: Coords, last: Coords = ()) -> np.ndarray:
    """Read chunks of a narrowed `from_array`, whose array may take only slices."""
    selection = source.selection(block_id, last)
    region, within = enclosing(selection)
    chunk = np.asarray(input_array[region])
    return chunk if is_region(selection) else select(chunk, within)


def reading_bytes(variable: Variable, flow: Dataflow) -> int:
    """What a task holds while it reads one chunk."""
    copies = get_buffer_copies(flow.spec).read
    return max((1 + copies) * variable.chunk_bytes, variable.chunk_bytes + variable.decoding_bytes)


def task_bytes(op: Op, old: Dataflow, narrow: Op, new: Dataflow) -> int:
    """The memory of an operation whose operands or result have smaller chunks in the new flow."""
    share = math.prod(narrow.grids[0].largest) / max(math.prod(op.grids[0].largest), 1)
    before = [old.variables[name] for name in op.inputs]
    after = [new.variables[name] for name in narrow.inputs]
    needed = op.fixed_bytes + share * (op.task_bytes - op.fixed_bytes)
    for was, now in zip(before, after, strict=True):
        # An operand does not shrink with the result if it is broadcast, or a block is cut from it.
        if now.chunk_bytes > share * was.chunk_bytes and now.role is not Role.VIRTUAL:
            needed += (2 + get_buffer_copies(new.spec).read) * now.chunk_bytes
    needed += max(each.decoding_bytes for each in after)
    if len(before) == 1 and before[0].role is not Role.VIRTUAL:
        saved = 2 * before[0].chunk_bytes - reading_bytes(after[0], new)
        needed = min(needed, op.task_bytes - saved)
    return math.ceil(min(needed, op.task_bytes))


def split_sources(flow: Dataflow) -> Dataflow:
    readers: dict[str, list[Read | None]] = defaultdict(list)
    for op in flow.ops:
        for name, read in zip(op.inputs, op.reads or [None] * len(op.inputs), strict=True):
            readers[name].append(read)
    made = {name for op in flow.ops for name in op.outputs}
    split = {}
    for name, reads in readers.items():
        source, blocks = flow.variables[name], [read for read in reads if read and read.spans]
        if name in made or len(blocks) < len(reads) or not is_zarr(source):
            continue
        spans = zip(*(read.spans for read in blocks), strict=True)
        grid = Grid(tuple(_cut(source.grid, *each) for each in enumerate(spans)))
        is_smaller = 3 * math.prod(grid.largest) <= 2 * math.prod(source.grid.largest)
        if is_smaller and StoredArray(source.target).is_cheap_part(grid.largest):
            split[name] = replace(source, grid=grid, part=source.part or part_of(source, {}, flow))
    if not split:
        return flow
    new = replace(flow, variables=flow.variables | split, ops=[])
    for op in flow.ops:
        if not split.keys().isdisjoint(op.inputs):
            cut = [r.spanning(r.name, r.spans, new.variables[r.name].grid) for r in op.reads]
            op = replace(op, reads=tuple(cut), task_bytes=task_bytes(op, flow, op, new))
        new.ops.append(op)
    return new


def _cut(grid: Grid, axis: int, spans: tuple[Axis | None, ...]) -> Any:
    """The edges along an axis, and the ends of the readers' blocks unless those have halos."""
    tables = [span.table for span in spans if span and span.table]
    if len(tables) < len(spans) or any((t.starts[1:] < t.stops[:-1]).any() for t in tables):
        return grid.edges[axis]
    ends = [each for table in tables for each in (table.starts, table.stops)]
    edges = np.unique(np.concatenate([grid.edges_along(axis), *ends]))
    return Grid.of([np.diff(edges).tolist() or [0]]).edges[0]
