"""Joining small chunks end to end, so that a chain of functions is called once for all of them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from cubed.primitive.blockwise import ChunkKey
from cubed.storage.virtual import VirtualInMemoryArray

from torchcubed.chunks.regions import Shape
from torchcubed.devices.dtypes import torch_holds
from torchcubed.plan.grid import Coords
from torchcubed.plan.steps import Key, Op, Role, Step

T = TypeVar("T")


class Joined(NamedTuple):
    """Chunks of one array, laid end to end along an axis. They need not be neighbours."""

    name: str
    places: tuple[Coords, ...]
    axis: int


class Join(NamedTuple):
    """How to compute some joined chunks."""

    wanted: list[Joined]
    shapes: dict[Joined, Shape]
    sources: list[Joined]  # whose chunks are fetched one by one
    # Each after its operands. A plain key is a chunk that is broadcast to all the places.
    calls: dict[Joined, tuple[Op, list[Joined | Key]]]


def stretches(items: Sequence[T], limit: int) -> list[Sequence[T]]:
    """As few runs as there can be, of about one length."""
    count = math.ceil(len(items) / limit)
    edges = [len(items) * index // count for index in range(count + 1)] if items else []
    return [items[start:stop] for start, stop in itertools.pairwise(edges)]


def join_of_tasks(step: Step, places: Sequence[Coords]) -> Join | None:
    """For several tasks whose chunks have one shape."""
    if any(len(set(_shapes(step, name, places))) > 1 for name in step.outputs):
        return None
    shapes = [step.grid_of(name).shape(places[0]) for name in step.outputs]
    for axis, lengths in enumerate(zip(*shapes, strict=False)):
        # An axis of length one that grew would need another kernel than a lone task does.
        wanted = [Joined(name, tuple(places), axis) for name in step.outputs]
        if min(lengths) > 1 and (join := _plan(step, wanted)):
            return join
    return None


def join_of_streams(step: Step, folds: Sequence[Op], rounds: Sequence[Any]) -> Join | None:
    """For reductions that walk their streams side by side. Each round has a key for each."""
    wanted = []
    for op, keys in zip(folds, zip(*rounds, strict=True), strict=True):
        if len(keys) < 2 or None in keys or not (op.fold and op.fold.ignores_chunking):
            return None
        places = tuple(key.coords for key in keys)
        wanted.append(Joined(op.sources[keys[0].name], places, op.fold.axis[0]))
    return _plan(step, wanted)


def _plan(step: Step, wanted: list[Joined]) -> Join | None:
    """None unless all that lies between the step's inputs and `wanted` is pointwise."""
    join = Join(wanted, {}, [], {})
    return join if all(_add(join, step, each) for each in wanted) else None


def _add(join: Join, step: Step, joined: Joined) -> bool:
    if joined in join.shapes:
        return True
    name, places, axis = joined
    variable, op = step.variables[name], step.producers.get(name)
    shapes = _shapes(step, name, places)
    across = {(shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if len(across) > 1 or not torch_holds(variable.dtype) or any(0 in each for each in shapes):
        return False
    ((before, after),) = across
    join.shapes[joined] = (*before, sum(shape[axis] for shape in shapes), *after)
    if op is None or op.loads:
        join.sources.append(joined)
        has_data = isinstance(variable.target, VirtualInMemoryArray)
        return has_data or variable.role is not Role.VIRTUAL
    operands = _operands(step, op, joined, shapes) if op.pointwise else None
    if operands is None:
        return False
    for operand in operands:  # not `all`, which would deepen the stack
        if isinstance(operand, Joined) and not _add(join, step, operand):
            return False
    join.calls[joined] = op, operands
    return True


def _operands(step: Step, op: Op, result: Joined, shapes: list[Shape]) -> list[Joined | Key] | None:
    operands: list[Joined | Key] = []
    first_shapes = []
    from_end = result.axis - len(shapes[0])  # broadcasting lines up the last axes
    lengths = [shape[from_end] for shape in shapes]
    for keys in zip(*map(op.arguments, result.places), strict=True):
        if not all(isinstance(key, ChunkKey) and key.name == keys[0].name for key in keys):
            return None
        name, places = op.sources[keys[0].name], tuple(key.coords for key in keys)
        found = _shapes(step, name, places)
        first_shapes.append(found[0])
        axis = len(found[0]) + from_end
        if len(set(places)) == 1 and (axis < 0 or found[0][axis] == 1):
            operands.append((name, places[0]))
        elif axis >= 0 and [shape[axis] for shape in found] == lengths:
            operands.append(Joined(name, places, axis))
        else:
            return None
    return operands if np.broadcast_shapes(*first_shapes) == shapes[0] else None


def _shapes(step: Step, name: str, places: Sequence[Coords]) -> list[Shape]:
    grid = step.grid_of(name) if name in step.producers else step.variables[name].grid
    return list(map(grid.shape, places))
