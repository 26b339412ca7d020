"""Joining small chunks end to end, so that a chain of functions is called once for all of them.

A pointwise function can be given any chunks joined. Another must have a lane along the join: with
one map to a chunk, `x[:, 40:60].mean((1, 2))` slices and reduces 16 maps at a time.
"""

import copy
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from torchcubed.chunks.regions import Shape
from torchcubed.compat.internals import VirtualInMemoryArray
from torchcubed.devices.dtypes import torch_holds
from torchcubed.plan.declared import positions_of
from torchcubed.plan.grid import Coords, Grid, Region, relative_to
from torchcubed.plan.reads import Form, Read
from torchcubed.plan.steps import Key, Op, Role, Step

T = TypeVar("T")
_MOST_CHUNKS = 64
# With fewer chunks from each part of a concatenation, it is quicker to make them one by one.
_SHORTEST_STRETCH = 4
# Copying a chunk of this size into a join takes about as long as one call on it.
_CHEAP_TO_COPY = 1 << 20


class Joined(NamedTuple):
    """Chunks of one array, laid end to end along an axis. They need not be neighbours."""

    name: str
    places: tuple[Coords, ...]
    axis: int


class Operand(NamedTuple):
    chunks: Joined | Key
    part: Region | None = None  # of them, if the function takes a block


class Join(NamedTuple):
    """How to compute some joined chunks."""

    count: int  # type: ignore[assignment]  # of the chunks in each
    wanted: list[Joined | Key]
    broadcast: set[Key]  # single chunks that serve all the places
    shapes: dict[Joined, Shape]
    sources: list[Joined]  # whose chunks are fetched one by one
    # Each after its operands. With no operation, those are laid end to end.
    calls: dict[Joined, tuple[Op | None, list[Operand]]]


