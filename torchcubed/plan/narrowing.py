"""Leaving out the elements of a chunk that nothing uses, from a selection down to the read.

Take `np.hypot(u, v).mean(0)[2, 100:140]`, where a chunk of u has 37 levels of 721 latitudes.
Operations are visited from the last:

    slice  uses level 2 and 40 latitudes, so the mean need have no others
    mean   treats each level and latitude alone, so hypot need have no others
    hypot  does too, so a chunk of u or v is read as 1 by 40, from the tiles that hold those

An array is narrowed axis by axis, to all that its readers use. It keeps one element of each unused
chunk, so that no chunk is empty and each has its old index. `culling` then leaves those out.
"""

import hashlib
import math
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from torchcubed.plan import source_parts
from torchcubed.plan.dataflow import Dataflow
from torchcubed.plan.declared import COPY
from torchcubed.plan.grid import Grid
from torchcubed.plan.picking import Picking, Positions, picked
from torchcubed.plan.reads import Axis, Form, Lane, Read, Table
from torchcubed.plan.steps import Op, Role, Variable

# A selection is followed if it uses at most this share of the chunks that it reads, along an axis.
_MOST_USED = 3 / 4
# Work on chunks that are smaller than this takes as long for a part as for the whole.
SMALLEST_NARROWED = 64 << 10
# Positions are listed, so a selection of more along one axis is left as it is.
_MOST_LISTED = 1 << 20


class _Want(NamedTuple):
    """What one operand of an operation uses along one axis."""

    positions: np.ndarray
    is_lane: bool = False  # the result has just these, so the operand must have no others
    is_picked: bool = False  # they are those of a `Picking`


_Wants = dict[int, _Want]


def narrow(flow: Dataflow) -> Dataflow:
    used, wants = _follow_selections(flow)
    kept = {name: _kept(each, flow.variables[name].grid) for name, each in used.items()}
    return _Rewriting(flow, kept, wants).flow if kept else flow


def _follow_selections(flow: Dataflow) -> tuple[dict[str, Positions], dict[Op, list[_Wants]]]:
    """What is used of each narrowed array, and what each operation wants of its operands."""
    variables, made = flow.variables, set[str]()
    largest = {name: each.chunk_bytes for name, each in variables.items()}  # on the way to it
    for op in flow.ops:
        made.update(op.outputs)
        largest[op.outputs[0]] = max(largest[name] for name in (*op.outputs, *op.inputs))
    used: dict[str, Positions] = {}
    wants: dict[Op, list[_Wants]] = {}
    readers: dict[str, list[_Wants]] = defaultdict(list)
    for op in reversed(flow.ops):
        output, own = variables[op.outputs[0]], {}
        if output.role is Role.INTERMEDIATE and op.grids == (output.grid,):
            lanes = {lane.axis for read in op.reads for lane in read.lanes if lane}
            for axis, positions in _union(readers[output.name], output).items():
                if op.loads or axis in lanes:
                    own[axis] = _without_gaps(op, axis, positions, flow)
        if own:
            used[output.name] = own
        wants[op] = [
            _wants(op, read, variables[read.name].grid, own)
            if own or largest[read.name] >= SMALLEST_NARROWED
            else {}
            for read in op.reads
        ]
        for name, each in zip(op.inputs, wants[op] or [{}] * len(op.inputs), strict=True):
            readers[name].append(each)
    for name, variable in variables.items():
        is_source = name not in made and source_parts.is_zarr(variable)
        if is_source and (own := _union(readers[name], variable)):
            used[name] = own
    return used, wants


def _wants(op: Op, read: Read, grid: Grid, own: Positions) -> _Wants:
    """`own` is what is used of the operation's result."""
    found = {}
    for axis, edges in enumerate(grid.edges):
        lane = read.lanes[axis] if read.lanes else None
        if lane and lane.axis in own:
            shifted = own[lane.axis] + lane.offset
            used = shifted[slice(*np.searchsorted(shifted, (0, edges[-1])))]
            found[axis] = _Want(used, is_lane=True)
        elif want := _selected(op, read, axis, grid):
            found[axis] = want
    return found


def _selected(op: Op, read: Read, axis: int, grid: Grid) -> _Want | None:
    """What an operation uses by its own choice, if that is little enough to be worth following."""
    if grid.largest[axis] <= 1 or grid.counts[axis] > _MOST_LISTED:
        return None
    is_picking = isinstance(op.function, Picking)
    used = op.function.used(read, axis, _MOST_LISTED) if is_picking else None
    span = read.spans[axis] if read.spans else None
    if span and span.table:
        is_read = span.table.starts < span.table.stops
        starts, stops = span.table.starts[is_read], span.table.stops[is_read]
        if used is not None:
            # A block that spans an unused chunk would get the element that such a chunk keeps.
            padded = _padded(used, grid.edges_along(axis))
            within = np.searchsorted(padded, stops) - np.searchsorted(padded, starts)
            used = used if within.sum() == len(used) else None
        if used is None and len(starts) and stops.max() - starts.min() <= _MOST_LISTED:
            used, is_picking = np.arange(starts.min(), stops.max()), False
    if used is None:
        return None
    edges = grid.edges_along(axis)
    is_touched = np.diff(np.searchsorted(used, edges)) > 0
    if len(used) > _MOST_USED * np.diff(edges)[is_touched].sum():
        return None
    return _Want(used, is_picked=is_picking)


def _kept(used: Positions, grid: Grid) -> Positions:
    return {axis: _padded(each, grid.edges_along(axis)) for axis, each in used.items()}