def stretches(items: Sequence[T], limit: int) -> list[Sequence[T]]:
    """Cut `items` into the fewest even runs of at most `limit`, as 10 by 8 into 5 and 5."""
    count = math.ceil(len(items) / limit)
    edges = [len(items) * index // count for index in range(count + 1)] if items else []
    return [items[start:stop] for start, stop in itertools.pairwise(edges)]


def most_joined(step: Step, names: Iterable[str]) -> int:
    """How many tasks, or turns of a loop, that want these arrays go into one join."""
    return min(step.join_limit(*names), _MOST_CHUNKS)


def join_of_tasks(step: Step, places: Sequence[Coords]) -> Join | None:
    """How to run several tasks whose chunks have one shape as one task, if that can be done."""
    if any(len(set(_shapes(step, name, places))) > 1 for name in step.outputs):
        return None
    shapes = [step.grid_of(name).shape(places[0]) for name in step.outputs]
    lengths = [min(each) for each in zip(*shapes, strict=False)]
    # An axis of length one comes last. Once it has grown, it needs another kernel than a lone task.
    for axis in sorted(range(len(lengths)), key=lambda axis: lengths[axis] == 1):
        if join := join_along(step, places, axis):
            return join
    return None


def joins_of_walk(
    step: Step, places: Sequence[Coords]
) -> Iterator[tuple[Sequence[Coords], Join | None]]:
    """The chunks of one task, in stretches that are joined where they can be, or else alone.

    What the walk keeps is copied into the join for each of its uses, which only small chunks repay.
    """
    sizes = (each.chunk_bytes for each in step.variables.values())
    may_join = len(places) > 1 and not step.walk.carries and max(sizes) < _CHEAP_TO_COPY
    limit = most_joined(step, step.outputs) if may_join else 1
    for stretch in stretches(places, limit):
        if len(stretch) > 1 and (join := join_of_tasks(step, stretch)):
            yield stretch, join
        else:
            yield from (([place], None) for place in stretch)


def join_along(step: Step, places: Sequence[Coords], axis: int) -> Join | None:
    """How to make these chunks of the step's outputs, laid end to end along `axis`."""
    return _plan(step, len(places), [Joined(name, tuple(places), axis) for name in step.outputs])


def join_of_run(step: Step, ops: Sequence[Op], positions: Sequence[Coords]) -> Join | None:
    """How to make the operands of reductions that share a pass, at several positions at once."""
    if len(positions) < 2 or not all(map(_ignores_chunking, ops)):
        return None
    loops = range(-len(ops[0].loops), 0)
    loop = next((each for each in loops if positions[0][each] != positions[-1][each]), -1)
    wanted: list[Joined | Key] = []
    for read in (read for op in ops for read in op.reads):
        places = read.first_chunks(positions)
        along = [index for index, axis in enumerate(read.axes) if axis.follows == loop]
        if len(along) == 1:
            wanted.append(Joined(read.name, places, along[0]))
        elif len(set(places)) == 1:
            wanted.append((read.name, places[0]))
        else:
            return None
    return _plan(step, len(positions), wanted)


def join_of_block(step: Step, read: Read, position: Coords) -> Join | None:
    """How to make a block that is a row of whole chunks at once, and not by copying each."""
    if not read.is_streamed or read.name in step.walk.kept:
        return None
    grid, places = _grid(step, read.name), tuple(read.chunks(position))
    if not 1 < len(places) <= step.join_limit(read.name):
        return None
    first, last = places[0], places[-1]
    axes = [axis for axis in range(len(first)) if first[axis] != last[axis]]
    if len(axes) > 1 or read.region(position, grid) != grid.spanned(first, last):
        return None
    return _plan(step, len(places), [Joined(read.name, places, axes[0])])


def _ignores_chunking(op: Op) -> bool:
    plain = not op.takes_block_id and all(read.form is Form.CHUNK for read in op.reads)
    return plain and op.function.ignores_chunking


def _plan(step: Step, count: int, wanted: list[Joined | Key]) -> Join | None:
    """The calls that make `wanted` from the step's inputs. None unless all can be joined."""
    join = Join(count, wanted, set(), {}, [], {})
    if not all(_add(join, step, each) for each in wanted):
        return None
    arrays = [each for each in (*wanted, *join.sources) if isinstance(each, Joined)]
    return join if all(torch_holds(step.variables[x.name].dtype) for x in arrays) else None


def _add(join: Join, step: Step, joined: Joined | Key) -> bool:
    if not isinstance(joined, Joined):
        join.broadcast.add(joined)
        return True
    if joined in join.shapes:
        return True
    name, places, axis = joined
    variable, op = step.variables[name], step.producers.get(name)
    shapes = _shapes(step, name, places)
    across = {(shape[:axis], shape[axis + 1 :]) for shape in shapes}
    dtypes = [variable.dtype[field] for field in variable.dtype.names or ()] or [variable.dtype]
    if len(across) > 1 or not all(map(torch_holds, dtypes)) or any(0 in each for each in shapes):
        return False
    ((before, after),) = across
    join.shapes[joined] = (*before, sum(shape[axis] for shape in shapes), *after)
    if op and op.traits.picks and _add_stretches(join, step, op, joined):
        return True
    if op is None or op.loads or _only_moves(op, variable.chunk_bytes):
        join.sources.append(joined)
        has_data = isinstance(variable.target, VirtualInMemoryArray)
        return has_data or variable.role is not Role.VIRTUAL
    if op.opaque or len(op.outputs) > 1:
        return False
    operands = (_broadcast_operands if op.traits.pointwise else _lane_operands)(step, op, joined)
    if operands is None:
        return False
    for operand in operands:  # not `all`, which would deepen the stack
        if not _add(join, step, operand.chunks):
            return False
    join.calls[joined] = op, operands
    return True


def _add_stretches(join: Join, step: Step, op: Op, joined: Joined) -> bool:
    """Join the chunks of each part of a concatenation, such as a year's file, if that pays."""
    picked = []
    for place in joined.places:
        picked += [(read.name, at) for read in op.reads for at in read.chunks(place)]
    parts = [
        Joined(name, tuple(at for _, at in keys), joined.axis)
        for name, keys in itertools.groupby(picked, operator.itemgetter(0))
    ]
    if len(parts) > 1 + len(picked) // _SHORTEST_STRETCH:
        return False
    shapes = [shape for part in parts for shape in _shapes(step, part.name, part.places)]
    if shapes != _shapes(step, joined.name, joined.places):
        return False
    trial = Join._make(map(copy.copy, join))
    if not all(_add(trial, step, part) for part in parts):
        return False
    join.broadcast.update(trial.broadcast)
    join.shapes.update(trial.shapes)
    join.sources[:] = trial.sources
    join.calls.update(trial.calls | {joined: (None, list(map(Operand, parts)))})
    return True


def _only_moves(op: Op, nbytes: int) -> bool:
    """Whether it passes on chunks that are made one by one anyway, as `take` and `shift` do."""
    forms = (Form.STREAM, Form.BLOCK) if nbytes < _CHEAP_TO_COPY else (Form.STREAM,)
    is_streamed = all(read.form in forms and read.is_streamed for read in op.reads)
    return op.traits.copies and bool(op.reads) and is_streamed and not op.loops


def _broadcast_operands(step: Step, op: Op, result: Joined) -> list[Operand] | None:
    operands: list[Operand] = []
    shapes, first_shapes = _shapes(step, result.name, result.places), []
    from_end = result.axis - len(shapes[0])  # broadcasting lines up the last axes
    lengths = [shape[from_end] for shape in shapes]
    if op.takes_block_id or any(read.form is not Form.CHUNK for read in op.reads):
        return None
    for read in op.reads:
        name, places = read.name, read.first_chunks(result.places)
        found = _shapes(step, name, places)
        first_shapes.append(found[0])
        axis = len(found[0]) + from_end
        if len(set(places)) == 1 and (axis < 0 or found[0][axis] == 1):
            operands.append(Operand((name, places[0])))
        elif axis >= 0 and [shape[axis] for shape in found] == lengths:
            operands.append(Operand(Joined(name, places, axis)))
        else:
            return None
    return operands if np.broadcast_shapes(*first_shapes) == shapes[0] else None


def _lane_operands(step: Step, op: Op, result: Joined) -> list[Operand] | None:
    """The operands of a function that treats each position along the join alone."""
    axis = result.axis
    is_in_line = len({(*at[:axis], *at[axis + 1 :]) for at in result.places}) == 1
    if not op.traits.pure or op.scan or op.is_looping or (op.takes_block_id and not is_in_line):
        return None
    positions = [next(positions_of(op.loops, place)) for place in result.places]
    lengths = [shape[axis] for shape in _shapes(step, result.name, result.places)]
    operands = []
    for read in op.reads:
        if read.is_streamed:
            return None
        places = read.first_chunks(positions)
        along = [inner for inner, lane in enumerate(read.lanes) if lane and lane.axis == axis]
        if not along and read.form is Form.CHUNK and len(set(places)) == 1:
            operands.append(Operand((read.name, places[0])))
            continue
        if len(along) != 1 or [x[along[0]] for x in _shapes(step, read.name, places)] != lengths:
            return None
        part = None
        if read.form is Form.BLOCK and not (part := _common_part(step, read, positions, along[0])):
            return None
        operands.append(Operand(Joined(read.name, places, along[0]), part))
    return operands if any(isinstance(each.chunks, Joined) for each in operands) else None


def _common_part(step: Step, read: Read, positions: list[Coords], axis: int) -> Region | None:
    """The part that a block takes of each chunk, if that is always the same and all of `axis`."""
    grid, parts = _grid(step, read.name), []
    for position in positions:
        chunk, block = grid.region(next(read.chunks(position))), read.region(position, grid)
        if block[axis] != chunk[axis]:
            return None
        part = relative_to(chunk, block)
        parts.append((*part[:axis], slice(None), *part[axis + 1 :]))
    return parts[0] if parts.count(parts[0]) == len(parts) else None


def _grid(step: Step, name: str) -> Grid:
    return step.grid_of(name) if name in step.producers else step.variables[name].grid


def _shapes(step: Step, name: str, places: Sequence[Coords]) -> list[Shape]:
    return _grid(step, name).shapes(places)