def _padded(used: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """With the first position of each chunk that has none."""
    places = np.searchsorted(used, edges)
    is_unused = places[:-1] == places[1:]
    return np.insert(used, places[:-1][is_unused], edges[:-1][is_unused])


def _union(readers: list[_Wants], variable: Variable) -> Positions:
    found = {}
    for axis in readers[0] if readers else ():
        if all(axis in each for each in readers):
            positions, *others = (each[axis].positions for each in readers)
            positions = np.unique(np.concatenate([positions, *others])) if others else positions
            if len(_padded(positions, variable.grid.edges_along(axis))) < variable.shape[axis]:
                found[axis] = positions
    return found


def _without_gaps(op: Op, axis: int, positions: np.ndarray, flow: Dataflow) -> np.ndarray:
    """A block may span an unused chunk of its operand. The result then keeps what that keeps."""
    edges = op.grids[0].edges_along(axis)
    for read in op.reads:
        for inner, (lane, span) in enumerate(zip(read.lanes, read.spans, strict=False)):
            if lane and span and lane.axis == axis:
                theirs = flow.variables[read.name].grid.edges_along(inner) - lane.offset
                extra = np.setdiff1d(_padded(positions, theirs), positions, assume_unique=True)
                places = np.searchsorted(positions, extra)
                is_inside = ~np.isin(places, np.searchsorted(positions, edges))
                positions = np.insert(positions, places[is_inside], extra[is_inside])
    return positions


class _Rewriting:
    """Makes the flow in which each array has only what it keeps."""

    def __init__(
        self, old: Dataflow, kept: dict[str, Positions], wants: dict[Op, list[_Wants]]
    ) -> None:
        self._old, self._kept = old, kept
        # A resumed computation must never take the chunks of another selection for these.
        tag = "-part-" + _digest(kept)
        self.flow = flow = replace(old, variables=dict(old.variables), ops=[], tag=tag)
        for name, positions in kept.items():
            variable = old.variables[name]
            grid = _narrowed_grid(variable.grid, positions)
            if variable.role is Role.INTERMEDIATE:
                flow.temporary(name, variable.dtype, grid)
            else:
                part = source_parts.part_of(variable, positions, flow)
                flow.variables[name] = replace(variable, grid=grid, part=part)
        for op in old.ops:
            is_changed = any(name in kept for name in (*op.outputs, *op.inputs))
            flow.ops.append(self._narrowed(op, wants[op]) if is_changed else op)

    def _narrowed(self, op: Op, wants: list[_Wants]) -> Op:
        output, own = self.flow.variables[op.outputs[0]], self._kept.get(op.outputs[0], {})
        if op.loads:
            # Only the function needs the positions: a stored copy of its result has no others.
            part = source_parts.part_of(self._old.variables[output.name], {}, self.flow)
            self.flow.variables[output.name] = replace(output, part=part)
            source = replace(output, part=replace(part, positions=own))
            load = partial(source_parts.load, source, **op.function.keywords)
            return replace(op, function=load, grids=(output.grid,))
        function, reads = op.function, []
        for read, wanted in zip(op.reads, wants, strict=True):
            held = self._kept.get(read.name, {})
            exact = {
                axis: want.positions
                for axis, want in wanted.items()
                if want.is_lane or (want.is_picked and axis in held)
            }
            exact = _kept(exact, self._old.variables[read.name].grid)
            name, held = self._having(read.name, exact, op), held | exact
            spans = list(read.spans)
            for axis, positions in held.items():
                if wanted[axis].is_picked:
                    function = function.narrowed(axis, positions)
                if not (spans and (span := spans[axis]) and span.table):
                    continue
                starts, stops = np.searchsorted(positions, (span.table.starts, span.table.stops))
                if wanted[axis].is_lane and (lane := read.lanes[axis]):
                    edges = output.grid.edges_along(lane.axis)
                    starts = np.searchsorted(positions, own[lane.axis][edges[:-1]] + lane.offset)
                    starts = starts.clip(max=len(positions) - 1)  # any does for an unused chunk
                    stops = starts + np.diff(edges)
                spans[axis] = span._replace(table=Table.of_ranges(starts, stops))
            reads.append(read.spanning(name, spans, self.flow.variables[name].grid))
        new = replace(op, function=function, reads=tuple(reads))
        if own:
            new = replace(new, grids=(output.grid,))
        if own and op.scan:
            share = output.chunk_bytes / self._old.variables[output.name].chunk_bytes
            carry_bytes = math.ceil(share * op.scan.carry_bytes)
            new = replace(new, function=replace(op.scan, carry_bytes=carry_bytes))
        return replace(new, task_bytes=source_parts.task_bytes(op, self._old, new, self.flow))

    def _having(self, name: str, wanted: Positions, reader: Op) -> str:
        """The array with just these positions. Where it has more, a new operation picks them."""
        held, source = self._kept.get(name, {}), self.flow.variables[name]
        places = {
            axis: np.searchsorted(held[axis], each) if axis in held else each
            for axis, each in wanted.items()
            if len(each) < source.shape[axis]
        }
        suffix = "-at-" + _digest({"+".join(reader.devices): places})
        if not places or name + suffix in self.flow.variables:
            return name + suffix if places else name
        grid = _narrowed_grid(source.grid, places)
        result = self.flow.temporary(name + suffix, source.dtype, grid)
        edges = {axis: grid.edges_along(axis) for axis in places}
        spans: list[Axis | None] = [None] * len(grid.edges)
        for axis, each in places.items():
            firsts, lasts = each[edges[axis][:-1]], each[edges[axis][1:] - 1]
            spans[axis] = Axis(axis, Table.of_ranges(firsts, lasts + 1))
        axes = tuple(Axis(axis if count > 1 else None) for axis, count in enumerate(grid.counts))
        lanes = tuple(None if span else Lane(axis, 0) for axis, span in enumerate(spans))
        self.flow.ops.append(
            Op(
                name=f"{reader.name}-{result.name}",
                label="index",
                line=reader.line,
                function=partial(picked, places, edges),
                reads=(Read(name, axes, Form.BLOCK, tuple(spans), lanes),),
                outputs=(result.name,),
                grids=(grid,),
                tasks=tuple(map(range, grid.counts)),
                devices=reader.devices,
                traits=COPY,
                task_bytes=source_parts.reading_bytes(source, self.flow) + 2 * result.chunk_bytes,
                takes_block_id=True,
                origin=reader.origin,
            )
        )
        return result.name


def _narrowed_grid(grid: Grid, positions: Positions) -> Grid:
    edges = list(grid.edges)
    for axis, each in positions.items():
        lengths = np.diff(np.searchsorted(each, grid.edges_along(axis)))
        (edges[axis],) = Grid.of([lengths.tolist()]).edges
    return Grid(tuple(edges))


def _digest(kept: dict[str, Positions]) -> str:
    digest = hashlib.sha256()
    for name in sorted(kept):
        for axis, positions in sorted(kept[name].items()):
            digest.update(f"{name} {axis} {len(positions)}".encode() + positions.tobytes())
    return digest.hexdigest()[:12]
